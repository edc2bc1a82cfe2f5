"""Calls a reference in its own dtypes, before it runs in float64.

That fills any cache that it builds on its first call with real tensors. It also shows what the reference returns,
which tensors it reads and writes, and whether it keeps state from one call to the next.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from conformance.arguments.tensors import words_of
from conformance.core.errors import InputError
from conformance.ops.derived.tracing.costs import Meter
from conformance.ops.derived.tracing.graphs import differentiated_in
from conformance.ops.derived.tracing.isolation import (
    Undo,
    address_of,
    alias_of,
    called,
    isolated,
    own_copy,
    require_dense,
)
from conformance.ops.derived.tracing.op_kinds import (
    is_random,
    name_of,
    refusal,
    tensors_in,
    treatment,
    written_by,
)
from conformance.ops.derived.tracing.results import Path
from conformance.ops.derived.tracing.wide import has_other_wrappers, is_float

# A CPU's own 16-bit matmuls can be a hundred times slower than float32 ones.
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_WITH_PRODUCTS = (*_PRODUCTS, "convolution", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm")
# This many of a matmul's multiplications cost as much as producing one element.
_TERMS_IN_AN_ELEMENT = 128
_KEEPS_STATE = (
    "the reference keeps state between calls: two calls on the same inputs gave different results. Build that state, "
    "such as a cache or a counter, inside the reference, or pass it as an argument"
)


# The tensors that a call gave. A path leads into what it returned, and a name to where it stored one.
Produced = dict[Path | str, torch.Tensor]


@dataclass(frozen=True)
class Rehearsal:
    """What one call of a reference did."""

    results: Produced
    # The caller's tensors that it read or wrote, and the addresses of those that it wrote.
    touched: list[torch.Tensor]
    written: set[int]
    # If that was asked for, what each of the inputs that it wrote then held, by their places.
    writes: dict[int, torch.Tensor]
    # Its operations, with their numbers and shapes, and their cost.
    trace: list[Any]
    meter: Meter
    # Whether a tensor that it made outlived the call.
    keeps_tensors: bool
    # The address of each result, and the numbers of those that require a gradient.
    places: list[int]
    differentiable: list[int]
    # The tensors other than its arguments on which those results depend.
    weights: list[torch.Tensor]
    # Whether a step made Inf or NaN of finite values. It is set only if that was watched for.
    overflows: bool

    @cached_property
    def has_products(self) -> bool:
        return any(name_of(func) in _WITH_PRODUCTS for func, *_ in self.trace)

    def differs_from(self, other: "Rehearsal") -> bool:
        pairs = zip(self.results.values(), other.results.values(), strict=False)
        return self.results.keys() != other.results.keys() or not all(torch.equal(*map(_bits, pair)) for pair in pairs)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return words_of(torch.view_as_real(tensor) if tensor.is_complex() else tensor)


def _all_finite(values: Sequence[Any]) -> bool:
    floats = [tensor for tensor in tensors_in(values) if tensor.is_floating_point()]
    numbers = [value for value in values if isinstance(value, float)]
    return all(map(math.isfinite, numbers)) and all(bool(tensor.float().isfinite().all()) for tensor in floats)


def _elements_from(func: Any, given: Sequence[torch.Tensor]) -> int:
    """The size of a result, for the operations whose results can be far larger than their arguments."""
    if name_of(func) in _PRODUCTS:
        return given[-2].shape[:-1].numel() * given[-1].shape[-1]
    if len(given) > 1 and torch.Tag.pointwise in func.tags:
        return math.prod(map(max, zip_longest(*(reversed(tensor.shape) for tensor in given), fillvalue=1)))
    return 0


class _Watching(TorchDispatchMode):
    def __init__(self, meter: Meter, watches_overflow: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.undo = Undo()
        self.overflows = False
        self._meter = meter
        self._watches_overflow = watches_overflow
        self.trace: list[Any] = []
        self.touched: list[torch.Tensor] = []
        self.made: list[weakref.ref[torch.UntypedStorage]] = []
        self.own: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_other_wrappers(types):
            return NotImplemented
        kwargs, name = kwargs or {}, name_of(func)
        if is_random(func):
            raise refusal(func)
        given = tensors_in([*args, *kwargs.values()])
        for tensor in given:
            require_dense(tensor)
        if name == "lift_fresh":
            self.own.add(address_of(args[0]))
        if not func.is_view:
            self.touched += [tensor for tensor in given if address_of(tensor) not in self.own]
        for tensor in written_by(func, args, kwargs):
            if address_of(tensor) not in self.own:
                self.undo.save(tensor)
        self.trace.append((func, [arg for arg in args if isinstance(arg, int | float)], [t.shape for t in given]))
        was_finite = self._watches_overflow and _all_finite([*args, *kwargs.values()])
        self._meter.require_room(_elements_from(func, given))
        result = self._run(func, args, kwargs, given)
        self.overflows |= was_finite and not _all_finite([result])
        self._note(func, given, tensors_in([result]))
        return result

    def _note(self, func: Any, given: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        for tensor in results:
            require_dense(tensor)
            if all(address_of(tensor) != address_of(other) for other in given):
                self.own.add(address_of(tensor))
                self.made.append(weakref.ref(tensor.untyped_storage()))
        is_a_view = func.is_view or name_of(func) == "_unsafe_view"
        elements = 0 if is_a_view else sum(tensor.numel() for tensor in results)
        terms = 0
        if name_of(func) in _PRODUCTS:
            terms = given[-1].shape[-2]
        elif name_of(func) == "convolution":
            terms = given[1].shape[1:].numel()
        shape = tuple(results[0].shape) if results else ()
        self._meter.count(func, shape, elements, terms * elements // _TERMS_IN_AN_ELEMENT)

    def _run(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        name = name_of(func)
        is_slow = name in _PRODUCTS and given[0].is_cpu and all(t.dtype == given[0].dtype for t in given)
        if is_slow and func.__name__ == f"{name}.default" and given[0].dtype in (torch.float16, torch.bfloat16):
            return func(*(tensor.float() for tensor in args), **kwargs).to(given[0].dtype)
        if "empty" in name:
            return func(*args, **kwargs).zero_()
        try:
            return func(*args, **kwargs)
        except (RuntimeError, ValueError):
            # This device has no kernel for it, as a CPU has none for block scales. The float64 runs need none.
            if not any(map(is_float, given)) or not name.startswith(("_scaled_mm", "_grouped_mm")):
                raise
            return treatment(func)(*args, **kwargs)  # type: ignore[operator]


def rehearse(
    function: Callable[..., Produced],
    inputs: Sequence[Any],
    junk: torch.Tensor | None = None,
    watches_overflow: bool = False,
    meter: Meter | None = None,
    known: Sequence[torch.Tensor] = (),
    keeps_writes: bool = False,
) -> Rehearsal:
    """For this call, the memory of `junk` holds other values. `known` has tensors that may be among the weights."""
    meter = meter or Meter()
    mode = _Watching(meter, watches_overflow)
    with isolated(mode.undo):
        if junk is not None:
            mode.undo.save(junk)
            _bits(alias_of(junk)).bitwise_xor_(0x35 << 8 * (_bits(junk).element_size() - 1))
        arguments = own_copy(inputs, alias_of)
        with mode:
            found = called(function, arguments)
        results = {path: alias_of(tensor.detach()).clone() for path, tensor in found.items()}
        places = [tensor.data_ptr() for tensor in found.values()]
        returned = [tensor for path, tensor in found.items() if isinstance(path, tuple)]
        differentiable = [number for number, tensor in enumerate(returned) if tensor.requires_grad]
        own = mode.own | {address_of(tensor) for tensor in tree_leaves(arguments)}
        weights = [tensor for tensor in differentiated_in(returned, known) if address_of(tensor) not in own]
        inputs_now = enumerate(tree_leaves(arguments)) if keeps_writes else ()
        writes = {place: x.detach().clone() for place, x in inputs_now if address_of(x) in mode.undo.saved}
        del returned, arguments, found
        keeps_tensors = any(storage() is not None for storage in mode.made)
    facts = mode.touched, set(mode.undo.saved), writes, mode.trace, meter, keeps_tensors
    return Rehearsal(results, *facts, places, differentiable, weights, mode.overflows)


def settled(call: Callable[[], Rehearsal]) -> Rehearsal:
    """A call after any caches are full. Raises InputError if the result depends on the calls before.

    Results may also differ because atomic additions fall in another order. Such calls run the same operations, and
    keep no tensor.
    """
    first, second = call(), call()
    if (second.keeps_tensors or second.trace != first.trace) and second.differs_from(first):
        raise InputError(_KEEPS_STATE)
    return second


def require_inputs_intact(
    actual: Sequence[torch.Tensor], function: Callable[..., Any], inputs: Sequence[Any], rehearsal: Rehearsal
) -> None:
    """Refuses a result that lies in an input's memory, unless the reference does not depend on what was there."""
    for result in actual:
        is_shared = any(may_overlap(result, tensor) for tensor in rehearsal.touched)
        if is_shared and rehearse(function, inputs, junk=result).differs_from(rehearsal):
            raise InputError(
                "a result shares memory with an input of the reference, so the kernel has overwritten that input. "
                "Clone the input before the kernel runs, and give the reference the clone"
            )


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def span(tensor: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    if first.device != second.device or not (first.numel() and second.numel()):
        return False
    (start, stop), (other_start, other_stop) = span(first), span(second)
    return start < other_stop and other_start < stop
