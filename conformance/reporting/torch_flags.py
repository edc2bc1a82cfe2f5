"""The torch settings that change a GEMM's tolerance, by the names that users know."""

from collections.abc import Mapping

from conformance.core.formats import BF16, FP16, FP32, Format

# For each operand type: our keyword for the setting that matters most, torch's name for it, and torch's default.
_SETTINGS = {
    BF16: ("reduced_reduction", "allow_bf16_reduced_precision_reduction", True),
    FP16: ("reduced_reduction", "allow_fp16_reduced_precision_reduction", True),
    FP32: ("tf32", "allow_tf32", False),
}
_OF_NARROW_OPERANDS = ("fast_accum", "use_fast_accum", False)
REFERENCE = (
    "Compare as |result - reference| <= atol + rtol * |reference|, where the reference is the float64 product of the "
    "same rounded operands."
)


def main_flag(operand: Format) -> str:
    return _SETTINGS.get(operand, _OF_NARROW_OPERANDS)[0]


def setting(operand: Format, flags: Mapping[str, object]) -> str:
    """Such as "allow_tf32=False (torch's default)"."""
    keyword, name, default = _SETTINGS.get(operand, _OF_NARROW_OPERANDS)
    value = bool(flags.get(keyword))
    if operand == FP16 and flags.get("fp16_accumulation"):
        return f"{name}={value}, allow_fp16_accumulation=True"
    return f"{name}={value}" + (" (torch's default)" if value == default else "")
