"""Files stored with a release keep working. Each folder was written by the commit that it is named after."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import conformance as cf
from conformance import catalogue
from conformance.arguments import tensors
from conformance.reporting.audit import baseline
from conformance.reporting.store import read_report
from conformance.skus.loading import load_registry
from tests.helpers import running
from tests.kernels import mx
from tests.kernels.scaled_mm import drops_the_bias, torch_scaled_mm

HERE = Path(__file__).parent
FIRST, SECOND = RELEASES = HERE / "c2552ea", HERE / "797d462"
WITNESSES = {release: json.loads((release / "witnesses.json").read_text()) for release in RELEASES}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
each_witness = pytest.mark.parametrize(
    ("release", "kind"),
    [pytest.param(release, kind, id=f"{release.name}-{kind}") for release in RELEASES for kind in WITNESSES[release]],
)


def described(value):
    """A call's argument, down to its strides and bits."""
    if not hasattr(value, "stride"):
        return repr(value)
    digest = hashlib.sha256(tensors.bits_of(value).tobytes()).hexdigest()[:16]
    return f"{value.dtype} {list(value.shape)} {list(value.stride())} {value.storage_offset()} {digest}"


def test_case_ids_are_never_dropped():
    listed = set((HERE / "case_ids.txt").read_text().split())
    assert not listed - catalogue.cases().keys(), "a released case id must keep working"
    assert not catalogue.cases().keys() - listed, "add new case ids to tests/released/case_ids.txt"


def stored_answers(release, kind):
    with np.load(release / "answers.npz") as archive:
        for i, (dtype, strides) in enumerate(WITNESSES[release][kind]["answers"]):
            answer = tensors.from_bits(archive[f"{kind} {i}"], dtype)
            yield torch.empty_strided(answer.shape, strides, dtype=answer.dtype).copy_(answer)


@each_witness
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_witness_gives_the_same_call_and_verdict(release, kind, saved_again, tmp_path):
    witness, released = cf.Witness.load(release / "witnesses" / f"{kind}.npz"), WITNESSES[release][kind]
    if saved_again:
        witness.save(tmp_path / "again.npz")
        witness = cf.Witness.load(tmp_path / "again.npz")
    assert list(map(described, witness.args)) == released["args"]
    assert {name: described(value) for name, value in witness.kwargs.items()} == released["kwargs"]

    answers = list(stored_answers(release, kind))

    def subject(*args, **kwargs):
        copies = [answer.clone(memory_format=torch.preserve_format) for answer in answers]
        return copies if len(copies) > 1 else copies[0]

    verdict = cf.replay(witness, subject)
    assert verdict.checked == released["checked"] and verdict.policies.items() >= released["policies"].items()
    tensors.words_of(answers[0]).bitwise_xor_(0x7F << (8 * answers[0].element_size() - 8))
    assert not cf.replay(witness, subject, raises=False)


def test_a_witness_tells_real_kernels_apart():
    path = FIRST / "scaled-mm-with-bias.npz"
    assert cf.replay(path, torch_scaled_mm) and not cf.replay(path, drops_the_bias, raises=False)


def holds(whole, part):
    """Whether every value in `part` is in `whole`, where a lone value may have become a list."""
    if isinstance(part, dict):
        return all(key not in whole if value is None else holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole in (part, [part], str(part))


@each_release
def test_a_report_opens_whole_in_every_view(release, cli, tmp_path):
    path = release / "report.json"
    stored = json.loads(path.read_text())
    stored["environment"] = {key: value for key, value in stored["environment"].items() if value is not None}
    assert holds(read_report(path).model_dump(mode="json"), stored)
    assert cli("report", path, "--html", tmp_path / "page.html", "--markdown", "-")[0] == 0
    assert cli("diff", path, path)[0] == 0
    assert "unconfirmed" in cli("audit", path, "--today", "2027-01-01")[1]


@each_release
def test_an_overlay_opens_whole(release):
    stored = yaml.safe_load((release / "overlay.yaml").read_text())
    if "H100" in stored.get("skus", {}):
        stored["skus"]["hopper"] = stored["skus"].pop("H100")
    assert holds(load_registry([release / "overlay.yaml"]).file.model_dump(mode="json"), stored)


@pytest.mark.parametrize("kind", WITNESSES[SECOND])
def test_a_witness_with_outputs_still_fails_without_the_kernel(kind):
    verdict, released = cf.replay(SECOND / "witnesses" / f"{kind}.npz", raises=False), WITNESSES[SECOND][kind]
    assert not verdict.passed and verdict.mismatched == released["mismatched"]
    assert released["diagnosis"] in verdict.diagnosis


THIRD = HERE / "3469251"


@pytest.mark.parametrize(("kind", "released"), json.loads((THIRD / "witnesses.json").read_text()).items())
def test_a_witness_of_format_3_gives_the_same_verdict(kind, released, tmp_path):
    cf.Witness.load(THIRD / f"{kind}.npz").save(tmp_path / "again.npz")
    for path in (THIRD / f"{kind}.npz", tmp_path / "again.npz"):
        verdict = cf.replay(path, raises=False)
        assert not verdict and verdict.diagnosis == released["diagnosis"]
        assert not kind.startswith("any-kernel") or verdict.checked == released["checked"]


def test_an_entry_whose_sample_is_gone_loads_and_says_so():
    with running("user/test_mine/test_lanes", load_registry([SECOND / "overlay.yaml"])):
        verdict = cf.check_mx_cast(mx.quantize, raises=False)
    assert any("has no input named 'maximum in each lane, and zero blocks'" in each for each in verdict.warnings)


def test_a_baseline_accepts_every_finding_that_it_lists():
    listed = (SECOND / "baseline.txt").read_text().splitlines()[1:]
    rows = [dict(zip(("kind", "subject", "message"), [*line.split(" ", 1), "any"], strict=True)) for line in listed]
    fresh = {"kind": "stale", "subject": "another-entry", "message": "any"}
    assert baseline.new_ones(SECOND / "baseline.txt", [*rows, fresh]) == [fresh]


def test_an_accept_file_opens(cli):
    report = SECOND / "report.json"
    assert cli("diff", report, report, "--accept", SECOND / "accept.yaml")[0] == 0


FOURTH = HERE / "7643c85"


def adds_and_doubles(x, total):
    total += x.sum(0)
    return {"out": (x * 2).bfloat16(), "top": x.argmax(-1)}


MENDED = {
    "writes": adds_and_doubles,
    "crash": adds_and_doubles,
    "missing-gradient": torch.mul,
    "given": torch.tanh,
    "cast": lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize(("kind", "released"), json.loads((FOURTH / "witnesses.json").read_text()).items())
def test_a_witness_of_format_4_gives_the_same_verdict(kind, released, tmp_path):
    cf.Witness.load(FOURTH / f"{kind}.npz").save(tmp_path / "again.npz")
    for path in (FOURTH / f"{kind}.npz", tmp_path / "again.npz"):
        assert cf.replay(path, MENDED[kind])
        if kind != "crash":
            verdict = cf.replay(path, raises=False)
            assert not verdict and {name: getattr(verdict, name) for name in released} == released
