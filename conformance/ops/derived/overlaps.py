"""Inputs that share memory, as when `out` is a part of `x`. A kernel gets each of its inputs in memory of its own."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any

import torch

from conformance.ops.derived.arguments import Arguments
from conformance.ops.derived.isolation import address_of
from conformance.ops.derived.rehearsal import may_overlap
from conformance.ops.derived.wide import storage_length, whole_storage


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


def without_overlaps(arguments: Arguments) -> Arguments:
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
