"""The public check of an element-wise cast."""

from typing import Literal

from typing_extensions import Unpack

from conformance.api.keywords import DType, Options, accepts_of, public, require_unused, run
from conformance.core.errors import InputError
from conformance.core.formats import BF16, E8M0, FP8, FP16, SUB_BYTE, WIDE, format_of
from conformance.core.records import Verdict
from conformance.engine.accepts import Accepts
from conformance.engine.harness import Kernel
from conformance.ops.cast.check import CastCheck


def cast_check(source: DType, target: DType, accepts: Accepts, **policies: str | None) -> CastCheck:
    source = format_of(source, role="source")
    target = format_of(target, FP8 + SUB_BYTE + (WIDE if source.narrow else (BF16, FP16)), "target")
    if not target.has_nan and policies.get("overflow") == "nonfinite":
        raise InputError(f"{target.name} has no Inf or NaN, so it can only saturate")
    if target != E8M0:
        require_unused(f"to {target.name}, which rounds ties to even", rounding=policies.get("rounding"))
    named = {key: value for key, value in policies.items() if value}
    return CastCheck(source=source, target=target, accepts=accepts, policies=named)


@public(Options)
def check_cast(
    fn: Kernel,
    *,
    source: DType = "float32",
    target: DType = "float8_e4m3fn",
    overflow: Literal["saturate", "nonfinite"] | None = None,
    rounding: Literal["nearest", "up", "down"] | None = None,
    **options: Unpack[Options],
) -> Verdict:
    """Checks that `fn(x)` is `x` rounded once to `target`, bit for bit.

    Args:
        fn: The cast. It may return the codes as uint8.
        source: The dtype of `x`.
        target: The dtype of the result.
        overflow: What a value beyond the target's range must give. "saturate" is the largest finite value, also for
            Inf. "nonfinite" is Inf, or NaN where the format has no Inf. None finds which of the two `fn` does, and
            requires that for every input.
        rounding: How a cast to e8m0 rounds: to "nearest" with ties up, "up" or "down". None accepts the first two,
            since rounding down is also a common mistake. Such a cast has the policy `nonpositive` too, which only a
            registry entry can require: zero and negative inputs give their "magnitude", or "nan".
    """
    __tracebackhide__ = True
    return run(cast_check(source, target, accepts_of(options), overflow=overflow, rounding=rounding), fn, options)
