"""GitHub-flavoured Markdown, for a CI job summary."""

import re
from collections.abc import Iterable, Iterator

from conformance.reporting.document import Block, Grid, Heading, Paragraph, printable


def escaped(text: object) -> str:
    """As character references, which no Markdown dialect reads as syntax, a mention or an autolink."""
    text = " ".join(printable(text).split())
    return re.sub(r"[\\`*\[\]<>|&~#!$@]|(?<!\w)_|_(?!\w)|:(?=\S)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text)


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        yield f"{'#' * (block.level + 1)} {escaped(block.text)}"
    elif isinstance(block, Grid):
        header, *rows = (f"| {' | '.join(map(escaped, row))} |" for row in (block.columns, *block.rows))
        yield from (header, "|---" * len(block.columns) + "|", *rows)
    elif isinstance(block, Paragraph):
        yield escaped(block.text)
    else:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
        yield from (f"{fence}text", printable(block.text), fence)


def render(blocks: Iterable[Block]) -> str:
    return "\n\n".join("\n".join(_lines(block)) for block in blocks) + "\n"
