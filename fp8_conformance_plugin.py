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

    from conformance.plugin.collecting import Collector
    from conformance.plugin.early_record import EarlyRecord
    from conformance.plugin.running import Runner

_EARLY: "pytest.StashKey[EarlyRecord]" = pytest.StashKey()
# With these options pytest runs no test.
_ONLY_SHOWS = ("help", "version", "collectonly", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")
_RUNNER, _COLLECTOR = "conformance-runner", "conformance-collector"
# A file in our package, by which it is told from a project's own `conformance` without importing either.
_OUR_MARK = "fp8-conformance.txt"
_MARKER = "sku(requires=(), case=None, expects_mismatch=False): a check under the SKU registry, in the report"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sku", "fp8-conformance")
    group.addoption("--sku-device", metavar="DEVICE", help="cpu, cuda or cuda:N (default: CUDA if torch can use it)")
    group.addoption(
        "--sku-emulate", metavar="SKU", help="run Triton kernels and the GEMM suites as this GPU, on the CPU"
    )
    group.addoption(
        "--sku-file",
        metavar="PATH",
        action="append",
        default=[],
        help="your own registry file, added to the built-in one",
    )
    group.addoption("--sku-require", metavar="SKU", help="fail unless the device is this SKU, or one of several")
    group.addoption("--sku-depth", choices=("quick", "full", "exhaustive"), default="quick", help="default: quick")
    group.addoption("--sku-report", metavar="DIR", help="where reports go (default: reports/ in the root directory)")
    group.addoption("--sku-job", metavar="NAME", help="tells this job from the others of a GitHub Actions matrix")
    group.addoption("--sku-exit-after", type=float, help=argparse.SUPPRESS)
    parser.addini("sku_files", "your own registry files, read before any --sku-file", type="paths")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may end the run, and a library may look for its GPU as a conftest.py imports it."""
    if _asks_for_a_report(early_config) and _package_is_ours():
        from conformance.plugin.early_record import EarlyRecord

        early_config.stash[_EARLY] = EarlyRecord(early_config)
    if early_config.known_args_namespace.sku_emulate and _package_is_ours():
        from conformance.plugin.emulating import start

        start(early_config)


def _asks_for_a_report(config: pytest.Config) -> bool:
    """`-m sku` may mean a project's own marker, so it counts only where we have reported before."""
    options = config.known_args_namespace
    if any(getattr(options, name, None) for name in _ONLY_SHOWS):
        return False
    if options.sku_report or options.sku_require or options.sku_device or options.sku_emulate:
        return True
    return options.markexpr.strip() == "sku" and any(config.rootpath.glob("reports/*-torch-*.json"))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Listener(config))
    elif _EARLY in config.stash:
        config.stash[_EARLY].discard()  # the controller has its own


class _Listener:
    """Starts the collector at the first result of a `sku` test, which under xdist comes from a worker."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.problems: list[str] = []
        self.has_lost_a_worker = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems.append(f"{report.nodeid} could not be collected: {report.longreprtext.splitlines()[-1]}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        if error and not self.config.pluginmanager.has_plugin(_COLLECTOR):
            self.has_lost_a_worker = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "conformance") and not self.config.pluginmanager.has_plugin(_COLLECTOR):
            self._collector().pytest_runtest_logreport(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """A run that fails before its first test must not leave the last green report standing."""
        try:
            return (yield)
        finally:
            plugins, options = self.config.pluginmanager, self.config.option
            if self.problems and not plugins.has_plugin(_COLLECTOR) and not options.collectonly:
                asked = plugins.has_plugin(_RUNNER) or _is_named(self.config) or options.markexpr.strip() == "sku"
                if asked and _package_is_ours() and _marker_is_ours(self.config, []):
                    self._collector().open_empty_report(_runner(self.config).environment)
            if _EARLY in self.config.stash and not plugins.has_plugin(_COLLECTOR) and self._has_none_of_ours(session):
                self.config.stash[_EARLY].discard()

    def _has_none_of_ours(self, session: pytest.Session) -> bool:
        """Whether collection went well, and found no `sku` test. xdist passes over a wrong path in silence."""
        from conformance.plugin.project import is_a_path_to_tests

        has_its_paths = session.testscollected or all(
            is_a_path_to_tests(self.config, each) for each in self.config.args
        )
        has_ours = self.config.pluginmanager.has_plugin(_RUNNER) and _runner(self.config).selected
        return bool(has_its_paths) and not (has_ours or self.has_lost_a_worker)

    def _collector(self) -> "Collector":
        from conformance.plugin.collecting import Collector

        collector = Collector(
            self.config,
            self.problems,
            not self.config.pluginmanager.has_plugin(_RUNNER),
            self.config.stash.get(_EARLY, None),
        )
        self.config.pluginmanager.register(collector, _COLLECTOR)
        return collector


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    if _has_overlays(config):
        from conformance.plugin.naming import mark_named_tests

        mark_named_tests(config, items)
    collected = list(items)
    yield  # after -m, -k and any plugin that shards have had their say
    if config.option.sku_require and _package_is_ours() and _runner(config).refusal and items:
        items[0].add_marker("sku")  # a worker can tell of the wrong device only through a test's report
    marks = [mark for item in items for mark in item.iter_markers("sku")]
    if marks and _package_is_ours() and _marker_is_ours(config, marks):
        _runner(config).select(items, collected)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """A file that the registry skips need not even import on that GPU. One that skips itself is still reported."""
    report, config = (yield), collector.config
    if report.failed and _has_overlays(config) and _runner(config).skips(collector.nodeid):
        # One test stands for the file's, so that the skip is in the report like any other.
        stand_in = _NotImported.from_parent(collector, name="not_imported")
        return pytest.CollectReport(collector.nodeid, "passed", None, [stand_in])
    if report.skipped and _holds_our_tests(collector):
        stand_in = _NotImported.from_parent(collector, name="not_imported")
        why = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
        stand_in.reason = f"{collector.nodeid} skips itself at import: {why.removeprefix('Skipped: ')}"
        stand_in.add_marker("sku")
        return pytest.CollectReport(collector.nodeid, "passed", None, [stand_in])
    return report


def _holds_our_tests(collector: pytest.Collector) -> bool:
    """Only the text can tell, since the file was not imported."""
    files = collector.path.rglob("*.py") if collector.path.is_dir() else [collector.path]
    is_marked = any(b"mark.sku" in file.read_bytes() for file in files if file.is_file())
    return is_marked and _package_is_ours() and _marker_is_ours(collector.config, [])


class _NotImported(pytest.Item):
    reason = ""

    def runtest(self) -> None:
        if self.reason:
            pytest.skip(self.reason)
        raise AssertionError("the registry should have skipped this file")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _has_overlays(config: pytest.Config) -> bool:
    return bool(config.option.sku_file or config.getini("sku_files")) and _package_is_ours()


def _package_is_ours() -> bool:
    spec = find_spec("conformance")
    return bool(spec and spec.origin and Path(spec.origin).with_name(_OUR_MARK).exists())


def _is_named(config: pytest.Config) -> bool:
    options = config.option
    named = options.sku_device or options.sku_emulate or options.sku_file or options.sku_require or options.sku_report
    return bool(named or config.getini("sku_files"))


def _marker_is_ours(config: pytest.Config, marks: list[pytest.Mark]) -> bool:
    """A project that declares `sku` itself, or gives it other arguments, means its own, unless it also uses us."""
    keywords = {keyword for mark in marks for keyword in mark.kwargs}
    if _is_named(config) or "conformance" in sys.modules or keywords & {"requires", "case", "expects_mismatch"}:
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

    return torch.empty(0, device=_runner(pytestconfig).environment.device).device  # an emulated GPU's says cuda
