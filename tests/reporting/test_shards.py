"""Shards, the age of evidence, baselines and JUnit files. Every report here is made up."""

import json
from contextlib import ExitStack

import pytest

from conformance.core.records import CaseRecord, Failure
from conformance.reporting.shards import read_runs
from conformance.reporting.summary import Fleet
from conformance.reporting.writer import ReportWriter, claim
from conformance.skus.node_patterns import NodePatterns, names_test
from conformance.skus.suggesting import entries_text, suggested_entry
from tests.helpers import gpu, overlay, write_report
from tests.reporting.test_stored_reports import junit, kinds

SKIPPED = '<skipped type="pytest.skip" message="needs sm100"/>'


def shard(folder, outcomes, left="", ci_run="", created="2026-12-30T01:00:00+00:00", environment=None):
    """`outcomes` maps one-letter case names to outcomes, and `left` has those of the other shards."""
    environment = environment or gpu()
    with ExitStack() as locks:
        about = {"project": "..", "paths": ["."], "ci_run": ci_run, "created": created}
        about["awaited"] = [f"user/{name}" for name in left]
        writer = ReportWriter(claim(folder, environment, locks), environment, "quick", **about)
        for name, outcome in outcomes.items():
            writer.add(CaseRecord(id=f"user/{name}", node=f"test_it.py::{name}", outcome=outcome))
        writer.save(complete=True)
        writer.tidy(locks)


@pytest.mark.parametrize("second_folder", ["1", "2"])
def test_a_missing_shard_is_an_error_until_it_comes(cli, tmp_path, second_folder):
    shard(tmp_path / "1", {"a": "passed"}, left="b")
    assert kinds(cli, tmp_path) == (1, ["missing-shard"])
    assert "RED" in cli("report", tmp_path)[1]
    shard(tmp_path / second_folder, {"b": "passed"}, left="a")
    assert kinds(cli, tmp_path, "--require=h100") == (0, [])
    (run,) = read_runs([tmp_path])
    assert [each.id for each in run.report.cases] == ["user/a", "user/b"]


@pytest.mark.parametrize("second_folder", ["1", "2"])
def test_a_shard_of_another_ci_run_does_not_stand_in(cli, tmp_path, second_folder):
    shard(tmp_path / "1", {"a": "passed"}, left="b", ci_run="1")
    shard(tmp_path / "1", {"b": "passed"}, left="a", ci_run="1")
    shard(tmp_path / second_folder, {"a": "passed"}, left="b", ci_run="2")
    assert kinds(cli, tmp_path) == (1, ["missing-shard"])


def test_shards_on_several_hosts_and_a_shard_that_was_run_again_are_whole(cli, tmp_path):
    other_host = gpu(driver="590.1").model_copy(update={"uuid": "GPU-2", "device": "cuda:3"})
    shard(tmp_path / "1", {"a": "passed"}, left="b")
    shard(tmp_path / "2", {"b": "passed"}, left="a", environment=other_host)
    assert len(list(read_runs([tmp_path]))) == 1
    shard(tmp_path / "2-again", {"b": "passed"}, left="a")
    assert kinds(cli, tmp_path) == (0, [])


def test_diff_and_history_take_the_shards_of_a_night_as_one_run(cli, tmp_path):
    for night, outcome in (("29", "passed"), ("30", "failed")):
        shard(tmp_path / night / "1", {"a": outcome}, left="b", created=f"2026-12-{night}T01:00:00+00:00")
        shard(tmp_path / night / "2", {"b": "passed"}, left="a", created=f"2026-12-{night}T01:05:00+00:00")
    (diff,) = json.loads(cli("diff", tmp_path / "29", tmp_path / "30", "--json")[1])
    assert diff["compared"] == 2 and [each["case"] for each in diff["changes"]] == ["user/a"]
    (onset,) = json.loads(cli("history", tmp_path, "--json")[1])
    assert onset["case"] == "user/a" and onset["last_good"].startswith("2026-12-29")
    assert cli("diff", tmp_path / "29/1", tmp_path / "29/1")[0] == 1


def test_a_job_beside_a_running_one_gets_its_own_file_which_the_next_run_takes_over(cli, tmp_path):
    with ExitStack() as locks:
        running = claim(tmp_path, gpu(), locks)
        shard(tmp_path, {"a": "failed"})
        write_report(running, gpu(), [{"id": "user/b", "node": "test_it.py::b", "outcome": "passed"}])
    assert len(list(tmp_path.glob("*.json"))) == 2 and kinds(cli, tmp_path) == (1, ["uncovered-failure"])
    shard(tmp_path, {"a": "passed", "b": "passed"}, created="2099-01-01T00:00:00+00:00")
    assert len(list(tmp_path.glob("*.json"))) == 1 and kinds(cli, tmp_path) == (0, [])


def test_a_required_run_must_be_recent_with_all_that_it_carried_over(cli, tmp_path):
    reports, old = tmp_path / "r", "2026-12-24T23:00:00+00:00"
    shard(reports, {"a": "passed", "b": "passed"}, created=old)
    assert kinds(cli, reports) == (0, []) and kinds(cli, reports, "--require=h100") == (1, ["old-run"])
    shard(reports, {"a": "passed"}, left="b", created="2026-12-25T01:00:00+00:00")
    assert kinds(cli, reports, "--require=h100") == (1, ["old-run"])
    (policy := tmp_path / "policy.yaml").write_text("audit_policy: {max_age_days: 8}")
    assert kinds(cli, reports, "--require=h100", "--skus", policy) == (0, [])
    shard(reports / "newer", {"a": "passed", "b": "passed"}, created="2026-12-31T01:00:00+00:00")
    assert kinds(cli, reports, "--require=h100") == (0, [])


@pytest.mark.parametrize(
    ("inside", "stamp", "errors"),
    [
        ("", "2026-12-31T10:00:00", []),
        ("", "2026-11-30T10:00:00+01:00", ["old-run"]),
        ('<error message="failed on setup"/>', "2026-12-31T10:00:00", ["missing-sku", "uncovered-failure"]),
        ('<error message="collection failure"/>', "2026-12-31T10:00:00", ["incomplete-run", "missing-sku"]),
        (SKIPPED, "2026-12-31T10:00:00", ["missing-sku", "skipped-everywhere"]),
    ],
)
def test_a_junit_file_is_evidence_only_if_it_is_recent_and_ran_something(cli, tmp_path, inside, stamp, errors):
    argument = junit(path := tmp_path / "h100.xml", test_a=inside)
    path.write_text(path.read_text().replace("<testsuite>", f'<testsuite timestamp="{stamp}">'))
    assert kinds(cli, argument, "--require=h100") == (bool(errors), errors)


def test_a_baseline_excuses_only_the_tests_and_the_skus_that_it_names(cli, tmp_path):
    known, path = f"--baseline={tmp_path / 'known.txt'}", tmp_path / "h100.xml"
    shard(tmp_path / "r", {"a": "failed"})
    argument = junit(path, test_fp8_a=SKIPPED, test_fp8_b=SKIPPED)
    assert kinds(cli, tmp_path / "r", argument, known, "--update-baseline") == (0, [])
    junit(path, test_fp8_a="", test_fp8_b=SKIPPED)
    status, out, _ = cli("audit", tmp_path / "r", argument, known, "--today=2027-01-01", "--markdown=-")
    assert status == 0 and "unused-baseline-line" in out and "test_fp8_a" in out
    junit(path, test_fp8_a=SKIPPED, test_fp8_b=SKIPPED, test_nvfp4_gemm=SKIPPED)
    shard(tmp_path / "r", {"a": "failed"}, environment=gpu("ada"))
    assert kinds(cli, tmp_path / "r", argument, known) == (1, ["skipped-everywhere", "uncovered-failure"])


def test_the_summary_of_an_audit_names_the_missing_gpu(cli, tmp_path):
    shard(tmp_path / "r", {"a": "passed"})
    assert cli("audit", tmp_path / "r", "--require=h100,b200", "--today=2027-01-01", "--markdown", tmp_path / "s.md")[0]
    summary = (tmp_path / "s.md").read_text()
    assert summary.startswith("## The audit failed, with 1 error.") and "blackwell-datacenter" in summary
    assert cli("audit", tmp_path / "r", "--markdown", next((tmp_path / "r").glob("*.json")))[0] == 2


def test_suggested_entries_can_be_pasted_together(tmp_path):
    texts = []
    for sku in ("hopper", "ada"):
        keys = {"cases": ["user/a"], "region": "everywhere", "evidence": "reported"}
        texts.append("# a comment\n" + entries_text(suggested_entry("user/a", gpu(sku), [sku], keys)))
        failure = Failure(diagnosis=f"{len(texts)} values are wrong", entry=texts[-1])
        write_report(
            tmp_path / "r" / f"{sku}.json", gpu(sku), [{"id": "user/a", "outcome": "failed", "failure": failure}]
        )
    fleet = Fleet.of(read_runs([tmp_path / "r"]))
    assert len(fleet.causes) == 1
    for text in ("\n".join(texts), fleet.entries):
        assert len(overlay(tmp_path, text).naming("expected_failures", "user/a")) == 2


def test_the_index_of_patterns_finds_what_a_plain_search_does():
    patterns = [
        "t/a.py",
        "t/a.py::T",
        "*::test_x",
        "*test_x*",
        "t/*.py::test_x[1-*]",
        "t/a.py::test_x[A]",
        "*",
        "t/b.py",
    ]
    nodes = ["t/a.py::T::test_x", "t/a.py::test_x[1-2]", "t/a.py::test_x[a]", "t/a.py::test_x[A]", "u.py::test_xy"]
    for node in nodes:
        assert sorted(NodePatterns(patterns).naming(node)) == sorted(p for p in patterns if names_test(p, node))
    assert not names_test("t/a.py::test_x[A]", "t/a.py::test_x[a]")
