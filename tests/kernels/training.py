"""Quantisers with one scale per row."""

import torch

from conformance.core import scaling
from conformance.core.formats import BF16, E4M3, FP32
from conformance.engine.accepts import Accepts
from conformance.ops.quantize.check import FLOAT8_TENSOR, QuantizeCheck
from tests.helpers import inspect
from tests.kernels import Shelf
from tests.kernels.casts import e4m3


def dynamic(fn, source=FP32, power_of_two=False, **options):
    return inspect(QuantizeCheck(source=source, element=E4M3, scaling=scaling.dynamic(-1, power_of_two)), fn, **options)


def row_scale(fn, **options):
    return inspect(
        QuantizeCheck(source=FP32, element=E4M3, scaling=FLOAT8_TENSOR, accepts=Accepts(finite_only=True)),
        fn,
        **options,
    )


shelf = Shelf(dynamic)


def scale_of(x):
    return (448 / x.abs().amax(1, keepdim=True).double().clamp(min=1e-12)).float()


@shelf.add(source=BF16)
def dynamic_cast(x):
    return e4m3(x.float() * scale_of(x)), scale_of(x)


@shelf.add(power_of_two=True)
def power_of_two_by_masking(x):
    scale = torch.where(
        scale_of(x).isnan(), torch.nan, (scale_of(x).view(torch.int32) & 0x7F800000).view(torch.float32)
    )
    return e4m3(x * scale), scale


@shelf.add(check=row_scale)
def row_scale_with_a_stand_in(x):
    scale = x.abs().amax(1, keepdim=True) / 448
    scale = torch.where(scale == 0, 1, scale)
    return e4m3(x / scale), scale


@shelf.add("wrong elements all have inputs of magnitude 0.", "A20 B18", check=row_scale)
def row_scale_divides_zero_by_zero(x):
    scale = x.abs().amax(1, keepdim=True) / 448
    return e4m3(x / scale), scale


@shelf.add("in the scales, the one at", "A53")
def scale_by_a_float32_reciprocal(x):
    scale = 448 * x.abs().amax(1, keepdim=True).clamp(min=1e-12).reciprocal()
    return e4m3(x * scale), scale


@shelf.add("rounds twice, through bf16 in its elements", source=BF16)
def multiplies_in_bf16(x):
    return e4m3((x.float() * scale_of(x)).bfloat16()), scale_of(x)


@shelf.add("for block maxima from 7 to 7.0002 it gives 64", power_of_two=True)
def power_of_two_by_log2(x):
    scale = torch.exp2(torch.log2(scale_of(x)).floor())
    return e4m3(x * scale), scale
