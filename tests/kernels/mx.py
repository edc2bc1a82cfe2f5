from functools import partial

import torch

import conformance as cf
from conformance.core.formats import FP16, FP32
from tests.kernels import Shelf
from tests.kernels.casts import E4M3, E5M2, E8M0, by_steps, half_up

shelf = Shelf(cf.check_mx_cast)


def rceil(amax, top=448):
    fraction, exponent = torch.frexp(amax / top)
    return exponent - (fraction == 0.5).int()


def floor(amax, emax=8):
    return torch.frexp(amax).exponent - 1 - emax


def quantize(x, exponent=rceil, amax=None, code=None, divisor=None, element=None, dtype=E4M3):
    """A correct float64 quantiser, with a hook at each step."""
    blocks = x.double().reshape(len(x), -1, 32)
    largest = amax(blocks) if amax else blocks.abs().amax(2)
    codes = torch.where(largest == 0, 0, exponent(largest).clamp(-127, 127) + 127)
    codes = torch.where(blocks.isfinite().all(2), codes, 255)
    codes = code(codes, blocks) if code else codes
    scaled = blocks / torch.exp2((divisor(codes) if divisor else codes).double() - 127).unsqueeze(2)
    top = torch.finfo(dtype).max
    data = element(scaled) if element else scaled.clamp(-top, top)
    return data.float().to(dtype).reshape(x.shape), codes.to(torch.uint8)


def swizzle(scales):
    rows, cols = scales.shape
    r, c = torch.arange(rows)[:, None], torch.arange(cols)
    across = -(-cols // 4)
    flat = torch.full((-(-rows // 128) * across * 512,), 0, dtype=torch.uint8)
    flat[512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales
    return flat


def dequantize_check(target):
    return partial(cf.check_dequantize, element=E5M2, block=(1, 32), scale_dtype=E8M0, target=target, ragged=False)


# Correct


@shelf.add(source="float32", nonfinite="nan")
def in_float64(x):
    return quantize(x)


@shelf.add(source="float16", element="float8_e5m2", scale_mode="floor")
def ocp_floor_e5m2(x):
    data, scales = quantize(x, lambda amax: floor(amax, 15), dtype=E5M2)
    return data.view(torch.uint8), scales.view(E8M0)


@shelf.add(source="float32")
def float32_bits_as_in_cublas(x):
    blocks = x.reshape(len(x), -1, 32)
    bits = (blocks.abs().amax(2) * torch.tensor(1 / 448)).view(torch.int32).long()
    codes = torch.where(bits > 0x400000, (bits + 0x7FFFFF) >> 23, 0).clamp(max=254)
    codes = torch.where(blocks.isnan().any(2), 255, codes)
    scaled = blocks * torch.exp2(127.0 - codes.double()).float().unsqueeze(2)
    return scaled.clamp(-448, 448).to(E4M3).reshape(x.shape), codes.to(torch.uint8)


@shelf.add(scale_mode="floor", nonfinite="exponent-skip-nan")
def exponent_field_and_fmax(x):
    def field(codes, blocks):
        largest = blocks.abs().nan_to_num(nan=0, posinf=torch.inf).amax(2).float()
        return ((largest.view(torch.int32) >> 23) - 8).clamp(min=0)

    return quantize(x, code=field)


@shelf.add(scale_mode="ceil")
def ceil_by_float64_log(x):
    return quantize(x, lambda amax: torch.log2(amax).ceil().nan_to_num(0, 0, 0).int() - 8)


@shelf.add(source="float32", scale_mode="even")
def even_by_rounding_the_maximum(x):
    return quantize(x, lambda amax: floor(by_steps(amax, half_up, 3, -200)))


@shelf.add(axis=0)
def down_the_columns(x):
    return tuple(each.t() for each in quantize(x.t()))


@shelf.add(axis=0, scale_layout="transposed", multiple_of=128, contiguous_only=True, finite_only=True)
def dim1_with_transposed_scales(x):
    assert x.is_contiguous() and x.shape[0] % 128 == x.shape[1] % 128 == 0 and x.isfinite().all()
    data, scales = quantize(x.t())
    return data.t(), scales


@shelf.add(scale_layout="swizzled", padding="any")
def swizzled_with_dirty_padding(x):
    data, scales = quantize(x)
    return data, torch.where(swizzle(torch.ones_like(scales)) == 1, swizzle(scales), 0xFF).to(torch.uint8)


@shelf.add(axis=0, scale_layout="swizzled")
def dim1_swizzled(x):
    data, scales = quantize(x.t())
    return data.t(), swizzle(scales)


@shelf.add(check=dequantize_check(FP16))
def dequantize_in_float32(x, scales):
    return (x.float() * scales.float().repeat_interleave(32, 1)).half()


# Faulty


@shelf.add("rounds ties away from zero", "A4")
def elements_tie_away(x):
    return quantize(x, element=lambda scaled: by_steps(scaled, half_up).clamp(-448, 448))


@shelf.add("rounds the block maximum to bf16", "A9", source="float32", scale_mode="floor")
def maximum_through_bf16(x):
    return quantize(x, floor, amax=lambda blocks: blocks.abs().amax(2).bfloat16().double().clamp(max=2.0**128))


@shelf.add("fnuz maximum of 240", "A13")
def scales_to_240(x):
    return quantize(x, lambda amax: rceil(amax, 240))


@shelf.add("holds NaN scale code 0", "A14")
def loses_nan_in_a_clamp(x):
    return quantize(x, code=lambda codes, blocks: torch.where(blocks.isnan().any(2), 0, codes))


@shelf.add("loses NaN")
def skips_nan_and_then_clamps_it(x):
    finite = quantize(x.nan_to_num(0, torch.inf, -torch.inf))
    return torch.where(x.isnan(), 0x7E, finite[0].view(torch.uint8)).to(torch.uint8), finite[1]


@shelf.add("scale code 0 unscaled", "A17 B13")
def reciprocal_of_code_0_is_1(x):
    return quantize(x, divisor=lambda codes: torch.where(codes == 0, 127, codes))


@shelf.add("1 of 573,771 values is wrong", "A17")
def reciprocal_of_code_254_is_0(x):
    def to_254(codes, blocks):
        return torch.where(blocks.isinf().any(2) & ~blocks.isnan().any(2), 254, codes)

    return quantize(x, code=to_254, divisor=lambda codes: torch.where(codes == 254, torch.inf, codes))


@shelf.add("halves them", "B14", scale_mode="floor")
def divides_code_0_by_the_smallest_normal(x):
    return quantize(x, floor, divisor=lambda codes: codes.clamp(min=1))


@shelf.add("wrong elements all have inputs of magnitude 0 or 9.18355e-41 to", "A21")
def scale_underflows_under_a_tiny_maximum(x):
    def divisor(codes):
        return torch.where((codes == 0) & (x.reshape(len(x), -1, 32) != 0).any(2), -torch.inf, codes)

    return quantize(x, divisor=divisor)


@shelf.add("wrong elements all have inputs of magnitude 0.", "A22")
def zero_block_divides_by_zero(x):
    return quantize(x, element=lambda s: torch.where((s == 0).all(2, keepdim=True), torch.nan, s.clamp(-448, 448)))


@shelf.add("all-zero block scale code 255", "A23")
def zero_block_gets_the_nan_scale(x):
    return quantize(x, code=lambda codes, blocks: torch.where((blocks == 0).all(2), 255, codes))


@shelf.add("float32 log2", "A24 B15", source="float32")
def float32_log2(x):
    return quantize(x, lambda amax: torch.log2((amax / 448).float()).ceil().nan_to_num(0, 0, -200).int())


@shelf.add("bfloat16 log2, which rounds onto an integer, and divides blocks with scale code 0", scale_mode="floor")
def log2_in_the_source_type(x):
    def exponent(amax):
        return torch.log2(amax.bfloat16()).floor().nan_to_num(0, 0, 0).int() - 8

    return quantize(x, exponent, divisor=lambda codes: codes.clamp(min=1))


@shelf.add("rounds the scale to nearest", "A25")
def nearest_scale(x):
    return quantize(x, lambda amax: torch.log2(amax / 448).round().nan_to_num(0, 0, 0).int())


@shelf.add("2^2 times too small", "A26")
def exponent_offset_applied_twice(x):
    return quantize(x, lambda amax: rceil(amax) - 2)


@shelf.add("The wrong scales all have inputs of magnitude", "A27")
def mantissa_leaks_into_packed_neighbours(x):
    data, scales = quantize(x)
    return data, torch.where(torch.arange(scales.shape[1]) % 4 < 3, scales | (scales.roll(-1, 1) << 7), scales)


@shelf.add("uses floor scales, not rceil")
def floor_for_rceil(x):
    return quantize(x, floor)


@shelf.add("does not clamp", "B16", element="float8_e5m2", scale_mode="floor")
def no_clamp(x):
    return quantize(x, lambda amax: floor(amax, 15), element=lambda scaled: scaled, dtype=E5M2)


@shelf.add("leaves lane 31 out")
def misses_the_last_lane(x):
    return quantize(x, amax=lambda blocks: blocks[..., :31].abs().amax(2))


@shelf.add("without the absolute value")
def signed_maximum(x):
    return quantize(x, amax=lambda blocks: blocks.amax(2).clamp(min=0))


@shelf.add("linear scales where swizzled", scale_layout="swizzled")
def forgets_to_swizzle(x):
    data, scales = quantize(x)
    return data, torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128))


@shelf.add("writes its scales transposed")
def column_major_scales(x):
    data, scales = quantize(x)
    return data, scales.t().reshape(scales.shape)


@shelf.add("rounds twice, through bf16", source="float32")
def elements_through_bf16(x):
    return quantize(x, element=lambda scaled: scaled.bfloat16().clamp(-448, 448))


@shelf.add("rounds its scales to fp16 before it multiplies", "B19", check=dequantize_check(FP16))
def dequantize_with_an_fp16_scale(x, scales):
    return x.half() * scales.half().repeat_interleave(32, 1)


@shelf.add("decodes e8m0 with a bare shift", "A16", check=dequantize_check(FP32))
def dequantize_by_bare_shift(x, scales):
    return x.float() * (scales.view(torch.uint8).int() << 23).view(torch.float32).repeat_interleave(32, 1)
