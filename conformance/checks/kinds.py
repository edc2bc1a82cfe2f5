"""Every kind of check, by the name under which witness files store it."""

from conformance.checks.addmm import AddmmCheck
from conformance.checks.base import Check
from conformance.checks.casts import CastCheck
from conformance.checks.dynamic import DynamicCastCheck, RowScaleCheck
from conformance.checks.embedding import EmbeddingBagCheck
from conformance.checks.given import GivenGemmCheck
from conformance.checks.hfp8 import Hfp8DecodeCheck, Hfp8EncodeCheck
from conformance.checks.linear import LinearCheck
from conformance.checks.mx import MxCastCheck, MxDequantizeCheck
from conformance.checks.rowwise import RowwiseCheck, RowwiseDequantizeCheck
from conformance.checks.scaled_mm import ScaledMmCheck
from conformance.checks.upstream import SplitKDetector, UpstreamAddmmCheck

_KINDS: list[type[Check]] = [
    AddmmCheck,
    CastCheck,
    DynamicCastCheck,
    EmbeddingBagCheck,
    GivenGemmCheck,
    Hfp8DecodeCheck,
    Hfp8EncodeCheck,
    LinearCheck,
    MxCastCheck,
    MxDequantizeCheck,
    RowScaleCheck,
    RowwiseCheck,
    RowwiseDequantizeCheck,
    ScaledMmCheck,
    SplitKDetector,
    UpstreamAddmmCheck,
]
CHECKS = {check.kind: check for check in _KINDS}
