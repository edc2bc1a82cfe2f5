"""The contracts of three libraries' own quantisers, each with one float32 scale per tensor, row or column."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from conformance.catalogue import Region
from conformance.catalogue.cast import SUBNORMAL_RESULT
from conformance.catalogue.quantize import JUST_BELOW_POWER_OF_TWO, VANISHING_ROW
from conformance.core.formats import FP32
from conformance.engine.samples import Operand
from conformance.ops.quantize.diagnose.scale_faults import wrong_maxima
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules.contract import Contract, Fault
from conformance.reference.compiled import Array
from conformance.reference.hfp8 import Rowwise, hfp8_codes
from conformance.reference.rounding import f32, spacing
from conformance.reference.scales import scales_for

# Half an ulp for the rounding of the quotient, and one for a division done as a product with a rounded reciprocal.
_SOURCE_QUOTIENT_ULPS = 1.5


@dataclass(frozen=True)
class MultiplierContract(Contract):
    """float8 training's dynamic cast. The scale is exact, and the product is rounded to float32 before the cast."""

    scale_regions: ClassVar[tuple[Region, ...]] = (JUST_BELOW_POWER_OF_TWO,)

    def right_scales(self, call: Quantized) -> Operand:
        return Operand.of(scales_for(call.amax, self.element, self.scaling), FP32)

    def scaled(self, call: Quantized) -> Array:
        return f32(call.x * call.per_element(call.scales.values))

    def scale_faults(self, policies: Mapping[str, str]) -> Iterator[Fault]:
        for phrase, amax in wrong_maxima(self.scaling):
            yield phrase, partial(self._scales_from, amax)

    def _scales_from(self, amax: Callable[[Quantized], Array], call: Quantized) -> Array:
        return scales_for(amax(call), self.element, self.scaling)

    def unsure_scales(self, call: Quantized) -> Array:
        return np.asarray(~np.isfinite(call.amax) & ~self.wrong_scales(call, self.right_scales(call)))


@dataclass(frozen=True)
class RowwiseContract(MultiplierContract):
    """FBGEMM's FP8 rowwise format."""

    scale_regions = element_regions = ()

    @property
    def _format(self) -> Rowwise:
        return Rowwise.of(forward=self.element == Rowwise.of(forward=True).element)

    @property
    def top(self) -> float:
        return self._format.max_pos

    def right_scales(self, call: Quantized) -> Operand:
        # The two kernels give a vanishing row different scales, and either is right.
        floored = self._format.scale(call.amax, floor_amax=True)
        return Operand.of(np.where(call.scales.values == floored, floored, self._format.scale(call.amax)), FP32)

    def encode(self, call: Quantized, scaled: Array) -> Array:
        return hfp8_codes(scaled, self.element, self._format.max_pos)

    def _scales_from(self, amax: Callable[[Quantized], Array], call: Quantized) -> Array:
        return self._format.scale(amax(call))


@dataclass(frozen=True)
class SourceQuotientContract(Contract):
    """`Float8Tensor`'s. The scale is amax / max in the source type, with no promise about its rounding.

    Where it would vanish any stand-in will do, as long as the row decodes to finite values no further from the
    input than zero is.
    """

    element_regions = (VANISHING_ROW, SUBNORMAL_RESULT)

    def right_scales(self, call: Quantized) -> Operand:
        return Operand.of(call.amax / self.element.max, FP32)

    def wrong_scales(self, call: Quantized, right: Operand) -> Array:
        exact = call.amax / self.element.max
        near = np.abs(call.scales.values - exact) <= _SOURCE_QUOTIENT_ULPS * spacing(exact, self.source)
        return np.asarray(~near & ~call.in_vanishing_block)

    def scaled(self, call: Quantized) -> Array:
        return f32(call.x / call.per_element(call.scales.values))

    def encode(self, call: Quantized, scaled: Array) -> Array:
        return super().encode(call, np.where(call.per_element(call.in_vanishing_block), call.x * 0, scaled))

    def wrong_codes(self, call: Quantized, right: Operand) -> Array:
        error = np.abs(call.codes.values * call.per_element(call.scales.values) - call.x)
        stand_in_works = error <= call.per_element(call.amax)
        return np.where(call.per_element(call.in_vanishing_block), ~stand_in_works, super().wrong_codes(call, right))
