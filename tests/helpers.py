import os
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from conformance.catalogue import cases
from conformance.core.records import CaseRecord, Environment
from conformance.engine import driver
from conformance.plugin import outcomes
from conformance.reporting.shards import read_runs
from conformance.reporting.writer import ReportWriter
from conformance.skus import context, detection
from conformance.skus.loading import load_registry, shipped_registry
from conformance.subjects.fbgemm_ops import EmbeddingKernels

ROOT = Path(__file__).resolve().parents[1]
CAPABILITIES = {"hopper": "9.0", "blackwell-datacenter": "10.0", "blackwell-rtx": "12.0", "thor": "11.0", "ada": "8.9"}
CAPABILITIES |= {"ampere": "8.0", "rubin": "10.7"}


def child_environment(**variables):
    """The tests describe a machine without a GPU, so any that is there is hidden."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return inherited | {"CUDA_VISIBLE_DEVICES": ""} | variables


def python(*arguments, cwd=ROOT, env=None, timeout=600):
    command, environment = [sys.executable, *map(str, arguments)], child_environment(**(env or {}))
    return subprocess.run(command, cwd=cwd, env=environment, errors="replace", capture_output=True, timeout=timeout)


def only_report(folder):
    (stored,) = read_runs([Path(folder)])
    return stored.report


def outcomes_of(report):
    return {record.id: record.outcome for record in report.cases}


def overlay(folder, text):
    path = Path(folder) / "mine.yaml"
    path.write_text(text)
    return load_registry([path])


def gpu(sku="hopper", name=None, origin="measured", sm_count=132, **versions):
    """A made-up environment."""
    versions = {"torch": "2.13.0", "cuda": "13.0", "torchao": "0.18.0"} | versions
    facts = {"capability": CAPABILITIES.get(sku), "sm_count": sm_count, "versions": versions}
    return Environment(origin=origin, sku=sku, device="cpu" if sku == "cpu" else "cuda:0", name=name or sku, **facts)


def faked(sku, **versions):
    """A GPU's environment for a subject that runs on the CPU."""
    return gpu(sku, **versions).model_copy(update={"device": "cpu"})


def write_report(path, environment, records, complete=True, depth="quick"):
    Path(path).unlink(missing_ok=True)
    writer = ReportWriter(Path(path), environment, depth)
    for record in records:
        writer.add(record if isinstance(record, CaseRecord) else CaseRecord(**record))
    writer.save(complete)
    return path


@cache
def suite_tests():
    """The test function of each built-in operation."""
    from suites import (
        test_addmm,
        test_casts,
        test_fbgemm,
        test_float8_training,
        test_functional_and_grouped,
        test_mx,
        test_quantisers,
        test_scaled_mm,
    )

    modules = (
        test_addmm,
        test_casts,
        test_fbgemm,
        test_float8_training,
        test_mx,
        test_functional_and_grouped,
        test_quantisers,
        test_scaled_mm,
    )
    functions = [each for module in modules for name, each in vars(module).items() if name.startswith("test_")]
    return {function.pytestmark[0].args[1][0].values[0].operation: function for function in functions}


@contextmanager
def running(case_id, registry=None, environment=None):
    registry = registry or shipped_registry()
    environment = environment or detection.detect(registry, "cpu")
    with context.activated(context.Context(registry, environment, case_id)) as now:
        yield now


def call_suite(case, sku="cpu"):
    test = suite_tests()[case.operation]
    wanted = test.__code__.co_varnames[: test.__code__.co_argcount]
    with closing(EmbeddingKernels()) as kernels:
        fixtures = {"case": case, "device": torch.device("cpu"), "sku": sku, "kernels": kernels}
        test(**{name: fixtures[name] for name in wanted})


def run_case(case_id, registry=None, environment=None):
    """A built-in case's record, as the plugin would make it, without starting pytest."""
    with running(case_id, registry, environment) as now:
        try:
            call_suite(cases()[case_id], now.environment.sku)
        except (Exception, pytest.skip.Exception) as error:
            return outcomes.finished(case_id, now.records, error)
    return outcomes.finished(case_id, now.records, None)


def inspect(check, subject, **options):
    """For a check that has no public function."""
    return driver.run(check, subject, context.current(), driver.RunOptions(**options))


def check_of(function, **options):
    """The check that a public function would run."""
    with mock.patch.object(driver, "run") as run:
        run.return_value.passed = False
        function(print, **options)
    return run.call_args.args[0]


def captured(case, environment=None):
    """The check and the subject that the suite hands to the driver. No library is needed for the check."""
    calls = []
    with (
        mock.patch.object(driver, "run", lambda check, subject, *args: calls.append((check, subject))),
        mock.patch("conformance.plugin.suite.compiled", lambda subject: subject),
        mock.patch("conformance.subjects.fbgemm_ops._operator"),
        running(case.id, environment=environment) as now,
    ):
        call_suite(case, now.environment.sku)
    return calls[0]


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"it needs torch {version} or later")
