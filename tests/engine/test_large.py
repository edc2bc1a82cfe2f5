import pytest
import torch

import conformance as cf
from conformance.engine import large_shapes
from conformance.ops.cast import exhaustive
from conformance.reference.gemm import Gemm
from tests.kernels import addmm, casts

pytestmark = pytest.mark.integration


def to_e5m2(x):
    return x.to(casts.E5M2)


def test_every_element_is_checked_in_little_more_memory_than_the_subject_s():
    sizes, verdicts = [], []

    def last_one_wrong(x):
        sizes.append(x.numel() * 5)
        out = to_e5m2(x)
        out.view(torch.uint8).view(-1)[-1] ^= 0x40 * (len(x) > 2_000_000)
        return out

    cf.check_cast(to_e5m2, target="e5m2")
    peak = large_shapes.peak_bytes(
        "cpu", lambda: verdicts.append(cf.check_cast(last_one_wrong, target="e5m2", large=["grid"], raises=False))
    )
    assert verdicts[0].mismatched == 1 and verdicts[0].checked > 130_000_000
    assert 0.5 * max(sizes) < peak < 1.5 * max(sizes)


def test_too_little_memory_is_unsupported_with_the_size_needed(monkeypatch):
    monkeypatch.setattr(large_shapes, "available_bytes", lambda device: 2 << 30)
    with pytest.raises(cf.Unsupported, match=r"needs 12\.5 GiB on cpu, and 2\.0 GiB is free"):
        cf.check_cast(to_e5m2, target="e5m2", large=["index"])
    assert "not run past int32 index" in cf.check_cast(to_e5m2, target="e5m2", large=["corpus", "index"]).warnings[0]


def test_the_subject_s_temporaries_count_toward_the_memory_needed(monkeypatch):
    monkeypatch.setattr(large_shapes, "available_bytes", lambda device: 16 << 30)
    with pytest.raises(cf.Unsupported, match="needs"):
        cf.check_cast(lambda x: to_e5m2(x.double()), source="bfloat16", target="e5m2", large=["index"])


def test_a_large_gemm_needs_no_large_float64_product(monkeypatch):
    rows, with_scales = [], Gemm.with_scales
    monkeypatch.setattr(Gemm, "with_scales", lambda self, a, b: rows.append(len(a)) or with_scales(self, a, b))
    assert cf.check_addmm(addmm.in_float32, large=["grid"]).checked > 65_535 * 144
    assert 0 < max(rows) < 4096


def test_the_exhaustive_depth_takes_every_float32(capsys):
    verdict = cf.check_cast(to_e5m2, target="e5m2", depth="exhaustive")
    assert 2**32 < verdict.checked < 2**32 + 2**21 and "100%" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", [0x3F9E_3779, 0x3F9E_3000, 0x3F9E_3001, 0x3F9E_3FFF])
def test_the_exhaustive_depth_finds_a_single_wrong_input(monkeypatch, pattern):
    def one_wrong(x):
        return casts.e4m3(torch.where(x.contiguous().view(torch.int32) == pattern, 0, x))

    monkeypatch.setattr(exhaustive, "chunk_starts", lambda finite_only: [0, 0x3F80_0000])
    assert cf.check_cast(one_wrong)
    verdict = cf.check_cast(one_wrong, depth="exhaustive", raises=False)
    assert verdict.mismatched == 1 and verdict.witness.args[0].view(torch.int32).tolist() == [pattern]
