"""Known wrong ways to choose MX scales, lay them out, and fill in the elements."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from conformance.checks import mx_policies as rules
from conformance.checks.base import differ
from conformance.checks.cast_causes import rounding_faults
from conformance.formats import BF16, E4M3, E5M2, E8M0, FP16, FP32, MX_BLOCK, SCALE_MODES, Format
from conformance.reference.compiled import Array
from conformance.reference.mx import scale_codes, swizzle_scales, unswizzle_scales
from conformance.reference.rounding import encode_e8m0, rounded, values_of


@dataclass(frozen=True)
class Blocks:
    """One call's values, with blocks along rows. The masks leave out what is excused or free."""

    x: Array
    scales: Array
    elements: Array
    scale_counts: Array
    element_counts: Array
    scales_wrong: bool
    elements_wrong: bool


@dataclass(frozen=True)
class MxDiagnosis:
    source: Format
    element: Format
    scale_mode: str
    policies: dict[str, str]
    calls: Sequence[Blocks]

    def cause(self) -> str | None:
        """Scales and elements are explained separately, and both must be."""
        scales_wrong = any(call.scales_wrong for call in self.calls)
        elements_wrong = any(call.elements_wrong for call in self.calls)
        causes = [self._scale_cause()] if scales_wrong else []
        if elements_wrong and scales_wrong and self._elements_fit(self._for_the_right_scales):
            return causes[0] and f"{causes[0]}, while its elements suit the right scales"
        causes += [self._element_cause()] if elements_wrong else []
        return ", and ".join(filter(None, causes)) if all(causes) else None

    def _whole(self, x: Array, finite_scales: Array) -> Array:
        return rules.with_nonfinite_blocks(finite_scales, x, self.element, self.policies.get("nonfinite", "nan"))

    def _by_amax(self, amax: Array) -> Array:
        return scale_codes(amax, self.element, self.scale_mode)

    def _right_scales(self, x: Array) -> Array:
        return self._whole(x, self._by_amax(rules.finite_amax(x)))

    def _scale_cause(self) -> str | None:
        def fits(behaviour: Callable[[Array], Array], finite_blocks: bool) -> bool:
            for call in sorted(self.calls, key=lambda call: (not call.scales_wrong, call.x.size)):
                right = rules.finite_scales(rules.finite_amax(call.x), self.element, self.scale_mode, call.scales)
                free = right != self._by_amax(rules.finite_amax(call.x))
                predicted = self._whole(call.x, behaviour(call.x)) if finite_blocks else behaviour(call.x)
                if ((predicted != call.scales) & call.scale_counts & ~free).any():
                    return False
            return True

        candidates = [(*each, True) for each in self._scale_rules()] + [(*each, False) for each in self._scale_mixups()]
        return next((phrase for phrase, behaviour, finite in candidates if fits(behaviour, finite)), None)

    def _scale_rules(self) -> Iterator[tuple[str, Callable[[Array], Array]]]:
        element, mode, amax = self.element, self.scale_mode, rules.finite_amax

        def from_exponent(exponent: Array) -> Array:
            return np.asarray(np.clip(exponent + E8M0.bias, 0, E8M0.max_code))

        def with_mode(fmt: Format, other: str, x: Array) -> Array:
            return scale_codes(amax(x), fmt, other)

        def by_log2(fmt: Format, x: Array) -> Array:
            if mode == "rceil":
                return from_exponent(np.ceil(rounded(np.log2(rounded(amax(x) / element.max, fmt)), fmt)))
            step = np.ceil if mode == "ceil" else np.floor
            return from_exponent(step(rounded(np.log2(amax(x)), fmt)) - element.emax)

        for other in SCALE_MODES:
            yield f"uses {other} scales, not {mode}", partial(with_mode, element, other)
        other_element = E5M2 if element == E4M3 else E4M3
        yield f"chooses scales for {other_element.name}", partial(with_mode, other_element, mode)
        yield "scales to the fnuz maximum of 240", lambda x: encode_e8m0(amax(x) / 240, "saturate", "up")
        yield "rounds the scale to nearest", lambda x: encode_e8m0(amax(x) / element.max, "saturate")
        yield "rounds the scale to nearest", lambda x: from_exponent(np.rint(np.log2(amax(x) / element.max)))
        yield (
            "rounds amax / max down to get the scale",
            lambda x: encode_e8m0(amax(x) / element.max, "saturate", "down"),
        )
        for name, narrow in (("bf16", BF16), ("fp16", FP16)):
            yield (
                f"rounds the block maximum to {name} before it takes the exponent",
                partial(lambda narrow, x: self._by_amax(np.minimum(rounded(amax(x), narrow), 2.0**128)), narrow),
            )
        for fmt in dict.fromkeys((FP32, self.source)):
            yield f"takes the exponent from a {fmt.name} log2, which rounds onto an integer", partial(by_log2, fmt)
        for shift in (*range(-element.emax, 0), *range(1, element.emax + 1)):
            phrase = f"gives scales that are 2^{abs(shift)} times too {'large' if shift > 0 else 'small'}"
            yield phrase, partial(lambda shift, x: self._by_amax(amax(x) * 2.0**shift), shift)
        yield ("takes the block maximum without the absolute value", lambda x: self._by_amax(amax(np.maximum(x, 0))))
        lanes = np.arange(MX_BLOCK)
        for name, skipped in [(f"lane {lane}", lanes == lane) for lane in lanes] + [("lanes 16 to 31", lanes >= 16)]:
            yield (
                f"leaves {name} out of the block maximum",
                partial(
                    lambda skipped, x: self._by_amax(amax(np.where(np.resize(skipped, x.shape[1]), 0, x))), skipped
                ),
            )
        for code in (1, E8M0.bias, E8M0.max_code, E8M0.nan_code):
            yield (
                f"gives an all-zero block scale code {code}, not 0",
                partial(lambda code, x: np.where(amax(x) == 0, code, self._by_amax(amax(x))), code),
            )
        yield (
            "gives a NaN scale to a finite block whose maximum rounds up to 2^128",
            lambda x: np.where(rules.rounds_past_float32(amax(x), element), E8M0.nan_code, self._by_amax(amax(x))),
        )
        yield "never uses scale code 0", lambda x: np.maximum(self._by_amax(amax(x)), 1)

    def _scale_mixups(self) -> Iterator[tuple[str, Callable[[Array], Array]]]:
        def has_nan(x: Array) -> Array:
            return np.asarray(np.isnan(rules.blocks_of(x)).any(axis=2))

        def skips_some_nans(policy: str, x: Array) -> Array:
            scales = rules.with_nonfinite_blocks(self._by_amax(rules.finite_amax(x)), x, self.element, policy)
            return np.where(np.isnan(rules.blocks_of(x)).all(axis=2), E8M0.nan_code, scales)

        def swizzled(x: Array) -> Array:
            scales = self._right_scales(x)
            return swizzle_scales(scales)[: scales.size].reshape(scales.shape)

        def linear(x: Array) -> Array:
            scales = self._right_scales(x)
            padded = np.pad(scales, [(0, -size % tile) for size, tile in zip(scales.shape, (128, 4), strict=True)])
            return unswizzle_scales(padded, *scales.shape)

        yield ("gives a block that holds NaN scale code 0", lambda x: np.where(has_nan(x), 0, self._right_scales(x)))
        for policy in ("max-scale-skip-nan", "exponent-skip-nan"):
            yield "leaves NaN out of the block maximum, unless the whole block is NaN", partial(skips_some_nans, policy)
        yield "writes its scales transposed", lambda x: self._right_scales(x).T.reshape(len(x), -1)
        yield "writes swizzled scales where linear ones are due", swizzled
        yield "writes linear scales where swizzled ones are due", linear

    def _cast(self, x: Array, scales: Array) -> Array:
        return values_of(rules.element_codes(x, scales, self.element, self.policies), self.element)

    def _for_the_right_scales(self, call: Blocks) -> Array:
        scales = self._right_scales(call.x)
        return np.where(rules.per_element(scales == E8M0.nan_code), call.elements, self._cast(call.x, scales))

    def _elements_fit(self, behaviour: Callable[[Blocks], Array]) -> bool:
        calls = sorted(self.calls, key=lambda call: (not call.elements_wrong, call.x.size))
        return not any((differ(behaviour(call), call.elements) & call.element_counts).any() for call in calls)

    def _element_cause(self) -> str | None:
        return next((phrase for phrase, behaviour in self._element_rules() if self._elements_fit(behaviour)), None)

    def _element_rules(self) -> Iterator[tuple[str, Callable[[Blocks], Array]]]:
        def rescaled(stored: int, used: int, call: Blocks) -> Array:
            return self._cast(call.x, np.where(call.scales == stored, used, call.scales))

        def changed(change: Callable[[Array], Array], call: Blocks) -> Array:
            return self._cast(change(rules.scaled(call.x, call.scales)), np.full_like(call.scales, E8M0.bias))

        def flushed(call: Blocks) -> Array:
            return self._cast(call.x * np.where(np.abs(call.x) < self.source.min_normal, 0, 1), call.scales)

        yield ("leaves blocks with scale code 0 unscaled, which wipes them out", partial(rescaled, 0, E8M0.bias))
        yield "divides blocks with scale code 0 by 2^-126, which halves them", partial(rescaled, 0, 1)
        yield (
            "does not clamp elements, so they overflow",
            lambda call: rounded(rules.scaled(call.x, call.scales), self.element),
        )
        yield "flushes subnormals among its inputs to zero", flushed
        for phrase, change in rounding_faults(self.element, self.element):
            yield f"{phrase} in its elements", partial(changed, change)
