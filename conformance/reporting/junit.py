"""Reads the JUnit XML that pytest writes, back into node ids and outcomes."""

import re
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cache
from os.path import isfile
from pathlib import Path
from xml.etree import ElementTree

from conformance.core.errors import InputError
from conformance.reporting.store import MAX_REPORT_BYTES, read_limited, time_of
from conformance.skus.source import Place


@dataclass(frozen=True)
class Result:
    """`name` is the test's dotted name in the XML. A module that was skipped or broke in collection has one too.

    `outcome` is passed, failed, error, skipped, xfailed, xpassed or uncollected.
    """

    name: str
    node: str
    place: Place
    outcome: str
    message: str


@dataclass(frozen=True)
class JunitRun:
    sku: str
    path: Path
    started: datetime
    results: list[Result]

    @property
    def executed_something(self) -> bool:
        return any(each.outcome in ("passed", "failed", "xfailed", "xpassed") for each in self.results)


def read_junit(sku: str, path: Path) -> JunitRun:
    text = read_limited(path, MAX_REPORT_BYTES)
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: truncated, not XML, or in an encoding that cannot be read ({error})") from None
    if root.tag not in ("testsuites", "testsuite"):
        raise InputError(f"{path}: not JUnit XML; its root is <{root.tag}>")
    times = [time_of(stamp, path) for suite in root.iter("testsuite") if (stamp := suite.get("timestamp"))]
    started = min(times, default=datetime.fromtimestamp(path.stat().st_mtime, timezone.utc))
    file_of = cache(_file_and_classes)
    results = []
    for case in root.iter("testcase"):
        owner, name = case.get("classname", ""), case.get("name", "")
        file, classes = file_of(owner or name)
        node = "::".join([file, *classes, name] if owner else [file, *classes])
        place = Place(file, _line(case, file))
        results.append(Result(f"{owner}.{name}" if owner else name, node, place, *_outcome(case)))
    return JunitRun(sku, path, started, results)


def _file_and_classes(dotted: str) -> tuple[str, list[str]]:
    """The XML puts dots between folders, the file and the classes alike.

    The file is looked for under the current folder. Where it is not there, the classes start at the first capital.
    """
    parts = dotted.split(".")
    existing = [end for end in range(len(parts), 0, -1) if isfile("/".join(parts[:end]) + ".py")]  # noqa: PTH113
    capitals = [index for index, part in enumerate(parts) if index and part[:1].isupper()]
    end = next(iter(existing + capitals), len(parts))
    return "/".join(parts[:end]) + ".py", parts[end:]


def _line(case: ElementTree.Element, file: str) -> int:
    """pytest writes a line under `junit_family=legacy`, and for a skip, though that may be a line of a helper."""
    if re.fullmatch(r"\d{1,9}", line := case.get("line", "")):
        return int(line) + 1
    source = re.match(r"\(?'?([^\n']+?\.py)(?::|', )(\d{1,9})", case.findtext("skipped") or "")
    return int(source[2]) if source and source[1].endswith(file) else 1


def _outcome(case: ElementTree.Element) -> tuple[str, str]:
    if (failure := case.find("failure")) is not None:
        message = failure.get("message", "")
        return "xpassed" if re.match(r"\[XPASS|(Failed: )?Unexpected success", message) else "failed", message
    if (error := case.find("error")) is not None:
        message = error.get("message", "")
        return "uncollected" if message == "collection failure" else "error", message
    if (skipped := case.find("skipped")) is None:
        return "passed", ""
    message = skipped.get("message", "")
    if "passes unexpectedly" in message:
        return "xpassed", message
    if message == "collection skipped" and (
        reason := re.search(r"Skipped: (.*)['\"]\)$", skipped.text or "", re.DOTALL)
    ):
        message = reason[1]
    return "xfailed" if skipped.get("type") == "pytest.xfail" and "[NOTRUN]" not in message else "skipped", message
