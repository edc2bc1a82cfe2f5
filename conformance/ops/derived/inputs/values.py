"""Harder values for any kernel. They replace the normal draws inside the user's `make`.

Whatever `make` derives from a draw, such as scales and quantised weights, then stays consistent with it.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.ops.derived.tracing.isolation import one_at_a_time
from conformance.ops.derived.tracing.op_kinds import name_of, named_arguments

AS_DRAWN = "as-drawn"
_NORMAL_DRAWS = ("randn", "randn_like", "normal")
# What `torch.empty` holds in `make`. It is no zero, so that an output which should be zero must still be written.
_JUNK = 3


def _by_row(x: torch.Tensor, factors: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Each entry of a vector counts as a row."""
    shape = (*x.shape[:-1], 1) if x.ndim > 1 else x.shape
    rows = torch.arange(x.numel() // max(x.shape[-1], 1) if x.ndim > 1 else x.numel(), device=x.device)
    return x * factors(rows).view(shape).to(x.dtype)


def _outlier_columns(x: torch.Tensor) -> torch.Tensor:
    columns = torch.arange(x.shape[-1] if x.ndim else 1, device=x.device)
    return x * torch.where(columns % 61 == 3 % max(len(columns), 1), 60, 1).view(x.shape[-1:]).to(x.dtype)


# Each kind of values by its name, with what it does to standard normal ones, and the faults that it shows.
KINDS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    AS_DRAWN: lambda x: x,
    # An exponential that overflows, a soft cap that is ignored, a softmax without its maximum
    "times-32": lambda x: x * 32,
    "times-512": lambda x: x * 512,
    # A wrong epsilon
    "tiny": lambda x: x * 2**-10,
    # A variance that cancels; a running maximum that starts at 0
    "plus-8": lambda x: x + 8,
    "minus-128": lambda x: x - 128,
    # Scales that are shared or stale; a division by zero
    "outlier-columns": _outlier_columns,
    "uneven-rows": lambda x: _by_row(x, lambda rows: 2.0 ** (rows * 5 % 13 - 8)),
    "zero-rows": lambda x: _by_row(x, lambda rows: rows % 3 != 0),
}


class _Drawing(TorchDispatchMode):
    """Changes the draw of this number, or with None every one. `draws` counts them."""

    def __init__(self, kind: str, draw: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind, self._draw, self.draws = kind, draw, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        result = func(*args, **kwargs)
        if "empty" in name and not result.is_meta and result.is_floating_point():
            return result.fill_(_JUNK)
        if "empty" in name:
            return result.zero_()  # an integer may be an index
        if name not in _NORMAL_DRAWS or not result.is_floating_point():
            return result
        self.draws += 1
        if self._kind == AS_DRAWN or self._draw not in (None, self.draws - 1) or not result.numel():
            return result
        mean, deviation = _mean_and_deviation(func, args, kwargs)
        return result.copy_(KINDS[self._kind]((result.float() - mean) / deviation) * deviation + mean)


def _mean_and_deviation(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    named = named_arguments(func, args, kwargs)
    deviation = named.get("std", 1)
    return named.get("mean", 0), deviation if isinstance(deviation, torch.Tensor) or deviation else 1


@contextmanager
def drawing(kind: str, draw: int | None, seed: int, device: str) -> Iterator[_Drawing]:
    """The surroundings of a call of `make`. The generators of torch, NumPy and Python are seeded, and then put back."""
    gpus = [] if device == "cpu" else [torch.device(device).index or 0]
    with one_at_a_time(), torch.random.fork_rng(gpus):
        before = random.getstate(), np.random.get_state()
        try:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            with torch.device(device), _Drawing(kind, draw) as mode:
                yield mode
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
