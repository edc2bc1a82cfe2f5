"""The report as headings, tables and listings of plain text, for the terminal and Markdown views to set."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance.reporting.own_tests import own_tests
from conformance.reporting.side_by_side import SideBySide
from conformance.reporting.summary import Device, Fleet, some

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Shows control characters, so that text from a file cannot drive a terminal or reorder a line."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


@dataclass(frozen=True)
class Heading:
    text: str
    level: int


@dataclass(frozen=True)
class Grid:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Listing:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


Block = Heading | Grid | Listing | Paragraph


def summary(fleet: Fleet, devices_per_table: int) -> Iterator[Block]:
    """The verdict, the failures, and the tables that set the devices side by side."""
    compared, labels = SideBySide(fleet.devices), [each.label for each in fleet.devices]
    yield Heading(fleet.headline, 1)
    yield Paragraph(f"{fleet.scope} {compared.main_difference}")
    yield Grid(
        ["device", "result"],
        [(each.label, " ".join([each.totals, *(f"Missing: {gap}." for gap in each.gaps)])) for each in fleet.devices],
    )
    if tests := own_tests(fleet.devices):
        yield Heading("Your tests", 1)
        rows = [[f"{test.name} ({test.place})", *(", ".join(each.lines) for each in test.results)] for test in tests]
        yield from _by_device("test", labels, rows, devices_per_table)
    yield from _failures(fleet)
    yield Heading("Operations", 1)
    rows = [[name, *(_operation_cell(fleet, each, name) for each in fleet.devices)] for name in fleet.operations]
    yield from _by_device("operation", labels, rows, devices_per_table)
    for table in compared.tables:
        yield Heading(table.title, 1)
        yield Paragraph(table.note)
        rows = [[", ".join(filter(None, [row.title, row.setting])), *map(", ".join, row.cells)] for row in table.rows]
        yield from _by_device("case", table.labels, rows, devices_per_table)
    yield from map(Paragraph, compared.remarks)


def _operation_cell(fleet: Fleet, device: Device, operation: str) -> str:
    cell = device.operations.get(operation)
    return "; ".join([str(cell), *device.unreached_in(operation)]) if cell else fleet.absence(device, operation)


def outline(fleet: Fleet, devices_per_table: int) -> Iterator[Block]:
    yield from summary(fleet, devices_per_table)
    for device in fleet.devices:
        yield from _device(device)


def _by_device(first: str, labels: Sequence[str], rows: Sequence[Sequence[str]], per_table: int) -> Iterator[Grid]:
    for start in range(0, len(labels), per_table):
        cells = [[row[0], *row[1 + start : 1 + start + per_table]] for row in rows]
        yield Grid([first, *labels[start : start + per_table]], cells)


def _failures(fleet: Fleet) -> Iterator[Block]:
    for cause in fleet.causes:
        device, record = cause.found[0]
        yield Heading(f"{record.outcome.upper()}: {record.id}, on {device.label}", 2)
        yield Listing(
            "\n".join(
                filter(
                    None,
                    [
                        cause.place,
                        record.explanation,
                        cause.listing,
                    ],
                )
            )
        )
        if cause.others:
            yield Grid(["with the same cause", "on", "diagnosis"], cause.others)
        if cause.cover:
            yield Paragraph(cause.cover)
        for name, entry in cause.newer_entries.items():
            yield Paragraph(f"{name}: {entry.reason} {entry.link}")
    if fleet.entries:
        yield Paragraph("To expect these failures, add this to your registry file, and fill in the reasons and links.")
        yield Listing(fleet.entries)


def _device(device: Device) -> Iterator[Block]:
    yield Heading(device.label, 1)
    yield Grid(["environment", ""], list(device.facts.items()))
    faults = [
        (
            f"{each.result.id} ({each.result.evidence})",
            f"{some(each.cases)}; {each.excused:,} values excused",
            f"{each.result.reason} {each.result.link}",
            each.result.example,
        )
        for each in device.expected_failures
    ]
    tables: dict[str, Grid] = {
        "Nearest their limit": Grid(["case", "used", "override", "rule"], device.nearest),
        "Expected failures": Grid(["entry", "cases", "cause", "witness"], faults),
        "Covered by your tests": Grid(
            ["test", "coverage"], [(test.name, covered) for test in own_tests([device]) for _, covered in test.coverage]
        ),
        "Warnings": Grid(["case", "warning"], device.warnings),
        "Not run": Grid(
            ["why", "count", "cases"],
            [(why, str(len(cases)), some(cases)) for why, cases in device.not_run.items()],
        ),
    }
    for title, grid in tables.items():
        if grid.rows:
            yield Heading(f"{title}, on {device.label}", 2)
            yield grid
