"""Checks low-precision kernels against float64, with a tolerance that is derived for each GPU.

The names in `__all__` are the public surface. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformance import emulate, reference, strategies
    from conformance.api import (
        assert_close,
        assert_gemm_close,
        assert_gradients_match,
        assert_matches,
        assert_quantized,
        check_addmm,
        check_cast,
        check_dequantize,
        check_grouped_mm,
        check_kernel,
        check_matmul,
        check_mx_cast,
        check_quantize,
        check_scaled_mm,
        replay,
    )
    from conformance.core.errors import ConformanceWarning, InputError, Unsupported
    from conformance.core.records import Mismatch, Verdict
    from conformance.engine.witness import Witness
    from conformance.tools.probe import probe
    from conformance.tools.tolerances import tolerance

__all__ = [
    "ConformanceWarning",
    "InputError",
    "Mismatch",
    "Unsupported",
    "Verdict",
    "Witness",
    "assert_close",
    "assert_gemm_close",
    "assert_gradients_match",
    "assert_matches",
    "assert_quantized",
    "check_addmm",
    "check_cast",
    "check_dequantize",
    "check_grouped_mm",
    "check_kernel",
    "check_matmul",
    "check_mx_cast",
    "check_quantize",
    "check_scaled_mm",
    "emulate",
    "probe",
    "reference",
    "replay",
    "strategies",
    "tolerance",
]

_HOMES = {
    "ConformanceWarning": "core.errors",
    "InputError": "core.errors",
    "Unsupported": "core.errors",
    "Mismatch": "core.records",
    "Verdict": "core.records",
    "probe": "tools.probe",
    "tolerance": "tools.tolerances",
}


def __getattr__(name: str) -> Any:
    """Lazy, because pytest imports this package in every project where it is installed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("emulate", "reference", "strategies"):
        return import_module(f"{__name__}.{name}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
