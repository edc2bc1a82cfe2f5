"""Which tests are cases, and under which ids. It needs no torch, so an overlay that names no test costs little."""

from pathlib import Path

import pytest

from conformance.catalogue import USER_PREFIX, Case
from conformance.core.errors import InputError
from conformance.skus.loading import RULE_SECTIONS, load_registry
from conformance.skus.registry import Registry, names_test

# Set on a test that is a case only because an overlay names it.
NAMED = pytest.StashKey[bool]()
_KEYWORDS = {"requires", "case", "expects_mismatch"}


def registry_of(config: pytest.Config) -> Registry:
    return load_registry([*config.getini("sku_files"), *(Path(path).expanduser() for path in config.option.sku_file)])


def mark_named_tests(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Whatever an entry's `when` says, so that the audit also sees where its test passes."""
    try:
        file = registry_of(config).file
    except InputError as error:
        if not hasattr(config, "workerinput"):
            raise pytest.UsageError(str(error)) from None
        named = items[:1]  # a worker can tell of a bad file only through a test's report
    else:
        rules = [rule for section in RULE_SECTIONS for rule in getattr(file, section).values() if rule.tests]
        named = [item for item in items if any(names_test(rule, item.nodeid) for rule in rules)]
    for item in named:
        if not item.get_closest_marker("sku"):
            item.add_marker("sku")
            item.stash[NAMED] = True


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
