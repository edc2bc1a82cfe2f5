"""The package as a whole: its layers, its public surface and its wheel."""

import ast
import graphlib
import json
import os
import re
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import conformance
from conformance.catalogue import cases
from tests.helpers import ROOT, only_report, outcomes_of, python, suite_tests
from tests.plugin.test_neighbours import other_torchao

LAYERS = [
    "core",
    "catalogue",
    "skus",
    "reporting",
    "reference",
    "tensorcore",
    "triton_emulator",
    "arguments",
    "emulate",
    "engine",
    "ops",
    "api",
    "subjects",
    "tools",
    "strategies plugin cli __init__ __main__",
]


DERIVED_LAYERS = [
    "tracing rules",
    "noise",
    "arguments outputs outside signature exact_run",
    "judge",
    "task",
    "compare kernel_call",
    "witness",
    "inputs",
    "diagnose",
    "check __init__",
]


@pytest.mark.parametrize(("package", "layers"), [("conformance", LAYERS), ("conformance.ops.derived", DERIVED_LAYERS)])
def test_imports_run_one_way(package, layers):
    rank = {name: i for i, layer in enumerate(layers) for name in layer.split()}
    folder = ROOT.joinpath(*package.split("."))
    for path in folder.rglob("*.py"):
        own = path.relative_to(folder).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(package):
                for part in node.module.removeprefix(package).split(".")[1:2] or [each.name for each in node.names]:
                    assert rank[part] <= rank[own], f"{path} imports {part}"


def test_no_modules_import_each_other_in_a_circle():
    graph = {}
    for path in (ROOT / "conformance").rglob("*.py"):
        imports = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)]
        names = {f"{node.module}.{each.name}" for node in imports for each in node.names}
        graph[".".join(path.relative_to(ROOT).with_suffix("").parts)] = names | {node.module for node in imports}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph)
    assert not [path for path in (ROOT / "conformance" / "engine").rglob("*.py") if "TYPE_CHECKING" in path.read_text()]


def test_the_engine_names_no_operation_and_reads_no_global_context():
    import conformance.ops
    from conformance.engine.check import KINDS

    operations = {*KINDS, *(case.operation for case in cases().values())}
    for path in (ROOT / "conformance" / "engine").rglob("*.py"):
        constants = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not constants & operations, path
    for folder in (*conformance.ops.__path__, ROOT / "conformance" / "engine"):
        assert [path for path in Path(folder).rglob("*.py") if "current()" in path.read_text()] == []


def test_an_operation_has_few_hooks_to_fill_in():
    from conformance.engine import check, parts

    def members(kind):
        return {name for name in (*vars(kind), *getattr(kind, "__annotations__", ())) if not name.startswith("_")}

    kinds = (check.Check, parts.Inputs, parts.Sweep, parts.LargeInputs, parts.Policies, parts.Diagnoser, parts.Parts)
    not_hooks = {"kind", "accepts", "policies", "sweep", "large", "diagnoser"}
    assert sum(len(members(kind) - not_hooks) for kind in kinds) <= 28


def test_everything_imported_is_declared_and_its_floor_is_tested():
    def plain(name):
        return name.lower().replace("_", "-")

    required = [each for each in metadata.requires("fp8-conformance") if "extra" not in each]
    floors = dict(re.fullmatch(r"(.+)>=(.+)", each).groups() for each in required)
    modules = set()
    for path in [*(ROOT / "conformance").rglob("*.py"), *ROOT.glob("suites/*.py"), ROOT / "fp8_conformance_plugin.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    providers = metadata.packages_distributions()
    for module in modules - sys.stdlib_module_names - {"conformance", "torchao", "fbgemm_gpu", "triton"}:
        assert set(map(plain, providers[module])) & floors.keys(), module
    lowest = (ROOT / "tox.ini").read_text()
    assert [name for name, floor in floors.items() if f"{name}=={floor}" not in lowest] == ["pydantic-core"]


def test_every_public_name_resolves():
    assert all(hasattr(conformance, name) for name in conformance.__all__) and not hasattr(conformance, "check")


def test_every_operation_has_a_suite():
    assert suite_tests().keys() == {case.operation for case in cases().values()}


@pytest.mark.integration
def test_the_wheel_runs_the_main_job_from_any_folder(tmp_path):
    build = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    assert build.returncode == 0, build.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    other_torchao(site, "0.1.0")
    (project := tmp_path / "project").mkdir()
    for name in ("conftest.py", "pytest.ini"):
        (project / name).write_text("this belongs to another project")
    arguments = "-m", "conformance", "run", "--", "-k", "cast/float64/e5m2fnuz", "-v", "-v"
    path = f"{other_torchao(tmp_path / 'first', '0.17.0')}{os.pathsep}{site}"
    result = python(*arguments, cwd=project, env={"PYTHONPATH": path})
    assert only_report(project / "reports").environment.versions["torchao"] == "0.17.0"
    assert result.returncode == 0 and f"rootdir: {site}" in result.stdout, result.stdout
    assert outcomes_of(only_report(project / "reports")) == {"cast/float64/e5m2fnuz": "xfailed"}
    assert sorted(each.name for each in project.iterdir()) == ["conftest.py", "pytest.ini", "reports"]
    assert (site / "conformance" / "reporting" / "templates" / "report.css").exists()

    foreign = python("-c", f"import conformance, pytest; pytest.main(['-m', 'sku', '{ROOT}'])", cwd=site)
    assert "not this clone's" in foreign.stderr


def test_ci_notices_a_case_that_a_cpu_should_have_run(tmp_path):
    report = json.loads((ROOT / "reports" / "baselines" / "cpu-torch-2.13.0-cpu.json").read_text())
    for expected in (0, 1):
        (tmp_path / "report.json").write_text(json.dumps(report))
        assert python(ROOT / ".ci" / "require_executed.py", tmp_path).returncode == expected
        next(each for each in report["cases"] if each["outcome"] == "passed")["outcome"] = "unsupported"
