"""Runs trial calls in a child process, so that one which kills the CUDA context costs only that trial."""

import multiprocessing
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from conformance.core.errors import DeviceLost
from conformance.engine.call import require_live_device, synchronize

Trial = Callable[[str], object]

# Long enough to import torch and to compile a Triton kernel on a busy machine.
SECONDS = 240


def why_it_fails(trial: Trial, device: str) -> str | None:
    """Runs the trial in this process. Returns its error in one line, or None."""
    try:
        trial(device)
        synchronize(device)
    except Exception as error:  # libraries refuse with anything from OSError to AssertionError
        require_live_device(device, "a trial call")
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line[:200]}"
    return None


def why_it_fails_in_a_child(trial: Trial, device: str) -> str | None:
    """The same in a child process. One child serves all the trials, until one of them ends it."""
    _, connection = _child()
    try:
        connection.send((trial, device))
        if connection.poll(SECONDS):
            reason: str | None = connection.recv()
            return reason
        problem = f"did not return within {SECONDS} s"
    except (EOFError, ConnectionError):
        problem = "killed its process or its CUDA context"
    end_the_child()
    return f"a trial call {problem}"


def end_the_child() -> None:
    """It holds a CUDA context."""
    if _child.cache_info().currsize:
        process, _ = _child()
        process.kill()
        process.join()
        _child.cache_clear()


@cache
def _child() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(connection: Connection) -> None:
    try:
        while True:
            connection.send(why_it_fails(*connection.recv()))
    except (DeviceLost, EOFError):
        connection.close()
