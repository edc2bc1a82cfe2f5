"""What a kernel must return, and the test of whether its result has that form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from conformance.arguments import tensors
from conformance.core.formats import Format
from conformance.core.sizes import Shape, ceil_div
from conformance.engine.samples import Sample


class CallFault(Exception):
    """The call itself went wrong, whatever values it gave. No expected failure excuses that.

    `what` is a phrase such as "changed its input x". `error` is what the kernel raised, if it did.
    """

    def __init__(self, sample: Sample, what: str, details: str = "", error: BaseException | None = None) -> None:
        super().__init__(what)
        self.sample, self.what, self.details, self.error = sample, what, details, error


class NotTensors(CallFault):
    """The function returned something other than the tensors that the check takes."""


@dataclass(frozen=True)
class Returned:
    """One tensor that the kernel must return. Codes of a narrow format may also come as uint8.

    `other_shapes` are right too, and reach the check as they came. With `spare_rows` more rows may follow, which are
    not judged. `words` names an integer dtype that the tensor may have in place of `fmt`'s, whose bytes are the codes.
    """

    name: str
    fmt: Format | None
    shape: Shape
    strides: Shape | None = None
    any_shape: bool = False
    other_shapes: tuple[Shape, ...] = ()
    spare_rows: bool = False
    words: str = ""

    @property
    def size_in_bytes(self) -> int:
        count = math.prod(self.shape)
        return self.fmt.size_in_bytes(count) if self.fmt else count

    @property
    def dtypes(self) -> list[str]:
        """The names of the torch dtypes that the tensor may have, the usual one first."""
        if self.words:
            return [self.words]
        if self.fmt is None or not hasattr(torch, self.fmt.dtype):
            return ["uint8"]
        return list(dict.fromkeys([self.fmt.dtype, "uint8"])) if self.fmt.narrow else [self.fmt.dtype]

    @property
    def stored_shape(self) -> Shape:
        """The shape of the tensor, where each of its entries holds several codes."""
        codes_per_entry = 2 if self.fmt and self.fmt.packed else 1
        if self.words:
            codes_per_entry = tensors.torch_dtype(self.words).itemsize
        return (*self.shape[:-1], ceil_div(self.shape[-1], codes_per_entry))


def validated(sample: Sample, result: Any, expected: Sequence[Returned]) -> list[torch.Tensor]:
    """The kernel's tensors as integer codes. Raises CallFault unless each has the expected dtype, shape and strides."""
    outputs = list(result) if isinstance(result, tuple | list) and len(expected) > 1 else [result]
    if len(outputs) != len(expected) or not all(isinstance(each, torch.Tensor) for each in outputs):
        wanted = "a tensor" if len(expected) == 1 else f"the tensors ({', '.join(each.name for each in expected)})"
        raise NotTensors(sample, f"returned {', '.join(type(each).__name__ for each in outputs)}, not {wanted}")
    if not math.prod(expected[0].shape):
        # Beside an empty result, a scale for the whole tensor may be there or not.
        return [_codes(sample, outputs[0], expected[0])]
    return [_codes(sample, output, spec) for output, spec in zip(outputs, expected, strict=True)]


def _require_dtype_and_strides(sample: Sample, output: torch.Tensor, spec: Returned) -> None:
    if reason := tensors.why_unreadable(output):
        raise CallFault(sample, f"returned {spec.name} that is {reason}")
    dtype = str(output.dtype).removeprefix("torch.")
    if dtype not in spec.dtypes:
        raise CallFault(sample, f"returned {spec.name} of dtype {dtype}, not {' or '.join(spec.dtypes)}")
    strides = zip(output.shape, output.stride(), spec.strides or output.stride(), strict=False)
    if any(size > 1 and found != wanted for size, found, wanted in strides) and output.ndim == len(spec.shape):
        raise CallFault(sample, f"returned {spec.name} with strides {output.stride()}, not {spec.strides}")


def _codes(sample: Sample, output: torch.Tensor, spec: Returned) -> torch.Tensor:
    """The output as integers, with one code in each."""
    _require_dtype_and_strides(sample, output, spec)
    codes, given_shape = tensors.words_of(output), list(output.shape)
    if not codes.numel() and not math.prod(spec.shape):
        return codes
    if spec.spare_rows and codes.ndim == len(spec.shape) > 1:
        codes = codes[: spec.shape[0]]
    if spec.words:
        codes = codes.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        codes = codes.view(*given_shape[:-1], -1)
    packed = spec.fmt is not None and spec.fmt.packed
    if packed and codes.ndim:
        codes = _unpacked(codes, (spec.shape, *spec.other_shapes))
    if spec.fmt and spec.fmt.bits == 6 and bool((codes >> 6).any()):
        raise CallFault(sample, f"returned {spec.name} with bits set above the six of {spec.fmt.name}")
    if tuple(codes.shape) in (spec.shape, *spec.other_shapes):
        return codes
    if spec.any_shape and codes.numel() == math.prod(spec.shape):
        return codes.reshape(spec.shape)
    form = ", with two codes in each byte" if packed else ""
    raise CallFault(sample, f"returned {spec.name} of shape {given_shape}, not {list(spec.shape)}{form}")


def _unpacked(pairs: torch.Tensor, shapes: Sequence[Shape]) -> torch.Tensor:
    """Along the last axis, or the first where only that gives a right shape. Empty if neither does."""
    for shape, axis in product(shapes, (pairs.ndim - 1, 0)):
        if tuple(pairs.shape) == tuple(ceil_div(size, 2) if i == axis else size for i, size in enumerate(shape)):
            return torch.stack([pairs & 15, pairs >> 4], axis + 1).flatten(axis, axis + 1).narrow(axis, 0, shape[axis])
    return pairs.new_empty(0)
