"""The options, marker and fixtures live in the plugin, so that they also work from a wheel."""

from pathlib import Path

import pytest

import conformance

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
