"""`conformance report`, `diff` and `audit`: views of stored reports."""

from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import AsJson, SkuFiles, print_json
from conformance.errors import InputError
from conformance.reporting import markdown, terminal
from conformance.reporting.audit import findings
from conformance.reporting.audit.evidence import Evidence
from conformance.reporting.audit.junit import audit_junit
from conformance.reporting.audit.measured import audit_reports
from conformance.reporting.audit.static import audit_registry
from conformance.reporting.diff import diff_all
from conformance.reporting.outline import outline
from conformance.reporting.store import read_reports
from conformance.reporting.summary import Fleet
from conformance.skus.loading import load_registry
from conformance.skus.registry import Registry


def report(
    paths: Annotated[list[Path], typer.Argument(help="Report files, or folders of them.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")] = None,
    markdown_file: Annotated[
        Path | None, typer.Option("--markdown", metavar="FILE", help="Write Markdown; - prints it.")
    ] = None,
) -> None:
    """Show stored reports: the fleet at a glance, then each device."""
    fleet = Fleet.of(read_reports(paths))
    for target in (html, markdown_file):
        if target and any(target.resolve() == device.stored.path.resolve() for device in fleet.devices):
            raise InputError(f"{target} is one of the reports; writing there would destroy it")
    if html:
        from conformance.reporting.html import render  # matplotlib is slow to import

        _write(html, render(fleet))
    if markdown_file:
        _write(markdown_file, markdown.render(outline(fleet, 8)))
    if not html and not markdown_file:
        terminal.show(outline(fleet, 3))


def _write(path: Path, text: str) -> None:
    if str(path) == "-":
        print(text, end="")
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def diff(old: Path, new: Path, as_json: AsJson = False) -> None:
    """Compare two reports, or two folders of them. Exits 1 on a regression."""
    diffs = diff_all(list(read_reports([old])), list(read_reports([new])))
    if as_json:
        print_json([asdict(each) for each in diffs])
    else:
        terminal.show(block for each in diffs for block in each.blocks())
    raise typer.Exit(int(any(each.regressions for each in diffs)))


def audit(
    paths: Annotated[list[Path] | None, typer.Argument(help="Report files, or folders of them.")] = None,
    skus: SkuFiles = None,
    junit: Annotated[
        list[str] | None, typer.Option(metavar="SKU=FILE", help="JUnit XML of any pytest project. Repeatable.")
    ] = None,
    today: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The date for review deadlines.")] = None,
    as_json: AsJson = False,
) -> None:
    """Enforce the xfail policy on the registry, on reports and on JUnit XML. Exits 1 on an error."""
    registry = load_registry(skus or ())
    try:
        day = date.fromisoformat(today) if today else date.today()
    except ValueError:
        raise InputError(f"--today takes YYYY-MM-DD, got {today!r}") from None
    # Another project's XML says nothing about our registry.
    found = list(audit_registry(registry, day)) if paths or skus or not junit else []
    evidence = Evidence(registry, read_reports(paths or ()))
    if paths:
        found += audit_reports(registry, evidence)
    found += audit_junit([_labelled(registry, each) for each in junit or ()])

    rows = findings.graded(found, registry)
    errors = sum(row["severity"] == "error" for row in rows)
    counts = {"errors": errors, "warnings": len(rows) - errors, "measured_reports": evidence.measured}
    counts["emulated_reports_ignored"] = evidence.emulated
    if as_json:
        print_json({**counts, "findings": rows})
    else:
        terminal.show(
            findings.blocks(rows, ", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in counts.items()))
        )
    raise typer.Exit(int(errors > 0))


def _labelled(registry: Registry, argument: str) -> tuple[str, Path]:
    sku, equals, path = argument.partition("=")
    if not equals:
        raise InputError(f"--junit takes SKU=FILE, such as h100={argument}")
    return registry.sku_id(sku), Path(path).expanduser()
