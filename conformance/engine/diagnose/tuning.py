"""Finds out whether a failure belongs to one configuration of an autotuned kernel, or to the tuner's trial runs."""

from collections.abc import Mapping

from conformance.engine.comparison import Observe
from conformance.engine.launch_log import LaunchLog
from conformance.engine.returned import CallFault
from conformance.engine.samples import Sample

# Each configuration has to be compiled, so only this many others are tried.
_OTHERS = 4


def _spelled(chosen: Mapping[str, str]) -> str:
    return " and ".join(f"{configuration} for {kernel}" for kernel, configuration in chosen.items())


def explanation(log: LaunchLog, sample: Sample, observe: Observe) -> str:
    """A sentence on the configuration with which this input fails. Empty if the kernel is not autotuned."""

    def passes(sample: Sample) -> bool:
        try:
            return not observe(sample).misses
        except CallFault:
            return False

    if passes(sample) or not log.latest.chosen:
        return ""
    chosen, count = log.latest.chosen, log.configurations
    if sample.conditions.trial_run and passes(sample.under(trial_run=False)):
        return (
            " It is wrong only after the trial runs that the autotuner makes in a first call, here of "
            f"{_spelled(chosen)}. List the tensors that it updates in restore_value or reset_to_zero."
        )
    spread = dict.fromkeys(count * step // _OTHERS for step in range(_OTHERS))
    for number in (number for number in spread if number != sample.conditions.configuration):
        if passes(sample.under(configuration=number)):
            other = log.latest.chosen
            differing = {kernel: own for kernel, own in chosen.items() if other.get(kernel) != own}
            right = " and ".join(other[kernel] for kernel in differing if kernel in other)
            return f" It is wrong with the autotune configuration {_spelled(differing)}, and right with {right}."
    return f" The autotune configuration was {_spelled(chosen)}, but others are wrong too."
