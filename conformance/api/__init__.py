"""The public functions. docs/reference.md describes the keywords that they share."""

from conformance.api.casts import check_cast
from conformance.api.closeness import assert_close
from conformance.api.derived import assert_gradients_match, assert_matches, check_kernel
from conformance.api.gemm import assert_gemm_close, check_addmm, check_grouped_mm, check_matmul, check_scaled_mm
from conformance.api.quantize import assert_quantized, check_dequantize, check_mx_cast, check_quantize
from conformance.api.witnesses import replay
from conformance.engine.witness import Witness

__all__ = [
    "Witness",
    "assert_close",
    "assert_gemm_close",
    "assert_gradients_match",
    "assert_matches",
    "assert_quantized",
    "check_addmm",
    "check_cast",
    "check_dequantize",
    "check_grouped_mm",
    "check_kernel",
    "check_matmul",
    "check_mx_cast",
    "check_quantize",
    "check_scaled_mm",
    "replay",
]
