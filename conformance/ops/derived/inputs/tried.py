"""Notes which values, views and gradients a check has really judged, and says so."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from conformance.engine.samples import Sample
from conformance.ops.derived.arguments import root_of
from conformance.ops.derived.inputs.keys import VIEW_LAYOUTS, BuiltKey
from conformance.ops.derived.inputs.values import AS_DRAWN, KINDS

_LISTED = 12


def listed(words: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    unique = list(dict.fromkeys(words))
    if len(unique) > _LISTED:
        unique[_LISTED - 1 :] = [f"{len(unique) - _LISTED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


@dataclass
class Tried:
    """`gaps` has sentences on what was left out, and `warnings` those that weaken the verdict."""

    gaps: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _kinds: set[int] = field(default_factory=set)
    _harder: dict[str, None] = field(default_factory=dict)
    _traits: set[str] = field(default_factory=set)
    _viewed: dict[str, None] = field(default_factory=dict)
    _gradients: dict[str, None] = field(default_factory=dict)
    _backward: dict[str, None] = field(default_factory=dict)
    _in_rows: dict[str, None] = field(default_factory=dict)

    @property
    def has_harder_values(self) -> bool:
        return bool(self._kinds)

    def has_varied(self, name: str) -> bool:
        return name in self._harder

    def note(self, sample: Sample) -> None:
        key = sample.source
        if not isinstance(key, BuiltKey):
            return
        recipe = key.recipe
        if key.harder:
            self._kinds.add(sample.shape[-1])
            self._harder |= dict.fromkeys(key.harder)
        if recipe.view:
            self._traits.update(VIEW_LAYOUTS[recipe.view[1]].traits)
            self._viewed[root_of(recipe.view[0])] = None
        self._gradients |= dict.fromkeys([*key.signature.leaves, *key.signature.parameters])
        if recipe.is_expanded:
            self._backward["under the incoming gradient of a sum"] = None
        if recipe.has_a_later_call:
            self._backward["after a later forward call"] = None
        if key.rows:
            self._in_rows[f"{key.title or 'the inputs'} ({len(key.rows.chosen):,} of {key.rows.length:,})"] = None

    def sentences(self) -> list[str]:
        found = []
        if self._in_rows:
            found.append(f"Only some rows were judged against float64 at {listed(self._in_rows)}.")
        if self._kinds:
            kinds = listed(KINDS[number - 1] for number in sorted(self._kinds))
            found.append(f"Values: {AS_DRAWN}, and {kinds} in {listed(self._harder)}.")
        found.append(
            f"Views: {listed(sorted(self._traits))}, of {listed(self._viewed)}." if self._viewed else "Views: none."
        )
        if self._gradients:
            also = f", also {listed(self._backward)}" if self._backward else ""
            found.append(f"Gradients: of {listed(self._gradients)}{also}.")
        return [*found, *dict.fromkeys([*self.gaps, *self.warnings])]
