from contextlib import nullcontext

import numpy as np
import pytest
import torch

import conformance as cf
from conformance.core.formats import BF16
from conformance.skus import context
from conformance.skus.loading import shipped_registry
from conformance.tools import probe_device
from tests.helpers import faked, gpu, overlay

ONE = torch.tensor(1.0)


def chain(arithmetic):
    return lambda a, b: cf.emulate.mma(a, b, torch.zeros(len(a), b.shape[1]), arithmetic=arithmetic)


def adders(found):
    return [(each.block_length, each.alignment_bits, each.result_bits, each.rounding) for each in found.candidates]


@pytest.mark.parametrize(
    "name", [name for name, each in shipped_registry().file.arithmetic.items() if not each.group_length]
)
def test_every_shipped_set_but_that_of_fp4_is_recovered(name):
    entry = shipped_registry().file.arithmetic[name]
    found = cf.probe(chain(name), dtype={"fp8": "e4m3", "tf32": "float32"}.get(name.split("-")[1], "float16"))
    assert adders(found) == [(entry.block_length, entry.alignment_bits, entry.result_bits, entry.rounding)]
    assert found.candidates[0].promotion is None and found.confirmed >= 4096


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(24))
def test_random_sets_are_recovered(seed):
    rng = np.random.default_rng(seed)
    alignment = int(rng.integers(10, 27))
    truth = (
        4 << seed % 4,
        alignment,
        int(rng.integers(10, min(alignment, 23) + 1)),
        ("toward-zero", "nearest-even")[seed % 5 == 0],
    )
    arithmetic = dict(zip(("block_length", "alignment_bits", "result_bits", "rounding"), truth, strict=True))
    assert adders(cf.probe(chain(arithmetic), dtype=("bfloat16", "e4m3", "float16")[seed % 3])) == [truth]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("plan", "promotion"),
    [
        ({}, 128),
        ({"promotion": 256}, 256),
        ({"use_fast_accum": True}, None),
        ({"use_fast_accum": True, "splits": 4}, None),
        ({"splits": 3}, 128),
    ],
)
def test_promotion_is_told_from_split_k(plan, promotion):
    found = cf.probe(
        lambda a, b: cf.emulate.scaled_mm(a, b, ONE, ONE, out_dtype="float32", sku="h100", **plan), dtype="e4m3"
    )
    assert [each.promotion for each in found.candidates] == [promotion]


@pytest.mark.integration
@pytest.mark.parametrize(("partials", "narrow"), [("float32", False), ("output", True), ("in-place", True)])
def test_partials_in_the_output_type_are_seen(partials, narrow):
    found = cf.probe(
        lambda a, b: cf.emulate.addmm(torch.zeros(1), a, b, beta=0, sku="h100", splits=4, partials=partials)
    )
    assert (16, 25, 23, "toward-zero") in adders(found)
    assert {each.output_partials for each in found.candidates} == {narrow}


def test_every_candidate_is_listed_where_several_fit():
    found = cf.probe(chain({"block_length": 4, "alignment_bits": 10, "result_bits": 23}))
    assert (4, 10, 23, "toward-zero") in adders(found) and f"{len(found.candidates)} candidates fit" in str(found)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_cpu_does_not_fit(dtype):
    found = cf.probe(torch.mm, dtype=dtype, device="cpu")
    assert not found.fits and str(found).startswith("does not fit the model")


def test_an_adder_that_only_looks_right_on_directed_inputs_does_not_fit():
    assert not cf.probe(
        lambda a, b: chain("hopper-16bit")(a, b) * (1 + 2**-20 * bool((a != 0).float().mean() > 0.5))
    ).fits


def surveyed(monkeypatch, environment):
    """Hopper's model stands in for the device that `environment` describes."""
    hopper, paths = gpu("hopper", origin="emulated").model_copy(update={"device": "cpu"}), probe_device._paths
    registry = shipped_registry()
    monkeypatch.setattr(probe_device, "_paths", lambda *_: paths(hopper, dict(registry.sku("hopper").arithmetic)))
    with context.activated(context.Context(registry, hopper)):
        return probe_device.survey(registry, environment.model_copy(update={"device": "cpu"}))


def test_an_unknown_gpu_gets_an_entry_that_loads(monkeypatch, tmp_path):
    text, departs = surveyed(monkeypatch, gpu("unknown").model_copy(update={"capability": "13.0"}))
    registry = overlay(tmp_path, text)
    fp8 = registry.sku(registry.sku_for("13.0")).arithmetic["fp8"]
    assert not departs and (fp8.block_length, fp8.alignment_bits, fp8.promotion) == (32, 13, 128)


def test_a_known_gpu_shows_where_it_departs(monkeypatch, tmp_path):
    text, departs = surveyed(monkeypatch, gpu("blackwell-rtx"))
    assert departs and text.count("departs from its entry") == 1
    assert overlay(tmp_path, text).sku("rtx5090").arithmetic["fp8"].result_bits == 13


def in_parts(owner):
    """Hopper's adder on the parts of K that `owner` gives, which are then added in float32."""

    def matmul(a, b):
        parts = owner(torch.arange(len(b)))
        return sum(chain("hopper-16bit")(a[:, parts == part], b[parts == part]) for part in parts.unique())

    return matmul


@pytest.mark.integration
@pytest.mark.parametrize("owner", [lambda k: k // 704, lambda k: k // 32 % 2], ids=["units of 64", "stripes of 32"])
def test_cublas_s_known_plans_fit(owner):
    assert adders(cf.probe(in_parts(owner))) == [(16, 25, 23, "toward-zero")]


@pytest.mark.integration
@pytest.mark.parametrize(("sku", "departs"), [("hopper", False), ("ampere", True)])
def test_an_unknown_plan_is_inconclusive_only_if_the_adder_agrees(monkeypatch, sku, departs):
    path = probe_device._Path("bfloat16", BF16, in_parts(lambda k: (k / 32).sqrt().long() % 3), nullcontext())
    monkeypatch.setattr(probe_device, "_paths", lambda *_: [path])
    text, found = probe_device.survey(shipped_registry(), faked(sku))
    assert found == departs and ("departs" in text) == departs and "inconclusive" in text


def test_the_command(cli):
    status, out, _ = cli("probe", "--emulate", "rtx5090")
    assert status == 0 and "EMULATED" in out and out.count("agrees with its entry") == 5
