"""The skips and xfails of any pytest project, from JUnit XML files labelled by SKU."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from conformance.core.errors import InputError
from conformance.reporting.audit.findings import Finding
from conformance.reporting.store import MAX_REPORT_BYTES, read_limited
from conformance.skus.source import Place


@dataclass(frozen=True)
class Result:
    outcome: str
    message: str
    place: Place


def read_junit(path: Path) -> Iterator[tuple[str, Result]]:
    text = read_limited(path, MAX_REPORT_BYTES)
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: truncated, not XML, or in an encoding that cannot be read ({error})") from None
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
    """One finding for each test function and reason, however many parameters it has."""
    tests: dict[str, list[tuple[str, Result]]] = defaultdict(list)
    for sku, path in files:
        results = list(read_junit(path))
        if not results:
            yield Finding(
                "nothing-checked", path.name, Place(str(path), 1), f"it holds no test from {sku}", "run the tests again"
            )
        for test, result in results:
            tests[test].append((sku, result))
    # A module that is skipped at collection on one machine shows as its tests on the others.
    ran_inside = {
        test[: dot.start()]
        for test, results in tests.items()
        if any(result.outcome != "skipped" for _, result in results)
        for dot in re.finditer(r"\.", test.partition("[")[0])
    }
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for test, outcomes in tests.items():
        for finding in _of_one_test(test, outcomes) if test not in ran_inside else ():
            # Reasons often quote a parameter.
            groups[finding.kind, _function_of(test), re.sub(r"\d+", "", finding.message)].append(finding)
    for (_, function, _), found in groups.items():
        several = f"{len(found)} of its cases: " if len(found) > 1 else ""
        yield replace(found[0], subject=function if several else found[0].subject, message=several + found[0].message)


def _function_of(test: str) -> str:
    """PyTorch's own `parametrize` spells parameters into the name, from the first digit or capital on."""
    if "[" in test:
        return test.partition("[")[0]
    owner, dot, name = test.rpartition(".")
    return owner + dot + re.sub(r"_[a-z]*(_?[\dA-Z]|_(bfloat|float|cuda|cpu)).*", "", name)


def _of_one_test(test: str, results: list[tuple[str, Result]]) -> Iterator[Finding]:
    """A pass beside an xfail is what a strict xfail with a right condition gives, so it is no finding."""
    by_outcome: dict[str, dict[str, Result]] = defaultdict(dict)
    for sku, result in results:
        by_outcome[result.outcome][sku] = result
    first = results[0][1]
    if by_outcome.keys() == {"skipped"}:
        message = f"skipped on every machine ({', '.join(by_outcome['skipped'])}): {first.message}"
        fix = "add a machine that can run it, loosen the skip, or delete the test"
        yield Finding("skipped-everywhere", test, first.place, message, fix)
    for sku, result in by_outcome["xpassed"].items():
        yield Finding(
            "unexpected-pass",
            test,
            result.place,
            f"passed on {sku} despite its xfail",
            f"take {sku} out of the xfail's condition",
        )
    xfailed, failed = by_outcome["xfailed"], by_outcome["failed"]
    if bare := [sku for sku, result in xfailed.items() if not result.message.strip()]:
        fix = "give the xfail a reason, or move it into the registry with `tests:`"
        yield Finding(
            "missing-reason", test, xfailed[bare[0]].place, f"xfailed on {', '.join(bare)} with no reason", fix
        )
    if xfailed and failed:
        message = f"xfailed on {', '.join(xfailed)}; failed on {', '.join(failed)}"
        fix = f"make the xfail strict, with a condition that holds on just {', '.join([*xfailed, *failed])}"
        yield Finding("xfail-differs", test, next(iter(xfailed.values())).place, message, fix)
