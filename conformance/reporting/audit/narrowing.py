"""The smallest edit that keeps an entry wherever it failed, and drops it wherever it only passed."""

from collections.abc import Callable, Iterator
from typing import Any

from packaging.specifiers import SpecifierSet

from conformance import catalogue
from conformance.reporting.audit.evidence import Sighting
from conformance.skus.registry import VERSION_KEYS, Registry, in_range, release_of
from conformance.skus.schema import ExpectedFailure
from conformance.skus.suggesting import keys_text

# A key of the entry, its narrowed value, and whether that still covers a sighting.
Cut = tuple[str, Any, Callable[[Sighting], bool]]


def narrowed(registry: Registry, entry: ExpectedFailure, failed: set[Sighting], passed: set[Sighting]) -> str | None:
    """As YAML lines to put in the entry. What was never run stays covered. None if no edit parts the two."""
    if not failed and (bound := upper_bound(entry, passed)):
        return bound
    edits: dict[str, Any] = {}
    remaining = set(passed)
    cuts = list(_cuts(registry, entry, failed, passed))
    while remaining:
        # The first of the most effective cuts, and SKUs come first.
        key, value, covers = max(
            cuts, key=lambda cut: sum(not cut[2](each) for each in remaining), default=("", None, bool)
        )
        if all(map(covers, remaining)):
            return None
        edits[key], remaining = value, set(filter(covers, remaining))
    keys = {}
    if "cases" in edits:
        keys["tests" if entry.tests else "cases"] = edits.pop("cases")
    if edits:
        keys["when"] = entry.when.model_dump(exclude_none=True) | edits
        if "skus" in edits:
            keys["when"].pop("capability", None)
    return keys_text(keys)


def upper_bound(entry: ExpectedFailure, passed: set[Sighting]) -> str | None:
    """A `when` that ends below the versions that passed. Older ones may still fail, so no case is dropped for them."""
    # The last keys are the libraries, which are the likeliest to hold the fix.
    for index, key in reversed(list(enumerate(VERSION_KEYS))):
        current = getattr(entry.when, key)
        releases = [release_of(setting.versions[index]) for _, setting in passed]
        if not current or None in releases:
            continue
        oldest = min(filter(None, releases))
        starts = [release_of(each.version) for each in SpecifierSet(current) if each.operator in (">", ">=", "==")]
        if all(start and start < oldest for start in starts):
            return keys_text({"when": entry.when.model_dump(exclude_none=True) | {key: f"{current},<{oldest}"}})
    return None


def _cuts(registry: Registry, entry: ExpectedFailure, failed: set[Sighting], passed: set[Sighting]) -> Iterator[Cut]:
    def only_passing(of: Callable[[Sighting], Any]) -> set[Any]:
        return set(map(of, passed)) - set(map(of, failed))

    clean_skus = only_passing(lambda each: each[1].sku)
    if skus := [
        sku for sku in registry.skus_in(entry.when) if sku not in clean_skus and (sku != "unknown" or entry.when.skus)
    ]:
        yield "skus", skus, lambda each: each[1].sku not in clean_skus

    clean_cases = only_passing(lambda each: each[0])
    cases = {*catalogue.matching(entry.cases), *(case for case, _ in failed)} - clean_cases
    if cases:
        yield "cases", sorted(cases), lambda each: each[0] not in clean_cases

    if failed:
        for key in (*VERSION_KEYS, "sm_count"):
            yield from _range_cut(key, getattr(entry.when, key), failed, passed)
        names = sorted({each[1].gpu_name for each in failed})
        yield "gpu_name", names, lambda each: each[1].gpu_name in names


def _range_cut(key: str, current: str | None, failed: set[Sighting], passed: set[Sighting]) -> Iterator[Cut]:
    def of(sighting: Sighting) -> object:
        setting = sighting[1]
        return setting.sm_count if key == "sm_count" else setting.versions[VERSION_KEYS.index(key)]

    releases = [release_of(value) for value in set(map(of, failed))]
    failing = {release for release in releases if release}
    clean = {release for value in set(map(of, passed)) if (release := release_of(value))} - failing
    if None in releases or not clean:
        return
    low, high = min(failing), max(failing)
    parts = [f">{below}" for below in [max((each for each in clean if each < low), default=None)] if below]
    parts += [f"<{above}" for above in [min((each for each in clean if each > high), default=None)] if above]
    parts += [f"!={each}" for each in sorted(clean) if low < each < high]
    wanted = ",".join(filter(None, [current, *parts]))
    yield key, wanted, lambda each: in_range(of(each), wanted)
