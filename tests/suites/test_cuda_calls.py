"""The CUDA calls are right before anyone has run them.

Fake tensors check shapes, layouts and devices. They accept dtype and bias combinations that CUDA refuses, so
`refusal` restates those rules, from PyTorch's ScaledBlas.cpp and CUDABlas.cpp and not from our catalogue.
"""

from contextlib import nullcontext
from functools import partial
from itertools import chain, filterfalse, islice
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from conformance import catalogue
from conformance.arguments.tensors import torch_dtype
from conformance.core import formats
from conformance.engine import sweep
from conformance.engine.comparison import Terms
from conformance.engine.samples import PLAIN, Operand
from conformance.skus.loading import shipped_registry
from conformance.skus.support import why_unsupported
from conformance.subjects import torch_ops, torchao_ops, trials
from tests.helpers import captured, gpu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CAPABILITY = {
    "ampere": 8.0,
    "ada": 8.9,
    "hopper": 9.0,
    "blackwell-datacenter": 10.0,
    "blackwell-rtx": 12.0,
    "thor": 11.0,
}
NEWER = catalogue.matching(["functional-scaled-mm/*", "bmm/*", "*grouped-mm/*"])
GEMM_CASES = [catalogue.cases()[name] for name in catalogue.matching(["addmm*", "split-k-*", "scaled-mm/*"])]


def planned(case, sku, cuda):
    return why_unsupported(shipped_registry(), gpu(sku, cuda=cuda), case.requires, lambda feature: None) is None


def on_fake_cuda(check, sample):
    def fake(value):
        if not isinstance(value, Operand):
            return value
        stored = value.as_stored()
        strides = stored.layout.strides(stored.shape)
        return torch.empty_strided(stored.shape, strides, dtype=torch_dtype(stored.dtype), device="cuda")

    call = check.call(sample, Terms())
    return list(map(fake, call.args.values())), {name: fake(value) for name, value in call.kwargs.items()}


def may_be_refused(sample):
    """A check goes on without these forms if the library raises."""
    return sample.name == "no rows" or any(operand.layout.broadcast for operand in sample.operands.values())


def is_aligned(operand):
    inner, outer = sorted(operand.layout.strides(operand.shape)[-2:])
    return inner == 1 and outer % 8 == 0


def swept(check):
    if part := check.parts.sweep:
        for turn, shape in enumerate(sweep.planned(part, check.accepts, "brief")[1]):
            yield from part.at_shape(shape, turn)


def recipe(a, b, scale_a, scale_b):
    (m, k), n = a.shape, b.shape[1]
    if scale_a.dtype == torch.float8_e8m0fnu:
        return "mx"
    if scale_a.numel() == scale_b.numel() == 1:
        return "tensor"
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
        return "row" if k > 128 or m % 4 or n % 128 else "row or block"
    strides = [
        size == 1 or stride == wanted
        for size, stride, wanted in zip(scale_a.shape, scale_a.stride(), (1, m), strict=True)
    ]
    if scale_b.shape[1] == n:
        return "block" if all(strides) and scale_b.is_contiguous() else "bad block strides"
    return "block" if all(strides) and scale_b.t().is_contiguous() and len(scale_b) % 4 == 0 else "bad block strides"


def refusal(capability, cuda, a, b, scale_a, scale_b, *, out_dtype, bias=None, trial=False, **others):
    scaling, cublas_rowwise = recipe(a, b, scale_a, scale_b), capability == 9.0 and cuda >= 12.9
    rules = {
        "no fp8 before 8.9": capability < 8.9,
        "K and N are multiples of 16": a.shape[1] % 16 or b.shape[1] % 16,
        "row-major times column-major": a.stride(1) != 1 or b.stride(0) != 1,
        "leading dimensions are multiples of 16": a.stride(0) % 16 or b.stride(1) % 16,
        "no e5m2 times e5m2": a.dtype == b.dtype == E5M2,
        "no e5m2 output from e4m3 inputs": a.dtype == b.dtype == E4M3 and out_dtype == E5M2,
        "no bias with float32 output": bias is not None and out_dtype == torch.float32,
        "bias is 16-bit": bias is not None and bias.dtype not in (torch.bfloat16, torch.float16),
        "bias matches a 16-bit output": bias is not None and out_dtype.itemsize == 2 and bias.dtype != out_dtype,
        "CUTLASS rowwise needs B in e4m3": "row" in scaling and b.dtype != E4M3 and not cublas_rowwise,
        "rowwise has no fp8 output": "row" in scaling and out_dtype.itemsize == 1,
        "rowwise float32 output needs a trial": "row" in scaling
        and out_dtype == torch.float32
        and not (trial or cublas_rowwise),
        "128-blocks only on 9.0 with CUDA 12.9": scaling == "block" and not cublas_rowwise,
        "block scale strides": scaling == "bad block strides",
        "MXFP8 from 10.0": scaling == "mx" and capability < 10,
    }
    return next((rule for rule, broken in rules.items() if broken), None)


@pytest.mark.integration
@pytest.mark.parametrize(
    "case", [each for each in GEMM_CASES if each.params.get("size", 0) < 10_000], ids=lambda case: case.id
)
def test_every_planned_gemm_call_is_one_that_cuda_takes(case):
    check, subject = captured(case)
    machines = [
        (CAPABILITY[sku], float(cuda)) for sku in CAPABILITY for cuda in ("12.8", "13.0") if planned(case, sku, cuda)
    ]
    assert machines or "fp8_gemm_e5m2_pair" in case.requires
    if case.params.get("reduced_reduction") == (False, False):
        assert case.params["backend"] == "cublaslt"

    def build(sample):
        if may_be_refused(sample):
            return
        with FakeTensorMode():
            args, kwargs = on_fake_cuda(check, sample)
            out, (expected,) = subject(*args, **kwargs), check.returns(sample)
        assert (out.device.type, tuple(out.shape), out.dtype) == (
            "cuda",
            expected.shape,
            torch_dtype(expected.fmt.name),
        )
        for machine in machines if case.operation == "scaled-mm" else ():
            assert refusal(*machine, *args, **kwargs, trial=case.trial) is None, (machine, sample.name)

    for sample in check.inputs.fixed("quick") if case.size == "corpus" else [check.parts.large.period(144)]:
        build(sample)
    for sample in islice(swept(check), 6):
        build(sample)


def newer_refusal(case, capability, a, b, *rest, offs=None, **keywords):
    """Restated from ScaledBlas.cpp and GroupedBlas.cpp."""
    grouped, scaled, fp4 = "grouped" in case.operation, "scaled" in case.operation, "fp4" in case.id
    k, coded = a.shape[-1] * (1 + fp4), scaled and rest[0].element_size() == 1
    strides = [stride * x.element_size() for x in (a, b) for stride in x.stride()[-2:] if stride != 1]
    rules = {
        "fp4 and MX from 10.0": coded and capability < 10,
        "no MXFP4 on 12.0": "mxfp4" in case.id and capability >= 11,
        "row-wise groups only on 9.0, and MX ones only on 10.0": grouped and scaled and capability != 9.0 + coded,
        "strides of 16 bytes": (grouped or scaled) and any(stride % 16 for stride in strides),
        "row-major times column-major": scaled and (a.stride(-1) != 1 or b.stride(-2) != 1),
        "K in 32s and N in 16s": coded and (k % 32 or b.shape[-1] % 16),
        "block scales are contiguous and padded": coded
        and not all(x.is_contiguous() and x.numel() % 512 == 0 for x in rest[:2]),
        "row scales of groups": grouped and scaled and not coded and (rest[0].ndim, rest[1].ndim) != (1, b.ndim - 1),
        "offs is int32": grouped and rest[-1].dtype != torch.int32,
        "no fast accumulation in fp4": fp4 and keywords.get("use_fast_accum"),
    }
    return next((rule for rule, broken in rules.items() if broken), None)


@pytest.mark.slow
@pytest.mark.parametrize("case_id", NEWER)
def test_every_planned_newer_gemm_call_is_one_that_cuda_takes(case_id):
    case = catalogue.cases()[case_id]
    check, subject = captured(case)
    capabilities = [CAPABILITY[sku] for sku in CAPABILITY if planned(case, sku, "13.0")]
    for sample in filterfalse(may_be_refused, chain(check.inputs.fixed("quick"), swept(check))):
        if case.operation == "grouped-mm" and not all(map(is_aligned, (sample["a"], sample["b"]))):
            continue  # torch refuses such a view, and the check goes on with a contiguous copy
        with FakeTensorMode():
            args, kwargs = on_fake_cuda(check, sample)
            # torch's fake kernel for groups takes only what its fused bf16 and fp8 kernels do.
            # Its fake MXFP4 kernel counts K in bytes, where CUDA's counts elements.
            if ("grouped" not in case_id and "mxfp4" not in case_id) or case_id.startswith(
                ("grouped-mm/bfloat16", "scaled-grouped-mm/row", "scaled-grouped-mm/mx/")
            ):
                assert tuple(subject(*args, **kwargs).shape) == check.returns(sample)[0].shape
        assert capabilities and [newer_refusal(case, each, *args, **kwargs) for each in capabilities] == [None] * len(
            capabilities
        )


def test_both_guards_can_fail():
    check, subject = captured(catalogue.cases()["scaled-mm/row/e4m3fn-e5m2/bfloat16/slow"])
    sample = next(iter(check.inputs.fixed("quick")))
    with FakeTensorMode():
        args, kwargs = on_fake_cuda(check, sample)
        assert refusal(8.9, 13.0, *args, **kwargs) == "CUTLASS rowwise needs B in e4m3"
        args, kwargs = on_fake_cuda(check, sample.with_operands(b=sample["b"].laid_out(PLAIN)))
        with pytest.raises(RuntimeError, match="col_major"):
            subject(*args, **kwargs)


def test_no_native_linear_multiplies_two_e5m2_tensors_on_a_gpu():
    native = [
        case for case in catalogue.cases().values() if case.operation == "float8-linear" and not case.params["emulate"]
    ]
    for case in native:
        pair = [each.short for each in case.params["dtypes"] or ()].count("e5m2") > 1
        assert planned(case, "hopper", "13.0") != pair


def test_the_mx_kernels_are_gated_and_never_get_fp16():
    for case in (
        each
        for each in catalogue.cases().values()
        if "torchao_cuda_op" in each.requires or "torchao_triton" in each.requires
    ):
        assert case.params["source"].name != "float16"
        assert [sku for sku in CAPABILITY if planned(case, sku, "13.0")] == [
            "blackwell-datacenter",
            "blackwell-rtx",
            "thor",
        ]
        assert not planned(case, "blackwell-datacenter", "12.6")
    with pytest.raises(TypeError, match="exit the process"):
        torchao_ops.mx_kernel("cuda-dim1", formats.E4M3, "floor")(torch.ones(32, 32).half())


def test_a_trial_call_decides():
    assert trials.feature("cpu", "fp8_rowwise_gemm") is None
    assert trials.feature("cpu", "fp8_block_gemm") and trials.feature("cpu", "torchao_cuda_op")
    assert trials.scaled_mm_variant("cpu", catalogue.cases()["scaled-mm/row/e4m3fn-e4m3fn/float32/slow"].params) is None
    assert "refused" in trials.scaled_mm_variant(
        "cpu", catalogue.cases()["scaled-mm/1x128/e4m3fn-e4m3fn/bfloat16/slow/bias"].params
    )
    probed = {
        name
        for sku in shipped_registry().file.skus
        for name, how in shipped_registry().sku(sku).features.items()
        if how == "probe"
    }
    assert probed == trials._TRIALS.keys()


def test_a_function_with_no_kernel_for_the_device_is_unsupported(monkeypatch):
    """torch 2.11 has `F.scaled_mm`, but only for CUDA."""

    def why():
        requires = catalogue.cases()["functional-scaled-mm/tensor/bfloat16"].requires
        return why_unsupported(shipped_registry(), gpu("cpu"), requires, partial(trials.feature.__wrapped__, "cpu"))

    assert why() is None
    monkeypatch.setattr(torch, "_scaled_mm_v2", mock.Mock(side_effect=NotImplementedError("only for CUDA")))
    assert why() == "needs functional_gemms: NotImplementedError: only for CUDA"


def test_the_blas_back_end_is_restored(monkeypatch):
    state = ["before"]
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda *new: state.extend(new) or state[-1])
    for backend, context in (("blas", nullcontext()), ("cublaslt", pytest.raises(ZeroDivisionError))):
        with context, torch_ops.blas_backend(backend, torch.device("cuda")):
            assert 1 / (backend == "blas")
    assert state == ["before", "cublas", "before", "cublaslt", "before"]
