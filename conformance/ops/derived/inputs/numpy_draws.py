"""Watches the draws that `make` takes from NumPy, by standing in for NumPy's functions and generators."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

import numpy as np

from conformance.ops.derived.inputs.values import Distribution, Normal, Uniform
from conformance.reference.compiled import Array

_NORMAL = ("randn", "standard_normal", "normal")
_UNIFORM = ("rand", "random", "random_sample", "uniform")
_FUNCTIONS = {
    id(getattr(np.random, name)): name for name in (*_NORMAL, *_UNIFORM, "seed", "default_rng", "RandomState")
}
_Generator, _RandomState = np.random.Generator, np.random.RandomState
# Under another seed of ours, a generator that `make` seeds itself skips fewer values than this.
_MOST_SKIPPED = 100_003


class Watcher(Protocol):
    seed: int

    def require_room(self, elements: int) -> None: ...

    def of_numpy(self, values: Array, distribution: Distribution) -> Array: ...


def _parameters(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Distribution | None, Any]:
    """The distribution of one call, or None if its parameters are arrays, and its size."""
    kind = Normal if name in _NORMAL else Uniform
    if name not in ("normal", "uniform"):
        return kind(), args if name in ("rand", "randn") else kwargs.get("size", args[0] if args else None)
    first, second = ("loc", "scale") if name == "normal" else ("low", "high")
    given = {first: 0.0, second: 1.0} | dict(zip((first, second, "size"), args, strict=False)) | kwargs
    is_plain = np.ndim(given[first]) == np.ndim(given[second]) == 0
    return kind(float(given[first]), float(given[second])) if is_plain else None, given.get("size")


class _LikeRandomState(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _RandomState)


class _StandIns:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def _draw(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            distribution, size = _parameters(name, args, kwargs)
            self._watcher.require_room(0 if size is None else math.prod(np.atleast_1d(size).tolist()))
            values = function(*args, **kwargs)
            is_watched = distribution and isinstance(values, np.ndarray) and "out" not in kwargs
            return self._watcher.of_numpy(values, distribution) if distribution and is_watched else values

        return draw

    def _generator(self, original: Any) -> Any:
        """A copy, so that the user's own generator stays where it is."""
        plain = copy.deepcopy(original)
        plain.random(self._watcher.seed % _MOST_SKIPPED)
        names = [name for name in (*_NORMAL, *_UNIFORM) if hasattr(plain, name)]
        methods = {name: staticmethod(self._draw(name, getattr(plain, name))) for name in names}
        bits = plain.bit_generator if isinstance(plain, _Generator) else plain._bit_generator
        return type("Watched", (type(plain),), methods)(bits)

    def of(self, value: Any) -> Any:
        """What stands in for a value, or None if it has nothing to do with NumPy's draws."""
        if type(value) in (_Generator, _RandomState):
            return self._generator(value)
        name, seed = _FUNCTIONS.get(id(value)), self._watcher.seed

        def seeded(given: Any = None, **named: Any) -> Any:
            return self._generator(value(named.get("seed", seed) if given is None else given))

        if name == "default_rng":
            return seeded
        if name == "RandomState":
            return _LikeRandomState("RandomState", (), {"__new__": lambda kind, *args, **named: seeded(*args, **named)})
        if name == "seed":
            return lambda *args, **kwargs: (value(*args, **kwargs), np.random.bytes(8 * (seed % _MOST_SKIPPED)))[0]
        return self._draw(name, value) if name else None


@contextmanager
def watching_numpy(make: object, watcher: Watcher) -> Iterator[None]:
    """Replaces the functions in `np.random`, and any of them or any generator that `make` has under its own names."""
    stand_ins = _StandIns(watcher)
    make = getattr(make, "func", make)
    with ExitStack() as undo:
        public = {name: getattr(np.random, name) for name in _FUNCTIONS.values()}
        own = getattr(make, "__globals__", {})
        for namespace, variables in ((vars(np.random), public), (own, dict(own))):
            for name, value in variables.items():
                if (stand_in := stand_ins.of(value)) is not None:
                    undo.callback(namespace.__setitem__, name, value)
                    namespace[name] = stand_in
        for cell in getattr(make, "__closure__", None) or ():
            with suppress(ValueError):  # a variable that is not assigned yet
                if (stand_in := stand_ins.of(cell.cell_contents)) is not None:
                    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    cell.cell_contents = stand_in
        yield
