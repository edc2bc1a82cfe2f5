"""What the regions of a rounding may ask about it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from conformance.core.formats import Format
from conformance.engine.comparison import differ
from conformance.engine.samples import Operand
from conformance.ops.shared import rounding_faults
from conformance.reference.compiled import Array
from conformance.reference.rounding import f32


@dataclass(frozen=True, eq=False)
class Rounded:
    """`inputs` gives the values that were rounded, and `cast` is the right way to round them."""

    inputs: Callable[[], Array]
    got: Operand
    target: Format
    cast: rounding_faults.Change

    @cached_property
    def value(self) -> Array:
        return self.inputs()

    @property
    def in_float32(self) -> Array:
        return f32(self.value)

    @property
    def cut_to_fp16(self) -> Array:
        return rounding_faults.cut_to_fp16(self.value)

    @property
    def software_e5m2(self) -> Array:
        return rounding_faults.software_e5m2(self.value)

    def gave(self, values: Array) -> Array:
        return ~differ(values, self.got.values)
