"""Two kernels of your own. Triton or CUDA ones are checked in the same way."""

import torch


def to_e4m3(x: torch.Tensor) -> torch.Tensor:
    """A saturating cast that flushes subnormal results, as a fast kernel might."""
    return (x * (x.abs() >= 2**-6)).clamp(-448, 448).to(torch.float8_e4m3fn)


def tiled_addmm(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float, alpha: float) -> torch.Tensor:
    """Takes K in whole tiles of 64."""
    total = torch.zeros(len(a), b.shape[1], device=a.device)
    for k in range(0, len(b) - 63, 64):
        total += a[:, k : k + 64].float() @ b[k : k + 64].float()
    return (alpha * total + (beta * c.float() if beta else 0)).to(c.dtype)
