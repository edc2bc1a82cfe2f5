"""FBGEMM's FP8 operators. Importing `fbgemm_gpu` registers them."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import Any

import torch

from conformance.arguments import tensors
from conformance.core.formats import BF16, FP16, Format
from conformance.engine.diagnose.snippet import with_source
from conformance.engine.harness import Kernel
from conformance.reference.compiled import Array

_KERNEL_SWITCHES = {"reference": "FBGEMM_NO_AUTOVEC", "autovec": "FBGEMM_FORCE_AUTOVEC"}


def _operator(name: str, *arguments: object) -> Kernel:
    import_module("fbgemm_gpu")
    operator = getattr(torch.ops.fbgemm, name)
    source = f"import fbgemm_gpu\nfn = lambda x, **rest: torch.ops.fbgemm.{name}(x, *{arguments}, **rest)"
    return with_source(lambda x, **rest: operator(x, *arguments, **rest), source)


def hfp8_encode(exponent_bits: int, bias: int) -> Kernel:
    return _operator("FloatToHFP8Quantized", exponent_bits, bias)


def hfp8_decode(exponent_bits: int, bias: int) -> Kernel:
    return _operator("HFP8QuantizedToFloat", exponent_bits, bias)


def rowwise_quantize(forward: bool) -> Kernel:
    return _operator("FloatToFP8RowwiseQuantized", forward)


def rowwise_dequantize(forward: bool) -> Kernel:
    return _operator("FP8RowwiseQuantizedToFloat", forward)


class EmbeddingKernels:
    """FBGEMM reads its kernel switch once per process, so each kernel gets a process of its own."""

    def __init__(self) -> None:
        self._pools: dict[str, ProcessPoolExecutor] = {}

    def _pool(self, kernel: str) -> ProcessPoolExecutor:
        # Both are started at once, so that their imports overlap.
        for name in _KERNEL_SWITCHES.keys() - self._pools.keys():
            self._pools[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _select_kernel, (name,))
            self._pools[name].submit(int)
        return self._pools[kernel]

    def subject(self, kernel: str, out: Format) -> Kernel:
        def pooled(table: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor, **options: Any) -> torch.Tensor:
            weights = options.pop("weights", None)
            arrays: list[Any] = [each if each is None else each.numpy() for each in (table, indices, offsets, weights)]
            try:
                return tensors.from_bits(
                    self._pool(kernel).submit(_embedding_bags, out, *arrays, **options).result(), out.name
                )
            except BaseException:
                self._pools.pop(kernel).shutdown(wait=False)  # it may be dead or hung; the next case starts afresh
                raise

        return pooled

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False)


def _select_kernel(kernel: str) -> None:
    """A switch counts if it is present at all, whatever its value."""
    for switch in _KERNEL_SWITCHES.values():
        os.environ.pop(switch, None)
    os.environ[_KERNEL_SWITCHES[kernel]] = "1"
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _embedding_bags(
    out: Format,
    table: Array,
    indices: Array,
    offsets: Array,
    weights: Array | None,
    *,
    mean: bool,
    exponent_bits: int,
    bias: int,
) -> Array:
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("table", *table.shape, SparseType.FP8, EmbeddingLocation.HOST)],
        device="cpu",
        pooling_mode=PoolingMode.MEAN if mean else PoolingMode.SUM,
        output_dtype={BF16: SparseType.BF16, FP16: SparseType.FP16}.get(out, SparseType.FP32),
        fp8_exponent_bits=exponent_bits,
        fp8_exponent_bias=bias,
    )
    module.initialize_weights()
    module.split_embedding_weights()[0][0].copy_(torch.from_numpy(table))
    return tensors.bits_of(
        module(*(torch.from_numpy(each) for each in (indices, offsets, weights) if each is not None))
    )
