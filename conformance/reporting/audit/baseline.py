"""A committed list of findings that are known, so that only new ones fail."""

from pathlib import Path

from conformance.core.errors import InputError
from conformance.reporting.audit.findings import Row
from conformance.reporting.store import read_text

_HEADING = "# Findings that `conformance audit --baseline` lets pass: the kind, then what it is about.\n"
# These say that evidence is missing, which no list may excuse.
_NEVER_KNOWN = ("incomplete-run", "nothing-checked", "missing-sku")


def _key(kind: str, subject: str) -> str:
    """Without a test's parameters, so that it holds when they change."""
    return " ".join(f"{kind} {subject if subject.startswith('user/') else subject.partition('[')[0]}".split())


def _keys(row: Row) -> set[str]:
    return {_key(row["kind"], subject) for subject in row.get("cases", [row["subject"]])}


def write(path: Path, rows: list[Row]) -> None:
    keys = sorted({key for row in rows if row["kind"] not in _NEVER_KNOWN for key in _keys(row)})
    try:
        path.write_text(_HEADING + "".join(f"{key}\n" for key in keys), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def new_ones(path: Path, rows: list[Row]) -> list[Row]:
    known = {" ".join(line.split()) for line in read_text(path).splitlines()}
    return [row for row in rows if not _keys(row) <= known or row["kind"] in _NEVER_KNOWN]
