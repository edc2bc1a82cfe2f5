"""Errors that are about the request, not about the kernel's numerics."""

import difflib
from collections.abc import Iterable
from unittest import SkipTest

# A word that shares less than this with the nearest valid one gets no suggestion.
_SIMILAR = 0.6


class InputError(ValueError):
    """A bad argument or file. The message names the cause."""


class Unsupported(SkipTest):
    """The check cannot run on this machine. pytest and unittest show a skip, and the report says "unsupported"."""


class BrokenLibrary(Exception):
    """A library is installed, but importing it fails. Unlike one that is absent, that makes its cases red."""


class ConformanceWarning(UserWarning):
    """A check passed, but was cut short or needed an exception. The message is also in `verdict.warnings`."""


class DeviceLost(BaseException):
    """CUDA is in a sticky error state.

    Not an `Exception`, so that neither Hypothesis nor a shrinker goes on calling the dead device.
    """


def interrupt_behind(error: BaseException | None) -> KeyboardInterrupt | None:
    """Ctrl-C in the midst of torch's own bookkeeping can end in another error, for which nobody is to blame."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error


def raise_any_interrupt(error: BaseException) -> None:
    if interrupt := interrupt_behind(error):
        raise interrupt from None


def unknown(kind: str, word: object, valid: Iterable[str]) -> str:
    """A message for a word that is not in a closed vocabulary, naming the nearest one that is."""
    nearest = difflib.get_close_matches(str(word).lower(), list(valid), n=1, cutoff=_SIMILAR)
    return f"unknown {kind} {word!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


def one_of(kind: str, word: str, valid: Iterable[str]) -> str:
    choices = list(valid)
    if word not in choices:
        raise InputError(f"{unknown(kind, word, choices)} (one of {', '.join(choices)})")
    return word
