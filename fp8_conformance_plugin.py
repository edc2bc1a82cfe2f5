"""The pytest plugin's hooks. It loads, prints and writes nothing unless one of our `sku` tests is selected.

pytest imports this in every project where it is installed. So it stands outside the package, whose name a project
may use for its own.
"""

import argparse
import sys
from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

    from conformance.plugin.running import Runner

_RUNNER, _COLLECTOR = "conformance-runner", "conformance-collector"
_MARKER = "sku(requires=(), case=None): a numerical check, judged by the SKU registry and recorded in the report"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sku", "fp8-conformance")
    group.addoption("--sku-device", metavar="DEVICE", help="cpu, cuda or cuda:N (default: CUDA if torch can use it)")
    group.addoption("--sku-emulate", metavar="SKU", help="run the GEMM suites on the model of this SKU")
    group.addoption(
        "--sku-file", metavar="PATH", action="append", default=[], help="a registry file to lay over skus.yaml"
    )
    group.addoption("--sku-require", metavar="SKU", help="fail unless the device is this SKU, or one of several")
    group.addoption("--sku-depth", choices=("quick", "full", "exhaustive"), default="quick", help="default: quick")
    group.addoption("--sku-report", metavar="DIR", help="where reports go (default: reports/ in the root directory)")
    group.addoption("--sku-exit-after", type=float, help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Listener(config))


class _Listener:
    """Starts the collector at the first result of a `sku` test, which under xdist comes from a worker."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "conformance") and not self.config.pluginmanager.has_plugin(_COLLECTOR):
            from conformance.plugin.collecting import Collector

            collector = Collector(self.config, show_header=not self.config.pluginmanager.has_plugin(_RUNNER))
            self.config.pluginmanager.register(collector, _COLLECTOR)
            collector.pytest_runtest_logreport(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    yield  # after -m and -k have had their say
    marks = [mark for item in items for mark in item.iter_markers("sku")]
    if marks and _package_is_ours() and _marker_is_ours(config, marks):
        _runner(config).select(items)


def _package_is_ours() -> bool:
    spec = find_spec("conformance")
    return bool(spec and spec.origin and Path(spec.origin).with_name("castmap.py").exists())


def _marker_is_ours(config: pytest.Config, marks: list[pytest.Mark]) -> bool:
    """A project that declares `sku` itself, or gives it other arguments, means its own, unless it also uses us."""
    options = config.option
    named = options.sku_device or options.sku_emulate or options.sku_file or options.sku_require or options.sku_report
    keywords = {keyword for mark in marks for keyword in mark.kwargs}
    if named or "conformance" in sys.modules or keywords & {"requires", "case"}:
        return True
    declared = [line for line in config.getini("markers") if line.partition(":")[0].partition("(")[0].strip() == "sku"]
    return declared == [_MARKER] and not keywords and not any(mark.args for mark in marks)


def _runner(config: pytest.Config) -> "Runner":
    from conformance.plugin.running import Runner

    if not config.pluginmanager.has_plugin(_RUNNER):
        config.pluginmanager.register(Runner(config), _RUNNER)
    runner: Any = config.pluginmanager.get_plugin(_RUNNER)
    assert isinstance(runner, Runner)
    return runner


@pytest.fixture(scope="session")
def sku(pytestconfig: pytest.Config) -> str:
    """The id of the SKU that this run is on, such as "hopper"."""
    return _runner(pytestconfig).environment.sku


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> "torch.device":
    """The device that this run is on."""
    import torch

    return torch.device(_runner(pytestconfig).environment.device)
