"""A committed list of findings that are known, so that only new ones fail."""

from collections.abc import Iterator
from pathlib import Path

from conformance.core.errors import InputError
from conformance.reporting.audit.findings import Finding, Row
from conformance.reporting.document import printable
from conformance.reporting.store import read_text
from conformance.reporting.summary import counted, some
from conformance.skus.source import Place

_HEADING = "# Findings that `conformance audit --baseline` lets pass: the kind, what it is about | what was found.\n"
# These say that evidence is missing, which no list may excuse.
_NEVER_KNOWN = ("incomplete-run", "nothing-checked", "missing-sku", "missing-shard", "old-run")


def _line(text: str) -> str:
    return " ".join(printable(text).split())


def _facts(row: Row) -> Iterator[tuple[str, list[str]]]:
    """Each test or entry of a finding, with the lines that would excuse it. The first is the one that we write.

    A shorter line excuses whatever is found of its subject, and a test's name stands for all its parameters.
    """
    for subject in row.get("cases", [row["subject"]]):
        about = f"{row['kind']} {subject}"
        for detail in row.get("details", [row["message"]]):
            yield subject, [_line(f"{about} | {detail}"), _line(about), _line(about.partition("[")[0])]


def write(path: Path, rows: list[Row]) -> None:
    lines = sorted({lines[0] for row in rows if row["kind"] not in _NEVER_KNOWN for _, lines in _facts(row)})
    try:
        path.write_text(_HEADING + "".join(f"{line}\n" for line in lines), "utf-8", "backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _read(path: Path) -> dict[str, int]:
    """Each line with its number."""
    lines = enumerate(map(_line, read_text(path).splitlines()), 1)
    return {line: number for number, line in lines if line and not line.startswith("#")}


def new_ones(path: Path, rows: list[Row]) -> list[Row]:
    known, found = _read(path), []
    for row in rows:
        subjects = list(dict.fromkeys(subject for subject, lines in _facts(row) if known.keys().isdisjoint(lines)))
        if row["kind"] in _NEVER_KNOWN or len(subjects) == len(row.get("cases", [row["subject"]])):
            found.append(row)
        elif subjects:
            found.append(
                row | {"cases": subjects, "message": f"{row['message']}. Not in the baseline: {some(subjects)}"}
            )
    return found


def unused_lines(path: Path, rows: list[Row]) -> Iterator[Finding]:
    used = {line for row in rows for _, lines in _facts(row) for line in lines}
    if unused := {line: number for line, number in _read(path).items() if line not in used}:
        yield Finding(
            "unused-baseline-line",
            counted(len(unused), "line"),
            Place(str(path), min(unused.values())),
            f"no finding matches {some(list(unused))}",
            "delete them, or pass --update-baseline, so that they cannot hide a finding that comes back",
            tuple(unused),
        )
