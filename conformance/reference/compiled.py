"""Typed Numba decorators, and a way to spread a kernel over the cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Below this many operations a hand-off to another thread costs more than it saves.
_WORK_PER_THREAD = 1 << 19
# A strip of this many columns stays in the cache while it is transposed.
_STRIP = 128


def kernel(function: _Function) -> _Function:
    """Cached on disk where that can be written. A read-only or full disk costs only the time to compile again."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder for the cache
        compiled.enable_caching()
        compiled._cache.save_overload = partial(_unless_full, compiled._cache.save_overload)
    return cast(_Function, compiled)


def _unless_full(save: Callable[..., None], *arguments: object) -> None:
    with suppress(OSError):
        save(*arguments)


def inlined(function: _Function) -> _Function:
    return cast(_Function, numba.njit(inline="always")(function))


def _bitcast(_: Any, source: Any) -> Any:
    target = {numba.float32: numba.int32, numba.float64: numba.int64}
    target |= {word: real for real, word in target.items()}

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return target[source](source), generate


# Inside a kernel: a float's bits as a signed integer of the same width, or the reverse.
bitcast: Callable[[Any], Any] = numba.extending.intrinsic(_bitcast)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(thread_name_prefix=f"conformance-{process_id}")


def in_parallel(task: Callable[[slice], object], count: int, work: int) -> None:
    """Calls `task` on slices that cover `range(count)`.

    Plain threads, because Numba's own threading layers clash with torch's OpenMP and with fork.
    """
    threads = min(numba.config.NUMBA_NUM_THREADS, count, work // _WORK_PER_THREAD)
    if threads <= 1:
        task(slice(0, count))
        return
    first, *rest = (slice(*ends) for ends in pairwise(count * i // threads for i in range(threads + 1)))
    pending = [_pool(os.getpid()).submit(task, part) for part in rest]
    task(first)
    for future in pending:
        future.result()


def c_ordered(array: Array) -> Array:
    """As `np.ascontiguousarray`, which is several times slower on a large transposed matrix."""
    if array.ndim != 2 or array.size < _WORK_PER_THREAD or not 0 < array.strides[0] < array.strides[1]:
        return np.ascontiguousarray(array)
    copy = np.empty(array.shape, array.dtype)
    for left in range(0, array.shape[1], _STRIP):
        copy[:, left : left + _STRIP] = np.ascontiguousarray(array.T[left : left + _STRIP]).T
    return copy
