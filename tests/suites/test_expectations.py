"""Each measured entry is found by the suite, and hides nothing beyond its region."""

import pytest
import torch

import conformance as cf
from conformance import catalogue
from conformance.engine.stages import Stages
from conformance.skus import detection
from conformance.skus.expectations import claims_for
from conformance.skus.loading import shipped_registry
from conformance.subjects import torch_ops, trials
from tests.helpers import gpu, overlay, run_case, running

REGISTRY = shipped_registry()
MEASURED = [name for name, entry in REGISTRY.file.expected_failures.items() if entry.evidence == "measured"]


def first_case(name):
    here = detection.detect(REGISTRY, "cpu")
    for case_id in catalogue.matching(REGISTRY.file.expected_failures[name].cases):
        # A lone scale leaves no room for a second fault.
        if "tensorwise" not in case_id and name in [
            each.id for each in claims_for(REGISTRY, here, case_id).expectations
        ]:
            if "fbgemm" in catalogue.cases()[case_id].requires and (reason := trials.feature("cpu", "fbgemm")):
                pytest.skip(reason)
            return case_id
    return pytest.skip("the entry is for other versions")


@pytest.mark.integration
@pytest.mark.parametrize("name", MEASURED)
@pytest.mark.usefixtures("known_causes_only")
def test_the_suite_finds_it_and_is_red_without_it(name, tmp_path):
    case_id = first_case(name)
    record = run_case(case_id)
    (result,) = (each for each in record.expectations if each.id == name)
    assert record.outcome == "xfailed" and result.witness == "failed" and result.strict and result.excused > 0
    record = run_case(case_id, overlay(tmp_path, f"expected_failures: {{{name}: null}}"))
    assert record.outcome == "failed" and result.region in record.failure.regions
    if "fn = " in record.failure.snippet and "compiled" not in case_id:
        exec(record.failure.snippet, {})


def outputs_of(name):
    operation = catalogue.matching(REGISTRY.file.expected_failures[name].cases)[0].partition("/")[0]
    return range(2 if operation in ("mx-cast", "mx-kernel", "float8-cast", "float8-tensor") else 1)


@pytest.mark.integration
@pytest.mark.parametrize(("name", "output"), [(name, output) for name in MEASURED for output in outputs_of(name)])
@pytest.mark.usefixtures("known_causes_only")
def test_a_second_fault_beside_it_is_red(name, output, monkeypatch):
    case_id, observe, planted = first_case(name), Stages.observe, []
    whole_sample = REGISTRY.file.expected_failures[name].region == "zero-tensor"

    def with_bits_flipped(self, sample):
        """In a sample where the known fault shows, if that leaves any output that it does not excuse."""
        observation = observe(self, sample)
        if not observation.outputs:
            return observation
        codes = observation.outputs[output]
        if planted or observation.partly_excused == whole_sample or codes.size < 4:
            return observation
        planted.append(sample.name)
        codes.flat[:: max(codes.size // 7, 1)] ^= 1 << (8 * codes.itemsize - 2)
        return self.tally.judge(sample, observation.outputs)

    monkeypatch.setattr(Stages, "observe", with_bits_flipped)
    record = run_case(case_id)
    assert planted and record.outcome == "failed"


def test_a_mended_library_is_a_red_xpass(monkeypatch):
    from tests.kernels.casts import gfloat_saturating

    monkeypatch.setattr(torch_ops, "cast", lambda target: gfloat_saturating)
    here = detection.detect(REGISTRY, "cpu")
    for version, outcome in (("2.13.0", "xpassed"), ("2.15.0.dev20261201", "passed")):
        environment = here.model_copy(update={"versions": {"torch": version}})
        assert run_case("cast/float64/e4m3fn", environment=environment).outcome == outcome


def test_a_crash_inside_a_region_is_never_excused(monkeypatch, tmp_path):
    monkeypatch.setattr(torch_ops, "cast", lambda target: lambda x: x.reshape(-2))
    registry = overlay(tmp_path, "expected_failures: {torch-float64-rounds-twice: {region: everywhere}}")
    assert run_case("cast/float64/e4m3fn", registry).outcome == "crashed"


def test_a_check_on_another_device_gets_that_device_s_claims_and_report():
    with running("scaled-mm/tensor/e4m3fn-e4m3fn/e4m3fn/slow/scale-result", environment=gpu("hopper")) as now:
        cf.check_scaled_mm(torch._scaled_mm, out_dtype="e4m3", scale_result=True, device="cpu")
    assert [each.id for each in now.claims.expectations] == ["torch-cuda-drops-scale-result"]
    assert [each.id for each in now.records[0].expectations] == ["torch-cpu-divides-by-scale-result"]
    assert [each.sku for each in now.ran_on.values()] == ["cpu"]


def test_the_registry_holds_torch_to_its_overflow_policy(monkeypatch):
    monkeypatch.setattr(torch_ops, "cast", lambda target: lambda x: x.clamp(-57344, 57344).to(torch.float8_e5m2))
    assert "overflow policy 'saturate', not 'nonfinite'" in run_case("cast/float32/e5m2").failure.diagnosis


@pytest.mark.integration
@pytest.mark.parametrize(
    ("override", "outcome"), [("factor: 100000", "passed"), ("atol: 0.5", "passed"), ("atol: 0.0001", "failed")]
)
@pytest.mark.usefixtures("known_causes_only")
def test_an_override_changes_the_tolerance_and_is_recorded(monkeypatch, tmp_path, override, outcome):
    from tests.kernels.addmm import hidden_tf32

    def tf32_on_ordinary_data(c, a, b, **scalars):
        return (hidden_tf32 if a.shape[0] == 64 else torch.addmm)(c, a, b, **scalars)

    monkeypatch.setattr(torch_ops, "addmm", lambda *args, **kwargs: tf32_on_ordinary_data)
    assert run_case("addmm/float32/blas/ieee").outcome == "failed"
    record = run_case(
        "addmm/float32/blas/ieee",
        overlay(
            tmp_path, f"overrides:\n  mine: {{cases: addmm/*, {override}, {'rtol: 0.001' * ('atol' in override)}}}"
        ),
    )
    assert record.outcome == outcome and record.tolerance.override == "mine"
    assert record.tolerance.overridden != record.tolerance.derived
