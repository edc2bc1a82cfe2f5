"""What the steps of a kernel are built for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from conformance.triton_emulator.frames import Step
from conformance.triton_emulator.gpu import Gpu
from conformance.triton_emulator.ir import Operation, Place


@dataclass(frozen=True)
class Target:
    """`instructions` has what the compiler made of each dot, by its place. `used` has the values that are read."""

    gpu: Gpu
    instructions: Mapping[tuple[Place, ...], Operation]
    used: frozenset[str]


Builder = Callable[[Operation, Target], Step]
