"""Quantisers with float and e4m3 scales. The correct ones follow the contracts of public libraries, as we read them."""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad

import conformance as cf
from tests.kernels import Shelf

shelf = Shelf(cf.check_quantize)
E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
TOKEN, TENSOR, SQUARE, COLUMN = ({"block": block} for block in ((1, None), (None, None), (128, 128), (128, 1)))
NVFP4 = {"element": "e2m1", "block": (1, 16), "scale_dtype": "e4m3", "global_scale": True}


def maxima(x, block=(1, 128)):
    x = x.float().flatten(0, -2).abs()
    height, width = (span or size for span, size in zip(block, x.shape, strict=True))
    x = pad(x, (0, -x.shape[1] % width, 0, -len(x) % height))
    return x.reshape(len(x) // height, height, -1, width).amax((1, 3))


def spread(scales, x, block=(1, 128)):
    rows, cols = x.flatten(0, -2).shape
    wide = scales.repeat_interleave(block[0] or rows, 0).repeat_interleave(block[1] or cols, 1)
    return wide[:rows, :cols].reshape(x.shape)


def clamped(values, dtype=E4M3, top=None):
    top = top or torch.finfo(dtype).max
    return values.clamp(-top, top).to(dtype)


def as_cuda_clamps(values):
    """fminf and fmaxf drop a NaN."""
    return torch.fmax(torch.fmin(values, torch.tensor(448.0)), torch.tensor(-448.0)).to(E4M3)


def divided(x, scales, block=(1, 128), **cast):
    return clamped(x.float() / spread(scales.float(), x, block), **cast), scales


def multiplied(x, multipliers, block=(1, 128)):
    return clamped(x.float() * spread(multipliers, x, block))


def by_log2(scales):
    return torch.exp2(torch.ceil(torch.log2(scales)))


def by_bits(scales):
    return ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def e8m0(scales):
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


# Correct


@shelf.add(**TENSOR)
def no_floor_with_cuda_clamps(x):
    scale = x.float().abs().max() / 448
    return as_cuda_clamps(x.float() * (1 / scale)), scale


@shelf.add(**TOKEN, amax_cap=1200)
def a_cap_and_a_floor_under_the_scale(x):
    return divided(x, (maxima(x, (1, None)).clamp(max=1200) / 448).clamp(min=1 / (448 * 512)), (1, None))


@shelf.add(**TOKEN, element="e4m3fnuz")
def fnuz_scaled_to_224(x):
    scales = (maxima(x, (1, None)) / 224).clamp(min=1 / (224 * 512))
    data, _ = divided(x, scales, (1, None), dtype=torch.float8_e4m3fnuz, top=224)
    return data, scales.flatten()


@shelf.add(ragged=True)
def a_floor_under_the_maximum(x):
    return divided(x, maxima(x).clamp(min=1e-10) * (1 / 448))


@shelf.add(source="float32")
def a_power_of_two_by_log2(x):
    return divided(x, by_log2((maxima(x) / 448).clamp(min=1 / (448 * 512))))


@shelf.add(scale_dtype="e8m0", source="float32", finite_only=True)
def e8m0_by_bits(x):
    data, scales = divided(x, by_bits((maxima(x).clamp(min=1e-10) * (1 / 448)).clamp(min=1e-10)))
    return data, e8m0(scales)


@shelf.add(**TENSOR, source="float16")
def the_reciprocal_of_a_multiplier(x):
    multiplier = 448 / x.float().abs().max().clamp(min=1e-12)
    return clamped(x.float() * multiplier), multiplier.reciprocal()


@shelf.add(source="float32")
def a_multiplier_from_the_maximum(x):
    amax = maxima(x).clamp(min=1e-10)
    return multiplied(x, 448 / amax), amax * (1 / 448)


@shelf.add(**COLUMN)
def columns_with_no_clamp(x):
    scales = maxima(x, (128, 1)).clamp(min=1e-4) / 448
    return (x.float() * spread(1 / scales, x, (128, 1))).to(E4M3), scales


@shelf.add("has no floor under a tiny maximum")
def a_multiplier_that_overflows_in_a_dead_expert(x):
    amax = maxima(x)
    multipliers = torch.where(amax > 0, 448 / amax, 1)
    return multiplied(x, multipliers), 1 / multipliers


@shelf.add(**SQUARE, ragged=True)
def a_zero_block_gets_one(x):
    amax = maxima(x, (128, 128))
    multipliers = torch.where(amax > 0, (448 / amax).clamp(max=2.0**126), 1)
    return multiplied(x, multipliers, (128, 128)), 1 / multipliers


@shelf.add(scale_dtype="bfloat16")
def scales_in_bf16(x):
    scales = (maxima(x) / 448).to(BF16)
    return divided(x, torch.where(scales == 0, torch.finfo(BF16).eps, scales))


@shelf.add(scale_dtype="float16", element="e5m2", source="float16", **TOKEN)
def scales_in_fp16(x):
    scales = (maxima(x, (1, None)) / 57344).half()
    return divided(x, torch.where(scales == 0, 1, scales), (1, None), dtype=torch.float8_e5m2)


@shelf.add(**TOKEN, scale="multiplier")
def stores_the_multiplier(x):
    multipliers = (448 / maxima(x, (1, None)).double().clamp(min=1e-12)).float()
    return multiplied(x, multipliers, (1, None)), multipliers


@shelf.add(scale="multiplier")
def a_masked_multiplier_that_is_one_for_specials(x):
    amax = maxima(x)
    multipliers = ((448 / amax).clamp(max=2.0**127).view(torch.int32) & -(1 << 23)).view(torch.float32)
    multipliers = torch.where((amax == 0) | ~amax.isfinite(), 1, multipliers)
    return multiplied(x, multipliers), multipliers


@shelf.add()
def takes_only_contiguous_matrices(x):
    assert x.ndim == 2 and x.is_contiguous()
    return a_floor_under_the_maximum(x)


@shelf.add(static=True, **TENSOR)
def a_static_scale(x, scale):
    return clamped(x.float() * (1 / scale))


@shelf.add(static=True, scale="multiplier")
def static_multipliers(x, scale):
    return multiplied(x, scale.flatten(0, -2))


@shelf.add(scale_layout="tma-aligned")
def tma_aligned(x):
    data, scales = a_floor_under_the_maximum(x)
    return data, torch.empty(scales.shape[1], -(-len(scales) // 4) * 4).T[: len(scales)].copy_(scales)


@shelf.add(scale_layout="packed-int32", scale_dtype="e8m0", padding="zero", finite_only=True)
def packed_in_int32(x):
    data, scales = e8m0_by_bits(x)
    return data, pad(scales, (0, -scales.shape[1] % 4)).view(torch.int32)


@shelf.add(padded_rows=True, amax_cap=1200, **TOKEN)
def padded_to_17_rows(x):
    return [pad(each, (0, 0, 0, max(17 - len(x), 0))) for each in a_cap_and_a_floor_under_the_scale(x)]


def fp4(values):
    codes = torch.from_numpy(cf.reference.cast(values.double().numpy(), "e2m1"))
    return codes[..., ::2] | codes[..., 1::2] << 4


def nvfp4(x, scale=lambda r: r, apply=torch.div, cast=fp4, block=(1, 16), amax=maxima, outer=None):
    if outer is None:
        outer = x.float().abs().max() / 2688
        outer = torch.where(outer == 0, 1, outer)
    scales = clamped(scale(amax(x, block) / 6 / outer))
    divisor = spread(scales.float() * outer, x, block)
    return cast(torch.where(divisor == 0, 0, apply(x.float(), divisor))), scales, outer


@shelf.add(**NVFP4)
def nvfp4_with_a_normal_floor(x):
    return nvfp4(x, lambda r: r.clamp(min=2**-6), lambda x, divisor: x * (1 / divisor))


@shelf.add(**NVFP4, source="float32")
def nvfp4_with_an_encode_scale(x):
    data, scales, outer = nvfp4(x, lambda r: torch.where(r.to(E4M3).float() == 0, 0.125, r))
    return data.view(torch.float4_e2m1fn_x2), scales, 1 / outer


@shelf.add(**NVFP4 | {"global_scale": False})
def nvfp4_in_one_level(x):
    return nvfp4(x, lambda r: r.clamp(min=2**-9), outer=torch.tensor(1.0))[:2]


@shelf.add(**NVFP4 | {"global_scale": "multiplier"}, static=True, scale_layout="swizzled")
def nvfp4_under_a_given_scale(x, global_scale):
    data, scales, _ = nvfp4(x, outer=1 / global_scale)
    return data, torch.from_numpy(cf.reference.swizzle_scales(scales.view(torch.uint8).numpy()))


@shelf.add(**NVFP4, scale_layout="swizzled-8x4")
def nvfp4_in_tiles_of_8x4(x):
    data, scales, outer = nvfp4(x)
    scales = pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 8))
    return data, scales.reshape(len(scales) // 8, 8, -1, 4).transpose(1, 2).flatten(), outer


@shelf.add(**NVFP4 | {"block": (16, 16)})
def nvfp4_in_squares(x):
    data, scales, outer = nvfp4(x, block=(16, 16))
    return data, scales.view(torch.uint8).repeat_interleave(16, 0)[: len(x)], outer


# Faulty


@shelf.add("divides an all-zero block by its scale of zero")
def no_floor(x):
    return divided(x, maxima(x) / 448)


@shelf.add("keeps its amax at 1 or more, which wipes out small data. If that is intended, pass amax_floor=1")
def a_floor_of_one(x):
    return divided(x, maxima(x).clamp(min=1) / 448)


@shelf.add("caps a block's maximum at 6, which clips")
def a_low_cap(x):
    return divided(x, maxima(x).clamp(1e-10, 6) / 448)


@shelf.add("follows the amax_floor policy '1e-10', not '0.0001'", amax_floor=1e-4)
def another_floor_than_the_one_named(x):
    return a_floor_under_the_maximum(x)


@shelf.add("follows the nan policy 'dropped', not 'element'", nan="element", **TENSOR)
def drops_nan_where_it_must_not(x):
    scale = x.float().nan_to_num(0, torch.inf, torch.inf).abs().max() / 448
    return as_cuda_clamps(x.float() / scale), scale


@shelf.add("works out its scale in bf16")
def a_scale_in_the_input_s_type(x):
    return divided(x, (maxima(x).clamp(min=1e-4) / 448).to(BF16).float())


@shelf.add("keeps its multiplier in bf16")
def a_multiplier_in_the_input_s_type(x):
    scales = maxima(x).clamp(min=1e-4) / 448
    return clamped(x * spread(1 / scales, x).to(x.dtype)), scales


@shelf.add("to 240, not 448")
def scaled_for_fnuz(x):
    return divided(x, maxima(x).clamp(min=1e-4) / 240)


@shelf.add("leaves lanes 64 to 127 out")
def reduces_half_a_block(x):
    return divided(x, maxima(x * (torch.arange(x.shape[-1]) % 128 < 64)).clamp(min=1e-4) / 448)


@shelf.add("wrong only on", "C9")
def a_floor_only_on_the_contiguous_path(x):
    scales = maxima(x).clamp(min=1e-10) / 448
    return divided(x, by_bits(scales.clamp(min=1e-10) if x.is_contiguous() else scales))


@shelf.add("[1, 1, 256]", "C10", **TOKEN)
def reduces_over_the_batch_axis(x):
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / 448
    return clamped(x.float() / scales), scales


@shelf.add(
    "puts the right scales in the wrong places", "C11", check=cf.check_mx_cast, element="e2m1", scale_layout="swizzled"
)
def bands_spaced_by_the_unpadded_width(x):
    codes, scales = cf.reference.mx_cast(x.float().numpy(), "e2m1")
    flat = cf.reference.swizzle_scales(scales)
    if len(scales) > 32 and scales.shape[1] % 4:
        flat = cf.reference.swizzle_scales(scales[[*range(16), 32, *range(17, 32), 16, *range(33, len(scales))]])
    return torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4), torch.from_numpy(flat)


@shelf.add("only when the row count > 1", **NVFP4 | {"block": (16, 16)})
def squares_that_fill_only_their_first_row(x):
    data, scales, outer = nvfp4_in_squares(x)
    return data, scales * (torch.arange(len(scales)) % 16 == 0)[:, None], outer


def on_grid(rule, values):
    """To e2m1 by another rounding: `rule` takes a magnitude in steps of its binade."""
    step = torch.exp2(values.abs().clamp(min=1).log2().floor() - 1)
    return fp4((rule(values.abs() / step) * step).copysign(values))


def to_e4m3_by(rule, r):
    step = torch.exp2(r.clamp(min=2**-6).log2().floor() - 3)
    return rule(r / step) * step


def unrounded_divisor(x):
    _, scales, outer = nvfp4(x)
    divisor = spread(maxima(x, (1, 16)) / 6, x, (1, 16))
    return fp4(torch.where(divisor == 0, 0, x.float() / divisor)), scales, outer


def without_lane_7(x, block):
    return maxima(torch.where(torch.arange(x.shape[-1]) % 16 == 7, 0, x), block)


# The fifteen faults with which the band was first tried, each with what its diagnosis must say.
NVFP4_FAULTS = {
    "leaves lane 7 out": partial(nvfp4, amax=without_lane_7),
    "rounds its scales up": partial(nvfp4, scale=partial(to_e4m3_by, torch.ceil)),
    "truncates its scales": partial(nvfp4, scale=partial(to_e4m3_by, torch.floor)),
    "works out its scale in bf16": partial(nvfp4, scale=torch.Tensor.bfloat16),
    "works out its scale in fp16": partial(nvfp4, scale=torch.Tensor.half),
    "as it was before it was rounded": unrounded_divisor,
    "keeps its multiplier in bf16": partial(nvfp4, apply=lambda x, divisor: x * (1 / divisor).to(BF16)),
    "rounds x / scale to fp16": partial(nvfp4, apply=lambda x, divisor: (x / divisor).half()),
    "truncates toward zero": partial(nvfp4, cast=partial(on_grid, torch.floor)),
    "flushes subnormals to zero in its elements": partial(nvfp4, cast=lambda v: fp4(v * (v.abs() >= 0.75))),
    "into the high half of a byte": partial(nvfp4, cast=lambda v: fp4(v) >> 4 | fp4(v) << 4),
    "global_scale policy 'multiplier', not 'divisor'": nvfp4_with_an_encode_scale,
    "flushes subnormal scales": partial(nvfp4, scale=lambda r: r * (r >= 2**-6)),
    "ties away from zero": partial(nvfp4, cast=partial(on_grid, lambda v: torch.floor(v.double() + 0.5))),
    "ties toward zero": partial(nvfp4, cast=partial(on_grid, lambda v: torch.ceil(v.double() - 0.5))),
}
for number, (cause, kernel) in enumerate(NVFP4_FAULTS.items()):
    for source in ("bfloat16", "float32"):
        named = partial(kernel)
        named.__name__ = f"nvfp4_fault_{number}_from_{source}"
        shelf.add(cause, **NVFP4 | {"global_scale": "divisor"}, source=source)(named)


# Dequantisers

dequantiser = partial(shelf.add, check=cf.check_dequantize)


def from_fp4(data):
    pairs = data.view(torch.uint8).numpy()
    return torch.from_numpy(cf.reference.decode(np.stack([pairs & 15, pairs >> 4], -1), "e2m1")).flatten(-2).float()


@dequantiser(ragged=True, **SQUARE)
def in_float32(data, scales):
    return (data.float() * spread(scales, data, (128, 128))).to(BF16)


@dequantiser(**NVFP4, target="float32")
def from_nvfp4(data, scales, global_scale):
    values = from_fp4(data)
    return values * spread(scales.float() * global_scale, values, (1, 16))


@dequantiser("rounds its scales to bf16")
def multiplies_in_the_output_type(data, scales):
    return data.to(BF16) * spread(scales, data).to(BF16)


@dequantiser("high half of a byte", element="e2m1", block=(1, 32), scale_dtype="e8m0")
def high_half_first(data, scales):
    values = from_fp4(data.view(torch.uint8) >> 4 | data.view(torch.uint8) << 4)
    return (values * spread(scales.float(), values, (1, 32))).to(BF16)
