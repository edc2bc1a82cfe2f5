"""Verdicts, and the schema of the JSON report. docs/reports.md explains the fields."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Final, Literal, get_args

from pydantic import BaseModel, Field, PlainSerializer

REPORT_FORMAT: Final = "fp8-conformance-report"
REPORT_VERSION: Final = 1

Outcome = Literal["passed", "xfailed", "unsupported", "xpassed", "failed", "crashed"]
Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# How a GEMM holds its sums, from the tightest to the loosest.
Accumulation = Literal["", "float32", "partials in the output type", "fp16 accumulator"]
ACCUMULATIONS: tuple[Accumulation, ...] = get_args(Accumulation)[1:]
# An error's text or a test's name can hold bytes that were never decoded, which JSON cannot.
Text = Annotated[str, PlainSerializer(lambda text: text.encode(errors="backslashreplace").decode(), return_type=str)]
# The start of the reason of a case that the test's own xfail excused.
OWN_XFAIL = "pytest xfail: "
# The start of the reason of a test that the registry skipped.
REGISTRY_SKIP = "skipped by the registry entry "
# The name of the test that stands for those of a file that was skipped at import.
NOT_IMPORTED = "not_imported"
# A report gives its atol and rtol for a product with this M, N and K.
STATED_SIDE = 4096
# The last line of a failure. It is a comment, since it may be pasted with the program or the entry above it.
_NEXT_STEP = "# Next: fix the kernel, and run the check again."
_OR_EXPECT_IT = " If the fix has to wait, paste the entry above into your registry file."
RED = ("xpassed", "failed", "crashed")


class Environment(BaseModel):
    """Where the figures of a report came from."""

    origin: Literal["measured", "emulated"]
    sku: str
    device: str
    name: str
    capability: str | None = None
    sm_count: int | None = None
    uuid: str | None = None
    mig: bool = False
    versions: dict[str, str] = {}
    # The environment variables and the settings of torch that decide which kernel a product gets.
    settings: dict[str, Text] = {}
    notices: list[str] = []

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def title(self) -> str:
        where = "EMULATED" if self.origin == "emulated" else f"measured on {self.name} ({self.device})"
        return f"SKU {self.sku}, {where}"

    @property
    def version_line(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())


# Of a run that ended before it knew its device.
NO_DEVICE = Environment(origin="measured", sku="unknown", device="", name="no device")


class ErrorPoint(BaseModel):
    """The error of one random GEMM, and the worst-case bound, as shares of the sum of |a||b|."""

    inputs: str
    k: int
    rms: Figure
    max: Figure
    bound: Figure
    # Only in reports of version 0.1.0. No view shows them, since they were too tight for scales other than 1.
    atol: Figure | None = None
    rtol: Figure | None = None


class Tolerance(BaseModel):
    """`derived` and `overridden` are the largest absolute errors allowed; `used` is the largest share taken.

    `needed` is an (atol, rtol) with which the tensors of `assert_close` or `assert_matches` pass. `advised` is the
    pair that `conformance tolerance` gives for a GEMM's types and flags at 4096 x 4096 x 4096. `detects` is the
    smallest error that would fail if it were spread over a result, as a share of that result's size.
    """

    rule: str
    used: Figure = 0
    derived: Figure = 0
    override: str | None = None
    overridden: Figure | None = None
    override_used: Figure | None = None
    needed: tuple[Figure, Figure] | None = None
    advised: tuple[Figure, Figure] | None = None
    detects: Figure | None = None


class ExpectationResult(BaseModel):
    """An expected failure that applied to a case. `example` is one mismatch that it excused."""

    id: str
    region: str
    evidence: Literal["measured", "reported"]
    strict: bool
    excused: int = 0
    witness: Literal["failed", "passed", "none"] = "none"
    example: Text = ""
    reason: str = ""
    link: str = ""

    @staticmethod
    def of(name: str, region: str, measured: bool, strict: bool, reason: str, link: str) -> "ExpectationResult":
        evidence: Any = "measured" if measured else "reported"
        return ExpectationResult(id=name, region=region, evidence=evidence, strict=strict, reason=reason, link=link)

    @property
    def confirmed(self) -> bool:
        return self.witness == "failed" or (self.witness == "none" and self.excused > 0)


class Failure(BaseModel):
    """`regions` are those that hold every mismatch, and so could carry an expected failure.

    `extent` is the narrowest region of all, and `entry` a registry entry for it. `trigger` has the measured condition
    on each size.
    """

    diagnosis: Text
    details: Text = ""
    snippet: Text = ""
    regions: list[str] = []
    extent: str = ""
    entry: Text = ""
    trigger: dict[str, str] = {}


class Swallowed(BaseModel):
    """A check that failed in a test that did not. `raised` is False where the test asked for the verdict."""

    diagnosis: Text
    raised: bool


class CaseRecord(BaseModel):
    """`node` and `line` locate a test of the user's. `carried_from` dates a result that a later run left standing.

    `skipped_by` names the registry entry that kept the test from running.
    """

    id: Text
    outcome: Outcome
    reason: Text = ""
    checked: int = 0
    mismatched: int = 0
    layers: tuple[str, ...] = ()
    policies: dict[str, str] | None = None
    tolerance: Tolerance | None = None
    errors: tuple[ErrorPoint, ...] = ()
    expectations: tuple[ExpectationResult, ...] = ()
    failure: Failure | None = None
    warnings: tuple[Text, ...] = ()
    inputs_digest: str = ""
    outputs_digest: str = ""
    cast_map: str = ""
    accumulation: Accumulation = ""
    coverage: str = ""
    sweep_digest: str = ""  # only in reports of version 0.1.0
    node: Text = ""
    line: int = 0
    skipped_by: str = ""
    raised: tuple[str, ...] = ()
    swallowed: tuple[Swallowed, ...] = ()
    reruns: int = 0
    carried_from: str = ""
    seconds: Figure = 0

    @property
    def test(self) -> str:
        """With its project, this says which test it is."""
        return self.node or self.id

    @property
    def operation(self) -> str:
        return self.id.partition("/")[0]

    @property
    def executed(self) -> bool:
        return self.outcome != "unsupported"

    @property
    def explanation(self) -> str:
        return self.failure.diagnosis if self.failure else self.reason


class Report(BaseModel):
    """One run of pytest on one device. `problems` belong to no case.

    `project` is the same in every checkout, and `root` is pytest's root directory as seen from the report's folder.
    `paths` are where tests were looked for under it, and `selection` says how the run chose among those. If it only
    left paths out, `ignored` has them. `planned` lists the cases that it set out to run, and `awaited` those that it
    left to other shards. `order` tells which of two runs started later. `asked_for` is the device that its options
    named. `attempt` is 0 where retries cannot be told apart. `built_in_entries` are the expected failures that
    its release came with.
    """

    format: Literal["fp8-conformance-report"]
    schema_version: Literal[1]
    created: str
    depth: str
    complete: bool
    environment: Environment
    cases: list[CaseRecord]
    selection: Text = ""
    problems: list[Text] = []
    awaited: list[Text] = []
    commit: Text = ""
    ci_run: Text = ""
    job: Text = ""
    attempt: int = 0
    order: int = 0
    project: Text = ""
    root: Text = ""
    asked_for: Text = ""
    paths: list[Text] = []
    ignored: list[Text] = []
    built_in_entries: list[str] = []
    planned: list[Text] = []

    @property
    def checked_nothing(self) -> bool:
        """A report that only lists the registry's skips is as it should be: the tests that ran are not marked."""
        only_skips = bool(self.cases) and all(each.skipped_by for each in self.cases)
        return not only_skips and not any(each.executed for each in self.cases)


@dataclass(frozen=True)
class Verdict:
    """The result of a check. It is true if the check passed, and `str` gives the whole message.

    Attributes:
        passed: Whether every value was right, or covered by an expected failure.
        checked: How many values were compared.
        mismatched: How many of them were wrong.
        diagnosis: What is wrong, in words.
        witness: The smallest failing input that was found, as a `Witness`, or None.
        layers: The comparisons that were made: "codes" for a cast; "scales" and "elements" for a quantiser; "probes",
            "bound" and "statistics" for a GEMM; and the last two for any other kernel.
        policies: The allowed choices that the kernel was found to make, and whether it is "deterministic" and
            "batch_invariant".
        warnings: Anything that weakens the verdict, such as a time limit that cut the check short.
        coverage: The sizes that were tried, and those that were not.
        tolerance_used: The largest share of its limit that any comparison used. Above 1 the check fails.
        accumulation: The most precise way of summing that could have given a GEMM's results: "float32", "partials in
            the output type" or "fp16 accumulator".
    """

    passed: bool
    checked: int
    mismatched: int
    diagnosis: str
    witness: Any
    layers: tuple[str, ...]
    policies: dict[str, str]
    warnings: tuple[str, ...]
    _record: CaseRecord = field(repr=False)

    @property
    def coverage(self) -> str:
        return self._record.coverage

    @property
    def tolerance_used(self) -> float:
        tolerance = self._record.tolerance
        if tolerance is None:
            return 0.0
        return tolerance.used if tolerance.override_used is None else tolerance.override_used

    @property
    def accumulation(self) -> str:
        return self._record.accumulation

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        failure = self._record.failure
        parts = [failure.details, failure.snippet, failure.entry] if failure else [self.coverage]
        advice = (_NEXT_STEP + (_OR_EXPECT_IT if failure.entry else "")) if failure else ""
        return "\n".join(filter(None, [self.diagnosis, *parts, *self.warnings, advice]))


class Mismatch(AssertionError):
    """The `AssertionError` that a failing check raises. Its `verdict` has the details."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict
