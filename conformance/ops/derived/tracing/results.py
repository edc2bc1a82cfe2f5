"""Finds the tensors in what a function returned, and pairs a kernel's with its reference's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from conformance.core.errors import InputError

Path = tuple[int | str, ...]


def results_in(returned: Any, whose: str) -> dict[Path, torch.Tensor]:
    """Each tensor by its path, which has a number for a place in a tuple and a string for a key. None is left out."""
    return dict(_leaves(returned, (), whose))


def _leaves(value: Any, path: Path, whose: str) -> Iterator[tuple[Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)), whose)
    elif isinstance(value, tuple | list):
        for place, item in enumerate(value):
            yield from _leaves(item, (*path, place), whose)
    elif is_dataclass(value):
        yield from _leaves({field.name: getattr(value, field.name) for field in fields(value)}, path, whose)
    elif value is not None:
        where = f" at {spelled(path)}" if path else ""
        raise InputError(
            f"{whose} must be a tensor, or a tuple, list or dict of tensors, but it has a {type(value).__name__}{where}"
        )


def spelled(path: Path) -> str:
    return repr(path[0]) if len(path) == 1 else "".join(f"[{step!r}]" for step in path)


@dataclass(frozen=True)
class ResultName:
    """What a message calls one result: at the start of a sentence, and in the middle of one."""

    as_subject: str
    as_object: str

    def __str__(self) -> str:
        return self.as_subject

    @staticmethod
    def returned(paths: Sequence[Path]) -> list["ResultName"]:
        if len(paths) == 1:
            return [ResultName("Your kernel's result", "its result")]
        return [ResultName(f"Result {spelled(path)} of your kernel", f"result {spelled(path)}") for path in paths]

    @staticmethod
    def written(name: str) -> "ResultName":
        return ResultName(f"What your kernel writes to {name}", name)

    @staticmethod
    def gradient(name: str) -> "ResultName":
        return ResultName(f"The gradient of {name}", f"the gradient of {name}")


def paired(actual: Mapping[Path, torch.Tensor], expected: Sequence[Path]) -> list[torch.Tensor]:
    """The kernel's results in the order of the reference's. Those in dicts go by key, and the others by order.

    Raises InputError if they do not pair up.
    """
    has_keys = any(isinstance(step, str) for path in (*actual, *expected) for step in path)
    if has_keys and actual.keys() == set(expected):
        return [actual[path] for path in expected]
    is_lone_tensor = () in (*actual, *expected)
    if len(actual) == len(expected) and (is_lone_tensor or not has_keys):
        return list(actual.values())
    if has_keys:
        mine, theirs = (", ".join(spelled(path) or "a tensor" for path in paths) for paths in (actual, expected))
        raise InputError(f"the kernel's results are {mine}, but the reference's are {theirs}")
    raise InputError(f"the kernel gave {len(actual)} tensors, but the reference returns {len(expected)}")
