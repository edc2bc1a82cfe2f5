"""Moves bit patterns between torch and NumPy. torch never rounds or decodes anything for us."""

import numpy as np
import torch

from conformance.core.errors import InputError
from conformance.core.formats import Format, format_of
from conformance.reference.compiled import Array
from conformance.reference.rounding import encode, values_of

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory with no subclass around it, which could make up other values when they are read."""
    if type(tensor) is torch.Tensor:
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.as_subclass(tensor, torch.Tensor)


def words_of(tensor: torch.Tensor) -> torch.Tensor:
    """An integer view, on which comparisons and copies keep every bit."""
    return as_plain(tensor).detach().resolve_neg().view(_WORDS[tensor.element_size()])


def bits_of(tensor: torch.Tensor) -> Array:
    """A C-ordered copy on the host, as unsigned integers."""
    bits = shared_bits(tensor)
    return bits.copy() if tensor.is_cpu else np.asarray(bits, order="C")


def shared_bits(tensor: torch.Tensor) -> Array:
    """As `bits_of`, but a tensor on the host is not copied, and keeps its strides."""
    return words_of(tensor).cpu().numpy().view(f"uint{8 * tensor.element_size()}")


def from_bits(bits: Array, dtype: str, device: str | torch.device = "cpu") -> torch.Tensor:
    words = np.asarray(bits, order="C").view("uint8" if bits.itemsize == 1 else f"int{8 * bits.itemsize}")
    return torch.from_numpy(words).to(device).view(torch_dtype(dtype))


def values(tensor: torch.Tensor) -> Array:
    return values_of(bits_of(tensor), format_of(tensor.dtype))


def from_values(array: Array, fmt: Format, device: str | torch.device = "cpu") -> torch.Tensor:
    """NaN gets the pattern that NVIDIA's hardware returns."""
    codes = encode(array, fmt)
    codes[np.isnan(array)] = fmt.code_for_nan
    return from_bits(codes, fmt.name, device)


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if reason := why_unreadable(tensor):
            raise InputError(f"{name} is {reason}")


def why_unreadable(tensor: torch.Tensor) -> str:
    """Empty for a tensor whose bits we can read."""
    if tensor.is_meta:
        return "a meta tensor, which holds no values"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantized tensor, not a dense one"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, which wraps other tensors; use the plain tensor inside it"
    return ""
