"""Judges any kernel against the plain torch function that is its reference."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypedDict

import torch
from pydantic import Field, StrictBool, StrictInt
from typing_extensions import Unpack

from conformance.api.keywords import Amount, Device, DType, public, require_unused, run
from conformance.arguments import tensors
from conformance.core.errors import InputError
from conformance.core.formats import BF16, FP16, GEMM_FLOATS, OCP_FP8, TF32, format_of
from conformance.core.records import Verdict
from conformance.engine import driver
from conformance.engine.accepts import Accepts
from conformance.ops.derived.arguments import CallArguments, without_overlaps
from conformance.ops.derived.check import DerivedCheck, given
from conformance.ops.derived.exact_run import Formula
from conformance.ops.derived.inputs.builder import VALUES, MadeInputs
from conformance.ops.derived.inputs.calls import GivenInputs
from conformance.ops.derived.inputs.maker import Maker
from conformance.ops.derived.inputs.sizes import Size
from conformance.ops.derived.noise.precision import Freedoms
from conformance.ops.derived.outside import Outside, left_as_they_were, parameters_of
from conformance.ops.derived.task import Setup, Task
from conformance.ops.derived.tracing.results import paired, results_in
from conformance.ops.gemm.flags import Flags
from conformance.skus import context


class ReferencePrecision(TypedDict, total=False):
    """Every function that takes a reference also takes these, which say how precise the kernel must be. Each flag is
    off by default, whatever torch's own flags say. A check that calls the kernel sets those to match.

    matmul_operands: The type to which the kernel rounds the operands of its matmuls, or "tf32". For each matmul, the
        default is the least precise 16- or 32-bit type among the tensors that reach it.
    tf32: Allows float32 operands to be cut to TF32. It is the same as `matmul_operands="tf32"`.
    fast_accum: Allows an fp8 sum to stay in the tensor core's short accumulator, as `use_fast_accum=True` does.
    reduced_reduction: Allows a matmul's split-K partial sums to be rounded to 16 bits.
    fp16_accumulation: Allows an fp16 matmul to use an fp16 accumulator.
    sums: The 16-bit type in which the kernel may keep a sum over rows, such as the gradient of a weight.
    fast_math: Allows the GPU's approximate `tanh`, `sin`, `cos` and `exp2`.
    reordered: The kernel uses another algorithm than the reference, such as chunks for a loop over tokens.
    sku: The GPU whose tensor cores did the matmuls. The default is that of the result's device.
    """

    matmul_operands: DType | None
    tf32: bool
    fast_accum: bool
    reduced_reduction: bool
    fp16_accumulation: bool
    sums: DType | None
    fast_math: bool
    reordered: bool
    sku: str | None


class KernelOptions(TypedDict, total=False):
    """`check_kernel` and `assert_gradients_match` also take these.

    may_overwrite: The kernel may change inputs, or the incoming gradient, that the reference leaves alone.
    contiguous_only: True, or a list of the inputs that are never passed as views, each by its position or its name.
        "grad_outputs" stands for the incoming gradients.
    exact: The kernel, run without rounding, must compute the reference's formula. By default a difference that
        rounding hides is only a warning.
    time_limit: Seconds after which the check stops and says what it left out. By default there is no limit.
    raises: False returns a failing verdict instead of raising `Mismatch`.
    """

    may_overwrite: bool
    contiguous_only: StrictBool | Sequence[StrictInt | str]
    exact: bool
    time_limit: Amount | None
    raises: bool


class _AllOptions(ReferencePrecision, KernelOptions, total=False):
    pass


_FLAGS = ("fast_accum", "reduced_reduction", "fp16_accumulation", "fast_math", "reordered")


def freedoms_of(keywords: Mapping[str, Any]) -> Freedoms:
    operands = keywords.get("matmul_operands")
    if keywords.get("tf32"):
        require_unused("beside tf32=True, which names the operands' type", matmul_operands=operands)
        operands = TF32.name
    if operands is not None:
        is_tf32 = str(operands).lower() == TF32.name
        operands = TF32 if is_tf32 else format_of(operands, GEMM_FLOATS + OCP_FP8, "matmul_operands")
    flags = {name: keywords.get(name, False) for name in _FLAGS}
    sums = keywords.get("sums")
    return Freedoms(operands, **flags, sums=None if sums is None else format_of(sums, (BF16, FP16), "sums"))


def _setup(reference: Any, device: object, keywords: Mapping[str, Any], kernel: object = None) -> Setup:
    if not callable(reference):
        raise InputError(f"reference must be the function, not its result; got {type(reference).__name__}")
    sku = context.current().sku_for(keywords.get("sku"), device)
    freedoms, time_limit = freedoms_of(keywords), keywords.get("time_limit")
    formula = Formula(keywords.get("exact", False), math.inf if time_limit is None else time.monotonic() + time_limit)
    if freedoms.matmul_operands and freedoms.matmul_operands.narrow:
        if formula.is_required:
            raise InputError(
                "exact=True keeps a kernel's casts to fp8, so write them in the reference, not in matmul_operands"
            )
        formula.obstacle = "matmul_operands allows casts to fp8, which such a run keeps"
    return Setup(reference, sku, freedoms, Outside(reference, kernel), keywords.get("seed", 0), formula)


def task_of(reference: Any, inputs: Sequence[Any], device: object, keywords: Mapping[str, Any]) -> Task:
    """For a result that the caller already has."""
    return Task(_setup(reference, device, keywords), CallArguments.of(inputs, {}, reference), writes_are_results=False)


def _run(check: DerivedCheck, kernel: Callable[..., Any], setup: Setup, options: Mapping[str, Any]) -> Verdict:
    __tracebackhide__ = True
    freedoms = setup.freedoms
    is_tf32_allowed = (
        freedoms.matmul_operands is not None and freedoms.matmul_operands.mantissa_bits <= TF32.mantissa_bits
    )
    check.flags = Flags(freedoms.reduced_reduction, freedoms.fp16_accumulation, is_tf32_allowed)
    # A kernel may update statistics that the reference does not have.
    with torch.inference_mode(False), left_as_they_were(setup.outside.all_buffers):
        verdict = run(check, kernel, {**options, "large": "corpus", "last": check.own_inputs.for_the_exact_run})
    is_agreed = verdict.passed and not setup.formula.obstacle
    return replace(verdict, diagnosis=f"{verdict.diagnosis} {setup.formula.finding}".strip()) if is_agreed else verdict


@public(ReferencePrecision, KernelOptions)
def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    make: Callable[..., Any],
    *,
    sizes: Mapping[str, Any] | None = None,
    vary_values: bool = True,
    as_drawn: Sequence[StrictInt | str] = (),
    seed: Annotated[StrictInt, Field(ge=0, lt=1 << 32)] = 0,
    device: Device = None,
    depth: Literal["quick", "full", "exhaustive"] | None = None,
    deterministic: bool = False,
    **options: Unpack[_AllOptions],
) -> Verdict:
    """Checks any kernel against its reference function, at many sizes, with harder values, and in guarded memory.

    If an input from `make` requires a gradient, the gradients are checked too. So are those of the weights of a module,
    unless the kernel has no backward pass or the call is under `torch.no_grad()`.

    Args:
        kernel: The function under test. It may write to its inputs, as the reference does.
        reference: The plain torch function or module that computes the same from the same arguments.
        make: It gets each size as a keyword, and returns the arguments: a tuple, or a dict of keywords. It runs with
            seeded generators, and with the check's device as torch's default. It may reject a combination of sizes
            with `hypothesis.assume`.
        sizes: For each keyword of `make`, a range, or a list of any values, such as dtypes.
        vary_values: False uses the values just as `make` draws them. By default its normal and uniform draws are
            also replaced by large, tiny, shifted and uneven ones, and the ones and zeros of a module by other weights.
        as_drawn: The inputs whose values stay as `make` draws them, each by its position or its name.
        seed: Another number gives other draws, also where `make` seeds its own generator.
        device: Where to run. The default is the device of the pytest run, or else CUDA if there is one.
        depth: "full" has about 20 times the work of "quick", and reaches larger shapes. The default is the depth of
            the pytest run, or else "quick".
        deterministic: Requires the same bits from two calls on the same input.
    """
    __tracebackhide__ = True
    if not callable(make):
        raise InputError(f"make must be a function that returns the arguments, got {type(make).__name__}")
    if VALUES.name in (sizes or {}):
        raise InputError(f"{VALUES.name} names the kind of values in messages; give that size another name")
    where = context.current().device_for(device)
    named = [Size.of(name, values) for name, values in (sizes or {}).items()]
    setup = _setup(reference, where, {**options, "seed": seed}, kernel)
    is_full = (depth or context.current().depth) != "quick"
    contiguous = options.get("contiguous_only", False)
    maker = Maker(make, named, setup, where)
    inputs = MadeInputs(setup, where, contiguous, maker, vary_values, as_drawn, is_full, torch.is_grad_enabled())
    check = DerivedCheck(
        accepts=Accepts(deterministic=deterministic),
        may_overwrite=options.get("may_overwrite", False),
        is_swept=True,
        seed=seed,
        own_inputs=inputs,
    )
    return _run(check, kernel, setup, {**options, "depth": depth, "device": where, "dry_run": inputs.dry_run})


@public(ReferencePrecision, KernelOptions)
def assert_gradients_match(
    kernel: Callable[..., Any] | torch.Tensor | Sequence[torch.Tensor | None],
    reference: Callable[..., Any],
    *inputs: Any,
    grad_outputs: torch.Tensor | Sequence[torch.Tensor] | None = None,
    allow_zeros: bool = False,
    **options: Unpack[_AllOptions],
) -> Verdict:
    """Runs a kernel and its reference forward and backward, and judges the result and then every gradient.

    Gradients are taken of each input that requires one, and of each parameter of a module. No `.grad` is changed.

    Args:
        kernel: The function or module under test. With `grad_outputs` it may be the gradients instead: those of the
            inputs that require one, in order, and then those of the reference's parameters.
        reference: The plain torch function or module that computes the same.
        inputs: The arguments of both.
        grad_outputs: The incoming gradient of each result that has one. By default the check makes them, and also sends
            them transposed and expanded.
        allow_zeros: Accepts a tolerance so wide that zeros would pass too.
    """
    __tracebackhide__ = True
    arguments = without_overlaps(CallArguments.of(inputs, {}, reference))
    devices = [tensor.device for tensor in (*arguments.tensors.values(), *parameters_of(reference).values())]
    device = context.current().device_for(max(devices, key=lambda device: device.type == "cuda", default="cpu"))
    incoming = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs
    setup = _setup(reference, device, options, kernel)
    task = Task(setup, arguments, with_gradients=True, given_gradients=incoming, only_gradients=not callable(kernel))
    if not (task.leaf_names or task.parameters):
        raise InputError("no input and no parameter requires a gradient; call requires_grad_() on those to check")
    check = DerivedCheck(allow_zeros=allow_zeros, may_overwrite=options.get("may_overwrite", False))
    if callable(kernel):
        check.own_inputs = GivenInputs(setup, device, options.get("contiguous_only", False), task)
        return _run(check, kernel, setup, {**options, "device": device})
    if incoming is None:
        raise InputError("with gradients in place of the kernel, pass the grad_outputs that gave them")
    unused = {name: options.get(name) for name in ("may_overwrite", "contiguous_only", "exact", "time_limit")}
    require_unused("to gradients that are given", **unused)
    gradients = [kernel] if isinstance(kernel, torch.Tensor) else list(kernel)
    if len(gradients) != len(names := [*task.leaf_names, *task.parameters]):
        raise InputError(f"got {len(gradients)} gradients, but {len(names)} are wanted: those of {', '.join(names)}")
    for name, gradient in zip(names, gradients, strict=True):
        if gradient is not None:
            tensors.require_tensors(**{f"the gradient of {name}": gradient})
    return driver.judge_given(check, [given(task, gradients)], context.current(), device, options.get("raises", True))


@public(ReferencePrecision)
def assert_matches(
    actual: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    reference: Callable[..., Any],
    *inputs: Any,
    allow_zeros: bool = False,
    raises: bool = True,
    **precision: Unpack[ReferencePrecision],
) -> Verdict:
    """Judges the result of any kernel, with a tolerance that is derived from its reference function.

    Args:
        actual: The kernel's result: a tensor, or a tuple, list or dict of them.
        reference: The plain torch function or module that computes the same. It is called many times.
        inputs: The arguments of `reference`, as they were before the kernel ran. They are not changed.
        allow_zeros: Accepts a tolerance so wide that zeros would pass too, and a result with no finite value.
        raises: False returns a failing verdict instead of raising `Mismatch`.
    """
    __tracebackhide__ = True
    by_path = results_in(actual, "actual")
    for result in by_path.values():
        tensors.require_tensors(actual=result)
    if not any(result.numel() for result in by_path.values()):
        raise InputError("actual is empty, so nothing can be checked")
    device = next(iter(by_path.values())).device
    task = task_of(reference, inputs, device, precision)
    results, expected = paired(by_path, task.paths), task.forward.expected
    shapes = [[list(result.shape) for result in side] for side in (results, expected)]
    if shapes[0] != shapes[1]:
        raise InputError("the results' shapes are {}, but the reference's are {}".format(*shapes))
    task.require_inputs_intact(results)
    # Nothing is known of what the kernel did to its inputs, so a replay of the witness lets it write to them.
    check = DerivedCheck(allow_zeros=allow_zeros, may_overwrite=True)
    return driver.judge_given(check, [given(task, results)], context.current(), device, raises)
