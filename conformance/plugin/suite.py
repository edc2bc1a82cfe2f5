"""What the built-in suites use to turn the catalogue into tests."""

from typing import Any

import pytest

from conformance.catalogue import Case, cases
from conformance.engine import driver
from conformance.engine.check import Check
from conformance.engine.harness import Kernel
from conformance.skus import context
from conformance.subjects.torch_ops import compiled


def each_case(operation: str) -> pytest.MarkDecorator:
    chosen = [case for case in cases().values() if case.operation == operation]
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=case.id, marks=pytest.mark.sku(case)) for case in chosen]
    )


def subject(case: Case, eager: Kernel) -> Kernel:
    return compiled(eager) if case.compiled else eager


def scope(case: Case) -> dict[str, Any]:
    """Keywords for a public check.

    A large shape is a case of its own, so that it can be unsupported on its own. The libraries document whole blocks
    only. Each new layout costs a compiled kernel a new compile, so those take the quick inputs, contiguous.
    """
    options = {"large": [case.size], "ragged": False}
    return options | ({"depth": "quick", "contiguous_only": True, "allow_empty": False} if case.compiled else {})


def run(case: Case, check: Check, fn: Kernel) -> None:
    """For the operations that have no public check."""
    __tracebackhide__ = True
    driver.run(check, fn, context.current(), driver.RunOptions(large=[case.size]))
