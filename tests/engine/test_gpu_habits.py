"""What a GPU would do differently, imitated on a CPU. tests/cuda has the rest."""

import ctypes
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import conformance as cf
from conformance.core.private_torch import Private
from conformance.plugin.project import commit_in_ci

QUICKLY = {"vary_values": False, "raises": False}


def test_views_are_aligned_and_the_gaps_of_indices_hold_indices():
    seen = set()

    def gather(cache, table):
        return cache.float()[table].sum(1)

    def ignores_strides(cache, table):
        if type(cache) is torch.Tensor and cache.stride(1) == 1:
            seen.add((cache.data_ptr() % 16, cache.stride(0) % 16, cache.is_contiguous()))
        return gather(cache, table.as_strided(table.shape, (table.shape[1], 1)))

    def make():
        return torch.randn(8, 64).to(torch.float8_e4m3fn), torch.randperm(8).view(2, 4).int()

    assert 'contiguous_only=["table"]' in cf.check_kernel(ignores_strides, gather, make, **QUICKLY).diagnosis
    assert seen == {(0, 0, True), (0, 0, False)}


def test_a_write_into_the_gaps_of_an_integer_view_is_found():
    def counts(x):
        x.add_(1)

    def counts_the_gaps_too(x):
        x.as_strided([(len(x) - 1) * x.stride(0) + x.shape[1]], [1]).add_(1) if x.stride(1) == 1 else x.add_(1)

    assert cf.check_kernel(counts, counts, lambda: torch.arange(32).view(4, 8), **QUICKLY)
    verdict = cf.check_kernel(counts_the_gaps_too, counts, lambda: torch.arange(32).view(4, 8), **QUICKLY)
    assert "between the elements" in verdict.diagnosis


@pytest.mark.parametrize("options", [{}, {"reduced_reduction": True, "matmul_operands": "tf32"}])
def test_a_kernel_runs_under_the_flags_by_which_it_is_judged(options):
    def flags():
        matmul = torch.backends.cuda.matmul
        return matmul.allow_bf16_reduced_precision_reduction, matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    def kernel(x):
        seen.add(flags())
        return x * gain

    seen, gain, before = set(), 3, flags()
    verdict = cf.check_kernel(kernel, lambda x: x * 2, lambda: torch.randn(8), **QUICKLY, **options)
    gain = 2
    assert cf.replay(verdict.witness.path, kernel) and seen == {(bool(options),) * 3} and flags() == before


@pytest.mark.integration
def test_a_function_that_used_up_its_recompiles_is_still_checked_as_compiled_code():
    def miscompiles_many_rows(graph, examples):
        return lambda *inputs: [out * 1.25 if len(out) > 256 else out for out in graph(*inputs)]

    triple = torch.compile(lambda x: 3 * x, backend=miscompiles_many_rows, dynamic=False)
    for rows in range(1, 11):
        triple(torch.ones(rows, 7))
    options = {"sizes": {"rows": [1, 512]}, "contiguous_only": True, **QUICKLY}
    verdict = cf.check_kernel(triple, lambda x: 3 * x, lambda rows: torch.randn(rows, 8), **options)
    assert "the roundings in the source do not explain" in verdict.diagnosis


def test_a_result_that_a_cuda_graph_has_taken_back_is_not_read(monkeypatch):
    """Only CUDA builds of torch can take a result back, so its refusal is imitated."""
    returned, refused, equal = [], [], torch.equal

    def refusing(first, second):
        if type(first) is torch.Tensor and any(first.data_ptr() == each.data_ptr() for each in returned[:-1]):
            refused.append(first)
            raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run")
        return equal(first, second)

    monkeypatch.setattr(torch, "equal", refusing)

    def replays_a_graph(x):
        if type(x) is not torch.Tensor:
            return x * 2
        returned.append(x * 2)
        return returned[-1]

    assert cf.check_kernel(replays_a_graph, lambda x: x * 2, lambda n: torch.randn(n, 8), sizes={"n": [3]}, **QUICKLY)
    assert refused


def test_native_code_in_a_reference_gets_no_null_pointer():
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    addresses = []

    def reference(x):
        capsule = torch.utils.dlpack.to_dlpack(x)
        addresses.append(ctypes.c_size_t.from_address(pointer_in(capsule, b"dltensor")).value)
        return 3 * x

    x = torch.randn(16)
    with pytest.raises(cf.InputError):
        cf.assert_matches(3 * x, reference, x)
    assert addresses and all(addresses)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_reference_is_not_fused():
    def gated(x, bias):
        return (x + bias) * torch.tanh(0.8 * (x + bias))

    reference, (x, bias) = torch.jit.script(gated), torch.randn(2, 16, 64)
    fuses, needs_llvm = torch._C._jit_can_fuse_on_cpu(), torch._C._jit_get_te_must_use_llvm_cpu()
    torch._C._jit_override_can_fuse_on_cpu(True), torch._C._jit_set_te_must_use_llvm_cpu(False)
    try:
        assert all(cf.assert_matches(gated(x, bias), reference, x, bias) for _ in range(2))
    finally:
        torch._C._jit_override_can_fuse_on_cpu(fuses), torch._C._jit_set_te_must_use_llvm_cpu(needs_llvm)


@pytest.mark.parametrize("name", Private, ids=lambda name: name.name)
def test_this_torch_has_each_private_name(name):
    assert name.found is not None


def test_a_renamed_private_name_breaks_only_its_own_feature(monkeypatch):
    q = torch.randn(1, 4, 8)
    result = F.scaled_dot_product_attention(q, q, q)
    monkeypatch.delattr(torch, "_scaled_dot_product_attention_math")
    with mock.patch.dict(vars(Private.ATTENTION)):
        vars(Private.ATTENTION).pop("found", None)
        with pytest.raises(cf.InputError, match=r"has no torch._scaled_dot.* which scaled_dot_product_attention in a"):
            cf.assert_matches(result, F.scaled_dot_product_attention, q, q, q)
        assert cf.assert_matches(q.exp(), torch.exp, q)


@pytest.mark.parametrize(("named", "commit"), [("HEAD", ""), ("0f3a9c", "0f3a9c")])
def test_only_a_hash_names_a_commit(named, commit):
    with mock.patch.dict("os.environ", {"BUILDKITE_BUILD_ID": "7", "BUILDKITE_COMMIT": named}, clear=True):
        assert commit_in_ci() == commit


def test_a_check_runs_where_pytorch_s_test_tools_have_frozen_the_flags(monkeypatch):
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    assert cf.check_kernel(torch.neg, torch.neg, lambda: torch.randn(8), **QUICKLY) and torch.backends.flags_frozen()
