"""The one table of what runs where."""

from collections.abc import Callable, Iterable

from conformance.errors import InputError, unknown
from conformance.records import Environment
from conformance.skus.registry import Registry, in_range, ranges_of
from conformance.skus.schema import Versions

# Takes a feature's name, and returns why a trial call of it failed, or None.
Trial = Callable[[str], str | None]


def why_unsupported(registry: Registry, environment: Environment, features: Iterable[str], trial: Trial) -> str | None:
    """The reason why the first missing feature is missing, or None if all are there."""
    available, emulated = registry.sku(environment.sku).features, environment.origin == "emulated"
    features = list(features)
    for name in features:
        if name not in available:
            raise InputError(unknown("feature", name, available))
    for name in features:
        availability, reason = available[name], None
        if availability is False:
            reason = f"SKU {environment.sku} does not have it"
        elif emulated:
            reason = "an emulated run has no device" if name == "cuda" else None
        elif availability == "probe":
            reason = trial(name)
        elif isinstance(availability, Versions):
            for key, wanted in ranges_of(availability).items():
                if not in_range(found := environment.versions.get(key), wanted):
                    reason = f"it takes {key} {wanted}, and this is {found or 'absent'}"
        if reason:
            return f"needs {name}: {reason}"
    return None
