"""Stands in for `torch.cuda`, and sends tensors for "cuda" to the CPU.

Only the user's code and its libraries see the emulated GPU. torch's own code and ours see the machine as it is, since
they would go on to call the real driver.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
import torch.utils._device
import torch.utils._triton
from torch.overrides import TorchFunctionMode

from conformance.core.launches import NotEmulated, emulated, reported
from conformance.triton_emulator.arguments import expose
from conformance.triton_emulator.gpu import Gpu

DEVICE, WARP_SIZE = torch.device("cuda", 0), 32
_CUDA_VERSION = "13.0"
# CUDA keeps this much of a multiprocessor's shared memory for itself.
_RESERVED_SHARED_MEMORY = 1024
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_GET_DEVICE, _REAL_GENERATOR = torch.Tensor.device.__get__, torch.Generator


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _sees_the_gpu(frame: FrameType) -> bool:
    """A library may keep one of our functions after the emulation has ended. It must then give the real answer."""
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return bool(emulated) and _package(frame) not in ("torch", "conformance")


def refuse(what: str) -> NoReturn:
    frame = sys._getframe(1)
    while frame.f_back and _package(frame) in ("torch", "triton", "conformance"):
        frame = frame.f_back
    raise reported(NotEmulated.at(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}", what))


def _on_the_cpu(device: Any) -> Any:
    is_a_gpu = str(device).startswith("cuda") if isinstance(device, str | torch.device) else isinstance(device, int)
    return "cpu" if is_a_gpu else device


class _CudaOnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if not kwargs and func not in _HANDLED and type(func) not in _OPERATORS:
            return func(*args)  # most calls end here, and a check makes very many
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _on_the_cpu(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.to and len(args) > 1:
            args = args[0], _on_the_cpu(args[1]), *args[2:]
        if _runs_python_code(func) and hasattr(torch.overrides, "redispatch_function"):
            # torch switches a mode off while it handles a call, which would hide the GPU from a backward pass.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if func not in _SEEN_DIFFERENTLY or not _sees_the_gpu(sys._getframe(1)):
            return result
        return _SEEN_DIFFERENTLY[func](args[0], result)


def _runs_python_code(func: Any) -> bool:
    if type(func) in _OPERATORS:
        return not str(func).startswith(("aten.", "prims."))
    return func in _BACKWARD


def _address(tensor: torch.Tensor, address: int) -> int:
    expose(tensor)
    return address


# Each takes a tensor and the real answer.
_SEEN_DIFFERENTLY: dict[Any, Callable[[torch.Tensor, Any], Any]] = {
    _GET_DEVICE: lambda tensor, device: DEVICE if device.type == "cpu" else device,
    torch.Tensor.get_device: lambda tensor, number: 0,
    torch.Tensor.data_ptr: _address,
    # From a GPU this is a copy, which a later store does not reach.
    torch.Tensor.cpu: lambda tensor, same: same.clone(),
}
_HANDLED = {*_SEEN_DIFFERENTLY, *_BACKWARD, torch.Tensor.cuda, torch.Tensor.pin_memory, torch.Tensor.to}


class _Queue:
    """A stream or an event. Every launch has finished when it returns, so there is nothing to wait for."""

    cuda_stream, device = 0, DEVICE

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _nothing(self, *args: Any) -> None:
        pass

    synchronize = wait = wait_stream = wait_event = record = __enter__ = __exit__ = _nothing

    def record_event(self, event: Any = None) -> "_Queue":
        return self

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        refuse("the timing of a kernel")


class _LikeAGenerator(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _REAL_GENERATOR)

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _REAL_GENERATOR(_on_the_cpu(device))


def _properties(gpu: Gpu) -> SimpleNamespace:
    board, (major, minor) = gpu.board, gpu.capability
    return SimpleNamespace(
        name=board.name,
        gcnArchName=board.name,
        major=major,
        minor=minor,
        multi_processor_count=board.multiprocessors,
        total_memory=board.memory_gib << 30,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=board.shared_memory,
        shared_memory_per_multiprocessor=board.shared_memory + _RESERVED_SHARED_MEMORY,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048 if (major, minor) in ((8, 0), (9, 0), (10, 0), (10, 3)) else 1536,
        regs_per_multiprocessor=1 << 16,
        warp_size=WARP_SIZE,
    )


def _always(answer: object) -> Callable[[Gpu], object]:
    return lambda gpu: answer


_OF_ANY_ACCELERATOR: dict[str, Callable[[Gpu], object]] = {
    "is_available": _always(True),
    "device_count": _always(1),
    "synchronize": _always(None),
    "current_stream": _always(_Queue()),
}
_OF_CUDA: dict[str, Callable[[Gpu], object]] = {
    **_OF_ANY_ACCELERATOR,
    **dict.fromkeys(("set_device", "set_stream", "init", "empty_cache", "reset_peak_memory_stats"), _always(None)),
    **dict.fromkeys(("is_bf16_supported", "is_tf32_supported"), _always(True)),
    "current_device": _always(0),
    "default_stream": _always(_Queue()),
    "stream": _always(nullcontext()),
    "is_current_stream_capturing": _always(False),
    "get_device_name": lambda gpu: gpu.board.name,
    "get_device_capability": lambda gpu: gpu.capability,
    "get_device_properties": _properties,
    "mem_get_info": lambda gpu: (gpu.board.memory_gib << 30,) * 2,
    "graph": lambda gpu: refuse("a CUDA graph"),
}
_ANSWERS = (
    (torch.cuda, _OF_CUDA),
    (
        torch.accelerator,
        {
            **_OF_ANY_ACCELERATOR,
            "current_accelerator": _always(torch.device("cuda")),
            "current_device_index": _always(0),
        },
    ),
    (torch.utils._triton, {"has_triton": _always(True)}),
)


def _answering(real: Callable[..., Any], answer: Callable[[Gpu], object]) -> Callable[..., Any]:
    @wraps(real)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return answer(emulated[-1]) if _sees_the_gpu(sys._getframe(1)) else real(*args, **kwargs)

    return stand_in


def _with_index(index: int | None) -> Callable[[Any, Any], None]:
    return lambda context, device: context.__dict__.update(idx=index, prev_idx=-1)


def _patches() -> Iterator[tuple[object, str, object]]:
    for module, answers in _ANSWERS:
        yield from ((module, name, _answering(getattr(module, name), answer)) for name, answer in answers.items())
    is_cuda, default_device = torch._C.TensorBase.is_cuda, torch.utils._device.DeviceContext.__init__
    yield torch.Tensor, "is_cuda", property(lambda x: _sees_the_gpu(sys._getframe(1)) or is_cuda.__get__(x))  # type: ignore[attr-defined]
    yield torch.utils._device.DeviceContext, "__init__", lambda self, device: default_device(self, _on_the_cpu(device))
    # With these numbers, the two contexts leave the current device alone.
    yield torch.cuda.device, "__init__", _with_index(-1)
    yield torch.accelerator.device_index, "__init__", _with_index(None)
    yield from ((torch.cuda, name, _Queue) for name in ("Stream", "Event"))
    yield torch.cuda, "CUDAGraph", type("CUDAGraph", (), {"__new__": lambda *_, **__: refuse("a CUDA graph")})
    yield torch, "Generator", _LikeAGenerator("Generator", (), {})
    yield torch.version, "cuda", _CUDA_VERSION


@contextmanager
def seen_as(gpu: Gpu) -> Iterator[None]:
    with ExitStack() as stack:
        # Inductor would compile for the CPU. This comes first, since it imports code that notes what torch.cuda holds.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        emulated.append(gpu)
        stack.callback(emulated.pop)
        for owner, name, value in _patches():
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(_CudaOnTheCpu())
        yield
