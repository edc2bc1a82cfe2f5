import json
import os
import re
import shutil

import jsonschema
import pytest
import yaml
from markdown_it import MarkdownIt

from conformance.core.records import ErrorPoint, ExpectationResult, Failure, Tolerance
from conformance.reporting import store, writer
from conformance.reporting.html import render
from conformance.reporting.shards import read_runs
from conformance.reporting.summary import Fleet
from conformance.skus.loading import shipped_registry
from tests.helpers import ROOT, gpu, python, write_report

BASELINE = ROOT / "reports" / "baselines" / "cpu-torch-2.13.0-cpu.json"
HOSTILE = "<img src=x onerror=alert(1)> [red]a|b[/red] \x1b[2J ``` [x](http://e.com) @me $\\q$\n# h"
# The elements that scroll on their own, and the figures that break across lines or leave their cell.
HIDDEN_OR_BROKEN = """[
    ...[...document.querySelectorAll('body *')].filter(each => /auto|scroll/.test(getComputedStyle(each).overflow)),
    ...[...document.querySelectorAll('div.figure')]
        .filter(each => each.offsetHeight > 30 || each.scrollWidth > each.clientWidth + 1),
].map(each => each.outerHTML)"""


@pytest.fixture
def fleet(tmp_path):
    """A real report, and made-up ones in which every text is hostile."""
    known = ExpectationResult(
        id=HOSTILE,
        region=HOSTILE,
        evidence="reported",
        strict=False,
        excused=1,
        example=HOSTILE,
        reason=HOSTILE,
        link="javascript:alert(1)",
    )
    points = [
        ErrorPoint(inputs=inputs, k=k, rms=0, max=1e-4 * (k > 64), bound=0.1)
        for k in (64, 512)
        for inputs in ("normal", HOSTILE)
    ]
    records = [
        {
            "id": HOSTILE,
            "outcome": "failed",
            "failure": Failure(diagnosis=HOSTILE, details=HOSTILE, snippet=HOSTILE),
            "warnings": [HOSTILE],
        },
        {
            "id": "addmm/" + HOSTILE,
            "outcome": "xfailed",
            "expectations": [known],
            "errors": points,
            "tolerance": Tolerance(rule=HOSTILE, used=0.25, derived=3, override=HOSTILE, overridden=50),
        },
        {"id": "cast/y", "outcome": "unsupported", "reason": HOSTILE},
    ]
    write_report(tmp_path / "in" / "a.json", gpu(name=HOSTILE, torch=HOSTILE), records, complete=False)
    write_report(tmp_path / "in" / "deep" / "b.json", gpu("ada", origin="emulated"), records[1:])
    shutil.copy(BASELINE, tmp_path / "in")
    return tmp_path / "in"


def test_terminal(cli, fleet):
    status, out, _ = cli("report", fleet)
    assert status == 0 and "\x1b" not in out and "[red]a|b[/red] \\x1b[2J" in out
    for text in (
        "ada (EMULATED",
        "INCOMPLETE",
        "25.0% of tolerance",
        "3 derived; 50 under override",
        "needs cublaslt",
        "pull/4725",
    ):
        assert text in out


def test_markdown_keeps_text_as_text(cli, fleet):
    tokens = MarkdownIt("commonmark").enable("table").parse(cli("report", fleet, "--markdown", "-")[1])
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"} and "html_block" not in {token.type for token in tokens}
    assert any("<img src=x onerror=alert(1)> [red]a|b[/red]" in child.content for child in inline)
    assert "h1" not in {token.tag for token in tokens}


@pytest.mark.integration
def test_html_in_a_real_browser(cli, fleet, tmp_path):
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    assert cli("report", fleet, "--html", tmp_path / "report.html")[0] == 0
    with sync_playwright() as playwright:
        page, requests, inks = playwright.chromium.launch(executable_path=chromium).new_page(), [], set()
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for width, scheme in ((1280, "light"), (360, "dark")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(HIDDEN_OR_BROKEN) == []
            inks.add(page.evaluate("getComputedStyle(document.querySelector('svg text')).fill"))
        assert len(inks) == 2 and len(requests) == 1
        assert page.locator("img, script, a[href^=javascript]").count() == 0
        assert "<img src=x onerror=alert(1)>" in page.inner_text("body")
        assert set(page.locator(".fleet.emulated thead .badge").all_inner_texts()) == {"EMULATED"}
        assert page.locator(".fleet:not(.emulated) thead .badge:not(.failed)").all_inner_texts() == 2 * [
            "measured",
            "measured",
            "EMULATED",
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:5000], "truncated or not JSON"),
        (lambda text: "", "truncated or not JSON"),
        (lambda text: "[" * 100_000, "truncated or not JSON"),
        (lambda text: '{"name": "a package"}', "not an fp8-conformance report"),
        (lambda text: "[1]", "not an fp8-conformance report"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 2'), "schema 2 is newer"),
        (lambda text: text.replace('"outcome":"passed"', '"outcome":"fine"'), "damaged report: cases."),
    ],
)
def test_bad_reports_are_refused_by_name(cli, tmp_path, change, message):
    (path := tmp_path / "bad.json").write_text(change(BASELINE.read_text()))
    for command in (["report", tmp_path], ["audit", path], ["diff", BASELINE, path]):
        status, _, error = cli(*command)
        assert status == 2 and error.startswith(f"error: {path}: ") and message in error


def test_limits_and_missing_files(cli, tmp_path):
    assert "no .json reports" in cli("report", tmp_path)[2] and "No such file" in cli("report", tmp_path / "x")[2]
    with (tmp_path / "huge.json").open("wb") as stream:
        stream.truncate(store.MAX_REPORT_BYTES + 1)
    assert "limit of 64 MiB" in cli("report", tmp_path)[2]


def test_a_report_is_never_overwritten_by_its_own_view(cli, fleet):
    assert cli("report", fleet, "--html", fleet / "a.json")[0] == 2 and store.read_report(fleet / "a.json")


def test_a_bom_crlf_and_reformatting_change_nothing(tmp_path):
    text = json.dumps(json.loads(BASELINE.read_text()), indent=4, sort_keys=True)
    (tmp_path / "saved.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert store.read_report(tmp_path / "saved.json") == store.read_report(BASELINE)


def test_each_gpu_of_a_machine_has_its_own_file():
    second = gpu().model_copy(update={"device": "cuda:1"})
    assert len({writer.file_name(each) for each in (gpu(), second, gpu(origin="emulated"), gpu(name="../x"))}) == 4
    assert "/" not in writer.file_name(gpu(name="../x"))


def test_the_views_import_neither_torch_nor_numpy():
    script = f"""
import sys, conformance.cli
for command in (["report", "{BASELINE}"], ["audit", "{BASELINE}"], ["diff", "{BASELINE}", "{BASELINE}"]):
    conformance.cli.app(command, standalone_mode=False)
assert not {{"torch", "numba", "numpy", "matplotlib"}} & set(sys.modules)
"""
    assert python("-c", script).returncode == 0


@pytest.mark.parametrize(
    ("name", "files"),
    [("report", ["reports/baselines/*.json"]), ("registry", ["skus.yaml", "examples/**/*.yaml"])],
)
def test_the_published_schemas_are_current_and_accept_our_files(name, files):
    from conformance.reporting.json_schemas import published_schemas

    schema = json.loads((ROOT / "docs" / "schemas" / f"{name}.schema.json").read_text())
    assert schema == published_schemas()[name], "run `python -m conformance.reporting.json_schemas docs/schemas`"
    for path in (path for pattern in files for path in ROOT.glob(pattern)):
        data = json.loads(path.read_text()) if name == "report" else yaml.safe_load(path.read_text())
        jsonschema.validate(json.loads(json.dumps(data, default=str)), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"expected_failure": {}}, schema)


def test_the_h200_s_page_adds_up_and_marks_every_modelled_figure(cli, tmp_path):
    report, page = ROOT / "docs" / "h200-quick-run.json", tmp_path / "page.html"
    assert cli("report", report, "--html", page)[0] == 0
    html, markdown = page.read_text(), cli("report", report, "--markdown=-")[1]
    assert "79 did not run" in html and "the run ended before them (18)" in html and "known fault" not in html
    assert sum(map(int, re.findall(r"\((\d+)\)</summary>", html))) == 79
    assert "has gained cublas-adds-matrix-in-output-type, cublas-loses-tail-of-k" in markdown
    assert (
        'data-label="model of hopper (H100, H200), EMULATED"' in html
        and "| model of hopper (H100, H200), EMULATED |" in markdown
    )
    assert "is not beside this report" in html and "Witness.load" not in html
    assert all(f'id="{target}"' in html for target in re.findall('href="#([^"]+)"', html))


def test_the_page_explains_newer_entries_and_counts_the_cases_never_reached():
    (stored,) = read_runs([ROOT / "docs" / "h200-quick-run.json"])
    fleet = Fleet.of([stored], shipped_registry())
    entries = {name: entry for cause in fleet.causes for name, entry in cause.newer_entries.items()}
    page = render(fleet)
    assert entries and all(entry.link in page for entry in entries.values()) and not fleet.entries
    unreached = re.findall(r"(\d+) not run: the run ended before them", page)
    assert sum(map(int, unreached)) == 18
    stored.report.built_in_entries = list(entries)
    assert "since gained" not in render(Fleet.of([stored], shipped_registry()))
