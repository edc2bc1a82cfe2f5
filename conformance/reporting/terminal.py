"""Terminal output. Cells are `Text`, never markup."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conformance.core.records import Environment
from conformance.reporting.document import Block, Grid, Heading, printable

__all__ = ["console", "header_lines", "printable", "show"]

_STYLES = {r"\b(EMULATED|INCOMPLETE)\b": "bold magenta", r"\d+ (failed|crashed|xpassed)|^error$": "bold red"}


def console(stderr: bool = False) -> Console:
    """A log has no width, and 80 columns would fold every case id."""
    return Console(stderr=stderr, highlight=False, width=None if Console(stderr=stderr).is_terminal else 180)


def _text(value: object) -> Text:
    text = Text(printable(value))
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    return text


def _table(grid: Grid) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in grid.columns:
        table.add_column(_text(column), overflow="fold")
    for row in grid.rows:
        table.add_row(*map(_text, row))
    return table


def show(blocks: Iterable[Block]) -> None:
    out = console()
    for block in blocks:
        if isinstance(block, Heading):
            out.print(_text(block.text), style="bold underline" if block.level == 1 else "bold")
        elif isinstance(block, Grid):
            out.print(_table(block), "")
        else:
            out.print(_text(block.text + "\n"), soft_wrap=True)


def header_lines(environment: Environment, depth: str) -> list[str]:
    gpu = f", capability {environment.capability}, {environment.sm_count} SMs" if environment.sm_count else ""
    lines = [f"{environment.title}{gpu}, depth {depth}", environment.version_line, *environment.notices]
    return [printable(f"conformance: {line}") for line in lines]
