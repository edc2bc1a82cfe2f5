"""A loaded registry: looks SKUs up, and says which of its entries apply where."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from conformance.catalogue import matches
from conformance.core.errors import InputError, unknown
from conformance.core.records import Environment
from conformance.skus.node_patterns import NodePatterns
from conformance.skus.schema import RULE_SECTIONS, Arithmetic, Availability, Board, RegistryFile, Rule, Scope, Versions
from conformance.skus.source import Source

VERSION_KEYS = tuple(Versions.model_fields)
_OTHER_MAKERS = (
    r"(amd|instinct|radeon|rocm|gfx|cdna|rdna|intel|gaudi|xpu|tpu|trainium|trn|ascend|apple|mps).*|(mi|rx)\d+\w*"
)


@dataclass(frozen=True)
class Sku:
    """A compute-capability family. It prints as its id."""

    id: str
    capabilities: tuple[str, ...]
    arithmetic: Mapping[str, Arithmetic]
    max_splits: int
    features: Mapping[str, Availability]

    def __str__(self) -> str:
        return self.id


@dataclass(frozen=True, eq=False)
class Registry:
    file: RegistryFile
    source: Source

    @cached_property
    def names(self) -> dict[str, str]:
        """Every id and alias, with the id that it stands for."""
        skus = self.file.skus
        return {name.lower(): sku_id for sku_id in skus for name in (sku_id, *skus[sku_id].aliases)}

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        return {squeezed(name): sku_id for name, sku_id in self.names.items()}

    @property
    def gpu_skus(self) -> list[str]:
        return [sku_id for sku_id, entry in self.file.skus.items() if entry.capabilities]

    def sku_id(self, name: object) -> str:
        """Takes an id or an alias in any letter case, with or without spaces and hyphens."""
        if (spelling := squeezed(str(name))) not in self._by_spelling:
            if re.fullmatch(_OTHER_MAKERS, spelling):
                raise InputError(
                    f"{name} is not supported: only NVIDIA's tensor cores are modelled. The SKU 'unknown' gives the "
                    "loosest arithmetic known, and a registry file of your own can add an SKU"
                )
            raise InputError(unknown("SKU", str(name), self.names))
        return self._by_spelling[spelling]

    def sku(self, name: object) -> Sku:
        sku_id = self.sku_id(name)
        entry = self.file.skus[sku_id]
        return Sku(
            sku_id,
            tuple(entry.capabilities),
            {operand: self.file.arithmetic[name] for operand, name in entry.arithmetic.items()},
            entry.max_splits,
            {name: feature.default for name, feature in self.file.features.items()} | entry.features,
        )

    def board(self, name: object) -> Board | None:
        """The one that stands for this alias, or else the first of its SKU."""
        boards = self.file.skus[self.sku_id(name)].boards
        own = [board for board in boards if squeezed(str(name)) in map(squeezed, board.stands_for)]
        return next(iter(own or boards), None)

    def sku_for(self, capability: str | None) -> str:
        return next((key for key, sku in self.file.skus.items() if capability in sku.capabilities), "unknown")

    def skus_in(self, scope: Scope) -> list[str]:
        """The SKUs on which `scope` can hold."""
        ids = [self.sku_id(name) for name in scope.skus] if scope.skus else list(self.file.skus)
        if scope.gpu is not None:
            ids = [key for key in ids if (key != "cpu") == scope.gpu]
        if scope.capability:
            skus, wanted = self.file.skus, scope.capability
            ids = [key for key in ids if any(in_range(cc, wanted) for cc in skus[key].capabilities)]
        return list(dict.fromkeys(ids))

    def lists(self, scope: Scope, sku_id: str) -> bool:
        return sku_id in map(self.sku_id, scope.skus or ())

    def in_scope(self, scope: Scope, environment: Environment) -> bool:
        if scope.skus and not self.lists(scope, environment.sku):
            return False
        # A range of capabilities speaks of known parts. The next one may well be free of the fault.
        if scope.capability and environment.sku == "unknown" and not self.lists(scope, "unknown"):
            return False
        if scope.gpu is not None and scope.gpu != (environment.sku != "cpu"):
            return False
        if scope.gpu_name and not matches(scope.gpu_name, environment.name):
            return False
        facts = environment.versions | {"capability": environment.capability, "sm_count": environment.sm_count}
        return all(in_range(facts.get(key), wanted) for key, wanted in ranges_of(scope).items())

    def is_shipped(self, name: str, *key: str) -> bool:
        """Whether an expected failure, or one key of it, comes from our own file. An overlay may change other keys."""
        return self.source.place("expected_failures", name, *key).file == self.source.place("arithmetic").file

    @cached_property
    def rules_by_test_pattern(self) -> dict[str, list[tuple[str, str]]]:
        """For each pattern under a `tests` key, the section and the name of the rules that have it."""
        owners = defaultdict(list)
        for section in RULE_SECTIONS:
            for name, rule in self.rules(section).items():
                for pattern in rule.tests:
                    owners[pattern].append((section, name))
        return dict(owners)

    @cached_property
    def test_patterns(self) -> NodePatterns:
        return NodePatterns(self.rules_by_test_pattern)

    @cached_property
    def _rules_with_cases(self) -> dict[str, dict[str, Rule]]:
        return {
            section: {name: rule for name, rule in self.rules(section).items() if rule.cases}
            for section in RULE_SECTIONS
        }

    def rules(self, section: str) -> dict[str, Any]:
        rules: dict[str, Any] = getattr(self.file, section)
        return rules

    def naming(self, section: str, case_id: str, node: str = "") -> list[str]:
        """The rules of a section that name this case or this test, in the order in which they are written."""
        named = {name for name, rule in self._rules_with_cases[section].items() if matches(rule.cases, case_id)}
        for pattern in self.test_patterns.naming(node):
            named |= {name for own, name in self.rules_by_test_pattern[pattern] if own == section}
        return [name for name in self.rules(section) if name in named] if len(named) > 1 else list(named)

    def applying(self, section: str, environment: Environment, case_id: str, node: str = "") -> dict[str, Any]:
        rules = {name: self.rules(section)[name] for name in self.naming(section, case_id, node)}
        return {name: rule for name, rule in rules.items() if self.in_scope(rule.when, environment)}


def ranges_of(scope: Versions) -> dict[str, str]:
    keys = (*VERSION_KEYS, "capability", "sm_count")
    return {key: wanted for key in keys if (wanted := getattr(scope, key, None))}


@cache
def release_of(version: object) -> Version | None:
    """Only the release number counts, so that nightly and NGC builds such as 2.13.0a0+git match."""
    number = re.match(r"\d{1,9}(\.\d{1,9})*", str(version))
    return Version(number[0]) if number else None


@cache
def in_range(version: object, wanted: str) -> bool:
    release = release_of(version)
    return release is not None and release in SpecifierSet(wanted)


def is_final_release(version: str) -> bool:
    try:
        parsed = Version(version)
    except InvalidVersion:
        return False
    return not parsed.is_prerelease and not re.search("git|nv", parsed.local or "")


def squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
