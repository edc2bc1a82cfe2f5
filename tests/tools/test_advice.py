import json

import numpy as np
import pytest
import torch

from conformance.core.formats import BF16, E4M3, FP16, FP32
from conformance.core.scaling import MX
from conformance.ops.gemm import advice
from conformance.skus.loading import shipped_registry
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.plans import compute


@pytest.mark.integration
@pytest.mark.parametrize("inputs", ["normal", "uniform"])
@pytest.mark.parametrize(
    ("sku", "operand", "out", "k", "flags"),
    [
        ("h100", BF16, BF16, 1024, {"reduced_reduction": True}),
        ("a100", FP16, FP16, 256, {}),
        ("b200", FP16, FP16, 128, {"fp16_accumulation": True}),
        ("ada", FP32, FP32, 256, {"tf32": True}),
        ("cpu", FP32, FP32, 512, {}),
        ("h100", E4M3, FP32, 1024, {"fast_accum": True}),
        ("l40s", E4M3, BF16, 512, {}),
        ("rtx5090", E4M3, FP32, 512, {"scaling": MX}),
    ],
)
def test_on_fresh_seeds_the_worst_plan_uses_a_tenth_to_all_of_the_pair(sku, operand, out, k, flags, inputs):
    allowance = Allowance.of(shipped_registry().sku(sku), operand, out, **flags)
    scaling = "mx" if "scaling" in flags else "row"
    first, *fresh = (advice.drawn_gemm(operand, operand, out, k, inputs, 1, scaling, seed) for seed in range(3))
    pair = advice.advise(first, allowance, first.exact.size)
    for gemm in fresh:
        allowed = pair.atol + pair.rtol * np.abs(gemm.exact)
        assert (
            0.1 <= max((np.abs(compute(gemm, plan) - gemm.exact) / allowed).max() for plan in allowance.plans(k)) <= 1
        )


@pytest.mark.integration
def test_the_command_warns_where_the_legitimate_error_is_large(cli):
    arguments = "--dtype e4m3 --shape 64x64x16384 --inputs uniform --fast-accum --sku H100 --sku b200 --json"
    status, out, _ = cli("tolerance", *arguments.split())
    answer = json.loads(out)
    assert status == 0 and answer["origin"] == "emulated" and any("uniform" in each for each in answer["assumptions"])
    assert "off by 25%" in answer["skus"]["hopper"]["warning"]
    assert not answer["skus"]["blackwell-datacenter"]["warning"]


def test_saved_tensors(cli, tmp_path):
    def atol(size):
        torch.manual_seed(0)
        a = torch.randn(300, 256).bfloat16()
        a[217] *= size
        torch.save({"a": a, "b": torch.randn(256, 40).bfloat16()}, tmp_path / "ab.pt")
        return json.loads(cli("tolerance", "--tensors", tmp_path / "ab.pt", "--sku", "h100", "--json")[1])["skus"][
            "hopper"
        ]["atol"]

    assert atol(1000) > 100 * atol(1)
    (tmp_path / "ab.pt").write_text("a,b")
    assert cli("tolerance", "--tensors", tmp_path / "ab.pt")[::2] == (
        2,
        f"error: {tmp_path}/ab.pt: not a file of plain tensors written by torch.save\n",
    )


@pytest.mark.parametrize("arguments", ["--shape 4x4", "addmm --dtype e4m3 --shape 4x4x4", "conv --shape 4x4x4"])
def test_bad_usage_is_one_line_and_status_2(cli, arguments):
    status, _, error = cli("tolerance", *arguments.split())
    assert status == 2 and error.startswith("error: ") and error.count("\n") == 1
