"""Watches the random draws of one call of `make`, follows them into the inputs, and makes some of them harder."""

import math
import random
import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.arguments.tensors import why_unreadable
from conformance.core.private_torch import Private
from conformance.ops.derived.inputs.numpy_draws import watching_numpy
from conformance.ops.derived.inputs.values import Distribution, Normal, Uniform
from conformance.ops.derived.tracing.costs import Meter
from conformance.ops.derived.tracing.isolation import address_of, one_at_a_time
from conformance.ops.derived.tracing.op_kinds import is_random, name_of, named_arguments, tensors_in
from conformance.ops.derived.tracing.wide import has_other_wrappers
from conformance.reference.compiled import Array

# What `torch.empty` holds in `make`. It is no zero, so that an output which should be zero must still be written.
_JUNK = 3
# An array that enters torch is taken for a draw of NumPy's if their first values correlate this well.
_GLANCE, _CORRELATION = 64, 0.7
_SHAPING = frozenset(
    [
        "_local_scalar_dense",
        "gt",
        "ge",
        "lt",
        "le",
        "sigmoid",
        "log_sigmoid_forward",
        "softplus",
        "tanh",
        "exp",
        "log",
        "erfinv",
        "_softmax",
        "_log_softmax",
        "linalg_vector_norm",
    ]
)


@dataclass
class Draw:
    distribution: Distribution
    # Whether `make` turned it into a Python number, a mask, a gate, a probability or a unit vector.
    is_shaped: bool = False
    # Whether its harder values lie outside the range that it was drawn from.
    left_its_range: bool = False


def _distribution(func: Any, args: Any, kwargs: Any) -> Distribution | None:
    name, named = name_of(func), named_arguments(func, args, kwargs)
    if name in ("randn", "randn_like", "normal"):
        return Normal(named.get("mean", 0), named.get("std", 1))
    return Uniform(named.get("from", 0), named.get("to", 1)) if name in ("rand", "rand_like", "uniform") else None


class Drawing(TorchDispatchMode):
    """Gives the `chosen` draws, or with None all, values of this kind. `draws` has all, in order."""

    def __init__(self, kind: str, chosen: Collection[int] | None, seed: int, meter: Meter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seed = seed
        self.meter = meter
        self.draws: list[Draw] = []
        self._kind = kind
        self._chosen = chosen
        # The numbers of the draws that went into each storage.
        self._sources: dict[int, frozenset[int]] = {}
        self._of_numpy: dict[int, tuple[int, Array]] = {}
        self._own_seeds = {seed}
        self._states: list[tuple[torch.Generator, torch.Tensor]] = []

    def sources_of(self, tensor: torch.Tensor) -> frozenset[int]:
        is_dense = not why_unreadable(tensor) and tensor.numel()
        return self._sources.get(address_of(tensor), frozenset()) if is_dense else frozenset()

    def require_room(self, elements: int) -> None:
        self.meter.require_room(elements)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_other_wrappers(types):
            return NotImplemented
        kwargs, name = kwargs or {}, name_of(func)
        named = named_arguments(func, args, kwargs)
        size = named.get("size") if not func.is_view and named.get("device") != torch.device("meta") else None
        self.require_room(math.prod(size) if isinstance(size, list | tuple) else 0)
        if is_random(func):
            self._mix_in_the_seed(named)
        given = tensors_in([*args, *kwargs.values()])
        takes_only_the_form = "_like" in name or name.startswith("new_")
        sources = frozenset[int]().union(*map(self.sources_of, () if takes_only_the_form else given))
        result = func(*args, **kwargs)
        if name in _SHAPING:
            for number in sources:
                self.draws[number].is_shaped = True
        for tensor in tensors_in([result]):
            if not why_unreadable(tensor):
                self.meter.count(
                    func, tuple(tensor.shape), 0 if func.is_view and name != "lift_fresh" else tensor.numel()
                )
                self._sources[address_of(tensor)] = self._made(tensor, func, args, kwargs) | sources
        return result

    def _made(self, tensor: torch.Tensor, func: Any, args: Any, kwargs: Any) -> frozenset[int]:
        """Finishes a new tensor, and returns the draws that came into torch with it."""
        name = name_of(func)
        if "empty" in name:
            tensor.fill_(_JUNK if tensor.is_floating_point() else 0)  # an integer may be an index
        elif name == "lift_fresh":
            return self._from_numpy(tensor)
        elif tensor.is_floating_point() and (distribution := _distribution(func, args, kwargs)):
            self._draw(tensor, distribution)
            return frozenset([len(self.draws) - 1])
        return frozenset()

    def _draw(self, values: torch.Tensor, distribution: Distribution) -> None:
        is_chosen = self._chosen is None or len(self.draws) in self._chosen
        self.draws.append(Draw(distribution))
        if is_chosen and values.numel() and distribution.takes(self._kind):
            harder = distribution.harder(self._kind, values if values.dtype == torch.float64 else values.float())
            self.draws[-1].left_its_range = not distribution.allows(self._kind, harder)
            values.copy_(harder)

    def of_numpy(self, values: Array, distribution: Distribution) -> Array:
        self.meter.count("NumPy", values.shape, values.size)
        with Private.WITHOUT_MODES(), torch.device("cpu"):
            self._draw(torch.from_numpy(values), distribution)
        self._of_numpy[len(self.draws) - 1] = values.size, values.ravel()[:_GLANCE].copy()
        return values

    def _from_numpy(self, tensor: torch.Tensor) -> frozenset[int]:
        """NumPy's own operations cannot be followed, so an array that resembles no draw may come from any of them."""
        if not self._of_numpy or not tensor.ndim:
            return frozenset()
        start = tensor.reshape(-1)[:_GLANCE].cpu().double().numpy() if not tensor.is_complex() else None
        for number, (size, drawn) in self._of_numpy.items():
            if start is not None and size == tensor.numel() > 2:
                with np.errstate(all="ignore"):
                    if abs(np.corrcoef(start, drawn)[0, 1]) > _CORRELATION:
                        return frozenset([number])
        return frozenset(self._of_numpy if tensor.is_floating_point() else ())

    def _mix_in_the_seed(self, named: dict[str, Any]) -> None:
        """A generator that `make` has seeded itself would give the same values under every seed of ours."""
        generator = named.get("generator")
        if generator is not None:
            self._states.append((generator, generator.get_state()))
        else:
            device = torch.device(named.get("device") or getattr(named.get("self"), "device", "cpu"))
            is_on_a_gpu = device.type == "cuda"
            generator = torch.cuda.default_generators[device.index or 0] if is_on_a_gpu else torch.default_generator
        if self.seed and generator.initial_seed() not in self._own_seeds:
            seed = zlib.crc32(generator.get_state().numpy().tobytes() + str(self.seed).encode())
            generator.manual_seed(seed)
            self._own_seeds.add(seed)

    def put_generators_back(self) -> None:
        for generator, state in reversed(self._states):
            generator.set_state(state)


@contextmanager
def drawing(
    kind: str, chosen: Collection[int] | None, seed: int, device: str, make: object = None, meter: Meter | None = None
) -> Iterator[Drawing]:
    """The surroundings of a call of `make`. The generators of torch, NumPy and Python are seeded, and then put back."""
    gpus = [] if device == "cpu" else [torch.device(device).index or 0]
    mode = Drawing(kind, chosen, seed, meter or Meter())
    with one_at_a_time(), torch.random.fork_rng(gpus), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `(assume|reject)` outside")
        before = random.getstate(), np.random.get_state()
        try:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % (1 << 32))
            with watching_numpy(make, mode), torch.device(device), mode:
                yield mode
        finally:
            mode.put_generators_back()
            random.setstate(before[0])
            np.random.set_state(before[1])
