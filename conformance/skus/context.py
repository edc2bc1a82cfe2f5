"""The pytest case that is running, if any. The public functions read it once, and pass it on."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from conformance.catalogue import cases
from conformance.core.records import CaseRecord, Environment, Swallowed
from conformance.skus.detection import detect, resolve_device
from conformance.skus.expectations import Claims, claims_for
from conformance.skus.loading import shipped_registry
from conformance.skus.registry import Registry, Sku

# The depth of a sweep that takes only a few small shapes.
BRIEF = "brief"
_NOT_SUPPORTED = re.compile("not.supported", re.IGNORECASE)


@dataclass
class Context:
    """The registry, device and case under which a check runs, and the records that it leaves."""

    registry: Registry
    environment: Environment | None = None
    case_id: str = ""
    depth: str = "quick"
    witness_folder: Path | None = None
    uncaptured: Callable[[], AbstractContextManager[object]] = nullcontext
    records: list[CaseRecord] = field(default_factory=list)
    ran_on: dict[str, Environment] = field(default_factory=dict)
    node: str = ""
    # Every failed check, in case the test goes on as if nothing had happened.
    failures: list[Swallowed] = field(default_factory=list)

    @property
    def is_reported(self) -> bool:
        """Whether the records go into a report, as they do under the pytest plugin."""
        return self.witness_folder is not None

    @property
    def is_emulated(self) -> bool:
        return self.environment is not None and self.environment.origin == "emulated"

    @property
    def is_built_in(self) -> bool:
        return self.case_id in cases()

    def steps_over(self, error: str) -> bool:
        """Whether an error only says that a library has no kernel for a shape. In a user's check that is a failure."""
        return self.is_built_in and bool(_NOT_SUPPORTED.search(error))

    @cached_property
    def claims(self) -> Claims:
        return claims_for(self.registry, self.environment, self.case_id, self.node) if self.environment else Claims()

    def device_for(self, device: object) -> str:
        """The one named, else that of the pytest run, else the default."""
        if self.is_emulated and str(device).startswith("cuda"):
            return "cpu"
        return self.environment.device if device is None and self.environment else resolve_device(device)

    def environment_of(self, device: str) -> Environment:
        own = self.environment
        return own if own and own.device == device else _detected(self.registry, device)

    def on(self, device: str) -> "Context":
        """A result belongs to the device that its tensors ran on, which a test may choose for itself."""
        if self.environment is None:
            return self
        environment = self.environment_of(device)
        self.ran_on[f"{environment.sku} (emulated)" if environment.origin == "emulated" else device] = environment
        return replace(self, environment=environment)

    def sweep_depth(self, depth: str) -> str:
        """How far to sweep. A user's check sweeps as deep as it runs, but the built-in cases have to share the time."""
        case = cases().get(self.case_id)
        if case is None:
            return depth
        if case.compiled or self.device_for(None) == "cpu":
            return BRIEF
        return depth if case.sweeps_deep else "quick"

    def sku(self, name: object) -> Sku:
        return name if isinstance(name, Sku) else self.registry.sku(name)

    def sku_for(self, name: object, device: object) -> Sku:
        """The SKU whose tolerance applies: the one named, else that of the device."""
        return self.sku(self.environment_of(self.device_for(device)).sku if name is None else name)


_detected = cache(detect)
# Not a ContextVar: a test may call a check from another thread.
_active: list[Context] = []
# A fixture may emulate a GPU for longer than one case, so this is kept apart.
_emulated: list[Environment] = []


def current() -> Context:
    now = _active[-1] if _active else Context(shipped_registry())
    return replace(now, environment=_emulated[-1]) if _emulated and now.environment != _emulated[-1] else now


@contextmanager
def emulating(environment: Environment) -> Iterator[None]:
    _emulated.append(environment)
    try:
        yield
    finally:
        _emulated.pop()


@contextmanager
def activated(context: Context) -> Iterator[Context]:
    _active.append(context)
    try:
        yield context
    finally:
        _active.pop()
