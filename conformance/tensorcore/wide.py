"""The wide step of the fp4 tensor cores, chained along K. `plain.wide_step` is the readable twin.

Products are summed exactly in groups, and a group is aligned by the exponents of its two scales alone.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.core.formats import FP32, Format
from conformance.core.sizes import round_up
from conformance.reference.compiled import Array, in_parallel, kernel
from conformance.skus.schema import Arithmetic
from conformance.tensorcore.step import binade_of, reciprocal_of

GROUP = 16
_PANEL = 256


@dataclass(frozen=True)
class Groups:
    """One operand as [vectors, groups, GROUP], with each group's scale."""

    values: Array
    scales: Array
    scale_format: Format

    def prepared(self, groups: int) -> tuple[Array, Array, Array, Array]:
        """Padded to this many groups: the values, which lanes are not zero, the scales, and their powers of two."""
        more = ((0, 0), (0, groups - self.scales.shape[1]))
        values, scales = np.pad(self.values.astype(np.float32), (*more, (0, 0))), np.pad(self.scales, more)
        lanes = np.packbits(values != 0, axis=2).view(np.uint16)[..., 0] * (scales != 0)
        powers = np.ldexp(0.5, np.frexp(np.fmax(scales, self.scale_format.min_normal))[1])
        return values.reshape(len(values), -1), lanes, scales, powers


def wide_chain(a: Groups, b: Groups, c: Array, arithmetic: Arithmetic) -> Array:
    """c + a @ b.T, one instruction after another."""
    per_step = max(arithmetic.block_length // GROUP, 1)
    groups = round_up(a.scales.shape[1], per_step)
    left, right = a.prepared(groups), tuple(np.ascontiguousarray(each.T) for each in b.prepared(groups))
    floats = 2.0**arithmetic.alignment_bits, 0.5**arithmetic.result_bits, 2.0**arithmetic.exponent_floor
    spec, d = (per_step, *floats, FP32.min_normal, 2.0 ** (FP32.emax + 1)), np.array(c, np.float64, order="C")

    def some_rows(rows: slice) -> None:
        _wide_chain(tuple(np.ascontiguousarray(each[rows]) for each in left), right, d[rows], spec)

    in_parallel(some_rows, len(d), d.size * groups)
    return d


@kernel
def _wide_chain(left: Any, right: Any, d: Array, spec: Any) -> None:  # noqa: C901
    """One function, so that Numba vectorises its loops."""
    (a, a_lanes, a_scales, a_powers), (b, b_lanes, b_scales, b_powers) = left, right
    per_step, alignment, last_place, floor, min_normal, overflow = spec
    sums, cut, total = np.empty(_PANEL, np.float32), np.empty(_PANEL), np.empty(_PANEL)
    for edge in range(0, d.shape[1], _PANEL):
        width = min(_PANEL, d.shape[1] - edge)
        for first in range(0, len(b_scales), per_step):
            for i in range(len(d)):
                c = d[i, edge:]
                # The largest power of two among c, the floor, and the scales of the groups that take part.
                for j in range(width):
                    cut[j] = binade_of(c[j], min_normal) if c[j] != 0 else floor
                for group in range(first, first + per_step):
                    own_lanes, own_power = a_lanes[i, group], a_powers[i, group]
                    lanes, powers = b_lanes[group, edge:], b_powers[group, edge:]
                    for j in range(width):
                        power = own_power * powers[j]
                        cut[j] = power if (own_lanes & lanes[j]) != 0 and power > cut[j] else cut[j]
                for j in range(width):
                    cut[j] = alignment * reciprocal_of(cut[j])
                    total[j] = np.trunc(c[j] * cut[j])
                for group in range(first, first + per_step):
                    sums[:] = 0
                    for k in range(group * GROUP, (group + 1) * GROUP, 4):
                        a0, a1, a2, a3 = a[i, k], a[i, k + 1], a[i, k + 2], a[i, k + 3]
                        b0, b1, b2, b3 = b[k, edge:], b[k + 1, edge:], b[k + 2, edge:], b[k + 3, edge:]
                        for j in range(width):
                            sums[j] += (a0 * b0[j] + a1 * b1[j]) + (a2 * b2[j] + a3 * b3[j])
                    own_scale, scales = a_scales[i, group], b_scales[group, edge:]
                    for j in range(width):
                        total[j] += np.trunc(sums[j] * own_scale * scales[j] * cut[j])
                for j in range(width):
                    exact = total[j] * reciprocal_of(cut[j])
                    step = binade_of(exact, min_normal) * last_place
                    result = np.trunc(exact * reciprocal_of(step)) * step + 0.0
                    c[j] = result * np.inf if abs(result) >= overflow else result
