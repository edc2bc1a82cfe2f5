"""What a SKU and the precision flags allow a GEMM to do. cuBLAS's choice among these plans is not public."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from conformance.core.errors import Unsupported
from conformance.core.formats import BF16, E2M1, FP16, FP32, MX_ELEMENTS, Format
from conformance.core.records import ACCUMULATIONS
from conformance.core.scaling import ROW, Scaling
from conformance.core.sizes import ceil_div
from conformance.skus.registry import Sku
from conformance.skus.schema import Arithmetic
from conformance.tensorcore.plans import Plan

# A scalar fused multiply-add: a block of one product, aligned without loss.
SCALAR_FMA = Arithmetic(block_length=1, alignment_bits=48, result_bits=23, rounding="nearest-even")
_BLOCK_SCALED = ("mxfp8", "fp4")
# A kernel may take fp4 through the step of mixed fp8, fp6 and fp4 operands instead of the wide one.
_NARROW_STEP = Arithmetic(block_length=32, alignment_bits=25, result_bits=23)
# Equal parts round the same way many times over, by an amount that jumps from one count of parts to the next.
_NEIGHBOURING_COUNTS = 8
# (tile, parts). A tile of 1 is the lanes of a vector, and the others are dealt to blocks of threads.
INTERLEAVINGS = (
    (1, 16),
    (1, 2),
    (1, 4),
    (1, 8),
    (1, 32),
    *((tile, parts) for tile in (32, 64, 128) for parts in (2, 4, 16, 32)),
)


def _adder_kind(sku: Sku, operand: Format, other: Format, scaling: Scaling, tf32: bool) -> str | None:
    """The key of the SKU's adder for these operands. None for float32, which uses no tensor core."""
    if operand == FP32:
        return "tf32" if tf32 else None
    if operand in (BF16, FP16):
        return operand.name
    if operand not in MX_ELEMENTS:
        raise Unsupported(f"no tensor-core arithmetic is known for {operand.name} operands")
    if operand == other == E2M1 and scaling.scale_format.narrow and "fp4" in sku.arithmetic:
        return "fp4"
    if scaling.is_mx and "mxfp8" in sku.arithmetic:
        return "mxfp8"
    # Without fp8 tensor cores a kernel widens its operands to fp16.
    return "fp8" if "fp8" in sku.arithmetic else "float16"


@dataclass(frozen=True)
class Allowance:
    arithmetic: Arithmetic | None
    max_splits: int
    promotion: int | None = None
    native_mx: bool = False
    tf32: bool = False
    output_partials: bool = False
    fp16_accumulation: bool = False
    rounds_twice: bool = False  # the result passes through the output type before its scales are applied
    rounds_product: bool = False  # the product passes through the output type before the addend joins
    widens: bool = False  # narrow weights may be scaled first, and rounded to the activations' type
    flushes: bool = False  # subnormal operands, sums and results may count as zero, as in a CPU's bf16 instructions
    saturates: bool = False  # an fp8 result that overflows must be the largest finite value, as from cuBLASLt
    # Set where a GPU's entry names no adder for these operands, so that IEEE float32 stands in.
    caveat: str = field(default="", compare=False)

    @staticmethod
    def of(
        sku: Sku,
        operand: Format,
        out: Format,
        *,
        other: Format | None = None,
        scaling: Scaling = ROW,
        fast_accum: bool = False,
        reduced_reduction: bool = False,
        split_k: bool = True,
        fp16_accumulation: bool = False,
        tf32: bool = False,
    ) -> "Allowance":
        """Each flag counts only for the dtypes on which torch lets it act. `other` is b's format, if it differs."""
        tf32 = tf32 and operand == FP32
        kind = _adder_kind(sku, operand, other or operand, scaling, tf32)
        arithmetic = sku.arithmetic.get(kind or "")
        promotion = arithmetic.promotion if arithmetic and not fast_accum else None
        if scaling.length and kind not in _BLOCK_SCALED and "fp8" in sku.arithmetic:
            promotion = scaling.length  # software applies block scales between chains
        missing = kind is not None and arithmetic is None and sku.id != "cpu"
        return Allowance(
            arithmetic and arithmetic.model_copy(update={"evidence": ""}),  # rewording it must not change a seed
            sku.max_splits if split_k else 1,
            promotion,
            kind in _BLOCK_SCALED,
            tf32,
            output_partials=reduced_reduction and out in (BF16, FP16),
            fp16_accumulation=fp16_accumulation and operand == out == FP16,
            widens=other is not None and other.narrow and not operand.narrow,
            flushes=sku.id == "cpu" and operand == BF16,
            saturates=sku.id != "cpu",
            caveat=f"SKU {sku.id} names no {kind} adder, so IEEE float32 is assumed" if missing else "",
        )

    def ladder(self) -> dict[str, "Allowance"]:
        """The kinds of accumulation that it allows, the tightest first. The last is the allowance itself."""
        if self.sums_in_float32:
            return {ACCUMULATIONS[0]: self}
        steps: dict[str, Allowance] = {ACCUMULATIONS[0]: replace(self, output_partials=False, fp16_accumulation=False)}
        if self.output_partials:
            steps[ACCUMULATIONS[1]] = replace(self, fp16_accumulation=False)
        if self.fp16_accumulation:
            steps[ACCUMULATIONS[2]] = self
        return steps

    @property
    def sums_in_float32(self) -> bool:
        return not (self.output_partials or self.fp16_accumulation)

    @property
    def precision(self) -> int:
        """The fewest fraction bits that the float32 accumulator is sure to keep."""
        if self.arithmetic is None:
            return FP32.mantissa_bits
        return min(self.arithmetic.alignment_bits, self.arithmetic.result_bits)

    @property
    def adders(self) -> list[Arithmetic]:
        """The SKU's adder, and the same with instructions of half the length."""
        if self.arithmetic is None:
            return []
        if self.arithmetic.group_length:
            return [_NARROW_STEP, self.arithmetic]
        half = max(self.arithmetic.block_length // 2, 1)
        return [self.arithmetic, self.arithmetic.model_copy(update={"block_length": half})]

    @property
    def native_plan(self) -> Plan:
        """One chain on the SKU's own adder."""
        plan = Plan(
            self.arithmetic, promotion=self.promotion, native_mx=self.native_mx, rounds_product=self.rounds_product
        )
        if self.fp16_accumulation:
            return replace(plan, arithmetic=self.arithmetic or SCALAR_FMA, accumulator=FP16, scalars=FP16)
        return replace(plan, tf32="truncate" if self.tf32 else None)

    def chains(self) -> Iterator[Plan]:
        """Every unsplit plan."""
        native = self.native_plan
        ieee = Plan(None, tf32=native.tf32, rounds_product=self.rounds_product)
        if self.widens:
            yield replace(native, widens=True)
        if self.fp16_accumulation:
            yield from (replace(native, arithmetic=adder) for adder in [SCALAR_FMA, *self.adders])
        yield from (replace(native, arithmetic=adder, accumulator=FP32) for adder in self.adders)
        yield replace(ieee, scale_first=True)
        yield ieee
        if self.arithmetic and self.precision == FP32.mantissa_bits:
            yield replace(native, arithmetic=self.adders[0], scale_first=True)

    def worst_plans(self, k: int) -> Iterator[Plan]:
        """The plans that can have the largest error. Splitting in float32 only shortens chains."""
        most = min(self.max_splits, max(k, 1))
        if self.output_partials and not self.fp16_accumulation:
            yield from self._narrow_splits(self.native_plan, most, k)
        yield from self.chains()
        # One-signed parts can round the same way every time, which makes some smaller counts worse.
        if self.output_partials:
            for splits in range(most - 1, 1, -1):
                yield next(self._narrow_splits(self.native_plan, splits, k))

    def stand_ins(self, k: int) -> Iterator[Plan]:
        """Plans that stand for all the others, on any data. The first is the least accurate on ordinary data.

        Interleaved parts are there for data whose sign follows the tiles, where each part piles up one sign.
        """
        counts = sorted({min(count, self.max_splits, max(k, 1)) for count in (2, 5, 16, self.max_splits)}, reverse=True)
        native, narrow = self.native_plan, [] if self.sums_in_float32 else counts
        if not self.fp16_accumulation:
            for splits in narrow:
                yield from self._narrow_splits(native, splits, k)
        for plan in self.chains():
            yield plan
            if self.tf32:
                yield replace(plan, tf32="nearest")
        if self.fp16_accumulation:
            for splits in narrow:
                yield from self._narrow_splits(native, splits, k)
        yield from self._interleavings(k)
        yield from self._leftovers_first(k)
        # Equal terms all round the same way once they are scaled. In one long chain those errors can cancel by luck.
        yield from (Plan(None, scale_first=True, splits=splits, tile=1) for splits in counts if splits > 1)

    def _leftovers_first(self, k: int) -> Iterator[Plan]:
        """On unaligned shapes, cuBLAS starts each part with its short step."""
        plan = replace(self.native_plan, leftover="first")
        if self.arithmetic and k % self.arithmetic.block_length:
            yield plan
        if self.arithmetic and self.output_partials and self.max_splits > 1 and k > 1:
            yield next(self._narrow_splits(plan, 2, k))

    def _interleavings(self, k: int) -> Iterator[Plan]:
        native, narrow, most = self.native_plan, not self.sums_in_float32, min(self.max_splits, k)
        for tile, splits in INTERLEAVINGS:
            if tile < k:
                yield replace(native, splits=splits, split="interleaved", tile=tile)
            if tile < k and tile > 1 and narrow and splits <= self.max_splits:
                yield replace(native, splits=splits, split="interleaved", tile=tile, partials="in-place")
        if narrow:
            for splits in range(most, max(most - _NEIGHBOURING_COUNTS, 1), -1):
                yield replace(native, splits=splits, split="interleaved", tile=1, partials="in-place")

    def plans(self, k: int) -> Iterator[Plan]:
        """A spread over everything allowed, for calibration."""
        for plan in self.chains():
            yield plan
            if self.tf32:
                yield replace(plan, tf32="nearest")
            if plan.arithmetic and not plan.promotion:
                yield replace(plan, promotion=128)
            for splits in sorted({min(count, self.max_splits, max(k, 1)) for count in (2, 5, self.max_splits)}):
                yield replace(plan, splits=splits)
                yield replace(plan, splits=splits, split="interleaved", tile=64, partials="pairwise")
                if not self.sums_in_float32:
                    yield from self._narrow_splits(plan, splits, k)

    @staticmethod
    def _narrow_splits(plan: Plan, splits: int, k: int) -> Iterator[Plan]:
        for partials in ("in-place", "output"):
            yield replace(plan, splits=splits, tile=max(ceil_div(k, splits), 1), partials=partials)

    def describe(self) -> str:
        adder = self.arithmetic.summary if self.arithmetic else "IEEE float32"
        options = {
            "operands cut to TF32": self.tf32,
            f"promoted every {self.promotion}": bool(self.promotion and self.arithmetic),
            f"up to {self.max_splits} partials in the output type": self.output_partials,
            "product rounded before the addend": self.rounds_product,
            "weights widened to 16 bits": self.widens,
            "fp16 accumulator": self.fp16_accumulation,
        }
        return ", ".join([adder, *(text for text, applies in options.items() if applies)])
