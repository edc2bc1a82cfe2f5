"""Ready registry entries for the tests that a project's own code skips or xfails on only some of its GPUs."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from conformance.core.records import REGISTRY_SKIP
from conformance.reporting.audit.findings import Finding
from conformance.reporting.junit import Result
from conformance.reporting.summary import counted, some
from conformance.skus.registry import Registry
from conformance.skus.suggesting import named_entry

_SECTIONS = {"skipped": "skips", "xfailed": "expected_failures"}
Results = Sequence[tuple[str, Result]]  # each with its SKU


def owners(node: str) -> list[str]:
    """The file, the classes and, for a test with parameters, the function that a test lies in. The widest is first."""
    function, bracket, _ = node.partition("[")
    return [function[: gap.start()] for gap in re.finditer("::", function)] + ([function] if bracket else [])


def entries_to_move(registry: Registry, tests: Mapping[str, Results], ran_inside: set[str]) -> Iterator[Finding]:
    """One entry for each reason and set of SKUs. `ran_inside` holds the files in which some machine ran a test."""
    groups: dict[tuple[str, tuple[str, ...], str], list[Result]] = defaultdict(list)
    for node, results in tests.items():
        for outcome in _SECTIONS:
            same = [(sku, result) for sku, result in results if result.outcome == outcome]
            skus, others = {sku for sku, _ in same}, {sku for sku, result in results if result.outcome != outcome}
            # An entry cannot tell two machines of one SKU apart.
            differs = same and (others or node in ran_inside) and skus.isdisjoint(others)
            if differs and not _is_from_the_registry(registry, same[0][1]):
                groups[outcome, tuple(sorted(skus)), same[0][1].message].append(same[0][1])
    sizes = Counter(owner for node in tests for owner in owners(node))
    for (outcome, on, reason), found in groups.items():
        nodes = [each.node for each in found]
        keys: dict[str, Any] = {"reason": reason, "tests": _fewest_patterns(nodes, sizes), "when": {"skus": list(on)}}
        if outcome == "xfailed":
            keys["evidence"] = "measured"
        words = f"{' '.join(reason.lower().split()[:5])} on {' '.join(on)} {zlib.crc32(ascii(reason).encode()):08x}"
        yield Finding(
            "not-in-registry",
            counted(len(nodes), "test"),
            found[0].place,
            f"{outcome} only on {', '.join(on)}, by the project's own code ({reason}): {some(keys['tests'])}",
            f"add the entry below to `{_SECTIONS[outcome]}`, give it a link, and delete the test's own condition",
            tuple(each.name for each in found),
            named_entry(words, keys),
            _SECTIONS[outcome],
            tuple(f"{outcome} on {sku}" for sku in on),
        )


def _is_from_the_registry(registry: Registry, result: Result) -> bool:
    names = result.message.split(", ")
    return result.message.startswith(REGISTRY_SKIP) or all(name in registry.file.expected_failures for name in names)


def _fewest_patterns(nodes: Sequence[str], sizes: Mapping[str, int]) -> list[str]:
    """A function, class or file stands for its tests if all of them are here. `sizes` counts the tests of each."""
    here = Counter(owner for node in nodes for owner in owners(node))
    widest = (next((owner for owner in owners(node) if here[owner] == sizes[owner]), node) for node in nodes)
    return list(dict.fromkeys(widest))
