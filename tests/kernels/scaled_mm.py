import torch

import conformance as cf
from tests.kernels import Shelf
from tests.kernels.addmm import chunks, running

shelf = Shelf(cf.check_scaled_mm)
FP8_OUT = {"out_dtype": "float8_e4m3fn", "scale_result": True}


def spread(scale, rows, k):
    """Any float scale, given as [rows or fewer, blocks], over [rows, K]."""
    scale = torch.atleast_2d(scale.float())
    height, width = block_of(rows, len(scale)), block_of(k, scale.shape[1])
    return scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :k]


def block_of(size, count):
    """The power of two that cuts a size into this many blocks, of which the last may be partial."""
    return size if count <= 1 else 1 << (-(-size // count) - 1).bit_length()


def dequantized(a, b, scale_a, scale_b):
    return a.float() * spread(scale_a, *a.shape), b.float() * spread(scale_b.t(), *b.t().shape).t()


def unswizzled(flat, rows, blocks):
    r, c = torch.arange(rows)[:, None], torch.arange(blocks)
    index = 512 * (r // 128 * -(-blocks // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    codes = torch.nn.functional.pad(flat.view(torch.uint8).flatten(), (0, int(index.max()) + 1))
    return codes[index].view(torch.float8_e8m0fnu)


# Correct


@shelf.add(scaling="row", b_dtype="float8_e5m2", out_dtype="float16", bias=True)
def torch_scaled_mm(*args, **kwargs):
    return torch._scaled_mm(*args, **kwargs)


@shelf.add(scaling="128x128", out_dtype="float32")
def scales_first(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum=False):
    return torch.mm(*dequantized(a, b, scale_a, scale_b)).to(out_dtype)


@shelf.add(scaling="row", out_dtype="float32", sku="b200")
def scales_last(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum=False):
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


@shelf.add(scaling="1x128", sku="h100")
def scales_each_block(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    parts = [part * scale_a[:, [i]] * scale_b[[i]] for i, part in enumerate(chunks(a, b, 128))]
    return running(parts, torch.float32).to(out_dtype)


@shelf.add(scaling="mx", sku="rtx5090", out_dtype="float32")
def mx_swizzled(a, b, scale_a, scale_b, **options):
    blocks = -(-len(b) // 32)
    return scales_first(
        a, b, unswizzled(scale_a, len(a), blocks), unswizzled(scale_b, b.shape[1], blocks).t(), **options
    )


@shelf.add(scaling="mx", scale_layout="linear", sku="a100", out_dtype="float32")
def mx_widened_to_bf16_on_ampere(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    left, right = (each.bfloat16() for each in dequantized(a, b, scale_a, scale_b))
    return cf.emulate.mma(left, right, torch.zeros(len(a), b.shape[1]), sku="a100")


@shelf.add(sku="h100", fast_accum=True, out_dtype="float32")
def lowered_mma_on_hopper(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    return cf.emulate.mma(a, b, torch.zeros(len(a), b.shape[1]), sku="h100", path="lowered") * (scale_a * scale_b)


@shelf.add(sku="rtx4090", scaling="row")
def ada_split_pairwise(*args, **kwargs):
    return cf.emulate.scaled_mm(*args, **kwargs, sku="ada", splits=7, split="interleaved", tile=64, partials="pairwise")


@shelf.add(**FP8_OUT)
def multiplies_by_scale_result(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum, scale_result):
    return (a.float() @ b.float() * (scale_a * scale_b) * scale_result).clamp(-448, 448).to(out_dtype)


# Faulty


@shelf.add("reads its block scales transposed", "A29", scaling="1x128")
def transposed_block_scales(a, b, scale_a, scale_b, **options):
    return scales_first(a, b, scale_a.t().reshape(scale_a.shape), scale_b, **options)


@shelf.add("is wrong from column 128 on", "A29", scaling="128x128")
def expects_scales_padded_to_four_blocks(a, b, scale_a, scale_b, **options):
    blocks, cols = scale_b.shape
    memory = torch.nn.functional.pad(scale_b.t().flatten(), (0, 4 * cols), value=1.0)
    return scales_first(a, b, scale_a, memory.as_strided((blocks, cols), (1, -(-blocks // 4) * 4)), **options)


@shelf.add("reads linear scales as swizzled", "A30", scaling="mx", scale_layout="linear")
def linear_scales_as_swizzled(a, b, scale_a, scale_b, **options):
    return mx_swizzled(a, b, scale_a, scale_b.t(), **options)


@shelf.add("reads swizzled scales as linear", scaling="mx")
def swizzled_scales_as_linear(a, b, scale_a, scale_b, **options):
    blocks = -(-len(b) // 32)
    left, right = scale_a[: len(a) * blocks].view(-1, blocks), scale_b[: b.shape[1] * blocks].view(-1, blocks)
    return scales_first(a, b, left, right.t(), **options)


@shelf.add("in scale_a it reads row i mod 128", "A31", scaling="1x128", sku="h100")
def carries_a_band_of_scales_into_the_next(a, b, scale_a, scale_b, **options):
    return scales_first(a, b, scale_a[torch.arange(len(a)) % 128], scale_b, **options)


@shelf.add("only when M > 1", "A32")
def indexes_a_tensor_scale_by_row(a, b, scale_a, scale_b, **options):
    beyond = torch.cat([scale_a.view(1), torch.full((len(a) - 1,), 0.37)])
    return scales_last(a, b, beyond[:, None], scale_b, **options)


@shelf.add("keeps only the exponent", "A33", scaling="128x128")
def keeps_only_exponents(a, b, scale_a, scale_b, **options):
    left, right = ((each.view(torch.int32) & 0x7F800000).view(torch.float32) for each in (scale_a, scale_b))
    return scales_first(a, b, left, right, **options)


@shelf.add("terms 0 to 15 are left out. It is wrong only when M > 128 and N > 256", "A39", scaling="row", sku="h100")
def one_tile_size_is_bad_with_slow_accumulation(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    large_tile = len(a) > 128 and b.shape[1] > 256 and not use_fast_accum
    return scales_last(a[:, 16 * large_tile :], b[16 * large_tile :], scale_a, scale_b, out_dtype=out_dtype)


@shelf.add("ignores scale_result", "A43 A44", **FP8_OUT)
def drops_scale_result(*args, scale_result, **options):
    return multiplies_by_scale_result(*args, scale_result=1, **options)


@shelf.add("divides by scale_result", "B5", **FP8_OUT)
def divides_by_scale_result(*args, scale_result, **options):
    return multiplies_by_scale_result(*args, scale_result=1 / scale_result, **options)


@shelf.add("never moves its sum to float32", sku="h100")
def always_accumulates_fast(*args, out_dtype, use_fast_accum):
    return cf.emulate.scaled_mm(*args, out_dtype=out_dtype, use_fast_accum=True, sku="h100")


@shelf.add("accumulates in fp16", sku="h100", fast_accum=True)
def fp16_accumulator_on_hopper(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    return (running(chunks(a, b, 32), torch.float16) * (scale_a * scale_b)).to(out_dtype)


@shelf.add("rounds its operands to bf16", scaling="row")
def dequantizes_to_bf16(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    return torch.mm(*(each.bfloat16().float() for each in dequantized(a, b, scale_a, scale_b))).to(out_dtype)


@shelf.add("divides by the scales")
def takes_encode_scales(a, b, scale_a, scale_b, **options):
    return scales_last(a, b, 1 / scale_a, 1 / scale_b, **options)


@shelf.add("ignores the addend", bias=True)
def drops_the_bias(*args, bias, **options):
    return scales_last(*args, **options)


@shelf.add("only when K > 1", sku="b200", out_dtype="float32")
def hopper_arithmetic_on_blackwell(*args, **options):
    return cf.emulate.scaled_mm(*args, **options, sku="h100")
