"""Judges a result of any size in bounded memory. A scan ranks the outputs, and the suspects are judged in full."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from conformance.core.sizes import ceil_div
from conformance.engine.comparison import Comparison, Part
from conformance.engine.overrides import NamedOverride
from conformance.engine.samples import Data, Operand
from conformance.ops.gemm.judge.compare import envelope_of, judge
from conformance.ops.gemm.judge.envelope import padded, sides
from conformance.ops.gemm.judge.result import Result
from conformance.ops.gemm.judge.scan import Scan, scan
from conformance.reference.compiled import Array
from conformance.reference.gemm import CodedGemm, crossing
from conformance.tensorcore.allowance import Allowance
from conformance.tensorcore.bounds import relative_bound

# Judging in full holds about 20 float64 arrays of the outputs, and 4 of the operands.
_MOST_OUTPUTS, _MOST_OPERANDS = 1 << 19, 1 << 22
# The first part stands for the whole in the statistics and the diagnosis, and these are enough for that.
_FIRST_AREA, _FIRST_LONGEST_SIDE = 64 * 64, 512
# The scan sums squares in float32, which can overstate a size by this share.
_SCAN_ERROR = 1e-3


def fits_in_memory(m: int, n: int, k: int) -> bool:
    return m * n <= _MOST_OUTPUTS and (m + n) * k <= _MOST_OPERANDS


@dataclass(frozen=True)
class Whole:
    coded: CodedGemm
    allowance: Allowance
    codes: Array
    data: Data
    override: NamedOverride = None

    def judged(self) -> Iterator[tuple[Result, Comparison]]:
        if fits_in_memory(*self.coded.codes.shape, self.coded.codes.k):
            result = Result(self.coded.decoded(), self.allowance, self.codes, self.data, self.override)
            yield from ((result, comparison) for comparison in judge(result))
            return
        found = scan(self.coded, self.codes)
        rows, cols = self._most_suspect(found)
        first = self._part(rows, cols, self.data)
        comparisons = list(judge(first))
        clear = self._clear_share(first)
        more_wrong = 0
        if comparisons[0].wrong.any() and not self.override:
            rate = 0.0 if self.data.is_exact else envelope_of(first).rate
            more_wrong = max(found.count_above(rate) - int(comparisons[0].wrong.sum()), 0)
        whole = Operand(self.codes, first.gemm.out)
        yield first, replace(comparisons[0], part=Part(rows, cols, whole, more_wrong))
        yield from ((first, replace(each, part=Part(rows, cols, whole))) for each in comparisons[1:])
        yield from self._others(
            np.flatnonzero(found.by_row > clear), np.flatnonzero(found.by_column > clear), rows, cols
        )

    def would_pass_zeros(self) -> bool:
        """Whether the result would still pass with a zero in place of every finite output."""
        is_finite = np.isfinite(Operand(self.codes, self.coded.codes.out).values)
        zeros = replace(self, codes=np.where(is_finite, 0, self.codes).astype(self.codes.dtype))
        return not any(comparison.wrong.any() for _, comparison in zeros.judged())

    def _part(self, rows: Array, cols: Array, data: Data) -> Result:
        gemm, codes = self.coded.select(rows, cols), crossing(self.codes, rows, cols)
        # Outputs that were picked for their errors are no random sample.
        data = Data.GIVEN if data.is_random else data
        return Result(gemm, self.allowance, codes, data, self.override, self.codes.size)

    def _most_suspect(self, found: Scan) -> tuple[Array, Array]:
        """The worst outputs, and as many random rows and columns again, which keep the part typical."""
        m, n = self.codes.shape
        longest = min(_FIRST_LONGEST_SIDE, max(_MOST_OPERANDS // (self.coded.codes.k + 1), 2))
        down, across = sides((m, n), _FIRST_AREA, longest)
        # In a thin result many suspects would make the statistics look worse than they are.
        count = max(min(down, across) // 2, 1)
        rows, cols = (
            np.argsort(-found.by_row, kind="stable")[:count],
            np.argsort(-found.by_column, kind="stable")[:count],
        )
        return padded(rows, down, m), padded(np.append(found.worst_column[rows], cols), across, n)

    def _clear_share(self, first: Result) -> float:
        """An output whose share in the scan is no more than this is right, and needs no second look."""
        if self.data.is_exact:
            return 0.0
        factor = self.override[1].factor if self.override else 1
        if not factor:
            return -1.0  # an atol and rtol know nothing of sizes, so every output is judged in full
        # A size is at most the root of two times the sum of magnitudes.
        share = min(envelope_of(first).rate, relative_bound(first.gemm, self.allowance) / math.sqrt(2))
        return share * min(factor, 1) * (1 - _SCAN_ERROR)

    def _others(
        self, rows: Array, cols: Array, seen_rows: Array, seen_cols: Array
    ) -> Iterator[tuple[Result, Comparison]]:
        """Only parts that have something to say are given, so that the memory of the others is freed."""
        side = max(min(math.isqrt(_MOST_OUTPUTS), _MOST_OPERANDS // (2 * self.coded.codes.k + 1)), 1)
        warned, whole = {""}, Operand(self.codes, self.coded.codes.out)
        for down in np.array_split(rows, max(ceil_div(len(rows), side), 1)):
            for across in np.array_split(cols, max(ceil_div(len(cols), side), 1)):
                fresh = ~(np.isin(down, seen_rows)[:, None] & np.isin(across, seen_cols))
                if not fresh.any():
                    continue
                result = self._part(down, across, Data.DIRECTED if self.data.is_ordinary else self.data)
                comparison = next(judge(result))
                if (wrong := comparison.wrong & fresh).any() or comparison.warning not in warned:
                    warned.add(comparison.warning)
                    yield result, replace(comparison, wrong=wrong, counted=False, part=Part(down, across, whole))
