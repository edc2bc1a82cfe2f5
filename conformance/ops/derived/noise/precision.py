"""What is known of how precisely a kernel computes."""

from dataclasses import dataclass

from conformance.core.formats import Format
from conformance.ops.derived.noise.rounding import Noise
from conformance.ops.derived.tracing.wide import least_precise
from conformance.skus.registry import Sku


@dataclass(frozen=True)
class Freedoms:
    """The losses of precision that the caller allows. `api.derived.ReferencePrecision` explains each of them."""

    matmul_operands: Format | None = None
    fast_accum: bool = False
    reduced_reduction: bool = False
    fp16_accumulation: bool = False
    sums: Format | None = None
    fast_math: bool = False
    reordered: bool = False
    # The kernel is run without rounding. Only its constants may then have errors, of the size of float32's.
    is_exact: bool = False


WITHOUT_ROUNDING = Freedoms(is_exact=True)


@dataclass(frozen=True)
class KernelPrecision:
    """The kernel's precision, as far as it matters to the results of one type.

    `stored` is that type, and `finest` is the type in which the kernel computes.
    """

    sku: Sku
    freedoms: Freedoms
    stored: Format
    finest: Format
    # The least precise type of 16 bits or more among the inputs.
    working: Format

    def noise(self, seed: int, scale: float = 1.0) -> Noise:
        return Noise(self.finest, seed, scale, self.freedoms.is_exact)

    @property
    def coarsest(self) -> Format:
        """The least precise type in which a kernel with another algorithm may hold any value."""
        return least_precise(self.working, self.freedoms.matmul_operands or self.working)
