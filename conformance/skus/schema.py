"""The format of `skus.yaml` and of users' overlays. docs/registry.md explains it."""

import math
import re
from datetime import date
from typing import Annotated, Literal

import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    Tag,
    model_validator,
)

from conformance.core.errors import one_of
from conformance.skus import conditions
from conformance.skus.conditions import parse_number

SCHEMA_VERSION = 1
RULE_SECTIONS = ("expected_failures", "skips", "overrides", "policies")

FindingKind = Literal[
    "missing-reason",
    "missing-link",
    "missing-witness",
    "missing-review-date",
    "review-overdue",
    "overlap",
    "matches-no-case",
    "region-cannot-apply",
    "unexplained-override",
    "reported",
    "stale",
    "too-broad",
    "flaky",
    "unconfirmed",
    "uncovered-failure",
    "slack-override",
    "never-ran",
    "skipped-everywhere",
    "xfail-differs",
    "unexpected-pass",
    "incomplete-run",
    "partial-run",
    "nothing-checked",
    "missing-sku",
    "hidden-failure",
    "ignored-verdict",
    "passed-on-rerun",
    "fixed-upstream",
    "red-outcome",
    "missing-shard",
    "old-run",
    "blanket-entry",
    "distant-review",
    "matches-no-test",
    "unused-override",
    "unused-baseline-line",
    "not-in-registry",
]
OperandKind = Literal["float16", "bfloat16", "tf32", "fp8", "mxfp8", "fp4"]


def _version_range(text: str) -> str:
    """A bare version means that release."""
    text = text.strip()
    text = f"=={text}" if text[:1].isdigit() else text
    try:
        if len(SpecifierSet(text)):
            return text
    except InvalidSpecifier:
        pass
    raise ValueError(f'{text!r} is not a range; write one like ">=2.10,<2.13" or "==2.13.*"')


def _capability(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+", text):
        raise ValueError(f'{text!r} is not a compute capability; write one like "9.0"')
    return text


def _number(text: str) -> str:
    try:
        parse_number(text)
    except (ValueError, OverflowError):
        raise ValueError(f'{text!r} is not a number; write one like "1.5", "0x1.8p+0" or "nan"') from None
    return text


def _iso_date(value: object) -> date:
    try:
        return value if isinstance(value, date) else date.fromisoformat(str(value).strip())
    except ValueError:
        raise ValueError(f"{value!r} is not a date; write YYYY-MM-DD") from None


_ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Range = Annotated[str, AfterValidator(_version_range)]
Words = Annotated[list[str], _ONE_OR_MANY, Field(min_length=1)]
_AS_TEXT = BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)
Condition = Annotated[str, _AS_TEXT, AfterValidator(conditions.checked)]
# The sizes of the built-in checks. Those of `check_kernel` have the names that the user gave them.
_SIZES = ("m", "n", "k", "rows", "columns")
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)


class Arithmetic(Entry):
    """The parameters of a tensor core's block step.

    With `group_length` it is fp4's wide step, which sums that many products exactly and aligns them by their scales.
    """

    block_length: int = Field(ge=1, le=256)
    group_length: Literal[16] | None = None
    alignment_bits: int = Field(ge=1, le=48)
    result_bits: int = Field(ge=1, le=23)
    rounding: Literal["toward-zero", "nearest-even"] = "toward-zero"
    exponent_floor: int = Field(default=-133, ge=-400, le=0)
    exponent_floor_fp16: int = Field(default=-21, ge=-400, le=0)
    promotion: int | None = Field(default=None, ge=1)
    evidence: str = ""

    @property
    def summary(self) -> str:
        return f"blocks of {self.block_length}, {self.alignment_bits} alignment bits, {self.result_bits} result bits"


class Versions(Entry):
    torch: Range | None = None
    cuda: Range | None = None
    cublas: Range | None = None
    driver: Range | None = None
    torchao: Range | None = None
    fbgemm: Range | None = None
    triton: Range | None = None


class Scope(Versions):
    """Where an entry applies. Every condition that is given must hold."""

    gpu: StrictBool | None = None
    skus: Words | None = None
    capability: Range | None = None
    gpu_name: Words | None = None
    sm_count: Annotated[Range, BeforeValidator(lambda v: str(v) if type(v) is int else v)] | None = None


Availability = StrictBool | Literal["probe"] | Versions


class Feature(Entry):
    description: str = ""
    default: Availability = False


class Board(Entry):
    """One GPU of a SKU, as far as a Triton kernel can tell. It is emulated for the aliases that it `stands_for`."""

    name: str
    capability: Annotated[str, _AS_TEXT, AfterValidator(_capability)]
    multiprocessors: int = Field(ge=1)
    # The bytes that one block of threads may have.
    shared_memory: int = Field(ge=1)
    memory_gib: int = Field(ge=1)
    stands_for: Annotated[tuple[str, ...], _ONE_OR_MANY] = ()


class SkuEntry(Entry):
    description: str = ""
    usual_name: str = ""
    capabilities: Annotated[list[Annotated[str, AfterValidator(_capability)]], _ONE_OR_MANY] = []
    aliases: Annotated[list[str], _ONE_OR_MANY] = []
    arithmetic: dict[OperandKind, str] = {}
    max_splits: int = Field(default=32, ge=1, le=1024)
    # What cuBLAS is reported to do on aligned shapes with reduced-precision reduction. Only emulated runs use it.
    aligned_partials: Literal["float32", "output"] = "output"
    features: dict[str, Availability] = {}
    boards: list[Board] = []


class Rule(Entry):
    """What expected failures, overrides and policies share. `tests` holds pytest node ids."""

    cases: Words = []
    tests: Words = []
    when: Scope = Scope()
    reason: str = ""
    link: str = ""

    @model_validator(mode="after")
    def _names_something(self) -> "Rule":
        if bool(self.cases) == bool(self.tests):
            raise ValueError("an entry needs the key 'cases', or 'tests' in its place")
        return self


class WitnessEntry(Entry):
    values: Annotated[list[Annotated[str, AfterValidator(_number)]], _ONE_OR_MANY] = []
    sample: str = ""
    shape: list[Annotated[int, Field(ge=1, le=1 << 20)]] = []

    @model_validator(mode="after")
    def _one_form(self) -> "WitnessEntry":
        if sum(map(bool, (self.values, self.sample, self.shape))) != 1:
            raise ValueError("a witness has either `values` or `sample`, or else `shape`")
        return self


def inline_yaml(value: object) -> str:
    """A value as YAML on one line."""
    in_a_list: str = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf)
    return in_a_list.strip()[1:-1]


class InlineRegion(Entry):
    """Every condition that is given must hold. `magnitude` is that of the input, or of a product's right result."""

    magnitude: Condition | None = None
    shape: dict[str, Condition] = {}
    layer: str | None = None

    @model_validator(mode="after")
    def _not_empty(self) -> "InlineRegion":
        if not (self.magnitude or self.shape or self.layer):
            raise ValueError("a region written in place needs `magnitude`, `shape` or `layer`")
        return self

    def __str__(self) -> str:
        """As it is written in a file."""
        return inline_yaml(self.model_dump(exclude_defaults=True))


AnyRegion = Annotated[
    Annotated[str, Tag("name")] | Annotated[InlineRegion, Tag("in place")],
    Discriminator(lambda value: "in place" if isinstance(value, dict | InlineRegion) else "name"),
]


class ReviewedRule(Rule):
    """A rule that excuses something, and so has to be looked at again."""

    review_by: Annotated[date, BeforeValidator(_iso_date)] | None = None


class Skip(ReviewedRule):
    """The tests are not run where `when` holds."""


class ExpectedFailure(ReviewedRule):
    """With `max_error` it excuses only finite errors, up to that share of the right values."""

    region: AnyRegion = ""
    max_error: Annotated[float, Field(gt=0)] | None = None
    raises: Annotated[str, Field(pattern=r"^[A-Za-z_][\w.]*$")] = "AssertionError"
    evidence: Literal["measured", "reported"]
    measured_on: Annotated[list[Literal["cpu", "cuda"]], _ONE_OR_MANY] = ["cpu", "cuda"]
    witness: WitnessEntry | None = None

    @model_validator(mode="after")
    def _one_form(self) -> "ExpectedFailure":
        if self.tests and (self.region or self.witness or self.max_error):
            raise ValueError(
                "with `tests` there is no `region`, `max_error` or `witness`: the test itself is the witness"
            )
        if self.cases and not self.region:
            raise ValueError("with `cases` an entry needs the key 'region'")
        is_built_in = not any(pattern.startswith(("user", "*")) for pattern in self.cases)
        for name in self.region.shape if isinstance(self.region, InlineRegion) and is_built_in else ():
            one_of("size", name, _SIZES)
        if self.cases and self.raises != "AssertionError":
            raise ValueError("`raises` goes with `tests`")
        return self

    @property
    def excuses(self) -> str:
        """The region or the exception, as a report spells it."""
        return f"raises {self.raises}" if self.tests else str(self.region)


class Override(Rule):
    """Either a factor on the derived tolerance, or an atol/rtol pair in its place."""

    factor: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    atol: Amount | None = None
    rtol: Amount | None = None

    @model_validator(mode="after")
    def _one_form(self) -> "Override":
        if (self.factor is None) == (self.atol is None and self.rtol is None):
            raise ValueError("an override has either `factor`, or `atol` and `rtol`")
        return self


class Policy(Rule):
    require: dict[str, str] = Field(min_length=1)


class AuditPolicy(Entry):
    severity: dict[FindingKind, Literal["error", "warning", "ignore"]] = {}
    slack_factor: float = Field(default=10, gt=1)
    max_age_days: int = Field(default=7, ge=0)
    max_review_days: int = Field(default=730, ge=0)


class RegistryFile(Entry):
    schema_version: Literal[1] = 1
    arithmetic: dict[str, Arithmetic] = {}
    features: dict[str, Feature] = {}
    last_measured: Versions = Versions()
    skus: dict[str, SkuEntry] = {}
    policies: dict[str, Policy] = {}
    overrides: dict[str, Override] = {}
    expected_failures: dict[str, ExpectedFailure] = {}
    skips: dict[str, Skip] = {}
    audit_policy: AuditPolicy = AuditPolicy()
