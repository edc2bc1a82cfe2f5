"""A failing input, kept as bit patterns in an .npz file together with the check that judged it and the result."""

import hashlib
import json
import math
import re
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from conformance.core.errors import InputError
from conformance.core.formats import stored_format
from conformance.core.records import Environment
from conformance.engine.call import Arguments
from conformance.engine.check import Check, check_from, options_of
from conformance.engine.comparison import Outputs, Terms, TypedOutputs
from conformance.engine.samples import Conditions, Data, Label, Layout, Operand, Sample, Source
from conformance.reference.compiled import Array
from conformance.reference.rounding import code_dtype
from conformance.skus.expectations import Claims, Expectation
from conformance.skus.schema import ExpectedFailure, Override

WITNESS_FORMAT, WITNESS_VERSION = "fp8-conformance-witness", 5
MAX_WITNESS_BYTES = 2 << 30
# No check makes a view with a larger offset, padding or step.
_FURTHEST_VIEW = 1024
_SEARCH_DEPTH = 5
# For each earlier version, what turns its header into that of the next, and may change its arrays.
# `ops.stored_witnesses` fills this in.
UPGRADES: dict[int, Callable[[dict[str, Any], dict[str, Array]], dict[str, Any]]] = {}


@dataclass(frozen=True)
class Recording:
    """What happened on the machine that failed. `outputs` is empty if the call itself went wrong."""

    environment: Environment
    case_id: str
    claims: Claims
    diagnosis: str
    outputs: Outputs = ()

    def header(self) -> dict[str, Any]:
        expectations, override = self.claims.expectations, self.claims.override
        return {
            "environment": self.environment.model_dump(),
            "case": self.case_id,
            "expected_failures": {
                each.id: each.entry.model_dump(mode="json", exclude_defaults=True) for each in expectations
            },
            "override": override and [override[0], override[1].model_dump(mode="json", exclude_defaults=True)],
            "diagnosis": self.diagnosis,
            "outputs": len(self.outputs),
            "dtypes": self.outputs.dtypes if isinstance(self.outputs, TypedOutputs) else None,
        }

    @staticmethod
    def read(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> "Recording":
        expectations = tuple(
            Expectation(name, ExpectedFailure.model_validate(entry), measured=False, strict=False)
            for name, entry in header["expected_failures"].items()
        )
        override = header["override"] and (header["override"][0], Override.model_validate(header["override"][1]))
        outputs = [arrays[f"output {i}"] for i in range(header["outputs"])]
        return Recording(
            Environment.model_validate(header["environment"]),
            header["case"],
            Claims(expectations, override),
            header["diagnosis"],
            TypedOutputs(outputs, header["dtypes"]) if header.get("dtypes") else outputs,
        )


@dataclass(frozen=True, repr=False)
class Witness:
    """A saved failure. `fn(*witness.args, **witness.kwargs)` repeats the failing call.

    Attributes:
        args: The positional arguments of the call.
        kwargs: Its keyword arguments.
        path: The file in which it is saved.
        environment: The device and the library versions on which it failed.
        save: `witness.save(path)` writes it to a file.
        load: `Witness.load(path, device="cpu")` reads one, and puts its tensors on that device.
    """

    _check: Check
    _sample: Sample
    _device: str
    path: Path | None = None
    _recording: Recording | None = None
    _terms: Terms = field(default_factory=Terms)

    @property
    def environment(self) -> dict[str, Any] | None:
        """The device and the versions on which it failed, as in a report. None in a witness of format 1."""
        return self._recording.environment.model_dump() if self._recording else None

    @cached_property
    def _arguments(self) -> Arguments:
        return Arguments.of(self._check, self._sample, self._check.call(self._sample, self._terms), self._device)

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self._arguments.args)

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._arguments.kwargs

    def __repr__(self) -> str:
        small = [
            f"{name}={each.values.tolist()}" for name, each in self._sample.operands.items() if each.bits.size <= 32
        ]
        return f"Witness({', '.join([str(self._sample), *small])})"

    def _header(self) -> dict[str, Any]:
        sample = self._sample
        header = {
            "format": WITNESS_FORMAT,
            "schema_version": WITNESS_VERSION,
            "check": self._check.kind,
            "options": options_of(self._check),
            "policies": dict(self._terms.policies),
            "required_policies": self._terms.required,
            "name": sample.name,
            "scalars": sample.scalars,
            "axes": sample.axes,
            "labels": {name: size.name for name, size in sample.axes.items() if isinstance(size, Label)},
            "about": sample.source.data,
            "data": sample.data.value,
            "repeats": sample.repeats,
            "conditions": asdict(sample.conditions),
            "operands": {name: _operand_header(operand) for name, operand in sample.operands.items()},
        }
        if self._recording:
            header["recording"] = self._recording.header()
        return header

    def save(self, path: str | PathLike[str]) -> None:
        arrays: dict[str, Any] = {f"input {name}": each.bits for name, each in self._sample.operands.items()}
        if self._recording:
            arrays |= {f"output {i}": output for i, output in enumerate(self._recording.outputs)}
        with Path(path).open("wb") as stream:
            np.savez_compressed(stream, header=json.dumps(self._header()), **arrays)

    @staticmethod
    def load(path: str | PathLike[str], device: str = "cpu") -> "Witness":
        path = _located(Path(path))
        try:
            with zipfile.ZipFile(path) as members:
                if sum(each.file_size for each in members.infolist()) > MAX_WITNESS_BYTES:
                    raise InputError(
                        f"{path}: larger than a witness's limit of {MAX_WITNESS_BYTES >> 30} GiB, unpacked"
                    )
            with np.load(path) as archive:
                header, arrays = json.loads(str(archive["header"])), dict(archive)
            if header["format"] == WITNESS_FORMAT and header["schema_version"] > WITNESS_VERSION:
                raise InputError(f"{path}: witness schema {header['schema_version']} is newer than this release reads")
            for version in range(header["schema_version"], WITNESS_VERSION):
                header = UPGRADES[version](header, arrays)
            operands = {name: _operand(arrays[f"input {name}"], each) for name, each in header["operands"].items()}
            data, conditions = Data(header["data"]), Conditions(**header["conditions"])
            sample = Sample(header["name"], operands, header["scalars"], data, header["repeats"], conditions)
            labels = {name: Label(header["axes"][name], label) for name, label in header["labels"].items()}
            sample = replace(sample, axes=header["axes"] | labels, source=Source(header["about"]))
            check = check_from(header["check"], header["options"])
            terms = Terms(header["policies"], tuple(header["required_policies"]))
            recording = Recording.read(header["recording"], arrays) if "recording" in header else None
            _require_whole(check, sample, header)
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        except Exception:  # zip, zlib, NumPy and the header's readers each have their own errors for damage
            raise InputError(f"{path}: not a witness file, or a damaged one") from None
        return Witness(check, sample, device, Path(path), recording, terms)


def _located(path: Path) -> Path:
    """A downloaded CI artifact has other folders around it. Our names hold a digest, so the name is enough."""
    if path.exists() or not re.fullmatch(r"[a-z0-9-]+-[0-9a-f]{12}\.npz", path.name):
        return path
    return next((found for depth in range(_SEARCH_DEPTH) for found in Path().glob("*/" * depth + path.name)), path)


def _require_whole(check: Check, sample: Sample, header: Mapping[str, Any]) -> None:
    """Raises ValueError unless the arrays are those of a call that checks something."""
    for name, operand in sample.operands.items():
        if operand.bits.dtype.kind not in "iubc" or (operand.fmt and operand.bits.dtype != code_dtype(operand.fmt)):
            raise ValueError(name)
        if operand.fmt and operand.fmt.bits < 8 and (operand.bits >> operand.fmt.bits).any():
            raise ValueError(name)
        layout = operand.layout
        if not all(0 <= each <= _FURTHEST_VIEW for each in (layout.offset, layout.pad, layout.step - 1)):
            raise ValueError(name)
        reach = sum(
            (size - 1) * stride for size, stride in zip(operand.shape, layout.strides(operand.shape), strict=True)
        )
        if layout.given and (min(layout.given) < 0 or reach > MAX_WITNESS_BYTES):
            raise ValueError(name)
        if header["operands"][name].get("shape", list(operand.shape)) != list(operand.shape):
            raise ValueError(name)
    # A call that went wrong on an empty input has no outputs. Any other empty input would pass without being judged.
    call_went_wrong = header.get("recording", {}).get("outputs") == 0
    has_results = any(math.prod(spec.shape) for spec in check.returns(sample))
    if sample.size > 4 * MAX_WITNESS_BYTES or not (has_results or call_went_wrong):
        raise ValueError("nothing to check")


def _operand_header(operand: Operand) -> dict[str, Any]:
    return {"format": operand.fmt and operand.fmt.name, "shape": list(operand.shape), "layout": asdict(operand.layout)}


def _operand(bits: Array, header: Mapping[str, Any]) -> Operand:
    return Operand(bits, stored_format(header["format"]) if header["format"] else None, Layout(**header["layout"]))


@cache
def _scratch_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="conformance-witnesses-"))


def keep(witness: Witness, folder: Path | None) -> Witness:
    """Saves in `folder`, or without one in a temporary folder. A full disk hides no verdict."""
    outputs = witness._recording.outputs if witness._recording else ()
    if (
        sum(each.nbytes for each in (*outputs, *(each.bits for each in witness._sample.operands.values())))
        > MAX_WITNESS_BYTES
    ):
        return witness
    # Two GPUs that fail on one input must not overwrite each other's outputs.
    name = hashlib.sha256(witness._sample.digest + json.dumps(witness._header()).encode())
    for output in outputs:
        name.update(np.ascontiguousarray(output).data)
    try:
        folder = folder or _scratch_folder()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{witness._check.kind}-{name.hexdigest()[:12]}.npz"
        witness.save(path)
    except OSError:
        return witness
    return replace(witness, path=path)
