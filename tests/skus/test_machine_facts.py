"""What a report says of cuBLAS, and the newest names of GPUs. The library here is made up."""

from types import SimpleNamespace

import pytest

from conformance.core.errors import InputError
from conformance.skus import cublas
from conformance.skus.expectations import claims_for
from conformance.skus.loading import shipped_registry
from tests.helpers import gpu, overlay

ENTRY = "expected_failures:\n  e:\n    tests: [test_a.py]\n    evidence: reported\n    when: {}\n"


def test_the_version_is_that_of_the_loaded_library(monkeypatch):
    assert cublas.cublas_version(None) is None
    libraries = {"libcublasLt.so.13": SimpleNamespace(cublasLtGetVersion=lambda: 130_201)}
    monkeypatch.setattr("ctypes.CDLL", libraries.get)
    assert cublas.cublas_version("13.0") == "13.2.1"


def test_the_variables_that_choose_a_kernel_are_recorded(monkeypatch):
    monkeypatch.setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "50")
    assert cublas.kernel_settings()["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "50"


def test_an_entry_can_end_at_a_version_of_cublas(tmp_path):
    registry = overlay(tmp_path, ENTRY.format('{cublas: "<13.2"}'))
    applies = [
        bool(claims_for(registry, gpu(cublas=each), "user/a", "test_a.py::a").of_the_test)
        for each in ("13.1.1", "13.2.1")
    ]
    assert applies == [True, False]


@pytest.mark.parametrize("when", ["{skus:b200}", "\n      skus:  # [b200]", ""])
def test_a_key_with_no_value_is_refused(when, tmp_path):
    with pytest.raises(InputError, match="has no value"):
        overlay(tmp_path, ENTRY.format(when))


def test_rubin_and_the_new_aliases():
    registry = shipped_registry()
    assert registry.sku_for("10.7") == "rubin" and "inferred" in registry.file.skus["rubin"].description
    assert registry.sku_id("DGX-Spark") == registry.sku_id("rtx5060") == "blackwell-rtx"
