"""What `explain()` returns: text in a terminal, a page in a notebook or a file."""

import html
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.debug.changes import change_of
from compile_engine.debug.listing import printable, subgraph_lines
from compile_engine.debug.rendering import Table, render, size_text
from compile_engine.engine.client import EngineSnapshot
from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.passes.graph.history import Line, Stage, read_stages

_ONLY_INDEXING = ("reshape", "slice", "transpose", "unsqueeze", "select", "expand", "permute", "sym_size", "getitem")
_MOST_NAMES = 12


class SubgraphView(NamedTuple):
    title: str
    calls: int
    lines: list[Line]
    kernels: dict[str, list[Line]]  # that Inductor generated, with the nodes that each one fused
    own_kernels: Counter[str]
    code: dict[str, str]  # by the ending of a file's name


@dataclass(frozen=True, repr=False)
class Report:
    """Holds no weights, so a notebook may keep it."""

    name: str
    compile_info: CompileInfo
    state: Sequence[Table] = ()  # of a running engine

    @cached_property
    def stages(self) -> list[Stage]:
        return read_stages(self.compile_info.history)

    @cached_property
    def subgraphs(self) -> list[SubgraphView]:
        spec = self.compile_info.spec
        views = []
        for number, (subgraph, generated) in enumerate(zip(spec.subgraphs, self.compile_info.generated, strict=True)):
            lines = subgraph_lines(self.stages[-1].lines, subgraph.names, len(subgraph.inputs), subgraph.outputs)
            own = Counter(line.op.split(".")[1] for line in lines if line.op in self.compile_info.kernel_ops)
            calls = [line for line in lines if line.op not in ("input", "output", *self.compile_info.kernel_ops)]
            fused = {kernel: {subgraph.names[i] for i in values} for kernel, values in generated.kernels.items()}
            kernels = {kernel: [line for line in calls if line.name in names] for kernel, names in fused.items()}
            count = sum(call.subgraph == number for call in spec.calls)
            views.append(SubgraphView(subgraph.title, count, lines, kernels, own, dict(generated.code)))
        return views

    @property
    def summary(self) -> str:
        info = self.compile_info
        spec = self.compile_info.spec
        origin = "Traced by this load" if info.traces else "Read from the cache, with the first load's times"
        return f"{origin}. {len(spec.calls)} calls of {len(spec.subgraphs)} subgraphs, run by {info.compiler}."

    @property
    def pipeline(self) -> Table:
        rows = [
            (
                stage.name
                + (" (matched in part)" if "in part." in stage.note else " (matched nothing)") * bool(stage.note),
                "" if stage.sites is None else f"{stage.sites}",
                f"{len(stage.lines)}",
                f"{stage.seconds:.2f}",
            )
            for stage in self.stages
        ]
        return Table("Pipeline", ("Pass", "Sites changed", "Nodes after", "Seconds"), rows)

    @property
    def tables(self) -> list[Table]:
        files = [(title, str(file)) for title, file in self.compile_info.debug_files.items()]
        return [*self.state, *([Table("Graphs for breakpoints", ("Subgraph", "File"), files)] if files else [])]

    def html(self) -> str:
        """One page that needs no other file."""
        changes = [change_of(earlier, stage) for earlier, stage in zip([None, *self.stages], self.stages, strict=False)]
        return render("report.html", report=self, changes=changes)

    def _repr_html_(self) -> str:
        # In a frame, so that neither its styles nor its ids meet the notebook's.
        page = html.escape(self.html())
        style = "width:100%;height:80vh;border:0"
        return f'<iframe srcdoc="{page}" sandbox title="compile_engine" style="{style}"></iframe>'

    def __repr__(self) -> str:
        parts = [f"{printable(self.name)}\n{self.summary}", self.pipeline.text(), "\n".join(self._kernel_lines())]
        return "\n\n".join([*parts, *(table.text() for table in self.tables)])

    def _kernel_lines(self) -> Iterator[str]:
        yield "Kernels"
        for subgraph in self.subgraphs:
            yield f"  {subgraph.title}"
            if subgraph.own_kernels:
                yield "    ours: " + ", ".join(f"{count} {name}" for name, count in subgraph.own_kernels.items())
            for kernel, lines in subgraph.kernels.items():
                ops = (line.op.split(".")[1] for line in lines)
                yield f"    {kernel}\n      fuses " + ", ".join(op for op in ops if op not in _ONLY_INDEXING)


def state_tables(snapshot: EngineSnapshot) -> list[Table]:
    return [*([_rope_tables(snapshot)] if snapshot.memory.rope_cache else []), _memory(snapshot)]


def _rope_tables(snapshot: EngineSnapshot) -> Table:
    users: dict[bytes, list[str]] = defaultdict(list)
    labels: dict[bytes, str] = {}
    for name, ropes in snapshot.ropes:
        for i, rope in enumerate(ropes):
            labels.setdefault(rope.key, rope.label)
            beyond = f" (past {ropes[i - 1].length} tokens)" if i else ""
            users[rope.key].append(f"{name or 'the model'}{beyond}")
    places = sorted(snapshot.memory.rope_rows.items(), key=lambda item: item[1].start)
    rows = [(labels[key], f"{at.start} to {at.stop - 1}", _some(users[key])) for key, at in places if key in labels]
    return Table("Rotary tables", ("Scaling", "Rows", "Used by"), rows)


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f", and {rest} more" if rest > 0 else "")


def _memory(snapshot: EngineSnapshot) -> Table:
    memory = snapshot.memory
    gauges = snapshot.gauges
    spec = snapshot.compile_info.spec
    adapters = snapshot.adapter_bytes
    per_token = size_text(memory.kv_block * len(spec.kv_groups) // BLOCK_SIZE)
    pool = memory.kv_block * snapshot.kv_blocks
    touched = memory.kv_block * snapshot.kv_blocks_touched
    slot = memory.state_slot
    slots = snapshot.state_slots
    kv_rows = [
        ("KV pool", pool, f"{gauges.kv_tokens} tokens of {per_token}"),
        ("  touched so far", touched, f"{gauges.kv_tokens_in_use} tokens are held by requests"),
    ]
    state_rows = [
        ("Recurrent state", slot * slots, f"{slots} slots of {size_text(slot)}"),
        ("  touched so far", slot * snapshot.state_slots_touched, f"{gauges.running} slots are held by requests"),
    ]
    rows = [
        ("Weights", memory.weights, f"matrices in {memory.weight_dtype}"),
        *(kv_rows if pool else ()),
        *(state_rows if slots else ()),
        ("Rotary tables", memory.rope_cache, ""),
        ("Adapters", sum(adapters.values()), f"{len(adapters)} distinct"),
        ("Adapter slots", memory.lora_pool, f"{memory.resident_adapters} in use"),
    ]
    title = "Memory" if spec.ranks == 1 else f"Memory of each of {spec.ranks} ranks"
    return Table(title, ("What", "Size", "Note"), [(what, size_text(size), note) for what, size, note in rows])
