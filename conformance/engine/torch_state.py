"""Puts torch's global state back after an interrupt, which can strike between any change and its undoing."""

import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch.utils import _python_dispatch as dispatch

from conformance.core.errors import InputError, interrupt_behind
from conformance.core.private_torch import Private


@contextmanager
def torch_left_as_it_was() -> Iterator[None]:
    depths = None
    with suppress(InputError):  # the check itself does not need these
        depths = len(Private.FUNCTION_MODES()), len(Private.DISPATCH_MODES())
    # The flags with which torch notes that it is under a dispatch mode. dynamo compiles nothing while one is set.
    flags = {
        name: value for name, value in vars(dispatch).items() if name.startswith("_is_in_") and not callable(value)
    }
    frames = sys.modules.get("torch._dynamo.eval_frame")
    stance = getattr(frames, "_stance", None)
    records_gradients, random_state = torch.is_grad_enabled(), torch.get_rng_state()
    # While `make` runs, NumPy's functions are stood in for, and all generators are seeded.
    of_numpy, numpy_state, python_state = dict(vars(np.random)), np.random.get_state(), random.getstate()
    try:
        yield
    except BaseException as error:
        if not (interrupt := interrupt_behind(error)):
            raise
        _end_abandoned_contexts(interrupt)
        with suppress(InputError):  # it must not hide the interrupt
            _leave_modes(depths, stance)
        vars(dispatch).update(flags)
        if tell_dynamo := getattr(dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
            tell_dynamo(flags["_is_in_any_mode_without_ignore_compile_internals"])
        torch.set_grad_enabled(records_gradients)
        torch.set_rng_state(random_state)
        vars(np.random).update(of_numpy)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        raise interrupt from None


def _leave_modes(depths: tuple[int, int] | None, stance: object) -> None:
    while depths and len(Private.FUNCTION_MODES()) > depths[0]:
        Private.POP_FUNCTION_MODE()
    while depths and len(Private.DISPATCH_MODES()) > depths[1]:
        Private.POP_DISPATCH_MODE()
    if "torch._dynamo.eval_frame" in sys.modules:
        Private.SET_STANCE(stance or Private.STANCE())


def _end_abandoned_contexts(interrupt: KeyboardInterrupt) -> None:
    """A generator or an ExitStack that was left halfway would undo its changes never, or only when it is freed."""
    for frame, _ in reversed(list(traceback.walk_tb(interrupt.__traceback__))):
        manager = frame.f_locals.get("self") if frame.f_globals.get("__name__") == "contextlib" else None
        with suppress(Exception):
            getattr(manager, "gen", manager).close()  # type: ignore[union-attr]
