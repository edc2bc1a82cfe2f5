"""The values of `check_kernel` vary however `make` draws them."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import randn

import conformance as cf

pytestmark = pytest.mark.usefixtures("known_causes_only")
check = partial(cf.check_kernel, raises=False, contiguous_only=True)
SHAPE = 6, 32
OF_NUMPY, OF_TORCH = np.random.default_rng(1), torch.Generator().manual_seed(1)


def seeds_torch():
    torch.manual_seed(42)
    return torch.rand(SHAPE)


def seeds_numpy():
    np.random.seed(42)
    return torch.tensor(np.random.uniform(-1, 1, SHAPE))


MAKES = {
    "rand": lambda: torch.rand(SHAPE),
    "rand, stretched": lambda: torch.rand(SHAPE) * 2 - 1,
    "uniform_": lambda: torch.empty(SHAPE).uniform_(-3, 3),
    "make_tensor": lambda: torch.testing.make_tensor(SHAPE, dtype=torch.float32, device="cpu"),
    "np.random": lambda: torch.from_numpy(np.random.randn(*SHAPE).astype(np.float32)),
    "an imported function": lambda: torch.from_numpy(randn(*SHAPE)),
    "default_rng": lambda: torch.as_tensor(np.random.default_rng(0).normal(size=SHAPE)),
    "RandomState": lambda: torch.as_tensor(np.random.RandomState(0).rand(*SHAPE)),
    "a generator of NumPy's": lambda: torch.tensor(OF_NUMPY.random(SHAPE)),
    "a generator of torch's": lambda: torch.rand(SHAPE, generator=OF_TORCH),
    "a seed of torch's": seeds_torch,
    "a seed of NumPy's": seeds_numpy,
}


def softmax(x):
    return x.float().softmax(-1)


def without_its_maximum(x):
    return x.float().exp() / x.float().exp().sum(-1, keepdim=True)


def states():
    of_numpy = np.random.get_state()[1].tolist(), OF_NUMPY.bit_generator.state, np.random.randn, randn
    return torch.get_rng_state().tolist(), OF_TORCH.get_state().tolist(), random.getstate(), of_numpy


@pytest.mark.parametrize("name", MAKES)
def test_any_draw_gets_harder_values_and_other_seeds(name):
    before = states()
    assert not check(without_its_maximum, softmax, MAKES[name]) and check(softmax, softmax, MAKES[name])
    verdicts = [check(softmax, softmax, MAKES[name], seed=seed, vary_values=False) for seed in (0, 0, 1)]
    first, again, other = (verdict._record.inputs_digest for verdict in verdicts)
    assert first == again != other and states() == before


def test_a_copy_is_no_relu_and_a_replay_no_matmul():
    assert not check(torch.clone, torch.relu, MAKES["rand"])
    answer = seeds_torch() @ seeds_torch().T
    assert not check(lambda x: answer.clone(), lambda x: x @ x.T, seeds_torch, vary_values=False)


def test_a_failure_repeats_its_seed():
    assert "seed=7" in str(check(torch.clone, torch.relu, MAKES["rand"], seed=7))


def mixed(x, p, q):
    return x * p + q


def mixed_within_its_domain(x, p, q):
    return x * p.clamp(0, 1) + q


def three_uniform():
    return torch.rand(SHAPE), torch.rand(SHAPE), torch.rand(SHAPE)


def test_a_failure_outside_the_drawn_range_names_just_the_inputs_that_matter():
    diagnosis = check(mixed_within_its_domain, mixed, three_uniform).diagnosis
    assert "only on values outside the range that make draws" in diagnosis and diagnosis.endswith('as_drawn=["p"].')
    for as_drawn in (["p"], [1]):
        verdict = check(mixed_within_its_domain, mixed, three_uniform, as_drawn=as_drawn)
        assert verdict and "in x and q." in verdict.coverage
    assert not check(lambda x, p, q: mixed_within_its_domain(x.abs(), p, q), mixed, three_uniform, as_drawn=["p"])
    with pytest.raises(cf.InputError, match="as_drawn has 'y', but the inputs are x, p, q"):
        check(mixed, mixed, three_uniform, as_drawn=["y"])


def test_no_keyword_is_offered_for_a_normal_draw_or_inside_the_range():
    assert "as_drawn" not in check(without_its_maximum, softmax, lambda: torch.randn(SHAPE)).diagnosis
    verdict = check(lambda x: F.rms_norm(x, [32], eps=1e-5), lambda x: F.rms_norm(x, [32], eps=1e-6), MAKES["rand"])
    assert not verdict and "as_drawn" not in verdict.diagnosis


def test_a_kernel_may_refuse_values_outside_the_drawn_range():
    def kernel(x, p, q):
        assert p.min() >= 0 and p.max() <= 1
        return mixed(x, p, q)

    verdict = check(kernel, mixed, three_uniform)
    assert verdict and "refuses some values outside the range" in verdict.coverage


def test_a_uniform_draw_that_becomes_an_index_or_a_gate_stays():
    seen = set()

    def make():
        return torch.randn(SHAPE), (torch.rand(4) * 6).long(), torch.rand(32).sigmoid()

    def gather(x, rows, gate):
        seen.add(bool(rows.max() < 6 and gate.min() >= 0.5))
        return x[rows] * gate

    assert "zero-rows in x." in check(gather, lambda x, rows, gate: x[rows] * gate, make).coverage and seen == {True}


def test_an_input_that_always_holds_nan_leaves_the_harder_values_on():
    def make():
        return torch.randn(SHAPE), torch.full([4], torch.nan)

    assert not check(lambda x, unused: without_its_maximum(x), lambda x, unused: softmax(x), make)


def test_the_verdict_says_if_nothing_could_be_varied():
    with pytest.warns(cf.ConformanceWarning, match="No harder values were tried"):
        assert "No harder values" in check(softmax, softmax, lambda: torch.arange(32.0)).coverage
    assert not check(torch.neg, torch.neg, lambda: torch.arange(32)).warnings


class Ignoring(torch.nn.BatchNorm1d):
    """It takes one of its tensors for what that starts as."""

    def forward(self, x):
        names = "running_mean", "running_var", "weight", "bias"
        starts = dict(zip(names, torch.tensor([[0.0], [1], [1], [0]]).expand(4, 32), strict=True))
        return F.batch_norm(x, *(starts[name] if name == self.ignored else getattr(self, name) for name in names))


@pytest.mark.parametrize("ignored", [None, "running_mean", "running_var", "weight", "bias"])
def test_the_weights_and_statistics_of_a_module_vary(ignored):
    kernel, reference = Ignoring(32).eval(), torch.nn.BatchNorm1d(32).eval()
    kernel.ignored, before = ignored, copy.deepcopy(reference.state_dict())
    with torch.no_grad():
        verdict = check(kernel, reference, partial(torch.randn, SHAPE))
        passed = check(
            lambda x, ours, theirs: ours(x),
            lambda x, ours, theirs: theirs(x),
            lambda: (torch.randn(SHAPE), kernel, reference),
        )
    assert verdict.passed == passed.passed == (ignored is None)
    for module in (kernel, reference):
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    if ignored:
        assert verdict.diagnosis.endswith(f'as_drawn=["{ignored}"].')
        assert cf.replay(verdict.witness.path, reference) and not cf.replay(verdict.witness.path, kernel, raises=False)


def test_weights_that_the_kernel_has_folded_stay():
    norm = torch.nn.LayerNorm(32)
    folded = torch.stack([norm.weight, norm.bias]).detach()
    verdict = check(lambda x: F.layer_norm(x, [32], *folded, eps=norm.eps), norm, partial(torch.randn, SHAPE))
    assert verdict and "in another form: weight and bias" in verdict.coverage
