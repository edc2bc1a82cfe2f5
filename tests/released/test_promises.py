"""Programs and files made with a release keep working. Each numbered folder was written by that release."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import conformance as cf
from conformance import catalogue
from conformance.arguments import tensors
from conformance.engine import random_search
from conformance.reporting.store import read_report
from conformance.skus.loading import load_registry
from tests.kernels.scaled_mm import drops_the_bias, torch_scaled_mm
from tests.released import pins

HERE = Path(__file__).parent
RELEASE = HERE / "0.1.0"
CASES, WITNESSES, SURFACE = (
    json.loads((RELEASE / f"{name}.json").read_text()) for name in ("quick-cases", "witnesses", "surface")
)
# The release gave this kernel shapes on which it writes out of bounds, so those inputs had to go.
RESHAPED = "mx-kernel/triton-dim1/"


def test_case_ids_are_never_dropped():
    listed = set((HERE / "case_ids.txt").read_text().split())
    assert not listed - catalogue.cases().keys(), "a released case id must keep working"
    assert not catalogue.cases().keys() - listed, "add new case ids to tests/released/case_ids.txt"


@pytest.mark.parametrize("name", SURFACE)
def test_every_parameter_keeps_its_name_place_and_kind(name):
    released, current = SURFACE[name], pins.public_surface()[name]
    # A parameter that had to be given may gain a default.
    required = " <class 'inspect._empty'>"
    kept = [old for new in current for old in released if new == old or new.startswith(old.removesuffix(required))]
    assert kept == released


@pytest.mark.slow
@pytest.mark.parametrize("case_id", CASES)
def test_a_quick_case_keeps_its_inputs_layers_and_policies(case_id, monkeypatch):
    case, released = catalogue.cases()[case_id], CASES[case_id]
    environment = pins.environment_for(case)
    inputs = pins.inputs_of(case, environment)
    assert case.depth == "quick" and inputs["samples"] == released["samples"]
    assert (inputs["inputs_digest"] == released["inputs_digest"]) != case_id.startswith(RESHAPED)
    if environment and "layers" in released:
        monkeypatch.setattr(random_search, "smallest_failure", lambda *args: None)
        verdict = pins.verdict_of(case, environment)
        assert verdict == {key: released[key] for key in verdict}


def stored_answers(kind):
    with np.load(RELEASE / "answers.npz") as archive:
        for i, (dtype, strides) in enumerate(WITNESSES[kind]["answers"]):
            answer = tensors.from_bits(archive[f"{kind} {i}"], dtype)
            yield torch.empty_strided(answer.shape, strides, dtype=answer.dtype).copy_(answer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WITNESSES)
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_witness_gives_the_same_call_and_verdict(kind, saved_again, tmp_path):
    witness, released = cf.Witness.load(RELEASE / "witnesses" / f"{kind}.npz"), WITNESSES[kind]
    if saved_again:
        witness.save(tmp_path / "again.npz")
        witness = cf.Witness.load(tmp_path / "again.npz")
    assert list(map(pins.described, witness.args)) == released["args"]
    assert {name: pins.described(value) for name, value in witness.kwargs.items()} == released["kwargs"]

    answers = list(stored_answers(kind))

    def subject(*args, **kwargs):
        return answers if len(answers) > 1 else answers[0]

    verdict = cf.replay(witness, subject)
    assert (verdict.checked, verdict.policies) == (released["checked"], released["policies"])
    tensors.words_of(answers[0]).bitwise_xor_(0x7F << (8 * answers[0].element_size() - 8))
    assert not cf.replay(witness, subject, raises=False)


def test_a_witness_tells_real_kernels_apart():
    path = RELEASE / "scaled-mm-with-bias.npz"
    assert cf.replay(path, torch_scaled_mm) and not cf.replay(path, drops_the_bias, raises=False)


def holds(whole, part):
    """Whether every value in `part` is in `whole`, where a lone value may have become a list."""
    if isinstance(part, dict):
        return all(key not in whole if value is None else holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole in (part, [part], str(part))


def test_a_report_opens_whole_in_every_view(cli, tmp_path):
    path = RELEASE / "report.json"
    stored = json.loads(path.read_text())
    stored["environment"] = {key: value for key, value in stored["environment"].items() if value is not None}
    assert holds(read_report(path).model_dump(mode="json"), stored)
    assert cli("report", path, "--html", tmp_path / "page.html", "--markdown", "-")[0] == 0
    assert cli("diff", path, path)[0] == 0
    assert "unconfirmed" in cli("audit", path, "--today", "2027-01-01")[1]


def test_an_overlay_opens_whole():
    stored = yaml.safe_load((RELEASE / "overlay.yaml").read_text())
    stored["skus"]["hopper"] = stored["skus"].pop("H100")
    assert holds(load_registry([RELEASE / "overlay.yaml"]).file.model_dump(mode="json"), stored)
