"""Odd machines, odd files and odd tensors each work, or give a clear error."""

import threading

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import conformance as cf
from conformance.core.formats import BF16
from conformance.engine import witness
from conformance.ops.gemm.flags import Flags
from tests.helpers import overlay, python

ONES = torch.ones(4, 4)
CAST = (
    "import torch, conformance as cf; "
    "print(cf.check_cast(lambda x: x.to(torch.float8_e5m2), target='e5m2', {}).warnings)"
)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("setup", "options", "printed"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))", "", "()"),
        ("import numba.core.caching as c; c.CacheImpl._locator_classes.clear()", "", "()"),
        ("resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))", "large=['corpus', 'index']", "GiB is free"),
    ],
    ids=["a full cache", "no folder for the cache", "a memory cap"],
)
def test_a_check_works_with(setup, options, printed, tmp_path):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    result = python("-c", f"import resource; {setup}; {CAST.format(options)}", env=variables)
    assert result.returncode == 0 and printed in result.stdout, result.stderr


def test_a_damaged_emptied_or_huge_witness(tmp_path, monkeypatch):
    good = cf.check_cast(lambda x: x.half().to(torch.float8_e5m2), target="e5m2", raises=False).witness.path
    raw, path, refused = good.read_bytes(), tmp_path / "w.npz", 0
    for i in range(0, len(raw), 7):
        path.write_bytes(raw[:i] + bytes([raw[i] ^ 255]) + raw[i + 1 :])
        try:
            assert not cf.replay(path, raises=False)
        except cf.InputError:
            refused += 1
    assert refused > len(raw) // 14
    np.savez(path, **dict(np.load(good)) | {"input x": np.zeros(0, np.uint32)})
    with pytest.raises(cf.InputError, match="damaged"):
        cf.Witness.load(path)
    monkeypatch.setattr(witness, "MAX_WITNESS_BYTES", 100)
    with pytest.raises(cf.InputError, match="limit"):
        cf.Witness.load(good)


@pytest.mark.parametrize(
    "odd", [TwoTensor(ONES, ONES), ONES.to_sparse(), ONES.to("meta")], ids=["wrapper", "sparse", "meta"]
)
def test_odd_tensors(odd):
    with pytest.raises(cf.InputError, match="a is a"):
        cf.assert_gemm_close(ONES @ ONES, odd, ONES)
    assert "returned a result that is a" in cf.check_cast(lambda x: odd, raises=False).diagnosis


def test_checks_that_overlap_leave_the_flags_as_they_were():
    first, second = (Flags(reduced_reduction=False).applied(BF16) for _ in range(2))
    first.__enter__()
    thread = threading.Thread(target=second.__enter__)
    thread.start()
    thread.join()
    first.__exit__(None, None, None)
    assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    second.__exit__(None, None, None)
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('cases: "\\UFFFFFFFF"', "not valid YAML"),
        ("cases: cast/*, region: {magnitude: large}", "is not a condition"),
        ("cases: cast/*, region: {shape: {mm: 4}}", "did you mean 'm'"),
        ("cases: cast/*, region: {magnitud: 4}", "did you mean 'magnitude'"),
        ("tests: test_a.py, region: everywhere", "the test itself is the witness"),
        ("region: everywhere", "'cases', or 'tests'"),
    ],
)
def test_a_bad_entry_names_its_line_and_cause(entry, message, tmp_path):
    with pytest.raises(cf.InputError, match=f"mine.yaml.*{message}"):
        overlay(tmp_path, f"expected_failures:\n  x: {{evidence: reported, {entry}}}")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32])
@pytest.mark.parametrize("error", [0, 1e-7, 1e-4, 3e-3, 0.5, torch.nan])
def test_assert_close_agrees_with_torch(dtype, error):
    expected = torch.linspace(-4, 4, 99, dtype=torch.float64)
    actual, expected = ({"y": [each.to(dtype)]} for each in (expected + error, expected))
    outcomes = []
    for compare in (cf.assert_close, torch.testing.assert_close):
        try:
            outcomes.append(compare(actual, expected))
        except AssertionError as failure:
            outcomes.append(str(failure))
    assert outcomes[0] is outcomes[1] is None or outcomes[0].startswith(outcomes[1])
    if "It would pass with" in (outcomes[0] or ""):
        cf.assert_close(
            actual, expected, allow_zeros=True, **eval(f"dict({outcomes[0].rpartition('pass with ')[2][:-1]})")
        )
