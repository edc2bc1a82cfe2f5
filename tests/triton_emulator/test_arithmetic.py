"""Casts, dots and inline PTX give the bits that the reference and the tensor-core model give."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import conformance as cf
from conformance.arguments.tensors import bits_of
from tests.kernels import in_triton

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
EVERY_CODE = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)


@triton.jit
def _apply(x, out, function: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, function(tl.load(x + at)))


def applied(function, x, dtype=None):
    out = torch.empty(len(x), dtype=dtype or x.dtype, device="cuda")
    _apply[(1,)](x, out, function, len(x))
    return out


@triton.jit
def same(x):
    return x


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("target", [E4M3, E5M2, torch.bfloat16, torch.float16])
def test_casts_round_once_and_fp8_saturates(h100, source, target):
    x = EVERY_CODE.view(source) if source != torch.float32 else (EVERY_CODE.int() * 65_537).view(source)
    x = x.masked_fill(x.isnan(), 0)
    expected = cf.reference.cast(x.double().numpy(), target, "saturate" if target.itemsize == 1 else "nonfinite")
    assert np.array_equal(bits_of(applied(same, x, target)), expected)


def test_a_cast_to_an_integer_cuts_saturates_and_takes_nan_to_0(h100):
    x = torch.tensor([-1.9, 2.9, 3e9, -3e9, torch.nan, torch.inf, 300, 40_000])
    assert applied(same, x, torch.int32).tolist() == [-1, 2, 2**31 - 1, -(2**31), 0, 2**31 - 1, 300, 40_000]
    assert applied(same, x, torch.int8).tolist()[-2:] == [44, -1]


@triton.jit
def _of_integers(x):
    return x // 4 * 100 + x % 4 + (x.to(tl.uint32) >> 31).to(tl.int32) * 10_000


def test_integers_divide_toward_zero(h100):
    assert applied(_of_integers, torch.tensor([7, -7], dtype=torch.int32)).tolist() == [103, 9897]


@triton.jit
def _in_16_bits(x):
    return -(x * x + x) / 3


def test_bf16_arithmetic_rounds_each_step(h100):
    x = torch.linspace(-9, 9, 256).bfloat16()
    assert torch.equal(applied(_in_16_bits, x), -(x * x + x) / 3)


@triton.jit
def _of_libdevice(x):
    return libdevice.tanh(x) + libdevice.round(x) + libdevice.float2int_rd(x) + libdevice.popc(x.to(tl.int32) & 7)


def test_libdevice(h100):
    x = torch.tensor([-2.5, 0.49999997, 0.5, 7.25])
    torch.testing.assert_close(applied(_of_libdevice, x), x.tanh() + torch.tensor([-3 - 3 + 2, 0, 1, 7 + 7 + 3]))


@triton.jit
def _fp4_pair(x):
    code: tl.constexpr = "{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, $1, $2; mov.b32 $0, {t, t, 0, 0}; }"
    return tl.inline_asm_elementwise(code, "=r,f,f", [x, -x], tl.int32, True, 1)


@triton.jit
def _reversed_bytes(x):
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x0123;", "=r,r", [x], tl.uint8, True, 4)


@triton.jit
def _guarded(x):
    code: tl.constexpr = "{.reg .pred p; setp.lt.f32 p, $1, 0f00000000; mov.f32 $0, $1; @p ex2.approx.f32 $0, $1;}"
    return tl.inline_asm_elementwise(code, "=f,f", [x], tl.float32, True, 1)


def test_inline_ptx(h100):
    assert applied(_fp4_pair, torch.tensor([1.0, 100.0]), torch.int32).tolist() == [0x2A2A, 0x7F7F]
    assert applied(_reversed_bytes, torch.arange(8, dtype=torch.uint8)).tolist() == [3, 2, 1, 0, 7, 6, 5, 4]
    assert applied(_guarded, torch.tensor([-2.0, 3.0])).tolist() == [0.25, 3]


@triton.jit
def _dot(a, b, c, M: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns, terms = tl.arange(0, M)[:, None], tl.arange(0, 64)[None, :], tl.arange(0, K)
    left, right = tl.load(a + rows * K + terms[None, :]), tl.load(b + terms[:, None] * 64 + columns)
    tl.store(c + rows * 64 + columns, tl.dot(left, right, tl.load(c + rows * 64 + columns), PRECISION))


def operands(dtype, rows=64, terms=64):
    torch.manual_seed(0)
    return torch.randn(rows, terms).to(dtype), torch.randn(terms, 64).to(dtype), torch.randn(rows, 64)


def dot(sku, a, b, c, precision=None):
    with cf.emulate.gpu(sku):
        _dot[(1,)](a, b, out := c.clone(), *a.shape, precision)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("sku", ["l40s", "h100", "b200", "rtx5090"])
@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16, torch.float32])
def test_a_dot_has_the_gpu_s_adder(sku, dtype):
    a, b, c = operands(dtype)
    a[40:], c[40:] = 0, 0  # as padding is
    assert torch.equal(dot(sku, a, b, c), cf.emulate.mma(a, b, c, sku=sku))


def test_padding_times_inf_is_nan():
    a, b, c = operands(torch.bfloat16)
    a[40:], c[40:], b[0, 0] = 0, 0, torch.inf
    assert dot("h100", a, b, c)[40:, 0].isnan().all()


def test_a_small_fp8_tile_runs_on_the_fp16_instruction():
    a, b, c = operands(E4M3, rows=32)
    assert torch.equal(dot("h100", a, b, c), cf.emulate.mma(a.half(), b.half(), c, sku="h100"))


@pytest.mark.slow
def test_each_precision_of_float32_is_as_good_as_it_should_be():
    a, b, c = operands(torch.float32)
    exact = c.double() + a.double() @ b.double()
    errors = [float((dot("h100", a, b, c, each) - exact).abs().max()) for each in ("tf32", "bf16x3", "tf32x3", "ieee")]
    assert 0.1 > errors[0] > 20 * errors[1] > 100 * max(errors[2:]) > 0


@pytest.mark.slow
def test_an_h100_promotes_only_when_it_is_asked_to():
    a, b, _ = operands(E4M3, terms=1024)
    one = torch.ones(())
    with cf.emulate.gpu("h100"):
        promoted, fast = (in_triton.scaled_mm(a, b, one, one, torch.float32, is_fast) for is_fast in (False, True))
    for result, is_fast in ((promoted, False), (fast, True)):
        model = cf.emulate.scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=is_fast, sku="h100")
        assert torch.equal(result, model)
    assert not torch.equal(promoted, fast)


@triton.jit
def _scaled(a, b, scale_a, scale_b, out, FORMAT: tl.constexpr, BYTES: tl.constexpr):
    rows, terms, blocks = tl.arange(0, 128)[:, None], tl.arange(0, BYTES)[None, :], tl.arange(0, 4)[None, :]
    left, right = tl.load(a + rows * BYTES + terms), tl.load(b + rows * BYTES + terms).T
    scales = tl.load(scale_a + rows * 4 + blocks), tl.load(scale_b + rows * 4 + blocks)
    tl.store(out + rows * 128 + rows.T, tl.dot_scaled(left, scales[0], FORMAT, right, scales[1], FORMAT))


@pytest.mark.slow
@pytest.mark.parametrize(("sku", "name"), [("b200", "e4m3"), ("b200", "e2m1"), ("h100", "e4m3")])
def test_a_scaled_dot_is_native_where_the_gpu_has_it(sku, name):
    torch.manual_seed(0)
    a, b = (torch.randn(128, 128).to(E4M3) if name == "e4m3" else torch.randint(256, (128, 64)).byte() for _ in "ab")
    scale_a, scale_b = torch.randint(120, 135, (2, 128, 4), dtype=torch.uint8)
    out, zeros = torch.empty(128, 128), torch.zeros(128, 128)
    with cf.emulate.gpu(sku):
        _scaled[(1,)](a, b, scale_a, scale_b, out, name, a.shape[1])
    if sku == "h100":
        a, b = (x.float() * 2 ** (s.float() - 127).repeat_interleave(32, 1) for x, s in ((a, scale_a), (b, scale_b)))
        assert torch.equal(out, cf.emulate.mma(a.bfloat16(), b.bfloat16().T, zeros, sku=sku))
    else:
        a, b = (x if name == "e4m3" else x.view(torch.float4_e2m1fn_x2) for x in (a, b))
        assert torch.equal(out, cf.emulate.mma(a, b.T, zeros, sku=sku, scale_a=scale_a, scale_b=scale_b.T))


@pytest.mark.slow
def test_a_gpu_refuses_what_it_lacks_with_triton_s_own_errors():
    with pytest.raises(triton.CompilationError, match="fp8e4nv"):
        dot("a100", *operands(E4M3))
    large = operands(torch.bfloat16, 128, 512)
    dot("h100", *large)
    with pytest.raises(triton.OutOfResources, match=r"shared memory.*101376"):
        dot("rtx3090", *large)
