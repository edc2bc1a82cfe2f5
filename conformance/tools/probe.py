"""Reads a GEMM's arithmetic off its outputs.

With X a large product and t a small one, [X, -X, t] keeps t only if the adder aligns that far; moving t along
k finds where a block ends; and t ahead of [X, -X] survives only across a restart of the chain. The rest is
found by trying the model's remaining parameters on random inputs, and the answer is confirmed on fresh ones.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.formats import FP16, FP32, GEMM_FLOATS, OCP_FP8, Format, format_of
from conformance.core.sizes import ceil_div, round_up
from conformance.engine.samples import seeded
from conformance.reference.compiled import Array
from conformance.reference.gemm import Gemm
from conformance.reference.rounding import rounded
from conformance.skus import context
from conformance.skus.schema import Arithmetic
from conformance.tensorcore.plans import PARTIALS, Plan, compute

_SIDE, _SHORT_K, _LONG_KS = 64, 128, (2048, 3072)
_STRIPE = 32  # the fewest neighbouring terms that any known plan keeps in one chain
_TOP, _DEEPEST = 7, 30  # X is 2^7 * 2^7, and t goes down to X * 2^-30; every operand format holds the factors


@dataclass(frozen=True)
class Candidate:
    """Parameters that gave every probed output, bit for bit. `output_partials` is None where it cannot show."""

    block_length: int
    alignment_bits: int
    result_bits: int
    rounding: str
    promotion: int | None
    output_partials: bool | None

    def __str__(self) -> str:
        promotion = f"promoted every {self.promotion}" if self.promotion else "no promotion"
        partials = {
            True: ", split-K partials pass through the output type",
            False: ", no partials in the output type",
            None: "",
        }
        adder = f"blocks of {self.block_length}, {self.alignment_bits} alignment bits, {self.result_bits} result bits"
        return f"{adder}, rounding {self.rounding}, {promotion}{partials[self.output_partials]}"


@dataclass(frozen=True)
class Probed:
    """Every parameter set that fits. It is empty where the kernel does not fit the model.

    `adders` then holds those that give its bits on a few terms, if any do: only the plan is unknown.
    """

    candidates: tuple[Candidate, ...]
    confirmed: int
    reason: str = ""
    adders: tuple[Arithmetic, ...] = ()

    @property
    def fits(self) -> bool:
        return bool(self.candidates)

    def __str__(self) -> str:
        if not self.fits and self.adders:
            return f"inconclusive: {self.reason}"
        if not self.fits:
            return f"does not fit the model: {self.reason}"
        several = f"{len(self.candidates)} candidates fit" if len(self.candidates) > 1 else "fits"
        return "\n  ".join([f"{several}, confirmed on {self.confirmed:,} random outputs:", *map(str, self.candidates)])


def probe(
    fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], *, dtype: object = "bfloat16", device: object = None
) -> Probed:
    """Infers a tensor core's arithmetic from the outputs of a matmul. The result has `fits` and `candidates`.

    Args:
        fn: The matmul, `fn(a, b)`. It gets a row-major a and a column-major b, with sizes in multiples of 64. A
            float32 result shows the most. A 16-bit one also shows whether partial sums are rounded to that type.
        dtype: The dtype of the operands. float32 means TF32.
        device: Where to put the operands.
    """
    return _Prober(fn, format_of(dtype, GEMM_FLOATS + OCP_FP8), context.current().device_for(device)).run()


@dataclass
class _Prober:
    fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    fmt: Format
    device: str
    out: Format = FP32

    def call(self, a: Array, b: Array) -> Array:
        result = self.fn(
            tensors.from_values(a, self.fmt, self.device), tensors.from_values(b.T, self.fmt, self.device).t()
        )
        if not isinstance(result, torch.Tensor) or tuple(result.shape) != (len(a), b.shape[1]):
            raise InputError(f"fn(a, b) must return a tensor of shape {(len(a), b.shape[1])}")
        self.out = format_of(result.dtype, GEMM_FLOATS, "the result")
        return tensors.values(result)

    def survives(self, k: int, trials: Sequence[tuple[int, int, int]]) -> Array:
        """For each (place of X and -X, place of t, depth of t below X), whether the result is t.

        Each trial is a row of `a` and a column of `b`, so the answers lie on the diagonal.
        """
        side = round_up(len(trials), _SIDE)
        a, b = np.zeros((side, k)), np.zeros((k, side))
        for i, (pair, place, depth) in enumerate(trials):
            a[i, pair : pair + 2], b[pair : pair + 2, i] = 2.0**_TOP, (2.0**_TOP, -(2.0**_TOP))
            a[i, place], b[place, i] = 2.0 ** (_TOP - depth // 2), 2.0 ** (_TOP - (depth + 1) // 2)
        small = [2.0 ** (2 * _TOP - depth) for _, _, depth in trials]
        return np.asarray(np.diagonal(self.call(a, b))[: len(trials)] == small)

    def run(self) -> Probed:
        kept = self.survives(_SHORT_K, [(0, 2, depth) for depth in range(1, _DEEPEST + 1)])
        if kept.all() or not kept[0]:
            return Probed((), 0, "small terms are not cut to a block's largest exponent, as in IEEE accumulation")
        alignment = int(kept.argmin())
        kept = self.survives(_SHORT_K, [(0, place, alignment + 1) for place in range(2, _SHORT_K)])
        if not kept.any():
            return Probed((), 0, f"no block ends within {_SHORT_K} terms")
        adder = Arithmetic(block_length=2 + int(kept.argmax()), alignment_bits=alignment, result_bits=23)

        # At a single K, split-K looks like promotion; only promotion restarts at the same place at two.
        restarts = {self.first_restart(k, adder) for k in _LONG_KS}
        intervals = [*restarts, None] if len(restarts) == 1 else [None]
        roundings = product(range(23, 0, -1), ("toward-zero", "nearest-even"), dict.fromkeys(intervals))
        plans = [
            Plan(adder.model_copy(update={"result_bits": bits, "rounding": rounding}), promotion=interval)
            for bits, rounding, interval in roundings
        ]
        plans, confirmed = self.fitting(plans, _SHORT_K, "search", max(_STRIPE, adder.block_length))
        # A split that lies on the promotion interval is the same computation, and not another answer.
        long_plans, outputs = self.fitting_long_sums(plans)
        if not long_plans and restarts != {None}:
            long_plans, outputs = self.fitting_long_sums(list(self.with_splits(plans, _LONG_KS[0])))
        confirmed += outputs
        found = f"blocks of {adder.block_length} and {alignment} alignment bits"
        if plans and not long_plans:
            adders = tuple(dict.fromkeys(plan.arithmetic for plan in plans if plan.arithmetic))
            reason = f"the adder has {found}, but no known way to split K gives its bits on a long sum"
            return Probed((), confirmed, reason, adders)
        if not long_plans:
            return Probed((), 0, f"directed inputs suggest {found}, but no parameters give its bits on random ones")
        return Probed(tuple(dict.fromkeys(map(self.candidate, long_plans))), confirmed)

    def fitting_long_sums(self, plans: Sequence[Plan]) -> tuple[list[Plan], int]:
        found, searched = self.fitting(plans, _LONG_KS[0], "search", _LONG_KS[0])
        found, confirmed = self.fitting(found, _LONG_KS[0], "confirm", _LONG_KS[0])
        return found, searched + confirmed

    def first_restart(self, k: int, adder: Arithmetic) -> int | None:
        places = range(adder.block_length, k - 1, adder.block_length)
        for start in range(0, len(places), _SIDE):
            chunk = places[start : start + _SIDE]
            if (kept := self.survives(k, [(place, 0, adder.alignment_bits + 1) for place in chunk])).any():
                return chunk[int(kept.argmax())]
        return None

    def with_splits(self, plans: Sequence[Plan], k: int) -> Iterator[Plan]:
        merges = ("float32", "pairwise") if self.out == FP32 else PARTIALS
        for plan, splits, partials in product(plans, range(2, 33), merges):
            contiguous = [("contiguous", tile) for tile in (128, 64, ceil_div(k, splits))]
            for split, tile in (*contiguous, ("interleaved", 64), ("interleaved", _STRIPE)):
                yield replace(plan, splits=splits, split=split, tile=tile, partials=partials)

    def fitting(self, plans: Sequence[Plan], k: int, stage: str, terms: int) -> tuple[list[Plan], int]:
        """The plans that give the kernel's bits, on sums whose first `terms` terms are not zero."""
        rng = seeded("probe", k, stage)
        a, b = rng.standard_normal((_SIDE, terms)), rng.standard_normal((terms, _SIDE))
        a[::2], b[:, ::2] = np.abs(a[::2]), np.abs(b[:, ::2])
        a *= np.exp2(rng.integers(-5, 3, a.shape))
        # In half of the columns the sum cancels, which bares its errors even in a 16-bit result.
        half = terms // 2
        a[:, -half:], b[-half:, : _SIDE // 2] = a[:, :half][:, ::-1], -b[:half, : _SIDE // 2][::-1]
        a, b = np.pad(a, ((0, 0), (0, k - terms))), np.pad(b, ((0, k - terms), (0, 0)))
        # fp16 values are exact in TF32, so it does not matter how the kernel converts to that.
        a, b = (rounded(each, FP16 if self.fmt == FP32 else self.fmt) for each in (a, b))
        got, gemm = self.call(a, b), Gemm(a, b, self.fmt, self.fmt, self.out)
        # A corner first, because most plans fail at once.
        for rows, cols in ((slice(2), slice(24, 40)), (slice(None), slice(None))):
            part = gemm.select(rows, cols)
            plans = [plan for plan in plans if np.array_equal(compute(part, plan), got[rows, cols])]
        return list(plans), got.size

    def candidate(self, plan: Plan) -> Candidate:
        adder, narrow = plan.arithmetic, plan.splits > 1 and plan.partials in ("output", "in-place")
        assert adder is not None
        fields = adder.block_length, adder.alignment_bits, adder.result_bits, adder.rounding
        return Candidate(*fields, plan.promotion, None if self.out == FP32 else narrow)
