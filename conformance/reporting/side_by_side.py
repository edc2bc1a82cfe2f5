"""The GPUs side by side on the same cases: the error of each, and the atol and rtol that a test should give it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from conformance.catalogue import COMPARED, cases, matches
from conformance.core.records import RED, STATED_SIDE, CaseRecord, ErrorPoint
from conformance.reporting.summary import Device, percent, share_used, short_reason
from conformance.reporting.torch_flags import REFERENCE, setting

_TOLERANCE_NOTE = (
    f"For a {STATED_SIDE} x {STATED_SIDE} x {STATED_SIDE} product of standard normal values, quantised where the type "
    f"needs it. {REFERENCE} Each pair comes from the model of that GPU, and passes every way of summing that the "
    "setting allows. An atol such as 14 is so large because a typical output is 64, the setting lets partial sums keep "
    "few bits, and atol has to cover the worst of 16 million outputs with room to spare. It would hide real faults, "
    "so use assert_gemm_close instead, which needs no atol. The tolerance command gives a pair for other shapes."
)
_ERROR_NOTE = f"The root mean square error of each run at K = {STATED_SIDE}, as a share of a typical output."
_OWN_NOTE = (
    "A pair with which each test's tensors pass. rtol is one step of their type, and atol covers the rest. "
    "The share is that of the tolerance which the test applied."
)
# The end of a case id with a flag on, and that with it off.
_FLAG_ENDINGS = (("/reduced", "/full"), ("/fast", "/slow"), ("/tf32", "/ieee"))
# Tolerances this many times apart are worth a sentence.
_FAR_APART = 4


@dataclass(frozen=True)
class Row:
    """`cells` has the lines to show for each device."""

    case: str
    cells: list[list[str]]

    @property
    def title(self) -> str:
        return _kind_of_product(self.case)

    @property
    def setting(self) -> str:
        return _setting(self.case)


@dataclass(frozen=True)
class Table:
    """`columns` has a device for each column. The figures of an `is_emulated` table come from the model of its SKU."""

    title: str
    note: str
    columns: list[Device]
    rows: list[Row]
    is_emulated: bool = False

    @property
    def labels(self) -> list[str]:
        if self.is_emulated:
            return [f"model of {each.gpu_name}, EMULATED" for each in self.columns]
        return [each.label for each in self.columns]


def _kind_of_product(case: str) -> str:
    if case not in cases():
        return case
    params = cases()[case].params
    if "dtype" in params:
        return f"{params['dtype'].name} matmul"
    return f"{params['a_dtype'].short} to {params['out_dtype'].name}, {params['scaling']} scales"


def _setting(case: str) -> str:
    params = cases()[case].params if case in cases() else {}
    return setting(params.get("dtype") or params["a_dtype"], params) if params else ""


def _described(case: str) -> str:
    return " with ".join(filter(None, [_kind_of_product(case), _setting(case)]))


def typical_error(point: ErrorPoint) -> float:
    """As a share of a typical output. For normal operands the sum of |a||b| is 2K/pi, and an output the root of K."""
    return point.rms * 2 / math.pi * math.sqrt(point.k)


def _normal_points(record: CaseRecord | None) -> list[ErrorPoint]:
    points = {each.k: each for each in record.errors if each.inputs == "normal" and each.k} if record else {}
    return [points[k] for k in sorted(points)]


def _stated_point(record: CaseRecord) -> ErrorPoint | None:
    return next((each for each in _normal_points(record) if each.k == STATED_SIDE), None)


def _atol(record: CaseRecord | None) -> float:
    return record.tolerance.advised[0] if record and record.tolerance and record.tolerance.advised else 0.0


def _tolerance_cell(record: CaseRecord) -> list[str]:
    if not (record.tolerance and record.tolerance.advised):
        return ["not in this report; the tolerance command gives it"]
    atol, rtol = record.tolerance.advised
    return [f"atol {atol:g}", f"rtol {rtol:.3g}"]


def _error_cell(record: CaseRecord) -> list[str]:
    point = _stated_point(record)
    if not point:
        return [f"{record.outcome} with no figure"]
    return [f"{typical_error(point):.1e}", *([record.outcome] if record.outcome in RED else [])]


def _own_cell(record: CaseRecord) -> list[str]:
    if record.outcome != "passed":
        return [f"{record.outcome}, so any atol that passed it would hide the fault"]
    if not (record.tolerance and record.tolerance.needed):
        return [f"{record.outcome} with no figure"]
    atol, rtol = record.tolerance.needed
    return [f"atol {atol:g}", f"rtol {rtol:g}", f"{percent(share_used(record))} used"]


@dataclass(frozen=True)
class SideBySide:
    devices: Sequence[Device]

    @cached_property
    def _records(self) -> list[dict[str, CaseRecord]]:
        return [{each.id: each for each in device.records} for device in self.devices]

    def _cases_with(self, figure: Callable[[CaseRecord], object]) -> list[str]:
        return sorted({case for records in self._records for case, each in records.items() if figure(each)})

    @cached_property
    def cases(self) -> list[str]:
        return [case for case in self._cases_with(_stated_point) if matches(COMPARED, case)]

    def _rows(self, chosen: Sequence[str], cell: Callable[[CaseRecord], list[str]]) -> list[Row]:
        def lines(case: str, device: Device, record: CaseRecord | None) -> list[str]:
            if record and record.executed:
                return cell(record)
            return [f"not run: {short_reason(record) if record else device.why_absent(case)}"]

        pairs = list(zip(self.devices, self._records, strict=True))
        return [Row(case, [lines(case, device, records.get(case)) for device, records in pairs]) for case in chosen]

    def _modelled_tolerances(self) -> Table:
        """One column for each SKU, since all its devices share one model."""
        places: dict[str, list[int]] = {}
        for place, device in enumerate(self.devices):
            places.setdefault(device.environment.sku, []).append(place)
        rows = [
            # The lines of a cell that has a figure are its atol and its rtol.
            Row(row.case, [max((row.cells[place] for place in same), key=len) for same in places.values()])
            for row in self._rows(self._cases_with(_atol), _tolerance_cell)
        ]
        columns = [self.devices[same[0]] for same in places.values()]
        return Table("Tolerances (EMULATED)", _TOLERANCE_NOTE, columns, rows, is_emulated=True)

    @cached_property
    def tables(self) -> list[Table]:
        own = self._cases_with(lambda each: each.outcome == "passed" and each.tolerance and each.tolerance.needed)
        tables = [
            self._modelled_tolerances(),
            Table("What your own tests need", _OWN_NOTE, list(self.devices), self._rows(own, _own_cell)),
            Table("Errors", _ERROR_NOTE, list(self.devices), self._rows(self.cases, _error_cell)),
        ]
        return [each for each in tables if each.rows]

    @property
    def curves(self) -> dict[str, list[list[tuple[int, float]]]]:
        """For each kind of product and each device, (K, typical error)."""
        return {
            _described(case): [
                [(p.k, typical_error(p)) for p in _normal_points(records.get(case)) if p.rms]
                for records in self._records
            ]
            for case in self.cases
        }

    @property
    def main_difference(self) -> str:
        """A sentence on the case whose tolerance differs most between the GPUs. Empty unless there are several."""
        spreads = []
        for case in self._cases_with(_atol):
            skus = (device.environment.sku for device in self.devices)
            atols = [(_atol(records.get(case)), sku) for sku, records in zip(skus, self._records, strict=True)]
            atols = [(atol, sku) for atol, sku in atols if atol and sku != "cpu"]
            if len({sku for _, sku in atols}) > 1:
                spreads.append((max(atols)[0] / min(atols)[0], case, max(atols), min(atols)))
        if not spreads:
            return ""
        ratio, case, (loose, on_loose), (tight, on_tight) = max(spreads)
        if ratio < _FAR_APART:
            return f"These GPUs need similar tolerances: none is more than {ratio:.2g} times another's (emulated)."
        return (
            f"The largest difference between the GPUs: {_described(case)} needs atol {loose:g} on {on_loose} and "
            f"{tight:g} on {on_tight} (emulated)."
        )

    @property
    def remarks(self) -> list[str]:
        return [*self._costly_flags(), *self._identical()]

    def _identical(self) -> Iterator[str]:
        for (one, ours), (other, theirs) in combinations(zip(self.devices, self._records, strict=True), 2):
            shared = [
                case
                for case in self.cases
                if case in ours and case in theirs and ours[case].executed and theirs[case].executed
            ]
            digests = [(ours[case].outputs_digest, theirs[case].outputs_digest) for case in shared]
            if digests and all(first and first == second for first, second in digests):
                yield f"{one.label} and {other.label} are identical, bit for bit, on their {len(shared)} cases here."

    def _costly_flags(self) -> Iterator[str]:
        for case in self.cases:
            for on, off in (pair for pair in _FLAG_ENDINGS if case.endswith(pair[0])):
                costs = {
                    f"from {tight:g} to {loose:g} on {device.environment.sku}": None
                    for device, records in zip(self.devices, self._records, strict=True)
                    for loose, tight in [(_atol(records.get(case)), _atol(records.get(case.removesuffix(on) + off)))]
                    if tight and loose > _FAR_APART * tight
                }
                if costs:
                    yield f"For {_kind_of_product(case)}, {_setting(case)} raises atol {', '.join(costs)} (emulated)."
