"""Python source that repeats a failing call."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from conformance.core.records import Environment
from conformance.engine.call import Caller
from conformance.engine.check import Check
from conformance.engine.harness import Kernel
from conformance.engine.samples import Operand, Sample

_INLINE_LIMIT = 128


def with_source(kernel: Kernel, source: str) -> Kernel:
    """Attaches source code that binds `fn` to the same operation, for snippets to show."""
    kernel.conformance_source = source  # type: ignore[attr-defined]
    return kernel


def reproduction(
    check: Check, sample: Sample, call: Caller | None, path: Path | None, environment: Environment, expectation: str
) -> str:
    """Ready for a bug report: with the versions, and one output as it is and as it should be."""
    saved = ""
    if path:
        # The folders above the project are not those of whoever reads this.
        path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        saved = f"# conformance.replay({str(path)!r}, fn) runs fn on it again; without fn, it judges the saved result."
        if call is None:
            saved = f"# conformance.replay({str(path)!r}) judges the saved result again."
    if call is None:
        return saved
    where = " ".join(f"{environment.name}, with {environment.version_line}".split())
    lines = [
        "# To reproduce:",
        f"# on {where}",
        f'# inside `with conformance.emulate.gpu("{environment.sku}"):`' if call.launches.emulated else "",
        "import torch",
        source_of(call.kernel),
    ]
    with check.parts.settings() as statements:
        lines += statements
    arguments = check.call(sample, call.terms)
    operands = arguments.operands
    is_plain = all(each.layout.is_contiguous(each.shape) and not each.layout.offset for each in operands.values())
    if sample.size <= _INLINE_LIMIT and is_plain and not check.accepts.out and not arguments.repeating():
        lines += [f"{name} = {_literal(operand.as_stored(), call.device)}" for name, operand in operands.items()]
        lines.append(f"print({arguments.source(out=False)})")
    elif path:
        lines += ["import conformance", f"witness = conformance.Witness.load({str(path)!r}, device={call.device!r})"]
        lines += arguments.repeating() or ["print(fn(*witness.args, **witness.kwargs))"]
    return "\n".join(filter(None, [*lines, expectation and f"# {expectation}", saved]))


def source_of(kernel: Any) -> str:
    if source := getattr(kernel, "conformance_source", None):
        return str(source)
    module, name = getattr(kernel, "__module__", None), getattr(kernel, "__name__", "")
    importable = module not in (None, "__main__") and name.isidentifier()
    if importable and "<" not in getattr(kernel, "__qualname__", "<"):
        return f"{_path_to(str(module))}from {module} import {name} as fn"
    return "# fn is the kernel under test"


def _path_to(module: str) -> str:
    """A line for a module that pytest could import only because it puts a test's folder on the path."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "/")
    folder = Path(*file.parts[: -(module.count(".") + 1 + (file.stem == "__init__"))])
    if folder == Path.cwd() or not folder.is_relative_to(Path.cwd()) or "site-packages" in folder.parts:
        return ""
    return f"import sys; sys.path.insert(0, {str(folder.relative_to(Path.cwd()))!r})\n"


def _literal(operand: Operand, device: str) -> str:
    words = np.array2string(operand.bits, separator=", ", formatter={"int": hex}, max_line_width=10_000)
    integers = f"torch.tensor({words.replace(chr(10), '')}, dtype=torch.{operand.bits.dtype.name})"
    shape = "" if operand.bits.size else f".reshape({list(operand.shape)})"
    return f"{integers}{shape}.view(torch.{operand.dtype}).to({device!r})"
