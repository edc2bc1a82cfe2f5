"""Runs an autotuned kernel with the configuration that a check asks for, in place of timing them all."""

from contextlib import AbstractContextManager
from typing import Any

from conformance.core.launches import Watch, watch_in_force
from conformance.triton_emulator import hooks


def _run(tuner: hooks.Tuner) -> Any:
    """A configuration that does not fit the GPU gives way to the next, since Triton would never choose it."""
    __tracebackhide__ = True
    watch, configurations = watch_in_force() or Watch(), tuner.configurations()
    if len(configurations) == 1:
        return tuner.run(configurations[0])
    names = watch.offered[tuner.title] = tuple(map(tuner.spelled, configurations))
    for turn in range(len(names)):
        number = (watch.configuration + turn) % len(names)
        watch.chosen[tuner.title] = names[number]
        try:
            if watch.trial_run:
                tuner.trial_run(configurations[number])
            return tuner.run(configurations[number])
        except hooks.UNFIT:
            watch.unfit.add((tuner.title, names[number]))
            if turn == len(names) - 1:
                raise
    return None


def without_timing() -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = hooks.tuning_by(_run)
    return context
