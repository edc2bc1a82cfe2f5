"""A cast's outputs over its sorted corpus, run-length coded, so that two reports can be compared by range.

Text form: the source and target format, then `first-last:count:output` for each run, with bits in hex.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from conformance.core.formats import Format, format_of

MAX_RUNS = 1024


@dataclass(frozen=True)
class Run:
    first: int
    last: int
    count: int
    output: int


@dataclass(frozen=True)
class CastMap:
    source: Format
    target: Format
    runs: list[Run]

    def __str__(self) -> str:
        runs = (f"{run.first:x}-{run.last:x}:{run.count}:{run.output:x}" for run in self.runs)
        return " ".join([self.source.name, self.target.name, *runs])

    @staticmethod
    def parse(text: str) -> "CastMap":
        source, target, *words = text.split()
        runs = []
        for word in words:
            first, last, count, output = word.replace("-", ":").split(":")
            runs.append(Run(int(first, 16), int(last, 16), int(count), int(output, 16)))
        return CastMap(format_of(source), format_of(target), runs)

    def changes(self, new: "CastMap") -> Iterator[tuple[Run, int]]:
        """The input ranges whose output differs, each with its old output, and the new one beside it."""
        mine, theirs = self.runs[::-1], new.runs[::-1]
        first = mine[-1].first if mine else 0
        while mine and theirs:
            before, after = mine.pop(), theirs.pop()
            shorter = min(before, after, key=lambda run: run.count)
            if before.output != after.output:
                yield Run(first, shorter.last, shorter.count, before.output), after.output
            for run, rest in ((before, mine), (after, theirs)):
                if run.count > shorter.count:
                    rest.append(replace(run, count=run.count - shorter.count))
                elif rest:
                    first = rest[-1].first
