"""Known wrong ways to choose MX scales and to lay them out. Each gives the codes that it would return."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from conformance.core.formats import BF16, E4M3, E4M3_FNUZ, E5M2, E8M0, FP16, FP32, Format
from conformance.core.scaling import MX_MODES, Scaling
from conformance.ops.quantize.diagnose.scale_faults import misplacements, wrong_maxima
from conformance.ops.quantize.result import Quantized
from conformance.ops.quantize.rules.contract import Fault
from conformance.ops.quantize.rules.e8m0_scales import by_rule, right_codes, with_limits, with_nonfinite_blocks
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes
from conformance.reference.rounding import encode_e8m0, rounded

Codes = Callable[[Quantized], Array]


def scale_faults(source: Format, element: Format, mode: str, scaling: Scaling) -> Iterator[Fault]:
    def beside_nonfinite_blocks(codes: Codes, call: Quantized) -> Array:
        return with_nonfinite_blocks(call, with_limits(call, codes(call)))

    for faults in (_other_rules(element, mode), _imprecise_rules(source, element), _wrong_blocks(scaling)):
        for phrase, codes in faults:
            yield phrase, partial(beside_nonfinite_blocks, codes)
    yield from _wrong_nan_blocks()
    for phrase, move in misplacements():
        yield phrase, partial(lambda move, call: call.along_rows(move(call.along_rows(right_codes(call)))), move)


def _from_exponent(exponent: Array) -> Array:
    return np.asarray(np.clip(exponent + E8M0.bias, 0, E8M0.max_code))


def _other_rules(element: Format, mode: str) -> Iterator[Fault]:
    def with_mode(fmt: Format, other: str, call: Quantized) -> Array:
        return scale_codes(call.finite_amax, fmt, other)

    def from_quotient(top: float, rounding: str, call: Quantized) -> Array:
        return encode_e8m0(call.finite_amax / top, "saturate", rounding)

    for other in MX_MODES:
        yield f"uses {other} scales, not {mode}", partial(with_mode, element, other)
    other_element = E5M2 if element == E4M3 else E4M3
    yield f"chooses scales for {other_element.name}", partial(with_mode, other_element, mode)
    yield "scales to the fnuz maximum of 240", partial(from_quotient, E4M3_FNUZ.max, "up")
    yield "rounds the scale to nearest", partial(from_quotient, element.max, "nearest")
    yield "rounds the scale to nearest", lambda call: _from_exponent(np.rint(np.log2(call.finite_amax / element.max)))
    yield "rounds amax / max down to get the scale", partial(from_quotient, element.max, "down")


def _imprecise_rules(source: Format, element: Format) -> Iterator[Fault]:
    def from_narrow_maximum(fmt: Format, call: Quantized) -> Array:
        return by_rule(call, np.minimum(rounded(call.finite_amax, fmt), 2.0**128))

    def by_log2(fmt: Format, call: Quantized) -> Array:
        amax, mode = call.finite_amax, call.mode
        if mode == "rceil":
            return _from_exponent(np.ceil(rounded(np.log2(rounded(amax / element.max, fmt)), fmt)))
        step = np.ceil if mode == "ceil" else np.floor
        return _from_exponent(step(rounded(np.log2(amax), fmt)) - element.emax)

    for name, fmt in (("bf16", BF16), ("fp16", FP16)):
        yield f"rounds the block maximum to {name} before it takes the exponent", partial(from_narrow_maximum, fmt)
    for fmt in dict.fromkeys((FP32, source)):
        yield f"takes the exponent from a {fmt.name} log2, which rounds onto an integer", partial(by_log2, fmt)
    for shift in (*range(-element.emax, 0), *range(1, element.emax + 1)):
        phrase = f"gives scales that are 2^{abs(shift)} times too {'large' if shift > 0 else 'small'}"
        yield phrase, partial(lambda shift, call: by_rule(call, call.finite_amax * 2.0**shift), shift)


def _wrong_blocks(scaling: Scaling) -> Iterator[Fault]:
    def usual(call: Quantized) -> Array:
        return by_rule(call, call.finite_amax)

    for phrase, amax in wrong_maxima(scaling):
        yield phrase, partial(lambda amax, call: by_rule(call, amax(call)), amax)
    for code in (1, E8M0.bias, E8M0.max_code, E8M0.nan_code):
        yield (
            f"gives an all-zero block scale code {code}, not 0",
            partial(lambda code, call: np.where(call.finite_amax == 0, code, usual(call)), code),
        )
    yield (
        "gives a NaN scale to a finite block whose maximum rounds up to 2^128",
        lambda call: np.where(call.rounds_past_float32, E8M0.nan_code, usual(call)),
    )
    yield "never uses scale code 0", lambda call: np.maximum(usual(call), 1)


def _wrong_nan_blocks() -> Iterator[Fault]:
    def skips_some_nans(policy: str, call: Quantized) -> Array:
        scales = with_nonfinite_blocks(call, by_rule(call, call.finite_amax), policy)
        return np.where(call.per_block(~np.isnan(call.x)), scales, E8M0.nan_code)

    yield "gives a block that holds NaN scale code 0", lambda call: np.where(call.in_nan_block, 0, right_codes(call))
    for policy in ("max-scale-skip-nan", "exponent-skip-nan"):
        yield "leaves NaN out of the block maximum, unless the whole block is NaN", partial(skips_some_nans, policy)
