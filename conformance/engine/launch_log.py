"""What the Triton launches of a kernel have shown, over all the calls of one check."""

from collections import defaultdict
from dataclasses import dataclass, field

from conformance.core.launches import Watch
from conformance.core.sizes import Shape

# An autotuned kernel, and one of its configurations.
Choice = tuple[str, str]


@dataclass
class LaunchLog:
    latest: Watch = field(default_factory=Watch)
    emulated: int = 0
    offered: dict[Shape, set[Choice]] = field(default_factory=lambda: defaultdict(set))
    _tried: set[Choice] = field(default_factory=set)
    _unfit: set[Choice] = field(default_factory=set)
    _synchronised: set[str] = field(default_factory=set)

    def add(self, shape: Shape, watch: Watch) -> None:
        self.latest = watch
        self.emulated += watch.launches
        for kernel, configurations in watch.offered.items():
            self.offered[shape] |= {(kernel, configuration) for configuration in configurations}
        self._tried.update(watch.chosen.items() - watch.unfit)
        self._unfit |= watch.unfit
        self._synchronised |= watch.synchronised

    @property
    def configurations(self) -> int:
        """The most that one tuner had in the latest call."""
        return max(map(len, self.latest.offered.values()), default=0)

    def coverage(self) -> list[str]:
        sentences = []
        if offered := set().union(*self.offered.values()):
            unfit = f", and {len(self._unfit - self._tried)} did not fit the GPU" if self._unfit - self._tried else ""
            sentences.append(f"Of {len(offered)} autotune configurations, {len(self._tried)} ran{unfit}.")
        if self._synchronised:
            kernels = ", ".join(sorted(self._synchronised))
            sentences.append(f"Not checked for races, because its programs synchronise through atomics: {kernels}.")
        return sentences
