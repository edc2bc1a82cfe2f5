"""Runs a reference's backward pass too, with the errors that only a backward kernel makes.

Autograd's own errors cancel in a difference such as `dP - sum(P * dP)`, since both sides come from the same noisy
values. A kernel gets the two sides by different routes. Each rule below stands for one such route, and
docs/method.md derives them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import _disable_current_modes

from conformance.core.formats import FP32, Format
from conformance.ops.derived.noise.op_errors import Float64Op
from conformance.ops.derived.noise.rounding import rounding_error
from conformance.ops.derived.noise.run import Reference, WideRun
from conformance.ops.derived.noise.variations import Variation
from conformance.ops.derived.tracing.op_kinds import Kind, name_of, treatment
from conformance.ops.derived.tracing.results import results_in
from conformance.ops.derived.tracing.wide import Memory, Wide, format_for, is_within


class BackwardRule(Enum):
    # The incoming gradient has the error of one more rounding. In sum(dO * O) that stands for an error in O.
    INCOMING_GRADIENT = auto()
    # Each sum of the backward pass comes from the run before, as a kernel's comes from another formula.
    INDEPENDENT_SUMS = auto()
    # A tensor that is saved for the backward pass is rounded to the kernel's type.
    SAVED_TENSORS = auto()
    # So is a sum of the forward pass, such as a mean or a log-sum-exp. In float32 it comes from the run before.
    SAVED_STATISTICS = auto()
    # A value near a kink, as ReLU and clamp have, may fall on either side of it.
    KINKS = auto()


# A test takes out one at a time, to show that each is needed.
RULES = frozenset(BackwardRule)
# Sixteen runs would miss the rare values that cross a kink, so the side is chosen with this many times the noise.
_REACH_OF_A_KINK = 8
# A larger maximum is that of a row which a mask hides altogether.
_LARGEST_SCORE = 1e5
# The argument that decides the side, for each operation of a backward pass that has a kink.
_KINKS = dict.fromkeys(("gt", "ge", "lt", "le", "sgn", "sign"), 0) | {"hardtanh_backward": 1, "leaky_relu_backward": 1}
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
            gradients = gradients_of([results[number] for number in self.differentiated], incoming, wanted)
        pairs = zip(gradients, wanted, strict=True)
        return [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in pairs]


class BackwardRun(WideRun):
    """A run of a `Backward`."""

    def __init__(self, reference: Reference, variation: Variation) -> None:
        super().__init__(reference, variation)
        self._working: Format = reference.precision.working
        # The values of this run that a later one may need, in order.
        self._kept: list[torch.Tensor] = []
        # The maxima that a softmax has subtracted, until it has summed its exponentials.
        self._maxima: torch.Tensor | None = None

    @property
    def _in_backward(self) -> bool:
        return torch._C._current_graph_task_id() != -1

    def _applies(self, rule: BackwardRule) -> bool:
        return self.noise is not None and rule in RULES

    def results(self) -> list[torch.Tensor]:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, self._saved):
            gradients = super().results()
        findings = self.reference.findings
        if self.variation.tracks_provenance:
            findings.of_the_exact_run = findings.of_the_run_before = self._kept
        elif self.noise:
            findings.of_the_run_before = self._kept
        return gradients

    def arguments(self) -> list[Any]:
        inputs, incoming = super().arguments()
        if self.noise and self._applies(BackwardRule.INCOMING_GRADIENT):
            incoming = [self._jittered(gradient) if gradient.numel() > 1 else gradient for gradient in incoming]
        return [inputs, incoming]

    def _jittered(self, tensor: Wide) -> Wide:
        """Unlike a rounding, this also moves values that the type holds exactly."""
        assert self.noise
        fmt = format_for(tensor.dtype)
        values = self.noise.jittered(tensor.held.contiguous(), rounding_error(FP32 if fmt.narrow else fmt))
        return self.wrap(values, tensor.dtype, Memory(values, tensor.origin, computed=True))

    def _saved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (self.noise and self._applies(BackwardRule.SAVED_TENSORS) and isinstance(tensor, Wide)):
            return tensor
        if tensor.numel() == 1 or is_within(tensor.origin.format, self._working) or tensor.origin.is_fp8:
            return tensor
        with _disable_current_modes():
            values = self.noise.rounded(tensor.held, self._working)
            return self.wrap(values, tensor.dtype, Memory(values, replace(tensor.origin, format=self._working), True))

    def treatment(self, func: Any, args: Any) -> Kind | Callable[..., Any]:
        if name_of(func) in _TAKEN_APART and func in decomposition_table:
            return decomposition_table[func]
        return treatment(func)

    def computed(self, call: Float64Op, kind: Kind) -> tuple[Any, float]:
        if self._in_backward:
            return self._of_the_backward_pass(call, kind)
        if call.name == "relu":
            return self._relu(call), 0.0
        result, error = call.computed(kind)
        is_statistic = kind is Kind.REDUCE or call.name == "amax"
        for values in (result if isinstance(result, tuple) else [result]) if is_statistic else ():
            if self._working.bits >= FP32.bits:
                self._borrow(values, BackwardRule.SAVED_STATISTICS)
            elif (
                self.noise
                and self._applies(BackwardRule.SAVED_STATISTICS)
                and kind is Kind.REDUCE
                and values.numel() > 1
            ):
                # A kernel saves a reciprocal or a logarithm, so the type's range is no limit.
                self.noise.round_(values, replace(self._working, exponent_bits=FP32.exponent_bits))
        if is_statistic and isinstance(result, torch.Tensor):
            self._round_a_log_sum_exp(call, result)
        return result, error

    def _round_a_log_sum_exp(self, call: Float64Op, result: torch.Tensor) -> None:
        """A kernel saves max + log(sum) as one float32. Rounding that scales the sum, the more the larger the max."""
        maxima, self._maxima = self._maxima, result.clone() if call.name == "amax" else None
        is_its_sum = maxima is not None and call.name == "sum" and maxima.numel() == result.numel()
        if maxima is not None and is_its_sum and self.noise and self._applies(BackwardRule.SAVED_STATISTICS):
            maxima = maxima.nan_to_num_(0, 0, 0).clamp_(-_LARGEST_SCORE, _LARGEST_SCORE).reshape(result.shape)
            result.mul_((self.noise.jittered(maxima.clone(), rounding_error(FP32)) - maxima).exp_())

    def _of_the_backward_pass(self, call: Float64Op, kind: Kind) -> tuple[Any, float]:
        if call.name in _KINKS:
            place = _KINKS[call.name]
            call.args[place] = self._beside_a_kink(call.args[place])
        elif call.name in ("add", "sub") and self.noise and not call.in_place:
            self._jitter_apart(call)
        call.running_total = FP32
        result, error = call.computed(kind)
        if call.name == "eq":
            # amax finds its winner again with ==, which noise must not break.
            exact = self._earlier(result, self.reference.findings.of_the_exact_run)
            return result if exact is None else exact.clone(), error
        if kind is Kind.REDUCE and isinstance(result, torch.Tensor):
            self._borrow(result, BackwardRule.INDEPENDENT_SUMS)
        return result, error

    def _jitter_apart(self, call: Float64Op) -> None:
        """Rounding both sides of a difference on one grid would give exactly 0 where they nearly cancel."""
        assert self.noise
        sizes, call.precision = call.precision.sizes, replace(call.precision, sizes=frozenset())
        for place, operand in enumerate(call.floats if len(call.floats) == 2 else ()):
            if operand.numel() > 1 and operand.numel() in sizes and not is_within(operand.origin.format, self._working):
                call.args[place] = self.noise.jittered(call.args[place], rounding_error(self._working))

    def _earlier(self, values: torch.Tensor, run: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Keeps these values, and returns those that an earlier run had at the same step."""
        number = len(self._kept)
        self._kept.append(values.clone())
        has_them = self.noise is not None and number < len(run) and run[number].shape == values.shape
        return run[number] if has_them else None

    def _borrow(self, values: torch.Tensor, rule: BackwardRule) -> None:
        before = self._earlier(values, self.reference.findings.of_the_run_before)
        if before is not None and self._applies(rule):
            values.copy_(before)

    def _beside_a_kink(self, values: torch.Tensor) -> torch.Tensor:
        exact = self._earlier(values, self.reference.findings.of_the_exact_run)
        if exact is None or not self._applies(BackwardRule.KINKS) or not values.is_floating_point():
            return values
        return exact + _REACH_OF_A_KINK * (values - exact).nan_to_num_(0, 0, 0)

    def _relu(self, call: Float64Op) -> torch.Tensor:
        """Its backward pass reads the result, which no longer shows how near the kink a negative value was."""
        is_on = self._beside_a_kink(call.args[0]) > 0
        result: torch.Tensor = call.plain()
        if self._applies(BackwardRule.KINKS):
            result.copy_(torch.where(is_on, result.clamp(min=self._working.min_normal), result * 0))
        return result


def incoming_gradient(result: torch.Tensor, number: int) -> torch.Tensor:
    """Noise, plus a constant and a multiple of the result for each row. Those two make a norm's terms large."""
    if result.numel() == 1:
        return torch.full_like(result, 0.7)
    generator = torch.Generator().manual_seed(number)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(result.device)

    values = (result.real if result.is_complex() else result).float().nan_to_num(0, 0, 0)
    along = (values / values.square().mean(-1, keepdim=True).sqrt_()).nan_to_num_(0, 0, 0).clamp_(-4, 4)
    per_row = *result.shape[:-1], 1
    return (normal(*result.shape) + (normal(*per_row) + normal(*per_row) * along) / 2).to(result.dtype)
