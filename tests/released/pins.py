"""What a release promises about its cases and functions. Usage: python -m tests.released.pins FOLDER"""

import hashlib
import inspect
import json
import sys
from pathlib import Path

import typer

import conformance as cf
from conformance import catalogue
from conformance.arguments import tensors
from conformance.cli import app
from conformance.skus import detection
from conformance.skus.loading import shipped_registry
from conformance.skus.support import why_unsupported
from conformance.subjects import trials
from tests.helpers import captured, run_case

# `mx-opcheck` is torch's own test, with no inputs of ours.
QUICK_CASES = [each for each in catalogue.cases().values() if each.depth == "quick" and each.operation != "mx-opcheck"]


def environment_for(case):
    """The CPU if it can run the case, else the first model that can, else None."""
    registry = shipped_registry()
    candidates = [detection.detect(registry, "cpu")]
    if case.operation in catalogue.EMULATED_OPERATIONS:
        candidates += [detection.emulated(registry, sku) for sku in ("hopper", "blackwell-rtx")]
    for environment in candidates:
        if not why_unsupported(registry, environment, case.requires, lambda name: trials.feature("cpu", name)):
            return environment
    return None


def inputs_of(case, environment):
    samples = list(captured(case, environment)[0].directed("quick"))
    digest = hashlib.sha256(b"".join(sample.digest for sample in samples)).hexdigest()[:16]
    return {"inputs_digest": digest, "samples": [sample.name for sample in samples]}


def verdict_of(case, environment):
    record = run_case(case.id, environment=environment)
    return {"inputs_digest": record.inputs_digest, "layers": list(record.layers), "policies": record.policies}


def described(value):
    """A call's argument, down to its strides and bits."""
    if not hasattr(value, "stride"):
        return repr(value)
    digest = hashlib.sha256(tensors.bits_of(value).tobytes()).hexdigest()[:16]
    return f"{value.dtype} {list(value.shape)} {list(value.stride())} {value.storage_offset()} {digest}"


def public_surface():
    """Each public function and command, with the kind and default of each parameter."""
    surface = {}
    for module in (cf, cf.emulate, cf.reference, cf.strategies):
        for name in module.__all__:
            member = getattr(module, name)
            parameters = inspect.signature(member).parameters.values() if inspect.isfunction(member) else ()
            surface[f"{module.__name__}.{name}"] = [f"{p.name} {p.kind.name} {p.default!r}" for p in parameters]
    for name, command in typer.main.get_command(app).commands.items():
        surface[f"conformance {name}"] = [f"{' '.join(p.opts + p.secondary_opts)} {p.default}" for p in command.params]
    return surface


def write_lines(path, table):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    path.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    pins = {}
    for case in QUICK_CASES:
        environment = environment_for(case)
        pins[case.id] = inputs_of(case, environment) | (verdict_of(case, environment) if environment else {})
    write_lines(Path(sys.argv[1]) / "quick-cases.json", pins)
    write_lines(Path(sys.argv[1]) / "surface.json", public_surface())
