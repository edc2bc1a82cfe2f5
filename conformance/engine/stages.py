"""The stages of one check, in order: policies, fixed inputs, Hypothesis, the sweep, call history and large shapes."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice

from conformance.catalogue import LARGE_SIZES
from conformance.core.errors import Unsupported
from conformance.core.records import Failure
from conformance.core.sizes import Shape
from conformance.engine import call_history, configurations, large_shapes, random_search, sweep
from conformance.engine.call import BitsDiffer, Caller, OutOfTime, OutOfWork, is_refusal
from conformance.engine.comparison import Observation, Outputs, Terms
from conformance.engine.diagnose.registry_entry import witness_samples
from conformance.engine.harness import Kernel
from conformance.engine.parts import BulkRunner, Sweep
from conformance.engine.returned import CallFault
from conformance.engine.samples import Sample
from conformance.engine.tally import Tally
from conformance.skus.context import BRIEF, Context
from conformance.skus.expectations import Expectation

# Passing calls are kept as evidence for a diagnosis. Larger ones than this would fill memory.
_LARGEST_KEPT = 1 << 21
# A check that is over within this many seconds prints nothing.
_PROGRESS_EVERY = 10.0
# A replay calls the kernel this often, so that a race or an unwritten byte is unlikely to pass by luck.
_REPLAYS = 16
# A library may lack a kernel for some shapes of a built-in case, but not for more than this share of a stage.
_MOST_UNSUPPORTED = 0.25
# Once an input has failed, the rest of its stage may take this share of a diagnosis's work.
_SHARE_AFTER_A_FAILURE = 0.1

# Tries an emulated kernel at sizes beyond the budget. It gives a failure, or a sentence for the coverage.
DryRun = Callable[[Kernel], Failure | str]
# Inputs that come after all others, so that their calls change nothing for a kernel that keeps state.
LastInputs = Callable[[], Iterable[Sample]]


class Stages:
    """Runs one check on one kernel. `observations` keeps the calls that a diagnosis may use."""

    def __init__(self, call: Caller, now: Context, terms: Terms, time_limit: float | None = None) -> None:
        self.check, self.call, self.now = call.check, call, now
        self.tally = Tally(self.check, replace(terms, override=now.claims.override), now.claims.expectations)
        self.observations: list[Observation] = []
        call.terms = self.tally.terms
        self._time_limit, self._shown = time_limit, time.monotonic()
        call.deadline = math.inf if time_limit is None else self._shown + time_limit
        self._calls = count()
        self._unsupported: list[CallFault] = []
        self._left_out: list[str] = []
        self._remaining = ""
        self._swept: list[Shape] = []
        # A failure that was found without an input on which it could be shown.
        self.predicted: Failure | None = None

    @property
    def failed(self) -> bool:
        return any(observation.misses for observation in self.observations)

    def everything(self, depth: str, sizes: Sequence[str], dry_run: DryRun | None, last: LastInputs | None) -> None:
        self._find_policies()
        usual, swept = "corpus" in sizes, self.check.parts.sweep
        if usual:
            self._stage("the fixed inputs", partial(self._fixed, depth), after_a_failure=True)
        for expectation in self.now.claims.expectations:
            self._stage("the witnesses of expected failures", partial(self._witness, expectation), after_a_failure=True)
        if usual:
            self._stage("the random inputs", partial(self._search, depth))
        if usual and swept:
            self._stage("the sweep of shapes", partial(self._sweep, swept, self.now.sweep_depth(depth)))
            self._stage("the repeated calls", partial(self._history, swept, self.now.sweep_depth(depth)))
        if usual and self.call.launches.offered:
            self._stage("the autotune configurations", partial(self._configurations, swept, depth))
        if dry_run and self.call.launches.emulated:
            self._stage("the dry run", partial(self._dry_run, dry_run), after_a_failure=True)
        if usual and depth == "exhaustive":
            self._stage("the exhaustive pass", self._exhaust)
        for size in (size for size in LARGE_SIZES if size in sizes):
            self._stage("the large shapes", partial(self._large, size, len(sizes) == 1))
        if last:
            self._stage("the exact run", lambda: self._until_one_fails(last()))
        self._say_what_was_covered()

    def _say_what_was_covered(self) -> None:
        self.tally.coverage += self.call.launches.coverage()
        if self._left_out:
            gap = f"The time limit of {self._time_limit:g} s left out {'; '.join(dict.fromkeys(self._left_out))}."
            self.tally.coverage.append(gap)
            self.tally.warnings.append(gap)

    def replay(self, sample: Sample) -> None:
        """Repeats one saved input until it fails. Only the last call is counted."""
        if sample.repeats > 1:
            self.observations += large_shapes.judge(self.call, self.tally, sample, self.call.launch(sample))
            return
        for attempt in range(_REPLAYS):
            nan_guards = sample.conditions.nan_guards != bool(attempt % 2)
            varied = sample.under(nan_guards=nan_guards)
            observation = self.tally.judge(varied, self.call(varied))
            if observation.misses or sample.size > _LARGEST_KEPT * (_REPLAYS - attempt):
                break
        self.observations.append(self.tally.measure(self.tally.count(observation)))

    def _stage(self, name: str, run: Callable[[], None], after_a_failure: bool = False) -> None:
        if self.failed and not after_a_failure:
            return
        try:
            self._watch_the_clock(name)
            run()
        except OutOfWork:
            pass  # the check has failed already
        except OutOfTime:
            self._left_out.append(self._remaining)

    def _watch_the_clock(self, remaining: str) -> None:
        """Shows progress now and then, and stops at the time limit. `remaining` is what would then be left out."""
        self._remaining = remaining
        self.call.watch_the_clock()
        if time.monotonic() - self._shown > _PROGRESS_EVERY:
            self._shown = time.monotonic()
            with self.now.uncaptured():
                print(f"conformance: still to run: {remaining}", file=sys.stderr)

    def _varied(self, sample: Sample) -> Sample:
        """Changes the memory around the tensors from call to call, in a pattern that lines up with no other."""
        number = next(self._calls)
        accepts = self.check.accepts
        strided_out = accepts.out and not accepts.contiguous_only and number % 5 >= 3
        return sample.under(nan_guards=number.bit_count() % 2 == 0, strided_out=strided_out)

    def _accepted(self, sample: Sample) -> tuple[Sample, Outputs]:
        """Calls the kernel. If it refuses an unusual form of input, the same values go in a plainer one."""
        refused = None
        while True:
            try:
                outputs = self.call(sample)
            except CallFault as fault:
                refused = next(self.check.inputs.forms(sample), None)
                if not is_refusal(fault) or refused is None or not refused.may_refuse:
                    raise
                if refused.plain:
                    sample = refused.plain()
                    continue
                outputs = ()
            if refused:
                self.tally.refused.add(refused.name)
            return sample, outputs

    def observe(self, sample: Sample) -> Observation:
        """An input that is empty, or whose shape a library does not support, gives an observation with no outputs."""
        try:
            sample, outputs = self._accepted(sample)
        except CallFault as fault:
            if not is_refusal(fault) or not self.now.steps_over(fault.what) or self.check.accepts.shapes:
                raise
            self._unsupported.append(fault)
            outputs = ()
        if not outputs or not (any(output.size for output in outputs) or self._expects_values(sample)):
            return Observation(sample, (), [])
        observation = self.tally.judge(sample, outputs)
        if observation.misses and self.call.work_left == math.inf:
            self.call.allow(_SHARE_AFTER_A_FAILURE)
        return self.call.judged(observation)

    def _expects_values(self, sample: Sample) -> bool:
        return any(math.prod(spec.shape) for spec in self.check.returns(sample))

    def _observed(self, samples: Iterable[Sample]) -> Iterator[Observation]:
        """Runs and counts the inputs of one stage."""
        before, tried = len(self._unsupported), 0
        for sample in samples:
            tried += 1
            observation = self.tally.count(self.observe(self._varied(sample)))
            if observation.outputs:
                yield observation
            del sample, observation  # before the next one is built, since both may be large
        if len(self._unsupported) - before > _MOST_UNSUPPORTED * tried:
            raise self._unsupported[before]
        self.tally.unsupported = list(dict.fromkeys(fault.sample.shape for fault in self._unsupported))

    def _until_one_fails(self, samples: Iterable[Sample]) -> None:
        failure = next((observation for observation in self._observed(samples) if observation.misses), None)
        if failure:
            self.observations.append(failure)

    def _fitted(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        return chain.from_iterable(map(self.check.inputs.fitted, samples))

    def _find_policies(self) -> None:
        policies = self.check.parts.policies
        samples = self._fitted(policies.samples()) if policies else ()
        calls = []
        try:
            for sample in samples:
                calls.append(self._accepted(sample))
        except OutOfTime:
            self._left_out.append("some of the inputs that show the policies")
        self.tally.find_policies(calls, self.now.claims.policies)
        self.call.terms = self.tally.terms
        self.observations += [self.tally.measure(self.tally.count(self.tally.judge(*call))) for call in calls]

    def _fixed(self, depth: str) -> None:
        for done, observation in enumerate(self._observed(self._fitted(self.check.inputs.fixed(depth))), 1):
            self.tally.measure(observation)
            is_large = observation.sample.size + observation.outputs[0].size > _LARGEST_KEPT
            if observation.misses or not is_large:
                self.observations.append(observation)
            # The first input is the plainest. Where each is costly, the others would add nothing to its failure.
            if observation.misses and (is_large or (done == 1 and self._is_costly)):
                return
            self._watch_the_clock(f"the fixed inputs after the first {done:,}")

    @property
    def _is_costly(self) -> bool:
        """Whether the check's work is counted, as where the reference is the user's."""
        return self.call.pricing is not None

    def _search(self, depth: str) -> None:
        def observe(sample: Sample) -> Observation:
            self._watch_the_clock("some of the random inputs")
            return self.observe(sample.under(nan_guards=sample.size % 2 == 0))

        if smallest := random_search.smallest_failure(self.tally, observe, depth):
            self.observations.append(self.tally.count(smallest))

    def _sweep(self, part: Sweep, depth: str) -> None:
        space, shapes = sweep.planned(part, self.check.accepts, depth)
        done = self._swept

        # The shape that is being tried, and the shape of its input before the kernel could refuse that.
        trying: list[Shape] = []

        def samples() -> Iterator[Sample]:
            for turn, shape in enumerate(shapes):
                left = f"{len(shapes) - turn:,} of {len(shapes):,} shapes, from {sweep.spelled_in(space, shape)} on"
                self._watch_the_clock(left)
                for sample in part.at_shape(shape, turn):
                    trying[:] = shape, sample.shape
                    yield sample
                    del sample

        try:
            for observation in self._observed(samples()):
                if observation.misses:
                    self.observations.append(observation)
                    return
                if observation.judged_anything:
                    judged = observation.sample.shape
                    done.append(trying[0] if judged == trying[1] else judged)
                del observation
        finally:
            self.tally.coverage.append(sweep.coverage(space, self.check.accepts, list(dict.fromkeys(done))))
        if depth != BRIEF and (missed := sweep.listed_values_missed(space, done)):
            self.tally.warnings.append(missed)

    def _history(self, part: Sweep, depth: str) -> None:
        accepts = self.check.accepts
        self._until_one_fails(self._timed(call_history.reused(part, accepts, depth)))
        for policy, required, samples in call_history.properties(part, accepts, depth):
            if self.failed:
                return
            try:
                self._until_one_fails(self._timed(samples))
                self.tally.properties[policy] = "yes"
            except BitsDiffer:
                self.tally.properties[policy] = "no"
                if required:
                    raise

    def _configurations(self, part: Sweep | None, depth: str) -> None:
        log = self.call.launches
        samples: Iterable[Sample] = islice(self._fitted(self.check.inputs.fixed(depth)), 1)
        if part and self._swept:
            space, _ = sweep.planned(part, self.check.accepts, self.now.sweep_depth(depth))
            shapes = configurations.telling_shapes(space, self._swept, log)
            samples = (sample for shape in shapes for sample in call_history.one_at(part, shape))
        # The built-in cases have to share the time, and on a GPU each configuration takes seconds to compile.
        self._until_one_fails(self._timed(configurations.in_turn(samples, log, self.now.is_built_in)))

    def _dry_run(self, dry_run: DryRun) -> None:
        outcome = dry_run(self.call.kernel)
        if isinstance(outcome, Failure):
            self.predicted = outcome
        elif outcome:
            self.tally.coverage.append(outcome)

    def _timed(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self._watch_the_clock("some of the repeated calls")
            yield sample

    def _exhaust(self) -> None:
        def credit(layer: str, values: int) -> None:
            self.tally.checked[layer] += values
            self._remaining = "some of the exhaustive pass"
            self.call.watch_the_clock()

        def judge(sample: Sample, outputs: Outputs | None) -> Observation:
            return self.tally.count(self.tally.judge(sample, outputs or self.call(sample)))

        if exhaust := self.check.parts.exhaust:
            call = self.call
            runner = BulkRunner(call.kernel, call.device, self.tally.terms, self.now.uncaptured, credit, judge)
            self.observations += exhaust(runner)

    def _large(self, size: str, alone: bool) -> None:
        if not alone and (self.check.accepts.shapes or not self.check.parts.large):
            return  # the coverage already says that larger sizes were not tried
        try:
            for sample, outputs in large_shapes.calls(self.call, size, alone):
                self.observations += large_shapes.judge(self.call, self.tally, sample, outputs)
                outputs.clear()
                if self.failed:
                    return
        except Unsupported as reason:
            if alone:
                raise
            self.tally.warnings.append(f"not run {LARGE_SIZES[size].replace('-', ' ')}: {reason}")

    def _witness(self, expectation: Expectation) -> None:
        """Runs the input on which an expected failure is said to show."""
        entry, result = expectation.entry.witness, self.tally.results[expectation.id]
        if entry is None:
            return
        samples = witness_samples(self.check, entry)
        if not samples:
            problem = "it needs a `sample` here"
            if entry.sample:
                problem = f"this version has no input named {entry.sample!r}; remove the witness to get a new one"
            self.tally.warnings.append(f"the witness of {expectation.id} did not run: {problem}")
            return
        result.witness = "passed"
        for sample in samples:
            observation = self.observe(replace(sample, name=f"witness of {expectation.id}"))
            if observation.misses:
                self.observations.append(self.tally.count(observation))
            if excused := self.tally.excused_by(expectation.id, observation):
                comparison, mask = excused[0]
                result.witness, result.example = "failed", comparison.example(mask)
                return
