"""Reads report files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from pydantic import BaseModel, ValidationError

from conformance.catalogue import cases
from conformance.core.errors import InputError
from conformance.core.records import NO_DEVICE, REPORT_FORMAT, REPORT_VERSION, Environment, Report

# The start of the name of a report that was written before its run knew its device.
NOT_STARTED = "not-started"
MAX_REPORT_BYTES = 64 << 20
# Parsing takes many times a file's size in memory, so a larger file is parsed only if it names our format.
_SMALL_FILE = 1 << 18
_OUR_FORMAT = re.compile(rf'"format"\s*:\s*"{REPORT_FORMAT}"')


@dataclass(frozen=True)
class Stored:
    """A run and its file. If it was joined from several, `elsewhere` has the file of each case that is in another.

    `commits` are those at which its results were obtained. `cleared_by` describes the run that would clear each failed
    case, and under "" the one that would finish it.
    """

    path: Path
    report: Report
    elsewhere: Mapping[str, Path] = field(default_factory=dict)
    commits: frozenset[str] = frozenset()
    cleared_by: Mapping[str, str] = field(default_factory=dict)

    @property
    def environment(self) -> Environment:
        return self.report.environment


def report_files(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for every .json file below it."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = (
            sorted(each for each in path.rglob("*.json") if not each.name.startswith(".")) if path.is_dir() else [path]
        )
        if not found:
            raise InputError(f"{path}: no .json reports in this folder")
        files |= {each.resolve(): each for each in found}
    return list(files.values())


def read_reports(paths: Iterable[Path]) -> Iterator[Stored]:
    """Each file on its own. `shards.read_runs` joins those that belong together."""
    for path in report_files(paths):
        yield Stored(path, read_report(path))


def read_limited(path: Path, limit: int) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return read_limited(path, MAX_REPORT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text") from None


def time_of(text: str, path: Path) -> datetime:
    try:
        time = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise InputError(f"{path}: {text!r} is not a date and time") from None
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


class _Head(BaseModel):
    format: object = None
    schema_version: object = None


def _left_on_a_full_disk(path: Path) -> Report:
    return Report(
        format=REPORT_FORMAT,
        schema_version=REPORT_VERSION,
        created=datetime.fromtimestamp(path.stat().st_mtime, timezone.utc).isoformat(),
        depth="quick",
        complete=False,
        environment=NO_DEVICE,
        cases=[],
        problems=["it could not write its report"],
    )


def _upgraded(report: Report, path: Path) -> Report:
    """Fills in what earlier releases did not record, so that nothing else has to know of them."""
    report.order = report.order or int(time_of(report.created, path).timestamp() * 1e6)
    is_of_the_suites = report.environment.origin == "measured" and any(each.id in cases() for each in report.cases)
    if is_of_the_suites and not (report.complete or report.project or report.selection):
        # Up to 0.2, a report did not list its planned cases. Those of the built-in suites are known.
        report.planned = [case.id for case in cases().values() if case.runs_at(report.depth)]
    return report


def read_report(path: Path) -> Report:
    try:
        text = read_limited(path, MAX_REPORT_BYTES).decode("utf-8-sig")
        if not text and path.name.startswith(NOT_STARTED):
            return _upgraded(_left_on_a_full_disk(path), path)
        if len(text) > _SMALL_FILE and not _OUR_FORMAT.search(text):
            raise InputError(f"{path}: not an fp8-conformance report")
        report = Report.model_validate_json(text)
        # A run that died may have written a case after the result that it replaces.
        report.cases = list({each.id: each for each in report.cases}.values())
        return _upgraded(report, path)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text, so not a report") from None
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    if problem["type"] == "json_invalid":
        raise InputError(f"{path}: truncated or not JSON ({problem['ctx']['error']})")
    head = _Head.model_validate_json(text) if problem["loc"] else _Head()
    if head.format != REPORT_FORMAT:
        raise InputError(f"{path}: not an fp8-conformance report")
    if isinstance(head.schema_version, int) and head.schema_version > REPORT_VERSION:
        raise InputError(
            f"{path}: report schema {head.schema_version} is newer than this release reads ({REPORT_VERSION}); upgrade"
        )
    raise InputError(f"{path}: damaged report: {'.'.join(map(str, problem['loc']))}: {problem['msg']}")
