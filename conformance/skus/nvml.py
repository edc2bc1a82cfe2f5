"""What NVML knows about the GPUs. No failure in here stops a run; each becomes a notice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pynvml


@dataclass(frozen=True)
class Board:
    name: str | None
    uuid: str | None
    capability: str | None
    sm_count: int | None = None
    mig: bool = False
    parent_uuid: str | None = None


@dataclass
class Nvml:
    """An NVML session. Where it did not start, every answer is empty."""

    started: bool = False
    notices: list[str] = field(default_factory=list)

    def _ask(self, what: str | None, query: Callable[..., Any], *arguments: Any) -> Any:
        """`what` is None for a query that is expected to fail on some healthy GPUs."""
        try:
            return query(*arguments)
        # WSL2 drivers have returned names that are not text.
        except (pynvml.NVMLError, UnicodeDecodeError) as error:
            if what:
                self.notices.append(f"NVML could not {what}: {type(error).__name__.removeprefix('NVMLError_')}")
            return None

    def driver(self) -> str | None:
        return self._ask("read the driver version", pynvml.nvmlSystemGetDriverVersion) if self.started else None

    def boards(self) -> list[Board]:
        """Every GPU, whatever CUDA_VISIBLE_DEVICES says. One that cannot be opened is a board with no facts."""
        count = self._ask("count the GPUs", pynvml.nvmlDeviceGetCount) if self.started else 0
        handles = [self._ask(f"open GPU {i}", pynvml.nvmlDeviceGetHandleByIndex, i) for i in range(count or 0)]
        return [self._board(handle) if handle else Board(None, None, None) for handle in handles]

    def compute_modes(self) -> list[int | None]:
        count = self._ask(None, pynvml.nvmlDeviceGetCount) if self.started else 0
        handles = [self._ask(None, pynvml.nvmlDeviceGetHandleByIndex, i) for i in range(count or 0)]
        return [self._ask(None, pynvml.nvmlDeviceGetComputeMode, handle) for handle in handles if handle]

    def handle_with(self, cuda_uuid: str) -> Any:
        """CUDA's UUID has no prefix, and does not say whether it names a GPU or a MIG slice."""
        names = [prefix + cuda_uuid for prefix in ("GPU-", "MIG-") if self.started]
        return next(filter(None, (self._ask(None, pynvml.nvmlDeviceGetHandleByUUID, name) for name in names)), None)

    def board_with(self, cuda_uuid: str) -> Board | None:
        handle = self.handle_with(cuda_uuid)
        return self._board(handle) if handle else None

    def _board(self, handle: Any) -> Board:
        name = self._ask("read a GPU's name", pynvml.nvmlDeviceGetName, handle)
        uuid = self._ask("read a GPU's UUID", pynvml.nvmlDeviceGetUUID, handle)
        if self._ask(None, pynvml.nvmlDeviceIsMigDeviceHandle, handle):
            attributes = self._ask(None, pynvml.nvmlDeviceGetAttributes_v2, handle)
            parent = self._ask(None, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)
            parent_uuid = parent and self._ask(None, pynvml.nvmlDeviceGetUUID, parent)
            return Board(name, uuid, None, attributes and attributes.multiprocessorCount, True, parent_uuid)
        capability = self._ask("read a GPU's capability", pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        mig_mode = self._ask(None, pynvml.nvmlDeviceGetMigMode, handle)
        return Board(name, uuid, capability and "{}.{}".format(*capability), mig=bool(mig_mode and mig_mode[0]))


@contextmanager
def nvml_session() -> Iterator[Nvml]:
    nvml = Nvml()
    try:
        pynvml.nvmlInit()
        nvml.started = True
    except pynvml.NVMLError_LibraryNotFound:
        pass  # a machine without an NVIDIA driver is not worth a notice
    except pynvml.NVMLError as error:
        nvml.notices.append(f"NVML did not start: {type(error).__name__.removeprefix('NVMLError_')}")
    try:
        yield nvml
    finally:
        if nvml.started:
            nvml._ask(None, pynvml.nvmlShutdown)


def free_gpu_bytes(cuda_uuid: str) -> int | None:
    """Of a GPU or a MIG slice. None where NVML cannot tell."""
    with nvml_session() as nvml:
        handle = nvml.handle_with(cuda_uuid)
        memory = handle and nvml._ask(None, pynvml.nvmlDeviceGetMemoryInfo, handle)
    return int(memory.free) if memory else None


def gpus_can_be_shared() -> bool:
    """False if a GPU is in exclusive-process mode, in which a second process cannot use it."""
    with nvml_session() as nvml:
        return pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS not in nvml.compute_modes()
