"""`conformance audit`."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import (
    AsJson,
    MarkdownFile,
    SkuFiles,
    print_json,
    refuse_to_overwrite,
    write_text,
)
from conformance.core.errors import InputError
from conformance.core.resources import is_installed
from conformance.reporting import markdown, terminal
from conformance.reporting.audit import baseline, findings
from conformance.reporting.audit.evidence import Evidence
from conformance.reporting.audit.findings import Finding
from conformance.reporting.audit.junit import audit_junit
from conformance.reporting.audit.measured import audit_reports
from conformance.reporting.audit.runs import Seen, missing_runs
from conformance.reporting.audit.static import audit_registry
from conformance.reporting.junit import JunitRun, read_junit
from conformance.reporting.shards import read_runs
from conformance.reporting.store import report_files
from conformance.skus.loading import load_registry, shipped_registry
from conformance.skus.registry import Registry
from conformance.skus.source import Place


def audit(
    paths: Annotated[list[Path] | None, typer.Argument(help="Report files, or folders of them.")] = None,
    skus: SkuFiles = None,
    junit: Annotated[
        list[str] | None,
        typer.Option(metavar="SKU=FILE", help="A JUnit XML file, and the GPU that it ran on. Repeatable."),
    ] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="SKU,SKU", help="Fail unless each of these GPUs has a recent run.")
    ] = None,
    known: Annotated[
        Path | None,
        typer.Option("--baseline", metavar="FILE", help="A file of known findings, which do not fail the audit."),
    ] = None,
    update_baseline: Annotated[
        bool, typer.Option("--update-baseline", help="Write the current findings to the baseline file.")
    ] = False,
    shipped_too: Annotated[
        bool, typer.Option("--shipped", help="Also audit the review dates of the built-in registry.")
    ] = False,
    today: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The date for review deadlines and the age of runs.")
    ] = None,
    markdown_file: MarkdownFile = None,
    as_json: AsJson = False,
) -> None:
    """Decide whether CI passes. Exits 1 on an error.

    It checks that no run is missing, old or red, and that each expected failure and skip is still needed.
    """
    from conformance.plugin import ci_systems
    from conformance.plugin.project import commit_in_ci, sku_files  # pytest is slow to import

    paths, skus = paths or [], [*sku_files(), *(skus or ())]
    registry, day = load_registry(skus), _day(today)
    if update_baseline and not known:
        raise InputError("--update-baseline needs --baseline FILE")
    evidence = Evidence(registry, read_runs(paths, ci_systems.run()))
    junit_runs = [_labelled(registry, each) for each in junit or ()]
    inputs = [*report_files(paths), *skus, *(each.path for each in junit_runs)]
    refuse_to_overwrite(known, inputs)
    refuse_to_overwrite(markdown_file, [*inputs, known] if known else inputs)

    # Another project's XML says nothing about our registry.
    found = list(audit_registry(registry, day)) if paths or skus or not junit else []
    found += _of_reports(registry, evidence, paths)
    found += audit_junit(registry, junit_runs)
    for run in (each for each in junit_runs if each.executed_something):
        evidence.seen[run.sku].append(Seen(run.started, run.started, run.path))
    wanted = [registry.sku_id(name) for names in require or () for name in names.split(",")]
    found += missing_runs(wanted, evidence.seen, day, registry.file.audit_policy.max_age_days, commit_in_ci())

    rows = findings.graded(found, registry)
    if is_installed() and not shipped_too:
        rows = [row for row in rows if not _is_ours_to_mend(row)]
    counts = {"measured_reports": evidence.measured, "emulated_reports_ignored": evidence.emulated}
    if known:
        if update_baseline:
            baseline.write(known, rows)
        new_rows = baseline.new_ones(known, rows)
        counts["in_the_baseline"] = len(rows) - len(new_rows)
        rows = new_rows + findings.graded(baseline.unused_lines(known, rows), registry)
    errors = sum(row["severity"] == "error" for row in rows)
    _show(rows, {"errors": errors, "warnings": len(rows) - errors} | counts, markdown_file, as_json)
    raise typer.Exit(int(errors > 0))


def _day(today: str | None) -> date:
    try:
        return date.fromisoformat(today) if today else date.today()
    except ValueError:
        raise InputError(f"--today takes YYYY-MM-DD, got {today!r}") from None


def _of_reports(registry: Registry, evidence: Evidence, paths: Sequence[Path]) -> list[Finding]:
    found = list(audit_reports(registry, evidence)) if paths else []
    if paths and not evidence.measured:
        message = "every report is emulated, which is no evidence"
        found.append(Finding("nothing-checked", "reports", Place(str(paths[0]), 1), message, "add a measured run"))
    return found


def _show(rows: list[findings.Row], counts: dict[str, int], markdown_file: Path | None, as_json: bool) -> None:
    """The findings go to the log too when Markdown goes to a file, since that is where people look first."""
    totals = ", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in counts.items())
    if markdown_file:
        write_text(markdown_file, markdown.render(findings.blocks(rows, totals)))
    if as_json:
        print_json({**counts, "findings": rows})
    elif str(markdown_file) != "-":
        terminal.show(findings.blocks(rows, totals))


def _is_ours_to_mend(row: findings.Row) -> bool:
    """The review dates and warnings of the installed registry."""
    in_our_file: bool = row["file"] == shipped_registry().source.place("arithmetic").file
    if row["kind"] == "never-ran":
        return False  # it points at a feature in our file, but it is about the user's fleet
    return in_our_file and (row["severity"] != "error" or row["kind"] == "review-overdue")


def _labelled(registry: Registry, argument: str) -> JunitRun:
    sku, equals, path = argument.partition("=")
    if not equals:
        raise InputError(f"--junit takes SKU=FILE, such as h100={argument}")
    return read_junit(registry.sku_id(sku), Path(path).expanduser())
