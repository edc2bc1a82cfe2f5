"""Runs Hypothesis over a check's strategy."""

import json
import zlib
from contextlib import suppress
from random import Random

import hypothesis
from hypothesis.errors import Flaky, NoSuchExample

from conformance.core.errors import InputError
from conformance.engine.call import SKIPS, OutOfTime
from conformance.engine.check import Check, options_of
from conformance.engine.comparison import Observation, Observe
from conformance.engine.returned import CallFault
from conformance.engine.samples import Sample
from conformance.engine.tally import Tally

_EXAMPLES = {"quick": 10, "full": 100, "exhaustive": 100}


class _Abort(BaseException):
    """Carries an error past Hypothesis, which would take even a timeout for a failure and run it again."""


def seed_of(check: Check) -> int:
    return zlib.crc32(json.dumps([check.kind, options_of(check)], sort_keys=True).encode())


def smallest_failure(tally: Tally, observe: Observe, depth: str) -> Observation | None:
    """The examples that pass on the way are counted."""
    if (strategy := tally.check.inputs.generated()) is None:
        return None
    failures: list[Observation | CallFault] = []

    def fails(sample: Sample) -> bool:
        try:
            observation = observe(next(iter(tally.check.inputs.fitted(sample))))
        except CallFault as fault:
            failures.append(fault)
            return True
        except BaseException as error:
            raise _Abort(error) from None
        if observation.misses:
            failures.append(observation)
        elif not failures:
            tally.count(observation)
        return bool(observation.misses)

    try:
        with suppress(NoSuchExample, Flaky):
            hypothesis.find(strategy, fails, settings=_settings(depth), random=Random(seed_of(tally.check)))
    except _Abort as abort:
        if not (failures and isinstance(abort.args[0], (OutOfTime, InputError, *SKIPS))):
            raise abort.args[0] from None
    smallest = failures[-1] if failures else None
    if isinstance(smallest, CallFault):
        raise smallest
    return smallest


def _settings(depth: str) -> hypothesis.settings:
    """Set in full, so that neither a profile nor CI variables change what runs."""
    return hypothesis.settings(
        max_examples=_EXAMPLES[depth],
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
