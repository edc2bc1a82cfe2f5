"""What one rule from a block's maximum to its scale promises. The check applies any of them in the same two stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from conformance.catalogue import Region
from conformance.catalogue.cast import SUBNORMAL_RESULT
from conformance.core.formats import Format
from conformance.core.scaling import Scaling
from conformance.engine.comparison import differ, unequal
from conformance.engine.samples import Operand
from conformance.ops.quantize.result import Quantized
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, values_of

# A phrase, and the values that a kernel with that fault would return for a call.
Fault = tuple[str, Callable[[Quantized], Array]]


@dataclass(frozen=True)
class Contract(ABC):
    """Says which scales and elements are right under one rule, and which known faults to try on wrong ones."""

    scale_regions: ClassVar[tuple[Region, ...]] = ()
    element_regions: ClassVar[tuple[Region, ...]] = (SUBNORMAL_RESULT,)

    # The share of the wrong outputs that a named fault may leave unexplained, where the order of operations is free.
    unexplained: ClassVar[float] = 0.0

    source: Format
    element: Format
    scaling: Scaling

    @property
    def top(self) -> float:
        """The element to which a block's maximum is scaled."""
        return self.element.max

    def candidates(self, finite_only: bool) -> dict[str, tuple[str, ...]]:
        """The policies that a kernel may choose without naming them, with the values of each."""
        return {}

    def measure(self, calls: Sequence[Quantized], named: Mapping[str, str], lossy: bool = False) -> dict[str, str]:
        """The policies that these calls show. With `lossy`, also those that lose data and so have to be named."""
        return {}

    @abstractmethod
    def right_scales(self, call: Quantized) -> Operand:
        """The right scales. Where more than one is right, it is the one that the kernel returned."""

    def wrong_scales(self, call: Quantized, right: Operand) -> Array:
        return unequal(call.scales, right)

    @abstractmethod
    def scaled(self, call: Quantized) -> Array:
        """The values that are rounded to elements, under the scales that the kernel returned."""

    def cast(self, values: Array) -> Array:
        return values_of(encode(values, self.element, "saturate"), self.element)

    def encode(self, call: Quantized, scaled: Array) -> Array:
        return encode(scaled, self.element, "saturate")

    def free_codes(self, call: Quantized) -> Array:
        """Where the code has no bearing on what the element decodes to."""
        return np.asarray(False)

    def wrong_codes(self, call: Quantized, right: Operand) -> Array:
        return unequal(call.codes, right)

    def same_scales(self, predicted: Array, got: Array) -> Array:
        return ~differ(predicted, got)

    def same_codes(self, predicted: Array, got: Array) -> Array:
        return ~differ(predicted, got)

    def scale_faults(self, policies: Mapping[str, str]) -> Iterator[Fault]:
        return iter(())

    def unsure_scales(self, call: Quantized) -> Array:
        """Where a fault need not predict the scale, since the contract leaves a choice."""
        return np.asarray(False)

    def unsure_codes(self, call: Quantized) -> Array:
        """Where a fault need not predict the code."""
        return self.free_codes(call)

    def element_faults(self) -> Iterator[Fault]:
        """The known faults of this rule's elements, beside those that any rounding can have."""
        return iter(())
