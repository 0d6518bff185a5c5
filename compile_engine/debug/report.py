"""A report is what `explain()` returns.

It shows as text in a terminal, and as a page in a notebook or a file.
"""

import html
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.debug.changes import change_of
from compile_engine.debug.listing import printable, subgraph_lines
from compile_engine.debug.rendering import Table, render, size_text
from compile_engine.engine.client import EngineSnapshot
from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.passes.graph.history import Line, Stage, read_stages

_INDEXING_OPS = ("reshape", "slice", "transpose", "unsqueeze", "select", "expand", "permute", "sym_size", "getitem")
_MAX_NAMES = 12


class SubgraphView(NamedTuple):
    title: str
    calls: int  # in one step
    lines: list[Line]
    kernels: dict[str, list[Line]]  # those that Inductor generated, with the nodes that each has fused
    our_kernels: Counter[str]  # how often it calls each
    code: dict[str, str]  # by the ending of a file's name


@dataclass(frozen=True, repr=False)
class Report:
    """A report holds no weights, so a notebook may keep it."""

    name: str
    compile_info: CompileInfo
    state: Sequence[Table] = ()  # of a running engine

    @cached_property
    def stages(self) -> list[Stage]:
        return read_stages(self.compile_info.history)

    @cached_property
    def subgraphs(self) -> list[SubgraphView]:
        return [self._view_of(number) for number in range(len(self.compile_info.spec.subgraphs))]

    def _view_of(self, number: int) -> SubgraphView:
        spec = self.compile_info.spec
        subgraph = spec.subgraphs[number]
        generated = self.compile_info.generated[number]
        kernel_ops = self.compile_info.kernel_ops
        lines = subgraph_lines(self.stages[-1].lines, subgraph.names, len(subgraph.inputs), subgraph.outputs)
        fusible_lines = [line for line in lines if line.op not in ("input", "output") and line.op not in kernel_ops]
        kernels = {}
        for kernel, values in generated.kernels.items():
            fused_names = {subgraph.names[value] for value in values}
            kernels[kernel] = [line for line in fusible_lines if line.name in fused_names]
        return SubgraphView(
            title=subgraph.title,
            calls=sum(call.subgraph == number for call in spec.calls),
            lines=lines,
            kernels=kernels,
            our_kernels=Counter(_op_name(line) for line in lines if line.op in kernel_ops),
            code=dict(generated.code),
        )

    @property
    def summary(self) -> str:
        info = self.compile_info
        spec = info.spec
        origin = "Traced by this load" if info.traces else "Read from the cache, with the first load's times"
        return f"{origin}. {len(spec.calls)} calls of {len(spec.subgraphs)} subgraphs, run by {info.compiler}."

    @property
    def pipeline(self) -> Table:
        rows = [_pipeline_row(stage) for stage in self.stages]
        return Table("Pipeline", ("Pass", "Sites changed", "Nodes after", "Seconds"), rows)

    @property
    def tables(self) -> list[Table]:
        tables = list(self.state)
        if debug_files := self.compile_info.debug_files:
            rows = [(title, str(file)) for title, file in debug_files.items()]
            tables.append(Table("Graphs for breakpoints", ("Subgraph", "File"), rows))
        return tables

    def html(self) -> str:
        """Returns one page that needs no other file."""
        changes = [change_of(None, self.stages[0])]
        changes += [change_of(earlier, stage) for earlier, stage in pairwise(self.stages)]
        return render("report.html", report=self, changes=changes)

    def _repr_html_(self) -> str:
        # The page is in a frame, so that neither its styles nor its ids meet the notebook's.
        page = html.escape(self.html())
        style = "width:100%;height:80vh;border:0"
        return f'<iframe srcdoc="{page}" sandbox title="compile_engine" style="{style}"></iframe>'

    def __repr__(self) -> str:
        parts = [f"{printable(self.name)}\n{self.summary}", self.pipeline.text(), "\n".join(self._kernel_lines())]
        parts += [table.text() for table in self.tables]
        return "\n\n".join(parts)

    def _kernel_lines(self) -> Iterator[str]:
        yield "Kernels"
        for subgraph in self.subgraphs:
            yield f"  {subgraph.title}"
            if subgraph.our_kernels:
                yield "    ours: " + ", ".join(f"{count} {name}" for name, count in subgraph.our_kernels.items())
            for kernel, lines in subgraph.kernels.items():
                yield f"    {kernel}"
                yield "      fuses " + ", ".join(op for op in map(_op_name, lines) if op not in _INDEXING_OPS)


def _op_name(line: Line) -> str:
    """Returns "add" for a call of "aten.add.Tensor"."""
    return line.op.split(".")[1]


def _pipeline_row(stage: Stage) -> tuple[str, ...]:
    name = stage.name
    if "in part." in stage.note:
        name += " (matched in part)"
    elif stage.note:
        name += " (matched nothing)"
    sites = "" if stage.sites is None else str(stage.sites)
    return name, sites, str(len(stage.lines)), f"{stage.seconds:.2f}"


def state_tables(snapshot: EngineSnapshot) -> list[Table]:
    """Returns the tables that describe a running engine."""
    if not snapshot.memory.rope_cache:
        return [_memory_table(snapshot)]
    return [_rope_table(snapshot), _memory_table(snapshot)]


def _rope_table(snapshot: EngineSnapshot) -> Table:
    users: dict[bytes, list[str]] = defaultdict(list)
    labels: dict[bytes, str] = {}
    for adapter_name, ropes in snapshot.ropes:
        for index, rope in enumerate(ropes):
            labels.setdefault(rope.key, rope.label)
            user = adapter_name or "the model"
            if index:
                user += f" (past {ropes[index - 1].length} tokens)"
            users[rope.key].append(user)
    rows = []
    for key, span in sorted(snapshot.memory.rope_rows.items(), key=lambda item: item[1].start):
        if key in labels:
            rows.append((labels[key], f"{span.start} to {span.stop - 1}", _abridged(users[key])))
    return Table("Rotary tables", ("Scaling", "Rows", "Used by"), rows)


def _abridged(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_NAMES])
    if len(names) > _MAX_NAMES:
        text += f", and {len(names) - _MAX_NAMES} more"
    return text


def _memory_table(snapshot: EngineSnapshot) -> Table:
    memory = snapshot.memory
    gauges = snapshot.gauges
    spec = snapshot.compile_info.spec
    rows = []

    def add_row(what: str, nbytes: int, note: str = "") -> None:
        rows.append((what, size_text(nbytes), note))

    add_row("Weights", memory.weights, f"matrices in {memory.weight_dtype}")
    if pool_bytes := memory.kv_block * snapshot.kv_blocks:
        token_bytes = memory.kv_block * len(spec.kv_groups) // BLOCK_SIZE
        touched_bytes = memory.kv_block * snapshot.kv_blocks_touched
        add_row("KV pool", pool_bytes, f"{gauges.kv_tokens} tokens of {size_text(token_bytes)}")
        add_row("  touched so far", touched_bytes, f"{gauges.kv_tokens_in_use} tokens are held by requests")
    if slots := snapshot.state_slots:
        touched_bytes = memory.state_slot * snapshot.state_slots_touched
        add_row("Recurrent state", memory.state_slot * slots, f"{slots} slots of {size_text(memory.state_slot)}")
        add_row("  touched so far", touched_bytes, f"{gauges.running} slots are held by requests")
    add_row("Rotary tables", memory.rope_cache)
    add_row("Adapters", sum(snapshot.adapter_bytes.values()), f"{len(snapshot.adapter_bytes)} distinct")
    add_row("Adapter slots", memory.lora_pool, f"{memory.resident_adapters} in use")
    title = "Memory" if spec.ranks == 1 else f"Memory of each of {spec.ranks} ranks"
    return Table(title, ("What", "Size", "Note"), rows)
