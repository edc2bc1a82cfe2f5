"""Faults drawn at random for every public check, each hidden behind one trigger. We wrote the generator.

A fault wraps a correct kernel. With `active=False` it does the same work and no harm, which makes it its own
corrected twin. benchmarks/triggered_faults.py runs many more of these than the tests do.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch

import conformance as cf
from conformance.arguments.tensors import words_of
from tests.kernels import quantisers, scaled_mm
from tests.kernels.addmm import in_float32
from tests.kernels.random_faults import pick

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def cast(x):
    return x.float().clamp(-448, 448).to(E4M3)


def mx_cast(x):
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 32))
    codes, scales = map(torch.from_numpy, cf.reference.mx_cast(padded.numpy(), "e4m3"))
    return codes[:, : x.shape[1]], scales


def quantize(x):
    return quantisers.divided(x, quantisers.maxima(x).clamp(min=1e-10) / 448)


def dequantize(data, scales):
    return (data.double() * quantisers.spread(scales.double(), data)).bfloat16()


def matmul(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def scaled(a, b, scale_a, scale_b, **options):
    left = a.double() * scaled_mm.spread(scale_a, *a.shape)
    right = b.double() * scaled_mm.spread(scale_b.t(), *b.t().shape).t()
    return (left @ right).bfloat16()


def grouped(a, b, offs):
    out = torch.zeros(len(a), b.shape[2], dtype=a.dtype)
    for group, (start, stop) in enumerate(pairwise([0, *offs.tolist()])):
        out[start:stop] = matmul(a[start:stop], b[group])
    return out


@dataclass(frozen=True)
class Subject:
    """`data` numbers the arguments that come in several layouts. The first `floats` hold floats."""

    check: Callable
    kernel: Callable
    floats: int
    data: tuple = (0,)
    options: dict = field(default_factory=dict)


SUBJECTS = {
    "check_cast": Subject(cf.check_cast, cast, 1),
    "check_mx_cast": Subject(cf.check_mx_cast, mx_cast, 1),
    "check_quantize": Subject(cf.check_quantize, quantize, 1),
    "check_dequantize": Subject(cf.check_dequantize, dequantize, 2),
    "check_matmul": Subject(cf.check_matmul, matmul, 2, (0, 1)),
    "check_addmm": Subject(cf.check_addmm, in_float32, 3, (1, 2)),
    "check_scaled_mm, rows": Subject(cf.check_scaled_mm, scaled, 4, (0, 1), {"scaling": "row"}),
    "check_scaled_mm, MX": Subject(cf.check_scaled_mm, scaled, 4, (0, 1), {"scaling": "mx", "scale_layout": "linear"}),
    "check_grouped_mm": Subject(cf.check_grouped_mm, grouped, 2, (0, 1)),
}


def spoiled(x, where):
    """A copy with the sign flipped at these places, or for e8m0, the lowest bit."""
    words = words_of(x)
    bit = 1 if x.dtype == E8M0 else 0x80 if words.dtype == torch.uint8 else torch.iinfo(words.dtype).min
    return torch.where(where, words ^ bit, words).view(x.dtype)


def changing(kernel, index, change):
    return lambda *args, **kwargs: kernel(*args[:index], change(args[index]), *args[index + 1 :], **kwargs)


def after(kernel, change):
    """`change` takes the first output and the arguments."""

    def wrapped(*args, **kwargs):
        result = kernel(*args, **kwargs)
        return (change(result[0], args), *result[1:]) if isinstance(result, tuple) else change(result, args)

    return wrapped


def value_range(rng, subject, active):
    """One operand or scale is misread in a few binades, anywhere in its type's normal range."""
    index, share, width = int(rng.integers(subject.floats)), rng.random(), pick(rng, [1, 2, 4, 8])

    def change(x):
        info = torch.finfo(x.dtype)
        low = 2.0 ** np.floor(np.log2(info.tiny) + share * (np.log2(info.max) - np.log2(info.tiny)))
        size = x.double().abs()
        return spoiled(x, (size >= low) & (size < low * 2**width) & active)

    return f"argument {index}, {width} binades from {share:.3f} of its range", changing(subject.kernel, index, change)


def position(rng, subject, active):
    """An input or the output is wrong at the end of an axis, in one lane, or far along it."""
    axis, lanes, far = pick(rng, [-1, -2]), pick(rng, [4, 16, 32, 128]), pick(rng, [64, 256, 1024, 2048])
    name, place = pick(
        rng, [("last", slice(-1, None)), ("lane", slice(rng.integers(lanes), None, lanes)), ("far", slice(far, None))]
    )

    def change(x, args=()):
        where = torch.zeros(x.shape, dtype=torch.bool)
        if x.ndim >= -axis:
            where.movedim(axis, 0)[place] = active
        return spoiled(x, where)

    index = pick(rng, [*subject.data, None])
    kernel = after(subject.kernel, change) if index is None else changing(subject.kernel, index, change)
    return f"{'output' if index is None else f'argument {index}'}, axis {axis}, {name} {place}", kernel


def layout(rng, subject, active):
    """The kernel ignores the gaps between rows, a stride of 0, or the storage offset."""
    index, ignored = pick(rng, subject.data), pick(rng, ["gaps", "a stride of 0", "the offset"])

    def change(x):
        if not active or not x.numel():
            return x
        if ignored == "the offset":
            return x.as_strided(x.shape, x.stride(), 0)
        if (0 in x.stride()) != (ignored == "a stride of 0"):
            return x
        is_transposed = x.ndim > 1 and x.stride(-2) == 1 != x.stride(-1)
        dense = torch.empty(x.mT.shape, device="meta").mT if is_transposed else torch.empty(x.shape, device="meta")
        return x.as_strided(x.shape, dense.stride(), x.storage_offset())

    return f"argument {index} ignores {ignored}", changing(subject.kernel, index, change)


def beyond(x, distance):
    """The element that lies this far past the last one."""
    last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((1,), (1,), last + distance)


def stray_access(rng, subject, active):
    """With a partial tile, the kernel reads past an input and multiplies by zero, or writes past a tensor."""
    index, tile, distance = int(rng.integers(subject.floats)), pick(rng, [8, 32, 128]), pick(rng, [1, 7, 100]) * active
    action = pick(rng, ["reads past", "writes past", "writes past its output, not"])

    def change(out, args):
        x, own = args[index], torch.empty(out.shape, dtype=out.dtype)
        own.copy_(out)
        if not (out.numel() and x.numel() and out.shape[-1] % tile):
            return own
        if action == "reads past":
            return spoiled(own, beyond(x, distance).float().isnan() & active)
        words_of(beyond(x if action == "writes past" else own, distance)).bitwise_xor_(int(active))
        return own

    return f"{action} argument {index} by {distance}, tiles of {tile}", after(subject.kernel, change)


def call_history(rng, subject, active):
    """The kernel keeps an argument or its output between calls, or needs a call to warm up at each shape."""
    index, habit, kept = int(rng.integers(subject.floats)), pick(rng, ["cache", "buffer", "warm-up"]), {}

    def cached(x):
        # It holds on to the tensor, so only a tensor that is really reused finds the stale copy.
        if not active or kept.get("source") is not x:
            kept.update(source=x, copy=x.clone())
        return kept["copy"]

    def reused(out, args):
        if not active or "out" not in kept or kept["out"].shape != out.shape:
            kept["out"] = out.clone()
        return kept["out"].copy_(out)

    def cold(out, args):
        is_first = out.shape not in kept and out.numel() > 1024
        kept[out.shape] = True
        return spoiled(out, torch.tensor(is_first and active))

    if habit == "cache":
        return f"caches argument {index}", changing(subject.kernel, index, cached)
    return habit, after(subject.kernel, reused if habit == "buffer" else cold)


TRIGGERS = {each.__name__: each for each in (value_range, position, layout, stray_access, call_history)}


def judged(seed, active=True):
    """The names of the check and the trigger, what the fault is, and the verdict with default arguments."""
    rng = np.random.default_rng(seed)
    name, trigger = pick(rng, list(SUBJECTS)), pick(rng, list(TRIGGERS))
    subject = SUBJECTS[name]
    description, kernel = TRIGGERS[trigger](rng, subject, active)
    return name, trigger, description, subject.check(kernel, raises=False, **subject.options)
