"""Block scales in the padded tiles that tensor-core kernels read."""

import numpy as np
from numpy.typing import ArrayLike

from conformance.core.errors import InputError
from conformance.core.scaling import SCALE_TILES
from conformance.core.sizes import Shape, round_up
from conformance.reference.compiled import Array

# cuBLAS interleaves the four groups of 32 rows in a tile. A tile of 8 rows is a single group.
_GROUP_ROWS = 32


def padded_shape(rows: int, blocks: int, layout: str = "swizzled") -> Shape:
    """The shape of a scale matrix once it is filled up to whole tiles."""
    height, width = SCALE_TILES[layout]
    return round_up(rows, height), round_up(blocks, width)


def padded(matrix: Array, layout: str = "swizzled", filler: float = 0) -> Array:
    rows, blocks = padded_shape(len(matrix), matrix.shape[1], layout)
    return np.pad(matrix, ((0, rows - len(matrix)), (0, blocks - matrix.shape[1])), constant_values=filler)


def _axes(rows: int, blocks: int, layout: str) -> Shape:
    """A padded matrix as (tiles down, groups in a tile, rows in a group, tiles across, blocks in a tile)."""
    height, width = SCALE_TILES[layout]
    group = min(height, _GROUP_ROWS)
    return rows // height, height // group, group, blocks // width, width


def to_tiles(matrix: Array, layout: str, unused_rows: int = 0) -> Array:
    """A (rows, blocks) matrix as flat tiles. Padding along K is zero, and the rows of padding hold `unused_rows`."""
    whole = padded(matrix, layout)
    whole[len(matrix) :] = unused_rows
    return whole.reshape(_axes(len(whole), whole.shape[1], layout)).swapaxes(1, 3).reshape(-1)


def from_tiles(flat: Array, rows: int, blocks: int, layout: str) -> Array:
    """The inverse of `to_tiles`, without the padding."""
    height, width = padded_shape(rows, blocks, layout)
    if flat.size != height * width:
        raise InputError(f"{rows} x {blocks} swizzled scales take {height * width} entries, got {flat.size}")
    down, groups, group, across, lanes = _axes(height, width, layout)
    return flat.reshape(down, across, group, groups, lanes).swapaxes(1, 3).reshape(height, width)[:rows, :blocks]


def swizzle_scales(scales: ArrayLike) -> Array:
    """Returns a (rows, blocks) scale matrix in cuBLAS's flat 32x4x4 layout, zero-padded to multiples of (128, 4).

    Args:
        scales: The 2-D matrix of scale codes.
    """
    matrix = np.asarray(scales)
    if matrix.ndim != 2:
        raise InputError(f"scales to swizzle must be 2-D, got shape {matrix.shape}")
    return to_tiles(matrix, "swizzled")


def unswizzle_scales(flat: ArrayLike, rows: int, cols: int) -> Array:
    """Returns the scale matrix that `swizzle_scales` was given.

    Args:
        flat: The swizzled scales, in any shape.
        rows: The number of rows of the matrix.
        cols: The number of blocks in each row.
    """
    return from_tiles(np.asarray(flat), rows, cols, "swizzled")
