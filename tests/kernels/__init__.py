"""Faulty and correct kernels, for the tests and for benchmarks/fault_table.py.

`reports` names the public bug reports that a faulty kernel imitates; `sources.py` has their addresses.
"""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Kernel:
    name: str
    check: Callable
    fn: Callable
    options: dict = field(default_factory=dict)
    cause: str | None = None  # what the diagnosis must say; None for a correct kernel
    reports: str = ""

    def verdict(self):
        return self.check(self.fn, raises=False, **self.options)


class Shelf(list):
    def __init__(self, check):
        self.check = check

    def add(self, cause=None, reports="", check=None, **options):
        def register(fn):
            self.append(Kernel(fn.__name__, check or self.check, fn, options, cause, reports))
            return fn

        return register


def all_kernels():
    from tests.kernels import addmm, casts, large, mx, quantisers, scaled_mm, training

    return [kernel for module in (casts, mx, training, quantisers, addmm, scaled_mm, large) for kernel in module.shelf]
