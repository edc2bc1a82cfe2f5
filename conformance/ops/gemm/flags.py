"""torch's precision flags: read, set for a while, and always put back."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from conformance.core.errors import InputError, Unsupported
from conformance.core.formats import BF16, FP16, FP32, Format
from conformance.core.private_torch import Private
from conformance.core.scaling import ROW, Scaling
from conformance.skus.registry import Sku
from conformance.tensorcore.allowance import Allowance

Reduction = bool | tuple[bool, bool]
_REDUCTION_FLAGS = {BF16: "allow_bf16_reduced_precision_reduction", FP16: "allow_fp16_reduced_precision_reduction"}
_PRECISION = "fp32_precision"
_matmul: Any = torch.backends.cuda.matmul


def has_split_k_flag() -> bool:
    return hasattr(_matmul, f"{_REDUCTION_FLAGS[BF16]}_split_k")


def _read(name: str) -> Any:
    """The getter of a reduction flag returns only its first half."""
    return getattr(_matmul, name) if getattr(_matmul, f"{name}_split_k", True) else (False, False)


def _tf32_flag() -> str:
    """Reading `allow_tf32` raises once anyone has set `fp32_precision`, so prefer the newer name."""
    return "fp32_precision" if hasattr(_matmul, "fp32_precision") else "allow_tf32"


@dataclass(frozen=True)
class Flags:
    """What a caller allows a GEMM to do. A flag that is None follows torch's current setting."""

    reduced_reduction: Reduction | None = None
    fp16_accumulation: bool | None = None
    tf32: bool | None = None
    # What an fp8 result gives when it overflows. None takes that of the SKU.
    overflow: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.reduced_reduction, list):
            object.__setattr__(self, "reduced_reduction", tuple(self.reduced_reduction))
        if self.reduced_reduction not in (None, True, False, (True, True), (False, True), (False, False)):
            raise InputError(f"reduced_reduction takes True, False or (False, False), got {self.reduced_reduction!r}")

    def resolved(self, dtype: Format) -> "Flags":
        """The flags with torch's own setting in place of each None."""
        precision = getattr(_matmul, _tf32_flag())
        if self.tf32 is None and dtype == FP32 and precision not in (True, False, "none", "ieee", "tf32"):
            raise InputError(f"torch's fp32_precision is {precision!r}, which has no model; pass tf32=True or False")
        reduction = _read(_REDUCTION_FLAGS[dtype]) if dtype in _REDUCTION_FLAGS else False
        return Flags(
            reduction if self.reduced_reduction is None else self.reduced_reduction,
            _matmul.allow_fp16_accumulation if self.fp16_accumulation is None else self.fp16_accumulation,
            precision in (True, "tf32") if self.tf32 is None else self.tf32,
            self.overflow,
        )

    def allowance(
        self,
        sku: Sku,
        operand: Format,
        out: Format,
        scaling: Scaling = ROW,
        fast_accum: bool = False,
        other: Format | None = None,
    ) -> Allowance:
        # cuBLAS's flags do not act on a CPU, so there None means off.
        flags = self if sku.id == "cpu" else self.resolved(operand)
        reduction = flags.reduced_reduction
        reduced, split_k = reduction if isinstance(reduction, tuple) else (reduction, True)
        allowance = Allowance.of(
            sku,
            operand,
            out,
            other=other,
            scaling=scaling,
            fast_accum=fast_accum,
            reduced_reduction=bool(reduced),
            split_k=split_k,
            fp16_accumulation=bool(flags.fp16_accumulation),
            tf32=bool(flags.tf32),
        )
        return replace(allowance, saturates=self.overflow == "saturate") if self.overflow else allowance

    def assignments(self, dtype: Format) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if self.reduced_reduction is not None and dtype in _REDUCTION_FLAGS:
            reduction = self.reduced_reduction
            values[_REDUCTION_FLAGS[dtype]] = (
                reduction[0] if isinstance(reduction, tuple) and reduction[1] else reduction
            )
        if self.fp16_accumulation is not None and dtype == FP16:
            values["allow_fp16_accumulation"] = bool(self.fp16_accumulation)
        if self.tf32 is not None and dtype == FP32:
            precision = "tf32" if self.tf32 else "ieee"
            values[_tf32_flag()] = bool(self.tf32) if _tf32_flag() == "allow_tf32" else precision
        return values

    @contextmanager
    def applied(self, dtype: Format) -> Iterator[None]:
        values = self.assignments(dtype)
        if (False, False) in values.values() and not has_split_k_flag():
            raise Unsupported(f"torch {torch.__version__} has no (False, False) form of the reduction flags")
        key = threading.get_ident(), object()
        try:
            _change(key, values)
            yield
        finally:
            _change(key, None)

    def source(self, dtype: Format) -> list[str]:
        return [
            f"torch.backends.cuda.matmul.{name} = {value!r}"
            for name, value in self.resolved(dtype).assignments(dtype).items()
        ]


@contextmanager
def flags_in_force(flags: Flags, dtypes: tuple[Format, ...]) -> Iterator[list[str]]:
    """The flags as the settings of a check, for GEMMs of these dtypes."""
    with ExitStack() as stack:
        for dtype in dtypes:
            stack.enter_context(flags.applied(dtype))
        yield [line for dtype in dtypes for line in flags.source(dtype)]


@contextmanager
def tf32_in_cudnn(is_allowed: bool) -> Iterator[str]:
    """Its convolutions use TF32 by default. It yields the same as a line of Python."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restore:
        if torch.backends.flags_frozen():  # importing PyTorch's test tools does that
            restore.enter_context(Private.UNFREEZE_FLAGS())
        for part in (getattr(cudnn, name) for name in ("conv", "rnn") if hasattr(cudnn, name)):
            restore.callback(setattr, part, _PRECISION, _own_precision(part))
        with suppress(RuntimeError):  # it cannot be read once the program has set only the newer names
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = is_allowed
        yield f"torch.backends.cudnn.allow_tf32 = {is_allowed}"


class _Undo:
    """Unlike an ExitStack, it forgets a step only once that is done, so an interrupt cannot lose one."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def callback(self, function: Callable[..., object], *arguments: object) -> None:
        self._steps.append(partial(function, *arguments))

    def close(self) -> None:
        while self._steps:
            self._steps[-1]()
            self._steps.pop()


# The flags are the whole process's, and checks in several threads may end in any order.
_in_force: dict[tuple[int, object], Mapping[str, Any]] = {}
_restore, _lock = _Undo(), threading.Lock()


def release_flags() -> None:
    """Ends whatever this thread has in force. An interrupt may have left any of its contexts halfway."""
    thread = threading.get_ident()
    for key in [*(key for key in list(_in_force) if key[0] == thread), (thread, None)]:
        _change(key, None)


def _change(key: tuple[int, object], values: Mapping[str, Any] | None) -> None:
    """Goes back to the program's own flags, and then sets those of every check that is still running."""
    with _lock:
        _in_force.pop(key, None)  # first, so that an interrupt cannot leave it in force for later checks
        _restore.close()
        if values:
            _in_force[key] = values
        for name, value in (pair for each in _in_force.values() for pair in each.items()):
            if name == "allow_tf32":  # in torch 2.8, setting it back would turn "medium" into "high"
                _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            _restore.callback(setattr, _matmul, name, _own_precision(_matmul) if name == _PRECISION else _read(name))
            if name == _PRECISION:
                _keep_old_getters_readable(_restore, value == "tf32")
            setattr(_matmul, name, value)


def _own_precision(backend: Any) -> str:
    """A back end's `fp32_precision` reads as the global one while its own is "none", and must go on following it."""
    backends: Any = torch.backends
    value, overall = backend.fp32_precision, backends.fp32_precision
    if value != overall or value == "none":
        return str(value)
    backends.fp32_precision = "none"
    try:
        return str(backend.fp32_precision)
    finally:
        backends.fp32_precision = overall


def _keep_old_getters_readable(restore: _Undo, tf32: bool) -> None:
    """Kernels and Inductor still read `allow_tf32` and the matmul precision, which raise unless all settings agree."""
    try:
        current, level = _matmul.allow_tf32, torch.get_float32_matmul_precision()
    except RuntimeError:
        return  # the program already uses the newer name alone
    if current != tf32:
        mkldnn: Any = getattr(torch.backends.mkldnn, "matmul", None)
        if mkldnn is not None:
            restore.callback(setattr, mkldnn, _PRECISION, _own_precision(mkldnn))
        restore.callback(torch.set_float32_matmul_precision, level)
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
