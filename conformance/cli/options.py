"""Options and output that several commands share."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from conformance.core.errors import InputError

SkuFiles = Annotated[
    list[Path] | None,
    typer.Option("--skus", metavar="FILE", help="Your own registry file, added to the built-in one. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
MarkdownFile = Annotated[
    Path | None,
    typer.Option("--markdown", metavar="FILE", help="Write Markdown to this file, or with - to the terminal."),
]


def refuse_to_overwrite(target: Path | None, inputs: Iterable[Path]) -> None:
    if target and any(target.resolve() == each.resolve() for each in inputs):
        raise InputError(f"{target} is one of the files to read; writing there would destroy it")


def write_text(path: Path, text: str) -> None:
    if str(path) == "-":
        print(text, end="")
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
