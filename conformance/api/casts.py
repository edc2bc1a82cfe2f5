"""The public check of an element-wise cast."""

from collections.abc import Sequence

from conformance.api.keywords import Multiples, Shapes, named
from conformance.core.errors import InputError
from conformance.core.formats import BF16, E8M0, FP8, FP16, SUB_BYTE, WIDE, format_of
from conformance.core.records import Verdict
from conformance.engine import driver
from conformance.engine.accepts import Accepts
from conformance.engine.call import Subject
from conformance.ops.cast.check import CastCheck
from conformance.skus import context


def cast_check(source: object, target: object, accepts: Accepts, **policies: str | None) -> CastCheck:
    source = format_of(source, role="source")
    target = format_of(target, FP8 + SUB_BYTE + (WIDE if source.narrow else (BF16, FP16)), "target")
    if not target.has_nan and policies.get("overflow") == "nonfinite":
        raise InputError(f"{target.name} has no Inf or NaN, so it can only saturate")
    if target != E8M0 and policies.get("rounding"):
        raise InputError("rounding is a policy of float8_e8m0fnu only; other targets round ties to even")
    return CastCheck(source=source, target=target, accepts=accepts, policies=named(**policies))


def check_cast(
    fn: Subject,
    *,
    source: object = "float32",
    target: object = "float8_e4m3fn",
    overflow: str | None = None,
    rounding: str | None = None,
    multiple_of: Multiples = 1,
    contiguous_only: bool = False,
    finite_only: bool = False,
    shapes: Shapes = None,
    ragged: bool = False,
    time_limit: float | None = None,
    device: object = None,
    depth: str | None = None,
    sizes: Sequence[str] | None = None,
    raises: bool = True,
) -> Verdict:
    """Checks that `fn(x)` is `x` rounded once to `target`, bit for bit. It may return the codes as uint8.

    `overflow` is "saturate" or "nonfinite"; None finds the policy that `fn` follows and holds it to that.
    `rounding` does the same for an e8m0 target: "nearest", "up" or "down".
    """
    __tracebackhide__ = True
    check = cast_check(
        source,
        target,
        Accepts(multiple_of, contiguous_only, finite_only, shapes, ragged),
        overflow=overflow,
        rounding=rounding,
    )
    return driver.run(
        check, fn, context.current(), device=device, depth=depth, sizes=sizes, time_limit=time_limit, raises=raises
    )
