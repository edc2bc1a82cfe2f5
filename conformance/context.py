"""The pytest case that is running, if any. Checks read their defaults here and leave their verdicts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from conformance.records import CaseRecord, Environment
from conformance.skus.expectations import Claims
from conformance.skus.loading import shipped_registry
from conformance.skus.registry import Registry, Sku


@dataclass
class Context:
    registry: Registry
    environment: Environment | None = None
    depth: str = "quick"
    claims: Claims = field(default_factory=Claims)
    witness_folder: Path | None = None
    uncaptured: Callable[[], AbstractContextManager[object]] = nullcontext
    records: list[CaseRecord] = field(default_factory=list)

    def sku(self, name: object) -> Sku:
        return name if isinstance(name, Sku) else self.registry.sku(name)


# Not a ContextVar: a test may call a check from another thread.
_active: list[Context] = []


def current() -> Context:
    return _active[-1] if _active else Context(shipped_registry())


@contextmanager
def activated(context: Context) -> Iterator[Context]:
    _active.append(context)
    try:
        yield context
    finally:
        _active.pop()
