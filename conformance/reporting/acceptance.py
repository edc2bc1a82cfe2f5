"""A committed file of changes that somebody has looked at, and that `diff` no longer calls regressions."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from conformance.catalogue import matches
from conformance.reporting.diff import Change, Diff
from conformance.skus.schema import Entry, Words
from conformance.skus.source import read_source


class Acceptance(Entry):
    """`detail` is text that the change's own must hold, so that a later change of the same kind is seen."""

    cases: Words
    change: Literal["outcome", "bits changed", "error grew", "accumulation", "missing", "added"]
    detail: str = ""
    reason: str = Field(min_length=1)

    def covers(self, change: Change) -> bool:
        return change.kind == self.change and matches(self.cases, change.case) and self.detail in change.detail


class _File(Entry):
    accepted: dict[str, Acceptance] = Field(default_factory=dict)


def read_acceptances(path: Path) -> list[Acceptance]:
    source = read_source(path)
    try:
        return list(_File.model_validate({key: value for key, value in source.data.items() if value}).accepted.values())
    except ValidationError as error:
        problem = error.errors()[0]
        raise source.error(problem["loc"][:2], f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def accepted(diff: Diff, acceptances: list[Acceptance]) -> Diff:
    changes = []
    for change in diff.changes:
        if change.regression and (found := next((each for each in acceptances if each.covers(change)), None)):
            change = replace(change, regression=False, detail=f"accepted: {found.reason}; {change.detail}")
        changes.append(change)
    return replace(diff, changes=sorted(changes, key=lambda each: not each.regression))
