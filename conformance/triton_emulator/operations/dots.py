"""Matrix products. Each runs on the instruction that the compiler chose for it, with that GPU's adder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from conformance.core.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, TF32, Format
from conformance.reference.compiled import Array, kernel
from conformance.skus.schema import Arithmetic
from conformance.tensorcore import step, wide
from conformance.triton_emulator.frames import Frame, Step
from conformance.triton_emulator.ir import Operation
from conformance.triton_emulator.ptx import to_tf32
from conformance.triton_emulator.target import Builder, Target
from conformance.triton_emulator.values import Type, Unknown, decoded, encoded, spread, unsigned

# What a dot can become in the IR for one GPU.
INSTRUCTIONS = ("tt.dot", "tt.dot_scaled", "ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled")
# In the order of their numbers in the IR.
_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
_SCALED_FORMATS = (E4M3, E5M2, None, None, E2M1, BF16, FP16)
# These GPUs keep their fp8 adder for the instructions of their own generation.
_WITH_LOWERED_FP8 = (9, 10, 11)

# It takes stacks of matrices a, b and c as numbers, and gives c + a @ b. A stack of a or b may have just one.
Product = Callable[[Array, Array, Array], Array]


def _adder(target: Target, kind: str) -> Arithmetic:
    if kind not in target.gpu.adders:
        raise Unknown(f"a dot on {kind} tensor cores, for which the SKU {target.gpu.sku} has no arithmetic")
    return target.gpu.adders[kind]


def _on_tensor_cores(adder: Arithmetic, formats: Sequence[Format], out: Format, a: Array, b: Array, c: Array) -> Array:
    return step.chain_each(step.Factor.of(a, formats[0]), step.Factor.of(b, formats[1]), c, adder, out)


def _one_by_one(product: Product, a: Array, b: Array, c: Array) -> Array:
    return np.stack([product(a[at % len(a)], b[at % len(b)], c[at]) for at in range(len(c))])


@kernel
def _multiply_add(a: Array, b: Array, c: Array) -> None:
    for at in range(len(c)):
        left, right = a[at % len(a)], b[at % len(b)]
        for i in range(len(left)):
            sums = c[at, i]
            for k in range(len(right)):
                factor, row = np.float64(left[i, k]), right[k]
                for j in range(len(sums)):
                    sums[j] = factor * row[j] + sums[j]


def _in_float32(a: Array, b: Array, c: Array) -> Array:
    """Without tensor cores, a dot is a loop of fused multiply-adds."""
    a, b, c = (np.array(x, np.float32, order="C") for x in (a, b, c))
    _multiply_add(a, b, c)
    return c


def _exactly(a: Array, b: Array, c: Array) -> Array:
    products = a.astype(np.float64) @ b.astype(np.float64)
    return np.asarray(c + (products if c.dtype.kind == "f" else products.astype(np.int64).astype(c.dtype)))


def _promoted(product: Product, terms: int, a: Array, b: Array, c: Array) -> Array:
    """Hopper adds so many terms on the tensor cores, and then adds their sum to c in float32."""
    for start in range(0, a.shape[-1], terms):
        part = product(a[..., start : start + terms], b[:, start : start + terms], np.zeros_like(c))
        c = c + part.astype(np.float32)
    return c


def _in_parts(product: Product, leading: Callable[[Array], Array], count: int, a: Array, b: Array, c: Array) -> Array:
    """Splits each float32 operand into parts of a narrower type, and adds their larger products, the smallest first."""
    parts: list[list[Array]] = [[], []]
    for x, own in zip((a, b), parts, strict=True):
        for _ in range(count):
            own.append(leading(x))
            x = x - own[-1]
    total = np.zeros_like(c)
    for order in range(count - 1, 0, -1):
        for place in range(order + 1):
            total = product(parts[0][order - place], parts[1][place], total)
    # The remainder of an Inf is NaN, which must not hide that Inf.
    total = product(parts[0][0], parts[1][0], np.nan_to_num(total, nan=0, posinf=np.inf, neginf=-np.inf))
    return np.asarray(total.astype(np.float32) + c)


def _as(fmt: Format, x: Array) -> Array:
    return decoded(encoded(x, fmt), fmt)


def _of_float32(operation: Operation, target: Target) -> Product:
    precision = _PRECISIONS[operation.integer("inputPrecision", _PRECISIONS.index("ieee"))]
    if precision == "ieee" or (precision == "tf32" and _instruction_for(operation, target) is None):
        return _in_float32
    if precision.startswith("bf16"):
        product = partial(_on_tensor_cores, _adder(target, "bfloat16"), (BF16, BF16), FP32)
        return partial(_in_parts, product, partial(_as, BF16), 2 if precision == "bf16x3" else 3)

    def in_tf32(a: Array, b: Array, c: Array) -> Array:
        """Triton does not round the operands, so the tensor cores drop their last bits."""
        return _on_tensor_cores(_adder(target, "tf32"), (TF32, TF32), FP32, to_tf32(a, "rz"), to_tf32(b, "rz"), c)

    return partial(_in_parts, in_tf32, partial(to_tf32, mode="rna"), 2) if precision == "tf32x3" else in_tf32


def _instruction_for(operation: Operation, target: Target) -> Operation | None:
    """None if the dot does not run on tensor cores."""
    if operation.calls not in target.instructions:
        raise Unknown("a dot whose instruction cannot be found in the compiler's output")
    instruction = target.instructions[operation.calls]
    is_plain = instruction.name == "tt.dot" and "mma" not in instruction.signature.rpartition(" -> ")[2]
    return None if is_plain else instruction


def _product(operation: Operation, target: Target) -> Product:
    left, right, out = operation.operand_types
    if not (left.fmt and right.fmt and out.fmt) or out.element == "f64":
        return _exactly
    if left.fmt == FP32:
        return _of_float32(operation, target)
    if (instruction := _instruction_for(operation, target)) is None:
        return _in_float32
    used = instruction.operand_types[0].fmt or left.fmt
    if not used.narrow:
        return partial(_on_tensor_cores, _adder(target, used.name), (used, used), out.fmt)
    if instruction.name == "tt.dot" and target.gpu.capability[0] in _WITH_LOWERED_FP8:
        return partial(_one_by_one, partial(step.lowered_chain, fp16=_adder(target, "float16"), accumulator=out.fmt))
    adder = _adder(target, "fp8")
    product = partial(_on_tensor_cores, adder, (left.fmt, right.fmt), out.fmt)
    terms = instruction.integer("maxNumImpreciseAcc")
    if instruction.name == "ttng.warp_group_dot" and out.fmt == FP32 and terms <= left.shape[-1]:
        return partial(_promoted, product, max(terms, adder.block_length))
    return product


def _stacked(frame: Frame, x: Array, kind: Type, is_shared: bool = True) -> Array:
    """As a stack of matrices. If it `is_shared`, one matrix may serve all the programs."""
    whole = spread(x, kind.shape, 0 if is_shared and len(kind.shape) == 2 else len(frame.ids))
    return whole.reshape(-1, *kind.shape[-2:])


def _result(frame: Frame, sums: Array, out: Type) -> Array:
    return (encoded(sums, out.fmt) if out.fmt else sums).reshape(len(frame.ids), *out.shape)


def _dot(operation: Operation, target: Target) -> Step:
    (left, right, out), product = operation.operand_types, _product(operation, target)

    def run(frame: Frame, a: Array, b: Array, c: Array) -> Array:
        if frame.launch.memory.is_dry:
            return c
        a, b = _stacked(frame, decoded(a, left.fmt), left), _stacked(frame, decoded(b, right.fmt), right)
        return _result(frame, product(a, b, _stacked(frame, decoded(c, out.fmt), out, is_shared=False)), out)

    return run


@dataclass(frozen=True)
class _Scaled:
    """One operand of a scaled dot, as a stack of matrices with K last. `scales` has one for each element."""

    values: Array
    fmt: Format
    scales: Array
    scale_format: Format

    def factor(self, is_right: bool) -> step.Factor:
        values, scales = (x.swapaxes(1, 2) if is_right else x for x in (self.values, self.scales))
        return step.Factor.of(values, self.fmt, np.ascontiguousarray(scales, np.float64))

    def groups(self, at: int) -> wide.Groups:
        values, scales = self.values[at], self.scales[at, :, :: wide.GROUP].astype(np.float64)
        return wide.Groups(values.reshape(len(values), -1, wide.GROUP), scales, self.scale_format)


def _scaled_operand(frame: Frame, operation: Operation, operands: Sequence[Array], side: int) -> _Scaled:
    fmt = _SCALED_FORMATS[operation.integer(("a_elem_type", "b_elem_type")[side])]
    if fmt is None:
        raise Unknown("a scaled dot of fp6")
    codes = _stacked(frame, unsigned(operands[side]), operation.operand_types[side], is_shared=False)
    codes = codes.swapaxes(1, 2) if side else codes
    if fmt == E2M1:
        axis = 1 if operation.attribute(("lhs_k_pack", "rhs_k_pack")[side]) == "false" else 2
        shape = [length * (2 if place == axis else 1) for place, length in enumerate(codes.shape)]
        codes = np.stack([codes & 15, codes >> 4], axis + 1).reshape(shape)
    is_exact = operation.operand_types[side].element == "f64"
    values, has_scales = (
        codes.view(np.float64) if is_exact else decoded(codes, fmt),
        operation.integers("operandSegmentSizes")[3:],
    )
    if not has_scales[side]:
        return _Scaled(values, fmt, np.ones_like(values), E8M0)
    place = 3 + sum(has_scales[:side])
    kind = operation.operand_types[place]
    scales = decoded(_stacked(frame, unsigned(operands[place]), kind, is_shared=False), kind.fmt or E8M0)
    return _Scaled(values, fmt, scales.repeat(values.shape[-1] // scales.shape[-1], -1), kind.fmt or E8M0)


def _scaled_dot(operation: Operation, target: Target) -> Step:
    instruction, out = _instruction_for(operation, target), operation.result_type

    def sums(left: _Scaled, right: _Scaled, c: Array) -> Array:
        if out.element == "f64":
            a, b = (each.values.astype(np.float64) * each.scales for each in (left, right))
            return _exactly(a, b.swapaxes(1, 2), c)
        if instruction is None or not instruction.name.endswith("_scaled"):
            # With no instruction for it, the operands are scaled in a 16-bit type.
            fmt = FP16 if FP16 in (left.fmt, right.fmt) else BF16
            a, b = (_as(fmt, each.values * _as(fmt, each.scales)) for each in (left, right))
            product = partial(_on_tensor_cores, _adder(target, fmt.name), (fmt, fmt), FP32)
            return (product if instruction else _in_float32)(a, b.swapaxes(1, 2), c)
        if left.fmt == right.fmt == E2M1:
            adder = _adder(target, "fp4")
            return np.stack([wide.wide_chain(left.groups(at), right.groups(at), c[at], adder) for at in range(len(c))])
        return step.chain_each(left.factor(False), right.factor(True), c, _adder(target, "mxfp8"))

    def run(frame: Frame, *operands: Array) -> Array:
        if frame.launch.memory.is_dry:
            return operands[2]
        left, right = (_scaled_operand(frame, operation, operands, side) for side in (0, 1))
        return _result(frame, sums(left, right, _stacked(frame, operands[2], out, is_shared=False)), out)

    return run


BUILDERS: dict[str, Builder] = {"tt.dot": _dot, "tt.dot_scaled": _scaled_dot}
