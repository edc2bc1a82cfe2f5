"""What the audit says."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from conformance.reporting.document import Block, Grid, Heading, Listing
from conformance.reporting.summary import counted
from conformance.skus.registry import Registry
from conformance.skus.schema import RULE_SECTIONS, FindingKind
from conformance.skus.source import Place
from conformance.skus.suggesting import Entries, entries_text

Row = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    subject: str
    place: Place
    message: str
    fix: str
    cases: tuple[str, ...] = ()  # where the subject only counts them
    entries: Entries = field(default_factory=dict)  # to add to the registry, in `section`
    section: str = "expected_failures"
    details: tuple[str, ...] = ()  # what a baseline is keyed on, where the message has figures that vary


def graded(findings: Iterable[Finding], registry: Registry) -> list[Row]:
    """As JSON-ready rows with the severity that the registry's policy gives them, errors first."""
    severities = registry.file.audit_policy.severity
    rows: list[Row] = [
        {
            "severity": severity,
            "kind": each.kind,
            "subject": each.subject,
            "file": each.place.file,
            "line": each.place.line,
            "message": each.message,
            "fix": each.fix,
            **({"cases": list(each.cases)} if each.cases else {}),
            **({"details": list(each.details)} if each.details else {}),
            **({"entries": each.entries, "section": each.section} if each.entries else {}),
        }
        for each in findings
        if (severity := severities.get(each.kind, "warning")) != "ignore"
    ]
    return sorted(rows, key=lambda row: row["severity"] != "error")


def blocks(rows: list[Row], summary: str) -> Iterator[Block]:
    cells = [
        (
            str(row["severity"]),
            str(row["kind"]),
            f"{row['file']}:{row['line']}",
            f"{row['subject']}: {row['message']}",
            str(row["fix"]),
        )
        for row in rows
    ]
    errors = sum(row["severity"] == "error" for row in rows)
    yield Heading(f"The audit failed, with {counted(errors, 'error')}." if errors else "The audit passed.", 1)
    if cells:
        yield Grid(["", "kind", "where", "finding", "edit"], cells)
    # Outside the table, which would fold their lines.
    for section in RULE_SECTIONS:
        entries = {
            name: entry for row in rows if row.get("section") == section for name, entry in row["entries"].items()
        }
        if entries:
            yield Listing(entries_text(entries, section))
    yield Listing(summary)
