"""What the audit says."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from conformance.reporting.document import Block, Grid, Listing
from conformance.skus.registry import Registry
from conformance.skus.schema import FindingKind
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
    entries: Entries = field(default_factory=dict)  # expected failures to add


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
            **({"entries": each.entries} if each.entries else {}),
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
    if cells:
        yield Grid(["", "kind", "where", "finding", "edit"], cells)
    # Outside the table, which would fold their lines.
    entries = {name: entry for row in rows for name, entry in row.get("entries", {}).items()}
    if entries:
        yield Listing(entries_text(entries))
    yield Listing(summary)
