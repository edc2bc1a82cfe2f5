"""The one table of what runs where."""

from collections.abc import Callable, Iterable

from conformance.core.errors import InputError, unknown
from conformance.core.records import Environment
from conformance.skus.registry import Registry, in_range, ranges_of
from conformance.skus.schema import Availability, Versions

# Takes a feature's name, and returns why a trial call of it failed, or None.
Trial = Callable[[str], str | None]
# In an emulated run, only the features of these libraries depend on the machine.
_LIBRARIES = ("torchao", "fbgemm")


def why_unsupported(registry: Registry, environment: Environment, features: Iterable[str], trial: Trial) -> str | None:
    """The reason why the first missing feature is missing, or None if all are there."""
    available = registry.sku(environment.sku).features
    features = list(features)
    for name in features:
        if name not in available:
            raise InputError(unknown("feature", name, available))
    for name in features:
        if reason := _why_missing(name, available[name], environment, trial):
            return f"needs {name}: {reason}"
    return None


def _why_missing(name: str, availability: Availability, environment: Environment, trial: Trial) -> str | None:
    if availability is False:
        return f"SKU {environment.sku} does not have it"
    if environment.origin == "emulated" and not name.startswith(_LIBRARIES):
        return "an emulated run has no device" if name == "cuda" else None
    if availability == "probe":
        return trial(name)
    if isinstance(availability, Versions):
        for key, wanted in ranges_of(availability).items():
            if not in_range(found := environment.versions.get(key), wanted):
                return f"it takes {key} {wanted}, and this is {found or 'absent'}"
    return None
