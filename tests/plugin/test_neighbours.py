"""Being installed beside other people's packages, markers and library versions."""

import subprocess
import sys
from pathlib import Path

import pytest

from conformance.skus.libraries import installed_libraries
from tests.helpers import child_environment, only_report, python


@pytest.mark.parametrize("command", [[sys.executable, "-m", "pytest"], [Path(sys.executable).with_name("pytest")]])
def test_a_project_may_have_its_own_conformance_package(tmp_path, command):
    (tmp_path / "conformance").mkdir()
    (tmp_path / "conformance" / "__init__.py").write_text("THEIRS = 1")
    test = "import conformance, pytest\n@pytest.mark.sku\ndef test_theirs(): assert conformance.THEIRS"
    (tmp_path / "test_theirs.py").write_text(test)
    result = subprocess.run(command, cwd=tmp_path, env=child_environment(), text=True, capture_output=True)
    assert "1 passed" in result.stdout and not (tmp_path / "reports").exists(), result.stdout + result.stderr


@pytest.mark.integration
@pytest.mark.parametrize(
    ("declared", "mark", "ours"),
    [
        ("sku: a stock-keeping unit", "sku", False),
        ("sku(name): a stock-keeping unit", "sku('A-17')", False),
        ("", "sku('A-17')", False),
        ("", "sku(shelf=3)", False),
        ("", "sku", True),
        ("sku: numerical checks", "sku(requires='cpu')", True),
    ],
)
def test_a_project_may_have_its_own_sku_marker(tmp_path, declared, mark, ours):
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nmarkers = {declared}")
    (tmp_path / "test_theirs.py").write_text(f"import pytest\n@pytest.mark.{mark}\ndef test_theirs(): pass")
    result = python("-m", "pytest", "-m", "sku", cwd=tmp_path)
    assert result.returncode == 0 and "1 passed" in result.stdout
    assert ("conformance: SKU" in result.stdout) == (tmp_path / "reports").exists() == ours


def other_torchao(folder, version=None):
    (folder / "torchao").mkdir(parents=True)
    (folder / "torchao" / "__init__.py").write_text("raise ImportError('the other torchao')")
    if version:
        (info := folder / f"torchao-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: torchao\nVersion: {version}")
    return folder


@pytest.mark.integration
def test_the_run_tests_what_python_would_import(tmp_path):
    arguments = "-m", "conformance", "run", "--", "-k", "mx-cast/bfloat16/e4m3fn/floor or cast/e5m2/float32"
    python(*arguments, cwd=tmp_path, env={"PYTHONPATH": str(other_torchao(tmp_path / "other", "0.17.0"))})
    report = only_report(tmp_path / "reports")
    assert report.environment.versions["torchao"] == "0.17.0" and "the other torchao" in report.cases[1].reason


def test_a_checkout_does_not_pass_for_the_installed_release(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(other_torchao(tmp_path / "installed", "0.17.0"))
    monkeypatch.syspath_prepend(other_torchao(tmp_path / "checkout"))
    monkeypatch.delitem(sys.modules, "torchao", raising=False)
    found = {each.name: each for each in installed_libraries()}
    assert found["torchao"].version == "0.17.0+git" and str(tmp_path / "checkout") in found["torchao"].notice


def test_an_editable_build_installed_as_a_wheel_has_its_version(tmp_path, monkeypatch):
    info = tmp_path / "installed" / "torchao-0.17.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: torchao\nVersion: 0.17.0")
    (info / "RECORD").write_text("torchao.pth,,")
    (info.parent / "torchao.pth").write_text(f"{tmp_path}\n{tmp_path / 'checkout'}")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(other_torchao(tmp_path / "checkout"))
    monkeypatch.delitem(sys.modules, "torchao", raising=False)
    assert [(each.version, each.notice) for each in installed_libraries() if each.name == "torchao"] == [("0.17.0", "")]


def test_the_version(cli):
    assert cli("--version")[:2] == (0, "fp8-conformance 0.4.0\n")
