"""Reads the arguments of a batched or grouped product as a list of plain ones."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.sizes import Shape, ceil_div
from conformance.reference.mx import SWIZZLE_TILE, swizzled_tiles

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
            Member(f"batch {i}", i, a[i], b[i], {key: _of_batch(value, i) for key, value in keywords.items()})
            for i in range(len(a))
        ]
        return (*a.shape[:2], b.shape[2]), batches
    forms = (
        "[M, K] and [G, K, N], or [M, K] and [K, N]"
        if offs is not None
        else "[..., K] and [K, N], or [B, M, K] and [B, K, N]"
    )
    raise InputError(f"a and b must be {forms}, got {tuple(a.shape)} and {tuple(b.shape)}")


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _of_batch(value: Any, i: int) -> Any:
    return value[i % len(value)] if _is_array(value) and value.ndim == 3 else value


def _flattened(a: torch.Tensor, b: torch.Tensor, keywords: Mapping[str, Any]) -> Member:
    """The leading axes of activations all count as rows."""
    leading, flat = a.shape[:-1], dict(keywords)
    for key in _OF_ROWS if a.ndim > 2 else ():
        value = flat.get(key)
        if key == "scale_a" and isinstance(value, torch.Tensor) and value.shape == leading:
            flat[key] = value.flatten()
        elif isinstance(value, torch.Tensor) and (value.ndim == a.ndim or (key == "addend" and value.ndim > 1)):
            flat[key] = value.expand(*leading, -1).flatten(0, -2)
    return Member("the given tensors", slice(None), a.reshape(math.prod(leading), a.shape[-1]), b, flat)


def _ends(offs: Any) -> list[int]:
    ends = torch.as_tensor(offs)
    if ends.ndim != 1 or not len(ends) or ends.is_floating_point() or ends[0] < 0 or (ends.diff() < 0).any():
        raise InputError(f"offs holds the cumulative end of each group, so it never falls; got {ends.tolist()}")
    return [0, *ends.tolist()]


def _swizzled_parts(scale: torch.Tensor, grids: list[Shape]) -> list[torch.Tensor]:
    """Each group's scales are padded and swizzled on their own, and then joined."""
    sizes = [SWIZZLE_TILE * math.prod(swizzled_tiles(*grid)) for grid in grids]
    if scale.numel() < sum(sizes):
        raise InputError(f"these groups take {sum(sizes)} swizzled scales, got {scale.numel()}")
    return list(scale.flatten()[: sum(sizes)].split(sizes))


def _block_length(scale: torch.Tensor) -> int:
    return 128 if scale.element_size() > 1 else 16 if scale.dtype == torch.float8_e4m3fn else 32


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
        blocks = ceil_div(a.shape[1] * _codes_per_entry(a), _block_length(scale_a))
        if keywords.get("scale_layout") == "swizzled" or scale_a.shape != (len(a), blocks):
            parts = _swizzled_parts(scale_a, [(span.stop - span.start, blocks) for span in spans])
    for group, rows in enumerate(spans):
        own = _of_group(keywords, group, len(b))
        for key in filter(lambda key: _is_array(keywords.get(key)), ("scale_a", "scale_b", "addend")):
            value = keywords[key]
            if key == "scale_a":
                own[key] = parts[group] if parts else value[rows]
            elif key == "scale_b" or value.ndim > 1:
                own[key] = value[rows] if key == "addend" and len(value) == len(a) else value[group % len(value)]
        if rows.stop > rows.start:
            yield Member(f"group {group}, from row {rows.start:,}", rows, a[rows], b[group], own)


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
            "addend": _of_batch(keywords.get("addend"), group)
        }
        if start == stop:
            own |= {"scale_a": None, "scale_b": None}
        yield Member(f"group {group}", group, a[:, terms], b[terms], own)


def _scales_along_k(scale: torch.Tensor, rows: int, ends: list[int], turned: bool, layout: str | None) -> list[Any]:
    if scale.ndim == 1 and scale.element_size() > 1:
        return list(scale.tensor_split(len(ends) - 1))
    counts = [ceil_div(stop - start, _block_length(scale)) for start, stop in pairwise(ends)]
    linear = (sum(counts), rows) if turned else (rows, sum(counts))
    if scale.element_size() == 1 and (layout == "swizzled" or scale.shape != linear):
        return _swizzled_parts(scale, [(rows, count) for count in counts])
    axis = 0 if turned else 1
    return list(scale.narrow(axis, 0, sum(counts)).split(counts, axis))
