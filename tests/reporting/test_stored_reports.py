"""Reports that are written as a run goes, and an audit and a diff that people can keep on."""

import json
import re
from contextlib import ExitStack

import pytest

from conformance.core.records import CaseRecord, ErrorPoint, Tolerance
from conformance.reporting.store import read_report
from conformance.reporting.writer import ReportWriter, claim
from tests.helpers import gpu, write_report

GOOD = [{"id": "user/a", "outcome": "passed", "checked": 9}]


def kinds(cli, *arguments):
    status, out, _ = cli("audit", "--today", "2027-01-01", "--json", *arguments)
    return status, sorted(row["kind"] for row in json.loads(out)["findings"] if row["severity"] == "error")


def test_the_file_is_whole_after_every_step_and_only_grows_at_its_end(tmp_path):
    writer = ReportWriter(tmp_path / "r.json", gpu(), "quick")
    writer.add(CaseRecord(id="user/first", outcome="passed"))
    inode = writer.path.stat().st_ino
    for number in range(20):
        writer.begin(CaseRecord(id=f"user/{number}", outcome="crashed", reason="a long reason" * 9))
        assert read_report(writer.path).cases[-1].outcome == "crashed"
        writer.add(CaseRecord(id=f"user/{number}", outcome="passed"))
        assert [each["outcome"] for each in json.loads(writer.path.read_text())["cases"]] == ["passed"] * (number + 2)
    assert writer.path.stat().st_ino == inode


def test_another_library_or_another_host_gets_its_own_file(tmp_path):
    environments = [gpu(), gpu(torchao="0.19.0"), gpu().model_copy(update={"uuid": "GPU-2"})]
    for each in environments * 2:
        with ExitStack() as locks:
            writer = ReportWriter(claim(tmp_path, each, locks), each, "quick", project="..", paths=["."])
            writer.save(complete=True)
            writer.tidy(locks)
    assert len(list(tmp_path.glob("*.json"))) == 3


@pytest.mark.parametrize(
    ("environment", "records", "complete", "arguments", "errors"),
    [
        (gpu(), GOOD, True, ("--require", "h100"), []),
        (gpu(), GOOD, True, ("--require", "h100,b200"), ["missing-sku"]),
        (gpu(), GOOD, False, (), ["incomplete-run"]),
        (gpu(), [{"id": "user/a", "outcome": "unsupported"}], True, (), ["nothing-checked"]),
        (gpu(origin="emulated"), GOOD, True, ("--require", "h100"), ["missing-sku", "nothing-checked"]),
    ],
)
def test_the_audit_is_not_green_by_absence(cli, tmp_path, environment, records, complete, arguments, errors):
    write_report(tmp_path / "r.json", environment, records, complete)
    assert kinds(cli, tmp_path, *arguments) == (bool(errors), errors)


def test_an_install_leaves_our_dates_and_warnings_out_unless_asked(cli, monkeypatch):
    assert cli("audit", "--today", "2028-01-01")[0] == 1
    monkeypatch.setattr("conformance.cli.audit.is_installed", lambda: True)
    status, out, _ = cli("audit", "--today", "2028-01-01")
    assert status == 0 and "warnings: 0" in out
    assert cli("audit", "--today", "2028-01-01", "--shipped")[0] == 1


def junit(path, **tests):
    cases = "".join(f'<testcase classname="t" name="{name}">{inside}</testcase>' for name, inside in tests.items())
    path.write_text(f"<testsuite>{cases}</testsuite>")
    return f"--junit={path.stem}={path}"


def test_junit_findings_are_grouped_and_a_baseline_lets_only_new_ones_fail(cli, tmp_path):
    assert kinds(cli, junit(tmp_path / "h100.xml")) == (1, ["nothing-checked"])
    tests = {f"test_a[{i}]": f'<skipped message="needs {i} GPUs"/>' for i in range(30)}
    tests |= {f"test_b_M_{i}_cuda": '<skipped message="needs sm100"/>' for i in range(30)}
    strict = {"test_strict": '<skipped type="pytest.xfail" message="a bug on Hopper"/>'}
    files = [junit(tmp_path / "h100.xml", **tests, **strict), junit(tmp_path / "l4.xml", **tests, test_strict="")]
    assert kinds(cli, *files) == (1, ["skipped-everywhere"] * 2)

    known = f"--baseline={tmp_path / 'known.txt'}"
    assert kinds(cli, *files, known, "--update-baseline") == kinds(cli, *files, known) == (0, [])
    junit(tmp_path / "l4.xml", **tests, test_bare='<skipped type="pytest.xfail" message=""/>')
    assert kinds(cli, *files, known) == (1, ["missing-reason"])


def cast(name, policy, outcome="passed", wrong=0):
    return {
        "id": f"user/{name}",
        "outcome": outcome,
        "mismatched": wrong,
        "policies": {"overflow": policy},
        "outputs_digest": policy,
    }


def test_diff_groups_by_cause_puts_regressions_first_and_takes_acceptances(cli, tmp_path):
    old = write_report(
        tmp_path / "old.json",
        gpu(),
        [cast("mended", "nonfinite", "failed", 5), *(cast(i, "nonfinite") for i in range(12))],
    )
    new = write_report(
        tmp_path / "new.json", gpu(), [cast("mended", "saturate"), *(cast(i, "saturate") for i in range(12))]
    )
    status, out, _ = cli("diff", old, new, "--markdown", "-")
    assert status == 1 and re.findall(r"^\| (error|note) \| ([\w/]+)", out, re.MULTILINE)[:2] == [
        ("error", "user/0"),
        ("note", "user/mended"),
    ]
    accept = tmp_path / "accept.yaml"
    accept.write_text(
        "accepted:\n  saturation: {cases: user/*, change: bits changed, detail: saturate, reason: we want it}"
    )
    assert cli("diff", old, new, "--accept", accept)[0] == 0
    accept.write_text(accept.read_text().replace("saturate", "something else"))
    assert cli("diff", old, new, "--accept", accept)[0] == 1
    accept.write_text("accepted: {x: {cases: user/*}}")
    assert cli("diff", old, new, "--accept", accept)[0] == 2


def test_history_names_the_first_bad_night_and_what_changed(cli, tmp_path):
    nights = [
        ("2.12.0", "passed"),
        ("2.13.0", "unsupported"),
        ("2.13.0", "failed"),
        ("2.14.0", "failed"),
        ("2.14.1", "passed"),
    ]
    for day, (version, outcome) in enumerate(nights, 1):
        path = write_report(tmp_path / f"{9 - day}.json", gpu(torch=version), [{"id": "user/a", "outcome": outcome}])
        path.write_text(re.sub(r'"created": "[^"]*"', f'"created": "2026-12-0{day}"', path.read_text()))
    (onset,) = json.loads(cli("history", tmp_path, "--json")[1])
    assert [onset[key] for key in ("last_good", "first_bad", "mended")] == ["2026-12-01", "2026-12-03", "2026-12-05"]
    assert (
        onset["versions"] == {"torch": ["2.12.0", "2.13.0"]} and "torch 2.12.0 -> 2.13.0" in cli("history", tmp_path)[1]
    )


def test_the_page_sets_devices_side_by_side(cli, tmp_path):
    def records(atol):
        points = {"reduced": 14, "full": atol}
        return [
            CaseRecord(
                id=f"addmm/bfloat16/blas/{name}",
                outcome="passed",
                outputs_digest=str(atol),
                tolerance=Tolerance(rule="", advised=(each, 2**-7)),
                errors=[ErrorPoint(inputs="normal", k=4096, rms=1e-5, max=1e-4, bound=1, atol=each, rtol=2**-7)],
            )
            for name, each in points.items()
        ]

    write_report(
        tmp_path / "a.json", gpu(), [*records(0.009), {"id": "user/red", "outcome": "failed", "warnings": ["weak"]}]
    )
    write_report(tmp_path / "b.json", gpu(torchao="0.19.0"), records(0.008))
    write_report(tmp_path / "c.json", gpu(origin="emulated"), records(0.008))
    cli("report", tmp_path, "--html", tmp_path / "page.html", "--markdown", tmp_path / "summary.md")
    page, summary = (tmp_path / "page.html").read_text(), (tmp_path / "summary.md").read_text()
    for text in (
        "RED: 1 case",
        "atol 0.009",
        "allow_bf16_reduced_precision_reduction=True (torch&#39;s default) raises atol from 0.009 to 14",
        "identical, bit for bit",
        "1 with warnings",
    ):
        assert text in page
    assert 'href="#cause-1"' in page and 'id="cause-1"' in page
    assert "| atol 0.009, rtol 0.00781 |" in summary
    headings = next(line for line in summary.splitlines() if line.startswith("| operation")).split(" | ")[1:]
    above_tolerances = summary.partition("Tolerances (EMULATED)")[2].partition("## ")[0]
    assert "measured" not in above_tolerances and "float64" in above_tolerances
    assert len(set(headings)) == 3 and "torchao 0.19.0" in headings[1] and "EMULATED, H100" in headings[2]
    assert "user/red" in summary and "Nearest" not in summary


@pytest.mark.parametrize(
    ("entry", "kind"),
    [
        ('overrides: {o: {tests: ["*"], rtol: 0.5, reason: noisy}}', "blanket-entry"),
        ('overrides: {o: {tests: ["test_a.py"], rtol: 0.5, reason: TODO}}', "unexplained-override"),
        (
            'expected_failures: {e: {cases: ["user/*"], region: {magnitude: ">=0"}, evidence: reported}}',
            "blanket-entry",
        ),
        ('expected_failures: {e: {cases: ["*"], region: {shape: {m: ">0"}}, evidence: reported}}', "blanket-entry"),
        ('expected_failures: {e: {cases: ["user/*"], region: {layer: bound}, evidence: reported}}', "blanket-entry"),
    ],
)
def test_an_entry_that_excuses_everything_fails_the_audit(cli, tmp_path, entry, kind):
    (path := tmp_path / "mine.yaml").write_text(entry)
    assert kind in kinds(cli, "--skus", path)[1]


def test_a_large_file_of_another_kind_is_refused_without_being_parsed(cli, tmp_path, monkeypatch):
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [{"name": "aten::mm"}] * 50_000}))
    monkeypatch.setattr("conformance.core.records.Report.model_validate_json", None)
    status, _, error = cli("report", tmp_path)
    assert status == 2 and "not an fp8-conformance report" in error
