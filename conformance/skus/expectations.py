"""The registry's claims about one case on one device."""

from dataclasses import dataclass, field

from conformance.catalogue import runs_in_the_emulator
from conformance.core.records import REGISTRY_SKIP, CaseRecord, Environment
from conformance.skus.registry import VERSION_KEYS, Registry, in_range, is_final_release, ranges_of
from conformance.skus.schema import ExpectedFailure, Override, Rule


@dataclass(frozen=True)
class Expectation:
    """`measured` is per device type. A strict expectation whose witness passes makes the case red."""

    id: str
    entry: ExpectedFailure
    measured: bool
    strict: bool


@dataclass(frozen=True)
class Claims:
    """`expectations` excuse outputs inside a check, and `of_the_test` an exception that ends the test."""

    expectations: tuple[Expectation, ...] = ()
    override: tuple[str, Override] | None = None
    policies: dict[str, str] = field(default_factory=dict)
    of_the_test: tuple[Expectation, ...] = ()


def claims_for(registry: Registry, environment: Environment, case_id: str, node: str = "") -> Claims:
    """Of several overrides or policies for one case, the last one written wins."""
    overrides = list(registry.applying("overrides", environment, case_id, node).items())
    override = overrides[-1] if overrides else None
    if environment.origin == "emulated" and not runs_in_the_emulator(case_id):
        return Claims(override=override)  # a model stands in, which has none of the library's faults
    expectations = []
    for name, entry in registry.applying("expected_failures", environment, case_id, node).items():
        measured = _is_measured_on(entry, environment)
        # Nobody has measured an entry on a GPU that the registry does not know, unless the entry says so.
        known = environment.sku != "unknown" or registry.lists(entry.when, "unknown")
        may_be_fixed = is_past_our_evidence(registry, name, environment)
        strict = measured and known and on_final_releases(entry, environment) and not may_be_fixed
        expectations.append(Expectation(name, entry, measured, strict))
    policies: dict[str, str] = {}
    for policy in registry.applying("policies", environment, case_id, node).values():
        policies |= policy.require if on_final_releases(policy, environment) else {}
    inside = tuple(each for each in expectations if each.entry.cases)
    return Claims(inside, override, policies, tuple(each for each in expectations if each.entry.tests))


def covers(entry: ExpectedFailure, record: CaseRecord) -> bool:
    """Whether an entry that applies to a stored failure holds all of it."""
    if entry.tests:
        return entry.raises.rpartition(".")[2] in record.raised
    failure = record.failure
    return record.outcome == "failed" and failure is not None and entry.excuses in (*failure.regions, failure.extent)


def skip_for(registry: Registry, environment: Environment, case_id: str, node: str) -> tuple[str, str]:
    """The name of the entry that skips a test here, and the reason to show. Both are empty if there is none."""
    skips = registry.applying("skips", environment, case_id, node) if environment.origin == "measured" else {}
    return next(((name, f"{REGISTRY_SKIP}{name}: {entry.reason}") for name, entry in skips.items()), ("", ""))


def _is_measured_on(entry: ExpectedFailure, environment: Environment) -> bool:
    """Emulation is no evidence for or against an entry."""
    return entry.evidence == environment.origin == "measured" and environment.device_type in entry.measured_on


def is_past_our_evidence(registry: Registry, name: str, environment: Environment) -> bool:
    """Whether this is a shipped entry that we never measured here. Its pass must not fail a user's run."""
    entry = registry.file.expected_failures[name]
    if not registry.is_shipped(name):
        return False
    newer = [
        key
        for key, measured in ranges_of(registry.file.last_measured).items()
        if (key == "torch" or getattr(entry.when, key)) and not in_range(environment.versions.get(key), measured)
    ]
    return bool(newer) or not _is_measured_on(entry, environment)


def on_final_releases(rule: Rule, environment: Environment) -> bool:
    """A nightly build may lie on either side of the change that its release number stands for."""
    libraries = [key for key in VERSION_KEYS if key == "torch" or getattr(rule.when, key)]
    return all(is_final_release(environment.versions.get(key, "0")) for key in libraries)
