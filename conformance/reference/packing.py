"""4-bit codes, two to a byte. The even element is the low half."""

import numpy as np

from conformance.reference.compiled import Array


def pack(codes: Array, axis: int) -> Array:
    """An odd count is filled up with a zero."""
    codes = np.moveaxis(codes, axis, -1)
    pairs = codes[..., ::2].copy()
    pairs[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return np.moveaxis(pairs, -1, axis)


def unpack(pairs: Array, axis: int) -> Array:
    pairs = np.moveaxis(pairs, axis, -1)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])
    return np.moveaxis(codes, -1, axis)
