"""The skips and xfails of any pytest project, from JUnit XML files labelled by SKU."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance.reporting.audit.findings import Finding
from conformance.reporting.audit.moving import entries_to_move, owners
from conformance.reporting.junit import JunitRun, Result
from conformance.reporting.summary import counted, some
from conformance.skus.registry import Registry
from conformance.skus.source import Place


def audit_junit(registry: Registry, runs: Sequence[JunitRun]) -> Iterator[Finding]:
    tests: dict[str, list[tuple[str, Result]]] = defaultdict(list)
    for run in runs:
        yield from _of_one_run(run)
        for result in run.results:
            tests[result.node].append((run.sku, result))
    # A module that is skipped at collection on one machine shows as its tests on the others.
    ran = [node for node, results in tests.items() if any(result.outcome != "skipped" for _, result in results)]
    ran_inside = {owner for node in ran for owner in owners(node)}
    groups: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for node, results in tests.items():
        for finding in _of_one_test(results) if node not in ran_inside else ():
            groups[finding.kind, finding.place.file, finding.details].append(finding)
    for first, *others in groups.values():
        names = [each.subject for each in (first, *others)]
        subject = f"{counted(len(names), 'test')} ({some(names, 2)})" if others else first.subject
        yield replace(first, subject=subject, cases=tuple(names))
    yield from entries_to_move(registry, tests, ran_inside)


def _of_one_run(run: JunitRun) -> Iterator[Finding]:
    name, place = run.path.name, Place(str(run.path), 1)
    if not run.results:
        yield Finding("nothing-checked", name, place, f"it holds no test from {run.sku}", "run the tests again")
    if broken := [each.name for each in run.results if each.outcome == "uncollected"]:
        message = f"{some(broken)} could not be collected on {run.sku}"
        yield Finding("incomplete-run", name, place, message, "fix the error, and run the tests again")


def _of_one_test(results: list[tuple[str, Result]]) -> Iterator[Finding]:
    by_outcome: dict[str, dict[str, Result]] = defaultdict(dict)
    for sku, result in results:
        by_outcome[result.outcome][sku] = result
    first = results[0][1]
    test, place = first.name, first.place
    if by_outcome.keys() == {"skipped"}:
        message = f"skipped on every machine ({', '.join(by_outcome['skipped'])}): {first.message}"
        fix = "add a machine that can run it, loosen the skip, or delete the test"
        # Reasons often quote a parameter or a version.
        reason = re.sub(r"\d+", "N", min(result.message for _, result in results))
        yield Finding("skipped-everywhere", test, place, message, fix, details=(reason,))
    for sku in by_outcome["xpassed"]:
        message, fix = f"passed on {sku} despite its xfail", f"take {sku} out of the xfail's condition"
        yield Finding("unexpected-pass", test, place, message, fix, details=(sku,))
    xfailed, failed = by_outcome["xfailed"], by_outcome["failed"] | by_outcome["error"]
    for sku, result in failed.items():
        message = f"failed on {sku}: {result.message.partition(chr(10))[0]}"
        fix = "fix it, or expect the failure in the registry with `tests:`"
        yield Finding("uncovered-failure", test, place, message, fix, details=(sku,))
    if bare := [sku for sku, result in xfailed.items() if not result.message.strip()]:
        fix = "give the xfail a reason, or move it into the registry with `tests:`"
        message = f"xfailed on {', '.join(bare)} with no reason"
        yield Finding("missing-reason", test, place, message, fix, details=tuple(bare))
    if xfailed and failed:
        message = f"xfailed on {', '.join(xfailed)}; failed on {', '.join(failed)}"
        fix = f"make the xfail strict, with a condition that holds on just {', '.join([*xfailed, *failed])}"
        yield Finding("xfail-differs", test, place, message, fix, details=tuple(failed))
