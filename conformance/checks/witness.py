"""A failing input, kept as bit patterns in an .npz file together with the check that judged it."""

import hashlib
import json
import tempfile
import zipfile
from dataclasses import asdict, dataclass, fields
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from conformance import context
from conformance.cases.samples import Layout, Operand, Sample
from conformance.checks.base import Check
from conformance.checks.calling import build_arguments, split_arguments
from conformance.checks.kinds import CHECKS
from conformance.errors import InputError
from conformance.formats import format_of

WITNESS_FORMAT, WITNESS_VERSION = "fp8-conformance-witness", 1


@dataclass(frozen=True, repr=False)
class Witness:
    """`fn(*witness.args, **witness.kwargs)` repeats the failing call. `path` is where it is saved."""

    _check: Check
    _sample: Sample
    _device: str
    path: Path | None = None

    @cached_property
    def _call(self) -> tuple[list[Any], dict[str, Any]]:
        built = build_arguments(self._check, self._sample, self._device)
        return split_arguments(self._check, self._sample, {name: pair[0] for name, pair in built.items()})

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self._call[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._call[1]

    def __repr__(self) -> str:
        small = [
            f"{name}={each.values.tolist()}" for name, each in self._sample.operands.items() if each.bits.size <= 32
        ]
        return f"Witness({', '.join([str(self._sample), *small])})"

    def save(self, path: str | PathLike[str]) -> None:
        check, sample = self._check, self._sample
        header = {
            "format": WITNESS_FORMAT,
            "schema_version": WITNESS_VERSION,
            "check": check.kind,
            "options": TypeAdapter(type(check)).dump_python(check, mode="json"),
            **{each.name: getattr(sample, each.name) for each in fields(sample) if each.name != "operands"},
            "operands": {
                name: {"format": operand.fmt and operand.fmt.name, "layout": asdict(operand.layout)}
                for name, operand in sample.operands.items()
            },
        }
        arrays: dict[str, Any] = {name: operand.bits for name, operand in sample.operands.items()}
        with Path(path).open("wb") as stream:
            np.savez_compressed(stream, header=json.dumps(header), **arrays)

    @staticmethod
    def load(path: str | PathLike[str], device: str = "cpu") -> "Witness":
        try:
            with np.load(path) as archive:
                header, arrays = json.loads(str(archive["header"])), dict(archive)
            if header["format"] == WITNESS_FORMAT and header["schema_version"] > WITNESS_VERSION:
                raise InputError(f"{path}: witness schema {header['schema_version']} is newer than this release reads")
            operands = {
                name: Operand(arrays[name], each["format"] and format_of(each["format"]), Layout(**each["layout"]))
                for name, each in header["operands"].items()
            }
            sample = Sample(header["name"], operands, header["scalars"], header["kind"], header["repeats"])
            check = TypeAdapter(CHECKS[header["check"]]).validate_python(header["options"])
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path}: not a witness file, or a damaged one") from None
        return Witness(check, sample, device, Path(path))


@cache
def _scratch_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="conformance-witnesses-"))


def keep(check: Check, sample: Sample, device: str) -> Witness:
    """Saves beside the run's report, or outside pytest in a temporary folder. A full disk hides no verdict."""
    name = hashlib.sha256(sample.digest + repr(check).encode()).hexdigest()[:12]
    try:
        folder = context.current().witness_folder or _scratch_folder()
        folder.mkdir(parents=True, exist_ok=True)
        witness = Witness(check, sample, device, folder / f"{check.kind}-{name}.npz")
        witness.save(folder / f"{check.kind}-{name}.npz")
    except OSError:
        return Witness(check, sample, device)
    return witness
