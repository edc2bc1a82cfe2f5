"""The `conformance` command. Exit status: 0 clean, 1 findings, 2 bad usage or bad input."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from conformance.cli import audit, devices, reports, running, tolerances
from conformance.core.errors import InputError
from conformance.reporting.document import printable

app = typer.Typer(
    help="Checks low-precision kernels against float64, with the right tolerance for each GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    running.run,
    devices.detect,
    reports.report,
    reports.diff,
    reports.history,
    audit.audit,
    tolerances.tolerance,
    devices.probe,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fp8-conformance {metadata.version('fp8-conformance')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="conformance")
    except InputError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
