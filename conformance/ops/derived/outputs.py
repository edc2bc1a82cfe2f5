"""A kernel's results as the plain arrays that the engine passes around and a witness stores."""

from collections.abc import Sequence

import torch

from conformance.arguments import tensors
from conformance.engine.comparison import Outputs, TypedOutputs
from conformance.engine.samples import Operand
from conformance.ops.derived.tracing.wide import format_for
from conformance.reference.compiled import Array

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def as_real(result: torch.Tensor) -> torch.Tensor:
    """A complex number becomes a pair."""
    result = tensors.as_plain(result)
    return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result


def rows_of(tensor: torch.Tensor, axis: int | None, rows: Array) -> torch.Tensor:
    """These entries along an axis, or with no axis the whole tensor."""
    if axis is None:
        return tensor
    words = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return words.index_select(axis, torch.from_numpy(rows).to(tensor.device)).view(tensor.dtype)


def outputs_of(results: Sequence[torch.Tensor | None]) -> TypedOutputs:
    """They share the results' memory."""
    return TypedOutputs.of([None if result is None else as_real(result) for result in results], tensors.shared_bits)


def as_results(outputs: Outputs) -> list[torch.Tensor | None]:
    """The reverse of `outputs_of`, on the host."""
    assert isinstance(outputs, TypedOutputs)
    pairs = zip(outputs, outputs.dtypes, strict=True)
    return [None if dtype is None else tensors.from_bits(bits, dtype) for bits, dtype in pairs]


def operand_of(result: torch.Tensor) -> Operand:
    """For a listing of wrong values."""
    result = torch.atleast_1d(result)
    if result.is_floating_point():
        return Operand(tensors.shared_bits(result), format_for(result.dtype))
    return Operand(result.cpu().numpy(), None)


def on_host(values: torch.Tensor) -> Array:
    return values.cpu().numpy()
