"""Reads the arguments of a batched or grouped product as a list of plain ones."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeGuard

import torch

from conformance.arguments import tensors
from conformance.arguments.gemm import scalings_of
from conformance.core.errors import InputError
from conformance.core.scaling import SCALE_TILES
from conformance.core.sizes import Shape, ceil_div
from conformance.reference.tiles import padded_shape

_OF_ROWS, _GLOBAL = ("addend", "scale_a"), ("global_scale_a", "global_scale_b")


@dataclass(frozen=True)
class Member:
    """One plain product. `place` indexes the result, and `keywords` are those of `read_coded`."""

    name: str
    place: int | slice
    a: torch.Tensor
    b: torch.Tensor
    keywords: Mapping[str, Any]


def members(a: torch.Tensor, b: torch.Tensor, offs: Any, keywords: Mapping[str, Any]) -> tuple[Shape, list[Member]]:
    """The shape of the result, and the products that make it up. A group with no rows is left out."""
    tensors.require_tensors(a=a, b=b)
    if offs is not None and a.ndim == 2 and b.ndim in (2, 3):
        ends = _ends(offs)
        if b.ndim == 3:
            return (len(a), b.shape[2]), list(_by_rows(a, b, ends, keywords))
        return (len(ends) - 1, len(a), b.shape[1]), list(_by_terms(a, b, ends, keywords))
    if offs is None and a.ndim >= 1 and b.ndim == 2:
        return (*a.shape[:-1], b.shape[1]), [_flattened(a, b, keywords)]
    if offs is None and a.ndim == b.ndim == 3 and len(a) == len(b):
        batches = [
            Member(
                f"batch {i}", i, a[i], b[i], {key: _of_batch(key, value, i, len(a)) for key, value in keywords.items()}
            )
            for i in range(len(a))
        ]
        return (*a.shape[:2], b.shape[2]), batches
    forms = (
        "[M, K] and [G, K, N], or [M, K] and [K, N]"
        if offs is not None
        else "[..., K] and [K, N], or [B, M, K] and [B, K, N]"
    )
    raise InputError(f"a and b must be {forms}, got {tuple(a.shape)} and {tuple(b.shape)}")


def _is_array(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _of_batch(name: str, value: Any, index: int, count: int) -> Any:
    return _entry(name, value, index, count) if _is_array(value) and value.ndim == 3 else value


def _flattened(a: torch.Tensor, b: torch.Tensor, keywords: Mapping[str, Any]) -> Member:
    """The leading axes of activations all count as rows."""
    leading, flat = a.shape[:-1], dict(keywords)
    for key in _OF_ROWS if a.ndim > 2 else ():
        value = flat.get(key)
        if key == "scale_a" and isinstance(value, torch.Tensor) and value.shape == leading:
            flat[key] = value.flatten()
        elif isinstance(value, torch.Tensor) and (value.ndim == a.ndim or (key == "addend" and value.ndim > 1)):
            if any(size not in (1, own) for size, own in zip(value.shape[-2::-1], leading[::-1], strict=False)):
                raise InputError(
                    f"{key} has shape {tuple(value.shape)}, which does not broadcast to a's rows {tuple(leading)}"
                )
            flat[key] = value.expand(*leading, -1).flatten(0, -2)
    return Member("the given tensors", slice(None), a.reshape(math.prod(leading), a.shape[-1]), b, flat)


def _ends(offs: Any) -> list[int]:
    ends = torch.as_tensor(offs)
    if ends.ndim != 1 or not len(ends) or ends.is_floating_point() or ends[0] < 0 or (ends.diff() < 0).any():
        raise InputError(f"offs holds the cumulative end of each group, so it never falls; got {ends.tolist()}")
    return [0, *ends.tolist()]


def _swizzled_parts(scale: torch.Tensor, grids: list[tuple[int, int]], layout: str | None) -> list[torch.Tensor]:
    """Each group's scales are padded and swizzled on their own, and then joined."""
    sizes = [math.prod(padded_shape(*grid, layout if layout in SCALE_TILES else "swizzled")) for grid in grids]
    if scale.numel() < sum(sizes):
        raise InputError(f"these groups take {sum(sizes)} swizzled scales, got {scale.numel()}")
    return list(scale.flatten()[: sum(sizes)].split(sizes))


def _linear_length(scale: torch.Tensor, layout: str | None, shape_for: Callable[[int], Shape]) -> int | None:
    """The block length under which the scales have their logical shape. None if they are swizzled."""
    lengths = [scaling.length for scaling in scalings_of(scale.dtype)]
    if scale.element_size() == 1 and layout in SCALE_TILES:
        return None
    unknown = None if scale.element_size() == 1 else lengths[0]
    return next((length for length in lengths if scale.shape == shape_for(length)), unknown)


def _codes_per_entry(operand: torch.Tensor) -> int:
    return 2 if operand.element_size() == 1 and "float8" not in str(operand.dtype) else 1


def _of_group(keywords: Mapping[str, Any], group: int, count: int) -> dict[str, Any]:
    own = dict(keywords)
    for key in filter(lambda key: _is_array(keywords.get(key)), _GLOBAL):
        if keywords[key].numel() != count:
            raise InputError(f"{key} has {keywords[key].numel()} entries for {count} groups")
        own[key] = keywords[key].flatten()[group]
    return own


def _by_rows(a: torch.Tensor, b: torch.Tensor, ends: list[int], keywords: Mapping[str, Any]) -> Iterator[Member]:
    if len(ends) - 1 != len(b) or ends[-1] > len(a):
        raise InputError(
            f"offs has {len(ends) - 1} groups and ends at {ends[-1]}, for {len(b)} weights and {len(a)} rows"
        )
    spans, scale_a, parts = [slice(*pair) for pair in pairwise(ends)], keywords.get("scale_a"), None
    if isinstance(scale_a, torch.Tensor) and scale_a.element_size() == 1:
        k, layout = a.shape[1] * _codes_per_entry(a), keywords.get("scale_layout")
        if not _linear_length(scale_a, layout, lambda length: (len(a), ceil_div(k, length))):
            blocks = ceil_div(k, scalings_of(scale_a.dtype)[0].length)
            parts = _swizzled_parts(scale_a, [(span.stop - span.start, blocks) for span in spans], layout)
    scale_b, addend = keywords.get("scale_b"), keywords.get("addend")
    for group, rows in enumerate(spans):
        own = _of_group(keywords, group, len(b))
        if _is_array(scale_a):
            own["scale_a"] = parts[group] if parts else scale_a[rows]
        if _is_array(scale_b):
            own["scale_b"] = _entry("scale_b", scale_b, group, len(b))
        if _is_array(addend) and addend.ndim > 1:
            has_every_row = addend.ndim == 2 and len(addend) == len(a)
            own["addend"] = addend[rows] if has_every_row else _entry("the addend", addend, group, len(b))
        if rows.stop > rows.start:
            yield Member(f"group {group}, from row {rows.start:,}", rows, a[rows], b[group], own)


def _entry(name: str, value: torch.Tensor, index: int, count: int) -> torch.Tensor:
    """One group's or batch's part of a tensor, whose first axis has an entry for each or one for all."""
    if len(value) not in (1, count):
        raise InputError(f"{name} has {len(value)} entries along its first axis, for {count} products")
    return value[index % len(value)]


def _by_terms(a: torch.Tensor, b: torch.Tensor, ends: list[int], keywords: Mapping[str, Any]) -> Iterator[Member]:
    packing = _codes_per_entry(a)
    if ends[-1] > a.shape[1] * packing:
        raise InputError(f"offs ends at {ends[-1]}, beyond K = {a.shape[1] * packing}")
    layout, sides = keywords.get("scale_layout"), {"scale_a": len(a), "scale_b": b.shape[1]}
    scales = {
        key: _scales_along_k(keywords[key], rows, ends, key == "scale_b", layout)
        for key, rows in sides.items()
        if _is_array(keywords.get(key))
    }
    for group, (start, stop) in enumerate(pairwise(ends)):
        own, terms = _of_group(keywords, group, len(ends) - 1), slice(start // packing, stop // packing)
        own |= {key: parts[group] for key, parts in scales.items()} | {
            "addend": _of_batch("the addend", keywords.get("addend"), group, len(ends) - 1)
        }
        if start == stop:
            own |= {"scale_a": None, "scale_b": None}
        yield Member(f"group {group}", group, a[:, terms], b[terms], own)


def _scales_along_k(scale: torch.Tensor, rows: int, ends: list[int], turned: bool, layout: str | None) -> list[Any]:
    if scale.ndim == 1 and scale.element_size() > 1:
        return list(scale.tensor_split(len(ends) - 1))

    def counts(length: int) -> list[int]:
        return [ceil_div(stop - start, length) for start, stop in pairwise(ends)]

    def linear_shape(length: int) -> Shape:
        return (sum(counts(length)), rows) if turned else (rows, sum(counts(length)))

    length = _linear_length(scale, layout, linear_shape)
    if length is None:
        return _swizzled_parts(scale, [(rows, count) for count in counts(scalings_of(scale.dtype)[0].length)], layout)
    axis = 0 if turned else 1
    return list(scale.narrow(axis, 0, sum(counts(length))).split(counts(length), axis))
