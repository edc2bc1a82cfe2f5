"""Which tests are cases, and under which ids. It needs no torch, so an overlay that names no test costs little."""

import os
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from warnings import WarningMessage

import pytest

from conformance.catalogue import USER_PREFIX, Case
from conformance.core.errors import ConformanceWarning, InputError
from conformance.core.resources import shipped
from conformance.reporting.document import printable
from conformance.skus.loading import load_registry
from conformance.skus.registry import Registry

# Set on a test that is a case only because an overlay names it.
NAMED = pytest.StashKey[bool]()
_KEYWORDS = {"requires", "case", "expects_mismatch"}


def registry_of(config: pytest.Config, options: Any = None) -> Registry:
    """`options` takes the place of the run's own, while those are not read yet."""
    given = (Path(path).expanduser() for path in (options or config.option).sku_file)
    return load_registry([*config.getini("sku_files"), *given])


def mark_named_tests(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Whatever an entry's `when` says, so that the audit also sees where its test passes."""
    try:
        registry = registry_of(config)
    except InputError as error:
        if not hasattr(config, "workerinput"):
            raise pytest.UsageError(str(error)) from None
        named = items[:1]  # a worker can tell of a bad file only through a test's report
    else:
        patterns = {item: registry.test_patterns.naming(item.nodeid) for item in items}
        named = [item for item in items if patterns[item]]
        unused = registry.rules_by_test_pattern.keys() - {pattern for each in patterns.values() for pattern in each}
        _warn_of_dead_patterns(config, registry, unused, items)
    for item in named:
        if not item.get_closest_marker("sku"):
            item.add_marker("sku")
            item.stash[NAMED] = True


def _warn_of_dead_patterns(
    config: pytest.Config, registry: Registry, unused: set[str], items: list[pytest.Item]
) -> None:
    """A pattern is dead if its file is not there, or was collected whole. Of any other, this run knows nothing."""
    if config.rootpath == shipped("suites"):
        return  # `conformance run` collects none of the user's tests
    is_partial = any("::" in argument for argument in config.args) or getattr(config.option, "lf", False)
    collected = set() if is_partial else {item.nodeid.partition("::")[0] for item in items}
    for pattern in sorted(unused):
        file = pattern.partition("::")[0]
        if file in collected or ("*" not in file and not os.path.isfile(config.rootpath / file)):  # noqa: PTH113
            section, name = registry.rules_by_test_pattern[pattern][0]
            place = registry.source.place(section, name, "tests")
            text = f"{name}: {pattern!r} names no test. Node ids start from {config.rootpath}, and letter case counts."
            # Through the hook, since a filter that makes warnings errors would end the run here.
            warning = WarningMessage(ConformanceWarning(printable(text)), ConformanceWarning, place.file, place.line)
            keywords = {"warning_message": warning, "when": "collect", "nodeid": "", "location": None}
            config.hook.pytest_warning_recorded.call_historic(kwargs=keywords)


def left_to_other_shards(config: pytest.Config, dropped: list[pytest.Item]) -> list[pytest.Item]:
    """Of the tests that were dropped from the run, those that -k, -m and --deselect would have kept."""
    if getattr(config.option, "lf", False) or getattr(config.option, "stepwise", False):
        return []
    # pytest's own filters run once more, on a copy of the configuration that tells nobody what they deselect.
    kept = list(dropped)
    quiet_config: Any = copy(config)
    quiet_config.hook = SimpleNamespace(pytest_deselected=lambda items: None)
    for name in ("main", "mark"):
        plugin: Any = config.pluginmanager.get_plugin(name)
        plugin.pytest_collection_modifyitems(items=kept, config=quiet_config)
    return kept


def case_of(item: pytest.Item) -> Case | None:
    """A user's id is `user/<module>/<test>`, or `user/<case>`; unlike a node id, no root directory moves it."""
    if not (marks := list(item.iter_markers("sku"))):
        return None
    if marks[0].args and isinstance(marks[0].args[0], Case):
        return marks[0].args[0]
    if any(mark.args or mark.kwargs.keys() - _KEYWORDS for mark in marks):
        raise InputError(
            f"{item.nodeid}: the sku marker takes only the keywords `requires`, `case` and `expects_mismatch`"
        )
    needs = [mark.kwargs.get("requires", ()) for mark in marks]
    requires = tuple(name for need in needs for name in ([need] if isinstance(need, str) else need))
    if name := next((mark.kwargs["case"] for mark in marks if mark.kwargs.get("case")), None):
        name = name.removeprefix(USER_PREFIX) + "".join(item.name.partition("[")[1:])
    else:
        module = getattr(getattr(item, "module", None), "__name__", item.path.stem)
        name = "/".join([module, *item.nodeid.split("::", 1)[-1].split("::")])
    return Case(USER_PREFIX + name, requires=requires)
