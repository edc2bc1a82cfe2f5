"""Findings from the registry alone."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from itertools import combinations

from conformance import catalogue
from conformance.reporting.audit.findings import Finding
from conformance.reporting.summary import some
from conformance.skus.conditions import meets
from conformance.skus.registry import Registry, in_range, ranges_of
from conformance.skus.schema import RULE_SECTIONS, ExpectedFailure, FindingKind, InlineRegion, ReviewedRule, Rule, Scope

# Patterns made only of these pieces name every test of a project.
_EVERYTHING = re.compile(r"(\*|[/:_]|tests?|user|\.py)*")
# A link is an address or a ticket's number. These words stand where one is still to be written.
_PLACEHOLDER = re.compile(r"\b(todo|tbd|fixme|x{3,})\b|<.*>|^[^\d/]*$|^n/a$", re.IGNORECASE)
_NO_REASON = re.compile(r"\W*((todo|tbd|fixme|x{3,}|n/a|none|<.*>)\W*)?", re.IGNORECASE)
_ORDINARY_MAGNITUDES = [1.5 * 2.0**exponent for exponent in range(-14, 16)]
_ORDINARY_SIZES = [2**exponent + more for exponent in range(1, 14) for more in (0, 1)]
Problem = tuple[FindingKind, str, str, str]  # the kind, the key that it is about, the message and the fix


def audit_registry(registry: Registry, today: date) -> Iterator[Finding]:
    longest = registry.file.audit_policy.max_review_days
    for section in ("expected_failures", "skips"):
        for name, entry in registry.rules(section).items():
            problems = [*_incomplete(entry, today, longest), *_blanket(entry)]
            if isinstance(entry, ExpectedFailure):
                problems += _unproven(entry)
                yield from _impossible_region(registry, name, entry)
            for kind, key, message, fix in problems:
                yield Finding(kind, name, registry.source.place(section, name, key), message, fix)
    yield from _of_overrides(registry)
    for section in RULE_SECTIONS:
        rules = registry.rules(section)
        for name, rule in rules.items():
            yield from _unmatched(registry, section, name, rule)
        if section != "policies":
            yield from _overlaps(registry, section, rules)


def _of_overrides(registry: Registry) -> Iterator[Finding]:
    for name, override in registry.file.overrides.items():
        # Whether a pair is looser than the derived tolerance depends on the inputs, so any pair may be.
        if override.factor is not None and override.factor <= 1:
            continue
        for kind, key, message, fix in _blanket(override):
            yield Finding(kind, name, registry.source.place("overrides", name, key), message, fix)
        if _says_nothing(override.reason):
            place = registry.source.place("overrides", name)
            message = "it loosens the derived tolerance, and gives no reason"
            yield Finding("unexplained-override", name, place, message, "add `reason:`, or remove the override")


def _incomplete(entry: ReviewedRule, today: date, longest_days: int) -> Iterator[Problem]:
    if _says_nothing(entry.reason):
        yield "missing-reason", "reason", "it gives no reason", "add `reason:` with the cause of the fault"
    if _PLACEHOLDER.search(entry.link):
        message = f"its link {entry.link!r} is a placeholder" if entry.link else "it has no link"
        yield "missing-link", "link", message, "add `link:` with the address of the bug report"
    if entry.review_by is None:
        yield "missing-review-date", "review_by", "it has no review date", "add `review_by: YYYY-MM-DD`"
    elif entry.review_by < today:
        fix = "check the link, then move `review_by` or remove the entry"
        yield "review-overdue", "review_by", f"its review was due on {entry.review_by}", fix
    elif (entry.review_by - today).days > longest_days:
        fix = f"set `review_by` at most {longest_days} days ahead"
        yield "distant-review", "review_by", f"its review is not due until {entry.review_by}", fix


def _says_nothing(reason: str) -> bool:
    return bool(_NO_REASON.fullmatch(reason))


def _covers_everything(region: str | InlineRegion) -> bool:
    """A layer alone narrows nothing worth having, and nor does a condition that every ordinary value meets."""
    if isinstance(region, str):
        return region == "everywhere"
    conditions = [
        (region.magnitude, _ORDINARY_MAGNITUDES),
        *((each, _ORDINARY_SIZES) for each in region.shape.values()),
    ]
    return all(meets(value, condition) for condition, values in conditions if condition for value in values)


def _blanket(entry: Rule) -> Iterator[Problem]:
    region, raises = getattr(entry, "region", "everywhere"), getattr(entry, "raises", "")
    for key, patterns in (("tests", entry.tests), ("cases", entry.cases if _covers_everything(region) else [])):
        for pattern in patterns:
            if "*" in pattern and _EVERYTHING.fullmatch(pattern):
                yield (
                    "blanket-entry",
                    key,
                    f"{pattern!r} names every test",
                    "name the files or tests that have the fault",
                )
    if raises.rpartition(".")[2] in ("Exception", "BaseException"):
        yield (
            "blanket-entry",
            "raises",
            f"`raises: {raises}` excuses any error",
            "name the exception that the fault raises",
        )


def _unproven(entry: ExpectedFailure) -> Iterator[Problem]:
    if entry.evidence == "measured" and not entry.witness and not entry.tests:
        fix = "add `witness: {values: [...]}` with an input that fails, or set `evidence: reported`"
        yield "missing-witness", "evidence", "it is measured, but has no witness", fix
    if entry.evidence == "reported":
        fix = "confirm it on a device, then set `evidence: measured` and give a witness"
        yield "reported", "evidence", "it is known only from a report, so it is not strict", fix


def is_users(pattern: str) -> bool:
    """The catalogue cannot know users' own cases."""
    return pattern.lower().startswith(catalogue.USER_PREFIX)


def _impossible_region(registry: Registry, name: str, entry: ExpectedFailure) -> Iterator[Finding]:
    if not entry.region or not isinstance(entry.region, str):
        return
    region = catalogue.REGIONS[entry.region]
    for pattern in entry.cases:
        cases = catalogue.matching([pattern])
        if cases and not any(catalogue.matches(region.cases, case) for case in cases):
            place = registry.source.place("expected_failures", name, "region")
            message = f"the region {region.name} holds no output of {pattern!r}, so it can excuse nothing there"
            fix = f"choose another region, or name cases among {', '.join(region.cases)}"
            yield Finding("region-cannot-apply", name, place, message, fix)


def _unmatched(registry: Registry, section: str, name: str, rule: Rule) -> Iterator[Finding]:
    for i, pattern in enumerate(rule.cases):
        if not is_users(pattern) and not catalogue.matching([pattern]):
            place = registry.source.place(section, name, "cases", i)
            yield Finding(
                "matches-no-case", name, place, f"{pattern!r} matches no case", "correct or remove this pattern"
            )
    skus, cases = registry.skus_in(rule.when), catalogue.matching(rule.cases)
    possible = bool(skus) and _can_meet(registry, rule.when, rule.when)
    if possible and cases and not any(map(is_users, rule.cases)):
        features = [registry.sku(sku).features for sku in skus]
        possible = any(
            all(has.get(need) for need in catalogue.cases()[case].requires) for has in features for case in cases
        )
    if not possible:
        message = "no machine can meet its `when` and run one of its cases"
        yield Finding(
            "matches-no-case",
            name,
            registry.source.place(section, name, "when"),
            message,
            "correct `when`, or remove the entry",
        )


def _overlaps(registry: Registry, section: str, rules: dict[str, Rule]) -> Iterator[Finding]:
    cases = {name: set(catalogue.matching(rule.cases)) for name, rule in rules.items()}
    shared_tests = _shared_tests(registry, section)
    for (first, one), (second, other) in combinations(rules.items(), 2):
        regions = {getattr(one, "excuses", ""), getattr(other, "excuses", "")}
        if len(regions) > 1 and "everywhere" not in regions:
            continue
        shared = sorted(cases[first] & cases[second]) + list(filter(is_users, _common(one.cases, other.cases)))
        shared += sorted(shared_tests.get((first, second), ()))
        if shared and _can_meet(registry, one.when, other.when):
            message = f"it and {first} ({registry.source.place(section, first)}) both apply to {some(shared)}"
            yield Finding(
                "overlap",
                second,
                registry.source.place(section, second),
                message,
                "merge them, or narrow `cases` or `when` of one",
            )


def _shared_tests(registry: Registry, section: str) -> dict[tuple[str, str], set[str]]:
    """For two rules, in either order, the `tests` patterns of one that the other covers."""
    shared = defaultdict(set)
    for name, rule in registry.rules(section).items():
        for pattern in rule.tests:
            for other in registry.naming(section, "", pattern):
                shared[name, other].add(pattern)
                shared[other, name].add(pattern)
    return shared


def _common(first: list[str], second: list[str]) -> list[str]:
    """The patterns of either list that the other list covers."""
    pairs = ((first, second), (second, first))
    return list(dict.fromkeys(pattern for own, other in pairs for pattern in own if catalogue.matches(other, pattern)))


def _can_meet(registry: Registry, one: Scope, other: Scope) -> bool:
    if not set(registry.skus_in(one)) & set(registry.skus_in(other)):
        return False
    if one.gpu_name and other.gpu_name and not _common(one.gpu_name, other.gpu_name):
        return False
    first, second = ranges_of(one), ranges_of(other)
    return all(_satisfiable(f"{first[key]},{second[key]}") for key in first.keys() & second.keys())


def _satisfiable(wanted: str) -> bool:
    """If any release is in a range, then one is at an end that the range names, or just above one, or is 0."""
    ends = re.findall(r"\d+(?:\.\d+)*", wanted)
    above = [f"{head}{dot}{int(last) + 1}" for end in ends for head, dot, last in [end.rpartition(".")]]
    return any(in_range(version, wanted) for version in ["0", *ends, *above, *(f"{end}.0.0.1" for end in ends)])
