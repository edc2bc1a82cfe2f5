"""Calls the subject on a device, and checks everything about the call except the values."""

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.core.errors import DeviceLost, InputError, Unsupported
from conformance.core.formats import Format
from conformance.core.sizes import Shape, ceil_div
from conformance.engine.check import Check, Returned
from conformance.engine.comparison import Outputs
from conformance.engine.samples import Operand, Sample

Subject = Callable[..., Any]

# Fills what a kernel should neither read nor leave behind. As any float type it is finite and not small.
_JUNK = 0x55
# Junk follows every input, so that a read or a store past its end shows.
_GUARD_BYTES = 4096
# On a CPU a block this large comes as fresh pages, where a smaller one may be cut from freed memory.
_DIRTY_LIMIT = 1 << 30
# An input of this many bytes is summed, not copied, to see whether the subject changed it.
_COPY_LIMIT = 1 << 18
_SUMMED_BYTES = 4096


class SubjectFault(Exception):
    """The call itself went wrong. No expected failure excuses that."""

    def __init__(self, sample: Sample, what: str, details: str = "", crashed: bool = False) -> None:
        super().__init__(what)
        self.sample, self.what, self.details, self.crashed = sample, what, details, crashed


def materialise(operand: Operand, device: str, repeats: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """The tensor that the subject gets, and integer words that cover its whole storage."""
    bits, layout = operand.as_stored().bits, operand.layout
    if repeats > 1:
        axis = bits.ndim - 1 if layout.transposed else 0
        period = tensors.from_bits(bits.T if layout.transposed else bits, operand.dtype, device)
        words = torch.cat([tensors.words_of(period)] * repeats, axis)
        return (words.t() if layout.transposed else words).view(period.dtype), words
    strides = layout.strides(bits.shape)
    length = layout.offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(bits.shape, strides, strict=True))
    # torch's own storage, so that it is aligned as a user's tensors are.
    storage = torch.empty(length * bits.itemsize + _GUARD_BYTES, dtype=torch.uint8, device="cpu")
    raw = storage.numpy()
    raw[length * bits.itemsize if length == bits.size else 0 :] = _JUNK
    byte_strides = [stride * bits.itemsize for stride in strides]
    np.lib.stride_tricks.as_strided(raw.view(bits.dtype)[layout.offset :], bits.shape, byte_strides)[...] = bits
    flat = storage.to(device).view(tensors.torch_dtype(operand.dtype))
    return flat.as_strided(bits.shape, strides, layout.offset), tensors.words_of(flat)


def tiled_outline(check: Check, sample: Sample) -> Sample:
    """A sample with the shapes of the tiled input, and no memory behind it."""
    operands = {
        name: operand.with_bits(np.broadcast_to(operand.bits.flat[0], (rows * sample.repeats, *rest)))
        for name, operand in sample.operands.items()
        if name in check.tiled_operands and operand.shape
        for rows, *rest in [operand.shape]
    }
    return replace(sample.with_operands(**operands), repeats=1)


def size_in_bytes(returned: Returned) -> int:
    count = math.prod(returned.shape)
    return returned.fmt.size_in_bytes(count) if returned.fmt else count


def build_arguments(check: Check, sample: Sample, device: str) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    return {
        name: materialise(operand, device, sample.repeats if name in check.tiled_operands and operand.shape else 1)
        for name, operand in check.arguments(sample).items()
    }


def split_arguments(check: Check, sample: Sample, given: dict[str, torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
    by_keyword = {name: tensor for name, tensor in given.items() if name in check.keyword_operands}
    in_order = [tensor for name, tensor in given.items() if name not in by_keyword]
    return check.positional(in_order), check.keywords(sample) | by_keyword


def call_source(check: Check, sample: Sample) -> str:
    names: dict[str, Any] = {name: name for name in check.arguments(sample)}
    args, kwargs = split_arguments(check, sample, names)
    keywords = [f"{name}={name if name in names else repr(value)}" for name, value in kwargs.items()]
    return f"fn({', '.join([*map(str, args), *keywords])})"


@dataclass(frozen=True)
class Caller:
    check: Check
    subject: Subject
    device: str
    # The name of the first input of each shape, in the order of the calls, for telling a fault of a first call.
    first_of_shape: dict[Shape, str] = field(default_factory=dict)

    def __call__(self, sample: Sample) -> Outputs:
        return [tensors.bits_of(output) for output in self.launch(sample)]

    def launch(self, sample: Sample) -> list[torch.Tensor]:
        self.first_of_shape.setdefault(self.check.shape_of(sample), sample.name)
        built = build_arguments(self.check, sample, self.device)
        args, kwargs = split_arguments(self.check, sample, {name: pair[0] for name, pair in built.items()})
        expected = self.check.returns(tiled_outline(self.check, sample) if sample.repeats > 1 else sample)
        before = {name: _fingerprint(words) for name, (_, words) in built.items()}
        self._dirty_the_allocator(expected)
        try:
            with torch.cuda.device(self.device if self.device != "cpu" else -1):
                result = self.subject(*args, **kwargs)
                synchronize(self.device)
        except Unsupported:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
                problem = str(error).partition("\n")[0]
                call = call_source(self.check, sample)
                raise InputError(
                    f"the function does not take the call that this check makes, {call}: {problem}"
                ) from None
            require_live_device(self.device, f"{sample.name} ({sample})")
            if sample.repeats > 1 and is_out_of_memory(error):
                raise Unsupported(f"the subject ran out of memory on {sample}") from None
            summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
            details = "".join(traceback.format_exception(error, limit=-6)).rstrip()
            raise SubjectFault(sample, f"raised {summary}", details, crashed=True) from error
        for name, (_, words) in built.items():
            if before[name] != _fingerprint(words):
                raise SubjectFault(sample, f"changed its input {name}")
        return validated(sample, result, expected)

    def _dirty_the_allocator(self, expected: Sequence[Returned]) -> None:
        """Otherwise an output that the kernel never writes could still hold the last call's right answer."""
        sizes = [size for size in map(size_in_bytes, expected) if size < _DIRTY_LIMIT or self.device != "cpu"]
        junk = [torch.full((size,), _JUNK, dtype=torch.uint8, device=self.device) for size in sizes]
        junk.clear()


def _fingerprint(words: torch.Tensor) -> bytes:
    """The bytes, or for a large storage, the wrapping sum of each 4 KiB and the bytes left over."""
    flat = words.reshape(-1).view(torch.uint8)
    whole = flat.numel() // _SUMMED_BYTES * _SUMMED_BYTES if flat.numel() >= _COPY_LIMIT else 0
    pages = flat[:whole].view(torch.int64).view(-1, _SUMMED_BYTES // 8)
    # On the host NumPy is the quicker, since torch would wake its threads for each call.
    sums = pages.numpy().sum(1) if pages.is_cpu else pages.sum(1).cpu().numpy()
    return bytes(sums.tobytes() + flat[whole:].cpu().numpy().tobytes())


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch's allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def require_live_device(device: str, running: str) -> None:
    try:
        synchronize(device)
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        raise DeviceLost(f"{device} is in a sticky error state after {running}: {first_line}") from error


def _dtypes_of(fmt: Format | None) -> list[str]:
    if fmt is None or not hasattr(torch, fmt.dtype):
        return ["uint8"]
    return list(dict.fromkeys([fmt.dtype, "uint8"])) if fmt.narrow else [fmt.dtype]


def validated(sample: Sample, result: Any, expected: Sequence[Returned]) -> list[torch.Tensor]:
    outputs = list(result) if isinstance(result, tuple | list) and len(expected) > 1 else [result]
    if len(outputs) != len(expected) or not all(isinstance(each, torch.Tensor) for each in outputs):
        wanted = "a tensor" if len(expected) == 1 else f"the tensors ({', '.join(each.name for each in expected)})"
        raise SubjectFault(sample, f"returned {', '.join(type(each).__name__ for each in outputs)}, not {wanted}")
    return [_codes(sample, output, spec) for output, spec in zip(outputs, expected, strict=True)]


def _codes(sample: Sample, output: torch.Tensor, spec: Returned) -> torch.Tensor:
    """As integers, one code to each."""
    if reason := tensors.why_unreadable(output):
        raise SubjectFault(sample, f"returned {spec.name} that is {reason}")
    dtype, given_shape = str(output.dtype).removeprefix("torch."), list(output.shape)
    if dtype not in (dtypes := [spec.words] if spec.words else _dtypes_of(spec.fmt)):
        raise SubjectFault(sample, f"returned {spec.name} of dtype {dtype}, not {' or '.join(dtypes)}")
    strides = zip(given_shape, output.stride(), spec.strides or output.stride(), strict=False)
    if any(size > 1 and found != wanted for size, found, wanted in strides) and output.ndim == len(spec.shape):
        raise SubjectFault(sample, f"returned {spec.name} with strides {output.stride()}, not {spec.strides}")
    codes = tensors.words_of(output)
    if spec.spare_rows and codes.ndim == len(spec.shape) > 1:
        codes = codes[: spec.shape[0]]
    if spec.words:
        codes = codes.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        codes = codes.view(*given_shape[:-1], -1)
    packed = spec.fmt is not None and spec.fmt.packed
    if packed and codes.ndim:
        codes = _unpacked(codes, (spec.shape, *spec.other_shapes))
    if spec.fmt and spec.fmt.bits == 6 and bool((codes >> 6).any()):
        raise SubjectFault(sample, f"returned {spec.name} with bits set above the six of {spec.fmt.name}")
    if tuple(codes.shape) in (spec.shape, *spec.other_shapes):
        return codes
    if spec.any_shape and codes.numel() == math.prod(spec.shape):
        return codes.reshape(spec.shape)
    form = ", with two codes in each byte" if packed else ""
    raise SubjectFault(sample, f"returned {spec.name} of shape {given_shape}, not {list(spec.shape)}{form}")


def _unpacked(pairs: torch.Tensor, shapes: Sequence[Shape]) -> torch.Tensor:
    """Along the last axis, or the first where only that gives a right shape. Empty if neither does."""
    for shape, axis in product(shapes, (pairs.ndim - 1, 0)):
        if tuple(pairs.shape) == tuple(ceil_div(size, 2) if i == axis else size for i, size in enumerate(shape)):
            return torch.stack([pairs & 15, pairs >> 4], axis + 1).flatten(axis, axis + 1).narrow(axis, 0, shape[axis])
    return pairs.new_empty(0)
