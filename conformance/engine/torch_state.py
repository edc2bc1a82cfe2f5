"""Puts torch's global state back after an interrupt, which can strike between any change and its undoing."""

import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode
from torch.utils import _python_dispatch as dispatch

from conformance.core.errors import interrupt_behind


@contextmanager
def torch_left_as_it_was() -> Iterator[None]:
    function_modes = len(_get_current_function_mode_stack())
    dispatch_modes = len(dispatch._get_current_dispatch_mode_stack())
    # The flags with which torch notes that it is under a dispatch mode. dynamo compiles nothing while one is set.
    flags = {
        name: value for name, value in vars(dispatch).items() if name.startswith("_is_in_") and not callable(value)
    }
    frames = sys.modules.get("torch._dynamo.eval_frame")
    stance = frames._stance if frames else None
    records_gradients, random_state = torch.is_grad_enabled(), torch.get_rng_state()
    # While `make` runs, NumPy's functions are stood in for, and all generators are seeded.
    of_numpy, numpy_state, python_state = dict(vars(np.random)), np.random.get_state(), random.getstate()
    try:
        yield
    except BaseException as error:
        if not (interrupt := interrupt_behind(error)):
            raise
        _end_abandoned_contexts(interrupt)
        while len(_get_current_function_mode_stack()) > function_modes:
            _pop_mode()
        while len(dispatch._get_current_dispatch_mode_stack()) > dispatch_modes:
            dispatch._pop_mode()
        vars(dispatch).update(flags)
        if tell_dynamo := getattr(dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
            tell_dynamo(flags["_is_in_any_mode_without_ignore_compile_internals"])
        if frames := sys.modules.get("torch._dynamo.eval_frame"):
            frames._set_stance(stance or frames.DynamoStance())
        torch.set_grad_enabled(records_gradients)
        torch.set_rng_state(random_state)
        vars(np.random).update(of_numpy)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        raise interrupt from None


def _end_abandoned_contexts(interrupt: KeyboardInterrupt) -> None:
    """A generator or an ExitStack that was left halfway would undo its changes never, or only when it is freed."""
    for frame, _ in reversed(list(traceback.walk_tb(interrupt.__traceback__))):
        manager = frame.f_locals.get("self") if frame.f_globals.get("__name__") == "contextlib" else None
        with suppress(Exception):
            getattr(manager, "gen", manager).close()  # type: ignore[union-attr]
