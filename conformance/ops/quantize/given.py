"""Cuts the caller's own input, codes and scales into pieces that can be judged in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.formats import FP64
from conformance.core.sizes import Shape, round_up
from conformance.engine.comparison import Outputs
from conformance.engine.returned import CallFault, Returned, validated
from conformance.engine.samples import Operand, Sample
from conformance.ops.quantize.check import QuantizeCheck
from conformance.reference.compiled import Array

# Judging takes about 60 bytes for each element of a piece.
_MOST_ELEMENTS = 1 << 21
_NAME = "the given tensors"
Piece = tuple[Sample, Outputs]


def pieces(
    check: QuantizeCheck, x: torch.Tensor, outputs: Sequence[torch.Tensor], slack: float, margin: torch.Tensor | None
) -> tuple[QuantizeCheck, Iterator[Piece]]:
    """The check that judges the pieces, and the pieces. Raises InputError for tensors that do not belong together.

    The kernel's own value may differ from `x` by the share `slack`, or for each element by `margin`.
    """
    x, (data, scales, *outer) = torch.atleast_2d(x), (torch.atleast_2d(output) for output in outputs)
    outline = Sample(_NAME, {"x": Operand(np.broadcast_to(np.uint8(0), x.shape), check.source)}, {"slack": slack})
    specs, rows = check.returns(outline), x.flatten(0, -2)
    amax = _require_usable(check, rows, outer)
    scalars = {"slack": slack} if margin is None else {"amax_margin": _margin_of_the_maximum(x, margin)}

    def operands(values: torch.Tensor, window: tuple[slice, ...] = ()) -> dict[str, Operand]:
        found = {"x": Operand(tensors.bits_of(values), check.source)}
        if margin is not None:
            found["margin"] = Operand(tensors.bits_of(margin.reshape(rows.shape)[window]), FP64)
        return found

    def whole() -> tuple[QuantizeCheck, Iterator[Piece]]:
        sample = Sample(_NAME, operands(x), scalars)
        return check, iter([(sample, _codes(check, sample, [data, scales, *outer], specs))])

    if x.numel() <= _MOST_ELEMENTS:
        return whole()

    rest = _codes(check, outline, [scales, *outer], specs[1:])
    stored = rest[0] if x.ndim == 2 else rest[0].reshape(-1, rest[0].shape[-1])
    shape, codes = tuple(rows.shape), data.flatten(0, -2)
    packing = _packing(check, codes, shape)
    # Anything that is wrong in the layout itself, such as its padding, shows only in the whole.
    if any(each.wrong.any() for each in check.layout.rest(shape, [stored, stored], check.policies)):
        return whole()
    block_scales = check.layout.unpack(shape, [stored, stored])[1]
    plain = replace(check, scaling=replace(check.scaling, layout="linear"))

    def piece(window: tuple[slice, ...]) -> Piece:
        name = f"{_NAME} from row {window[0].start:,} and column {window[1].start:,}"
        sample = Sample(name, operands(rows[window], window), scalars | {"amax": amax})
        own_codes = _codes(plain, sample, [codes[_coarser(window, packing)]], plain.returns(sample)[:1])
        return sample, [*own_codes, block_scales[_coarser(window, check.scaling.block)], *rest[1:]]

    return plain, map(piece, _windows(shape, check.scaling.block))


def _margin_of_the_maximum(x: torch.Tensor, margin: torch.Tensor) -> float:
    """As a share of the largest finite magnitude."""
    sizes = x.nan_to_num(0, 0, 0).abs_().flatten()
    amax = float(sizes.max())
    return (float((sizes + margin.flatten()).max()) - amax) / amax if amax else 0.0


def _codes(
    check: QuantizeCheck, sample: Sample, outputs: Sequence[torch.Tensor], specs: Sequence[Returned]
) -> list[Array]:
    try:
        return [tensors.bits_of(each) for each in validated(sample, outputs if len(specs) > 1 else outputs[0], specs)]
    except CallFault as fault:
        given = f"x of shape {list(sample['x'].shape)} and block={check.scaling.block}"
        raise InputError(f"with {given}, got {fault.what.removeprefix('returned ')}") from None


def _packing(check: QuantizeCheck, codes: torch.Tensor, shape: Shape) -> Shape:
    """How many codes an entry of the data holds along each axis."""
    for packing in ((1, 2), (2, 1)) if check.element.packed else ((1, 1),):
        if tuple(codes.shape) == tuple(math.ceil(size / count) for size, count in zip(shape, packing, strict=True)):
            return packing
    raise InputError(f"with x of shape {list(shape)}, got data of shape {list(codes.shape)}")


def _require_usable(check: QuantizeCheck, rows: torch.Tensor, outer: Sequence[torch.Tensor]) -> float:
    """Returns the largest magnitude of the input, after making sure that something can be checked at all."""
    amax, has_numbers = np.float64(0), False
    for window in _windows(tuple(rows.shape), (1, 1)):
        part = rows[window].detach()
        amax = np.maximum(amax, float(part.abs().max()))
        has_numbers = has_numbers or bool(part.isfinite().any())
    if not has_numbers:
        raise InputError("x holds only NaN and Inf, so nothing can be checked")
    if check.calibrated and outer and outer[0].numel() == 1 and not 0 < float(outer[0]) < math.inf:
        raise InputError(f"a static global scale must be positive and finite, got {float(outer[0])}")
    return float(amax)


def _windows(shape: Shape, block: tuple[int | None, int | None]) -> Iterator[tuple[slice, ...]]:
    """Windows of whole blocks and of even sizes. Only the one scale of a whole tensor may span several."""
    if block == (None, None):
        block = 1, 1
    height, width = (math.lcm(span, 2) if span else round_up(size, 2) for span, size in zip(block, shape, strict=True))
    width = max(min(round_up(shape[1], width), _MOST_ELEMENTS // height // width * width), width)
    height = max(_MOST_ELEMENTS // width // height * height, height)
    for top, left in product(range(0, shape[0], height), range(0, shape[1], width)):
        yield slice(top, top + height), slice(left, left + width)


def _coarser(window: Sequence[slice], spans: Sequence[int | None]) -> tuple[slice, ...]:
    """The same window in an array with one entry for each span. None spans the whole axis."""
    pairs = zip(window, spans, strict=True)
    return tuple(
        slice(part.start // span, math.ceil(part.stop / span)) if span else slice(None) for part, span in pairs
    )
