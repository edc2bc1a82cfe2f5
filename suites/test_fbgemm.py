"""FBGEMM: FP8 rowwise quantisation on CUDA; HFP8 casts and FP8 embedding bags on the CPU."""

from collections.abc import Iterator
from contextlib import closing

import pytest

from conformance.catalogue import Case
from conformance.engine.accepts import Accepts
from conformance.ops.cast.hfp8 import Hfp8DecodeCheck, Hfp8EncodeCheck
from conformance.ops.embedding import EmbeddingBagCheck
from conformance.ops.quantize.check import FBGEMM_ROWWISE, QuantizeCheck
from conformance.ops.quantize.fbgemm_rowwise import RowwiseDequantizeCheck
from conformance.plugin.suite import each_case, run
from conformance.reference.hfp8 import Rowwise
from conformance.subjects import fbgemm_ops

_ROWWISE = Accepts(contiguous_only=True, finite_only=True, allow_empty=False)


@pytest.fixture(scope="module")
def kernels() -> Iterator[fbgemm_ops.EmbeddingKernels]:
    with closing(fbgemm_ops.EmbeddingKernels()) as started:
        yield started


@each_case("fp8-rowwise")
def test_rowwise_quantize(case: Case) -> None:
    source, forward = case.params["source"], case.params["forward"]
    check = QuantizeCheck(source=source, element=Rowwise.of(forward).element, scaling=FBGEMM_ROWWISE, accepts=_ROWWISE)
    run(case, check, fbgemm_ops.rowwise_quantize(forward))


@each_case("fp8-rowwise-dequantize")
def test_rowwise_dequantize(case: Case) -> None:
    run(case, RowwiseDequantizeCheck(accepts=_ROWWISE, **case.params), fbgemm_ops.rowwise_dequantize(**case.params))


@each_case("hfp8-encode")
def test_hfp8_encode(case: Case) -> None:
    run(case, Hfp8EncodeCheck(**case.params), fbgemm_ops.hfp8_encode(**case.params))


@each_case("hfp8-decode")
def test_hfp8_decode(case: Case) -> None:
    run(case, Hfp8DecodeCheck(**case.params), fbgemm_ops.hfp8_decode(**case.params))


@each_case("embedding-bag")
def test_embedding_bag(case: Case, kernels: fbgemm_ops.EmbeddingKernels) -> None:
    run(case, EmbeddingBagCheck(out=case.params["out"]), kernels.subject(**case.params))
