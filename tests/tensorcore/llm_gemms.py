"""Seeded 16-bit GEMMs at LLM shapes, of which a few outputs are recorded on a real GPU.

An output depends on one row of a and one column of b. Only those of the recorded outputs come from the seed, so a
test can rebuild them without the whole operands. To record a GPU, run `python -m tests.tensorcore.llm_gemms FILE`.
"""

import json
import sys
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
import torch

KEPT_ROWS, KEPT_COLUMNS = 4, 256
LAYER_SHAPES = ((4096, 4096), (14_336, 4096), (4096, 14_336), (1024, 8192))
# cuBLAS splits K for a few outputs, and takes other kernels where a size is not a multiple of 8.
ODD_SHAPES = ((16, 256, 16_384), (1, 4096, 11_528), (33, 4097, 4099), (64, 1026, 14_338), (257, 514, 8194))
SHAPES = (*((m, n, k) for m in (1, 16, 128, 2048) for n, k in LAYER_SHAPES), *ODD_SHAPES)


@lru_cache(maxsize=1)
def _drawn(shape, rows):
    random, k = np.random.RandomState(shape), shape[2]  # NumPy never changes this generator's stream
    a = random.standard_normal((rows, k))
    b = random.standard_normal((k, KEPT_COLUMNS)) * 0.02
    return [torch.from_numpy(values).float() for values in (a, b, random.standard_normal(KEPT_COLUMNS))]


@dataclass(frozen=True)
class Gemm:
    """`form` is "linear", for `F.linear` with a bias, or "matmul", for `a @ b` with a row-major b."""

    dtype: str
    form: str
    shape: tuple[int, int, int]
    reduced_reduction: bool

    def __str__(self):
        return f"{self.dtype}-{self.form}-{'x'.join(map(str, self.shape))}-{'on' if self.reduced_reduction else 'off'}"

    @property
    def rows(self):
        return np.linspace(0, self.shape[0] - 1, min(self.shape[0], KEPT_ROWS)).astype(int)

    @property
    def columns(self):
        return np.linspace(0, self.shape[1] - 1, KEPT_COLUMNS).astype(int)

    def kept_operands(self):
        """The rows of a, the columns of b and the bias that the recorded outputs depend on."""
        a, b, bias = (values.to(getattr(torch, self.dtype)) for values in _drawn(self.shape, len(self.rows)))
        return a, b, bias if self.form == "linear" else None

    def run_on_the_gpu(self):
        m, n, k = self.shape
        kept_a, kept_b, kept_bias = self.kept_operands()
        a, b, bias = (torch.randn(shape, dtype=kept_a.dtype, device="cuda") for shape in ((m, k), (k, n), (n,)))
        a[self.rows] = kept_a.cuda()
        b[:, self.columns] = kept_b.cuda()
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = self.reduced_reduction
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = self.reduced_reduction
        if self.form == "linear":
            bias[self.columns] = kept_bias.cuda()
            out = torch.nn.functional.linear(a, b.T.contiguous(), bias)
        else:
            out = a @ b
        return out[self.rows][:, self.columns].cpu()


GEMMS = [Gemm(*choice) for choice in product(("bfloat16", "float16"), ("linear", "matmul"), SHAPES, (False, True))]


def recorded(path):
    """Each GEMM's recorded outputs. The file holds their bits as the rows of one array, in the order of `GEMMS`."""
    bits = torch.from_numpy(np.load(path)["bits"])
    parts = bits.split([len(gemm.rows) for gemm in GEMMS])
    return {gemm: part.view(getattr(torch, gemm.dtype)) for gemm, part in zip(GEMMS, parts, strict=True)}


if __name__ == "__main__":
    outputs = torch.cat([gemm.run_on_the_gpu().view(torch.int16) for gemm in GEMMS])
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cuda": torch.version.cuda}
    np.savez_compressed(sys.argv[1], bits=outputs.numpy(), about=json.dumps(about))
