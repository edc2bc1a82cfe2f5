import gfloat
import ml_dtypes
import numpy as np
import torch
from gfloat.formats import format_info_ocp_e4m3

import conformance as cf
from tests.kernels import Shelf

shelf = Shelf(cf.check_cast)
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu


def e4m3(x):
    return x.float().clamp(-448, 448).to(E4M3)


def by_steps(x, rule, mantissa_bits=3, emin=-6):
    """Rounds the magnitude, counted in units of the last place, by `rule`."""
    x = x.double()
    step = torch.exp2((torch.frexp(x).exponent - 1).clamp(min=emin).double() - mantissa_bits)
    return torch.copysign(rule(x.abs() / step) * step, x)


def half_up(steps):
    return torch.floor(steps + 0.5)


def through_numpy(x, dtype):
    with np.errstate(all="ignore"):
        return torch.from_numpy(x.contiguous().numpy().astype(dtype).view(np.uint8))


# Correct


@shelf.add()
def torch_cast(x):
    return x.to(E4M3)


@shelf.add(source="bfloat16", target="float8_e5m2", overflow="saturate")
def saturating_instruction(x):
    return x.clamp(-57344, 57344).to(E5M2)


@shelf.add(source="float64", overflow="nonfinite")
def ml_dtypes_from_float64(x):
    return through_numpy(x, ml_dtypes.float8_e4m3fn)


@shelf.add(target="float8_e5m2fnuz")
def ml_dtypes_fnuz(x):
    return through_numpy(x, ml_dtypes.float8_e5m2fnuz)


@shelf.add(target="float8_e8m0fnu")
def ml_dtypes_e8m0(x):
    return through_numpy(x, ml_dtypes.float8_e8m0fnu)


@shelf.add(target="float8_e8m0fnu", overflow="saturate")
def e8m0_rounding_up(x):
    bits = x.contiguous().view(torch.int32) & 0x7FFFFFFF
    code = torch.where(bits > 0x400000, (bits.long() + 0x7FFFFF) >> 23, 0).clamp(max=254)
    return torch.where(x.isnan(), 255, code).to(torch.uint8)


@shelf.add(source="float64")
def gfloat_saturating(x):
    with np.errstate(all="ignore"):
        values = gfloat.round_ndarray(format_info_ocp_e4m3, x.contiguous().numpy(), sat=True)
    return torch.from_numpy(np.asarray(values)).float().to(E4M3)


@shelf.add()
def scaling_to_integers(x):
    return e4m3(by_steps(x, torch.round))


@shelf.add()
def table_search(x):
    grid = torch.arange(127, dtype=torch.uint8).view(E4M3).double()
    ties, magnitude = (grid[1:] + grid[:-1]) / 2, x.double().abs().contiguous()
    low, high = torch.searchsorted(ties, magnitude), torch.searchsorted(ties, magnitude, right=True)
    code = torch.where(x.isnan(), 127, torch.where(low % 2 == 0, low, high))
    return (code + 128 * x.signbit()).to(torch.uint8)


@shelf.add(source="float16", target="float8_e5m2")
def integer_carry(x):
    bits = x.contiguous().view(torch.int16).int() & 0xFFFF
    return torch.where(x.isnan(), 0x7E, (bits + 0x7F + ((bits >> 8) & 1)) >> 8).to(torch.uint8)


@shelf.add()
def round_to_odd_through_bf16(x):
    bits = x.contiguous().view(torch.int32)
    return e4m3(((bits & -65536) | (((bits & 0xFFFF) != 0).int() << 16)).view(torch.float32))


@shelf.add(multiple_of=(4, 48), contiguous_only=True, finite_only=True)
def strict_about_its_inputs(x):
    assert x.is_contiguous() and x.storage_offset() == 0 and x.isfinite().all()
    assert x.ndim == 2 and x.shape[0] % 4 == 0 and x.shape[1] % 48 == 0
    return e4m3(x)


@shelf.add(multiple_of=(16,))
def flat_inputs_only(x):
    assert x.ndim == 1 and len(x) % 16 == 0
    return e4m3(x)


@shelf.add(source="float8_e5m2", target="float16")
def decode_by_shift(x):
    return (x.view(torch.uint8).to(torch.int16) << 8).view(torch.float16)


@shelf.add(source="float8_e4m3fnuz", target="float32")
def decode_by_table(x):
    return torch.arange(256, dtype=torch.uint8).view(x.dtype).float()[x.view(torch.uint8).long()]


# Faulty


@shelf.add("rounds ties away from zero", "A1", source="float16", target="float8_e5m2")
def e5m2_ties_away(x):
    return by_steps(x, half_up, 2, -14).float().to(E5M2)


@shelf.add("loses the carry into the exponent when it rounds up, and rounds ties away from zero", "A2")
def loses_the_carry(x):
    rounded = by_steps(x, half_up)
    carried = torch.frexp(rounded).exponent > torch.frexp(x).exponent
    return e4m3(torch.where(carried & (x.abs() > 2**-6), rounded / 2, rounded))


@shelf.add("kernel loses the carry into the exponent when it rounds up.", source="float16", target="float8_e5m2")
def ors_the_carry_into_the_exponent(x):
    bits = x.contiguous().view(torch.int16).int() & 0xFFFF
    mantissa = ((bits & 0x3FF) + 0x7F + ((bits >> 8) & 1)) >> 8
    return torch.where(x.isnan(), 0x7E, (bits >> 8) & 0xFC | mantissa).to(torch.uint8)


@shelf.add("dropped bits", "A3")
def no_sticky_bit(x):
    return e4m3(by_steps(x, lambda steps: torch.round(torch.floor(steps * 4) / 4)))


@shelf.add("for inputs of 7.34684e-39 the result is half", "A5", target="float8_e8m0fnu", rounding="up")
def e8m0_up_skips_two_bits(x):
    return e8m0_rounding_up(torch.where(x.isnan(), x, (x.contiguous().view(torch.int32) & ~0x180000).view(x.dtype)))


@shelf.add("parity of the exponent", "A6", target="float8_e8m0fnu")
def e8m0_ties_to_even(x):
    code = ml_dtypes_e8m0(x)
    return code - ((torch.frexp(x).mantissa == 0.75) & (code % 2 == 1)).to(torch.uint8)


@shelf.add("rounds twice, through fp16", "A7")
def through_fp16(x):
    return e4m3(x.half())


@shelf.add("rounds twice, through bf16")
def through_bf16(x):
    return e4m3(x.bfloat16())


@shelf.add("rounds twice, through float32", "A8 B1", source="float64")
def through_float32(x):
    return e4m3(x)


@shelf.add("overflow policy 'nonfinite', not 'saturate'", "A10", overflow="saturate")
def nan_where_saturation_is_promised(x):
    return through_numpy(x, ml_dtypes.float8_e4m3fn)


@shelf.add("turns Inf into NaN")
def mixes_the_overflow_policies(x):
    return e4m3(torch.where(x.isinf(), torch.nan, x))


@shelf.add("as finite numbers", "A11", source="float8_e5m2", target="bfloat16")
def widens_inf_to_65536(x):
    bits = x.view(torch.uint8).int()
    finite = (1 - 2 * (bits >> 7)) * 65536 * (1 + (bits & 3) / 4)
    return torch.where(bits & 0x7C == 0x7C, finite, x.float()).bfloat16()


@shelf.add("0x80 as negative zero", "A12", source="float8_e4m3fnuz", target="float32")
def fnuz_nan_as_negative_zero(x):
    return torch.where(x.view(torch.uint8) == 0x80, -0.0, x.float())


@shelf.add("clamps at 240", "A13")
def clamps_at_the_fnuz_maximum(x):
    return x.clamp(-240, 240).to(E4M3)


@shelf.add("only in element 1 of every 2", "A15")
def corrupts_subnormals_in_odd_lanes(x):
    odd = (torch.arange(x.numel()) % 2 == 1).reshape(x.shape)
    return e4m3(torch.where(odd & (x.abs() < 2**-6) & (x.abs() > 2**-10), torch.nan, x))


@shelf.add("bare shift", "A16", source="float8_e8m0fnu", target="float32")
def e8m0_by_bare_shift(x):
    return (x.view(torch.uint8).int() << 23).view(torch.float32)


@shelf.add("turns underflow into NaN", "A18 B32", target="float8_e8m0fnu")
def e8m0_underflows_to_nan(x):
    return torch.where((x > 0) & (x < 2**-127), 255, ml_dtypes_e8m0(x)).to(torch.uint8)


@shelf.add("rounds everything between 2^-127 and 2^-126 up", "B2", target="float8_e8m0fnu")
def e8m0_lowest_binade_rounds_up(x):
    return torch.where((x > 2**-127) & (x < 2**-126), 1, ml_dtypes_e8m0(x)).to(torch.uint8)


@shelf.add(
    "kernel rounds twice, through float32, and rounds everything between 2^-127 and 2^-126 up, and breaks ties by",
    source="float64",
    target="float8_e8m0fnu",
)
def three_e8m0_faults_at_once(x):
    narrowed = x.float()
    return torch.where((narrowed > 2**-127) & (narrowed < 2**-126), 1, e8m0_ties_to_even(narrowed)).to(torch.uint8)


@shelf.add("inputs of magnitude 4.1359e-25 to 6.61744e-24", "A19", target="float8_e5m2")
def oversized_shift_revives_tiny_inputs(x):
    return torch.where((x.abs() >= 2**-81) & (x.abs() < 2**-77), x * 2.0**64, x).to(E5M2)


@shelf.add("come from 31 of the inputs", "A28")
def swaps_pairs(x):
    codes = e4m3(x).view(torch.uint8).flatten()
    even = len(codes) // 2 * 2
    return torch.cat([codes[:even].view(-1, 2).flip(1).flatten(), codes[even:]]).view(x.shape)


@shelf.add("wrong only on broadcast or transposed views", "A34")
def writes_with_the_inputs_strides(x):
    transposed = x.ndim == 2 and x.stride(0) < x.stride(1)
    return e4m3(x.t().contiguous()).view(x.shape) if transposed else e4m3(x)


@shelf.add("wrong only on offset views", "A35", source="float8_e4m3fn", target="float32")
def corrupts_a_misaligned_view(x):
    result = x.float().contiguous()
    if x.storage_offset() % 4:
        result.view(-1)[3::4] = 1.5
    return result


@shelf.add("flushes subnormals")
def flushes_subnormals(x):
    return e4m3(x * (x.abs() >= 2**-6))


@shelf.add("kernel rounds twice, through fp16, and flushes subnormals to zero.")
def through_fp16_and_flushing(x):
    return flushes_subnormals(x.half())


@shelf.add("through fp16, and follows the overflow policy 'saturate', not 'nonfinite'", overflow="nonfinite")
def through_fp16_under_another_policy(x):
    return through_fp16(x)


@shelf.add("inputs of magnitude 0.000976563 to 432")
def through_fp16_and_one_wrong_value(x):
    return through_fp16(torch.where(x == 3, 2, x))


@shelf.add("of 0.001953125 it gives 1, and for positive inputs of 256 it gives 1.")
def wrong_at_both_ends_of_the_range(x):
    return e4m3(torch.where((x == 2**-9) | (x == 256), 1, x))


@shelf.add("truncates toward zero")
def truncates(x):
    return e4m3(by_steps(x, torch.floor))


@shelf.add("loses the sign of zero")
def adds_zero(x):
    return e4m3(e4m3(x).float() + 0.0)


@shelf.add("turns NaN into")
def clamps_with_fmin(x):
    return torch.fmax(torch.fmin(x, torch.tensor(448.0)), torch.tensor(-448.0)).to(E4M3)


def stale_bytes(count, dtype):
    """The same on every call, where real stale memory sometimes holds the right answer."""
    return torch.randint(256, (count,), dtype=dtype, generator=torch.Generator().manual_seed(count))


@shelf.add("the elements after the last multiple of 8")
def leaves_the_tail_unwritten(x, allocate=stale_bytes):
    out, whole = allocate(x.numel(), dtype=torch.uint8), x.numel() // 8 * 8
    out[:whole] = e4m3(x).view(torch.uint8).flatten()[:whole]
    return out.view(x.shape)


@shelf.add("inputs of magnitude 0.000976562.")
def wrong_for_one_value_in_one_lane(x):
    lane = (torch.arange(x.numel()) % 64 == 37).reshape(x.shape)
    return e4m3(torch.where(lane & (x == 2**-10), 2**-9, x))
