"""Writes a report as its run goes on, and keeps the earlier results that the run does not replace."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from conformance.core.errors import InputError
from conformance.core.records import REPORT_FORMAT, REPORT_VERSION, CaseRecord, Environment, Report
from conformance.reporting.store import read_report

_END = b"\n]}\n"


@dataclass(frozen=True)
class Job:
    """The commit and the CI run that a pytest process belongs to, and the cases that it leaves to other shards."""

    commit: str = ""
    ci_run: str = ""
    left_to_other_shards: frozenset[str] = frozenset()


NO_JOB = Job()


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


def _locked(path: Path, held: ExitStack) -> bool:
    """Takes the lock of a report, unless a running job has it."""
    try:
        held.enter_context(FileLock(path.with_name(f".{path.name}.lock"), timeout=0))
    except Timeout:
        return False
    return True


def claim(folder: Path, environment: Environment, held: ExitStack) -> list[Path]:
    """The file to write, and then any others in which finished jobs left results of this device.

    A file gets a suffix if its name is taken by another device, other libraries or a job that is still running.
    All of them stay locked until `held` is closed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    plain, own = folder / f"{file_name(environment)}.json", f"{file_name(environment)}-{identity(environment)}"

    def is_ours_to_write(path: Path) -> bool:
        with ExitStack() as lock:
            if not _locked(path, lock):
                return False
            if (earlier := _earlier(path)) and identity(earlier.environment) != identity(environment):
                return False
            held.push(lock.pop_all())
            return True

    suffixed = (folder / f"{own}{f'-{number}' if number > 1 else ''}.json" for number in count(1))
    target = next(filter(is_ours_to_write, chain([plain], suffixed)))
    others = [path for path in sorted(folder.glob(f"{own}*.json")) if path != target]
    return [target, *filter(is_ours_to_write, others)]


class ReportWriter:
    """The file is valid JSON after every call, with one case to a line so that git diffs stay small.

    A case costs only its own line: those that are over are appended, and those that have begun follow them.
    """

    def __init__(
        self, path: Path, environment: Environment, depth: str, job: Job = NO_JOB, absorbed: Sequence[Path] = ()
    ) -> None:
        """The results in the files of `absorbed` move into this one."""
        self.path, self.environment, self.depth, self.job = path, environment, depth, job
        self.records: dict[str, CaseRecord] = {}
        self.begun: dict[str, CaseRecord] = {}
        self._absorbed = list(absorbed)
        self._created = datetime.now(timezone.utc).isoformat(timespec="seconds")
        found = [each for each in map(_earlier, (path, *absorbed)) if each]
        earlier = [each for each in found if identity(each.environment) == identity(environment)]
        self._earlier = earlier[0] if earlier else None
        dated = [
            each.model_copy(update={"carried_from": each.carried_from or report.created})
            for report in earlier
            for each in report.cases
        ]
        self._carried = {each.id: each for each in sorted(dated, key=lambda each: each.carried_from)}
        # The results of another commit or CI run do not stand in for a shard of this one.
        delivered = {
            case
            for report in earlier
            if (report.commit, report.ci_run) == (job.commit, job.ci_run)
            for case in {each.id for each in report.cases}.difference(report.awaited)
        }
        self._awaited = {*job.left_to_other_shards, *(case for each in earlier for case in each.awaited)} - delivered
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
        """Drops what earlier runs said of tests that are no longer there."""
        still_there = self.job.left_to_other_shards
        self._carried = {case: each for case, each in self._carried.items() if case in still_there or not is_gone(each)}
        self._awaited &= still_there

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
            awaited=sorted(self._awaited - self.records.keys()),
            commit=self.job.commit,
            ci_run=self.job.ci_run,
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
        while self._absorbed:
            self._absorbed.pop().unlink(missing_ok=True)
        self._settled, self._count, self._length = len(text), len(cases), len(text + _END)


def _lines(records: Sequence[CaseRecord], before: int) -> bytes:
    lines = (
        f"{',' if number else ''}\n{each.model_dump_json(exclude_defaults=True)}"
        for number, each in enumerate(records, before)
    )
    return "".join(lines).encode()
