"""Random torch programs, with kernels that are right by construction, other spellings, and wrong results.

A program is a chain of steps on a matrix. Each step is written once, and asks a `Style` how to spell itself.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

from conformance.ops.derived.inputs.draws import drawing
from conformance.ops.derived.inputs.values import AS_DRAWN, KINDS

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HARDER = KINDS[1:-2]


@dataclass(frozen=True)
class Style:
    """`compute` is the type of the arithmetic. `stored` is that of the program's casts, or None to leave them out."""

    compute: torch.dtype
    stored: torch.dtype | None
    spelling: int = 0
    is_reordered: bool = False

    def pick(self, *spellings):
        """In 16 bits another formula has other roundings, and so is no mere spelling."""
        return spellings[self.spelling % len(spellings) if self.compute.itemsize > 2 else 0]()

    def sum(self, h):
        return (h.flip(-1) if self.is_reordered else h).sum(-1, keepdim=True)

    def mean(self, h):
        h = h.flip(-1) if self.is_reordered else h
        return self.pick(lambda: h.mean(-1, keepdim=True), lambda: h.sum(-1, keepdim=True) / h.shape[-1])

    def largest(self, h, *spellings):
        """The places of the largest values. The reordered kernel takes the last of equal ones."""
        if self.is_reordered:
            return h.shape[-1] - 1 - spellings[-1](h.flip(-1))
        return self.pick(*(partial(spelling, h) for spelling in spellings))

    def matmul(self, a, b):
        if self.is_reordered:
            return sum(left @ right for left, right in zip(a.flip(-1).split(16, -1), b.flip(0).split(16), strict=True))
        return self.pick(lambda: a @ b, lambda: torch.einsum("mk,kn->mn", a, b), lambda: F.linear(a, b.T))


STEPS: dict[str, tuple[Callable, Callable]] = {}


def step(*shapes):
    """Registers a step, with the shapes of its own inputs: "mn" is that of the matrix, and "nn" that of a weight."""

    def register(function):
        def draw(rows, width):
            sizes = [[{"m": rows, "n": width}[axis] for axis in shape] for shape in shapes]
            return [torch.randn(size) / (width**0.5 if shape == "nn" else 1) for size, shape in zip(sizes, shapes)]  # noqa: B905

        STEPS[function.__name__] = function, draw
        return function

    return register


@step("nn")
def matmul(s, h, w):
    return s.matmul(h, w)


@step("nn", "n")
def linear(s, h, w, bias):
    return s.pick(lambda: s.matmul(h, w) + bias, lambda: torch.addmm(bias, h, w))


@step("mn", "mn")
def attention(s, h, k, v):
    return s.matmul(softmax(s, s.matmul(h, k.T) * h.shape[-1] ** -0.5), v)


@step("mn")
def residual(s, h, other):
    return s.pick(lambda: h + other, lambda: torch.stack([h, other]).sum(0), lambda: h - (-other))


@step("mn")
def gate(s, h, other):
    return s.pick(lambda: F.silu(h), lambda: h * h.sigmoid()) * other


@step()
def affine(s, h):
    return s.pick(lambda: h * 0.37 + 0.1, lambda: 0.1 + h / (1 / 0.37))


@step("mn", "mn")
def rotate(s, h, cos, sin):
    a, b = h.chunk(2, -1)
    if s.spelling % 2:
        (cos_a, cos_b), (sin_a, sin_b) = cos.chunk(2, -1), sin.chunk(2, -1)
        return torch.cat([a * cos_a - b * sin_a, b * cos_b + a * sin_b], -1)
    return h * cos + torch.cat([-b, a], -1) * sin


@step()
def gelu(s, h):
    return s.pick(lambda: F.gelu(h), lambda: h * (1 + torch.erf(h * 0.5**0.5)) / 2)


@step()
def tanh(s, h):
    return s.pick(h.tanh, lambda: 2 * (2 * h).sigmoid() - 1)


@step()
def elu(s, h):
    return s.pick(lambda: F.elu(h), lambda: torch.where(h > 0, h, h.clamp(max=0).exp() - 1))


@step("n")
def rms_norm(s, h, weight):
    squares = s.pick(h.square, lambda: h * h, lambda: h.pow(2))
    return s.pick(lambda: h * (s.mean(squares) + 1e-6).rsqrt(), lambda: h / (s.mean(squares) + 1e-6).sqrt()) * weight


@step()
def centre(s, h):
    return h - s.mean(h)


@step()
def softmax(s, h):
    def by_hand():
        weights = (h - h.amax(-1, keepdim=True).detach()).exp()
        return weights / s.sum(weights)

    return s.pick(lambda: h.softmax(-1), by_hand)


@step()
def scan(s, h):
    if not s.is_reordered:
        return s.pick(lambda: h.cumsum(-1), lambda: h.T.cumsum(0).T)
    first, second = (part.cumsum(-1) for part in h.chunk(2, -1))
    return torch.cat([first, second + first[:, -1:]], -1)


@step()
def threshold(s, h):
    return s.pick(lambda: torch.where(h > 0.3, h, 0), lambda: h.masked_fill(h <= 0.3, 0), lambda: h * (h > 0.3))


@step("mn", "mn")
def compare(s, h, a, b):
    return s.pick(lambda: torch.where(h > a, a, b), lambda: torch.where(a >= h, b, a)) + h


@step()
def relu(s, h):
    return s.pick(h.relu, lambda: h.clamp(min=0), lambda: torch.where(h > 0, h, 0))


@step()
def clamp(s, h):
    return s.pick(lambda: h.clamp(-0.7, 0.7), lambda: F.hardtanh(h, -0.7, 0.7))


@step()
def absolute(s, h):
    return s.pick(h.abs, lambda: h * h.sign())


@step("mn")
def maximum(s, h, other):
    return s.pick(lambda: torch.maximum(h, other), lambda: torch.where(h > other, h, other))


@step()
def below_the_peak(s, h):
    return h - s.pick(lambda: h.amax(-1, keepdim=True), lambda: h.max(-1, keepdim=True).values)


@step()
def cast(s, h):
    return h.to(s.stored or h.dtype).to(h.dtype)


def _quantised(s, h, top, rounding):
    """Its gradient passes straight through."""
    wide = h.detach().to(torch.promote_types(h.dtype, torch.float32))
    scale = wide.abs().amax(-1, keepdim=True).clamp(min=1e-10) / top
    scaled = s.pick(lambda: wide / scale, lambda: wide * scale.reciprocal()).clamp(-top, top)
    return (rounding(scaled) * scale).to(h.dtype) + (h - h.detach())


@step()
def to_fp8(s, h):
    return _quantised(s, h, 448, lambda x: x.float().to(torch.float8_e4m3fn).to(x.dtype))


@step()
def to_int8(s, h):
    return _quantised(s, h, 127, torch.round)


@step()
def top_k(s, h):
    places = s.largest(h, lambda h: h.topk(4).indices, lambda h: h.argsort(dim=-1, descending=True, stable=True)[:, :4])
    return torch.zeros_like(h).scatter(-1, places, h.gather(-1, places))


@step("nn")
def route(s, h, table):
    return h + table[s.largest(h, lambda h: h.topk(1).indices[:, 0], lambda h: h.argmax(-1))]


@dataclass(frozen=True)
class Program:
    """`is_wide` says whether its reference computes in float32, or in the type of its inputs."""

    seed: int
    steps: tuple[str, ...]
    dtype: torch.dtype
    is_wide: bool
    shape: tuple[int, int]
    values: str
    with_gradients: bool

    @staticmethod
    def of(seed):
        draw = random.Random(seed)
        steps = tuple(draw.choices(list(STEPS), k=draw.randint(2, 6)))
        shape = draw.choice([1, 7, 32, 48]), draw.choice([32, 64, 192])
        values = draw.choice([AS_DRAWN, draw.choice(HARDER)])
        return Program(seed, steps, draw.choice(DTYPES), draw.random() < 0.5, shape, values, draw.random() < 0.4)

    def inputs(self):
        """The matrix, which gets the harder values, and a list with the inputs of each step."""
        with drawing(self.values, [0], self.seed, "cpu"):
            drawn = [[torch.randn(self.shape)], *(STEPS[name][1](*self.shape) for name in self.steps)]
        (x,), *own = ([each.to(self.dtype).requires_grad_(self.with_gradients) for each in part] for part in drawn)
        return x, own

    def written(self, style):
        def function(x, own):
            h = x.to(style.compute)
            for name, tensors in zip(self.steps, own, strict=True):
                h = STEPS[name][0](style, h, *(tensor.to(style.compute) for tensor in tensors))
            return h.to(x.dtype)

        return function

    @property
    def style(self):
        return Style(torch.float32 if self.is_wide else self.dtype, self.dtype)

    @property
    def reference(self):
        return self.written(self.style)

    @property
    def spellings(self):
        return [self.written(replace(self.style, spelling=spelling)) for spelling in (1, 2)]

    @property
    def right_kernels(self):
        return {
            "itself": self.reference,
            "fused": self.written(Style(torch.float32, None)),
            "exact": self.written(Style(torch.float64, None)),
            "reordered": self.written(Style(torch.float32, self.dtype, is_reordered=True)),
        }


def wrong_results(right, seed):
    """Each is plainly wrong. `right` is in the kernel's type."""
    values = right.double()
    size = float(values.square().mean().sqrt())
    one_off = values.flatten().clone()
    place = random.Random(seed).randrange(len(one_off))
    one_off[place] += 4 * size + one_off[place].abs()
    # The errors of a long float32 sum are themselves many steps.
    steps = 32 if right.itemsize == 2 else 4096
    offset = steps * torch.finfo(right.dtype).eps * size
    wrong = {
        "a gain of 10%": values * 1.1,
        "one output far off": one_off.view(right.shape),
        "an offset": values + offset,
    }
    return {name: result.to(right.dtype) for name, result in wrong.items()}
