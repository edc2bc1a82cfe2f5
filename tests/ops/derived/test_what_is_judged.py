"""All that a reference returns, writes or differentiates is judged, however it reaches the reference."""

import copy
import pickle
import threading
from collections import namedtuple
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import conformance as cf
from tests.helpers import needs_torch

pytestmark = pytest.mark.usefixtures("known_causes_only")
check = partial(cf.check_kernel, raises=False, vary_values=False, contiguous_only=True)
gradients = partial(cf.assert_gradients_match, raises=False, contiguous_only=True)


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def scaled(x, weight, gain=1.0):
    """With a gradient of the weight that is `gain` times the right one."""
    return x * (weight * gain - weight.detach() * (gain - 1))


class Scale(torch.nn.Module):
    def __init__(self, gain=1.0, name="weight"):
        super().__init__()
        self.gain, self.name = gain, name
        self.register_parameter(name, torch.nn.Parameter(values(16)))

    def forward(self, x):
        return scaled(x, getattr(self, self.name), self.gain)


def by_closure(gain):
    weight = values(16).requires_grad_()
    return lambda x: scaled(x, weight, gain), lambda x: x * weight


def by_a_computed_tensor(gain):
    weight = values(16).requires_grad_() * 2
    return lambda x: scaled(x, weight, gain), lambda x: x * weight


def behind_lambdas(gain):
    fused, plain = Scale(gain, "gamma"), Scale()
    return lambda x: fused(x), lambda x: plain(x)


def in_one_object(gain):
    both = SimpleNamespace(fused=Scale(gain), plain=Scale())
    return lambda x: both.fused(x), lambda x: both.plain(x)


def in_the_same_memory(gain):
    fused, plain = Scale(gain), Scale()
    fused.weight.data = plain.weight.data
    return fused, plain


@pytest.mark.parametrize("pair", [by_closure, by_a_computed_tensor, behind_lambdas, in_one_object, in_the_same_memory])
def test_the_gradient_of_a_weight_that_is_no_argument(pair):
    x = values(4, 16).requires_grad_()
    assert gradients(*pair(1.0), x) and "The gradient of" in gradients(*pair(2.0), x).diagnosis
    assert check(*pair(1.0), partial(values, 4, 16)) and not check(*pair(2.0), partial(values, 4, 16))


def test_a_weight_with_no_counterpart_is_refused():
    weight, x = values(16).requires_grad_(), values(4, 16).requires_grad_()
    numbers = weight.tolist()
    with pytest.raises(cf.InputError, match=r"differentiates weight.*Pass it to both as an argument"):
        gradients(lambda x: x * torch.tensor(numbers), lambda x: x * weight, x)
    assert "weight is missing" in gradients(lambda x: x * weight.detach(), lambda x: x * weight, x).diagnosis


def test_a_kernel_for_inference_is_not_asked_for_gradients():
    plain, make = Scale(), partial(values, 4, 16)
    verdict = check(lambda x: torch.mul(x, plain.weight, out=torch.empty_like(x)), plain, make)
    assert verdict and "no backward pass: the gradients of weight" in verdict.coverage
    with torch.no_grad():
        assert check(Scale(gain=2.0), plain, make)


def test_a_module_from_make_has_its_gradients_judged():
    def verdict(gain):
        return check(lambda x, m: scaled(x, m.weight, gain), lambda x, m: m(x), lambda: (values(4, 16), Scale()))

    assert verdict(1.0) and "gradient of m.weight" in verdict(2.0).diagnosis


@dataclass(slots=True)
class Cache:
    k: torch.Tensor
    length: int = 0
    lock: object = field(default_factory=threading.Lock)


def in_a_module(k):
    module = torch.nn.Module()
    module.register_buffer("k", k)
    return module


@pytest.mark.parametrize("holder", [Cache, SimpleNamespace, namedtuple("Pair", "k"), in_a_module])
def test_a_write_inside_an_object_is_a_result_and_any_other_is_a_fault(holder):
    def store(x, cache):
        cache.k.copy_(x)
        return x * 2

    def double(x, cache):
        return x * 2

    def make():
        return values(4, 16), holder(k=torch.zeros(4, 16))

    assert check(store, store, make)
    assert "cache.k as it was. If it is only scratch, clone it" in check(double, store, make).diagnosis
    assert "changed its input cache.k" in check(store, double, make).diagnosis


def test_what_the_reference_assigns_is_a_result():
    def append(x, cache, rows=slice(None), counted=0):
        cache.k = torch.cat([cache.k, x[rows]])
        cache.length += len(x) + counted
        return x * 2

    verdict = partial(check, reference=append, make=lambda: (values(4, 16), Cache(values(2, 16), 2)))
    assert verdict(append)
    assert "cache.k is wrong" in verdict(partial(append, rows=[1, 0, 2, 3])).diagnosis
    assert "is 7 in place of 6" in verdict(partial(append, counted=1)).diagnosis


class Averaging(torch.nn.Module):
    def __init__(self, share):
        super().__init__()
        self.share = share
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        self.mean = self.mean.lerp(x.mean(0), self.share)
        return x * 2


@pytest.mark.parametrize("module", [Averaging, lambda share: torch.nn.BatchNorm1d(16, momentum=share)])
def test_the_statistics_of_a_module_are_judged_and_left_as_they_were(module):
    right, wrong, reference = module(0.1), module(0.9), module(0.1)
    before, make = copy.deepcopy(reference.state_dict()), partial(torch.randn, 8, 16)
    assert check(right, reference, make, vary_values=True)
    verdict = check(wrong, reference, make)
    assert "mean is wrong" in verdict.diagnosis
    assert cf.replay(verdict.witness.path, right) and not cf.replay(verdict.witness.path, wrong, raises=False)
    for each in (right, wrong, reference):
        torch.testing.assert_close(each.state_dict(), before, rtol=0, atol=0)


def test_a_write_with_no_counterpart_is_refused_but_a_norm_in_eval_mode_writes_nothing():
    norm, make = torch.nn.BatchNorm1d(16), partial(values, 8, 16)
    with pytest.raises(cf.InputError, match="writes running_mean"):
        check(lambda x: F.batch_norm(x, None, None, training=True), norm, make)
    assert check(lambda x: x / (1 + 1e-5) ** 0.5, norm.eval(), make)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64])
def test_all_64_bits_of_an_integer_count(dtype):
    def reference(x):
        return ((x << 58) + x).view(dtype)

    def kernel(x):
        return (x << 58 | x & ~1).view(dtype)

    x = torch.arange(1, 9)
    assert cf.assert_matches(reference(x), reference, x)
    verdict = check(kernel, reference, x.clone)
    assert f"is {1 << 58} in place of {(1 << 58) + 1}" in verdict.diagnosis
    assert not cf.replay(verdict.witness.path, kernel, raises=False) and cf.replay(verdict.witness.path, reference)


def test_an_empty_result_and_a_full_one_differ_either_way():
    def with_none(x):
        return x * 2, x[:0]

    make = partial(values, 4, 16)
    assert check(with_none, with_none, make)
    assert "[4, 16], not [0, 16]" in check(lambda x: (x * 2, x), with_none, make).diagnosis
    sizes = {"n": [1, 4]}
    verdict = check(lambda x: x[: len(x) % 4] * 2, lambda x: x * 2, lambda n: values(n, 16), sizes=sizes)
    assert "[0, 16], not [4, 16]" in verdict.diagnosis


def test_a_result_that_the_reference_never_writes_is_no_pass():
    def reference(x):
        return x * 2, torch.empty(3)

    x = values(4, 16)
    for verdict in (check(reference, reference, x.clone), cf.assert_matches(reference(x), reference, x, raises=False)):
        assert "No output of result 1 could be checked" in verdict.diagnosis


class Lazy(torch.Tensor):
    """Its memory holds zeros, and any use gives the right values."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*(getattr(arg, "right", arg) for arg in args), **(kwargs or {}))

    @staticmethod
    def of(right):
        lazy = torch.zeros_like(right).as_subclass(Lazy)
        lazy.right = right
        return lazy


def test_a_result_is_what_its_memory_holds():
    x = values(4, 16)
    assert not check(lambda x: Lazy.of(x.tanh()), torch.tanh, x.clone)
    assert not cf.assert_matches(Lazy.of(x.tanh()), torch.tanh, x, raises=False)
    assert not cf.check_cast(lambda x: Lazy.of(x.to(torch.float8_e5m2)), target="e5m2", raises=False)


@pytest.mark.slow
@needs_torch("2.11")
def test_torchao_s_quantised_weights_are_inputs():
    from torchao.quantization import Int8Tensor, PerRow

    def make(tokens):
        return torch.randn(tokens, 64).bfloat16(), Int8Tensor.from_hp(torch.randn(32, 64).bfloat16(), PerRow())

    def reference(x, weight):
        return (x.float() @ weight.dequantize(torch.float32).T).to(x.dtype)

    verdict = partial(cf.check_kernel, make=make, sizes={"tokens": [5]}, raises=False)
    assert verdict(F.linear, reference) and verdict(reference, F.linear)
    assert not verdict(lambda x, weight: F.linear(x, weight) * 1.05, reference)


def test_an_axis_of_length_1_keeps_its_stride():
    seen = set()
    assert check(lambda x: (seen.add(x.stride()), x * 2)[1], lambda x: x * 2, lambda: values(5, 1).T)
    assert seen == {(1, 1)}


def squaring(backward):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.x = Square.latest = x
            return x * x

        @staticmethod
        def backward(context, incoming):
            return backward(incoming, context.x, Square.latest)

    return Square.apply


def test_a_backward_pass_must_take_the_gradient_of_a_sum():
    def backward(incoming, x, latest):
        assert incoming.is_contiguous()
        return 2 * x * incoming

    verdict = partial(gradients, squaring(backward), torch.square, values(4, 16).requires_grad_())
    assert 'contiguous_only=["grad_outputs"]' in verdict(contiguous_only=False).diagnosis
    assert verdict(contiguous_only=["grad_outputs"])


def test_a_backward_pass_must_not_read_the_latest_forward_call():
    right, wrong = squaring(lambda dy, x, latest: 2 * x * dy), squaring(lambda dy, x, latest: 2 * latest * dy)
    x = values(4, 16).requires_grad_()
    assert gradients(right, torch.square, x)
    for verdict in (
        gradients(wrong, torch.square, x),
        check(wrong, torch.square, lambda: torch.randn(4).requires_grad_()),
    ):
        assert "only when another forward call comes before the backward pass" in verdict.diagnosis
        assert cf.replay(verdict.witness.path, right) and not cf.replay(verdict.witness.path, wrong, raises=False)


def test_gradients_are_checked_under_inference_mode():
    with torch.inference_mode():
        assert "Gradients: of" in check(torch.sin, torch.sin, lambda: torch.randn(4, requires_grad=True)).coverage


@pytest.mark.parametrize("stop", [pytest.skip.Exception("no"), cf.Unsupported("no")], ids=["skip", "unsupported"])
def test_a_failure_stands_although_the_kernel_skips_later(stop):
    def kernel(x, gain):
        if not x.is_contiguous() or len(x) == 1:
            raise stop
        return x * gain

    verdict = partial(cf.check_kernel, reference=lambda x: x * 2, make=lambda n: torch.randn(n, 8), raises=False)
    assert not verdict(partial(kernel, gain=3), sizes={"n": range(1, 9)})
    with pytest.raises(type(stop)):
        verdict(partial(kernel, gain=2), sizes={"n": range(1, 9)})


def test_an_overflow_leaves_out_only_the_outputs_that_it_reaches():
    def reference(x):
        return x * x / (1 + x * x)

    def wrong_beside_it(x):
        wide = reference(x.float()).half()
        return torch.where((x.abs() < 200) & (x.abs().max() > 300), wide / 2, wide)

    def guarded(x):
        return torch.where(x > 20, x, x.exp().log1p())

    verdict = partial(check, make=lambda: torch.randn(16, 64).half(), vary_values=True)
    assert "the reference overflows on them" in verdict(reference, reference).coverage
    assert not verdict(wrong_beside_it, reference)
    assert "Inf or NaN" in verdict(lambda x: x.exp().log1p(), guarded).diagnosis


def test_a_failing_verdict_can_be_pickled():
    verdict = check(torch.clone, torch.relu, lambda dtype: values(4, 16).to(dtype), sizes={"dtype": [torch.float16]})
    again = pickle.loads(pickle.dumps(verdict))
    assert str(again) == str(verdict) and cf.replay(again.witness, torch.relu)
