"""What the audit says."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from conformance.reporting.document import Block, Grid, Listing
from conformance.skus.registry import Registry
from conformance.skus.schema import FindingKind
from conformance.skus.source import Place

Row = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    subject: str
    place: Place
    message: str
    fix: str
    cases: tuple[str, ...] = ()  # where the subject only counts them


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
            str(row["fix"]).partition("\nexpected_failures:")[0].replace("or add:", "or add the entry below"),
        )
        for row in rows
    ]
    if cells:
        yield Grid(["", "kind", "where", "finding", "edit"], cells)
    # Outside the table, which would fold their lines.
    if entries := [entry for row in rows if (entry := str(row["fix"]).partition("\nexpected_failures:")[2])]:
        yield Listing("expected_failures:" + "".join(entries))
    yield Listing(summary)
