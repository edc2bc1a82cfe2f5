"""The arguments of one call of any kernel: its tensors by name, and the structure around them as plain data."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import torch

from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.engine.harness import Uncheckable
from conformance.engine.samples import PLAIN, Layout, Operand
from conformance.ops.derived.tracing.isolation import address_of
from conformance.ops.derived.tracing.objects import Holder, is_plain_tensor, walk
from conformance.ops.derived.tracing.plain_run import may_overlap
from conformance.ops.derived.tracing.wide import format_for, storage_length, whole_storage


@dataclass(frozen=True)
class CallArguments:
    """The arguments of one call, taken apart into named tensors and the structure around them.

    `structure` is JSON, in which `{"tensor": name}` stands for one of `tensors`, and `{"view": ...}` for a part of one.
    `objects` has the values that JSON cannot hold, such as a module. A witness goes without them.
    """

    structure: Mapping[str, Any]
    tensors: Mapping[str, torch.Tensor]
    objects: Mapping[str, Holder]
    # The names of the tensors that lie in a module or in a tensor subclass.
    enclosed: Collection[str] = ()

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any], function: Callable[..., Any]) -> "CallArguments":
        """Each tensor is named for the parameter of `function` that gets it."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        objects: dict[str, Holder] = {}

        def plain(value: Any, name: str) -> Any:
            if is_plain_tensor(value):
                tensors.require_tensors(**{name: value})
                # A tensor that is passed twice stays one tensor.
                return {"tensor": found.setdefault(id(value), (name, value))[0]}
            if type(value) in (list, tuple):
                return {type(value).__name__: [plain(item, f"{name}[{i}]") for i, item in enumerate(value)]}
            if type(value) is dict and all(isinstance(key, str) for key in value):
                return {"dict": {key: plain(item, f"{name}[{key!r}]") for key, item in value.items()}}
            if isinstance(value, torch.dtype):
                return {"dtype": tensors.dtype_name(value)}
            if type(value) in (type(None), bool, int, float, str):
                return value
            objects[name] = Holder(value, name)
            return {"object": name, "parts": [plain(tensor, inner) for inner, tensor in objects[name].tensors]}

        names = positional_names(function, len(args))
        structure = {
            "args": list(map(plain, args, names)),
            "kwargs": {key: plain(kwargs[key], key) for key in kwargs},
            "names": names,
        }
        enclosed = {found[key][0] for holder in objects.values() for key in holder.enclosed}
        return CallArguments(structure, dict(found.values()), objects, enclosed)

    @property
    def asks_for_gradients(self) -> bool:
        """The parameters of a module require a gradient unasked, so they do not count."""
        return any(tensor.requires_grad for name, tensor in self.tensors.items() if name not in self.enclosed)

    def require_plain_leaves(self) -> None:
        for name, holder in self.objects.items():
            if wrapper := next((type(wrapper) for wrapper in holder.wrappers if wrapper.requires_grad), None):
                raise InputError(
                    f"{name} has a {wrapper.__name__} that requires a gradient, which cannot be judged. "
                    "Pass the plain tensor, and wrap it inside the kernel and the reference"
                )


def assembled(
    structure: Mapping[str, Any],
    by_name: Mapping[str, torch.Tensor],
    objects: Mapping[str, Holder],
    copies_all: bool = True,
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword arguments, around these tensors.

    Without `copies_all`, an object with no tensor in it is passed as it is.
    """

    def an_object(node: Mapping[str, Any]) -> Any:
        if node["object"] not in objects:
            raise Uncheckable(
                f"the argument {node['object']} is an object that a witness cannot store, so it has no call"
            )
        holder = objects[node["object"]]
        return holder.around(list(map(value, node["parts"]))) if copies_all or node["parts"] else holder.value

    def value(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "object" in node:
            return an_object(node)
        ((kind, content),) = node.items()
        if kind in ("list", "tuple"):
            return list(map(value, content)) if kind == "list" else tuple(map(value, content))
        if kind == "dict":
            return {key: value(item) for key, item in content.items()}
        if kind == "view":
            host, shape, strides, offset = content
            return by_name[host].as_strided(shape, strides, by_name[host].storage_offset() + offset)
        return tensors.torch_dtype(content) if kind == "dtype" else by_name[content]

    return list(map(value, structure["args"])), {key: value(node) for key, node in structure["kwargs"].items()}


def contents_of(structure: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors and the integers that assembled arguments hold now, by name. A call may assign others to them."""
    named = dict(zip(structure.get("names", ()), args, strict=False)) | dict(kwargs)
    return {
        name: part
        for root, value in named.items()
        for name, part, _ in walk(value, root, only_state=True)
        if is_plain_tensor(part) or type(part) in (int, bool)
    }


def root_of(name: str) -> str:
    """The argument that holds the tensor of this name."""
    return re.split(r"[.\[]", name)[0]


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a built-in function may have no signature
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{place}" for place in range(len(names), count))][:count]


def operand_of(tensor: torch.Tensor, device: str) -> Operand:
    """With the strides that the tensor has. One on the host stays there when the kernel runs on a GPU."""
    tensor = tensor.detach().resolve_conj()
    strides = None if tensor.stride() == PLAIN.strides(tuple(tensor.shape)) else tuple(tensor.stride())
    layout = Layout(given=strides, on_host=tensor.is_cpu and device != "cpu")
    if tensor.is_floating_point():
        return Operand(tensors.shared_bits(tensor), format_for(tensor.dtype), layout)
    return Operand(tensor.cpu().numpy(), None, layout)


def _like(storage: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _shared(inner: torch.Tensor, outer: torch.Tensor) -> int:
    """How many elements of `inner` are also those of `outer`, which lies in the same storage and has the same dtype."""
    if not may_overlap(inner, outer):
        return 0
    marks = torch.zeros(storage_length(outer), dtype=torch.bool, device=outer.device)
    _like(marks, outer).fill_(True)
    return int(_like(marks, inner).sum())


def _with_views(node: Any, views: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_with_views(item, views) for item in node]
    if not isinstance(node, dict):
        return node
    if isinstance(name := node.get("tensor"), str) and name in views:
        return {"view": views[name]}
    return {key: _with_views(item, views) for key, item in node.items()}


def without_overlaps(arguments: CallArguments) -> CallArguments:
    """An input that lies inside another becomes a view of that one, for the kernel and the reference alike.

    One that overlaps another in any other way, or gets a gradient of its own, is copied. The reference then sees the
    two apart too.
    """
    tensors = dict(arguments.tensors)
    hosts: dict[str, str] = {}
    for name, other in permutations(arguments.tensors, 2):
        inner, outer = tensors.get(name), tensors.get(other)
        if inner is None or outer is None or not inner.numel() or address_of(inner) != address_of(outer):
            continue
        can_be_a_view = inner.dtype == outer.dtype and not (inner.requires_grad or outer.requires_grad)
        if can_be_a_view and _shared(inner, outer) == inner.numel():
            hosts = {view: other if host == name else host for view, host in hosts.items()} | {name: other}
            del tensors[name]
    views = {}
    for name, host in hosts.items():
        inner = arguments.tensors[name]
        offset = inner.storage_offset() - tensors[host].storage_offset()
        views[name] = [host, list(inner.shape), list(inner.stride()), offset]
    for name, other in permutations(list(tensors), 2):
        inner, outer = tensors[name], tensors[other]
        if (
            inner.numel()
            and address_of(inner) == address_of(outer)
            and (inner.dtype != outer.dtype or _shared(inner, outer))
        ):
            tensors[name] = _like(whole_storage(inner).clone(), inner).requires_grad_(inner.requires_grad)
    structure = {**arguments.structure, "hosts": sorted(set(hosts.values()))}
    for part in ("args", "kwargs"):
        structure[part] = _with_views(structure[part], views)
    return replace(arguments, structure=structure, tensors=tensors)
