"""Other values for the weights and statistics that a module starts with.

A norm starts with ones and zeros, which a kernel can ignore or mix up unnoticed. Weights that are drawn at random show
such faults as they are, so only constant ones are changed.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import torch

from conformance.engine.samples import seeded
from conformance.ops.derived.arguments import CallArguments, root_of
from conformance.ops.derived.outside import Held, have_equal_values, reachable
from conformance.ops.derived.task import Task

_SPREAD = 0.5


def _constant_of(tensor: torch.Tensor) -> float | None:
    if not tensor.is_floating_point() or tensor.element_size() < 2 or not tensor.numel() or tensor.is_inference():
        return None
    low, high = map(float, tensor.detach().aminmax())
    return low if low == high and math.isfinite(low) else None


def _other_values(tensor: torch.Tensor, *key: object) -> torch.Tensor:
    """A variance stays positive. Every 16-bit type holds the values, so a twin of another type gets the same."""
    constant = _constant_of(tensor)
    normal = _SPREAD * torch.as_tensor(seeded(tuple(tensor.shape), constant, *key).standard_normal(tuple(tensor.shape)))
    values = constant * normal.exp() if constant else (normal * 128).round() / 128
    return values.bfloat16().to(tensor.device, tensor.dtype)


def with_other_weights(arguments: CallArguments, kept: Collection[str], seed: int) -> tuple[CallArguments, list[str]]:
    """For modules and parameters among the arguments.

    Equal weights stay equal, since one may be the kernel's copy of the other. One that equals a plain input
    stays as it is.
    """
    state = {id(tensor) for holder in arguments.objects.values() for tensor in holder.module_state}
    constants = {name: (tensor.shape, _constant_of(tensor)) for name, tensor in arguments.tensors.items()}
    is_a_buffer = {
        name: not isinstance(tensor, torch.nn.Parameter)
        for name, tensor in arguments.tensors.items()
        if constants[name][1] is not None and (id(tensor) in state or isinstance(tensor, torch.nn.Parameter))
    }
    of_weights = {constants[name] for name in is_a_buffer}
    of_others = {key for name, key in constants.items() if name not in is_a_buffer or {name, root_of(name)} & {*kept}}
    others = {
        name: _other_values(tensor, is_a_buffer[name], seed).requires_grad_(tensor.requires_grad)
        for name, tensor in arguments.tensors.items()
        if constants[name] in of_weights - of_others
    }
    return replace(arguments, tensors={**arguments.tensors, **others}), list(others)


def constant_weights(task: Task) -> list[Held]:
    """Of the modules that the reference uses without being passed them."""
    state = [held for held in task.weights_in_use if held.slot or isinstance(held.tensor, torch.nn.Parameter)]
    return [held for held in state if _constant_of(held.tensor) is not None]


def other_weights_outside(task: Task, kept: Collection[str], seed: int) -> dict[Held, torch.Tensor]:
    """For those that the kernel shares or has an equal twin of, unless it may have folded them into another tensor."""
    outside = task.setup.outside
    wanted = [held for held in constant_weights(task) if not {held.name, root_of(held.name)} & {*kept}]
    if not wanted:
        return {}
    known = [held for held in outside.of_the_reference if held.slot or held in task.weights_in_use]
    twins = {held: task.twin(held) for held in known}
    paired = {id(held.tensor) for held in (*known, *twins.values()) if held}
    # A kernel may have packed its weights in its first call, so it is searched again.
    unpaired = [held.tensor for held in reachable(outside.kernel) if id(held.tensor) not in paired]
    # A bias of zeros that the reference goes without holds nothing.
    own = [x.numel() for x in unpaired if not (isinstance(x, torch.nn.Parameter) and _constant_of(x) == 0)]

    def can_follow(held: Held) -> bool:
        twin = twins[held]
        is_known = have_equal_values(held.tensor, twin.tensor) if twin else outside.is_shared(held)
        return is_known and max(own, default=0) < held.tensor.numel()

    return {held: _other_values(held.tensor, held.name, seed) for held in wanted if can_follow(held)}
