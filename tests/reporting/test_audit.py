"""Every report here is made up."""

import json

import pytest

from conformance.core.records import ExpectationResult, Failure, Tolerance
from conformance.skus.loading import shipped_registry
from tests.helpers import gpu, overlay, python, write_report

CASE = "addmm-upstream/bfloat16/blas/10000"
ENTRY = f"""\
expected_failures:
  datacenter-blackwell-reduced-addmm: null
  mine:
    reason: Misses the fixed tolerance.
    link: https://example.com/1
    cases: ["{CASE}"]
    when: {{capability: ">=10.0"}}
    region: fixed-tolerance
    evidence: measured
    witness: {{sample: size 10000}}
    review_by: 2027-01-31
"""
SKIP = """\
skips:
  mine:
    tests: ["t.py"]
    reason: It needs tcgen05.
    link: TRACKER-3
    review_by: 2027-01-31
"""
PASSED = {"id": CASE, "outcome": "passed"}


def record(fails, case=CASE):
    result = ExpectationResult(id="mine", region="fixed-tolerance", evidence="measured", strict=True)
    result.witness, result.excused = ("failed", 425) if fails else ("passed", 0)
    return {"id": case, "outcome": "xfailed" if fails else "xpassed", "expectations": [result]}


@pytest.fixture
def audit(cli, tmp_path):
    """Returns the exit status, and the findings about `mine` or about cases."""

    def run(text=ENTRY, reports=(), today="2027-01-01"):
        (tmp_path / "mine.yaml").write_text(text)
        paths = [write_report(tmp_path / f"{i}.json", each[0], each[1:]) for i, each in enumerate(reports)]
        status, out, _ = cli("audit", *paths, "--skus", tmp_path / "mine.yaml", "--today", today, "--json")
        others = shipped_registry().file.expected_failures
        found = [each for each in json.loads(out)["findings"] if each["subject"] not in others]
        return status, {
            each["kind"]: each for each in found if each["kind"] != "never-ran" or "user/" in each["message"]
        }

    return run


@pytest.mark.parametrize(("text", "is_red"), [("{}", False), ("{region: signalling-nan}", True)])
def test_an_older_report_stays_green_when_a_release_narrows_a_region_but_not_when_a_user_does(audit, text, is_red):
    name = "fbgemm-hfp8-ignores-strides"
    result = ExpectationResult(id=name, region="non-contiguous", evidence="measured", strict=True)
    result.witness, result.excused = "failed", 9
    older = {"id": "hfp8-encode/e4-bias7", "outcome": "xfailed", "expectations": [result]}
    found = audit(f"expected_failures:\n  {name}: {text}\n", [(gpu("cpu", fbgemm="1.8.0"), older)])[1]
    assert ("uncovered-failure" in found) == is_red


def test_the_shipped_registry_has_no_error(cli):
    status, out, _ = cli("audit", "--today", "2026-12-25")
    assert status == 0 and "errors: 0" in out and "reported" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "kind", "line"),
    [
        ("    reason: Misses the fixed tolerance.\n", "", "missing-reason", 3),
        ("https://example.com/1", '" "', "missing-link", 5),
        ("https://example.com/1", "TODO", "missing-link", 5),
        ("Misses the fixed tolerance.", ".", "missing-reason", 4),
        (ENTRY, SKIP.replace("t.py", "tests/*"), "blanket-entry", 3),
        (ENTRY, SKIP.replace("2027-01-31", "2026-01-31"), "review-overdue", 6),
        (
            ENTRY,
            SKIP.replace("skips", "expected_failures") + "    evidence: measured\n    raises: Exception",
            "blanket-entry",
            8,
        ),
        (ENTRY, SKIP + SKIP.replace("mine", "twin").replace("t.py", "t.py::test_a"), "overlap", 8),
        ("    witness: {sample: size 10000}\n", "", "missing-witness", 9),
        ("    review_by: 2027-01-31\n", "", "missing-review-date", 3),
        ("2027-01-31", "2026-12-31", "review-overdue", 11),
        (f'"{CASE}"', f'"{CASE}", "addmm/int8/*"', "matches-no-case", 6),
        ('capability: ">=10.0"', 'torch: ">=2.13,<2.12"', "matches-no-case", 7),
        ('capability: ">=10.0"', "skus: [cpu]", "matches-no-case", 7),
        ("region: fixed-tolerance", "region: scale-code-0", "region-cannot-apply", 8),
        (f'"{CASE}"', f'"{CASE}", "cast/float16/*"', "region-cannot-apply", 8),
        ("  datacenter-blackwell-reduced-addmm: null\n", "", "overlap", 2),
        (ENTRY, "overrides:\n  mine: {cases: addmm/*, factor: 2}", "unexplained-override", 2),
    ],
)
def test_findings_from_the_registry_alone(audit, old, new, kind, line):
    assert audit() == (0, {})
    status, found = audit(ENTRY.replace(old, new))
    assert status == 1 and list(found) == [kind]
    assert found[kind]["file"].endswith("mine.yaml") and found[kind]["line"] == line and found[kind]["fix"]


@pytest.mark.parametrize("when", ["skus: [rtx5090]", 'torch: "<2.8"'])
def test_entries_that_cannot_meet_do_not_overlap(audit, when):
    text = ENTRY.replace("  datacenter-blackwell-reduced-addmm: null\n", "").replace('capability: ">=10.0"', when)
    assert audit(text) == (0, {})


def test_a_review_date_years_away_is_reported(audit):
    assert audit(SKIP) == (0, {})
    assert list(audit(SKIP.replace("2027", "2031"))[1]) == ["distant-review"]


def test_a_skip_is_held_against_the_reports(audit):
    test = {"id": "user/t/test_a", "node": "t.py::test_a"}
    skipped = test | {"outcome": "unsupported", "skipped_by": "mine", "reason": "skipped by the registry entry mine: x"}
    on_hopper, passed = SKIP + "    when: {skus: [h100]}", test | {"outcome": "passed"}
    assert audit(on_hopper, [(gpu(), skipped), (gpu("ada"), passed)]) == (0, {})
    assert list(audit(on_hopper, [(gpu("ada"), passed)])[1]) == ["unconfirmed"]
    assert list(audit(on_hopper, [(gpu(), passed)])[1]) == ["stale"]
    never = audit(on_hopper, [(gpu(), skipped)])[1]["never-ran"]
    assert never["file"].endswith("mine.yaml") and never["line"] == 2


def test_a_tighter_override_needs_no_reason(audit):
    assert audit("overrides:\n  mine: {cases: addmm/*, factor: 0.5}") == (0, {})


def test_the_policy_decides_what_is_an_error(audit):
    late = ENTRY.replace("2027-01-31", "2026-01-01")
    assert audit(late + "audit_policy: {severity: {review-overdue: warning}}")[0] == 0
    assert audit(late + "audit_policy: {severity: {review-overdue: ignore}}") == (0, {})


def test_the_upstream_story(audit):
    reports = [
        (gpu("blackwell-datacenter", "NVIDIA B200"), record(True)),
        (gpu("blackwell-rtx", "RTX 5090"), record(False)),
    ]
    status, found = audit(ENTRY, reports)
    assert status == 1 and list(found) == ["too-broad", "red-outcome"]
    assert found["too-broad"]["fix"] == "when: {skus: [blackwell-datacenter, rubin, thor]}"
    edited = ENTRY.replace('when: {capability: ">=10.0"}', found["too-broad"]["fix"])
    assert list(audit(edited, reports)[1]) == ["red-outcome"]
    assert audit(edited, [reports[0], (reports[1][0], PASSED)]) == (0, {})


@pytest.mark.parametrize(
    ("failing", "passing", "narrowed"),
    [
        ({"torch": "2.12.1"}, {"torch": "2.13.0+cu130"}, "torch: <2.13.0"),
        ({"cuda": "13.2"}, {"cuda": "13.0"}, "cuda: '>13.0'"),
        ({"name": "B200"}, {"name": "B300"}, "gpu_name: [B200]"),
        ({"sm_count": 148}, {"sm_count": 18}, "sm_count: '>18'"),
    ],
)
def test_other_narrowings(audit, failing, passing, narrowed):
    reports = [(gpu("thor", **failing), record(True)), (gpu("thor", **passing), record(False))]
    fix = audit(ENTRY, reports)[1]["too-broad"]["fix"]
    reports[1] = reports[1][0], PASSED
    assert narrowed in fix and audit(ENTRY.replace('when: {capability: ">=10.0"}', fix), reports) == (0, {})


def test_narrowing_by_case(audit):
    other = CASE.replace("blas", "cublaslt")
    found = audit(ENTRY.replace("/blas/", "/*/"), [(gpu("thor"), record(False), record(True, other))])[1]
    assert found["too-broad"]["fix"] == f"cases: [{other}]"


def test_stale_is_not_the_same_as_no_data(audit):
    passing = [(gpu(sku), record(False)) for sku in ("blackwell-datacenter", "blackwell-rtx", "thor", "rubin")]
    assert list(audit(ENTRY, passing)[1]) == ["stale", "red-outcome"]
    assert audit(ENTRY, passing[1:])[1]["too-broad"]["fix"] == "when: {skus: [blackwell-datacenter]}"
    status, found = audit(ENTRY, [(gpu("hopper"), {"id": CASE, "outcome": "passed"})])
    assert status == 0 and list(found) == ["unconfirmed"]


def test_emulated_reports_and_nightly_passes_are_no_evidence(audit):
    reports = [(gpu("thor", origin="emulated"), record(False), {"id": "user/x", "outcome": "failed"})]
    found = audit(ENTRY, [*reports, (gpu("thor", torch="2.14.0.dev1"), record(False))])[1]
    assert list(found) == ["red-outcome", "unconfirmed"]


def test_flaky(audit):
    assert list(audit(ENTRY, [(gpu("thor"), record(True)), (gpu("thor"), record(False))])[1]) == [
        "flaky",
        "red-outcome",
    ]


@pytest.mark.slow
def test_failures_that_no_entry_covers(audit):
    def found(sku, outcome, regions):
        failed = {"id": CASE, "outcome": outcome, "failure": Failure(diagnosis="Wrong.", regions=regions)}
        return audit(ENTRY, [(gpu(sku), failed)])[1].get("uncovered-failure")

    assert not found("thor", "failed", ["everywhere", "fixed-tolerance"])
    assert found("thor", "failed", ["everywhere"]) and found("thor", "crashed", ["fixed-tolerance"])
    finding = found("hopper", "failed", ["everywhere", "fixed-tolerance"])
    (entry,) = finding["entries"].values()
    assert (finding["line"], entry["when"]["skus"], entry["region"]) == (2, ["hopper"], "fixed-tolerance")
    assert "uncovered-failure" in audit(ENTRY, [(gpu("hopper"), record(True))])[1]


@pytest.mark.parametrize(("used", "kinds"), [(0.02, ["slack-override"]), (0.5, [])])
def test_an_override_far_looser_than_anything_measured(audit, used, kinds):
    tolerance = Tolerance(rule="", override="mine", override_used=used)
    reports = [(gpu(), {"id": CASE, "outcome": "passed", "tolerance": tolerance})]
    assert list(audit("overrides:\n  mine: {cases: addmm*, atol: 99, reason: Because.}", reports)[1]) == kinds


def test_cases_that_ran_on_no_machine(audit):
    gated = {"id": "user/x", "outcome": "unsupported", "reason": "needs mxfp8_gemm: no"}
    assert "mxfp8_gemm" in audit("", [(gpu(), gated), (gpu("ada"), gated)])[1]["never-ran"]["fix"]
    found = audit("", [(gpu(), gated), (gpu("thor"), {"id": "user/x", "outcome": "passed"})])[1]
    assert list(found) == ["nothing-checked"]


@pytest.mark.parametrize(("never_run", "new"), [("ab", False), ("a", False), ("ac", True), ("abc", True)])
def test_a_baseline_knows_which_cases_never_ran_not_how_many(cli, tmp_path, never_run, new):
    def reported(names, *options):
        gated = [{"id": f"user/{name}", "outcome": "unsupported", "reason": "needs mxfp8_gemm: no"} for name in names]
        report = write_report(tmp_path / "report.json", gpu(), [{"id": "user/ran", "outcome": "passed"}, *gated])
        out = cli("audit", report, "--baseline", tmp_path / "known.txt", "--json", *options)[1]
        return any(each["kind"] == "never-ran" for each in json.loads(out)["findings"])

    assert not reported("ab", "--update-baseline")
    assert reported(never_run) == new


FOREIGN = """
import os, pytest
GPU = os.environ["GPU"]

@pytest.mark.skip(reason="needs sm_130")
def test_nowhere(): pass

@pytest.mark.skipif(GPU == "h100", reason="needs Blackwell")
def test_somewhere(): pass

@pytest.mark.xfail(GPU == "B200", reason="on Blackwell")
def test_differs(): assert False

@pytest.mark.xfail(GPU == "B200", reason="on Blackwell", strict=True)
def test_rightly_xfailed(): assert GPU == "h100"

@pytest.mark.xfail(strict=True)
def test_strict(): assert GPU == "h100"

@pytest.mark.xfail
def test_everywhere(): assert False
"""


def test_junit_xml_of_a_real_pytest_run(cli, tmp_path):
    (tmp_path / "test_foreign.py").write_text(FOREIGN)
    for name, condition in (("half", "os.environ['GPU'] == 'h100'"), ("never", "True")):
        skip = f"import os, pytest\nif {condition}: pytest.skip('no', allow_module_level=True)\ndef test_it(): pass"
        (tmp_path / f"test_{name}.py").write_text(skip)
    for sku in ("h100", "B200"):
        python("-m", "pytest", f"--junitxml={sku}.xml", cwd=tmp_path, env={"GPU": sku})
    status, out, _ = cli("audit", *(f"--junit={sku}={tmp_path}/{sku}.xml" for sku in ("h100", "B200")), "--json")
    found = {(each["kind"], each["subject"]): each for each in json.loads(out)["findings"]}
    assert status == 1 and set(found) == {
        ("skipped-everywhere", "test_foreign.test_nowhere"),
        ("skipped-everywhere", "test_never"),
        ("xfail-differs", "test_foreign.test_differs"),
        ("uncovered-failure", "test_foreign.test_differs"),
        ("missing-reason", "test_foreign.test_strict"),
        ("missing-reason", "test_foreign.test_everywhere"),
        ("unexpected-pass", "test_foreign.test_strict"),
        ("not-in-registry", "1 test"),
        ("not-in-registry", "2 tests"),
    }
    skipped = found["skipped-everywhere", "test_foreign.test_nowhere"]
    assert skipped["file"].endswith("test_foreign.py") and skipped["line"] == 5 and "sm_130" in skipped["message"]


@pytest.mark.parametrize("text", ["<testsuite><testcase", "<html/>"])
def test_bad_junit_is_refused_by_name(cli, tmp_path, text):
    (tmp_path / "bad.xml").write_text(text)
    status, _, error = cli("audit", f"--junit=h100={tmp_path}/bad.xml")
    assert status == 2 and "bad.xml" in error


def test_an_overlay_may_name_a_user_s_case(tmp_path):
    assert "mine" in overlay(tmp_path, ENTRY.replace(CASE, "user/anything[1]")).file.expected_failures
