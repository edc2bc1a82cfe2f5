"""Calls the user's `make` at a shape, with its own values or with harder ones."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from hypothesis.errors import UnsatisfiedAssumption

from conformance.core.errors import InputError, raise_any_interrupt
from conformance.core.sizes import Shape
from conformance.engine.call import SKIPS
from conformance.ops.derived.arguments import CallArguments, root_of
from conformance.ops.derived.inputs.draws import Drawing, drawing
from conformance.ops.derived.inputs.sizes import Size
from conformance.ops.derived.inputs.values import AS_DRAWN, Distribution, Uniform
from conformance.ops.derived.task import Setup
from conformance.ops.derived.tracing.costs import Meter, TooCostly
from conformance.ops.derived.tracing.wide import is_float

_NEEDS_THE_HOST = re.compile("device type for generator|can be pinned|to numpy")
_ON_THE_HOST = ' Inside make the default device is the GPU, so pass device="cpu" where that is what you need.'
_TO_REJECT = ". To leave out a combination of sizes, call hypothesis.assume(condition) in make"
# To see whether `make` takes some sizes, it runs until it has made this many elements. Most say so before they draw.
_TO_ADMIT, _TO_ADMIT_LATE = 0, 1 << 20


class Rejected(Exception):
    """`make` does not take this combination of sizes."""


@dataclass(frozen=True)
class Flow:
    """One draw, and the inputs that it went into.

    A uniform draw that becomes a length, an index, a mask or a gate states a domain, so it `stays` as it is drawn.
    """

    distribution: Distribution
    inputs: tuple[str, ...]
    stays: bool

    def takes(self, kind: str, kept: Collection[str]) -> bool:
        is_kept = any(name in kept or root_of(name) in kept for name in self.inputs)
        return self.distribution.takes(kind) and not is_kept and not self.stays


@dataclass(frozen=True)
class Made:
    """One call of `make`. `harder` names the inputs with harder values, and `outside` those that left a drawn range."""

    arguments: CallArguments
    flows: Sequence[Flow]
    meter: Meter
    harder: tuple[str, ...] = ()
    outside: tuple[str, ...] = ()


@dataclass
class Maker:
    make: Callable[..., Any]
    sizes: Sequence[Size]
    setup: Setup
    device: str
    # What `make` last raised to skip its test. It is raised again if no sizes at all are taken.
    skip: BaseException | None = field(default=None, init=False)
    _admitted: dict[Shape, bool] = field(default_factory=dict, init=False)
    _rejects_late: bool = field(default=False, init=False)
    # The shape and the seed of the latest call with the usual values, its draws, and its inputs that hold NaN or Inf.
    _latest: tuple[object, Sequence[Flow], set[str]] = field(default=(None, (), frozenset()), init=False)  # type: ignore[assignment]

    def spelled(self, shape: Shape) -> str:
        pairs = zip(self.sizes, shape, strict=False)
        return ", ".join(f"{size.axis.name}={size.axis.named(number)}" for size, number in pairs)

    def keywords(self, shape: Shape) -> dict[str, Any]:
        return {size.axis.name: size.value(number) for size, number in zip(self.sizes, shape, strict=False)}

    def arguments_in(self, returned: object) -> CallArguments:
        if isinstance(returned, Mapping):
            return CallArguments.of((), returned, self.setup.reference)
        if not isinstance(returned, tuple | list | torch.Tensor):
            problem = f"make must return a tuple of arguments or a dict of keywords, got {type(returned).__name__}"
            raise InputError(problem + (_TO_REJECT if returned is None else ""))
        args = [returned] if isinstance(returned, torch.Tensor) else returned
        return CallArguments.of(args, {}, self.setup.reference)

    def _called(self, shape: Shape, kind: str, chosen: Collection[int], seed: int, meter: Meter) -> tuple[Any, Drawing]:
        try:
            with drawing(kind, chosen, seed, self.device, self.make, meter) as mode:
                return self.make(**self.keywords(shape)), mode
        except (UnsatisfiedAssumption, *SKIPS) as error:
            self.skip = self.skip if isinstance(error, UnsatisfiedAssumption) else error
            self._rejects_late |= bool(meter.operations)
            raise Rejected from None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise_any_interrupt(error)
            advice = _TO_REJECT if isinstance(error, AssertionError | ValueError) and self.sizes else ""
            advice = _ON_THE_HOST if _NEEDS_THE_HOST.search(str(error)) and self.device != "cpu" else advice
            raise InputError(f"make raised {type(error).__name__}: {error}{advice}") from error

    def admits(self, shape: Shape) -> bool:
        """Whether `make` takes these sizes. An error counts as a yes, so that the real call reports it."""
        shape = shape[: len(self.sizes)]
        if shape not in self._admitted:
            meter = Meter(most=_TO_ADMIT_LATE if self._rejects_late else _TO_ADMIT)
            self._admitted[shape] = True
            try:
                self._called(shape, AS_DRAWN, (), self.setup.seed, meter)
            except Rejected:
                self._admitted[shape] = False
            except (TooCostly, InputError):
                pass
        return self._admitted[shape]

    def _made(self, shape: Shape, kind: str, chosen: Collection[int], seed: int, meter: Meter) -> Made:
        returned, mode = self._called(shape, kind, chosen, seed, meter)
        arguments = self.arguments_in(returned)
        reached: list[list[str]] = [[] for _ in mode.draws]
        for name, tensor in arguments.tensors.items():
            for number in mode.sources_of(tensor):
                reached[number].append(name)
        flows = []
        for draw, names in zip(mode.draws, reached, strict=True):
            is_mere_values = (
                bool(names) and not draw.is_shaped and all(is_float(arguments.tensors[name]) for name in names)
            )
            flows.append(
                Flow(draw.distribution, tuple(names), isinstance(draw.distribution, Uniform) and not is_mere_values)
            )
        harder = [name for number in chosen if number < len(reached) for name in reached[number]]
        outside = [
            name for draw, names in zip(mode.draws, reached, strict=True) if draw.left_its_range for name in names
        ]
        return Made(arguments, flows, meter, tuple(dict.fromkeys(harder)), tuple(dict.fromkeys(outside)))

    def as_drawn(self, shape: Shape, seed: int, meter: Meter) -> Made:
        """Raises Rejected if `make` does not take the shape."""
        try:
            return self._made(shape, AS_DRAWN, (), seed, meter)
        except Rejected:
            self._admitted[shape[: len(self.sizes)]] = False
            raise

    def harder(
        self, shape: Shape, seed: int, kind: str, varied: Collection[str] | None, kept: Collection[str], meter: Meter
    ) -> Made | None:
        """With values of this kind in the `varied` inputs, or in all, but not in those that are `kept`.

        None if there are no such draws, or if `make` breaks down on the values.
        """
        key = shape[: len(self.sizes)], seed
        if self._latest[0] != key:
            usual = self.as_drawn(shape, seed, Meter(largest=meter.largest))
            self._latest = key, usual.flows, _broken_down(usual.arguments)
        _, flows, broken_anyway = self._latest
        chosen = [
            number
            for number, flow in enumerate(flows)
            if flow.takes(kind, kept) and (varied is None or set(flow.inputs) & set(varied))
        ]
        try:
            made = self._made(shape, kind, chosen, seed, meter) if chosen else None
        except (InputError, Rejected):
            return None
        return made if made and _broken_down(made.arguments) <= broken_anyway else None


def _broken_down(arguments: CallArguments) -> set[str]:
    """The inputs that hold NaN or Inf. -Inf may be a mask."""
    floats = {name: tensor for name, tensor in arguments.tensors.items() if tensor.is_floating_point()}
    return {name for name, tensor in floats.items() if not bool((tensor.detach().float() < torch.inf).all())}
