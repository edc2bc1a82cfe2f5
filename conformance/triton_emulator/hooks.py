"""Every private name of Triton's. They are the same from 3.6 to 3.9. Importing this module imports Triton."""

import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language.semantic import TritonSemantic
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from conformance.core.launches import NotEmulated, reported
from conformance.triton_emulator.gpu import Gpu
from conformance.triton_emulator.ir import Place
from conformance.triton_emulator.launch import launch
from conformance.triton_emulator.program import Program
from conformance.triton_emulator.torch_cuda import DEVICE, WARP_SIZE, refuse
from conformance.triton_emulator.values import Unknown

# The errors for which the autotuner passes over a configuration.
UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
_COMPILE_PARAMETERS = ["key", "signature", "device", "constexprs", "options", "attrs", "warmup"]
_TENSOR_MEMORY_COLUMNS, _MOST_THREADS = 512, 1024
# Before the kernel's own arguments come its stream, its handle, two kinds of metadata and two hooks.
_BEFORE_THE_ARGUMENTS = 6
_ROUNDED_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def require_known_hooks() -> None:
    """Raises AttributeError if this Triton lacks one."""
    if list(inspect.signature(JITFunction._do_compile).parameters)[1:] != _COMPILE_PARAMETERS:
        raise AttributeError("JITFunction._do_compile takes other arguments")
    _ = triton.runtime.driver._active, Autotuner.prune_configs, Autotuner._bench, Autotuner.check_disk_cache
    _ = nvidia.passes.ttgpuir.add_to_llvmir, ir.parse_mlir_module, triton.compiler.ASTSource.make_ir
    _ = TritonSemantic.scalar_constant


def place_of(function: Callable[..., Any]) -> Place:
    return Place(function.__code__.co_filename, function.__code__.co_firstlineno)


class _Allocated(Exception):
    """It carries the passes that come before the lowering to LLVM, the last of which lay out shared memory."""


class _Compilation:
    """Takes one kernel through Triton's own stages, each only when it is asked for. They change the module in place."""

    def __init__(self, source: Any, target: Any, backend: Any, options: Any) -> None:
        self._context = ir.context()
        ir.load_dialects(self._context)
        backend.load_dialects(self._context)
        implementation, modules = backend.get_codegen_implementation(options), backend.get_module_map()
        self.literals: dict[str, frozenset[float]] = {}
        with mock.patch.object(TritonSemantic, "scalar_constant", self._noting(TritonSemantic.scalar_constant)):
            module = source.make_ir(target, options, implementation, modules, self._context)
        self._stages: dict[str, Any] = {}
        self._metadata = {"target": target, **vars(options)}
        backend.add_stages(self._stages, options, source.language)
        self._module = self._stages["ttir"](module, self._metadata)

    def _noting(self, make_constant: Callable[..., Any]) -> Callable[..., Any]:
        """The IR holds a number only as it was rounded."""

        def noted(semantic: Any, value: Any, dtype: Any) -> Any:
            if name := _ROUNDED_TYPES.get(getattr(dtype, "name", "")):
                self.literals[name] = self.literals.get(name, frozenset()) | {float(value)}
            return make_constant(semantic, value, dtype)

        return noted

    def text(self) -> str:
        """MLIR prints a module in its generic form if it is not valid, so a copy gets a forbidden attribute."""
        with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
            print(self._module, file=file, flush=True)
            copy = ir.parse_mlir_module(file.name, self._context)
        copy.set_attr("generic", ir.builder(self._context).get_unit_attr())
        return str(copy)

    @cached_property
    def _for_the_gpu(self) -> Any:
        self._module = self._stages["ttgir"](self._module, self._metadata)
        return self._module

    def text_for_the_gpu(self) -> str:
        _ = self._for_the_gpu
        return self.text()

    def resources(self) -> tuple[int, int]:
        """The bytes of shared memory and the columns of tensor memory. The rest of that stage would take seconds."""

        def stop(passes: Any, *_: Any) -> None:
            raise _Allocated(passes)

        module = self._for_the_gpu
        try:
            with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
                self._stages["llir"](module, self._metadata)
        except _Allocated as allocated:
            allocated.args[0].run(module, "allocate")
        return module.get_int_attr("ttg.shared") or 0, module.get_int_attr("ttg.tensor_memory_size") or 0


@dataclass(frozen=True)
class _Variant:
    """A kernel with some types and constants. Triton also compiles it anew for aligned arguments, but that changes only
    how much shared memory it takes. `always_fits` says that even with all of them aligned, it takes little enough.
    """

    program: Program
    always_fits: bool


class _Metadata(SimpleNamespace):
    """A launcher may ask what a kernel needs, which is then worked out."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("shared", "tmem_size"):
            raise AttributeError(name)
        self.shared, self.tmem_size = self.compilation().resources()
        return getattr(self, name)


class _Kernel:
    """Stands in for Triton's `CompiledKernel`."""

    function = packed_metadata = None
    # Registers are given out by NVIDIA's assembler, which is not run.
    n_regs, n_spills, n_max_threads = 32, 0, _MOST_THREADS

    def __init__(self, gpu: Gpu, function: Any, device: int, specialised: tuple[Any, ...], options: Any) -> None:
        self._gpu, self._place, self._options = gpu, place_of(function.fn), options
        kernels, _, target, backend, _ = function.device_caches[device]
        self._signature, constants, attributes = specialised

        def compilation(attributes: Any = attributes) -> _Compilation:
            source = function.ASTSource(function, self._signature, constants, attributes)
            return _Compilation(source, target, backend, options)

        self.src = function.ASTSource(function, *specialised)
        key = function.ASTSource(function, self._signature, constants, {}).hash(), options.hash()
        if key not in kernels:
            aligned = {path: backend.parse_attr("D") for path in attributes if path not in constants}
            kernels[key] = self._variant(compilation(aligned))
        self._compiled: _Variant = kernels[key]
        self.name = self._compiled.program.name
        self.metadata = _Metadata(**vars(options), name=self.name, target=target, compilation=compilation)

    def _variant(self, compilation: _Compilation) -> _Variant:
        try:
            program = Program.of(compilation.text(), compilation.text_for_the_gpu, self._gpu, compilation.literals)
        except Unknown as unknown:
            raise reported(NotEmulated.at(str(self._place), str(unknown))) from None
        # Without buffers, a kernel needs shared memory only to pass one tile from thread to thread.
        is_small = not program.buffers_tiles and program.most_bytes <= self._gpu.board.shared_memory
        return _Variant(program, is_small or not self._lack(*compilation.resources()))

    def _lack(self, shared: int, columns: int) -> Exception | None:
        needs = (
            (shared, self._gpu.board.shared_memory, "shared memory"),
            (columns, _TENSOR_MEMORY_COLUMNS, "tensor memory"),
        )
        return next((OutOfResources(*need) for need in needs if need[0] > need[1]), None)

    def _init_handles(self) -> None:
        if self._options.num_warps * WARP_SIZE > _MOST_THREADS:
            raise OutOfResources(self._options.num_warps * WARP_SIZE, _MOST_THREADS, "threads")
        if not self._compiled.always_fits and (lack := self._lack(self.metadata.shared, self.metadata.tmem_size)):
            raise lack

    @cached_property
    def asm(self) -> Any:
        """The real PTX and the stages before it, for code that reads them."""
        return triton.compile(self.src, target=self.metadata.target, options=vars(self._options)).asm

    def launch_metadata(self, *_: Any) -> None:
        return None

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        __tracebackhide__ = True
        self._init_handles()
        arguments = zip(self._signature, self._signature.values(), rest[_BEFORE_THE_ARGUMENTS:], strict=True)
        launch(self._compiled.program, self._place, (int(x), int(y), int(z)), list(arguments))

    def __getitem__(self, grid: tuple[int, int, int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self.run(*grid, *[None] * _BEFORE_THE_ARGUMENTS, *arguments)


class _DeviceNumber(int):
    """It is 0, but equal only to itself. Triton keeps its kernels by device, so those of a real GPU stay apart."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


@cache
def _driver(gpu: Gpu) -> SimpleNamespace:
    number, (major, minor) = _DeviceNumber(0), gpu.capability
    properties = {
        "max_shared_mem": gpu.board.shared_memory,
        "multiprocessor_count": gpu.board.multiprocessors,
        "max_num_regs": 1 << 16,
        "warpSize": WARP_SIZE,
    }
    return SimpleNamespace(
        get_current_device=lambda: number,
        set_current_device=lambda device: None,
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, WARP_SIZE),
        get_device_capability=lambda device=None: (major, minor),
        get_active_torch_device=lambda: DEVICE,
        get_device_interface=lambda: torch.cuda,
        get_empty_cache_for_benchmark=lambda: refuse("the timing of a kernel"),
        launcher_cls=lambda *_: refuse("a kernel from triton.compile"),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )


@contextmanager
def compiling_for(gpu: Gpu) -> Iterator[None]:
    def compiled(
        function: Any, key: Any, signature: Any, device: int, constexprs: Any, options: Any, attrs: Any, warmup: bool
    ) -> _Kernel:
        if function.is_gluon():
            raise reported(NotEmulated.at(str(place_of(function.fn)), "a Gluon kernel"))
        kernel = _Kernel(gpu, function, device, (signature, constexprs, attrs), options)
        function.device_caches[device][0][key] = kernel
        return kernel

    def interpreted(function: Any, *_: Any, **__: Any) -> None:
        raise reported(NotEmulated.at(str(place_of(function.fn)), "a kernel that was defined under TRITON_INTERPRET"))

    patches = [
        (triton.runtime.driver, "_active", _driver(gpu)),
        (JITFunction, "_do_compile", compiled),
        (InterpretedFunction, "run", interpreted),
        # A tuner with a `run` of its own takes its first configuration, and must not store that choice for a real GPU.
        (Autotuner, "_bench", lambda *_, **__: [1.0, 1.0, 1.0]),
        (Autotuner, "check_disk_cache", lambda tuner, key, configurations, choose: choose()),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


@dataclass(frozen=True)
class Tuner:
    """One call of an autotuned kernel."""

    tuner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def title(self) -> str:
        return f"{self.tuner.base_fn.__name__} ({place_of(self.tuner.base_fn)})"

    def configurations(self) -> list[Any]:
        """Those that Triton would time."""
        self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args, strict=False))
        return list(self.tuner.prune_configs(self.kwargs) if len(self.tuner.configs) > 1 else self.tuner.configs)

    def trial_run(self, configuration: Any) -> None:
        """What Triton does to time a configuration, and then to clean up."""
        tuner = self.tuner
        named = dict(zip(tuner.arg_names, self.args, strict=False)) | self.kwargs | configuration.all_kwargs()
        if configuration.pre_hook:
            configuration.pre_hook(named)
        tuner.pre_hook(named)
        tuner.fn.run(*self.args, **self.kwargs, **configuration.all_kwargs())
        tuner.post_hook(named, exception=None)
        tuner.pre_hook(named, reset_only=True)

    def run(self, configuration: Any) -> Any:
        with mock.patch.object(self.tuner, "configs", [configuration]):
            return _tuned_by_triton(self.tuner, *self.args, **self.kwargs)

    @staticmethod
    def spelled(configuration: Any) -> str:
        settings = configuration.all_kwargs()
        with suppress(KeyError):
            if settings["num_ctas"] == 1:
                del settings["num_ctas"]
        return ", ".join(f"{name}={value}" for name, value in settings.items())


_tuned_by_triton = Autotuner.run


def tuning_by(choose: Callable[[Tuner], Any]) -> Any:
    """A context in which `choose` runs each autotuned kernel."""
    return mock.patch.object(Autotuner, "run", lambda tuner, *args, **kwargs: choose(Tuner(tuner, args, kwargs)))
