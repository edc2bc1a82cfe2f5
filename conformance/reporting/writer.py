"""Writes the report of one run as it goes on. It never changes the report of another."""

import json
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from conformance.core.errors import InputError
from conformance.core.records import REPORT_FORMAT, REPORT_VERSION, CaseRecord, Environment, Report
from conformance.reporting.standing import dispensable
from conformance.reporting.steps import Step
from conformance.reporting.store import MAX_REPORT_BYTES, NOT_STARTED, Stored, read_report

_ORDER = re.compile(rb'"order":\s*(\d{1,18})\b')
_END = b"\n]}\n"


def file_name(environment: Environment) -> str:
    """Differs between the jobs of a CI matrix, so that their reports can share a folder."""
    if not environment.device:
        return f"{NOT_STARTED}-{secrets.token_hex(4)}"
    if environment.origin == "emulated":
        return _slug(f"{environment.sku} emulated")
    gpu = "" if environment.device == "cpu" else f"{environment.name} {environment.device.replace(':', '')}"
    return _slug(f"{environment.sku} {gpu} torch {environment.versions.get('torch', '')}")


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")


def _locked(path: Path, held: ExitStack) -> bool:
    """Takes the lock of a report until `held` is closed, unless a running job has it."""
    lock = path.with_name(f".{path.name}.lock")
    try:
        held.enter_context(FileLock(lock, timeout=0))
    except Timeout:
        return False
    held.callback(lock.unlink, missing_ok=True)
    return True


def _is_taken_now(path: Path, held: ExitStack) -> bool:
    return not path.exists() and _locked(path, held) and not path.exists()


def claim(folder: Path, environment: Environment, held: ExitStack) -> Path:
    """A file that does not exist yet. It gets a suffix if the plain name is taken."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{file_name(environment)}.json"
    while not _is_taken_now(path, held):
        path = folder / f"{file_name(environment)}-{secrets.token_hex(4)}.json"
    return path


def _next_order(folder: Path) -> int:
    """The time in microseconds, unless a report that is already there claims a later one."""
    orders = [time.time_ns() // 1000]
    for path in folder.glob("*.json"):
        with suppress(OSError):  # another run may be tidying
            if path.stat().st_size <= MAX_REPORT_BYTES and (found := _ORDER.search(path.read_bytes())):
                orders.append(int(found[1]) + 1)
    return max(orders)


class ReportWriter:
    """The file is valid JSON after every call, with one case to a line so that git diffs stay small.

    A case costs only its own line: those that are over are appended, and those that have begun follow them.
    """

    def __init__(self, path: Path, environment: Environment, depth: str, **about: Any) -> None:
        """`about` holds further fields of the `Report`."""
        self.path, self.environment = path, environment
        self.records: dict[str, CaseRecord] = {}
        self.begun: dict[str, CaseRecord] = {}
        self.head = Report(
            format=REPORT_FORMAT,
            schema_version=REPORT_VERSION,
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            order=_next_order(path.parent),
            depth=depth,
            complete=False,
            environment=environment,
            cases=[],
        ).model_copy(update=about)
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

    def _append(self, over: list[CaseRecord]) -> None:
        if not self._length:
            self.save(complete=False)
        settled = _lines(over, self._count)
        tail = settled + _lines(list(self.begun.values()), self._count + len(over)) + _END
        # One write, padded and not cut, so that no kill finds the file half changed.
        tail = tail.ljust(self._length - self._settled)
        # The file first grows by blanks, so that it stays valid if the disk is full.
        with self.path.open("r+b") as file:
            file.seek(self._length)
            file.write(b" " * (self._settled + len(tail) - self._length))
        with self.path.open("r+b", buffering=0) as file:
            file.seek(self._settled)
            file.write(tail)
        self._length = self._settled + len(tail)
        self._settled, self._count = self._settled + len(settled), self._count + len(over)

    def save(self, complete: bool, problems: Sequence[str] = ()) -> None:
        head = self.head.model_copy(update={"complete": complete, "problems": list(problems)})
        cases = sorted(self.records.values(), key=lambda each: each.id)
        fields = json.dumps(head.model_dump(mode="json", exclude={"cases"}))
        text = fields[:-1].encode() + b', "cases": [' + _lines(cases, 0)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        scratch = self.path.with_name(f".{self.path.name}.tmp")
        try:
            scratch.write_bytes(text + _END)
            scratch.replace(self.path)
        finally:
            scratch.unlink(missing_ok=True)
        self._settled, self._count, self._length = len(text), len(cases), len(text + _END)

    def tidy(self, held: ExitStack) -> None:
        """Deletes the reports of which nothing counts any more, and then takes the plain name if that is free."""
        folder, name, steps = self.path.parent, file_name(self.environment), []
        for path in [*folder.glob(f"{_slug(self.environment.sku)}-*.json"), *folder.glob(f"{NOT_STARTED}*.json")]:
            with suppress(InputError):
                steps.append(Step.of(Stored(path, read_report(path))))
        for step in dispensable(steps):
            with ExitStack() as lock:
                if _locked(step.path, lock):
                    step.path.unlink(missing_ok=True)
        if _is_taken_now(plain := folder / f"{name}.json", held):
            self.path = self.path.rename(plain)


def _lines(records: Sequence[CaseRecord], before: int) -> bytes:
    lines = (
        f"{',' if number else ''}\n{each.model_dump_json(exclude_defaults=True)}"
        for number, each in enumerate(records, before)
    )
    return "".join(lines).encode()
