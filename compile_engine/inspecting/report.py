"""What `explain()` returns: text in a terminal, a page in a notebook or a file."""

import html
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from compile_engine.compiling.blueprint import Blueprint
from compile_engine.inspecting.changes import change_of
from compile_engine.inspecting.listing import block_lines, printable
from compile_engine.inspecting.rendering import Table, render
from compile_engine.passes.history import Line, Stage, read_stages

_ONLY_INDEXING = ("reshape", "slice", "transpose", "unsqueeze", "select", "expand", "permute", "sym_size", "getitem")


class BlockView(NamedTuple):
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
    blueprint: Blueprint
    state: Sequence[Table] = ()  # of a running engine

    @cached_property
    def stages(self) -> list[Stage]:
        return read_stages(self.blueprint.history)

    @cached_property
    def blocks(self) -> list[BlockView]:
        layout, views = self.blueprint.layout, []
        for number, (block, generated) in enumerate(zip(layout.blocks, self.blueprint.generated, strict=True)):
            lines = block_lines(self.stages[-1].lines, block.names, len(block.inputs), block.outputs)
            own = Counter(each.op.split(".")[1] for each in lines if each.op in self.blueprint.kernel_ops)
            calls = [each for each in lines if each.op not in ("input", "output", *self.blueprint.kernel_ops)]
            kernels = {
                kernel: [each for each in calls if each.name in {block.names[value] for value in values}]
                for kernel, values in generated.kernels.items()
            }
            count = sum(call.block == number for call in layout.calls)
            views.append(BlockView(block.title, count, lines, kernels, own, dict(generated.code)))
        return views

    @property
    def summary(self) -> str:
        origin = "Traced by this load" if self.blueprint.traces else "Read from the cache, with the first load's times"
        layout = self.blueprint.layout
        return f"{origin}. {len(layout.calls)} calls of {len(layout.blocks)} blocks, run by {self.blueprint.compiler}."

    @property
    def pipeline(self) -> Table:
        rows = [
            (each.name, "" if each.sites is None else f"{each.sites}", f"{len(each.lines)}", f"{each.seconds:.2f}")
            for each in self.stages
        ]
        return Table("Pipeline", ("Pass", "Sites changed", "Nodes after", "Seconds"), rows)

    @property
    def tables(self) -> list[Table]:
        files = [(title, str(file)) for title, file in self.blueprint.debug_files.items()]
        return [*self.state, *([Table("Graphs for breakpoints", ("Block", "File"), files)] if files else [])]

    def html(self) -> str:
        """One page that needs no other file."""
        changes = [change_of(earlier, stage) for earlier, stage in zip([None, *self.stages], self.stages, strict=False)]
        return render("report.html", report=self, changes=changes)

    def _repr_html_(self) -> str:
        # In a frame, so that neither its styles nor its ids meet the notebook's.
        page = html.escape(self.html())
        return (
            f'<iframe srcdoc="{page}" sandbox title="compile_engine" style="width:100%;height:80vh;border:0"></iframe>'
        )

    def __repr__(self) -> str:
        parts = [f"{printable(self.name)}\n{self.summary}", self.pipeline.text(), "\n".join(self._kernel_lines())]
        return "\n\n".join([*parts, *(each.text() for each in self.tables)])

    def _kernel_lines(self) -> Iterator[str]:
        yield "Kernels"
        for block in self.blocks:
            yield f"  {block.title}"
            if block.own_kernels:
                yield "    ours: " + ", ".join(f"{count} {name}" for name, count in block.own_kernels.items())
            for kernel, lines in block.kernels.items():
                ops = (each.op.split(".")[1] for each in lines)
                yield f"    {kernel}\n      fuses " + ", ".join(each for each in ops if each not in _ONLY_INDEXING)
