"""Writes and reads report files."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from pydantic import BaseModel, ValidationError

from conformance.errors import InputError
from conformance.records import REPORT_FORMAT, REPORT_VERSION, CaseRecord, Environment, Report

MAX_REPORT_BYTES = 64 << 20


def file_name(environment: Environment) -> str:
    """Differs between the jobs of a CI matrix, so that their reports can share a folder."""
    if environment.origin == "emulated":
        return _slug(f"{environment.sku} emulated")
    gpu = "" if environment.device == "cpu" else f"{environment.name} {environment.device.replace(':', '')}"
    return _slug(f"{environment.sku} {gpu} torch {environment.versions.get('torch', '')}")


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")


class ReportWriter:
    """Rewrites the whole file atomically at each save, with one case per line so that git diffs stay small."""

    def __init__(self, path: Path, environment: Environment, depth: str) -> None:
        self.path, self.environment = path, environment
        self.records: dict[str, CaseRecord] = {}
        self._lines: dict[str, str] = {}
        created = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._head = {"format": REPORT_FORMAT, "schema_version": REPORT_VERSION, "created": created, "depth": depth}

    def add(self, record: CaseRecord) -> None:
        self.records[record.id], self._lines[record.id] = (record, record.model_dump_json(exclude_defaults=True))

    def discard(self, case_id: str) -> None:
        del self.records[case_id], self._lines[case_id]

    def save(self, complete: bool) -> None:
        head = json.dumps(self._head | {"complete": complete, "environment": self.environment.model_dump()})
        cases = ",\n".join(self._lines[case_id] for case_id in sorted(self._lines))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        scratch = self.path.with_name(f".{self.path.name}.{os.getpid()}.tmp")
        scratch.write_text(f'{head[:-1]}, "cases": [\n{cases}\n]}}\n', encoding="utf-8")
        scratch.replace(self.path)


@dataclass(frozen=True)
class Stored:
    path: Path
    report: Report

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
    """One at a time, so that a caller need not hold them all."""
    for path in report_files(paths):
        yield Stored(path, read_report(path))


def read_limited(path: Path, limit: int) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


class _Head(BaseModel):
    format: object = None
    schema_version: object = None


def read_report(path: Path) -> Report:
    try:
        text = read_limited(path, MAX_REPORT_BYTES).decode("utf-8-sig")
        return Report.model_validate_json(text)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text, so not a report") from None
    except ValidationError as error:
        problem = error.errors()[0]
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
