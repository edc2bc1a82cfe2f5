"""Inputs for scaled fp8 GEMMs. Scales are kept in their logical shape until the call."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import BF16, E4M3, FP32, Format
from conformance.core.scaling import GEMM_SCALINGS, TENSOR, Scaling
from conformance.core.sizes import Shape
from conformance.engine.accepts import Accepts
from conformance.engine.samples import PLAIN, TRANSPOSED, Data, Layout, Operand, Sample, seeded
from conformance.engine.shapes import drawn
from conformance.ops.gemm.inputs import distributions
from conformance.ops.gemm.inputs.sweep import AXES, pool_shape
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode

# The (M, N, K) multiples that CUDA needs.
MULTIPLES = {
    "tensor": (1, 16, 16),
    "row": (1, 16, 16),
    "1x128": (4, 16, 128),
    "128x128": (4, 128, 128),
    "mx": (1, 16, 32),
    "nvfp4": (1, 16, 32),
    "row-tensor": (1, 16, 16),
    "tensor-row": (1, 16, 16),
}
GLOBAL_SCALES = ("global_scale_a", "global_scale_b")
# An e4m3 scale that is divided by more would vanish.
_MOST_IN_E4M3 = 16
_PROBE_SHAPES = (
    (1, 16, 16),
    (17, 48, 80),
    (128, 128, 256),
    (259, 272, 272),
    (3, 1040, 96),
    (11, 16, 1040),
    (42, 16, 4112),
)


@dataclass(frozen=True)
class ScaledMmInputs:
    a: Format
    b: Format
    out: Format
    scaling: str
    accepts: Accepts
    bias: bool
    scale_result: bool
    dense_probe: bool
    power_of_two: bool = False
    global_scale: bool = False

    @property
    def _blocks(self) -> Scaling:
        return GEMM_SCALINGS[self.scaling][0]

    @property
    def _only_weights(self) -> bool:
        return not self.a.narrow

    def sample(
        self,
        fill: str,
        shape: Shape,
        seed: int = 0,
        pad: int = 0,
        scale_result: float = 1.0,
        name: str = "",
    ) -> Sample:
        m, n, k = self.accepts.fit(*shape)
        k = self.accepts.nearest((m, n, k))[2]
        rng, probe = seeded("scales", fill, m, n, k, seed), distributions.data_of(fill).is_exact
        a, b = distributions.operands(fill, m, n, k, self.a, self.b, seed)
        # Random results are kept near 8, well inside the range of every output type.
        typical = k / 32 if fill == "uniform" else k**0.5 / 4
        if probe:
            typical = 1
        scale_a, scale_b = self._scales(rng, m, n, k, probe)
        scale_format = self._blocks.scale_format
        shrink = 2.0 ** np.frexp(min(typical, _MOST_IN_E4M3) if scale_format == E4M3 else typical)[1]
        operands = {
            "a": a.laid_out(Layout(pad=pad)),
            "b": b.laid_out(Layout(transposed=True, pad=pad)),
            "scale_a": Operand.of(scale_a / shrink, scale_format),
            "scale_b": Operand.of(scale_b, scale_format),
        }
        if self._only_weights:
            del operands["scale_a"]
        if self.global_scale:
            exact = probe or self.power_of_two
            factors = np.exp2(rng.integers(-2, 1, 2)) if exact else rng.uniform(0.3, 1.2, 2)
            operands |= {name: Operand.of(each, FP32) for name, each in zip(GLOBAL_SCALES, factors, strict=True)}
        if self.bias:
            # A probe must stay exact even if the product is rounded before the bias is added.
            survives = fill == "sparse" and (k <= 128 or not self._blocks.length) and self.scaling != "nvfp4"
            bias = rng.integers(-8, 9, n) * survives if probe else rng.standard_normal(n) * 4
            operands["bias"] = Operand.of(bias, bias_format(self.out))
        if self.scale_result:
            operands["scale_result"] = Operand.of(scale_result, FP32)
        return Sample(name or f"{fill} {m}x{n}x{k}", operands, data=distributions.data_of(fill))

    def _scales(self, rng: np.random.Generator, m: int, n: int, k: int, exact: bool) -> tuple[Array, Array]:
        """They differ in every row, column and block."""
        exact, (of_a, of_b) = exact or self.power_of_two, GEMM_SCALINGS[self.scaling]
        if of_a == of_b == TENSOR:
            return (np.array(0.25), np.array(2.0)) if exact else (rng.uniform(0.5, 0.9, ()), rng.uniform(1.1, 1.9, ()))
        cols, blocks = of_b.grid((n, k))

        def draw(count: int) -> Array:
            if not exact and not self._blocks.is_mx:
                return np.exp2(rng.uniform(-2, 1, (count, blocks)))
            # Neighbours always differ, and the first and last block agree so that the dense probe cancels.
            exponents = (rng.integers(1, 4, (count, 1)).cumsum(0) + rng.integers(1, 4, (count, blocks)).cumsum(1)) % 4
            exponents[:, -1] = exponents[:, 0] if blocks > 4 else exponents[:, -1]
            return np.asarray(np.exp2(exponents - 2.0))

        scale_a, scale_b = draw(m), draw(cols).T.copy()
        return scale_a[0, 0] if of_a == TENSOR else scale_a, scale_b[0, 0] if of_b == TENSOR else scale_b

    def directed(self, depth: str) -> Iterator[Sample]:
        for shape in _PROBE_SHAPES:
            yield self.sample("sparse", shape)
        if not self.accepts.contiguous_only:
            yield self.sample("sparse", (24, 32, 160), pad=16, name="padded rows")
        if self.dense_probe:
            for k in (64, 1024, 16_384):
                yield self.sample("dense", (16, 16, k))
        for fill, k in distributions.random_sizes(depth):
            yield self.sample(fill, (64, 64, k))
        yield self.sample("subnormal", (16, 16, 32))
        if not self.accepts.finite_only and self.a.has_nan:
            yield self.sample("nonfinite", (16, 32, 64))
        if self.scaling in ("row", "mx") and self.out.emax > 15 and not self.bias and not self._only_weights:
            yield self._wide_scales()
        if self.bias:
            yield self._cancelling_bias()
        if self.scale_result:
            yield self.sample("sparse", (16, 16, 16), scale_result=0.5, name="scale_result of one half")
            yield self.sample("normal", (64, 64, 256), scale_result=1.3, name="scale_result of 1.3")

    def dominant_arguments(self) -> Iterator[Sample]:
        """Beside a long product, an error in a scale or the bias hides in what the sum may lose."""
        sample = self.sample("normal", (32, 48, 32), name="the scales on one term")
        yield replace(sample.with_operands(a=distributions.one_term_of(sample["a"])), data=Data.DIRECTED)
        if self.bias:
            yield replace(
                sample.with_operands(a=distributions.zeros_like(sample["a"])), name="the bias alone", data=Data.DIRECTED
            )

    def pool(self, fill: str, k: int, variant: int) -> Sample:
        """Where columns share a scale, the pool needs more than one such group."""
        group = GEMM_SCALINGS[self.scaling][1].block[0] or 1
        pad = 16 if variant == 2 and not self.accepts.contiguous_only else 0
        rows, cols, _ = pool_shape(k, fill == "sparse")
        return self.sample(fill, (rows, max(cols, 2 * group), k), pad=pad)

    def _wide_scales(self) -> Sample:
        sample = self.sample("normal", (32, 32, 128), name="scales over a wide range")
        scale, rng = sample["scale_a"], seeded("wide scales")
        spread = scale.values * np.exp2(rng.integers(-60, 60, (scale.shape[0], 1)))
        return sample.with_operands(scale_a=scale.with_bits(encode(spread, scale.fmt or FP32)))

    def _cancelling_bias(self) -> Sample:
        sample = self.sample("uniform", (8, 16, 128), name="cancelling bias")
        k = sample["a"].shape[1]
        block = self._blocks.length or k
        scale_a, scale_b = expanded_scales(sample, self.scaling)
        row = sample["a"].values[0] * np.repeat(scale_a[0], block)[:k]
        product = global_factor(sample) * row @ (sample["b"].values * np.repeat(scale_b, block, axis=0)[:k])
        return replace(sample.with_operands(bias=Operand.of(-product, sample["bias"].fmt or BF16)), data=Data.DIRECTED)

    def generated(self) -> st.SearchStrategy[Sample]:
        return st.builds(
            self.sample,
            st.sampled_from(distributions.generated(self.dense_probe)),
            drawn(AXES, distributions.MOST_GENERATED_TERMS // math.prod(self.accepts.multiples(3)[:2])),
            st.integers(0, 2**16),
            st.sampled_from([0] if self.accepts.contiguous_only else [0, 16, 48]),
            name=st.just("generated"),
        )

    def period(self, cols: int) -> Sample:
        m, n, _ = self.accepts.multiples(3)
        rows, n = Accepts((int(np.lcm(m, 128)) if self._blocks.scale_format.narrow else m, n)).period(cols)
        return self.sample("sparse", (rows, n, 16), name="large")


def global_factor(sample: Sample) -> float:
    return math.prod(float(sample[name].values) for name in GLOBAL_SCALES if name in sample.operands)


def bias_format(out: Format) -> Format:
    return out if out.bits == 16 else BF16


def expanded_scales(sample: Sample, scaling: str) -> tuple[Array, Array]:
    """The scales as [M, blocks] and [blocks, N]."""
    m, n = sample["a"].shape[0], sample["b"].shape[1]
    scale_b = np.atleast_2d(sample["scale_b"].values)
    scale_a = np.atleast_2d(sample["scale_a"].values) if "scale_a" in sample.operands else np.ones((1, len(scale_b)))
    scale_b = np.repeat(scale_b, GEMM_SCALINGS[scaling][1].block[0] or 1, axis=1)[:, :n]
    return np.broadcast_to(scale_a, (m, scale_a.shape[1])), np.broadcast_to(scale_b, (len(scale_b), n))


def scale_strides(scaling: str, scale_layout: str) -> tuple[Layout, Layout]:
    """The memory order that `torch._scaled_mm` asks for, or for MX the one that the kernel declares."""
    if scaling in ("mx", "nvfp4"):
        return (TRANSPOSED, PLAIN) if scale_layout == "transposed" else (PLAIN, TRANSPOSED)
    return {"1x128": (TRANSPOSED, PLAIN), "128x128": (TRANSPOSED, TRANSPOSED)}.get(scaling, (PLAIN, PLAIN))
