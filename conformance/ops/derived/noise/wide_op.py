"""One operation on `Wide` tensors: it widens the arguments, and gives each result the dtype that torch would."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, Protocol

import torch

from conformance.arguments.tensors import words_of
from conformance.core.errors import InputError
from conformance.core.formats import Format
from conformance.ops.derived.noise.function_errors import HAVE_FAST_FORMS
from conformance.ops.derived.noise.op_errors import Float64Op
from conformance.ops.derived.noise.precision import KernelPrecision
from conformance.ops.derived.noise.rounding import rounding_error
from conformance.ops.derived.noise.variations import Variation
from conformance.ops.derived.rules import Rule
from conformance.ops.derived.tracing import provenance
from conformance.ops.derived.tracing.isolation import Undo
from conformance.ops.derived.tracing.op_kinds import Kind, mapped, name_of, named_arguments, tensors_in, written_by
from conformance.ops.derived.tracing.wide import (
    Memory,
    Origin,
    Wide,
    common_format,
    format_for,
    is_float,
    is_within,
    rounded_to,
    storage_length,
    widened,
)

# These read or write a part of their first argument, which therefore need not be widened.
_READS_A_PART = ("index", "_unsafe_index", "index_select", "gather", "take", "embedding")
_WRITES_A_PART = ("index_put", "_index_put_impl", "index_copy", "scatter", "copy")
_CASTS = ("_to_copy", "copy")
# These take only the shape or the dtype of their first argument.
_IGNORES_THE_FIRST = ("copy", "zero", "fill", "empty_like", "zeros_like", "ones_like", "full_like")


class Running(Protocol):
    """What a call needs of its run."""

    variation: Variation
    precision: KernelPrecision
    undo: Undo
    steps: Iterator[int]
    products: Iterator[int]
    has_kinks: bool

    def wrap(self, like: torch.Tensor, dtype: torch.dtype, memory: Memory) -> Wide: ...

    def computed(self, call: Float64Op, kind: Kind) -> tuple[Any, float]: ...


class WideOp:
    """One operation that the reference calls on `Wide` tensors.

    `dtype` is the one among the arguments, if any. `target` is the tensor that the operation writes, if any.
    """

    def __init__(
        self, run: Running, func: Any, kind: Kind, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype | None
    ) -> None:
        self.run, self.func, self.name, self.args, self.kwargs = run, func, name_of(func), args, kwargs
        self.floats = [tensor for tensor in tensors_in([*args, *kwargs.values()]) if isinstance(tensor, Wide)]
        self.target = next((tensor for tensor in written_by(func, args, kwargs) if isinstance(tensor, Wide)), None)
        self.kind = Kind.SCATTER if kind is Kind.MOVE and self._accumulates() else kind
        self.dtype = self.target.dtype if self.target is not None else dtype or _promoted(self.floats)
        self.step = next(run.steps)
        self.product_bit = 1 << next(run.products) if self.kind is Kind.PRODUCT else 0
        # The tensors whose values go into the result.
        self.sources = self.floats
        if self.name in _IGNORES_THE_FIRST or self.name.startswith("new_"):
            self.sources = [tensor for tensor in args[1:] if isinstance(tensor, Wide)]

    def _accumulates(self) -> bool:
        named = named_arguments(self.func, self.args, self.kwargs)
        return bool(named.get("accumulate") or named.get("reduce"))

    def result(self) -> Any:
        if self.kind is Kind.MOVE and (moved := self._without_widening()) is not None:
            return moved
        call = self._call()
        if self._casts_to_integers and self.sources[0].memory.computed:
            return call.decided(call.args[_CASTS.index(self.name)])
        result, error = self.run.computed(call, self.kind)
        if self.run.variation.is_first:
            self._note_in_findings()
        if not any(map(is_float, tensors_in([result]))):
            return result
        if self.target is not None:
            return self._written(self.target, call, self._rounded(call, tensors_in([result])[0], error))
        if not isinstance(result, torch.Tensor):
            return tuple(self._wrapped(call, part, error) if is_float(part) else part for part in result)
        wide = self._wrapped(call, result, error)
        if self._moves_marks:
            provenance.mark_moved(wide, self._on_marks)
        return wide

    def _call(self) -> Float64Op:
        target, target_values = self.target, None
        if target is not None:
            target.memory.prepare_to_write(widen=True)
            target_values = target.held

        def inner(value: Any) -> Any:
            if isinstance(value, Wide):
                return target_values if value is target else value.held
            return _widest(value)

        args, kwargs = mapped(inner, self.args, self.kwargs)
        if self._casts_to_integers:
            place = _CASTS.index(self.name)
            args[place] = self.run.variation.within_range(args[place], self.args[0].dtype if place else self.dtype)
        run = self.run
        return Float64Op(self.func, args, kwargs, self.floats, run.precision, run.variation, has_kinks=run.has_kinks)

    @property
    def _casts_to_integers(self) -> bool:
        if self.name not in _CASTS or not self.sources:
            return False
        dtype = self.args[0].dtype if self.name == "copy" else self.dtype
        return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)

    def _note_in_findings(self) -> None:
        findings = self.run.variation.findings
        findings.has_fast_forms |= self.name in HAVE_FAST_FORMS
        if self.name == "_softmax":
            findings.scores |= self.sources[0].origin.products
        elif self.name in ("sum", "mean") and self.sources:
            findings.scores |= self.sources[0].origin.exponentials

    def _without_widening(self) -> Wide | None:
        """The result of a move that needs no float64 copy of its first argument."""
        first = self.args[0]
        if not isinstance(first, Wide) or first.dtype.is_complex or first.memory.marks is not None:
            return None
        memory, func = first.memory, self.func
        if self.name == "_to_copy" and self.kwargs.keys() == {"dtype"} and self.dtype.is_floating_point:
            if memory.pinned or not self._is_copy or not _fills_its_memory(first):
                return None
            memory.shared = True
            return self.run.wrap(first, self.dtype, replace(memory, origin=self._origin))
        if memory.values.dtype != first.dtype or memory.is_wide or "out" in self.kwargs:
            return None
        if self.name in _READS_A_PART:
            part = widened(func(words_of(first.stored), *self.args[1:], **self.kwargs).view(first.dtype))
            return self.run.wrap(part, first.dtype, Memory(part, memory.origin, memory.computed))
        is_exact = all(not tensor.memory.computed and tensor.dtype == first.dtype for tensor in self.floats)
        if self.name in _WRITES_A_PART and self.target is first and len(self.floats) == 2 and is_exact:
            self._prepare_narrow_write(first)
            args, _ = mapped(lambda t: words_of(t.stored.to(t.dtype)) if isinstance(t, Wide) else t, self.args, {})
            func(*args, **self.kwargs)
            return first
        return None

    def _prepare_narrow_write(self, target: Wide) -> None:
        target.memory.prepare_to_write(widen=False)
        if target.memory.pinned:
            self.run.undo.save(target.memory.values)  # it may be the caller's

    @property
    def _format(self) -> Format:
        return format_for(self.dtype)

    @property
    def _is_copy(self) -> bool:
        """Whether the results need no rounding."""
        if self.kind not in (Kind.MOVE, Kind.SELECT, Kind.CHOOSE, Kind.QUANTISE):
            return False
        is_cast_of_integers = self.name in _CASTS and not self.sources
        is_inexact = (self.name == "abs" and self.dtype.is_complex) or self.kwargs.get("decimals", 0) > 0
        fits = all(is_within(source.origin.format, self._format) for source in self.sources)
        return fits and not is_cast_of_integers and not is_inexact

    @property
    def _is_computed(self) -> bool:
        return not self._is_copy or any(source.memory.computed for source in self.sources)

    @cached_property
    def _origin(self) -> Origin:
        origins = [source.origin for source in self.sources]
        # fp8 values that are moved, or multiplied by scales, still reach the tensor core as fp8.
        keeps_fp8 = self.kind in (Kind.MOVE, Kind.SELECT) or self.name in ("mul", "div")
        is_fp8 = keeps_fp8 and any(origin.is_fp8 for origin in origins)
        origin = Origin.of(self._format, origins, is_fp8, **self._own_origin(origins))
        return replace(origin, format=common_format(origins)) if self._is_copy and origins else origin

    def _own_origin(self, origins: list[Origin]) -> dict[str, Any]:
        """The fields of the result's origin that are not simply those of its sources."""
        is_cast = self.name in (*_CASTS, "clone") and len(origins) == 1
        own: dict[str, Any] = {"step": origins[0].step if is_cast else self.step}
        if self.kind in (Kind.PRODUCT, Kind.REDUCE, Kind.SCATTER, Kind.TRANSFORM):
            own |= {"after_sum": True, "products": self.product_bit, "exponentials": 0}
            return own | {"after_product": True} if self.product_bit else own
        if self.name in ("exp", "exp2") and origins:
            return own | {"products": 0, "exponentials": origins[0].products}
        return own if self.kind in (Kind.MOVE, Kind.SELECT) or self.name == "mul" else own | {"exponentials": 0}

    @property
    def _moves_marks(self) -> bool:
        is_move = self.run.variation.is_first and self.kind is Kind.MOVE and self._is_copy
        tensors = self.sources if self.target is None else [self.target, *self.sources]
        return is_move and provenance.is_mixed(tensors)

    def _on_marks(self) -> Any:
        def marks(value: Any) -> Any:
            if isinstance(value, Wide):
                return provenance.writable_marks_of(value) if value is self.target else provenance.marks_of(value)
            return _widest(value)

        args, kwargs = mapped(marks, self.args, self.kwargs)
        return self.func(*args, **kwargs)

    def _rounded(self, call: Float64Op, values: torch.Tensor, error: float) -> torch.Tensor:
        """A cast to fp8 rounds for real in every run, since the kernel makes the very same cast."""
        variation = self.run.variation
        if self._is_copy:
            return values
        if call.received is not None:
            return variation.stored(values, self._format)
        if self._format.narrow:
            values.copy_(rounded_to(call.keeping_ties(values), self._format))
            if any(source.memory.computed for source in self.sources):
                variation.decide(values)
            return values
        if not variation.noise:
            return variation.stored(values, self._format)
        fmt, times = self._stored_as(call, error)
        if fmt.mantissa_bits < self._format.mantissa_bits:
            return variation.noise.round_(values, fmt, error / times if error > rounding_error(fmt) else 0, times)
        return variation.noise.round_(values, self._format, error)

    def _stored_as(self, call: Float64Op, error: float) -> tuple[Format, float]:
        """The type in which a kernel may store the result, and the limit of the rule that says so."""
        findings = self.run.variation.findings
        # A product of integers has no error. An error in a softmax's scores would grow with their size.
        if self.product_bit & ~findings.scores and error:
            return call.product.result_format, Rule.MATMULS.limit
        return findings.stored_results.get(self.step, self._format), Rule.RESULTS.limit

    def _wrapped(self, call: Float64Op, values: torch.Tensor, error: float) -> Wide:
        memory = Memory(self._rounded(call, values, error), self._origin, self._is_computed)
        wide = self.run.wrap(values, as_complex_as(values, self.dtype), memory)
        if call.received is not None and self.run.variation.is_first:
            provenance.mark_moved(wide, lambda: provenance.marks_of(self.args[0]))
            provenance.mark_computed(wide, call.received > 0)
        return wide

    def _written(self, target: Wide, call: Float64Op, values: torch.Tensor) -> Wide:
        if values.shape != target.shape:
            raise InputError("the reference passes out= a tensor that has to be resized; give it the right shape")
        origin, is_computed, memory = self._origin, self._is_computed, target.memory
        if not memory.is_wide:
            self._prepare_narrow_write(target)
            target.stored.copy_(values)
        if self._moves_marks:
            self._on_marks()
        elif is_computed and self.run.variation.is_first:
            provenance.mark_computed(target, None if call.received is None else call.received > 0)
        # Other parts of the target's memory keep their values.
        fmt = origin.format if is_within(memory.origin.format, origin.format) else self._format
        memory.origin = Origin.of(fmt, [origin, memory.origin], origin.is_fp8 or memory.origin.is_fp8, step=origin.step)
        memory.computed |= is_computed
        return target


def as_complex_as(values: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
    """The real or the complex form of `dtype`, whichever `values` have."""
    if values.is_complex() == dtype.is_complex:
        return dtype
    return dtype.to_real() if dtype.is_complex else dtype.to_complex()


def _widest(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.complex128 if isinstance(value, torch.dtype) and value.is_complex else value


def _fills_its_memory(tensor: Wide) -> bool:
    """A copy that shares memory must be laid out as a real copy would be."""
    return tensor.numel() == storage_length(tensor.memory.values) and 0 not in tensor.stride()


def _promoted(floats: list[Wide]) -> torch.dtype:
    """As in torch, a tensor with no axes counts only where there is no other."""
    dtypes = dict.fromkeys(tensor.dtype for tensor in [tensor for tensor in floats if tensor.ndim] or floats)
    return reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()
