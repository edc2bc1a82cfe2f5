"""The package as a whole: its layers, its public surface and its wheel."""

import ast
import zipfile

import conformance
from conformance.catalogue import cases
from tests.helpers import ROOT, only_report, outcomes_of, python, suite_tests

LAYERS = [
    "errors resources formats records castmap catalogue",
    "skus",
    "context reporting",
    "reference",
    "tensorcore",
    "tensors signatures emulate",
    "cases",
    "checks",
    "strategies subjects",
    "plugin cli __init__ __main__",
]


def test_imports_run_one_way():
    rank = {name: i for i, layer in enumerate(LAYERS) for name in layer.split()}
    for path in (ROOT / "conformance").rglob("*.py"):
        own = path.relative_to(ROOT / "conformance").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("conformance"):
                for part in node.module.split(".")[1:2] or [each.name for each in node.names]:
                    assert rank[part] <= rank[own], f"{path} imports {part}"


def test_every_public_name_resolves():
    assert all(hasattr(conformance, name) for name in conformance.__all__) and not hasattr(conformance, "check")


def test_every_operation_has_a_suite():
    assert suite_tests().keys() == {case.operation for case in cases().values()}


def test_the_wheel_runs_the_main_job_from_any_folder(tmp_path):
    build = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    assert build.returncode == 0, build.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    (project := tmp_path / "project").mkdir()
    for name in ("conftest.py", "pytest.ini"):
        (project / name).write_text("this belongs to another project")
    arguments = "-m", "conformance", "run", "--", "-k", "cast/float64/e5m2fnuz", "-v", "-v"
    result = python(*arguments, cwd=project, env={"PYTHONPATH": str(site)})
    assert result.returncode == 0 and f"rootdir: {site}" in result.stdout, result.stdout
    assert outcomes_of(only_report(project / "reports")) == {"cast/float64/e5m2fnuz": "xfailed"}
    assert sorted(each.name for each in project.iterdir()) == ["conftest.py", "pytest.ini", "reports"]
    assert (site / "conformance" / "reporting" / "templates" / "report.css").exists()

    foreign = python("-c", f"import conformance, pytest; pytest.main(['-m', 'sku', '{ROOT}'])", cwd=site)
    assert "not this clone's" in foreign.stderr
