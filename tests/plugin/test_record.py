"""What real runs of pytest leave in the report folder, and how the page shows a user's own tests."""

import os
import re
import subprocess
from unittest import mock

import pytest

from conformance.plugin import ci_systems
from conformance.plugin.project import _name_of_the_project
from tests.helpers import python
from tests.plugin.project import Project
from tests.skus.test_detection import H100, compiled

PASSES = "@pytest.mark.sku\ndef test_right(): cf.assert_gemm_close(right, a, a)\n"


@pytest.fixture
def project(tmp_path, cli):
    return Project(tmp_path, cli)


@pytest.mark.integration
def test_a_run_that_ends_before_its_first_test_is_on_record_until_one_finishes(project):
    def unfinished():
        return [row["message"] for (kind, _), row in project.audit().items() if kind == "incomplete-run"]

    project.write("test_it.py", PASSES)
    assert project.run("-m", "sku").returncode == 0 and not unfinished()
    (project.folder / "conftest.py").write_text("import my_kernels")
    assert project.run("-m", "sku").returncode and "before its first test" in unfinished()[0]
    (project.folder / "conftest.py").unlink()
    assert project.run("--sku-report=reports", "-n1", "mistyped.py").returncode
    assert len(list(project.folder.glob("reports/not-started*"))) == 2
    assert project.run("--sku-report=reports", "-n1").returncode == 0 and not unfinished()
    assert project.run("--sku-report=reports", "-k", "nothing").returncode == 5 and not unfinished()
    assert len(list((project.folder / "reports").iterdir())) == 1


@pytest.mark.integration
def test_a_gpu_that_torch_cannot_use_fails_the_run_unless_the_cpu_is_asked_for(project):
    project.write("test_it.py", PASSES)
    broken = compiled(project.folder) | {"FAKE_GPUS": H100, "CUDA_VISIBLE_DEVICES": "7"}
    done = python("-m", "pytest", "--sku-report=reports", cwd=project.folder, env=broken)
    assert done.returncode == 1 and "which torch cannot use" in done.stdout + done.stderr
    assert any(kind == "incomplete-run" for kind, _ in project.audit())
    assert python("-m", "pytest", "--sku-device=cpu", cwd=project.folder, env=broken).returncode == 0


@pytest.mark.parametrize(
    "remote",
    [
        "git@example.org:team/kernels.git",
        "https://ci:secret@example.org/team/kernels",
        "ssh://git@example.org:22/team/kernels.git/",
    ],
)
def test_a_project_has_one_name_in_every_checkout(remote, tmp_path):
    (tmp_path / "norms").mkdir()
    for arguments in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *arguments], cwd=tmp_path, check=True)
    assert [_name_of_the_project(tmp_path / each) for each in (".", "norms")] == ["team/kernels", "team/kernels/norms"]


def test_the_retry_of_a_github_matrix_counts_only_once_the_job_is_named(tmp_path):
    (workflows := tmp_path / ".github/workflows").mkdir(parents=True)
    (workflows / "ci.yml").write_text("jobs: {plain: {}, several: {strategy: {matrix: {x: [1, 2]}}}}")
    variables = {"GITHUB_WORKFLOW_REF": "a/b/.github/workflows/ci.yml@refs/heads/main", "GITHUB_RUN_ATTEMPT": "2"}
    for job, name, attempt in (("plain", None, 2), ("several", None, 0), ("several", "x=1", 2), ("called", None, 0)):
        with mock.patch.dict(os.environ, variables, GITHUB_JOB=job, GITHUB_WORKSPACE=str(tmp_path)):
            assert ci_systems.attempt(name) == attempt


KERNELS = """
x = torch.linspace(-2, 2, 512).view(8, 64)
def too_steep(x): return x.tanh() + (x - x.detach()) * 0.5
def staged(x):
    return x.bfloat16().float().tanh()
@pytest.mark.sku
def test_right(): cf.check_kernel(torch.tanh, torch.tanh, lambda n: torch.randn(n, 8), sizes={"n": [1, 5]})
@pytest.mark.sku
def test_first(): cf.assert_matches(x * 3, torch.tanh, x)
@pytest.mark.sku
def test_second(): cf.assert_matches(x * 4, torch.tanh, x)
@pytest.mark.sku
def test_gradient(): cf.assert_gradients_match(too_steep, torch.tanh, x.clone().requires_grad_())
@pytest.mark.sku
def test_rounding(): cf.check_kernel(staged, torch.tanh, lambda: torch.randn(8, 64))
@pytest.mark.sku
def test_ignores(): cf.assert_matches(x * 5, torch.tanh, x, raises=False)
"""


@pytest.mark.integration
def test_the_page_speaks_of_a_user_s_own_tests(project):
    (project.folder / "tests").mkdir()
    project.write("tests/test_it.py", KERNELS)
    assert project.run("--sku-emulate=h100").returncode == 1
    project.cli("report", project.folder / "reports", "--html", project.folder / "page.html")
    page = (project.folder / "page.html").read_text()
    words = " ".join(re.sub("<[^>]+>", " ", page).split())
    assert "4 cases went wrong, on emulated hopper" in words and page.count("<article") == 4
    assert re.search(r"test_right tests/test_it.py:\d+ passed", words) and "What test_right covered" in words
    assert "Views:" in words and "but a check inside it failed" in words
    assert not re.search(
        "test_first|test_gradient", words.partition("Operations Each")[0].rpartition("What your own tests need")[2]
    )
    assert "test_first: " in words and re.search(r"<b>test_it.py:\d+</b>  return x.bfloat16", page)
    (gradient,) = (each for each in project.report.cases if each.node.endswith("test_gradient"))
    program = "\n".join(["import conformance as cf", gradient.failure.snippet])
    assert "The gradient of" in python("-c", program, cwd=project.folder).stdout
