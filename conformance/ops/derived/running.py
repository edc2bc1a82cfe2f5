"""Runs a reference function in float64, either exactly or with the errors that a right kernel may make."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from conformance.core.errors import InputError
from conformance.core.formats import FP32, Format
from conformance.ops.derived.calls import Call
from conformance.ops.derived.choices import Choices, Choose
from conformance.ops.derived.noise import Noise, Precision
from conformance.ops.derived.operations import Kind, name_of, treatment
from conformance.ops.derived.wide import Origin, Wide, format_for, is_within


class Reference:
    """A reference function with its inputs, and what its runs share."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], precision: Precision) -> None:
        self.function, self.inputs, self.precision = function, inputs, precision
        self.choices, self.has_products = Choices(), False
        # The float64 values of the inputs, and of any parameters or other tensors that the function reaches.
        self.widened = WeakIdKeyDictionary()

    def exact(self) -> list[torch.Tensor]:
        return _Run(self, None, lambda number, scores, choose: self.choices.record(scores, choose)).results()

    def noisy(self, noise: Noise) -> list[torch.Tensor]:
        return _Run(self, noise, self.choices.repeat).results()

    def with_other_choices(self, noise: Noise) -> list[torch.Tensor]:
        """An exact run, except that near ties fall at random."""

        def vary(number: int, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
            return self.choices.vary(number, scores, choose, noise.normal(scores.shape, scores.device))

        return _Run(self, None, vary).results()


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


@contextmanager
def _in_plain_operations() -> Iterator[None]:
    """Makes torch take its fused attention apart."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class _Run(TorchDispatchMode):
    def __init__(
        self, reference: Reference, noise: Noise | None, decide: Callable[[int, torch.Tensor, Choose], torch.Tensor]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reference, self.precision, self.noise, self.decide = reference, reference.precision, noise, decide
        self.copies, self.decisions, self.undo = WeakIdKeyDictionary(), 0, ExitStack()

    def results(self) -> list[torch.Tensor]:
        """In float64, or as they are if they are integers."""
        with _in_plain_operations(), self.undo:
            inputs = tree_map(self._wide, list(self.reference.inputs))
            try:
                with self:
                    returned = self.reference.function(*inputs)
            except (InputError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise InputError(f"the reference raised {type(error).__name__}: {error}") from error
            leaves = [self._wide(each) for each in tree_leaves(returned) if each is not None]
            if not all(isinstance(each, torch.Tensor) for each in leaves):
                raise InputError(
                    f"the reference must return a tensor or a tuple of them, got {type(returned).__name__}"
                )
            return [torch._lazy_clone(each.held) if isinstance(each, Wide) else each.clone() for each in leaves]

    def _wide(self, value: Any) -> Any:
        """A plain float tensor is replaced by this run's own copy, so that no update in place reaches it."""
        if not _is_float(value) or isinstance(value, Wide):
            return value
        if value not in self.copies:
            widened, fmt = self.reference.widened, format_for(value.dtype)
            if value not in widened:
                # A NaN's payload could carry into its sign when it is rounded.
                widened[value] = value.detach().double().nan_to_num(math.nan, math.inf, -math.inf)
            self.copies[value] = Wide(torch._lazy_clone(widened[value]), value.dtype, Origin(fmt, fmt.narrow))
        return self.copies[value]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.__torch_dispatch__(func, types, args, kwargs)
        kwargs = kwargs or {}
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [
            named.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        for tensor in (each for each in written if isinstance(each, torch.Tensor) and not _is_float(each)):
            if torch.Tag.inplace_view not in func.tags and "out" not in kwargs:
                self.undo.callback(tensor.copy_, tensor.clone())  # it may be the caller's
        leaves = tree_leaves(named)
        if any(isinstance(each, torch.Tensor) and each.is_complex() for each in leaves):
            raise InputError(f"the reference calls {func} on complex numbers, which cannot be modelled; use real ones")
        dtype = next((each for each in leaves if isinstance(each, torch.dtype)), None)
        floats = [self._wide(each) for each in leaves if _is_float(each)]
        if (
            not floats
            and not (dtype and dtype.is_floating_point)
            and torch.Tag.nondeterministic_seeded not in func.tags
        ):
            return tree_map(lambda each: self._of_no_floats(func, each), func(*args, **kwargs))
        how = treatment(func)
        if not isinstance(how, Kind):
            with self:
                return how(*args, **kwargs)
        if func is torch.ops.aten.view.dtype:
            return self._as_other_bits(args[0], args[1])
        inner_args, inner_kwargs = tree_map(self._inner, (args, kwargs))
        if torch.Tag.inplace_view in func.tags:
            func(*inner_args, **inner_kwargs)
            return return_and_correct_aliasing(func, args, kwargs, args[0])
        self.reference.has_products |= how is Kind.PRODUCT
        call = Call(func, list(inner_args), inner_kwargs, named, floats, self.precision, self.noise, self._decide)
        return self._wrapped(call, how, written, dtype)

    def _decide(self, scores: torch.Tensor, choose: Choose) -> torch.Tensor:
        self.decisions += 1
        return self.decide(self.decisions - 1, scores, choose)

    def _inner(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        return self._wide(value).held if _is_float(value) else value

    def _of_no_floats(self, func: Any, result: Any) -> Any:
        """A float32 result of integers alone, such as a quotient. It has been rounded already."""
        if not _is_float(result):
            return result
        held = result.double().zero_() if "empty" in name_of(func) else result.double()
        return Wide(self._rounded(held, format_for(result.dtype)), result.dtype, Origin(format_for(result.dtype)))

    def _as_other_bits(self, tensor: torch.Tensor, dtype: torch.dtype) -> Any:
        if _is_float(tensor):
            wide = self._wide(tensor)
            tensor = wide.held.to(wide.dtype)
            if not torch.equal(tensor.double().nan_to_num(), wide.held.nan_to_num()):
                raise InputError(
                    f"the reference views computed {wide.dtype} values as {dtype}, which cannot be modelled"
                )
        return self._wide(tensor.view(dtype))

    def _rounded(self, values: torch.Tensor, fmt: Format, error: float = 0.0) -> torch.Tensor:
        if fmt.narrow and fmt.specials != "ieee" and fmt.signed:
            values.clamp_(-fmt.max, fmt.max)  # kernels saturate, whatever this version of torch does
        return self.noise.round_(values, fmt, error) if self.noise else values

    def _wrapped(self, call: Call, kind: Kind, written: Sequence[Any], dtype: torch.dtype | None) -> Any:
        """Runs an operation on the float64 values, and gives each result the dtype that torch would have."""
        floats = call.floats
        result, error = call.computed(kind)
        if kind is Kind.VIEW:
            return tree_map_only(torch.Tensor, lambda held: Wide(held, floats[0].dtype, floats[0].origin), result)
        target = self._wide(written[0]) if written else None
        dtype = target.dtype if target is not None else dtype or _promoted(floats)
        if not dtype.is_floating_point:
            return result
        fmt = format_for(dtype)
        is_copy = kind in (Kind.MOVE, Kind.CHOOSE) and all(is_within(each.origin.format, fmt) for each in floats)
        origin = Origin(_widest(floats) if is_copy and floats else fmt, fmt.narrow or call.stays_fp8(kind))

        def finished(held: Any) -> Any:
            if not _is_float(held):
                return held
            return Wide(held if is_copy else self._rounded(held, fmt, error), dtype, origin)

        result = tree_map(finished, result)
        if not isinstance(target, Wide):
            return result
        # Other parts of the target's memory keep their values.
        target.origin.format = origin.format if is_within(target.origin.format, origin.format) else fmt
        target.origin.is_fp8 |= origin.is_fp8
        return written[0] if len(written) == 1 else tuple(written)


def _promoted(floats: Sequence[Wide]) -> torch.dtype:
    """As in torch, a tensor with no axes counts only where there is no other."""
    dtypes = dict.fromkeys(each.dtype for each in [each for each in floats if each.ndim] or floats)
    return reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()


def _widest(floats: Sequence[Wide]) -> Format:
    formats = [each.origin.format for each in floats]
    return next((fmt for fmt in formats if all(is_within(other, fmt) for other in formats)), FP32)
