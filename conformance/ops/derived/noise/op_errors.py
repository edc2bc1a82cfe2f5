"""One operation of a reference on float64 values, with the errors that a kernel may make inside it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from conformance.core.formats import FP16, FP32, FP64, Format
from conformance.ops.derived.noise.choices import Choice
from conformance.ops.derived.noise.function_errors import (
    add_absolute_error,
    as_number,
    noisy_number,
    with_argument_error,
)
from conformance.ops.derived.noise.matmul_errors import ProductOp
from conformance.ops.derived.noise.precision import KernelPrecision
from conformance.ops.derived.noise.rounding import Noise, is_whole, rounding_error
from conformance.ops.derived.noise.variations import Variation
from conformance.ops.derived.tracing.op_kinds import DECIDING, Kind, constants_of, name_of, named_arguments, refusal
from conformance.ops.derived.tracing.wide import Wide, format_for, is_float, is_within, least_precise

# The name of the argument that holds what a scatter adds.
_SCATTERED = {"index_add": "source", "index_reduce": "source", "put": "source", "index_put": "values"}
_SCATTERED |= {"_index_put_impl": "values", "_unsafe_index_put": "values"}
# Triton rounds a number in these to the type of the tensor, and torch's CPU kernels do in a sum.
_WITH_A_NUMBER = ("add", "sub", "rsub", "mul")


@dataclass
class Float64Op:
    """Computes one operation of the reference in float64, with the errors of this run.

    `args` and `kwargs` hold float64 tensors. `floats` has the same tensors as the reference gave them.
    """

    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    floats: Sequence[Wide]
    precision: KernelPrecision
    variation: Variation
    # After a scatter, how many values each output received.
    received: torch.Tensor | None = None
    # The type in which a scatter keeps its totals, if not that of its tensor.
    running_total: Format | None = None
    # Whether an exact tie may fall either way, as it may where gradients are taken.
    has_kinks: bool = False

    @property
    def name(self) -> str:
        return name_of(self.func)

    @cached_property
    def named(self) -> Mapping[str, Any]:
        return named_arguments(self.func, self.args, self.kwargs)

    @property
    def in_place(self) -> bool:
        return bool(self.name != self.func.overloadpacket.__name__)

    def plain(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def computed(self, kind: Kind) -> tuple[Any, float]:
        """The float64 result, and any relative error that it has beyond one rounding."""
        noise = self.variation.noise
        is_uncertain = self._is_uncertain
        self._round_constants()
        if self.name == "convolution_backward":
            return self._convolution_gradients()
        if kind is Kind.PRODUCT:
            return self.variation.product(self.product)
        if kind is Kind.CHOOSE:
            return self._chosen(), 0.0
        if kind is Kind.SCATTER:
            return self._scattered(), 0.0
        if is_uncertain and (kind is Kind.QUANTISE or self.name in DECIDING or self.kwargs.get("rounding_mode")):
            return self.decided(self.args[0] if kind is Kind.QUANTISE else None, self.name == "round"), 0.0
        if noise and self.floats and kind is Kind.REDUCE and not is_whole(self.args[0]):
            return self._reduced(noise)
        if noise and kind is Kind.COMPOUND and "upsample" in self.name and "backward" not in self.name:
            return self._interpolated(noise), 0.0
        if noise and (kind in (Kind.COMPOUND, Kind.TRANSFORM) or self.kwargs.get("alpha", 1) not in (1, -1)):
            self._jitter_arguments(noise, kind)
        elif noise and kind is Kind.COMPUTE:
            return self._as_usually_implemented(noise), 0.0
        return self._selected() if is_uncertain and kind is Kind.SELECT else self._plain_or_junk(), 0.0

    def _plain_or_junk(self) -> Any:
        return self.plain().fill_(self.variation.junk) if "empty" in self.name else self.plain()

    def _selected(self) -> Any:
        """A pooling or a `cummax` also says where it found its values, which is a decision."""
        result = self.plain()
        if isinstance(result, tuple) and result[-1].dtype == torch.int64:
            self.variation.decide(result[-1])
        return result

    @property
    def _is_uncertain(self) -> bool:
        """Whether a right kernel could have other arguments here than the exact run."""
        numbers = [arg for arg in self.args if type(arg) in (int, float)]
        if not self.floats or self.floats[0].is_complex() or not all(map(math.isfinite, numbers)):
            return False
        if self.has_kinks or any(tensor.memory.computed for tensor in self.floats):
            return True
        return self.name in DECIDING and any(as_number(each, self._format) != each for each in numbers)

    @property
    def _format(self) -> Format:
        return FP32 if self.precision.freedoms.is_exact else format_for(self.floats[0].dtype)

    def keeping_ties(self, values: torch.Tensor) -> torch.Tensor:
        """16-bit inputs are often quantised at an exact tie. It must stay one, whatever float64's last bit is."""
        return values.float().double() if self.precision.freedoms.is_exact and not values.is_complex() else values

    def decided(self, values: torch.Tensor | None, to_nearest: bool = False) -> torch.Tensor:
        """The outcome of a decision. `values` are those that it rounds to integers, if it does."""
        if values is not None:
            place = next(place for place, arg in enumerate(self.args) if arg is values)
            self._replace(place, self.keeping_ties(values))
            values = self.args[place].clone() if self.in_place else self.args[place]
        outcome: torch.Tensor = self.plain()
        self.variation.decide(outcome, None if self.kwargs.get("decimals") else values, to_nearest)
        return outcome

    def _replace(self, index: int, values: torch.Tensor) -> None:
        if index == 0 and self.in_place:
            self.args[0].copy_(values)
        else:
            self.args[index] = values

    def _round_constants(self) -> None:
        """torch rounds the 0.7 of `x > 0.7` or `x.clamp(max=0.7)` to the type of x. A kernel may keep it in float32."""
        noise = self.variation.noise

        def constant(number: Any) -> Any:
            exact = number if self.precision.freedoms.is_exact else as_number(number, self._format)
            return noisy_number(number, exact, self._format, noise) if noise else exact

        for place, name in constants_of(self.func) if self.floats else ():
            if place < len(self.args):
                self.args[place] = constant(self.args[place])
            elif name in self.kwargs:
                self.kwargs[name] = constant(self.kwargs[name])

    def _as_usually_implemented(self, noise: Noise) -> Any:
        if self.name == "mul" and self.precision.stored == FP16:
            self._let_factors_underflow(noise)
        if self.name == "sub" and len(self.floats) == 2 and self.floats[1].origin.after_sum:
            self._jitter_a_statistic(noise)
        for index, value in enumerate(self.args):
            if isinstance(value, torch.Tensor) and value.dtype == torch.float64:
                if (moved := with_argument_error(self.name, value, noise, self.precision)) is not value:
                    self._replace(index, moved)
            elif self.floats and self.name in _WITH_A_NUMBER:
                self.args[index] = noisy_number(value, value, self._format, noise)
            elif isinstance(value, float):
                self.args[index] = noisy_number(value, value, noise.finest, noise)
        result = self.plain()
        if isinstance(result, torch.Tensor):
            add_absolute_error(self.name, result, noise, self.precision)
        return result

    def _jitter_a_statistic(self, noise: Noise) -> None:
        """Equal values and their mean would round alike and cancel, where a kernel's mean is off by a rounding."""
        if self.args[1].numel() < self.args[0].numel() and not is_whole(self.args[1]):
            self.args[1] = noise.jittered(self.args[1], rounding_error(noise.finest))

    def _let_factors_underflow(self, noise: Noise) -> None:
        """An fp16 kernel may round a factor, which the spread allows for. A subnormal loses more than that."""
        is_of_two_tensors = len(self.floats) == 2 and self.floats[0].shape == self.floats[1].shape
        for index, factor in enumerate(self.floats if is_of_two_tensors else ()):
            if factor.origin.working == FP16 and not is_within(factor.origin.format, FP16):
                self._replace(index, noise.with_subnormals_of(self.args[index], FP16))

    def _jitter_arguments(self, noise: Noise, kind: Kind) -> None:
        """An error in each term makes the result's error follow the size of the terms, and not of their sum."""
        error = rounding_error(noise.finest)
        if kind is Kind.TRANSFORM:
            error = max(error, noise.error_of_a_sum(max(self.args[0].shape[-1:], default=1)))
        elif "pool" in self.name or "upsample" in self.name:
            error = max(error, noise.error_of_a_sum(self.args[0].numel() // max(self.plain().numel(), 1)))
        for index, value in enumerate(self.args):
            if is_float(value):
                self._replace(index, noise.jittered(value, error))

    def _interpolated(self, noise: Noise) -> torch.Tensor:
        """The weights come from coordinates in float32, so a weight's error grows with the size of the image."""
        image, result = self.args[0], self.plain()
        size = image.square().mean(list(range(2, image.ndim)), keepdim=True).sqrt_().nan_to_num_(0, 0, 0)
        error = rounding_error(noise.finest) * max(image.shape[2:])
        return result.addcmul_(size, noise.normal(result.shape, result.device), value=error)  # type: ignore[no-any-return]

    def _reduced(self, noise: Noise) -> tuple[Any, float]:
        x, axes = self.args[0], self.named.get("dim")
        axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
        terms = math.prod(x.shape[axis] for axis in axes) if x.ndim else 1
        error = noise.error_of_a_sum(terms)
        if self.name not in ("sum", "mean") or x.is_complex():
            self._replace(0, noise.terms(x, axes, error))
            return self.plain(), error
        # The same error as from noisy terms, without a copy of them.
        result = self.plain()
        size = torch.linalg.vector_norm(x, dim=list(axes)).view(result.shape).nan_to_num_(0, 0, 0)
        share = error / terms if self.name == "mean" else error
        if (
            (fmt := self.precision.freedoms.sums)
            and self.name == "sum"
            and all(axis % x.ndim < x.ndim - 1 for axis in axes)
        ):
            size, share = running_total_error(size.new_full((), terms), size.square(), result, fmt), 1.0
        return result.addcmul_(size, noise.normal(result.shape, result.device), value=share), error

    def _scattered(self) -> torch.Tensor:
        """A running total is rounded at each value that joins it, in the tensor's own type."""
        noise, names = self.variation.noise, list(self.named)
        at = names.index(_SCATTERED.get(self.name, "value" if "value" in names else "src"))
        target, added = self.args[0], self.args[at]
        is_sum = self.named.get("reduce", "sum") in ("sum", "add", "mean")
        if not isinstance(added, torch.Tensor) or not is_sum or target.is_complex():
            return self.plain()  # type: ignore[no-any-return]

        def total(values: torch.Tensor) -> torch.Tensor:
            args = [torch.zeros_like(target), *self.args[1:at], values, *self.args[at + 1 :]]
            args = ["sum" if isinstance(arg, str) and arg == "mean" else arg for arg in args]
            if self.name == "index_reduce":
                return torch.zeros_like(target).index_add_(self.args[1], self.args[2], values)
            return self.func(*args, **{key: self.kwargs[key] for key in self.kwargs.keys() - {"alpha", "out"}})  # type: ignore[no-any-return]

        self.received = total(torch.ones_like(added))
        if noise is None or (is_whole(added) and is_whole(target)):
            return self.plain()  # type: ignore[no-any-return]
        squares = total((added * self.kwargs.get("alpha", 1)).square()).addcmul_(target, target)
        result: torch.Tensor = self.plain()
        fmt = least_precise(self.running_total or self._format, self.precision.freedoms.sums or noise.finest)
        error = running_total_error(self.received, squares, result, fmt)
        if self.named.get("reduce") == "mean":
            error /= self.received.clamp(min=1)
        return result.addcmul_(error, noise.normal(result.shape, result.device))

    @property
    def product(self) -> ProductOp:
        a, b, *rest = self.args
        if a.is_complex() or b.is_complex():
            raise refusal(f"{self.func} on complex numbers")
        origins = self.floats[0].origin, self.floats[1].origin

        def apply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return self.func(left, right, *rest, **self.kwargs)  # type: ignore[no-any-return]

        if self.name in ("mm", "bmm"):
            return ProductOp(
                apply,
                (a, b),
                origins,
                ((-1,), (-2,)),
                a.shape[-1],
                True,
                self.precision,
                a.stride(-2) == 1 < a.stride(-1),
            )
        # Every axis of either operand may be summed over, in one form of convolution or another.
        summed = tuple(range(1, a.ndim)), tuple(range(b.ndim))
        terms = b.numel() // max(b.shape[1 if self.named["transposed"] else 0], 1)
        return ProductOp(apply, (a, b), origins, summed, terms, False, self.precision)

    def _convolution_gradients(self) -> tuple[tuple[torch.Tensor | None, ...], float]:
        """Those of the input and of the weight are products too, and that of the bias is a sum."""
        (incoming, image, weight, *rest, wanted), floats = self.args, self.floats

        def of_the_input(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return self.func(left, image, right, *rest, [True, False, False])[0]  # type: ignore[no-any-return]

        def of_the_weight(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return self.func(left, right, weight, *rest, [False, True, False])[1]  # type: ignore[no-any-return]

        def of_the_bias(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return (left * right).sum([0, *range(2, left.ndim)])

        places = incoming.numel() // max(incoming.shape[1], 1)
        parts = [
            (of_the_input, weight, floats[2].origin, weight.numel() // max(image.shape[1], 1)),
            (of_the_weight, image, floats[1].origin, places),
            (of_the_bias, torch.ones_like(incoming), floats[0].origin, places),
        ]
        results: list[torch.Tensor | None] = []
        for (apply, other, origin, terms), is_wanted in zip(parts, wanted, strict=True):
            summed = tuple(range(incoming.ndim)), tuple(range(other.ndim))
            product = ProductOp(
                apply, (incoming, other), (floats[0].origin, origin), summed, terms, False, self.precision
            )
            product = replace(product, is_over_rows=apply is not of_the_input)
            result, error = self.variation.product(product) if is_wanted else (None, 0.0)
            noise = self.variation.noise
            results.append(noise.round_(result, noise.finest, error) if noise and result is not None else result)
        return tuple(results), 0.0

    def _chosen(self) -> Any:
        scores, is_index, named = self.args[0], self.name.startswith("arg"), self.named

        def pick(x: torch.Tensor) -> torch.Tensor:
            result = self.func(x, *self.args[1:], **self.kwargs)
            return result if is_index else result[1]  # type: ignore[no-any-return]

        if not scores.numel() or not scores.ndim or named.get("k") == 0:
            return self.plain()
        axis = named.get("dim", None if is_index else -1)
        shape = (scores.numel(),) if axis is None else tuple(scores.shape)
        wants_largest = named.get("largest", named.get("descending", self.name in ("topk", "max", "argmax")))
        choice = Choice(shape, (axis or 0) % len(shape), wants_largest, named.get("sorted", True))
        indices = self.variation.choose(choice, scores, pick)
        if is_index:
            return indices
        if self.name in ("max", "min"):
            return self.plain()[0], indices
        return scores.gather(choice.axis, indices), indices


def running_total_error(steps: torch.Tensor, squares: torch.Tensor, total: torch.Tensor, fmt: Format) -> torch.Tensor:
    """The root mean square error of a total that was rounded `steps` times. `squares` sums the squared terms.

    On its way the total has, on average, half the variance of the terms and a third of its own final square.
    """
    error = rounding_error(FP32 if fmt == FP64 else fmt)
    return (steps * (squares / 2 + total.square() / 3)).sqrt_().nan_to_num_(0, 0, 0).mul_(error)
