"""Terminal output. Text from a dataset or a server is escaped here, and is never read as markup."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from batchwire_server.config.logs import escape_controls

_PIPE_WIDTH = 200  # Columns where the output is not a terminal, so that rows stay whole for grep.


def text(value: object, style: str = "") -> Text:
    return Text(escape_controls(str(value)), style=style)


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def say(*parts: object, clip: bool = False) -> None:
    """One line. With `clip` it ends at the terminal's edge, in an ellipsis."""
    line = Text.assemble(*(part if isinstance(part, Text) else text(part) for part in parts))
    _console().print(line, soft_wrap=not clip, no_wrap=clip or None, overflow="ellipsis" if clip else None)


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """A heading that starts with > is that of a column of numbers."""
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        grid.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    _console().print(grid)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def byte_size(size: float) -> str:
    scale, unit = next((pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= pair[0]), (0, ""))
    return f"{size / scale:,.1f} {unit}" if scale else f"{size:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.{0 if seconds >= 0.1 else 2}f} ms"
