"""The skips and xfails of any pytest project, from JUnit XML files labelled by SKU."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from conformance.errors import InputError
from conformance.reporting.audit.findings import Finding
from conformance.reporting.store import MAX_REPORT_BYTES, read_limited
from conformance.skus.source import Place


@dataclass(frozen=True)
class Result:
    outcome: str
    message: str
    place: Place


def read_junit(path: Path) -> Iterator[tuple[str, Result]]:
    try:
        root = ElementTree.fromstring(read_limited(path, MAX_REPORT_BYTES))
    except (ElementTree.ParseError, LookupError) as error:
        raise InputError(f"{path}: truncated or not XML ({error})") from None
    if root.tag not in ("testsuites", "testsuite"):
        raise InputError(f"{path}: not JUnit XML; its root is <{root.tag}>")
    for case in root.iter("testcase"):
        yield ".".join(filter(None, [case.get("classname"), case.get("name")])), _result(case, path)


def _result(case: ElementTree.Element, path: Path) -> Result:
    """pytest writes a test's own line only for a skip, or under `junit_family=legacy`."""
    line = case.get("line", "")
    place = Place(case.get("file", ""), int(line) + 1) if line.isdecimal() else Place(str(path), 1)
    if (failure := next((each for each in case if each.tag in ("failure", "error")), None)) is not None:
        message = failure.get("message", "")
        return Result(
            "xpassed" if re.match(r"\[XPASS|(Failed: )?Unexpected success", message) else "failed", message, place
        )
    if (skipped := case.find("skipped")) is None:
        return Result("passed", "", place)
    message = skipped.get("message", "")
    if "passes unexpectedly" in message:
        return Result("xpassed", message, place)
    if source := re.match(r"\(?'?([^\n']+?\.py)(?::|', )(\d{1,9})", skipped.text or ""):
        place = Place(source[1], int(source[2]))
    return Result("xfailed" if skipped.get("type") == "pytest.xfail" else "skipped", message, place)


def audit_junit(files: Sequence[tuple[str, Path]]) -> Iterator[Finding]:
    tests: dict[str, list[tuple[str, Result]]] = defaultdict(list)
    for sku, path in files:
        for test, result in read_junit(path):
            tests[test].append((sku, result))
    # A module that is skipped at collection on one machine shows as its tests on the others.
    ran_inside = {
        test[: dot.start()]
        for test, results in tests.items()
        if any(result.outcome != "skipped" for _, result in results)
        for dot in re.finditer(r"\.", test.partition("[")[0])
    }
    for test, results in tests.items():
        by_outcome: dict[str, dict[str, Result]] = defaultdict(dict)
        for sku, result in results:
            by_outcome[result.outcome][sku] = result
        if by_outcome.keys() == {"skipped"} and test not in ran_inside:
            first = results[0][1]
            message = f"skipped on every machine ({', '.join(by_outcome['skipped'])}): {first.message}"
            yield Finding(
                "skipped-everywhere",
                test,
                first.place,
                message,
                "add a machine that can run it, loosen the skip, or delete the test",
            )
        for sku, result in by_outcome.get("xpassed", {}).items():
            yield Finding(
                "unexpected-pass",
                test,
                result.place,
                f"passed on {sku} despite its xfail",
                f"take {sku} out of the xfail's condition",
            )
        others = {outcome: skus for outcome, skus in by_outcome.items() if outcome in ("passed", "failed")}
        if (xfailed := by_outcome.get("xfailed")) and others:
            elsewhere = "; ".join(f"{outcome} on {', '.join(skus)}" for outcome, skus in others.items())
            failing = ", ".join([*xfailed, *others.get("failed", ())])
            fix = f"make the xfail strict, with a condition that holds on just {failing}"
            yield Finding(
                "xfail-differs",
                test,
                next(iter(xfailed.values())).place,
                f"xfailed on {', '.join(xfailed)}; {elsewhere}",
                fix,
            )
