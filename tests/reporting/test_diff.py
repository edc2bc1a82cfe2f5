import json
import shutil

import ml_dtypes
import pytest

import conformance as cf
from conformance.core.records import ErrorPoint, Tolerance
from conformance.reporting.store import read_report
from conformance.skus import detection
from conformance.skus.loading import shipped_registry
from tests.helpers import ROOT, gpu, run_case, write_report
from tests.kernels import casts

BASELINES = ROOT / "reports" / "baselines"


def gemm(outcome="passed", rms=1e-4, outputs="a", inputs="i"):
    point = ErrorPoint(inputs="normal", k=4096, rms=rms, max=rms, bound=1)
    return {
        "id": "addmm/x",
        "outcome": outcome,
        "tolerance": Tolerance(rule=""),
        "errors": [point],
        "inputs_digest": inputs,
        "outputs_digest": outputs,
    }


@pytest.fixture
def diff(cli, tmp_path):
    def run(old, new, **options):
        steady = {"id": "cast/x", "outcome": "passed"}
        write_report(tmp_path / "old.json", gpu(driver="575"), [steady, *old])
        write_report(tmp_path / "new.json", gpu(driver="580"), [steady, *new], **options)
        status, out, _ = cli("diff", tmp_path / "old.json", tmp_path / "new.json", "--json")
        (result,) = json.loads(out)
        assert result["versions"] == {"driver": ["575", "580"]}
        return status, {each["kind"]: each["detail"] for each in result["changes"]}

    return run


@pytest.mark.parametrize(
    ("old", "new", "status", "kinds"),
    [
        ([gemm()], [gemm()], 0, []),
        ([gemm()], [gemm(rms=1.05e-4, outputs="b")], 0, ["bits changed"]),
        ([gemm()], [gemm(rms=3e-4, outputs="b")], 1, ["error grew"]),
        ([gemm()], [gemm(rms=3e-4, outputs="b", inputs="j")], 0, ["not compared"]),
        ([gemm()], [gemm("failed")], 1, ["outcome"]),
        ([gemm()], [gemm("xfailed")], 1, ["outcome"]),
        ([gemm()], [gemm("unsupported")], 1, ["outcome"]),
        ([gemm("failed")], [gemm()], 0, ["outcome"]),
        ([gemm("xfailed")], [gemm("xpassed")], 0, ["outcome"]),
        ([gemm("unsupported")], [gemm()], 0, ["outcome"]),
        ([gemm()], [], 1, ["missing"]),
        ([], [gemm()], 0, ["added"]),
        ([], [gemm("crashed")], 1, ["added"]),
    ],
)
def test_changes_and_regressions(diff, old, new, status, kinds):
    found = diff(old, new)
    assert (found[0], list(found[1])) == (status, kinds)


def test_an_incomplete_new_run_is_a_regression(diff):
    assert diff([], [], complete=False)[0] == 1


def test_a_cast_names_the_ranges(diff):
    def record(fn):
        return cf.check_cast(fn, source="float32", raises=False)._record.model_copy(update={"id": "cast/y"})

    right = record(casts.e4m3)
    detail = diff([record(lambda x: casts.through_numpy(x, ml_dtypes.float8_e4m3fn))], [right])[1]["bits changed"]
    assert "overflow policy nonfinite -> saturate" in detail and "464.0000305175781 to inf" in detail
    detail = diff([right], [record(casts.clamps_at_the_fnuz_maximum)])[1]["bits changed"]
    assert "248.0 to 272.0" in detail and "256.0 (0x78) -> 240.0 (0x77)" in detail


def test_the_real_upgrade_from_torch_2_12_to_2_13(cli):
    status, out, _ = cli(
        "diff", BASELINES / "cpu-torch-2.12.1-cu130.json", BASELINES / "cpu-torch-2.13.0-cpu.json", "--json"
    )
    (result,) = json.loads(out)
    (detail,) = (each["detail"] for each in result["changes"] if each["case"] == "cast/bfloat16/e4m3fn")
    assert status == 1 and result["versions"]["torch"] == ["2.12.1+cu130", "2.13.0+cpu"]
    assert "30,512 of 65,536 inputs changed" in detail and "466.0 to inf (15,256): nan (0x7f) -> 448.0 (0x7e)" in detail


@pytest.mark.parametrize(
    "case_id",
    [
        "cast/float64/e5m2",
        "mx-cast/float32/e4m3fn/rceil",
        "float8-cast/float32/e4m3fn/tensorwise/free",
        "float8-linear/rowwise/float32/decoded",
        "addmm/float32/blas/ieee",
        "scaled-mm/row/e4m3fn-e4m3fn/float32/slow",
    ],
)
def test_this_machine_builds_the_baseline_s_inputs(case_id):
    stored = {each.id: each.inputs_digest for each in read_report(BASELINES / "cpu-torch-2.13.0-cpu.json").cases}
    assert run_case(case_id).inputs_digest == stored[case_id], "after changing a corpus, record the baselines again"


def test_a_cpu_with_another_instruction_set_shows_as_another_device(cli, tmp_path, monkeypatch):
    for name in ("AVX2", "AVX512"):
        monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", name.upper)
        write_report(tmp_path / f"{name}.json", detection.detect(shipped_registry(), "cpu"), [gemm()])
    (result,) = json.loads(cli("diff", tmp_path / "AVX2.json", tmp_path / "AVX512.json", "--json")[1])
    old, new = result["versions"]["device"]
    assert "AVX2" in old and "AVX512" in new


def test_folders_pair_by_device(cli, tmp_path):
    for sku in ("hopper", "ada"):
        write_report(tmp_path / "old" / f"{sku}.json", gpu(sku, torch="2.12.0"), [gemm()])
        write_report(tmp_path / "new" / sku / "report.json", gpu(sku), [gemm()])
    assert cli("diff", tmp_path / "old", tmp_path / "new")[0] == 0
    shutil.rmtree(tmp_path / "new" / "ada")
    status, out, _ = cli("diff", tmp_path / "old", tmp_path / "new")
    assert status == 1 and "no new report" in out


@pytest.mark.parametrize(
    ("environment", "record", "message"),
    [(gpu(origin="emulated"), gemm(), "one emulated"), (gpu(), gemm(inputs="j"), "nothing could be compared")],
)
def test_reports_that_cannot_be_compared_are_refused(cli, tmp_path, environment, record, message):
    old, new = (
        write_report(tmp_path / "old.json", gpu(), [gemm()]),
        write_report(tmp_path / "new.json", environment, [record]),
    )
    status, _, error = cli("diff", old, new)
    assert status == 2 and message in error
