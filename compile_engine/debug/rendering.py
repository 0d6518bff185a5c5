"""This module renders tables as text, and pages from templates.

Whatever goes into a page is escaped.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from compile_engine.debug import drawing
from compile_engine.debug.listing import printable


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def is_numeric(self, column: int) -> bool:
        """Tells whether a column is aligned to the right. The first column never is."""
        cells = [row[column] for row in self.rows if row[column]]
        return column > 0 and all(cell[0].isdigit() for cell in cells)

    def text(self) -> str:
        rows = [self.header, *self.rows]
        lines = [""] * len(rows)
        for column in range(len(self.header)):
            cells = [printable(row[column]) for row in rows]
            width = max(map(len, cells))
            justify = str.rjust if self.is_numeric(column) else str.ljust
            for number, cell in enumerate(cells):
                lines[number] += "  " + justify(cell, width)
        return "\n".join([self.title, *(line.rstrip() for line in lines)])


def size_text(nbytes: int) -> str:
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:.1f} GB"
    if nbytes >= 1e6:
        return f"{nbytes / 1e6:.1f} MB"
    return f"{nbytes / 1e3:.1f} kB"


def render(template: str, **values: Any) -> str:
    box = (drawing.BOX_WIDTH, drawing.BOX_HEIGHT)
    page = _environment().get_template(template).render(box=box, **values)
    return page.encode(errors="backslashreplace").decode()  # a path may hold lone surrogates


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
