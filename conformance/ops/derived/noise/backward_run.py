"""Runs a reference's backward pass too, with the errors that only a backward kernel makes.

Autograd's own errors cancel in a difference such as `dP - sum(P * dP)`, since both sides come from the same noisy
values. A kernel gets the two sides by different routes. docs/method.md lists those that a noisy run imitates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from conformance.core.formats import FP32
from conformance.core.private_torch import Private
from conformance.ops.derived.noise.op_errors import Float64Op
from conformance.ops.derived.noise.rounding import Noise, is_whole, rounding_error
from conformance.ops.derived.noise.run import Output, Reference, WideRun
from conformance.ops.derived.noise.variations import Variation
from conformance.ops.derived.rules import Rule
from conformance.ops.derived.tracing.op_kinds import Kind, name_of, treatment
from conformance.ops.derived.tracing.results import results_in
from conformance.ops.derived.tracing.wide import Memory, Wide, format_for, least_precise

# A larger maximum is that of a row which a mask hides altogether.
_LARGEST_SCORE = 1e5
# With `reordered`, the gradient of a decay is a running total over all later tokens, of terms that mostly cancel.
# Its error is this many roundings of one such term, which is right for a few hundred tokens.
_ROUNDINGS_OF_A_DECAY = 8
# The incoming gradient of a scalar. It is not 1, so that a kernel which ignores it fails, and every type holds it.
_OF_A_SCALAR = 179 / 256
_GIVE_ZEROS = ("add", "sub", "mul")
# These are single operations to torch, but they hold a difference that cancels.
_TAKEN_APART = ("gelu_backward", "silu_backward", "tanh_backward", "sigmoid_backward", "mish_backward")


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        context.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0]


def as_activation(leaf: torch.Tensor) -> torch.Tensor:
    """The same memory as a tensor that is no leaf. Like an activation in a model, it may be updated in place."""
    return _Activation.apply(leaf)  # type: ignore[no-any-return, no-untyped-call]


def gradients_of(
    results: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    """As `torch.autograd.grad`, which would switch off any function mode for the backward pass."""
    edge = torch.autograd.graph.get_gradient_edge
    given = [gradient.to(result.dtype) for gradient, result in zip(incoming, results, strict=True)]
    # On CUDA, autograd's own thread would not see the limits that the check has set for torch.compile.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(list(map(edge, results)), list(map(edge, wanted)), given, allow_unused=True)


@dataclass(frozen=True)
class Backward:
    """A function that gives a reference's gradients, from its inputs and the incoming gradients.

    `forward` returns the results. `differentiated` numbers those that get a gradient. `leaves` takes the inputs,
    and gives the tensors whose gradients are wanted. One that the results do not depend on gets zeros.
    """

    forward: Callable[..., Any]
    differentiated: Sequence[int]
    leaves: Callable[[Sequence[Any]], list[torch.Tensor]]

    def __call__(self, inputs: Sequence[Any], incoming: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.enable_grad():
            wanted = self.leaves(inputs)
            results = list(results_in(self.forward(*inputs), "the reference's result").values())
            for mode in Private.DISPATCH_MODES():
                if isinstance(mode, BackwardRun):
                    mode.begin_backward(results)
            gradients = gradients_of([results[number] for number in self.differentiated], incoming, wanted)
        pairs = zip(gradients, wanted, strict=True)
        return [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in pairs]


class _SharedPeaks(TorchFunctionMode):
    """Lets equal winners of `max` share its gradient, as those of `amax` do. Free runs then give it to just one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.return_types.max | torch.return_types.min) or not result[0].requires_grad:
            return result
        peak = torch.amax if isinstance(result, torch.return_types.max) else torch.amin
        axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        return type(result)((peak(args[0], axis).view(result[0].shape), result[1]))


class BackwardRun(WideRun):
    """A run of a `Backward`."""

    has_kinks = True

    def __init__(self, reference: Reference, variation: Variation) -> None:
        super().__init__(reference, variation)
        self._in_backward = False
        # The routes add smooth errors, which a free run does not measure.
        self._routes = Rule.BACKWARD_ROUTES.limit if self.noise and not variation.is_free else 0.0
        self._sums: list[torch.Tensor] = []
        # The maxima that a softmax has subtracted, until it has summed its exponentials.
        self._maxima: torch.Tensor | None = None
        self._has_just_exponentiated = False
        # With `reordered`, that of a result times its incoming gradient.
        self._size_of_terms = 0.0

    def begin_backward(self, results: Sequence[torch.Tensor]) -> None:
        super().note_results(results)
        self._in_backward = True
        if self.precision.freedoms.reordered:
            with Private.WITHOUT_MODES():
                self._size_of_terms *= _largest_size(results)

    def note_results(self, results: Sequence[torch.Tensor]) -> None:
        """Nothing is computed from a gradient."""

    def results(self) -> list[torch.Tensor]:
        with torch.autograd.graph.saved_tensors_hooks(self._saved, lambda tensor: tensor), _SharedPeaks():
            gradients = super().results()
        if self.variation.is_first or self._routes:
            self.reference.findings.sums_of_the_run_before = self._sums
        return gradients

    def arguments(self) -> list[Any]:
        inputs, incoming = super().arguments()
        self._size_of_terms = _largest_size(incoming) if self.precision.freedoms.reordered else 0.0
        if self.variation.is_free:
            return [tree_map_only(Wide, self._beside_its_kinks, inputs), incoming]
        # Flash attention takes sum(P * dP) as sum(dO * O). An error in dO stands for that of the stored O.
        return [inputs, [self._jittered(each) if self._routes and each.numel() > 1 else each for each in incoming]]

    def _output(self, number: int, tensor: torch.Tensor) -> Output:
        # A derivative is a difference such as 1 - y * y, so its error goes by the size of its row, as a sum's does.
        output = replace(super()._output(number, tensor), after_sum=True)
        # Another algorithm may get a gradient of zeros, as a decay has at the first token, from terms that cancel.
        if not (self.noise and self._size_of_terms) or output.values.any():
            return output
        error = self._size_of_terms * rounding_error(self.precision.coarsest)
        return Output(error * self.noise.normal(output.values.shape, output.values.device))

    def _with_values(self, tensor: Wide, values: torch.Tensor) -> Wide:
        return self.wrap(values, tensor.dtype, Memory(values, tensor.origin, tensor.memory.computed))

    def _beside_its_kinks(self, tensor: Wide) -> Wide:
        """An input that lies exactly on a kink or in a tie moves to one side. Masks and counts stay as they are."""
        assert self.noise
        is_kept = (
            tensor.is_complex() or tensor.origin.is_fp8 or (is_whole(tensor.held) and tensor.held.abs().le(1).all())
        )
        return tensor if is_kept else self._with_values(tensor, self.noise.nudged(tensor.held))

    def _jittered(self, tensor: Wide) -> Wide:
        """Unlike a rounding, this also moves values that the type holds exactly."""
        assert self.noise
        fmt = format_for(tensor.dtype)
        error = self._routes * rounding_error(
            self.noise.counted(least_precise(FP32 if fmt.narrow else fmt, self.precision.stored))
        )
        return self._with_values(tensor, self.noise.jittered(tensor.held.contiguous(), error))

    def _saved(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first tensor that autograd saves after an `exp` is the factor in the gradient of its argument."""
        is_a_decay, self._has_just_exponentiated = self._has_just_exponentiated, False
        if not (is_a_decay and self.noise and self.precision.freedoms.reordered and isinstance(tensor, Wide)):
            return tensor
        with Private.WITHOUT_MODES():
            error = _ROUNDINGS_OF_A_DECAY * rounding_error(self.precision.coarsest)
            return self._with_values(tensor, tensor.held + error * self.noise.normal(tensor.shape, tensor.device))

    def treatment(self, func: Any, args: Any) -> Kind | Callable[..., Any]:
        if name_of(func) in _TAKEN_APART and func in Private.DECOMPOSITIONS.found:
            return Private.DECOMPOSITIONS.found[func]  # type: ignore[no-any-return]
        return self.in_real_numbers(func, args) or treatment(func)

    def computed(self, call: Float64Op, kind: Kind) -> tuple[Any, float]:
        self._has_just_exponentiated = call.name == "exp" and not self._in_backward
        if self._in_backward:
            call.running_total = FP32
            if call.name in ("add", "sub") and self._routes and not call.in_place:
                self._jitter_apart(call)
        if self.variation.is_free and self.noise and call.name in ("amax", "amin") and call.floats[0].memory.computed:
            self._break_ties(call, self.noise)
        result, error = call.computed(kind)
        if self.variation.is_free and self.noise and not self._in_backward and call.name in _GIVE_ZEROS:
            self._move_zeros(result, self.noise)
        if kind is Kind.REDUCE or (call.name == "amax" and not self._in_backward):
            # A forward statistic has errors of its own only in float32. In 16 bits it has those of its terms.
            if self._in_backward or self.precision.working.bits >= FP32.bits:
                for values in result if isinstance(result, tuple) else [result]:
                    self._take_from_the_run_before(values)
            if not self._in_backward and isinstance(result, torch.Tensor):
                self._round_a_log_sum_exp(call, result)
        return result, error

    @staticmethod
    def _break_ties(call: Float64Op, noise: Noise) -> None:
        """In the tensor's own memory, where the backward pass will look for the winner."""
        if call.floats[0].memory.is_wide and not call.floats[0].memory.shared and 0 not in call.args[0].stride():
            call.args[0].copy_(noise.nudged(call.args[0]))

    @staticmethod
    def _move_zeros(result: torch.Tensor, noise: Noise) -> None:
        """No rounding moves a computed zero, such as a code of 0 times its scale, off the kink of a ReLU."""
        if not (result.is_complex() or result.all() or is_whole(result)):
            result.copy_(torch.where(result == 0, noise.nudged(result), result))

    def _round_a_log_sum_exp(self, call: Float64Op, result: torch.Tensor) -> None:
        """A kernel saves max + log(sum) as one float32. Rounding that scales the sum, the more the larger the max."""
        maxima, self._maxima = self._maxima, result.clone() if call.name == "amax" else None
        is_its_sum = maxima is not None and call.name == "sum" and maxima.numel() == result.numel()
        if maxima is not None and is_its_sum and self.noise and self._routes:
            maxima = maxima.nan_to_num_(0, 0, 0).clamp_(-_LARGEST_SCORE, _LARGEST_SCORE).reshape(result.shape)
            result.mul_((self.noise.jittered(maxima.clone(), self._routes * rounding_error(FP32)) - maxima).exp_())

    def _jitter_apart(self, call: Float64Op) -> None:
        """Rounding both sides of a difference on one grid would give exactly 0 where they nearly cancel."""
        assert self.noise
        for place, operand in enumerate(call.floats if len(call.floats) == 2 else ()):
            if operand.memory.computed:
                error = self._routes * rounding_error(self.noise.finest)
                call.args[place] = self.noise.jittered(call.args[place], error)

    def _take_from_the_run_before(self, values: torch.Tensor) -> None:
        """A kernel gets a sum by another formula, so its error is as large but independent of the other side's."""
        number, before = len(self._sums), self.reference.findings.sums_of_the_run_before
        self._sums.append(values.clone())
        if self._routes and number < len(before) and before[number].shape == values.shape:
            values.add_((before[number] - values).nan_to_num_(0, 0, 0), alpha=self._routes)


def _largest_size(tensors: Sequence[torch.Tensor]) -> float:
    values = [tensor.held for tensor in tensors if isinstance(tensor, Wide) and tensor.numel()]
    return max((float(each.abs().nan_to_num_(0, 0, 0).square_().mean().sqrt()) for each in values), default=0.0)


def incoming_gradient(result: torch.Tensor, number: int) -> torch.Tensor:
    """Noise, plus a constant and a multiple of the result for each row. Those two make a norm's terms large."""
    if result.numel() == 1:
        return torch.full_like(result, _OF_A_SCALAR)
    generator = torch.Generator().manual_seed(number)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(result.device)

    values = (result.real if result.is_complex() else result).float().nan_to_num(0, 0, 0)
    along = (values / values.square().mean(-1, keepdim=True).sqrt_()).nan_to_num_(0, 0, 0).clamp_(-4, 4)
    per_row = *result.shape[:-1], 1
    gradient = normal(*result.shape) + (normal(*per_row) + normal(*per_row) * along) / 2
    # Every type holds these values, so the kernel gets the same ones whatever the type of its result.
    return _in_every_type(gradient).to(result.dtype)


def _in_every_type(values: torch.Tensor) -> torch.Tensor:
    return values.half().bfloat16()
