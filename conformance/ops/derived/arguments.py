"""The arguments of one call of any kernel: its tensors by name, and the structure around them as plain data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.engine.samples import Layout, Operand
from conformance.ops.derived.wide import format_for


@dataclass(frozen=True)
class Arguments:
    """`structure` is JSON, in which `{"tensor": name}` stands for one of `tensors`, and `{"view": ...}` for a part.

    `objects` has the values that JSON cannot hold, such as a module. A witness goes without them.
    """

    structure: Mapping[str, Any]
    tensors: Mapping[str, torch.Tensor]
    objects: Mapping[str, Any]

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any], function: Callable[..., Any]) -> "Arguments":
        """Each tensor is named for the parameter of `function` that gets it."""
        found: dict[str, torch.Tensor] = {}
        objects: dict[str, Any] = {}

        def plain(value: Any, name: str) -> Any:
            if isinstance(value, torch.Tensor):
                tensors.require_tensors(**{name: value})
                # A tensor that is passed twice stays one tensor.
                name = next((other for other, tensor in found.items() if tensor is value), name)
                found[name] = value
                return {"tensor": name}
            if type(value) in (list, tuple):
                return {type(value).__name__: [plain(item, f"{name}[{i}]") for i, item in enumerate(value)]}
            if type(value) is dict and all(isinstance(key, str) for key in value):
                return {"dict": {key: plain(item, f"{name}[{key!r}]") for key, item in value.items()}}
            if isinstance(value, torch.dtype):
                return {"dtype": str(value).removeprefix("torch.")}
            if type(value) in (type(None), bool, int, float, str):
                return value
            objects[name] = value
            return {"object": name}

        names = positional_names(function, len(args))
        structure = {"args": list(map(plain, args, names)), "kwargs": {key: plain(kwargs[key], key) for key in kwargs}}
        return Arguments(structure, found, objects)


def assembled(
    structure: Mapping[str, Any], by_name: Mapping[str, torch.Tensor], objects: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword arguments, around these tensors."""

    def value(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("list", "tuple"):
            return list(map(value, content)) if kind == "list" else tuple(map(value, content))
        if kind == "dict":
            return {key: value(item) for key, item in content.items()}
        if kind == "view":
            host, shape, strides, offset = content
            return by_name[host].as_strided(shape, strides, by_name[host].storage_offset() + offset)
        if kind == "object" and content not in objects:
            raise InputError(f"the argument {content} is an object that a witness cannot store, so it has no call")
        return tensors.torch_dtype(content) if kind == "dtype" else (by_name if kind == "tensor" else objects)[content]

    return list(map(value, structure["args"])), {key: value(node) for key, node in structure["kwargs"].items()}


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a built-in function may have no signature
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{place}" for place in range(len(names), count))][:count]


def operand_of(tensor: torch.Tensor, device: str) -> Operand:
    """With the strides that the tensor has. One on the host stays there when the kernel runs on a GPU."""
    tensor = tensor.detach().resolve_conj()
    strides = None if tensor.is_contiguous() else tuple(tensor.stride())
    layout = Layout(given=strides, on_host=tensor.is_cpu and device != "cpu")
    if tensor.is_floating_point():
        return Operand(tensors.shared_bits(tensor), format_for(tensor.dtype), layout)
    return Operand(tensor.cpu().numpy(), None, layout)
