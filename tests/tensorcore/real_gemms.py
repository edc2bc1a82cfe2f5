"""GEMMs that we did not write. None may be flagged."""

import warnings
from functools import partial

import numpy as np
import torch

import conformance as cf

SHAPES = ((1, 4096, 4096), (7, 300, 14_336), (200, 200, 1000), (1024, 1024, 2048), (64, 1, 513))


def without_onednn(a, b):
    with torch.backends.mkldnn.flags(enabled=False):
        return a @ b


def with_numpy(a, b):
    return torch.from_numpy(a.numpy() @ b.numpy())


def as_a_linear_layer(a, b):
    return torch.nn.functional.linear(a, b.T.contiguous())


BACKENDS = (
    *((dtype, torch.matmul) for dtype in (torch.bfloat16, torch.float16, torch.float32)),
    *((dtype, as_a_linear_layer) for dtype in (torch.bfloat16, torch.float32)),
    (torch.bfloat16, without_onednn),
    (torch.float32, with_numpy),
)


def alarms(backend, kind, shape):
    dtype, multiply = backend
    if dtype == torch.float16 or multiply is without_onednn:
        shape = (min(shape[0], 64), min(shape[1], 512), shape[2])  # these are scalar loops
    a, b = map(partial(torch.tensor, dtype=dtype), kind(np.random.default_rng(shape), *shape))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verdict = cf.assert_gemm_close(multiply(a, b), a, b, raises=False)
    return [] if verdict else [f"{multiply.__name__} in {dtype} on {kind.__name__} {shape}: {verdict}"]
