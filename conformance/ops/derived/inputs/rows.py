"""Judges only some rows of a shape that is too costly to run whole in float64.

The reference runs whole once, in its own types. That shows whether its rows are independent, and in which the kernel
differs most from it. Those rows, and some at the edges of tiles, then make a small task of their own.
"""

import ctypes
import gc
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from conformance.core.errors import InputError
from conformance.engine.comparison import Outputs
from conformance.ops.derived.compare import judged_in
from conformance.ops.derived.noise.backward_run import incoming_gradient
from conformance.ops.derived.outputs import as_real, as_results, outputs_of, rows_of
from conformance.ops.derived.signature import incoming_name
from conformance.ops.derived.task import Task
from conformance.ops.derived.tracing.isolation import alias_of
from conformance.reference.compiled import Array

# The rows are as many as make about this many elements in the reference, within these limits.
_ELEMENTS, _FEWEST_ROWS, _MOST_ROWS = 2_000_000, 4, 4096
_SUSPECTS = 8
_SHORTEST_AXIS = 4 * _FEWEST_ROWS
_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Rows:
    """A task, and an axis of this `length` along which it comes apart.

    `of_inputs` has that axis for the inputs that have it, and `of_results` for each result, gradients included.
    `chosen` are the rows that are always judged, and the only ones with an incoming gradient.
    """

    whole: Task
    length: int
    of_inputs: Mapping[str, int]
    of_results: Sequence[int | None]
    chosen: Array

    def part(self, rows: Array) -> Task:
        whole = self.whole
        tensors = {
            name: rows_of(tensor.detach(), self.of_inputs.get(name), rows).requires_grad_(tensor.requires_grad)
            for name, tensor in whole.arguments.tensors.items()
        }
        incoming = [rows_of(whole.tensors[incoming_name(at)], self.of_results[at], rows) for at in whole.differentiated]
        arguments = replace(whole.arguments, tensors=tensors)
        return replace(whole, arguments=arguments, given_gradients=incoming or None, keeps_writes=False, later=None)

    def picked(self, results: Sequence[torch.Tensor | None], rows: Array) -> Outputs:
        """A result of the wrong shape stays whole, so that the verdict names it."""
        shapes = [shape for _, shape in self.whole.signature.results]
        return outputs_of(
            [
                rows_of(result, axis, rows) if result is not None and list(result.shape) == shape else result
                for result, axis, shape in zip(results, self.of_results, shapes, strict=False)
            ]
        )

    def to_judge(self, outputs: Outputs) -> Array:
        """The chosen rows, and those in which the kernel is furthest from the reference's own result."""
        distances = torch.zeros(self.length)
        for got, plain, axis in zip(as_results(outputs), _plain_results(self.whole), self.of_results, strict=False):
            if got is not None and got.shape == plain.shape and axis is not None:
                _raise_to_distances(distances, got, plain, axis)
        suspects = []
        for _ in range(_SUSPECTS):  # topk would copy all the distances, with their numbers
            if distances[row := int(distances.argmax())] > 0:
                suspects.append(row)
                distances[row] = 0
        return np.union1d(self.chosen, np.array(suspects, int))


def _plain_results(task: Task) -> list[torch.Tensor]:
    rehearsal = task.rehearsal
    writes = {name: rehearsal.writes.get(place) for place, name in enumerate(task.arguments.tensors)}
    stored = [rehearsal.results.get(name, writes.get(name)) for name in task.written]
    return [as_real(result) for result in (*map(rehearsal.results.get, task.paths), *stored) if result is not None]


def _raise_to_distances(distances: torch.Tensor, got: torch.Tensor, plain: torch.Tensor, axis: int) -> None:
    """For each row, the largest error. It is a share of the value, but of a usual one where that is near zero."""
    got, plain = got.movedim(axis, 0), plain.movedim(axis, 0)
    count = max(_AT_ONCE * len(plain) // plain.numel(), 1)
    for largest, own, right in zip(distances.split(count), got.split(count), plain.split(count), strict=True):
        own, right = own.float(), right.float().cpu()
        sizes = right.abs().nan_to_num_(0, 0, 0)
        errors = (own - right).abs_().div_(sizes.add_(sizes.mean()))
        errors.masked_fill_((own == right) | (own.isnan() & right.isnan()), 0)
        largest.clamp_(min=errors.nan_to_num_(torch.inf).reshape(len(right), -1).amax(1))


def _chosen_rows(length: int, count: int) -> Array:
    """Both ends, both sides of each power of two from the top down, and others at random."""
    edges = [row for power in range(length.bit_length(), -1, -1) for row in (1 << power, (1 << power) - 1)]
    rows = [length - 1, 0, length - 2, *(row for row in edges if row < length)][: max(count // 2, _FEWEST_ROWS)]
    return np.union1d(rows, np.random.default_rng(0).integers(0, length, max(count - len(rows), 0)))


def _ways(task: Task, length: int) -> Iterator[dict[str, int]]:
    """The inputs whose first axis of this length may be that of the rows. In a square shape, a weight has one too."""
    tensors = task.arguments.tensors
    axes = {name: tensor.shape.index(length) for name, tensor in tensors.items() if length in tensor.shape}
    yield axes
    yield {name: axis for name, axis in axes.items() if tensors[name].ndim > 1}
    yield {name: axis for name, axis in axes.items() if name in (next(iter(axes)), *task.written)}


def _with_gradients_in(task: Task, of_results: Sequence[int], rows: Array) -> Task:
    """With an incoming gradient of 0 in all other rows, the gradient of a weight is that of these rows alone."""
    incoming = []
    for number in task.differentiated:
        result = task.forward.expected[number]
        index = (slice(None),) * of_results[number] + (torch.from_numpy(rows).to(result.device),)
        incoming.append(torch.zeros_like(result))
        incoming[-1][index] = incoming_gradient(alias_of(result)[index], task.setup.seed + number)
    other = replace(task, given_gradients=incoming or None)
    other.rehearsal = task.rehearsal
    return other


def _comes_apart(rows: Rows) -> bool:
    """Whether the reference gives the same in those rows when it gets them alone."""
    try:
        forward = rows.part(rows.chosen)
        forward = replace(forward, with_gradients=False, given_gradients=None, is_harder=False)
        (judged,) = judged_in(forward, rows.picked(_plain_results(rows.whole), rows.chosen), is_measured=False)
    except (InputError, ValueError):
        return False
    return all(each.judgement.passed and not each.wrong_form for each in judged)


def release_memory() -> None:
    """Before a large shape. glibc keeps what smaller arrays have freed, but takes new pages for large ones."""
    gc.collect(1)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def in_rows(task: Task) -> Rows | None:
    """None unless each row of every result depends only on that row of the inputs, and on what all rows share."""
    results = task.forward.expected
    if task.written_outside:
        return None
    for length in dict.fromkeys(max(results, key=torch.Tensor.numel).shape):
        if length < _SHORTEST_AXIS or not all(length in result.shape for result in results):
            continue
        of_results = [result.shape.index(length) for result in results]
        elements = task.rehearsal.meter.elements.total() * (4 if task.with_gradients else 1)
        chosen = _chosen_rows(length, min(length * _ELEMENTS // max(elements, 1), length // 2, _MOST_ROWS))
        whole = _with_gradients_in(task, of_results, chosen)
        for of_inputs in {tuple(way.items()): way for way in _ways(task, length) if way}.values():
            of_gradients = [of_inputs.get(name) for name in (*task.leaf_names, *task.parameters)]
            if _comes_apart(rows := Rows(whole, length, of_inputs, [*of_results, *of_gradients], chosen)):
                return rows
    return None
