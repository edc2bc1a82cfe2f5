from functools import partial

import torch

import conformance as cf
from tests.kernels import Shelf

shelf = Shelf(cf.check_addmm)
STRICT = {"reduced_reduction": False}


def finish(product, c, beta, alpha, dtype=None):
    return (alpha * product + (beta * c.to(product.dtype) if beta else 0)).to(dtype or c.dtype)


def chunks(a, b, length):
    return [a[:, k : k + length].float() @ b[k : k + length].float() for k in range(0, max(len(b), 1), length)]


def running(parts, dtype):
    total = torch.zeros_like(parts[0], dtype=dtype)
    for part in parts:
        total = (total.float() + part).to(dtype)
    return total.float()


def split(a, b, count):
    return chunks(a, b, max(-(-len(b) // count), 1))


# Correct


@shelf.add(dtype="float16", **STRICT)
def torch_addmm(c, a, b, *, beta, alpha):
    return torch.addmm(c, a, b, beta=beta, alpha=alpha)


@shelf.add(**STRICT)
def in_float32(c, a, b, *, beta, alpha):
    return finish(a.float() @ b.float(), c, beta, alpha)


@shelf.add(dtype="float32")
def in_float64(c, a, b, *, beta, alpha):
    return finish(a.double() @ b.double(), c, beta, alpha)


@shelf.add(dtype="float32")
def tiles_backwards(c, a, b, *, beta, alpha):
    return finish(running(chunks(a, b, 16)[::-1], torch.float32), c, beta, alpha)


@shelf.add(dtype="float32")
def one_term_at_a_time(c, a, b, *, beta, alpha):
    total = torch.zeros(len(a), b.shape[1])
    for column, row in zip(a.t().unsqueeze(2), b, strict=True):
        total += column * row
    return finish(total, c, beta, alpha)


@shelf.add(**STRICT)
def starts_from_the_addend(c, a, b, *, beta, alpha):
    start = beta * c.float().expand(len(a), -1) if beta else torch.zeros(len(a), b.shape[1])
    return running([start, *chunks(a.float() * alpha, b, 64)], torch.float32).to(c.dtype)


@shelf.add(dtype="float16", reduced_reduction=(False, False))
def pairwise(c, a, b, *, beta, alpha):
    return finish(torch.stack(chunks(a, b, 32)).sum(0), c, beta, alpha)


@shelf.add(reduced_reduction=True)
def output_type_partials_with_the_flag_on(c, a, b, *, beta, alpha):
    return finish(sum(part.to(c.dtype).float() for part in split(a, b, 8)), c, beta, alpha)


@shelf.add(dtype="float16", reduced_reduction=True)
def in_place_partials_with_the_flag_on(c, a, b, *, beta, alpha):
    start = beta * c.float().expand(len(a), -1) if beta else torch.zeros(len(a), b.shape[1])
    return running([start, *(alpha * part for part in split(a, b, 29))], c.dtype).to(c.dtype)


@shelf.add(dtype="float16", fp16_accumulation=True, **STRICT)
def fp16_accumulator_with_the_flag_on(c, a, b, *, beta, alpha):
    return finish(running(chunks(a, b, 16), torch.float16), c, beta, alpha)


def tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32).where(x.isfinite(), x)


@shelf.add(dtype="float32", tf32=True, sku="a100")
def tf32_with_the_flag_on(c, a, b, *, beta, alpha):
    return finish(tf32(a) @ tf32(b), c, beta, alpha)


@shelf.add(sku="h100", **STRICT)
def hopper_split_in_float32(c, a, b, *, beta, alpha):
    return cf.emulate.addmm(c, a, b, beta=beta, alpha=alpha, sku="h100", splits=5, split="interleaved", tile=64)


@shelf.add(multiple_of=(16, 8, 32), contiguous_only=True, finite_only=True, addend_ranks=[1], allow_empty=False)
def strict_about_its_inputs(c, a, b, *, beta, alpha):
    assert all(each.is_contiguous() and each.isfinite().all() for each in (a, b, c)) and c.ndim == 1
    assert len(a) % 16 == len(c) % 8 == len(b) % 32 == 0 < len(b)
    return (alpha * (a.float() @ b.float()) + beta * c.float()).to(c.dtype)


# Faulty


@shelf.add("the columns after the last multiple of 128 are too high by 3", "A36", multiple_of=(1, 8, 1))
def wrong_past_the_last_whole_tile_of_a_wide_result(c, a, b, *, beta, alpha):
    result = in_float32(c, a, b, beta=beta, alpha=alpha)
    if b.shape[1] > 1000:
        result[:, b.shape[1] // 128 * 128 :] += 3
    return result


@shelf.add("drops the last K mod 64 terms", "A37", dtype="float16")
def drops_the_tail_of_k(c, a, b, *, beta, alpha):
    whole = len(b) // 64 * 64
    return in_float32(c, a[:, :whole], b[:whole], beta=beta, alpha=alpha)


@shelf.add("only when M = 1 and K > 8,192 and K is no multiple of 64. There it drops the last", "A37", dtype="float16")
def drops_the_tail_only_when_it_splits(c, a, b, *, beta, alpha):
    kernel = drops_the_tail_of_k if len(a) == 1 and len(b) > 8192 else in_float32
    return kernel(c, a, b, beta=beta, alpha=alpha)


@shelf.add("raised RuntimeError: misaligned address", "A38", dtype="float16")
def faults_on_a_misaligned_bias(c, a, b, *, beta, alpha):
    if c.ndim == 1 and beta == 1 and c.data_ptr() % 16:
        raise RuntimeError("misaligned address")
    return in_float32(c, a, b, beta=beta, alpha=alpha)


@shelf.add("ignores alpha and beta", "A45")
def drops_both_scalars(c, a, b, *, beta, alpha):
    return in_float32(c, a, b, beta=1, alpha=1)


@shelf.add("ignores alpha.")
def drops_alpha(c, a, b, *, beta, alpha):
    return in_float32(c, a, b, beta=beta, alpha=1)


@shelf.add("reads the addend when beta is 0", "A46 B6")
def multiplies_nan_by_zero(c, a, b, *, beta, alpha):
    return (alpha * (a.float() @ b.float()) + beta * c.float()).to(c.dtype)


def narrow_accumulator(dtype, length, c, a, b, *, beta, alpha):
    return finish(running(chunks(a, b, length), dtype), c, beta, alpha)


for _name, _cause, _reports, _accumulator, _length, _options in [
    ("bf16_sum_of_single_terms", "accumulates in bf16", "A47 B7", torch.bfloat16, 1, {}),
    ("bf16_sum_of_tiles", "accumulates in bf16", "", torch.bfloat16, 64, {}),
    ("bf16_sum_of_tiles_with_the_flag_off", "accumulates in bf16", "", torch.bfloat16, 16, STRICT),
    ("fp16_sum_of_fp16", "accumulates in fp16", "", torch.float16, 16, {"dtype": "float16"}),
    ("fp16_sum_of_bf16", "accumulates in fp16", "", torch.float16, 32, {"sku": "h100"}),
]:
    _kernel = partial(narrow_accumulator, _accumulator, _length)
    _kernel.__name__ = _name
    shelf.add(_cause, _reports, **_options)(_kernel)


@shelf.add("accumulates in bf16")
def tiles_added_with_bf16_operators(c, a, b, *, beta, alpha):
    total = torch.zeros(len(a), b.shape[1], dtype=a.dtype)
    for k in range(0, len(b), 32):
        total = total + a[:, k : k + 32] @ b[k : k + 32]
    return alpha * total + (beta * c if beta else 0)


@shelf.add("before it adds the addend", "A48 B8 B10", **STRICT)
def rounds_before_the_addend(c, a, b, *, beta, alpha):
    return finish((a.float() @ b.float()).to(c.dtype).float(), c, beta, alpha)


@shelf.add("split-K partial sums in the output type", "A49", sku="l40", **STRICT)
def output_type_partials_with_the_flag_off(c, a, b, *, beta, alpha):
    return output_type_partials_with_the_flag_on(c, a, b, beta=beta, alpha=alpha)


@shelf.add("rounds the product to the output type before it adds the addend", "A51", **STRICT)
def adds_a_fused_bias_in_the_output_type(c, a, b, *, beta, alpha):
    fused = c.ndim == 1 and beta == 1 and len(b) >= 256
    return (rounds_before_the_addend if fused else in_float32)(c, a, b, beta=beta, alpha=alpha)


@shelf.add("rounds alpha and beta to fp16", "B9", dtype="float16")
def alpha_in_fp16(c, a, b, *, beta, alpha):
    return in_float32(c, a, b, beta=float(torch.tensor(beta).half()), alpha=float(torch.tensor(alpha).half()))


@shelf.add("cuts its operands to TF32", dtype="float32", tf32=False, sku="h100")
def hidden_tf32(c, a, b, *, beta, alpha):
    return tf32_with_the_flag_on(c, a, b, beta=beta, alpha=alpha)


@shelf.add("truncates its output", reduced_reduction=True)
def truncates_to_bf16(c, a, b, *, beta, alpha):
    result = finish(a.float() @ b.float(), c, beta, alpha, torch.float32)
    return (result.view(torch.int32) & -65536).view(torch.float32).to(c.dtype)


@shelf.add("drops the last term")
def off_by_one(c, a, b, *, beta, alpha):
    return in_float32(c, a[:, :-1], b[:-1], beta=beta, alpha=alpha)


@shelf.add("flushes subnormals", dtype="float16")
def flushes_operands(c, a, b, *, beta, alpha):
    return in_float32(c, a * (a.abs() >= 2**-14), b * (b.abs() >= 2**-14), beta=beta, alpha=alpha)


@shelf.add("wrong only on strided views")
def assumes_packed_rows(c, a, b, *, beta, alpha):
    packed = a.as_strided(a.shape, (a.shape[1], 1)) if a.stride(1) == 1 and a.stride(0) > a.shape[1] else a
    return in_float32(c, packed, b, beta=beta, alpha=alpha)
