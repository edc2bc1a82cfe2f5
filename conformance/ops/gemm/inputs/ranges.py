"""Inputs that take each operand and each scale of a GEMM through its whole range, where it decides the result."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from conformance.core.formats import FP16, FP32, Format
from conformance.core.sizes import ceil_div
from conformance.engine.samples import Data, Operand, Sample, seeded
from conformance.ops.gemm.inputs import distributions
from conformance.ops.gemm.inputs.builder import Builder
from conformance.reference.compiled import Array
from conformance.reference.rounding import rounded, value_table

# Each binade of a wide format gets these. The last stays finite when it is rounded to TF32 or to bf16.
_SIGNIFICANDS = (1, -1.3, 1.55, -1.99)
# The values of an operand are spread over this many rows, so that each term holds only one or two binades.
_ROWS = 8
# A scale that needs a call for each value is tried in one of so many binades.
_BINADES_APART = 4
# Scales and scalars reach 2 to this power, which leaves a float32 sum room to grow.
_REACH = 100


def whole_ranges(builder: Builder) -> Iterator[Sample]:
    spec = builder.spec
    yield from (_every_value(builder, name) for name in "ab")
    yield from (_every_addend(builder, rank) for rank in spec.addend_ranks)
    if spec.signature == "addmm":
        yield from _extreme_scalars(builder)
    if spec.scaling_b:
        yield from _every_scale(builder, "scale_b", "scale_a" if spec.scaling_a else "a")
    if spec.has_global_scales:
        yield from _every_scale(builder, "global_scale_b", "global_scale_a" if spec.scaling_a else "a")
    if spec.scaling_a and spec.blocks.scale_format.emax == spec.out.emax == FP32.emax:
        yield from _extreme_results(builder)


def _with_values(sample: Sample, **values: ArrayLike) -> Sample:
    """The sample with these values in these operands, which keep their shape, format and layout."""
    operands = {}
    for name, operand in sample.operands.items():
        if name in values and operand.fmt:
            operands[name] = Operand.of(np.broadcast_to(values[name], operand.shape), operand.fmt, operand.layout)
    return sample.with_operands(**operands)


def multiplied(sample: Sample, **factors: ArrayLike) -> Sample:
    return _with_values(sample, **{name: sample[name].values * factor for name, factor in factors.items()})


def _values_of(fmt: Format) -> Array:
    """By magnitude: every finite value of a narrow format, or a few from each binade of a wide one."""
    if fmt.narrow:
        values = value_table(fmt)[np.isfinite(value_table(fmt))]
    else:
        # The subnormals of bf16 and float32 are left out, since some CPUs flush them.
        lowest = fmt.emin - fmt.mantissa_bits if fmt == FP16 else fmt.emin
        values = rounded(np.outer(np.ldexp(1.0, np.arange(lowest, fmt.emax + 1)), _SIGNIFICANDS), fmt).ravel()
    return values[np.argsort(np.abs(values), kind="stable")]


def _reciprocal_power(values: Array, fmt: Format) -> Array:
    """The normal power of two in `fmt` that brings each of these values nearest to 1."""
    return np.asarray(np.ldexp(1.0, np.clip(1 - np.frexp(values)[1], fmt.emin, fmt.emax)))


def _every_value(builder: Builder, name: str) -> Sample:
    """One operand holds every value. The other picks a single term for each output, and brings it near 1.

    Where the output type has the operand's range, a second set of outputs shows each value as it is.
    """
    spec = builder.spec
    own_format, other_format = (spec.a, spec.b) if name == "a" else (spec.b, spec.a)
    values, order = _values_of(own_format), (0, 1, 2) if name == "a" else (1, 0, 2)
    copies = 2 if not spec.scaling_b and spec.out.emax >= own_format.emax else 1

    def accepted(rows: int) -> list[int]:
        """The nearest accepted sizes, as (rows of this operand, rows of the other, K)."""
        terms = ceil_div(len(values), rows)
        shape = builder.accepts.fit(*((rows, copies * terms, terms)[axis] for axis in order))
        return [builder.accepts.nearest(shape)[axis] for axis in order]

    rows = min(accepted(_ROWS)[0], _ROWS)
    terms = min(ceil_div(len(values), rows), *accepted(rows)[1:])
    values = values[np.linspace(0, len(values) - 1, rows * terms).round().astype(int)].reshape(terms, rows).T
    sample = builder.sample("sparse", tuple((rows, copies * terms, terms)[axis] for axis in order))
    own, other = np.zeros(sample["a"].shape), np.zeros(sample["b"].shape[::-1])
    if name == "b":
        own, other = other, own
    own[:rows, :terms] = values
    picked = np.arange(copies * terms)
    other[picked, picked % terms] = np.append(_reciprocal_power(values[-1], other_format), np.ones(terms))[picked]
    sample = _with_values(sample, a=own, b=other.T) if name == "a" else _with_values(sample, a=other, b=own.T)
    if spec.scaling_b and not spec.scaling_a:
        sample = multiplied(sample, scale_b=0.5)  # no scale above 1, or weights that are widened to fp16 would overflow
    data = Data.DIRECTED if spec.scaling_b else Data.ROUNDED_ONCE
    return replace(
        sample, name=f"every value of {name}", data=Data.EXACT if own_format.narrow and spec.scaling_a else data
    )


def _every_addend(builder: Builder, rank: int) -> Sample:
    spec, values = builder.spec, _values_of(builder.spec.addend_format)
    values = values[np.abs(values) <= spec.out.max]
    rows = _ROWS if rank == 2 else 1
    sample = builder.sample("normal", (rows, ceil_div(len(values), rows), 16), (1.0, 1.0), rank)
    # In a random order, so that a narrow result that the caller asks for still spans the range.
    addend = np.resize(seeded("addend").permutation(values), sample[spec.addend].shape)
    sample = _with_values(sample, a=0, **{spec.addend: addend})
    return replace(sample, name="every value of the addend", data=Data.ROUNDED_ONCE)


def _extreme_scalars(builder: Builder) -> Iterator[Sample]:
    """alpha and beta far from 1, on operands that make up for them."""
    spec = builder.spec
    reach = _REACH if spec.a.emax > _REACH else 12
    for exponent in (-reach, -reach // 2, reach // 2, reach):
        sample = builder.sample("sparse", (8, 16, 8), (2.0**exponent,) * 2, name=f"alpha and beta of 2^{exponent}")
        if sample["a"].shape[1] == 8 or spec.allowance.sums_in_float32:
            yield multiplied(sample, a=2.0**-exponent, c=2.0**-exponent)
    if spec.a == FP16 and spec.allowance.sums_in_float32:
        sample = builder.sample("sparse", (8, 16, 64), (2.0**-16, 0.0), name="a sum beyond fp16 that alpha shrinks")
        yield multiplied(sample, a=256, b=256)


def _scale_values(fmt: Format) -> Array:
    """Every positive value of a narrow format, or every normal power of two, in order."""
    if fmt.narrow:
        return np.unique(value_table(fmt)[value_table(fmt) > 0])
    return np.ldexp(1.0, np.arange(fmt.emin, fmt.emax + 1))


def _every_scale(builder: Builder, name: str, partner: str) -> Iterator[Sample]:
    """A scale of b runs up through its range, while its partner on a's side runs down, so the results stay near 1.

    Each output is one term. A call takes as many values as there are scales, if the output type spans them.
    """
    spec, is_global = builder.spec, name.startswith("global")
    fmt = FP32 if is_global else spec.blocks.scale_format
    values, reach = (
        _scale_values(fmt),
        min(_REACH if is_global else math.inf, spec.a.emax - 1 if partner == "a" else math.inf),
    )
    values = values[np.abs(np.log2(values)) <= reach]
    partners = _reciprocal_power(values, spec.a) if partner == "a" else values[::-1]
    per_binade = 1 << fmt.mantissa_bits if fmt.narrow else 1
    most = spec.out.emax // 2 * per_binade
    if is_global or not all(scaling.block[0] == 1 for scaling in spec.scalings.values()):
        most = 1
    base = builder.sample("sparse", (min(most, 64), min(most, 64), 32))
    base = base.with_operands(a=distributions.one_term_of(base["a"]))
    width = min(most, 64, *builder.accepts.nearest((64, 64, base["a"].shape[1]))[:2])
    for start in dict.fromkeys(
        [*range(0, len(values) - width, max(width, _BINADES_APART)), max(len(values) - width, 0)]
    ):
        window = slice(start, start + width)
        sample = _with_values(base, **{name: np.resize(values[window], base[name].shape[1:])})
        along_rows = np.resize(partners[window], (*base[partner].shape[:1], 1)[: len(base[partner].shape)])
        sample = multiplied(sample, a=along_rows) if partner == "a" else _with_values(sample, **{partner: along_rows})
        yield replace(sample, name=f"{name} from {values[start]:.3g}")


def _extreme_results(builder: Builder) -> Iterator[Sample]:
    """Scales that nothing makes up for, so that the results themselves are tiny or huge."""
    for sign, size in ((-1, "tiny"), (1, "huge")):
        sample = builder.sample("normal", (32, 32, 128), name=f"{size} results")
        rows = sample["scale_a"].shape[:1]
        exponents = np.linspace(_REACH, 0, math.prod(rows)).round().reshape((*rows, 1) if rows else ())
        yield replace(multiplied(sample, scale_a=np.exp2(sign * exponents)), data=Data.DIRECTED)
