"""The hand-picked inputs of a GEMM."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np

from conformance.core.formats import FP32
from conformance.core.sizes import Shape
from conformance.engine.samples import Data, Operand, Sample
from conformance.ops.gemm.inputs import distributions, ranges
from conformance.ops.gemm.inputs.builder import BROADCASTS, LAYOUTS, UNALIGNED, Builder
from conformance.reference.rounding import encode

# (alpha, beta). They are exact in bf16, since torch rounds beta to the dtype when K is 0.
INTEGER_SCALARS = ((1.0, 1.0), (2.0, -3.0), (-1.0, 2.0), (1.0, 0.0))
_PROBE_SHAPES = (
    (1, 1, 1),
    (3, 5, 0),
    (7, 9, 1),
    (17, 33, 7),
    (16, 24, 63),
    (33, 17, 65),
    (5, 1, 129),
    (259, 272, 200),
    (32, 32, 128),
    (1, 1040, 96),
    (11, 8, 1000),
    (42, 9, 4099),
    (1, 8, 11_528),
    (164, 8, 16_384),
)


def fixed(builder: Builder, depth: str) -> Iterator[Sample]:
    """Only the probes have partial blocks, so that a kernel which refuses those still gets every hard value."""
    whole = builder.in_whole_blocks
    yield from _probes(builder)
    yield from _layouts(whole)
    yield from _random(whole, depth)
    yield from _hard_sums(whole)
    yield from _lone_arguments(whole)
    yield from ranges.whole_ranges(whole)
    if not builder.accepts.finite_only:
        yield from _nonfinite(whole)
    if builder.accepts.takes_empty:
        sample = whole.sample("sparse", (1, 16, 32), name="no rows")
        yield whole.spec.selected(sample, (np.arange(0), None, None))


def _probes(builder: Builder) -> Iterator[Sample]:
    """Integer inputs with an exact result, which show any term that is dropped or misplaced."""
    takes_no_terms = builder.spec.signature == "addmm" and builder.accepts.allow_empty
    shapes = dict.fromkeys(builder.accepts.fit(*shape) for shape in _PROBE_SHAPES if shape[2] or takes_no_terms)
    for shape, scalars, rank, layouts in zip(shapes, cycle(INTEGER_SCALARS), cycle((2, 2, 1)), cycle(LAYOUTS)):
        yield builder.sample("sparse", shape, scalars, rank, layouts)
    whole = builder.in_whole_blocks
    # cuBLASLt's split-K has lost the last K mod 64 terms at these sizes, in a kernel for aligned operands.
    for k in (8648, 11_528):
        for layouts in dict.fromkeys(map(whole.layouts, LAYOUTS[:2])):
            sample = whole.sample("sparse", (1, 8, k), layouts=layouts)
            yield replace(sample, name=sample.name.replace("sparse", "aligned"))
    for k in (64, 1024, 16_384) if builder.has_dense_probe else ():
        yield whole.sample("dense", (16, 16, k), (1.0, 2.0))


def _layouts(builder: Builder) -> Iterator[Sample]:
    for layouts in dict.fromkeys(map(builder.layouts, (*LAYOUTS, *BROADCASTS))):
        yield builder.sample("sparse", (24, 40, 72), (2.0, 1.0), 2, layouts, name="sparse in each layout")
    if 1 in builder.spec.addend_ranks:
        yield builder.sample("sparse", (64, 64, 512), (1.0, 1.0), 1, name="sparse with a fused bias")
        yield builder.sample("sparse", (24, 40, 72), (1.0, 1.0), 1, UNALIGNED, name="sparse with a misaligned bias")


def _random(builder: Builder, depth: str) -> Iterator[Sample]:
    spec = builder.spec
    for (fill, k), scalars in zip(distributions.random_sizes(depth), cycle([(1.0, 0.0), (0.75, 0.5), (1.0, 1.0)])):
        yield builder.sample(fill, (64, 64, k), scalars)
    if spec.b.narrow:
        yield replace(builder.sample("top", (32, 32, 1024), (1.0, 1.0)), name="operands at the top of their range")
    if spec.signature == "addmm":
        yield builder.sample("normal", (33, 40, 96), (0.3, -1.7), name="scalars that are not exact in 16 bits")
    if 1 in spec.addend_ranks:
        yield builder.sample("normal", (33, 40, 96), (1.0, 1.0), 1, name="short K with a bias")
    if spec.scale_result:
        for fill, shape, scale, words in (
            ("sparse", (16, 16, 16), 0.5, "one half"),
            ("normal", (64, 64, 256), 1.3, "1.3"),
        ):
            sample = builder.sample(fill, shape, name=f"scale_result of {words}")
            yield sample.with_operands(scale_result=Operand.of(scale, FP32))


def _hard_sums(builder: Builder) -> Iterator[Sample]:
    spec = builder.spec
    yield builder.sample("subnormal", (16, 16, 32))
    if not spec.b.narrow:
        yield builder.sample("absorbed", (8, 8, 16_384))
        yield builder.sample("wide", (32, 32, 64))
    if spec.signature == "addmm" and not spec.allowance.fp16_accumulation:
        # The product is large enough for the result to be normal.
        sample = builder.sample("uniform", (8, 8, 16), (2.0**-26, 0.0), name="alpha below fp16's range")
        yield replace(ranges.multiplied(sample, a=4096), data=Data.DIRECTED)
    for rank in spec.addend_ranks:
        yield _cancelling(builder, rank)


def _cancelling(builder: Builder, rank: int) -> Sample:
    """The addend removes all but the low bits of the product, which a rounding in between would lose."""
    spec, name = builder.spec, "cancelling bias" if rank == 1 else "cancelling addend"
    sample = builder.sample("uniform", (8, 16, 512 if rank == 1 else 64), (1.0, 1.0), rank, name=name)
    sample = spec.selected(sample, (np.zeros(len(sample["a"].bits), int), None, None))
    product = replace(spec.gemm(sample), addend=None).exact
    addend = Operand.of(-(product if rank == 2 else product[0]), spec.addend_format)
    return replace(sample.with_operands(**{spec.addend: addend}), data=Data.DIRECTED)


def _lone_arguments(builder: Builder) -> Iterator[Sample]:
    """Beside a long product, an error in a scalar, a scale or the addend hides in what the sum may lose."""
    spec, shape = builder.spec, (32, 48, 16)
    data = Data.DIRECTED if spec.scaling_b else Data.ROUNDED_ONCE
    for rank in spec.addend_ranks:
        sample = builder.sample("normal", shape, (1.0, distributions.AWKWARD), rank, name="the addend alone")
        yield replace(sample.with_operands(a=distributions.zeros_like(sample["a"])), data=data)
    if spec.signature != "matmul":
        name = "the scales on one term" if spec.scaling_b else "alpha on one term"
        sample = builder.sample("normal", shape, (distributions.AWKWARD, 0.0), name=name)
        yield replace(sample.with_operands(a=distributions.one_term_of(sample["a"])), data=data)


def _nonfinite(builder: Builder) -> Iterator[Sample]:
    spec = builder.spec
    if spec.a.has_nan:
        yield builder.sample("nonfinite", (16, 24, 40), (1.0, 1.0))
    if spec.signature == "addmm":
        yield _nan_addend(builder, "beta 0 and a NaN addend", (24, 16, 48), 0.0)
        yield _nan_addend(builder, "one row with beta 0 and a NaN addend", (1, 4, 4), 0.0)
    if spec.addend_ranks and not spec.out.narrow:
        yield _nan_addend(builder, "a NaN addend", (24, 16, 48), 1.0)


def _nan_addend(builder: Builder, name: str, shape: Shape, beta: float) -> Sample:
    spec, sample = builder.spec, builder.sample("sparse", shape, (1.0, beta), name=name)
    bits = sample[spec.addend].bits.copy()
    bits.flat[::3], bits.flat[1::7] = encode([np.nan, np.inf], spec.addend_format)
    return sample.with_operands(**{spec.addend: sample[spec.addend].with_bits(bits)})
