"""`conformance report`, `diff` and `audit`: views of stored reports."""

from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import AsJson, SkuFiles, print_json
from conformance.core.errors import InputError
from conformance.core.resources import is_installed
from conformance.reporting import history as nightly_history
from conformance.reporting import markdown, terminal
from conformance.reporting.acceptance import accepted, read_acceptances
from conformance.reporting.audit import baseline, findings
from conformance.reporting.audit.evidence import Evidence
from conformance.reporting.audit.junit import audit_junit
from conformance.reporting.audit.measured import audit_reports, missing_runs
from conformance.reporting.audit.static import audit_registry
from conformance.reporting.diff import diff_all
from conformance.reporting.document import outline, summary
from conformance.reporting.store import Stored, read_reports
from conformance.reporting.summary import Fleet
from conformance.skus.loading import load_registry, shipped_registry
from conformance.skus.registry import Registry

MarkdownFile = Annotated[Path | None, typer.Option("--markdown", metavar="FILE", help="Write Markdown; - prints it.")]


def report(
    paths: Annotated[list[Path], typer.Argument(help="Report files, or folders of them.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")] = None,
    markdown_file: MarkdownFile = None,
) -> None:
    """Show stored reports: the fleet at a glance, then each device."""
    fleet = Fleet.of(read_reports(paths))
    for target in (html, markdown_file):
        _refuse_to_overwrite(target, [device.stored for device in fleet.devices])
    if html:
        from conformance.reporting.html import render  # matplotlib is slow to import

        _write(html, render(fleet))
    if markdown_file:
        _write(markdown_file, markdown.render(summary(fleet, 8)))
    if not html and not markdown_file:
        terminal.show(outline(fleet, 3))


def _refuse_to_overwrite(target: Path | None, reports: list[Stored]) -> None:
    if target and any(target.resolve() == each.path.resolve() for each in reports):
        raise InputError(f"{target} is one of the reports; writing there would destroy it")


def _write(path: Path, text: str) -> None:
    if str(path) == "-":
        print(text, end="")
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def diff(
    old: Path,
    new: Path,
    accept: Annotated[Path | None, typer.Option(metavar="FILE", help="Changes that are no regressions.")] = None,
    markdown_file: MarkdownFile = None,
    as_json: AsJson = False,
) -> None:
    """Compare two reports, or two folders of them. Exits 1 on a regression."""
    before, after = list(read_reports([old])), list(read_reports([new]))
    _refuse_to_overwrite(markdown_file, [*before, *after])
    diffs = diff_all(before, after)
    if accept:
        diffs = [accepted(each, read_acceptances(accept)) for each in diffs]
    blocks = [block for each in diffs for block in each.blocks()]
    if markdown_file:
        _write(markdown_file, markdown.render(blocks))
    if as_json:
        print_json([asdict(each) for each in diffs])
    elif not markdown_file:
        terminal.show(blocks)
    raise typer.Exit(int(any(each.regressions for each in diffs)))


def history(
    paths: Annotated[list[Path], typer.Argument(help="Folders of nightly reports.")],
    markdown_file: MarkdownFile = None,
    as_json: AsJson = False,
) -> None:
    """Say when each case first went bad, and which versions changed that night."""
    reports = list(read_reports(paths))
    _refuse_to_overwrite(markdown_file, reports)
    onsets = nightly_history.onsets(reports)
    if markdown_file:
        _write(markdown_file, markdown.render(nightly_history.blocks(onsets, len(reports))))
    if as_json:
        print_json([asdict(each) for each in onsets])
    elif not markdown_file:
        terminal.show(nightly_history.blocks(onsets, len(reports)))


def audit(
    paths: Annotated[list[Path] | None, typer.Argument(help="Report files, or folders of them.")] = None,
    skus: SkuFiles = None,
    junit: Annotated[
        list[str] | None, typer.Option(metavar="SKU=FILE", help="JUnit XML of any pytest project. Repeatable.")
    ] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="SKU,SKU", help="Fail unless each has a measured run.")
    ] = None,
    known: Annotated[
        Path | None, typer.Option("--baseline", metavar="FILE", help="Findings that do not count.")
    ] = None,
    update_baseline: Annotated[bool, typer.Option("--update-baseline", help="Write today's findings there.")] = False,
    shipped_too: Annotated[
        bool, typer.Option("--shipped", help="Also the dates and warnings of the installed registry.")
    ] = False,
    today: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="The date for review deadlines.")] = None,
    as_json: AsJson = False,
) -> None:
    """Enforce the xfail policy on the registry, on reports and on JUnit XML. Exits 1 on an error."""
    registry = load_registry(skus or ())
    try:
        day = date.fromisoformat(today) if today else date.today()
    except ValueError:
        raise InputError(f"--today takes YYYY-MM-DD, got {today!r}") from None
    if update_baseline and not known:
        raise InputError("--update-baseline needs --baseline FILE")
    # Another project's XML says nothing about our registry.
    found = list(audit_registry(registry, day)) if paths or skus or not junit else []
    evidence, files = Evidence(registry, read_reports(paths or ())), [_labelled(registry, each) for each in junit or ()]
    if paths:
        found += audit_reports(registry, evidence)
    found += audit_junit(files)
    wanted = [registry.sku_id(name) for names in require or () for name in names.split(",")]
    found += missing_runs(evidence, wanted, {sku for sku, _ in files}, paths or ())

    rows = findings.graded(found, registry)
    if is_installed() and not shipped_too:
        rows = [row for row in rows if not _is_ours_to_mend(row)]
    counts = {"measured_reports": evidence.measured, "emulated_reports_ignored": evidence.emulated}
    if known:
        if update_baseline:
            baseline.write(known, rows)
        new_rows = baseline.new_ones(known, rows)
        counts["in_the_baseline"] = len(rows) - len(new_rows)
        rows = new_rows
    errors = sum(row["severity"] == "error" for row in rows)
    counts = {"errors": errors, "warnings": len(rows) - errors} | counts
    if as_json:
        print_json({**counts, "findings": rows})
    else:
        terminal.show(
            findings.blocks(rows, ", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in counts.items()))
        )
    raise typer.Exit(int(errors > 0))


def _is_ours_to_mend(row: findings.Row) -> bool:
    """The review dates and warnings of the installed registry."""
    in_our_file: bool = row["file"] == shipped_registry().source.place("arithmetic").file
    if row["kind"] == "never-ran":
        return False  # it points at a feature in our file, but it is about the user's fleet
    return in_our_file and (row["severity"] != "error" or row["kind"] == "review-overdue")


def _labelled(registry: Registry, argument: str) -> tuple[str, Path]:
    sku, equals, path = argument.partition("=")
    if not equals:
        raise InputError(f"--junit takes SKU=FILE, such as h100={argument}")
    return registry.sku_id(sku), Path(path).expanduser()
