"""The user's own tests against the devices: whether each passed there, and what it covered."""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance.core.records import RED, CaseRecord
from conformance.reporting.summary import Device, percent, share_used, short_reason, where_it_is


@dataclass(frozen=True)
class Result:
    """One test on one device. `record` is None if the device has no result, and `absence` then says why."""

    device: Device
    record: CaseRecord | None
    absence: str

    @property
    def outcome(self) -> str:
        return self.record.outcome if self.record else "unsupported"

    @property
    def is_red(self) -> bool:
        return self.outcome in RED

    @property
    def lines(self) -> list[str]:
        record = self.record
        if not (record and record.executed):
            return [f"not run: {short_reason(record) if record else self.absence}"]
        if self.is_red:
            return [record.outcome]
        lines: list[str] = [
            record.outcome if record.checked or record.outcome != "passed" else "passed, with no check of ours"
        ]
        if (used := share_used(record)) is not None and record.outcome == "passed":
            lines.append(f"{percent(used)} of its tolerance")
        return lines + [f"but a check inside it failed: {each.diagnosis}" for each in record.swallowed]


@dataclass(frozen=True)
class OwnTest:
    first: CaseRecord
    results: list[Result]

    @property
    def name(self) -> str:
        return self.first.node.partition("::")[2]

    @property
    def place(self) -> str:
        return where_it_is(self.first)

    @property
    def coverage(self) -> list[tuple[str, str]]:
        """Pairs of (devices, what was covered there). A check that failed stopped early, so it claims nothing."""
        labels: dict[str, list[str]] = {}
        for each in self.results:
            if each.record and each.record.checked and not each.is_red:
                covered = f"{each.record.checked:,} values were compared. {each.record.coverage}".strip()
                labels.setdefault(covered, []).append(each.device.label)
        return [("; ".join(devices), covered) for covered, devices in labels.items()]


def own_tests(devices: Sequence[Device]) -> list[OwnTest]:
    """The red ones come first."""
    records = [{each.node: each for each in device.records if each.node} for device in devices]
    tests = []
    for node, first in sorted({node: each for found in records for node, each in found.items()}.items()):
        pairs = zip(devices, records, strict=True)
        tests.append(
            OwnTest(first, [Result(each, found.get(node), each.why_absent(first.id)) for each, found in pairs])
        )
    return sorted(tests, key=lambda test: not any(each.is_red for each in test.results))
