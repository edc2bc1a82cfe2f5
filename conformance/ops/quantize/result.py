"""One call of a quantiser, in the terms that its contract, its regions and its faults use."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.core.formats import E8M0, FP32, Format
from conformance.core.scaling import Scaling
from conformance.core.sizes import Shape
from conformance.engine.samples import Operand
from conformance.ops.shared.rounding_facts import Rounded
from conformance.reference import scales
from conformance.reference.compiled import Array
from conformance.reference.rounding import rounded, spacing

# The layers in which a quantiser is judged.
SCALES, GLOBAL_SCALE, ELEMENTS = "scales", "global scale", "elements"


@dataclass(frozen=True, eq=False)
class Quantized:
    """The input and the outputs of one call. `scales` has one entry per block, whatever layout they came in.

    `outer` is the global scale as it was returned. `slack` is the relative error that `x` itself may have.
    """

    x: Array
    codes: Operand
    scales: Operand
    source: Format
    element: Format
    scaling: Scaling
    policies: Mapping[str, str]
    outer: float | None = None
    slack: float = 0.0
    # Where `x` is one piece of a larger tensor, the maximum of that whole tensor.
    whole_amax: float | None = None
    # For a fused kernel: the absolute error that each element of `x` may have, and the relative one of its maximum.
    margin: Array | None = None
    amax_margin: float = 0.0

    @cached_property
    def scale_slack(self) -> Array | float:
        """The relative error that each block's maximum may have."""
        if self.margin is None or self.scaling.block == (None, None):
            return self.slack + self.amax_margin
        highest = self.finite_amax_of(np.abs(self.x) + self.margin)
        return np.where(self.finite_amax > 0, highest / self.finite_amax - 1, 0)

    @property
    def mode(self) -> str:
        return self.policies.get("scale_mode", self.scaling.rule)

    def number(self, policy: str) -> float | None:
        return float(self.policies[policy]) if policy in self.policies else None

    @property
    def all_zero(self) -> bool:
        return not self.x.any()

    def per_element(self, per_block: Array) -> Array:
        return scales.per_element(per_block, self.scaling, self.x.shape)

    def per_block(self, values: Array) -> Array:
        return scales.block_maxima(values, self.scaling)

    def finite_amax_of(self, x: Array) -> Array:
        return self.per_block(np.where(np.isfinite(x), np.abs(x), 0))

    def spoiler(self, block: Shape) -> str:
        """For a listing: the input that makes a block's maximum NaN or Inf."""
        if np.isfinite(self.amax[block]):
            return ""
        corner = np.multiply(block, spans := self.scaling.block_in(self.x.shape))
        values = self.x[corner[0] : corner[0] + spans[0], corner[1] : corner[1] + spans[1]]
        if np.isfinite(values).all():
            return ""
        place = tuple(map(int, corner + np.argwhere(~np.isfinite(values))[0]))
        return f"; its block holds {self.x[place]} at x{list(place)}"

    def about_element(self, index: Shape) -> str:
        """For a listing: the scale of an element's block, and any input that spoils that block."""
        block = tuple(at // span for at, span in zip(index, self.scaling.block_in(self.x.shape), strict=True))
        return f", under the scale {self.scales.show(block)}{self.spoiler(block)}"

    def along_rows(self, per_block: Array) -> Array:
        """To and from the orientation in which blocks lie along rows."""
        return per_block.T if self.scaling.runs_down else per_block

    @cached_property
    def amax(self) -> Array:
        if self.whole_amax is not None and self.scaling.block == (None, None):
            return np.full((1, 1), self.whole_amax)
        return self.per_block(np.abs(self.x))

    @property
    def tensor_maximum(self) -> float:
        return float(self.finite_amax.max()) if self.whole_amax is None else self.whole_amax

    @cached_property
    def finite_amax(self) -> Array:
        return self.amax if np.isfinite(self.amax).all() else self.finite_amax_of(self.x)

    @property
    def in_nan_block(self) -> Array:
        return np.asarray(np.isnan(self.amax))

    @cached_property
    def in_inf_block(self) -> Array:
        return self.per_block(np.isinf(self.x))

    @property
    def in_vanishing_block(self) -> Array:
        return np.asarray(rounded(self.amax / self.element.max, self.source) == 0)

    @property
    def rounds_past_float32(self) -> Array:
        """Whether a maximum becomes 2^128 when it is rounded to the element type's precision."""
        return np.asarray(self.finite_amax >= (2 - self.element.unit_roundoff) * 2.0**FP32.emax)

    @property
    def multiplier(self) -> Array:
        return scales.multiplier_for(self.amax, self.element)

    @staticmethod
    def significand(values: Array) -> Array:
        return np.asarray(values / spacing(values, E8M0))


@dataclass(frozen=True, eq=False)
class Elements(Rounded):
    """The rounding of the scaled values."""

    whole: Quantized

    @property
    def scale_code(self) -> Array:
        return self.whole.per_element(self.whole.scales.bits)

    @property
    def in_nan_block(self) -> Array:
        return self.whole.per_element(self.whole.in_nan_block)

    @property
    def in_vanishing_block(self) -> Array:
        return self.whole.per_element(self.whole.in_vanishing_block)
