"""Which device this is. CUDA gives the capability, SM count and UUID; NVML adds the driver and the rest."""

import platform
import re
from functools import cache

from conformance.core.errors import InputError
from conformance.core.records import Environment
from conformance.skus.cublas import cublas_version, kernel_settings
from conformance.skus.libraries import installed_libraries
from conformance.skus.nvml import Board, Nvml, nvml_session
from conformance.skus.registry import Registry

UNUSABLE_GPU = "which torch cannot use"


def cuda_devices() -> list[str]:
    import torch

    return [f"cuda:{i}" for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]


def resolve_device(device: object) -> str:
    """ "cpu" or "cuda:N". None means CUDA where torch can use it."""
    import torch

    usable = cuda_devices()
    name = str(device).strip().lower() if device is not None else "cuda" if usable else "cpu"
    if not re.fullmatch(r"cpu(:0)?|cuda(:\d+)?", name):
        raise InputError(f"unknown device {name!r}; write cpu, cuda or cuda:N")
    if name.startswith("cpu"):
        return "cpu"
    name = f"cuda:{torch.cuda.current_device()}" if name == "cuda" and usable else name
    if name not in usable:
        raise InputError(f"torch {torch.__version__} cannot use {name}; it has {', '.join(['cpu', *usable])}")
    require_kernels(name)
    return name


@cache
def require_kernels(device: str) -> None:
    """torch calls a GPU available even when its wheel has no kernels for it. Only a launch tells."""
    import torch

    try:
        torch.ones(1, device=device).add(1).cpu()
    except RuntimeError as error:
        properties, cause = torch.cuda.get_device_properties(device), str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch {torch.__version__} cannot run on {properties.name} ({device}, capability "
            f"{properties.major}.{properties.minor}): {cause}. It was built for "
            f"{', '.join(torch.cuda.get_arch_list())}. Install a build that supports this GPU, or choose the device cpu"
        ) from None


def uuid_of(device: object) -> str | None:
    """Of the GPU that a name stands for, without starting any work on it. None for the CPU or a wrong name."""
    import torch

    name = str(device or "cuda").strip().lower()
    name = "cuda:0" if name == "cuda" else name
    return str(torch.cuda.get_device_properties(name).uuid) if name in cuda_devices() else None


def detect(registry: Registry, device: object = None) -> Environment:
    import torch

    device = resolve_device(device)
    with nvml_session() as nvml:
        if device != "cpu":
            return _cuda_environment(registry, nvml, device)
        hidden = [] if cuda_devices() else [board.name or "a GPU" for board in nvml.boards()]
    if hidden:
        nvml.notices.append(f"NVML sees {', '.join(hidden)}, {UNUSABLE_GPU}, so this run is on the CPU")
    # The instruction set picks the BLAS kernels, and with them a GEMM's error.
    name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} CPU"
    versions = _versions(nvml.notices)
    return Environment(origin="measured", sku="cpu", device="cpu", name=name, versions=versions, notices=nvml.notices)


def emulated(registry: Registry, name: object) -> Environment:
    sku, board = registry.sku(name), registry.board(name)
    capability = (
        board.capability if board and board.capability in sku.capabilities else next(iter(sku.capabilities), None)
    )
    versions = {key: version for key, version in _versions([]).items() if key != "cuda"}
    return Environment(
        origin="emulated", sku=sku.id, device="cpu", name="tensor-core model", capability=capability, versions=versions
    )


def list_devices(registry: Registry) -> list[Environment]:
    """torch's GPUs, then those that only NVML sees, which have no device name. The CPU if there are none."""
    with nvml_session() as nvml:
        devices = [_cuda_environment(registry, Nvml(nvml.started, list(nvml.notices)), d) for d in cuda_devices()]
        for device in devices:
            try:
                require_kernels(device.device)
            except InputError as refusal:
                device.notices.append(str(refusal))
        joined = [nvml.board_with(device.uuid or "") for device in devices]
        seen = {uuid for board in joined if board for uuid in (board.uuid, board.parent_uuid) if uuid}
        boards = [board for board in nvml.boards() if board.uuid not in seen]
        devices += [_nvml_environment(registry, nvml, board) for board in boards]
    return devices or [detect(registry, "cpu")]


def _cuda_environment(registry: Registry, nvml: Nvml, device: str) -> Environment:
    import torch

    properties = torch.cuda.get_device_properties(device)
    capability, uuid = f"{properties.major}.{properties.minor}", str(properties.uuid)
    board, versions = nvml.board_with(uuid), _versions(nvml.notices, nvml.driver())
    if cublas := cublas_version(torch.version.cuda):
        versions["cublas"] = cublas
    if board is None:
        nvml.notices.append("NVML has no record of this device; its facts are CUDA's alone")
    elif board.capability and board.capability != capability:
        nvml.notices.append(f"NVML says capability {board.capability} and CUDA says {capability}; using CUDA's")
    # ROCm devices report majors that collide with NVIDIA's, so they get no capability.
    nvidia_capability = None if torch.version.hip else capability
    sku = registry.sku_for(nvidia_capability)
    if sku == "unknown":
        nvml.notices.append(
            f"no SKU matches {properties.name} (capability {capability}): it gets the loosest known arithmetic, "
            "features found by trial calls, and only the expected failures that depend on no GPU; "
            "`conformance probe` drafts an entry"
        )
    return Environment(
        origin="measured",
        sku=sku,
        device=device,
        name=properties.name,
        capability=nvidia_capability,
        sm_count=properties.multi_processor_count,
        uuid=uuid,
        mig=bool(board and board.mig),
        versions=versions,
        settings=kernel_settings(),
        notices=nvml.notices,
    )


def _nvml_environment(registry: Registry, nvml: Nvml, board: Board) -> Environment:
    return Environment(
        origin="measured",
        sku=registry.sku_for(board.capability),
        device="",
        name=board.name or "unreadable GPU",
        capability=board.capability,
        uuid=board.uuid,
        mig=board.mig,
        versions=_versions([], nvml.driver()),
        notices=[*dict.fromkeys(nvml.notices), "torch cannot use this GPU; its SKU is by NVML alone"],
    )


def _versions(notices: list[str], driver: str | None = None) -> dict[str, str]:
    import torch

    found = {"torch": str(torch.__version__), "cuda": torch.version.cuda, "driver": driver}
    for library in installed_libraries():
        found[library.name] = library.version
        if library.notice:
            notices.append(library.notice)
    return {key: version for key, version in found.items() if version} | {"python": platform.python_version()}
