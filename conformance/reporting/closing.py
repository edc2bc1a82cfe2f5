"""The lines that end a run: a table, the expected failures that were seen, what was skipped, and what to do next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from shlex import quote

from conformance.core.records import RED, CaseRecord
from conformance.reporting.document import printable
from conformance.reporting.summary import by_operation, counted, expected_failures, percent, some

_COLUMNS = ("operation", "passed", "xfailed", "skipped", "red", "values checked", "tolerance used")
_SLOWEST, _LISTED = 5, 20


def closing_lines(
    records: Sequence[CaseRecord], unreached: Sequence[str], report: Path, is_emulated: bool
) -> list[str]:
    sections = (_table, _expected_failures, _skipped, _warnings, partial(_cut_short, unreached=unreached))
    lines = []
    for section in filter(None, (list(section(records)) for section in sections)):
        lines += [*section, ""]
    return [printable(line) for line in (*lines, _conclusion(records, unreached, is_emulated), *_next_commands(report))]


def _table(records: Sequence[CaseRecord]) -> Iterator[str]:
    rows = [_COLUMNS]
    for operation, cell in by_operation(records).items():
        passed, known, skipped = (str(cell.counts[outcome]) for outcome in ("passed", "xfailed", "unsupported"))
        red, checked = sum(cell.counts[outcome] for outcome in RED), sum(each.checked for each in cell.records)
        rows.append((operation, passed, known, skipped, str(red), f"{checked:,}", percent(cell.used)))
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *figures in rows:
        yield "  ".join([name.ljust(first_width), *map(str.rjust, figures, widths)]).rstrip()


def _expected_failures(records: Sequence[CaseRecord]) -> Iterator[str]:
    if faults := expected_failures(records):
        yield "Expected failures that showed. pytest counts these cases as xfailed; all their other values are right."
    for fault in faults:
        yield f"  {fault.result.id} ({counted(len(fault.cases), 'case')}): {fault.result.reason}"


def _skipped(records: Sequence[CaseRecord]) -> Iterator[str]:
    if reasons := Counter(each.reason for each in records if not each.executed):
        yield "Skipped:"
    for reason, count in reasons.most_common():
        yield f"  {counted(count, 'case')}: {reason}"


def _warnings(records: Sequence[CaseRecord]) -> Iterator[str]:
    cases: dict[str, list[str]] = {}
    for record in records:
        for warning in record.warnings:
            cases.setdefault(warning, []).append(record.id)
    for warning, ids in cases.items():
        yield f"warning: {some(ids)}: {warning}"


def _cut_short(records: Sequence[CaseRecord], unreached: Sequence[str]) -> Iterator[str]:
    if not unreached:
        return
    yield "The run was cut short. Its slowest cases:"
    for record in sorted(records, key=lambda each: -each.seconds)[:_SLOWEST]:
        yield f"  {record.seconds:6.1f} s  {record.id}"
    yield f"It did not reach {counted(len(unreached), 'case')}: {some(unreached, _LISTED)}"


def _conclusion(records: Sequence[CaseRecord], unreached: Sequence[str], is_emulated: bool) -> str:
    executed, red = sum(each.executed for each in records), [each.id for each in records if each.outcome in RED]
    if red:
        return f"Not fine: {len(red)} of {counted(executed, 'case')} went wrong: {some(red)}."
    if unreached:
        return f"Not finished: {counted(executed, 'case')} ran, and none showed a new fault."
    if not executed and records and all(each.skipped_by for each in records):
        return "The registry skips these tests here. No other test is marked or named, so the report has only those."
    if not executed:
        return "Nothing was checked."
    what = "The emulated run" if is_emulated else "This machine"
    return f"{what} is fine: {counted(executed, 'case')} ran, and none showed a new fault."


def _next_commands(report: Path) -> Iterator[str]:
    yield f"report: {report}"
    yield f"To read it:  conformance report {quote(str(report))}"
    yield "To see how far the right atol differs between GPUs:  conformance tolerance scaled-mm --fast-accum"
