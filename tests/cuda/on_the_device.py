"""Every public check on a `cuda` device. `test_stand_in.py` runs this file on the stand-in, which is no GPU."""

import copy
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import conformance as cf
from conformance.core.errors import DeviceLost
from conformance.ops.derived.tracing import recurrent_cells
from tests.kernels import any_kernel, gradients, mx

E4M3 = torch.float8_e4m3fn


def on_cuda(function):
    def kernel(*args, **kwargs):
        assert all(x.is_cuda for x in args if isinstance(x, torch.Tensor))
        return function(*args, **kwargs)

    return kernel


def quantised(x, top=448):
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / top
    return (x.float() / scales).clamp(-448, 448).to(E4M3), scales


def scaled_mm(a, b, scale_a, scale_b, out_dtype, gain=1, **options):
    return (a.float() @ b.float() * scale_a * scale_b * gain).to(out_dtype)


def norm_inputs(rows=5):
    return torch.randn(rows, 64).bfloat16().requires_grad_(), torch.randn(64).bfloat16().requires_grad_()


def norm(fault):
    return lambda x, weight: gradients.Norm.apply(x, weight, False, fault)


def with_gradients(kernel, **options):
    inputs = [x.detach().cuda().requires_grad_() for x in norm_inputs(512)]
    return cf.assert_gradients_match(kernel, gradients.rms_norm, *inputs, **options)


def cast(x, limit=448):
    return x.float().clamp(-limit, limit).to(E4M3)


def addmm(c, a, b, *, beta, alpha, gain=1):
    product = a.float() @ b.float() * alpha
    return (product + c.float() * beta * gain if beta else product).to(a.dtype)


def grouped_mm(a, b, offs, gain=1):
    ends = offs.tolist()
    parts = [a[start:end].float() @ weights.float() for start, end, weights in zip([0, *ends], ends, b, strict=False)]
    return F.pad(torch.cat(parts) * gain, (0, 0, 0, len(a) - ends[-1])).to(a.dtype)


def dequantised(codes, scales, gain=1):
    return (codes.double() * scales * gain).float()


# Each check, a right kernel, a wrong one, and words of its diagnosis.
CHECKS = {
    "check_cast": (
        partial(cf.check_cast, source="bfloat16", target=E4M3),
        cast,
        partial(cast, limit=240),
        "clamps at 240",
    ),
    "check_matmul": (
        cf.check_matmul,
        lambda a, b: (a.float() @ b.float()).to(a.dtype),
        lambda a, b: (a[:, :-1].float() @ b[:-1].float()).to(a.dtype),
        "drops the last",
    ),
    "check_scaled_mm": (cf.check_scaled_mm, scaled_mm, partial(scaled_mm, gain=2), "wrong"),
    "check_addmm": (cf.check_addmm, addmm, partial(addmm, gain=2), "wrong"),
    "check_grouped_mm": (cf.check_grouped_mm, grouped_mm, partial(grouped_mm, gain=2), "wrong"),
    "check_mx_cast": (cf.check_mx_cast, mx.quantize, partial(mx.quantize, exponent=mx.floor), "floor"),
    "check_dequantize": (
        partial(cf.check_dequantize, block=(1, None), target="float32"),
        dequantised,
        partial(dequantised, gain=2),
        "wrong",
    ),
    "check_quantize": (
        partial(cf.check_quantize, block=(1, None), finite_only=True),
        quantised,
        partial(quantised, top=300),
        "scale",
    ),
    "check_kernel": (
        lambda kernel, **options: cf.check_kernel(
            kernel, gradients.rms_norm, norm_inputs, sizes={"rows": [1, 9]}, **options
        ),
        norm(None),
        norm("no projection"),
        "The formula differs. At rows=",
    ),
    "assert_gradients_match": (with_gradients, norm(None), norm("a 16-bit sum"), "this is rounding"),
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_fails_explains_and_replays(name):
    check, right, wrong, words = CHECKS[name]
    assert check(on_cuda(right))
    verdict = check(on_cuda(wrong), raises=False)
    assert not verdict and words in verdict.diagnosis
    assert cf.replay(verdict.witness.path, on_cuda(right))
    assert not cf.replay(verdict.witness.path, on_cuda(wrong), raises=False)
    assert not cf.replay(verdict.witness.path, raises=False)


def test_results_that_are_given():
    x, weight = torch.randn(2, 64, 64, device="cuda").bfloat16()
    judges = [
        lambda gain: cf.assert_gemm_close(x @ weight * gain, x, weight, reduced_reduction=False, raises=False),
        lambda gain: cf.assert_matches(x.tanh() * gain, torch.tanh, x, raises=False),
        lambda gain: cf.assert_quantized(*quantised(x * gain), x, block=(1, None), raises=False),
        lambda gain: cf.assert_quantized(*quantised(x.tanh() * gain), torch.tanh, x, block=(1, None), raises=False),
    ]
    for judge in judges:
        assert judge(1) and not cf.replay(judge(1.25).witness.path, raises=False)


def test_assert_close_and_the_probe():
    x = torch.randn(8, device="cuda")
    cf.assert_close(x + 1e-3, x, atol=2e-3, rtol=0)
    with pytest.raises(AssertionError):
        cf.assert_close(x + 1e-3, x, atol=1e-4, rtol=0)
    model = on_cuda(lambda a, b: cf.emulate.mma(a.cpu(), b.cpu(), torch.zeros(len(a), b.shape[1]), sku="h100").cuda())
    assert cf.probe(model, dtype="e4m3fn").candidates[0].alignment_bits == 13


def test_ties_and_routing():
    inputs = [x.cuda() for x in any_kernel.moe_inputs(any_kernel.drawn("normal", 0), torch.bfloat16, 16, 32, 16, 4)]
    assert cf.assert_matches(any_kernel.moe_with_a_wide_router(*inputs), any_kernel.moe, *inputs)
    assert not cf.assert_matches(any_kernel.moe(*inputs, rank=1), any_kernel.moe, *inputs, raises=False)
    scores = (inputs[0] * 32).sigmoid()
    places = 31 - scores.flip(-1).argsort(dim=-1, descending=True, stable=True)[:, :4]
    assert cf.assert_matches(places, lambda x: x.topk(4).indices, scores)


def test_the_order_of_atomics_changes_no_verdict():
    kept = {}

    def reference(rows, index):
        out = torch.empty(8, 64, device=rows.device).zero_().index_add_(0, index, rows.exp())
        kept["loss"] = out.sum()
        return out

    inputs = torch.randn(256, 64, device="cuda"), torch.arange(256, device="cuda") % 8
    first, second = reference(*inputs), reference(*inputs)
    verdicts = [cf.assert_matches(first, reference, *inputs) for _ in range(2)]
    assert not torch.equal(first, second) and not torch.are_deterministic_algorithms_enabled()
    assert verdicts[0].checked == first.numel() and verdicts[0].tolerance_used == verdicts[1].tolerance_used


def test_a_backward_pass_runs_where_the_limits_of_the_check_hold():
    threads = set()

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, incoming):
            threads.add(threading.get_ident())
            return incoming * 2

    x = torch.randn(4, 8, device="cuda", requires_grad=True)
    assert cf.assert_gradients_match(Noting.apply, lambda x: x * 2, x) and threads == {threading.get_ident()}
    Noting.apply(x).sum().backward()
    assert len(threads) == 2


def test_results_and_inputs_may_lie_on_both_devices():
    def reference(x, lengths, gain=1):
        assert lengths.is_cpu
        return x[: int(lengths[0])].exp() * gain, (x > 0).sum(-1).cpu()

    inputs = torch.randn(4, 64, device="cuda"), torch.tensor([3, 1])
    assert cf.assert_matches(reference(*inputs), reference, *inputs)
    verdict = cf.assert_matches(reference(*inputs, 2), reference, *inputs, raises=False)
    assert cf.replay(verdict.witness.path, reference)


def test_a_batch_norm_keeps_its_statistics():
    module, x = torch.nn.BatchNorm2d(4).cuda(), torch.randn(8, 4, 3, 3, device="cuda")
    assert cf.assert_matches(torch.nn.BatchNorm2d(4).cuda()(x), module, x) and not module.running_mean.any()
    assert torch.backends.cudnn.enabled


def test_a_grid_sample_does_not_go_to_cudnn():
    image, grid = torch.randn(1, 2, 8, 8), torch.rand(1, 4, 4, 2) * 2 - 1
    reference = partial(F.grid_sample, align_corners=True)
    assert cf.assert_matches(reference(image, grid).cuda(), reference, image.cuda(), grid.cuda())


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_matches_the_cpu_s(kind):
    """The stand-in has no fused cells, so it takes ours. The CPU's layer, which needs none, is the kernel."""
    cells = torch.library.Library("aten", "IMPL")
    cells.impl("_thnn_fused_lstm_cell", recurrent_cells.lstm, "CUDA")
    cells.impl("_thnn_fused_gru_cell", recurrent_cells.gru, "CUDA")
    on_the_host, x = kind(8, 8), torch.randn(3, 2, 8, device="cuda", requires_grad=True)
    with torch.backends.cudnn.flags(enabled=False):
        module = copy.deepcopy(on_the_host).cuda()
    result, incoming = on_the_host(x.cpu())[0], torch.randn(3, 2, 8)
    found = [each.cuda() for each in torch.autograd.grad(result, [x, *on_the_host.parameters()], incoming)]

    def reference(x):
        return module(x)[0]

    assert cf.assert_matches(result.cuda(), reference, x)
    assert cf.assert_gradients_match(found, reference, x, grad_outputs=incoming.cuda())
    cells._destroy()


@pytest.mark.parametrize(
    ("reference", "make", "words"),
    [
        (torch.exp, lambda: torch.randn(4, generator=torch.Generator()), "the default device is the GPU"),
        (lambda x: x + torch.arange(4), lambda: torch.randn(4), "Only make has a default device"),
    ],
)
def test_a_tensor_on_the_wrong_device_is_explained(reference, make, words):
    with pytest.raises(cf.InputError, match=words):
        cf.check_kernel(torch.exp, reference, make)


def test_a_lost_device_names_the_input_and_the_way_on(monkeypatch):
    def lost(device=None):
        raise RuntimeError("CUDA error: misaligned address")

    def kernel(x):
        if not x.is_contiguous():
            monkeypatch.setattr(torch.cuda, "synchronize", lost)
        return x * 2

    with pytest.raises(DeviceLost, match=r"rows=3, with x as a view.*contiguous_only.*pytest -n 1"):
        cf.check_kernel(kernel, lambda x: x * 2, lambda rows: torch.randn(rows, 8), sizes={"rows": [3]})
