"""Every command, program and registry file in the docs runs."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import conformance as cf
from conformance import catalogue
from conformance.api.keywords import keyword_types
from conformance.skus.schema import FindingKind
from tests.helpers import ROOT, child_environment, overlay

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
REFERENCE = (ROOT / "docs" / "reference.md").read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pytest.mark.integration
@pages_with("python")
def test_programs(page):
    exec("\n".join(blocks(page, "python")), {})


@pages_with("yaml")
def test_registry_files(page, tmp_path):
    for text in blocks(page, "yaml"):
        assert overlay(tmp_path, text).file != overlay(tmp_path, "").file


@pytest.mark.integration
@pages_with("sh")
def test_commands(page, tmp_path):
    """The README's two set-up lines make environments of their own, so the next test stands in for them."""
    for name in ("examples", "reports/baselines", "suites"):
        shutil.copytree(ROOT / name, tmp_path / name)
    environment = child_environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("actionlint") and not shutil.which("actionlint"):
            pytest.skip("actionlint is not on PATH")
        if not line.startswith("python3 -m venv"):
            # The date is pinned, so that this test does not expire with the registry's review dates.
            line = line.replace("audit reports", "audit --today 2027-01-01 reports")
            line = line.replace("pytest -m sku --sku-device", "pytest suites -m sku --sku-device")
            result = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, text=True, capture_output=True)
            assert result.returncode == line.endswith("# exits 1"), result.stdout + result.stderr
            assert "Traceback" not in result.stderr


def test_ci_runs_the_readme_s_test_command_and_its_main_job():
    (main_job, tests), script = blocks(PAGES[0], "sh")[:2], (ROOT / ".ci" / "run").read_text()
    assert tests in script and "tox -e integration" in script
    assert main_job.endswith("pytest -m sku\n") and "pytest -m sku" in script


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor


def test_the_manual_lists_every_operation_policy_and_finding():
    manual = "".join(page.read_text() for page in PAGES)
    words = [f"{case.operation}/" for case in catalogue.cases().values()] + [*catalogue.POLICIES, *FindingKind.__args__]
    assert [word for word in words if f"`{word}" not in manual] == []


def test_the_reference_is_what_the_docstrings_say():
    assert runpy.run_path(str(ROOT / "docs" / "write_reference.py"))["text"]() == REFERENCE, (
        "run docs/write_reference.py"
    )


@pytest.mark.parametrize("name", [name for name in cf.__all__ if name.startswith(("check_", "assert_"))])
def test_a_docstring_explains_every_keyword(name):
    function = getattr(cf, name)
    assert [keyword for keyword in keyword_types(function) if f"{keyword}: " not in function.__doc__] == []


def test_the_reference_has_every_field_of_a_verdict_and_every_policy():
    fields = {name for name in (*cf.Verdict.__annotations__, *vars(cf.Verdict)) if not name.startswith("_")}
    assert [name for name in (*fields, *catalogue.MEASURED_POLICIES) if f"| `{name}` |" not in REFERENCE] == []
    assert [value for values in catalogue.POLICIES.values() for value in values if f'"{value}"' not in REFERENCE] == []


@pytest.mark.parametrize("line", re.findall(r"\| `(cf\.check_.*)` \|", (ROOT / "docs" / "own-kernels.md").read_text()))
def test_each_one_line_check_gets_as_far_as_the_kernel(line):
    def kernel(*args, **kwargs):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        eval(line, {"cf": cf, "fn": kernel, "reference": torch.tanh, "make": torch.ones(1).clone, "sizes": {}})


def test_the_readme_s_figures_are_those_of_the_evidence():
    def figures(text):
        return set(re.findall(r"(?<![\w.,])\d+(?:,\d{3})*(?: of \d+(?:,\d{3})*)?(?!\w)", " ".join(text.split())))

    results = PAGES[0].read_text().partition("## Results")[2].partition("## Limits")[0]
    sources = "".join((ROOT / "docs" / f"{name}.md").read_text() for name in ("evidence", "recordings", "blackwell"))
    assert len(figures(results)) > 8 and figures(results) - figures(sources) == set()
