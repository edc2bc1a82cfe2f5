"""Probes each of a device's GEMM paths, and holds the result against its registry entry."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch
import yaml

from conformance import emulate
from conformance.arguments.tensors import torch_dtype
from conformance.core.formats import BF16, E4M3, E8M0, FP16, FP32, Format
from conformance.core.records import Environment
from conformance.engine.call import require_live_device
from conformance.engine.harness import Kernel
from conformance.ops.gemm.flags import Flags
from conformance.reference.tiles import padded_shape
from conformance.skus.registry import Registry
from conformance.skus.schema import Arithmetic
from conformance.subjects import torch_ops
from conformance.tools.probe import Candidate, Probed, probe

_PARAMETERS = ("block_length", "alignment_bits", "result_bits", "rounding", "promotion")


class _Agreement(Enum):
    AGREES = "agrees with its entry"
    INCONCLUSIVE = "inconclusive: the adder agrees with its entry, and only the plan is unknown"
    DEPARTS = "departs from its entry, which has {entry.summary}, promotion {entry.promotion}"


@dataclass(frozen=True)
class _Path:
    kind: str
    fmt: Format
    call: Kernel
    settings: AbstractContextManager[object]


def _unit_scaled(mx: bool, a: torch.Tensor, b: torch.Tensor) -> Any:
    scales = [torch.ones((), device=a.device)] * 2
    if mx:
        sizes = [math.prod(padded_shape(rows, a.shape[1] // 32)) for rows in (a.shape[0], b.shape[1])]
        codes = [torch.full((size,), E8M0.bias, dtype=torch.uint8, device=a.device) for size in sizes]
        scales = [each.view(torch_dtype(E8M0.name)) for each in codes]
    return torch_ops.scaled_mm()(a, b, *scales, out_dtype=torch.float32, use_fast_accum=False)


def _paths(environment: Environment, known: dict[str, Arithmetic]) -> Iterator[_Path]:
    def matmul(a: torch.Tensor, b: torch.Tensor) -> Any:
        if environment.origin == "emulated":
            return emulate.mma(a, b, torch.zeros(len(a), b.shape[1]), sku=environment.sku)
        return torch.mm(a, b) if a.dtype == torch.float32 or not a.is_cuda else torch.mm(a, b, out_dtype=torch.float32)

    paths = [
        *(
            _Path(kind, fmt, matmul, Flags(False, False, True).applied(fmt))
            for kind, fmt in (("float16", FP16), ("bfloat16", BF16), ("tf32", FP32))
        ),
        _Path("fp8", E4M3, partial(_unit_scaled, False), nullcontext()),
        _Path("mxfp8", E4M3, partial(_unit_scaled, True), nullcontext()),
    ]
    yield from (path for path in paths if environment.origin == "measured" or path.kind in known)


def _parameters(source: Candidate | Arithmetic) -> dict[str, Any]:
    return {name: value for name in _PARAMETERS if (value := getattr(source, name)) is not None}


def survey(registry: Registry, environment: Environment) -> tuple[str, bool]:
    """A registry file whose comments say what was found, and whether the device departs from its entry."""
    known = {} if environment.sku == "unknown" else dict(registry.sku(environment.sku).arithmetic)
    comments, news, departs = [environment.title], {}, False
    for path in _paths(environment, known):
        try:
            with path.settings:
                found = probe(path.call, dtype=path.fmt, device=environment.device)
        except (RuntimeError, ValueError) as error:
            require_live_device(environment.device, "a probe")
            comments.append(f"{path.kind}: not probed: {str(error).partition(chr(10))[0][:120]}")
            continue
        comments += f"{path.kind}: {found}".splitlines()
        agreement = None
        if adder := known.get(path.kind):
            agreement = _agreement(found, adder)
            comments.append(f"  {agreement.value.format(entry=adder)}")
        departs |= agreement is _Agreement.DEPARTS
        if found.fits and agreement is not _Agreement.AGREES:
            news[path.kind] = _parameters(found.candidates[0]) | {"evidence": f"probed: {environment.title}"}
    text = "\n".join(f"# {line}" for line in comments)
    if not news or environment.capability is None:
        return text, departs
    sku = f"sm{environment.capability}".replace(".", "") if environment.sku == "unknown" else environment.sku
    entry: dict[str, Any] = {"arithmetic": {kind: f"{sku}-{kind}-probed" for kind in news}}
    if environment.sku == "unknown":
        features = registry.file.skus["unknown"].features
        entry = {"capabilities": [environment.capability], **entry, "features": dict(features)}
    overlay = {"arithmetic": {entry["arithmetic"][kind]: each for kind, each in news.items()}, "skus": {sku: entry}}
    return f"{text}\n{yaml.safe_dump(overlay, sort_keys=False).rstrip()}", departs


def _same_adder(found: Candidate | Arithmetic, entry: Arithmetic) -> bool:
    return all(getattr(found, name) == getattr(entry, name) for name in _PARAMETERS if name != "promotion")


def _promotes_in_time(found: Candidate, entry: Arithmetic) -> bool:
    """More frequent promotion than the entry's is only more accurate, and every verdict allows it."""
    if entry.promotion is None:
        return True
    return found.promotion is not None and found.promotion <= entry.promotion


def _agreement(found: Probed, entry: Arithmetic) -> _Agreement:
    if any(_same_adder(each, entry) and _promotes_in_time(each, entry) for each in found.candidates):
        return _Agreement.AGREES
    if any(_same_adder(each, entry) for each in found.adders):
        return _Agreement.INCONCLUSIVE
    return _Agreement.DEPARTS
