"""A kernel's results as the plain arrays that the engine passes around and a witness stores."""

from collections.abc import Sequence

import torch

from conformance.arguments import tensors
from conformance.engine.comparison import Outputs
from conformance.engine.samples import Operand
from conformance.ops.derived.tracing.wide import format_for
from conformance.reference.compiled import Array

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
# Stands for a gradient that a kernel did not return. No gradient has this dtype.
MISSING = torch.zeros(1, dtype=torch.uint32, device="cpu")


def is_missing(result: torch.Tensor) -> bool:
    return result.dtype == MISSING.dtype and result.shape == MISSING.shape


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_words(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each result as integer codes, and then the names of their dtypes as text, since the kernel chooses those."""
    real = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]
    names = ",".join(dtype_name(result.dtype) for result in real).encode()
    return [*map(tensors.words_of, real), torch.tensor(list(names), dtype=torch.uint8, device="cpu")]


def as_results(outputs: Outputs) -> list[torch.Tensor]:
    """The reverse of `as_words`, on the host."""
    *arrays, names = outputs
    return [tensors.from_bits(*pair) for pair in zip(arrays, names.tobytes().decode().split(","), strict=True)]


def operand_of(result: torch.Tensor) -> Operand:
    """For a listing of wrong values."""
    result = torch.atleast_1d(result)
    if result.is_floating_point():
        return Operand(tensors.shared_bits(result), format_for(result.dtype))
    return Operand(result.cpu().numpy(), None)


def on_host(values: torch.Tensor) -> Array:
    return values.cpu().numpy()
