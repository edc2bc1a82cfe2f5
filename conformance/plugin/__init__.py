"""The pytest plugin. It loads nothing heavy, and prints and writes nothing, unless a `sku` test is selected."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

    from conformance.plugin.running import Runner

_RUNNER, _COLLECTOR = "conformance-runner", "conformance-collector"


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


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "sku(requires=(), case=None): a numerical check, judged by the SKU registry and recorded in the report",
    )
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
    if any(item.get_closest_marker("sku") for item in items):
        _runner(config).select(items)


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
