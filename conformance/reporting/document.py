"""The report as headings, tables and listings of plain text, for the terminal and Markdown views to set."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance.reporting.side_by_side import ASSUMPTIONS, SideBySide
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


Block = Heading | Grid | Listing


def summary(fleet: Fleet, devices_per_table: int) -> Iterator[Block]:
    """The table and the failures."""
    yield from _fleet(fleet, devices_per_table)
    for device in fleet.devices:
        yield from _failures(device)


def outline(fleet: Fleet, devices_per_table: int) -> Iterator[Block]:
    yield from _fleet(fleet, devices_per_table)
    compared = SideBySide(fleet.devices)
    for title, rows in (("Tolerances", compared.rows), ("What your own tests need", compared.own_rows)):
        if rows:
            yield Heading(title, 1)
            yield from _by_device("case", rows, fleet, devices_per_table)
    if compared.rows:
        yield Listing("\n".join([ASSUMPTIONS, *compared.remarks]))
    for device in fleet.devices:
        yield from _device(device)


def _by_device(first: str, rows: Sequence[Sequence[str]], fleet: Fleet, per_table: int) -> Iterator[Grid]:
    for start in range(0, len(fleet.devices), per_table):
        labels = [each.label for each in fleet.devices[start : start + per_table]]
        yield Grid([first, *labels], [[row[0], *row[1 + start : 1 + start + per_table]] for row in rows])


def _fleet(fleet: Fleet, devices_per_table: int) -> Iterator[Block]:
    yield Heading(f"The fleet. {fleet.headline}", 1)
    rows = [[name, *(str(each.operations.get(name, "not run")) for each in fleet.devices)] for name in fleet.operations]
    yield from _by_device("operation", rows, fleet, devices_per_table)


def _failures(device: Device) -> Iterator[Block]:
    if device.stored.report.problems:
        yield Heading(f"Problems on {device.label}", 2)
        yield Listing("\n".join(device.stored.report.problems))
    for record in device.failures:
        yield Heading(f"{record.outcome.upper()}: {record.id}, on {device.label}", 2)
        extras = [record.failure.details, record.failure.snippet, record.failure.entry] if record.failure else []
        yield Listing("\n".join(filter(None, [record.explanation, *extras])))


def _device(device: Device) -> Iterator[Block]:
    yield Heading(device.label, 1)
    yield Grid(["environment", ""], list(device.facts.items()))
    yield from _failures(device)
    faults = [
        (
            f"{each.result.id} ({each.result.evidence})",
            f"{some(each.cases)}; {each.excused:,} values excused",
            f"{each.result.reason} {each.result.link}",
            each.result.example,
        )
        for each in device.known_faults
    ]
    tables: dict[str, Grid] = {
        "Nearest their limit": Grid(["case", "used", "override", "rule"], device.nearest),
        "Expected failures": Grid(["entry", "cases", "cause", "witness"], faults),
        "Warnings": Grid(["case", "warning"], device.warnings),
        "Unsupported": Grid(["why", "cases"], [(why, some(cases)) for why, cases in device.unsupported.items()]),
    }
    for title, grid in tables.items():
        if grid.rows:
            yield Heading(f"{title}, on {device.label}", 2)
            yield grid
