import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("ours", derandomize=True, deadline=None, max_examples=60, suppress_health_check=HealthCheck)
settings.load_profile("ours")


def pytest_itemcollected(item):
    """A whole sweep takes seconds, so those tests run with the integration tests."""
    if item.get_closest_marker("whole_sweep"):
        item.add_marker("integration")


@pytest.fixture(autouse=True)
def _brief_sweeps(request, monkeypatch):
    """Hundreds of tests run a check, and a whole sweep takes seconds. Those that are about it carry the marker."""
    if not request.node.get_closest_marker("whole_sweep"):
        monkeypatch.setattr("conformance.skus.context.Context.sweep_depth", lambda now, depth: "brief")


@pytest.fixture
def known_causes_only(monkeypatch):
    """For tests of whether a fault is caught. Measuring what it does takes seconds."""
    monkeypatch.setattr("conformance.engine.diagnose.experiments.CALLS", 0)


@pytest.fixture
def no_diagnosis(monkeypatch):
    """The same for failing inputs that are so large that even shrinking them does."""
    monkeypatch.setattr("conformance.engine.diagnose.explainer.Explainer._shrunk", lambda self, failing: failing)
    monkeypatch.setattr("conformance.engine.diagnose.explainer.Explainer._diagnosis", lambda *_: ("Wrong.", {}))


def _outside_data(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set; docs/recordings.md says where the data is published")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def recordings():
    return _outside_data("CONFORMANCE_RECORDINGS")


@pytest.fixture(scope="session")
def gpu_table():
    return _outside_data("CONFORMANCE_GPU_TABLE")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `conformance` in this process, and returns (status, stdout, stderr)."""
    from conformance.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["conformance", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code, *capsys.readouterr())

    return run
