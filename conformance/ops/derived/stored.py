"""Results and estimates as the plain arrays that the engine passes around and a witness stores."""

from collections.abc import Sequence

import numpy as np
import torch

from conformance.arguments import tensors
from conformance.core.formats import FP64, Format, stored_format
from conformance.engine.comparison import Outputs
from conformance.engine.samples import Operand, Sample
from conformance.ops.derived.estimate import INTEGER_SIGMAS, Estimate
from conformance.ops.derived.wide import format_for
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


def _operand(values: torch.Tensor) -> Operand:
    return Operand(tensors.shared_bits(values.contiguous()), FP64)


def estimate_operands(number: int, estimate: Estimate) -> dict[str, Operand]:
    arrays = {"exact": estimate.exact, "sigma": estimate.sigma, "truncation": estimate.truncation}
    arrays |= dict(zip(("lowest", "highest"), estimate.bounds or (), strict=False))
    arrays["statistics"] = torch.tensor([estimate.gain, *estimate.spreads], dtype=torch.float64, device="cpu")
    return {f"{name} {number}": _operand(values) for name, values in arrays.items() if values is not None}


def estimate_in(sample: Sample, number: int, format_name: str | None) -> Estimate:
    def array(name: str) -> torch.Tensor | None:
        operand = sample.operands.get(f"{name} {number}")
        return None if operand is None else torch.from_numpy(operand.bits.view(np.float64))

    exact, sigma, statistics, low, high = map(array, ("exact", "sigma", "statistics", "lowest", "highest"))
    assert exact is not None and sigma is not None and statistics is not None
    fmt: Format | None = stored_format(format_name) if format_name else None
    bounds = None if low is None or high is None else (low, high)
    if fmt is None and bounds is None:  # a witness of format 3 holds only the sigma of an integer
        bounds = exact - INTEGER_SIGMAS * sigma, exact + INTEGER_SIGMAS * sigma
    gain, *spreads = statistics.tolist()
    return Estimate(exact, sigma, fmt, spreads, gain, array("truncation"), bounds)


def on_host(values: torch.Tensor) -> Array:
    return values.cpu().numpy()
