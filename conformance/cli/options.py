"""Options that several commands share."""

import json
from pathlib import Path
from typing import Annotated

import typer

SkuFiles = Annotated[
    list[Path] | None, typer.Option("--skus", metavar="FILE", help="A registry file to lay over skus.yaml. Repeatable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
