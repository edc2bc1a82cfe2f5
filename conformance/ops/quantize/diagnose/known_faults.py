"""Finds the known faults, if there are any, that explain a quantiser's scales and its elements."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from conformance.engine.comparison import Comparison
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules.contract import Contract, Fault
from conformance.ops.shared.rounding_faults import Change, rounding_faults
from conformance.reference.compiled import Array
from conformance.reference.rounding import rounded, values_of


@dataclass(frozen=True)
class Stage:
    """One stage of one call. `counts` leaves out what is excused or free."""

    call: Quantized
    judged: Comparison
    counts: Array

    @staticmethod
    def of(call: Quantized, judged: Comparison, free: Array) -> "Stage":
        return Stage(call, judged, ~(np.broadcast_to(judged.excused, judged.wrong.shape) | free))

    @cached_property
    def wrong(self) -> int:
        return self.judged.count

    @cached_property
    def got(self) -> Array:
        return self.judged.got.values


@dataclass(frozen=True)
class Diagnosis:
    contract: Contract
    scales: Sequence[Stage]
    elements: Sequence[Stage]

    def cause(self) -> str | None:
        """Scales and elements are explained separately, and both must be."""
        causes = []
        if any(each.wrong for each in self.scales):
            faults = self.contract.scale_faults(self.scales[0].call.policies)
            causes.append(next((phrase for phrase, behaviour in faults if self._fits(behaviour, self.scales)), None))
        if any(each.wrong for each in self.elements):
            if causes and self._fits(self._for_the_right_scales, self.elements):
                return causes[0] and f"{causes[0]}, while its elements suit the right scales"
            faults = self._element_faults()
            causes.append(next((phrase for phrase, behaviour in faults if self._fits(behaviour, self.elements)), None))
        return ", and ".join(filter(None, causes)) if causes and all(causes) else None

    def _fits(self, behaviour: Callable[[Quantized], Array], stages: Sequence[Stage]) -> bool:
        same = self.contract.same_scales if stages is self.scales else self.contract.same_codes
        spare = self.contract.unexplained * sum(each.wrong for each in stages)
        for each in sorted(stages, key=lambda each: (not each.wrong, each.call.x.size)):
            unexplained = np.count_nonzero(~same(behaviour(each.call), each.got) & each.counts)
            spare -= unexplained
            # One input with many failures must not outvote another that contradicts the fault.
            if spare < 0 or unexplained > max(each.wrong // 2, 1):
                return False
        return True

    def loses_nan(self) -> bool:
        """Whether most NaN inputs decode to numbers."""
        lost = [(each.counts & ~np.isnan(each.got))[np.isnan(each.call.x)] for each in self.elements]
        return 2 * sum(each.sum() for each in lost) > sum(each.size for each in lost)

    def _cast(self, call: Quantized, change: Change = np.asarray) -> Array:
        return values_of(self.contract.encode(call, change(self.contract.scaled(call))), call.element)

    def _for_the_right_scales(self, call: Quantized) -> Array:
        right = replace(call, scales=self.contract.right_scales(call))
        return np.where(self.contract.free_codes(right), call.codes.values, self._cast(right))

    def _element_faults(self) -> Iterator[Fault]:
        def flushed(call: Quantized) -> Array:
            return self._cast(replace(call, x=call.x * np.where(np.abs(call.x) < call.source.min_normal, 0, 1)))

        element = self.contract.element
        yield from self.contract.element_faults()
        if element.packed:
            yield "packs the even element into the high half of a byte", lambda call: _pairs_swapped(self._cast(call))
        yield "does not clamp elements, so they overflow", lambda call: rounded(self.contract.scaled(call), element)
        yield "flushes subnormals among its inputs to zero", flushed
        for phrase, change in rounding_faults(element, element):
            yield f"{phrase} in its elements", partial(self._cast, change=change)


def _pairs_swapped(values: Array) -> Array:
    return values[:, np.minimum(np.arange(values.shape[1]) ^ 1, values.shape[1] - 1)]
