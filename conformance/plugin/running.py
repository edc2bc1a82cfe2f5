"""The side of the plugin that runs `sku` tests. Under xdist it lives in each worker."""

import faulthandler
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from filelock import FileLock

from conformance.catalogue import EMULATED_OPERATIONS, USER_PREFIX, Case, runs_in_the_emulator
from conformance.core.errors import DeviceLost, InputError, Unsupported
from conformance.core.records import CaseRecord, Environment
from conformance.engine.call import require_live_device
from conformance.plugin.attempts import Attempts
from conformance.plugin.emulating import CANNOT_EMULATE
from conformance.plugin.messages import SHARED_PREFIX, Message, Refusal, report_folder
from conformance.plugin.naming import NAMED, case_of, left_to_other_shards, registry_of
from conformance.reporting.terminal import header_lines
from conformance.skus import context, detection
from conformance.skus.expectations import skip_for
from conformance.skus.support import why_unsupported
from conformance.subjects import trials
from conformance.subjects.shared_trials import SharedTrials

_STDERR = 2
_CASE = pytest.StashKey[Case]()
_ATTEMPTS = pytest.StashKey[Attempts]()


@contextmanager
def _watchdog(seconds: float | None) -> Iterator[None]:
    """Ends a process that hangs while it holds the GIL, which no Python thread can do."""
    if seconds is None:
        yield
        return
    faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.options = config, config.option
        self.refusal: Refusal | None = None
        self.selected, self.sku_run, self.device_lost = 0, False, False
        self._planned: list[str] = []
        self._untold: list[str] = []
        self.environment = Environment(origin="measured", sku="cpu", device="cpu", name="")
        try:
            self.registry = registry_of(config)
            self._find_environment()
        except InputError as error:
            self._refuse(str(error), pytest.ExitCode.USAGE_ERROR)

    def _find_environment(self) -> None:
        options = self.options
        if options.sku_emulate and options.sku_device not in (None, "cpu"):
            raise InputError("an emulated run is on the CPU; drop the device")
        if options.sku_emulate:
            self.environment = detection.emulated(self.registry, options.sku_emulate)
        else:
            self.environment = detection.detect(self.registry, options.sku_device)
        unusable = [notice for notice in self.environment.notices if detection.UNUSABLE_GPU in notice]
        hides_the_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if unusable and not (options.sku_device or options.sku_require or hides_the_gpus):
            advice = "Mend the driver or torch's build, or ask for the CPU with --sku-device=cpu"
            self._refuse(f"{unusable[0].partition(', so')[0]}. {advice}", pytest.ExitCode.TESTS_FAILED)
        if options.sku_require:
            wanted = [self.registry.sku_id(name) for name in options.sku_require.split(",")]
            if self.environment.sku not in wanted or options.sku_emulate:
                found = "; ".join([self.environment.title, *self.environment.notices])
                self._refuse(
                    f"SKU {' or '.join(wanted)} is required, but this is {found}", pytest.ExitCode.TESTS_FAILED
                )

    def _refuse(self, reason: str, status: pytest.ExitCode) -> None:
        """A worker cannot end the run cleanly, so it skips its tests and tells the controller why."""
        if hasattr(self.config, "workerinput"):
            self.refusal = Refusal(reason=reason, status=int(status))
        elif status == pytest.ExitCode.USAGE_ERROR:
            raise pytest.UsageError(reason)
        else:
            pytest.exit(reason, status)

    def skips(self, node: str) -> bool:
        return not self.refusal and any(skip_for(self.registry, self.environment, "", node))

    def _case_of(self, item: pytest.Item) -> Case | None:
        try:
            return case_of(item)
        except InputError as error:
            self._refuse(str(error), pytest.ExitCode.USAGE_ERROR)
            return Case(USER_PREFIX)

    def _is_part_of_the_run(self, case: Case) -> bool:
        """Built-in cases beyond the depth, or without a model in an emulated run, are not."""
        has_model = case.operation in EMULATED_OPERATIONS and not case.compiled
        emulable = (has_model or runs_in_the_emulator(case.id)) and case.size == "corpus"
        return case.runs_at(self.options.sku_depth) and (emulable or not self.options.sku_emulate)

    def select(self, items: list[pytest.Item], collected: list[pytest.Item]) -> None:
        """`items` are what pytest and other plugins have kept of all the tests that were `collected`."""
        nodes = {item.nodeid for item in items}
        others = left_to_other_shards(self.config, [item for item in collected if item.nodeid not in nodes])
        self._untold = [case.id for case in map(self._case_of, others) if case and self._is_part_of_the_run(case)]
        kept: list[pytest.Item] = []
        dropped: list[pytest.Item] = []
        for item in items:
            if case := self._case_of(item):
                item.stash[_CASE] = case
            (kept if not case or self._is_part_of_the_run(case) else dropped).append(item)
        if dropped:
            self.config.hook.pytest_deselected(items=dropped)
        items[:] = kept
        ids = Counter(item.stash[_CASE].id for item in items if _CASE in item.stash)
        if repeated := [case_id for case_id, count in ids.items() if count > 1]:
            self._refuse(
                f"several tests have the case id {repeated[0]}; give each its own `case`", pytest.ExitCode.USAGE_ERROR
            )
        self.selected, self._planned = len(ids), list(ids)
        if self._shared_file:
            planned = [item.stash[_CASE] for item in items if _CASE in item.stash]
            trials.shared = SharedTrials(self._shared_file, partial(self._make_trials, planned))
        marked = [item for item in items if _CASE in item.stash and NAMED not in item.stash]
        self.sku_run = len(marked) == len(items) or "sku" in self.options.markexpr

    @property
    def _shared_file(self) -> Path | None:
        """Where the workers of one run leave word for each other. The controller deletes it."""
        run = getattr(self.config, "workerinput", {}).get("testrunuid")
        return (
            report_folder(self.config) / f"{SHARED_PREFIX}{run}" if run and self.environment.device != "cpu" else None
        )

    def _make_trials(self, cases: list[Case]) -> None:
        for case in cases:
            with suppress(InputError):  # the case itself will say so
                self._why_unsupported(case, trials.feature_in_a_child)

    @contextmanager
    def _room_for(self, case: Case) -> Iterator[None]:
        """Only one worker at a time runs a case that takes most of the GPU's memory."""
        if not (self._shared_file and case.is_large):
            yield
            return
        self._shared_file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self._shared_file}-large.lock"):
            yield
            with suppress(RuntimeError):  # the device is lost, which the case has reported
                torch.cuda.empty_cache()

    def pytest_report_collectionfinish(self) -> list[str]:
        return header_lines(self.environment, self.options.sku_depth) if self.selected else []

    # It comes first, so that the wait for a large case's turn does not count towards its timeout.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if _CASE not in item.stash:
            return (yield)
        # Before any fixture, which may kill the process. pytest shows nothing for a setup that passed.
        begun = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "setup")
        item.ihook.pytest_runtest_logreport(report=self._with_message(item, begun, None))
        if self.refusal:
            return (yield)
        case, folder = item.stash[_CASE], report_folder(self.config) / "witnesses"
        node = item.nodeid if case.operation == "user" else ""
        now = context.Context(
            self.registry, self.environment, case.id, self.options.sku_depth, folder, self._uncaptured, node=node
        )
        expects_mismatch = any(mark.kwargs.get("expects_mismatch") for mark in item.iter_markers("sku"))
        item.stash[_ATTEMPTS] = Attempts(item, now, expects_mismatch)
        with self._room_for(case), context.activated(now), _watchdog(self.options.sku_exit_after):
            result = yield
        if self.device_lost and hasattr(self.config, "workerinput"):
            os._exit(1)  # only a new process gets a working device, and xdist starts one
        if self.device_lost:
            item.session.shouldfail = "the device is lost; with `pytest -n 1` the later tests get a fresh process"
        return result

    def _uncaptured(self) -> AbstractContextManager[object]:
        capture: Any = self.config.pluginmanager.get_plugin("capturemanager")
        return capture.global_and_fixture_disabled() if capture else nullcontext()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _CASE in item.stash and self.refusal:
            pytest.skip("the run was refused")
        if _ATTEMPTS in item.stash:
            item.stash[_ATTEMPTS].begin()
            if item.stash[_CASE].operation == "user":
                self._require_support(item.stash[_CASE])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if _ATTEMPTS not in item.stash:
            return (yield)
        if item.stash[_CASE].operation != "user":
            self._require_support(item.stash[_CASE])
        item.stash[_ATTEMPTS].inside_the_call = True
        try:
            return (yield)
        except Unsupported as reason:
            pytest.skip(str(reason))
        finally:
            item.stash[_ATTEMPTS].inside_the_call = False

    def _why_unsupported(self, case: Case, trial: Callable[[str, str], str | None]) -> str | None:
        device = self.environment.device
        requires = case.requires
        if self.environment.origin == "emulated" and runs_in_the_emulator(case.id):
            if CANNOT_EMULATE in self.config.stash:
                return self.config.stash[CANNOT_EMULATE]
            requires = tuple(name for name in requires if name != "cuda")
        reason = why_unsupported(self.registry, self.environment, requires, partial(trial, device))
        if not reason and case.trial and device != "cpu":
            return trials.scaled_mm_variant(device, case.params, case.operation)
        return reason

    def _require_support(self, case: Case) -> None:
        __tracebackhide__ = True
        if reason := self._why_unsupported(case, trials.feature):
            pytest.skip(reason)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _ATTEMPTS not in item.stash:
            return report
        attempts, error = item.stash[_ATTEMPTS], call.excinfo.value if call.excinfo else None
        if error and not isinstance(error, DeviceLost):
            try:
                require_live_device(self.environment.device, item.stash[_CASE].id)
            except DeviceLost as lost:
                error = lost
        self.device_lost |= isinstance(error, DeviceLost)
        attempts.take(report, error)
        # Until its teardown is over, the case stands as crashed.
        return self._with_message(item, report, attempts.record) if call.when == "teardown" else report

    def _with_message(
        self, item: pytest.Item, report: pytest.TestReport, record: CaseRecord | None
    ) -> pytest.TestReport:
        ran_on = list(item.stash[_ATTEMPTS].now.ran_on.values()) if record else []
        case = item.stash[_CASE]
        message = Message(
            case_id=case.id,
            node=item.nodeid if case.operation == "user" else "",
            environment=ran_on[0] if len(ran_on) == 1 else self.environment,
            selected=self.selected,
            sku_run=self.sku_run,
            refusal=self.refusal,
            record=record,
            planned=self._planned,
            left_to_other_shards=self._untold,
        )
        self._planned, self._untold = [], []
        report.conformance = message.model_dump_json()  # type: ignore[attr-defined]
        return report
