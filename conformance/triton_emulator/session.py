"""Switches the emulator on and off."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec

from conformance.core.errors import InputError
from conformance.triton_emulator.gpu import Gpu

_ADVICE = 'Emulating a GPU takes Triton 3.6 to 3.9: pip install "fp8-conformance[triton]"'


def why_unavailable() -> str:
    """Empty if the installed Triton can be used."""
    if find_spec("triton") is None:
        return f"Triton is not installed. {_ADVICE}"
    try:
        from conformance.triton_emulator import hooks

        hooks.require_known_hooks()
    except (ImportError, AttributeError) as error:
        version = getattr(sys.modules.get("triton"), "__version__", "as it is installed")
        return f"Triton {version} is not supported ({error}). {_ADVICE}"
    return ""


@contextmanager
def running_as(gpu: Gpu) -> Iterator[None]:
    if reason := why_unavailable():
        raise InputError(reason)
    from conformance.triton_emulator import hooks, torch_cuda, tuning

    with torch_cuda.seen_as(gpu), hooks.compiling_for(gpu), tuning.without_timing():
        yield


def configurations_in_turn() -> AbstractContextManager[object]:
    """The surroundings of a check, on a real GPU too. In them the check chooses each autotuner's configuration."""
    if "triton" not in sys.modules or why_unavailable():
        return nullcontext()
    from conformance.triton_emulator import tuning

    return tuning.without_timing()
