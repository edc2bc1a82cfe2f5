"""Tracks which values a reference computed, and which it only moved. A kernel must reproduce the second kind exactly.

Memory that holds both kinds has `marks`, a storage of the same layout in which each computed value is `_COMPUTED`. An
operation that moves values is applied to the marks too, so it needs no rule of its own.
"""

from collections.abc import Callable
from typing import Any

import torch

from conformance.ops.derived.tracing.wide import Wide, whole_storage

# Any number would do that a reference is unlikely to use as a fill value.
_COMPUTED = 0.7316529


def _filled(like: torch.Tensor, computed: bool) -> torch.Tensor:
    dtype = torch.complex128 if like.is_complex() else torch.float64
    value = complex(_COMPUTED, _COMPUTED) if like.is_complex() else _COMPUTED
    return torch.full((), value if computed else 0, dtype=dtype, device=like.device)


def marks_of(tensor: Wide) -> torch.Tensor:
    memory = tensor.memory
    if memory.marks is None:
        return _filled(tensor, memory.computed).expand(tensor.shape)
    return tensor.part_of(memory.marks)


def writable_marks_of(tensor: Wide) -> torch.Tensor:
    memory = tensor.memory
    if memory.marks is None:
        memory.marks = _filled(memory.values, memory.computed).repeat(len(whole_storage(memory.values)))
    return tensor.part_of(memory.marks)


def is_mixed(tensors: list[Wide]) -> bool:
    states = {tensor.memory.computed for tensor in tensors}
    return len(states) > 1 or any(tensor.memory.marks is not None for tensor in tensors)


def mark_computed(target: Wide, where: torch.Tensor | None = None) -> None:
    """After an operation has computed the values of `target` in place, or only those in `where`."""
    memory = target.memory
    if where is None and target.numel() == len(whole_storage(memory.values)):
        memory.marks = None
    elif memory.marks is not None or not memory.computed:
        marks = writable_marks_of(target)
        marks.copy_(_filled(marks, True) if where is None else torch.where(where, _filled(marks, True), marks))


def mark_moved(result: Wide, move: Callable[[], Any]) -> None:
    """`move` repeats on the marks the operation that gave `result`."""
    result.memory.computed = False
    writable_marks_of(result).copy_(move())
    result.memory.computed = True


def computed_in(tensor: Wide) -> torch.Tensor | bool:
    """A mask, or one answer for all the values."""
    if tensor.memory.marks is None:
        return tensor.memory.computed
    marks = marks_of(tensor)
    return (torch.view_as_real(marks) if marks.is_complex() else marks) == _COMPUTED
