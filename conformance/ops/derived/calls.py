"""One operation of a reference on float64 values, with the errors that a kernel may make inside it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from conformance.core.formats import E4M3, FP16, FP32
from conformance.ops.derived.choices import Choose
from conformance.ops.derived.noise import Noise, Precision, is_whole
from conformance.ops.derived.operations import Kind, name_of
from conformance.ops.derived.wide import Wide, format_for, is_within

# A noisy run may send a value to the other integer where it lies this near a tie.
_NEAR_A_TIE = 0.25


@dataclass
class Call:
    """`args` and `kwargs` hold float64 tensors. `named` and `floats` have the arguments as the reference gave them.

    `noise` is None in an exact run.
    """

    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    named: Mapping[str, Any]
    floats: Sequence[Wide]
    precision: Precision
    noise: Noise | None
    decide: Callable[[torch.Tensor, Choose], torch.Tensor]

    @property
    def name(self) -> str:
        return name_of(self.func)

    def plain(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def stays_fp8(self, kind: Kind) -> bool:
        """fp8 values that are moved, or multiplied by scales, still reach the tensor core as fp8."""
        keeps_them = kind is Kind.MOVE or self.name in ("index_put", "mul", "div")
        return keeps_them and any(each.origin.is_fp8 for each in self.floats)

    def computed(self, kind: Kind) -> tuple[Any, float]:
        """The float64 result, and any relative error that it has beyond one rounding."""
        if kind is Kind.PRODUCT:
            return self._product()
        if kind is Kind.CHOOSE:
            return self._chosen(), 0.0
        if self.noise and kind is Kind.REDUCE and self.floats and not is_whole(self.args[0]):
            x, axes = self.args[0], self.named.get("dim")
            axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
            error = self.noise.error_of_a_sum(math.prod(x.shape[axis] for axis in axes) if x.ndim else 1)
            self.args[0] = self.noise.terms(x, axes, error)
            return self.plain(), error
        if self.noise and kind is Kind.COMPUTE:
            self._round_arguments(self.noise)
        if self.name == "_to_copy" and self.kwargs.keys() == {"dtype"} and self.kwargs["dtype"] == self.args[0].dtype:
            return torch._lazy_clone(self.args[0]) if _fills_its_memory(self.args[0]) else self.plain(), 0.0
        return (self.plain().zero_() if "empty" in self.name else self.plain()), 0.0

    def _round_arguments(self, noise: Noise) -> None:
        """The places where a kernel rounds although its reference does not."""
        args, stored = self.args, self.precision.stored
        in_place = self.name != self.func.overloadpacket.__name__
        # A kernel may store a value before it adds a bias or a residual. Before a product that adds little error,
        # except in fp16, where a small value loses bits as a subnormal.
        combining = ("add", "sub", "mul") if stored == FP16 else ("add", "sub")
        if self.name in combining and len(self.floats) == 2 and all(each.numel() > 1 for each in self.floats):
            for index, each in enumerate(self.floats):
                if each.numel() in self.precision.sizes and not is_within(each.origin.format, stored):
                    args[index] = noise.round_(args[index] if in_place and not index else args[index].clone(), stored)
        elif self.name in ("exp", "sigmoid") and self.floats and stored.bits >= FP32.bits:
            # GPUs multiply by log2(e) first, and the error of that product grows with the argument.
            args[0] = noise.round_(args[0].mul_(math.e) if in_place else args[0] * math.e, stored).div_(math.e)
        elif self.name == "round" and self.floats and not in_place:
            args[0] = args[0] + _NEAR_A_TIE * noise.normal(args[0].shape, args[0].device).clamp_(-1, 1)

    def _product(self) -> tuple[torch.Tensor, float]:
        operands, noise, args = self.precision.operands, self.noise, self.args
        is_fp8 = all(each.origin.is_fp8 for each in self.floats[:2]) and not operands.narrow
        adder = E4M3 if is_fp8 or operands.narrow else operands
        is_matmul = self.name != "convolution"
        if noise is None:
            if is_matmul:
                self.precision.measure_adder(args[0], args[1], adder)
            return self.plain(), 0.0
        terms = args[0].shape[-1] if is_matmul else math.prod(args[1].shape[1:])
        bias, scatter = self.precision.adders.get((adder, terms), (0.0, 0.0))
        for index, each in enumerate(self.floats[:2]):
            if not is_within(each.origin.format, operands) and not (each.origin.is_fp8 and operands.narrow):
                args[index] = noise.operand(args[index], operands)
        if self.name == "mm":
            scatter = max(scatter, self.precision.error_of_split_k(format_for(self.floats[0].dtype), terms))
        if not scatter and is_whole(args[0]) and is_whole(args[1]):
            return self.plain(), 0.0
        error = max(noise.error_of_a_sum(terms), scatter)
        if is_matmul and args[0].numel() <= args[1].numel():
            args[0] = noise.terms(args[0], [-1], error)
        else:
            args[1] = noise.terms(args[1], [-2] if is_matmul else range(1, args[1].ndim), error)
        return noise.shrink_(self.plain(), bias), error

    def _chosen(self) -> Any:
        scores, is_index = self.args[0], self.name.startswith("arg")

        def choose(x: torch.Tensor) -> torch.Tensor:
            result = self.func(x, *self.args[1:], **self.kwargs)
            return result if is_index else result[1]  # type: ignore[no-any-return]

        chosen = self.decide(scores, choose)
        if is_index:
            return chosen
        return self.plain()[0] if self.name in ("max", "min") else scores.gather(
            self.named.get("dim", -1), chosen
        ), chosen


def _fills_its_memory(x: torch.Tensor) -> bool:
    """A lazy copy shares all the memory, and keeps any overlap between elements."""
    return x.numel() * x.element_size() == x.untyped_storage().nbytes()
