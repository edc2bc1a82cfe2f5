"""The report as headings, tables and listings of plain text, for the terminal and Markdown views to set."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


def outline(fleet: Fleet, devices_per_table: int) -> Iterator[Block]:
    yield Heading("The fleet", 1)
    for start in range(0, len(fleet.devices), devices_per_table):
        devices = fleet.devices[start : start + devices_per_table]
        rows = [[name, *(str(each.operations.get(name, "not run")) for each in devices)] for name in fleet.operations]
        yield Grid(["operation", *(each.label for each in devices)], rows)
    for device in fleet.devices:
        yield from _device(device)


def _device(device: Device) -> Iterator[Block]:
    yield Heading(device.label, 1)
    yield Grid(["environment", ""], list(device.facts.items()))
    for record in device.failures:
        yield Heading(f"{record.outcome.upper()}: {record.id}", 2)
        extras = [record.failure.details, record.failure.snippet] if record.failure else []
        yield Listing("\n".join(filter(None, [record.explanation, *extras])))
    faults = [
        (
            f"{each.result.id} ({each.result.evidence})",
            f"{some(each.cases)}; {each.excused:,} values excused",
            f"{each.result.reason} {each.result.link}",
            each.result.example,
        )
        for each in device.known_faults
    ]
    growth = [
        (
            case,
            ", ".join(
                f"K={point.k}: {point.max:.1e} of {point.bound:.1e}" for point in points if point.inputs == "normal"
            ),
        )
        for case, points in device.plotted.items()
    ]
    tables: dict[str, Grid] = {
        "Nearest their limit": Grid(["case", "used", "largest error allowed", "rule"], device.nearest),
        "Error against K": Grid(["case", "largest error of its bound, as shares of the sum of |a||b|"], growth),
        "Expected failures": Grid(["entry", "cases", "cause", "witness"], faults),
        "Warnings": Grid(["case", "warning"], device.warnings),
        "Unsupported": Grid(["why", "cases"], [(why, some(cases)) for why, cases in device.unsupported.items()]),
    }
    for title, grid in tables.items():
        if grid.rows:
            yield Heading(title, 2)
            yield grid
