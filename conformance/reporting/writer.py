"""Writes a report as its run goes on, and keeps the earlier results that the run does not replace."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from conformance.core.errors import InputError
from conformance.core.records import REPORT_FORMAT, REPORT_VERSION, CaseRecord, Environment, Report
from conformance.reporting.store import read_report

_END = b"\n]}\n"


def file_name(environment: Environment) -> str:
    """Differs between the jobs of a CI matrix, so that their reports can share a folder."""
    if environment.origin == "emulated":
        return _slug(f"{environment.sku} emulated")
    gpu = "" if environment.device == "cpu" else f"{environment.name} {environment.device.replace(':', '')}"
    return _slug(f"{environment.sku} {gpu} torch {environment.versions.get('torch', '')}")


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")


def identity(environment: Environment) -> str:
    """Two runs share a report only if they are on the same device, with the same libraries."""
    versions = {name: version for name, version in environment.versions.items() if name != "conformance"}
    facts = [environment.origin, environment.sku, environment.name, environment.device, environment.uuid, versions]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:8]


def _earlier(path: Path) -> Report | None:
    with suppress(InputError):
        return read_report(path)
    return None


def path_for(folder: Path, environment: Environment, taken: Sequence[Path] = ()) -> Path:
    """The plain name, unless another device's or another installation's results have it."""
    plain = folder / f"{file_name(environment)}.json"
    own = folder / f"{file_name(environment)}-{identity(environment)}.json"
    earlier = _earlier(plain)
    is_free = plain not in taken and (earlier is None or identity(earlier.environment) == identity(environment))
    return plain if is_free and not own.exists() else own


class ReportWriter:
    """The file is valid JSON after every call, with one case to a line so that git diffs stay small.

    A case costs only its own line: those that are over are appended, and those that have begun follow them.
    """

    def __init__(self, path: Path, environment: Environment, depth: str) -> None:
        self.path, self.environment, self.depth = path, environment, depth
        self.records: dict[str, CaseRecord] = {}
        self.begun: dict[str, CaseRecord] = {}
        self._created = datetime.now(timezone.utc).isoformat(timespec="seconds")
        earlier = _earlier(path)
        self._earlier = earlier if earlier and identity(earlier.environment) == identity(environment) else None
        self._carried = {
            each.id: each.model_copy(update={"carried_from": each.carried_from or self._earlier.created})
            for each in (self._earlier.cases if self._earlier else ())
            if self._earlier
        }
        # Where the cases that are over end, how many they are, and how long the file is.
        self._settled, self._count, self._length = 0, 0, 0

    def begin(self, record: CaseRecord) -> None:
        self.begun[record.id] = record
        self._append([])

    def add(self, record: CaseRecord) -> None:
        self.begun.pop(record.id, None)
        self._append([record])
        self.records[record.id] = record

    def discard(self, case_id: str) -> None:
        self.begun.pop(case_id, None)

    def forget(self, is_gone: Callable[[CaseRecord], bool]) -> None:
        self._carried = {case_id: each for case_id, each in self._carried.items() if not is_gone(each)}

    def _append(self, over: list[CaseRecord]) -> None:
        """A case that replaces an earlier result stands twice until `save`, and a reader takes the later."""
        if not self._length:
            self.save(complete=False)
        settled = _lines(over, self._count)
        tail = settled + _lines(list(self.begun.values()), self._count + len(over)) + _END
        # One write, padded and not cut, so that no kill finds the file half changed.
        tail = tail.ljust(self._length - self._settled)
        with self.path.open("r+b", buffering=0) as file:
            file.seek(self._settled)
            file.write(tail)
        self._length = self._settled + len(tail)
        self._settled, self._count = self._settled + len(settled), self._count + len(over)

    def save(self, complete: bool, selection: str = "", problems: Sequence[str] = ()) -> None:
        if selection and self._earlier:
            # Part of a run cannot make up for what the last one missed, and does not undo what it covered.
            complete, selection = complete and self._earlier.complete, selection if self._earlier.selection else ""
        head = Report(
            format=REPORT_FORMAT,
            schema_version=REPORT_VERSION,
            created=self._created,
            depth=self.depth,
            complete=complete,
            environment=self.environment,
            cases=[],
            selection=selection,
            problems=list(problems),
        )
        cases = sorted((self._carried | self.records).values(), key=lambda each: each.id)
        text = (
            json.dumps(head.model_dump(mode="json", exclude={"cases"}))[:-1].encode()
            + b', "cases": ['
            + _lines(cases, 0)
        )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        scratch = self.path.with_name(f".{self.path.name}.{os.getpid()}.tmp")
        scratch.write_bytes(text + _END)
        scratch.replace(self.path)
        self._settled, self._count, self._length = len(text), len(cases), len(text + _END)


def _lines(records: Sequence[CaseRecord], before: int) -> bytes:
    lines = (
        f"{',' if number else ''}\n{each.model_dump_json(exclude_defaults=True)}"
        for number, each in enumerate(records, before)
    )
    return "".join(lines).encode()
