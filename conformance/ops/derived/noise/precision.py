"""What is known of how precisely a kernel computes."""

from dataclasses import dataclass

from conformance.core.formats import Format
from conformance.skus.registry import Sku


@dataclass(frozen=True)
class Freedoms:
    """The losses of precision that the caller allows. `api.derived.ReferencePrecision` explains each of them."""

    matmul_operands: Format | None = None
    fast_accum: bool = False
    reduced_reduction: bool = False
    fp16_accumulation: bool = False
    sums: Format | None = None


@dataclass(frozen=True)
class KernelPrecision:
    """The kernel's precision, as far as it matters to the results of one type.

    `stored` is that type, to which a kernel may round a value before it adds to it. `finest` is the type in which it
    computes, and `sizes` are the numbers of elements in those results.
    """

    sku: Sku
    freedoms: Freedoms
    stored: Format
    finest: Format
    sizes: frozenset[int]
    # The least precise type of 16 bits or more among the inputs, in which a kernel saves tensors.
    working: Format
