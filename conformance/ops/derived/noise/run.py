"""Runs a reference function in float64, either exactly or with the errors that a right kernel may make."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.weak import WeakIdKeyDictionary

from conformance.core.errors import InputError, raise_any_interrupt
from conformance.core.formats import Format
from conformance.ops.derived.noise.op_errors import Float64Op
from conformance.ops.derived.noise.precision import KernelPrecision
from conformance.ops.derived.noise.variations import Findings, Variation
from conformance.ops.derived.noise.wide_op import WideOp, as_complex_as
from conformance.ops.derived.tracing import provenance
from conformance.ops.derived.tracing.isolation import Undo, address_of, alias_of, called, isolated, own_copy
from conformance.ops.derived.tracing.op_kinds import (
    Kind,
    mapped,
    moves_values,
    name_of,
    refusal,
    tensors_in,
    treatment,
    written_by,
)
from conformance.ops.derived.tracing.results import results_in
from conformance.ops.derived.tracing.rewrites import complex_matmul
from conformance.ops.derived.tracing.wide import (
    Memory,
    Origin,
    Wide,
    format_for,
    has_other_wrappers,
    is_float,
    whole_storage,
    widened,
)

# No decomposition nests this deep, unless it leads back to itself.
_DEEPEST = 24


@dataclass(frozen=True)
class Output:
    """One result of a run, in float64 with at least one axis. `computed` is False where a value was only moved.

    `fmt` holds all the values. They must not be written to. Integers stay as they are, and have no `fmt`.
    `bytes_of` is the fp8 dtype whose codes a result of bytes holds. Such a result is decoded. `after_sum` says
    whether a sum went into it.
    """

    values: torch.Tensor
    computed: torch.Tensor | bool = True
    fmt: Format | None = None
    bytes_of: torch.dtype | None = None
    after_sum: bool = False


@dataclass
class Reference:
    """A reference function with its inputs, and what its runs share."""

    function: Callable[..., Any]
    inputs: Sequence[Any]
    precision: KernelPrecision
    # The dtype to which a result is cast at the end, by its number.
    casts: dict[int, torch.dtype] = field(default_factory=dict)
    # The type in which the kernel returns each result of its forward pass, or None for an integer.
    returned_as: Sequence[Format | None] = ()
    kind_of_run: type["WideRun"] | None = None
    findings: Findings = field(default_factory=Findings)
    # For each storage of the caller's, and each dtype, the float64 copies of the parts that were read.
    parts_read: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def run(self, variation: Variation) -> list[Output]:
        return (self.kind_of_run or WideRun)(self, variation).outputs()


class WideRun(TorchDispatchMode):
    """One call of the reference, on `Wide` tensors. Integer tensors stay as they are."""

    has_kinks = False

    def __init__(self, reference: Reference, variation: Variation) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reference, self.variation, self.noise = reference, variation, variation.noise
        self.precision = reference.precision
        self.undo = Undo()
        # This run's view of each plain storage that it has met. The tensor keeps the address from being used again.
        self._memories: dict[tuple[int, torch.dtype], tuple[torch.Tensor, Memory]] = {}
        self._made: list[weakref.ref[Wide]] = []
        # The storages of bytes that hold fp8 codes, by address. `_alive` keeps each address from being used again.
        self._fp8_bytes: dict[int, torch.dtype] = {}
        self._alive: list[torch.Tensor] = []
        self._depth = 0
        self.steps: Iterator[int] = count()
        self.products: Iterator[int] = count()

    def outputs(self) -> list[Output]:
        with isolated(self.undo):
            try:
                return [self._output(number, tensor) for number, tensor in enumerate(self.results())]
            finally:
                self._release_kept_tensors()

    def results(self) -> list[torch.Tensor]:
        inputs = self.arguments()
        with self:
            returned = called(self.reference.function, inputs)
        results = list(results_in(returned, "the reference's result").values())
        self.note_results(results)
        return results

    def note_results(self, results: Sequence[torch.Tensor]) -> None:
        """A kernel may store a result, and compute with what it stored."""
        for result, fmt in zip(results, self.reference.returned_as if self.variation.is_first else (), strict=False):
            if isinstance(result, Wide) and result.origin.step is not None and fmt and not fmt.narrow:
                self.reference.findings.stored_results[result.origin.step] = fmt

    def arguments(self) -> list[Any]:
        return own_copy(self.reference.inputs, self.argument)

    def argument(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.wide(tensor) if is_float(tensor) else alias_of(tensor)

    def _output(self, number: int, tensor: torch.Tensor) -> Output:
        if not is_float(tensor) and (dtype := self._fp8_bytes.get(address_of(tensor))) and tensor.element_size() == 1:
            return Output(torch.atleast_1d(tensor.view(dtype).double()), fmt=format_for(dtype), bytes_of=dtype)
        if not is_float(tensor):
            return Output(torch.atleast_1d(tensor).clone())
        if number in self.reference.casts:
            with self:
                tensor = tensor.to(self.reference.casts[number])
        wide = self.wide(tensor)
        held, memory = wide.held, wide.memory
        values = torch.atleast_1d(torch.view_as_real(held) if held.is_complex() else held)
        return Output(values, provenance.computed_in(wide), memory.origin.format, after_sum=memory.origin.after_sum)

    def _release_kept_tensors(self) -> None:
        """A tensor that the reference stored somewhere becomes a plain one."""
        kept = [tensor for made in self._made if (tensor := made()) is not None]
        self._made.clear()
        for tensor in kept:
            # torch 2.8 would otherwise free a tensor that only a graph held, although we now hold it too.
            tensor._fix_weakref()  # type: ignore[attr-defined]
        of_inputs = {id(memory) for _, memory in self._memories.values()}
        for tensor in reversed(kept):  # a view holds on to its base
            # An input that was only read needs no copy, and may be a whole cache.
            is_as_given = tensor.stored.dtype == tensor.dtype and id(tensor.memory) in of_inputs
            with suppress(RuntimeError):  # something else in torch holds it too, and it still acts as a plain tensor
                torch.utils.swap_tensors(tensor, tensor.stored.detach() if is_as_given else tensor.plain())

    def wrap(self, like: torch.Tensor, dtype: torch.dtype, memory: Memory) -> Wide:
        tensor = Wide(like, dtype, memory)
        self._made.append(weakref.ref(tensor))
        return tensor

    def wide(self, tensor: torch.Tensor) -> Wide:
        """A plain tensor gets memory that is copied at the first write, so that no update in place reaches it."""
        if isinstance(tensor, Wide):
            return tensor
        if tensor.is_conj() or tensor.is_neg():
            tensor = alias_of(tensor)
        key = address_of(tensor), tensor.dtype
        if key not in self._memories:
            parts = self.reference.parts_read.setdefault(tensor.untyped_storage(), {}).setdefault(tensor.dtype, {})
            memory = Memory(whole_storage(tensor), Origin.of(format_for(tensor.dtype)), shared=True, parts_read=parts)
            self._memories[key] = tensor, memory
        return self.wrap(tensor, tensor.dtype, self._memories[key][1])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_other_wrappers(types):
            return NotImplemented
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.__torch_dispatch__(func, types, args, kwargs)
        return self._operation(func, args, kwargs or {})

    def _operation(self, func: Any, args: Any, kwargs: Any) -> Any:
        written = written_by(func, args, kwargs)
        for tensor in written:
            if not is_float(tensor):
                self.undo.save(tensor)  # it may be the caller's
        if "empty" in name_of(func):
            self.reference.findings.allocates_empty = True
        if func is torch.ops.aten.view.dtype:
            return self._as_other_bits(*args)
        values = [*args, *kwargs.values()]
        dtype = next((value for value in values if isinstance(value, torch.dtype)), None)
        if not any(map(is_float, tensors_in(values))) and not (dtype and (dtype.is_floating_point or dtype.is_complex)):
            return self._of_no_floats(func, args, kwargs)
        how = self.treatment(func, args)
        if not isinstance(how, Kind):
            return self._in_simpler_operations(func, how, args, kwargs)
        if how is Kind.VIEW:
            return self._viewed(func, args, kwargs)
        wide_args, wide_kwargs = mapped(lambda value: self.wide(value) if is_float(value) else value, args, kwargs)
        result = WideOp(self, func, how, wide_args, wide_kwargs, dtype).result()
        if not written:
            return result
        return written[0] if len(written) == 1 else tuple(written)

    def treatment(self, func: Any, args: Any) -> Kind | Callable[..., Any]:
        # Nothing cancels inside a softmax, so its float32 roundings are lost in a 16-bit result.
        if func is torch.ops.aten._softmax.default and self.precision.stored.bits == 16 and not args[2]:
            return Kind.COMPUTE
        return self.in_real_numbers(func, args) or treatment(func)

    @staticmethod
    def in_real_numbers(func: Any, args: Any) -> Callable[..., Any] | None:
        return complex_matmul if name_of(func) in ("mm", "bmm") and args[0].is_complex() else None

    def computed(self, call: Float64Op, kind: Kind) -> tuple[Any, float]:
        return call.computed(kind)

    def _in_simpler_operations(self, func: Any, decomposition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._depth > _DEEPEST:
            raise refusal(func)
        self._depth += 1
        try:
            with self:
                result = decomposition(*args, **kwargs)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the call itself is right, since the rehearsal made it too
            raise_any_interrupt(error)
            raise refusal(func) from error
        finally:
            self._depth -= 1
        if result is NotImplemented:
            raise refusal(func)
        return result

    def _of_no_floats(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Any float result, such as a quotient of integers, has been rounded already."""
        result = func(*args, **kwargs)
        if "empty" in name_of(func):
            result.fill_(self.variation.junk)
        if not is_float(result):
            self._follow_bytes(func, args, result)
            return result
        held, fmt, computed = widened(result), format_for(result.dtype), "empty" not in name_of(func)
        held = self.noise.round_(held, fmt) if self.noise else held
        return self.wrap(held, result.dtype, Memory(held, Origin.of(fmt), computed))

    def _follow_bytes(self, func: Any, args: Any, result: Any) -> None:
        """fp8 codes that are moved as bytes, as into a cache, are still fp8 codes."""
        if self._fp8_bytes and isinstance(result, torch.Tensor) and moves_values(func):
            for source in tensors_in(args):
                self._note_bytes(result, self._fp8_bytes.get(address_of(source)))

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        source = self.wide(args[0])
        if func is torch.ops.aten.view_as_complex.default and source.stored.dtype != source.dtype:
            source.memory.prepare_to_write(widen=True)
        result = func(source.stored, *args[1:], **kwargs)
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, args[0])

        def view(stored: torch.Tensor) -> Wide:
            return self.wrap(stored, as_complex_as(stored, source.dtype), source.memory)

        return view(result) if isinstance(result, torch.Tensor) else [view(part) for part in result]

    def _as_other_bits(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Both sides of such a view must see each other's writes, so their memory keeps its real dtype from here on."""
        computed = True
        if is_float(tensor):
            source = self.wide(tensor)
            memory = source.memory
            if dtype == source.dtype:
                return self.wrap(source, dtype, memory)
            if memory.values.dtype != source.dtype:
                memory.values, memory.shared = whole_storage(memory.values).to(source.dtype), False
            computed, tensor, memory.pinned, memory.parts_read = memory.computed, source.stored, True, None
            self._note_bytes(tensor, tensor.dtype)
        viewed = tensor.view(dtype)
        if not is_float(viewed):
            return viewed
        self._note_bytes(viewed, dtype)
        fmt = format_for(dtype)
        return self.wrap(viewed, dtype, Memory(viewed, Origin.of(fmt), computed and not fmt.narrow, pinned=True))

    def _note_bytes(self, tensor: torch.Tensor, dtype: torch.dtype | None) -> None:
        if dtype and dtype.itemsize == 1 and tensor.element_size() == 1:
            self._fp8_bytes[address_of(tensor)] = dtype
            self._alive.append(tensor)
