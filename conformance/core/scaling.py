"""How a tensor is cut into blocks that each share a scale, as data."""

from dataclasses import dataclass, replace

from conformance.core.formats import E4M3, E8M0, FP32, Format
from conformance.core.sizes import Shape, ceil_div

MX_BLOCK = 32
SCALE_MODES = ("floor", "rceil", "ceil", "even")
# The last rounds up from a significand of 1.75, whatever the element. For e2m1 that is "even".
MX_MODES = (*SCALE_MODES, "from-1.75")
# In place of a rule: the check finds the MX mode, or all of the kernel's rule.
ANY_MX_MODE, FOUND = "any-mx-mode", "found"
# The (rows, blocks) of one tile of scales, in cuBLAS's layout and in FlashInfer's.
SCALE_TILES = {"swizzled": (128, 4), "swizzled-8x4": (8, 4)}

# The rules from a block's largest magnitude to its scale, beside the MX modes above.
QUOTIENT = "quotient"  # amax / max, by which the elements are divided
SOURCE_QUOTIENT = "quotient-in-source-type"  # the same, but only as precise as the input
MULTIPLIER = "multiplier"  # max / amax, by which the elements are multiplied
POWER_OF_TWO_MULTIPLIER = "power-of-two-multiplier"  # the same, rounded down
ROWWISE_MULTIPLIER = "rowwise-multiplier"  # FBGEMM's max / (amax + epsilon)


@dataclass(frozen=True)
class Scaling:
    """`block` is (rows, columns), where None spans that axis. `outer` scales the scales, as in NVFP4."""

    block: tuple[int | None, int | None]
    scale_format: Format = FP32
    rule: str = QUOTIENT
    layout: str = "linear"
    outer: "Scaling | None" = None

    @property
    def is_mx(self) -> bool:
        return self.scale_format == E8M0

    @property
    def length(self) -> int:
        """How much of a row one scale covers, which for a GEMM's operand is along K. 0 stands for all of it."""
        return self.block[1] or 0

    @property
    def runs_down(self) -> bool:
        """Whether a block lies along a column."""
        return self.block[0] != 1 and self.block[1] == 1

    def turned(self) -> "Scaling":
        """The same blocks in the transposed tensor."""
        return replace(self, block=(self.block[1], self.block[0]))

    def block_in(self, shape: Shape) -> Shape:
        return tuple(span or max(size, 1) for span, size in zip(self.block, shape, strict=True))

    def grid(self, shape: Shape) -> Shape:
        """The number of blocks along each axis. The last may be partial."""
        return tuple(ceil_div(size, span) for size, span in zip(shape, self.block_in(shape), strict=True))

    @property
    def is_tiled(self) -> bool:
        """Whether the scales are stored in padded tiles."""
        return self.layout in SCALE_TILES


TENSOR = Scaling((None, None))
ROW = Scaling((1, None))
COLUMN = ROW.turned()
BLOCK_1X128 = Scaling((1, 128))
BLOCK_128X128 = Scaling((128, 128))
MX = Scaling((1, MX_BLOCK), E8M0, "rceil")
NVFP4 = Scaling((1, 16), E4M3, outer=TENSOR)

# By the names that `check_scaled_mm` takes: the scaling of a as [M, K], and that of b as [N, K].
GEMM_SCALINGS = {
    "tensor": (TENSOR, TENSOR),
    "row": (ROW, ROW),
    "1x128": (BLOCK_1X128, BLOCK_1X128),
    "128x128": (BLOCK_1X128, BLOCK_128X128),
    "mx": (MX, MX),
    "nvfp4": (NVFP4, NVFP4),
    "row-tensor": (ROW, TENSOR),
    "tensor-row": (TENSOR, ROW),
}


def torch_layout(scaling: Scaling) -> str:
    """The layout in which `torch._scaled_mm` takes the scales of an operand."""
    if scaling.scale_format.narrow and scaling.length <= MX_BLOCK:
        return "swizzled"
    return "transposed" if scaling.length and scaling.block[0] == 1 else "linear"


def mx(mode: str, axis: int = 1, layout: str = "linear") -> Scaling:
    along_rows = replace(MX, rule=mode, layout=layout)
    return along_rows if axis else along_rows.turned()


def dynamic(axis: int | None, power_of_two: bool) -> Scaling:
    """float8 training's, with the maximum taken over `axis`."""
    blocks = {None: TENSOR, 0: COLUMN}.get(axis, ROW)
    return replace(blocks, rule=POWER_OF_TWO_MULTIPLIER if power_of_two else MULTIPLIER)
