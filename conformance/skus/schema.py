"""The format of `skus.yaml` and of users' overlays. docs/registry.md explains it."""

import re
from datetime import date
from typing import Annotated, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, model_validator

SCHEMA_VERSION = 1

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


def parse_number(text: str) -> float:
    return float.fromhex(text) if "x" in text.lower() else float(text)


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


class SkuEntry(Entry):
    description: str = ""
    capabilities: Annotated[list[Annotated[str, AfterValidator(_capability)]], _ONE_OR_MANY] = []
    aliases: Annotated[list[str], _ONE_OR_MANY] = []
    arithmetic: dict[OperandKind, str] = {}
    max_splits: int = Field(default=32, ge=1, le=1024)
    features: dict[str, Availability] = {}


class Rule(Entry):
    """What expected failures, overrides and policies share."""

    cases: Words
    when: Scope = Scope()
    reason: str = ""
    link: str = ""


class WitnessEntry(Entry):
    values: Annotated[list[Annotated[str, AfterValidator(_number)]], _ONE_OR_MANY] = []
    sample: str = ""

    @model_validator(mode="after")
    def _one_form(self) -> "WitnessEntry":
        if bool(self.values) == bool(self.sample):
            raise ValueError("a witness has either `values` or `sample`")
        return self


class ExpectedFailure(Rule):
    region: str
    evidence: Literal["measured", "reported"]
    measured_on: Annotated[list[Literal["cpu", "cuda"]], _ONE_OR_MANY] = ["cpu", "cuda"]
    witness: WitnessEntry | None = None
    review_by: Annotated[date, BeforeValidator(_iso_date)] | None = None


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


class RegistryFile(Entry):
    schema_version: Literal[1] = 1
    arithmetic: dict[str, Arithmetic] = {}
    features: dict[str, Feature] = {}
    skus: dict[str, SkuEntry] = {}
    policies: dict[str, Policy] = {}
    overrides: dict[str, Override] = {}
    expected_failures: dict[str, ExpectedFailure] = {}
    audit_policy: AuditPolicy = AuditPolicy()
