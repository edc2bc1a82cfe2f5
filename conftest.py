"""The options, marker and fixtures live in the plugin, so that they also work from a wheel."""

import os
from pathlib import Path

import pytest

import conformance
from conformance.plugin.workers import thread_limits, worker_count

pytest_plugins = ["conformance.plugin"]

_CLONE = Path(__file__).resolve().parent
if Path(conformance.__file__).resolve().parents[1] != _CLONE:
    raise pytest.UsageError(
        f"pytest loaded the copy of conformance at {conformance.__file__}, not this clone's. "
        "Write path options with an equals sign (--sku-file=PATH), or install the clone with `pip install -e .`"
    )


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """The main job must not need the test extras."""
    return (config.option.markexpr == "sku" and collection_path.is_relative_to(_CLONE / "tests")) or None


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    """Spreads the whole main job over several processes, unless the command line says how to run it."""
    options = config.option
    is_main_job = options.markexpr == "sku" and not (options.keyword or options.file_or_dir or options.collectonly)
    is_open = getattr(options, "numprocesses", 0) is None and not options.usepdb and not hasattr(config, "workerinput")
    if is_main_job and is_open and (workers := worker_count(options.sku_depth, options.sku_device)) > 1:
        # Slow cases lie side by side, so they are handed out one at a time.
        options.numprocesses, options.maxschedchunk = workers, 1
        os.environ.update(thread_limits(workers))
