"""Tensors with guard bytes on both sides, which show a read or a write outside the tensor."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from conformance.arguments import tensors
from conformance.core.formats import Format
from conformance.core.launches import OWN_BYTES
from conformance.core.private_torch import Private
from conformance.core.sizes import Shape
from conformance.engine.returned import Returned
from conformance.engine.samples import Layout, Operand
from conformance.reference.compiled import Array, kernel

# A tensor is aligned as torch's allocator would align it.
_ALIGNMENT = 512
_GUARD_BYTES = 16 * _ALIGNMENT
# As any float type, the first is finite and not small. The second is NaN in all but the fnuz types.
FINITE_BYTE, NAN_BYTE = 0x55, 0xFF
# Fresh memory holds this beside finite guards, so that an output never written differs from one read out of bounds.
JUNK_BYTE = 0x44
# The rows of a strided `out=` are this many entries further apart, which keeps them aligned for vector stores.
_OUT_PADDING = 16
# A guarded allocation stays alive until the call ends, so a kernel's temporaries are guarded only up to this total.
_MOST_GUARDED_BYTES = 1 << 30
# An input of this many bytes is summed page by page, not copied, to see whether the kernel changed it.
_COPY_LIMIT, _PAGE_BYTES = 1 << 16, 4096

_UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_ZEROED = {torch.zeros, torch.zeros_like, torch.Tensor.new_zeros}


def junk_beside(filler: int) -> int:
    """The byte in uninitialised memory, when the guards hold `filler`."""
    return JUNK_BYTE if filler == FINITE_BYTE else filler


def nan_byte(fmt: Format | None) -> int:
    return fmt.nan_code if fmt and fmt.specials == "fnuz" else NAN_BYTE


@dataclass(frozen=True)
class Guarded:
    """A tensor, and the bytes of the whole allocation that it lies in. The guards hold `filler`.

    So do the gaps between its elements, unless `with_gaps` has a copy of the memory as it was made.
    """

    tensor: torch.Tensor
    memory: torch.Tensor
    filler: int
    with_gaps: torch.Tensor | None = None

    @staticmethod
    def inside(
        memory: torch.Tensor, filler: int, dtype: torch.dtype, shape: Sequence[int], strides: Shape, offset: int = 0
    ) -> "Guarded":
        # The tensor's own storage starts after the first guard, so its storage offset is that of a plain tensor.
        storage = memory.untyped_storage()[_GUARD_BYTES:]
        setattr(storage, OWN_BYTES, len(memory) - 2 * _GUARD_BYTES)
        tensor = memory.new_empty(0, dtype=dtype).set_(storage, offset, tuple(shape), strides)
        return Guarded(tensor, memory, filler)

    @staticmethod
    def filled(filler: int, dtype: torch.dtype, shape: Sequence[int], strides: Shape, device: Any) -> "Guarded":
        size = _span(shape, strides) * dtype.itemsize + 2 * _GUARD_BYTES
        memory = torch.full((size,), filler, dtype=torch.uint8, device=device)
        return Guarded.inside(memory, filler, dtype, shape, strides)

    def away_from(self, addresses: Collection[int]) -> "Guarded":
        """A copy whose tensor starts at none of these addresses."""
        tensor, size = self.tensor, len(self.memory)
        room = self.memory.new_empty(size + _ALIGNMENT * (len(addresses) + 1))
        start = room.data_ptr() + tensor.data_ptr() - self.memory.data_ptr()
        shift = next(shift for shift in range(0, len(room), _ALIGNMENT) if start + shift not in addresses)
        memory = room.new_empty(0).set_(room.untyped_storage()[shift : shift + size]).copy_(self.memory)
        geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return replace(Guarded.inside(memory, self.filler, tensor.dtype, *geometry), with_gaps=self.with_gaps)

    def holds(self, tensor: torch.Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.memory.data_ptr() < len(self.memory)

    def stray_writes(self) -> str:
        """Says where the guards were written, such as "up to 2 bytes past the end of". Empty if they were not."""
        guards = torch.stack([self.memory[:_GUARD_BYTES], self.memory[-_GUARD_BYTES:]])
        before, after = guards.cpu().numpy() != self.filler
        if after.any():
            return f"up to {np.flatnonzero(after)[-1] + 1:,} bytes past the end of"
        return f"up to {_GUARD_BYTES - before.argmax():,} bytes before the start of" if before.any() else ""

    def wrote_between_rows(self) -> bool:
        """Whether any byte that belongs to no element has changed."""
        tensor = self.tensor
        if tensor.is_contiguous() or tensor.is_complex() or 0 in tensor.stride():
            return False
        expected = torch.full_like(self.memory, self.filler) if self.with_gaps is None else self.with_gaps.clone()
        geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        tensors.words_of(Guarded.inside(expected, self.filler, tensor.dtype, *geometry).tensor).copy_(
            tensors.words_of(tensor)
        )
        return not torch.equal(expected, self.memory)


def fingerprints(allocations: Sequence[Guarded]) -> list[bytes]:
    """For each, its bytes, or if it is large, the wrapping sum of each page and the bytes left over."""
    on_a_gpu = [each.memory for each in allocations if not each.memory.is_cpu]
    fetched = iter(in_one_transfer(on_a_gpu) if on_a_gpu else ())
    return [_on_the_host(each.memory.numpy()) if each.memory.is_cpu else next(fetched) for each in allocations]


def _summed_bytes(size: int) -> int:
    return size // _PAGE_BYTES * _PAGE_BYTES if size >= _COPY_LIMIT else 0


def _on_the_host(memory: Array) -> bytes:
    whole = _summed_bytes(len(memory))
    sums = _page_sums(memory[:whole].view(np.int64).reshape(-1, _PAGE_BYTES // 8)).tobytes() if whole else b""
    return sums + memory[whole:].tobytes()


@kernel
def _page_sums(pages: Array) -> Array:
    sums = np.empty(len(pages), np.int64)
    for i in range(len(pages)):
        total = 0
        for j in range(pages.shape[1]):
            total += pages[i, j]
        sums[i] = total
    return sums


def in_one_transfer(memories: Sequence[torch.Tensor]) -> list[bytes]:
    """The same fingerprints, worked out on the device. Each transfer from a GPU waits for it, so there is only one."""
    pieces = []
    for memory in memories:
        whole = _summed_bytes(len(memory))
        sums = memory[:whole].view(torch.int64).view(whole // _PAGE_BYTES, _PAGE_BYTES // 8).sum(1)
        pieces += [sums.view(torch.uint8), memory[whole:]]
    joined, ends = torch.cat(pieces).cpu().numpy(), np.cumsum([len(piece) for piece in pieces])[1::2]
    return [part.tobytes() for part in np.split(joined, ends[:-1])]


def _span(shape: Sequence[int], strides: Shape) -> int:
    """How many entries lie from the first element to the last."""
    if not math.prod(shape):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def guarded_input(operand: Operand, device: str, nan_guards: bool) -> Guarded:
    """The operand as a tensor in its layout. Any gaps between floats hold the same bytes as the guards."""
    stored, layout = operand.as_stored(), operand.layout
    filler = nan_byte(operand.fmt) if nan_guards else FINITE_BYTE
    shape, size = stored.shape, math.prod(stored.shape)
    strides = layout.strides(shape)
    # A kernel that ignores a stride of 0 must still read our own memory.
    length = layout.offset + max(_span(shape, strides), size)
    # torch allocates it, so that it is aligned as a user's tensors are.
    memory = torch.empty(length * stored.code_type.itemsize + 2 * _GUARD_BYTES, dtype=torch.uint8, device="cpu")
    raw = memory.numpy()
    start = raw[_GUARD_BYTES:].view(stored.code_type)[layout.offset :]
    if length == size + layout.offset and not layout.broadcast and layout.given is None:
        raw[: len(raw) - start.nbytes] = raw[-_GUARD_BYTES:] = filler
    else:
        raw[:] = filler
    # Integers may be indices. A kernel that ignores their strides must get wrong values, and not a wild address.
    has_valid_gaps = operand.fmt is None and size > 0 and length > size + layout.offset
    if has_valid_gaps:
        start[: length - layout.offset] = np.resize(np.roll(stored.bits, 1), length - layout.offset)
    stored.write_into(start)
    dtype = tensors.torch_dtype(operand.dtype)
    memory = memory if layout.on_host or device == "cpu" else memory.to(device)
    guarded = Guarded.inside(memory, filler, dtype, shape, strides, layout.offset)
    return replace(guarded, with_gaps=memory.clone()) if has_valid_gaps else guarded


def read_without_strides(operand: Operand, nan_guards: bool, assumed: Layout) -> Operand:
    """What a kernel sees that takes an input to have the `assumed` layout."""
    if operand.fmt and operand.fmt.packed:
        return operand
    tensor = tensors.words_of(guarded_input(operand, "cpu", nan_guards).tensor)
    return operand.with_bits(tensors.bits_of(tensor.as_strided(operand.shape, assumed.strides(operand.shape))))


def tiled_input(operand: Operand, device: str, repeats: int) -> Guarded:
    """The operand with its rows repeated. It is built on the device, since it may take gigabytes."""
    bits, layout = operand.as_stored().bits, Layout(operand.layout.transposed, batched=operand.layout.batched)
    period = tensors.from_bits(bits, operand.dtype, device)
    shape = (len(bits) * repeats, *bits.shape[1:])
    whole = Guarded.filled(FINITE_BYTE, period.dtype, shape, layout.strides(shape), device)
    tensors.words_of(whole.tensor).unflatten(0, (repeats, len(bits))).copy_(tensors.words_of(period))
    return whole


def guarded_output(spec: Returned, device: str, strided: bool) -> Guarded:
    """A buffer of NaN to pass as `out=`."""
    shape = spec.stored_shape
    padding = _OUT_PADDING if strided and not spec.any_shape else 0
    strides = spec.strides or Layout(pad=padding).strides(shape)
    return Guarded.filled(nan_byte(spec.fmt), tensors.torch_dtype(spec.dtypes[0]), shape, strides, device)


class GuardedAllocations(TorchFunctionMode):
    """Puts guards around the tensors that a kernel allocates from Python, and junk into the uninitialised ones.

    It is a function mode because dynamo runs a compiled function eagerly under a dispatch mode.
    """

    def __init__(self, filler: int) -> None:
        super().__init__()
        self.filler, self.bytes_left = filler, _MOST_GUARDED_BYTES
        self.allocations: list[tuple[Guarded, Shape]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or not (func in _UNINITIALISED or func in _ZEROED):
            return result
        if kwargs.get("out") is not None or kwargs.get("pin_memory") or not self._can_guard(result):
            return result
        self.bytes_left -= result.nbytes + 2 * _GUARD_BYTES
        guarded = Guarded.filled(self.filler, result.dtype, result.shape, result.stride(), result.device)
        inside = 0 if func in _ZEROED else junk_beside(self.filler)
        if inside != self.filler:
            guarded.memory[_GUARD_BYTES:-_GUARD_BYTES] = inside
        self.allocations.append((guarded, tuple(result.shape)))
        return guarded.tensor

    def _can_guard(self, tensor: torch.Tensor) -> bool:
        """An empty tensor is usually about to be resized, and junk is no valid bool."""
        if type(tensor) is not torch.Tensor or tensors.why_unreadable(tensor) or tensor.requires_grad:
            return False
        if tensor.dtype == torch.bool or Private.IS_UNDER_VMAP(tensor):
            return False
        return 0 < tensor.nbytes <= self.bytes_left

    def stray_writes(self) -> str:
        """Says which allocation was overrun, and by how much. Empty if none was."""
        for guarded, shape in self.allocations:
            was_resized = guarded.tensor.numel() > math.prod(shape)
            if not was_resized and (where := guarded.stray_writes()):
                dtype = str(guarded.tensor.dtype).removeprefix("torch.")
                return f"{where} the {dtype} tensor of shape {list(shape)} that it allocated"
        return ""
