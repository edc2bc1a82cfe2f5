"""Which shapes `check_kernel` spends its budget on, what it says of them, and what it leaves behind."""

import gc
import inspect
import re
import sys
import weakref
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch

import conformance as cf
from tests.helpers import check_of
from tests.kernels import swept
from tests.kernels.swept import COSTLY, fused_rms_norm, norm_inputs, rms_norm

check = partial(cf.check_kernel, raises=False, vary_values=False, contiguous_only=True)


def planned(reference, make, sizes):
    """The shapes of the quick sweep, each as a dict."""
    inputs = check_of(lambda kernel: cf.check_kernel(kernel, reference, make, sizes=sizes)).inputs
    return [dict(zip(sizes, shape, strict=False)) for shape in inputs.space(full=False).landmarks]


def attention_inputs(b, h, q, kv, d):
    return [torch.randn(b, h, length, d).bfloat16() for length in (q, kv, kv)]


@pytest.mark.slow
def test_far_ends_and_two_tiles_are_reserved():
    sizes = {"b": range(1, 65), "h": range(1, 65), "q": range(1, 8193), "kv": range(1, 8193), "d": [64, 128]}
    shapes = planned(F.scaled_dot_product_attention, attention_inputs, sizes)
    assert all(max(shape[name] for shape in shapes) == values[-1] for name, values in sizes.items())
    assert any(min(shape["q"], shape["kv"]) > 128 and shape["q"] % 16 and shape["kv"] % 16 for shape in shapes)


@pytest.mark.integration
@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_reference_still_reaches_its_fault(name):
    case, _ = COSTLY[name]
    shapes = planned(case.reference, case.make, case.sizes)
    size, least = {
        "paged attention": ("length", 8192),
        "scan with gradients": ("tokens", 129),
        "cross entropy": ("tokens", 17),
        "optimiser step": ("n", 1 << 24),
    }[name]
    assert max(shape[size] for shape in shapes) >= least


RULES = {
    "a multiple": lambda m, n: n % m == 0,
    "an odd multiple": lambda m, n: n % 48 == 0,
    "equal": lambda m, n: m == n,
    "ordered": lambda m, n: m > 4 * n,
}


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.filterwarnings("error")
def test_make_may_reject_most_sizes(rule):
    def make(m, n):
        assume(RULES[rule](m, n))
        return norm_inputs(m, n)

    shapes = planned(rms_norm, make, {"m": range(1, 1025), "n": range(1, 1025)})
    assert len(shapes) >= 15 and all(RULES[rule](**shape) for shape in shapes)
    assert any(min(shape.values()) > 128 for shape in shapes) and max(shape["m"] for shape in shapes) > 900


@pytest.mark.whole_sweep
def test_a_diagnosis_keeps_to_the_sizes_that_make_takes():
    def make(m, n):
        x, weight = norm_inputs(m, n)
        assume(n >= m)
        return x, weight

    def kernel(x, weight):
        assert x.shape[1] >= len(x)
        return fused_rms_norm(x, weight) * (2 if len(x) > 32 else 1)

    assert (
        "only when m > 32." in check(kernel, rms_norm, make, sizes={"m": range(1, 200), "n": range(1, 200)}).diagnosis
    )


def test_a_skip_in_make_rejects_only_those_sizes():
    def make(n):
        return torch.randn(n) if n > 4 else pytest.skip("too small")

    assert check(torch.neg, torch.neg, make, sizes={"n": range(1, 9)})
    with pytest.raises(pytest.skip.Exception):
        check(torch.neg, torch.neg, make, sizes={"n": range(1, 4)})
    with pytest.raises(cf.InputError, match="rejects every combination"):
        check(torch.neg, torch.neg, lambda n: assume(False), sizes={"n": [1, 2]})
    with pytest.raises(cf.InputError, match=r"call hypothesis\.assume"):
        check(torch.neg, torch.neg, lambda n: None, sizes={"n": [1, 2]})


def one_wrong_output(x, weight):
    out = fused_rms_norm(x, weight)
    out[1501:1502, 77] += 1
    return out


@pytest.mark.whole_sweep
@pytest.mark.usefixtures("known_causes_only")
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (partial(norm_inputs, hidden=8192), {"tokens": [1, 7, 2048]}),
        (lambda shape: norm_inputs(*shape), {"shape": [(4096, 4096), (2, 128)]}),
    ],
)
def test_a_listed_value_that_is_too_costly_is_judged_in_some_rows(make, sizes):
    verdict = check(fused_rms_norm, rms_norm, make, sizes=sizes)
    assert verdict and "Only some rows were judged" in verdict.coverage and not verdict.warnings
    verdict = check(one_wrong_output, rms_norm, make, sizes=sizes)
    assert "from 1,501 on" in verdict.diagnosis and "[1501, 77]" in str(verdict)
    assert cf.replay(verdict.witness.path, fused_rms_norm) and not cf.replay(verdict.witness.path, raises=False)


@pytest.mark.whole_sweep
@pytest.mark.usefixtures("known_causes_only")
def test_gradients_are_judged_in_some_rows_too():
    def make(tokens):
        return [tensor.requires_grad_() for tensor in norm_inputs(tokens, 4096)]

    def forgets_rows(x, weight):
        return torch.cat([fused_rms_norm(x[:512], weight), fused_rms_norm(x[512:], weight.detach())])

    verdict = partial(check, reference=rms_norm, make=make, sizes={"tokens": [3, 2048]})
    assert "Only some rows" in str(right := verdict(fused_rms_norm)) and right
    assert "the gradient of weight is wrong" in verdict(forgets_rows).diagnosis


@pytest.mark.whole_sweep
def test_a_listed_value_whose_rows_do_not_come_apart_is_named():
    def reference(x, weight):
        return rms_norm(x - x.mean(0), weight)

    with pytest.warns(cf.ConformanceWarning, match="not tried: tokens 2,048"):
        assert check(reference, reference, partial(norm_inputs, hidden=8192), sizes={"tokens": [7, 2048]})


def test_make_is_not_asked_for_what_cannot_be_checked():
    def make(n):
        assert n * n < 500_000_000
        return torch.randn(2, n), torch.randn(n, n)

    assert planned(torch.mm, make, {"n": [64, 28_672]}) == [{"n": 64}]


def test_a_range_may_start_below_zero():
    shapes = planned(lambda x, n: x * n, lambda n: (torch.randn(8), n), {"n": range(-1, 4096)})
    assert {-1, 0, 1, 4095} <= {shape["n"] for shape in shapes}


@pytest.mark.whole_sweep
def test_the_coverage_tells_how_large_two_sizes_were_at_once():
    seen = []

    def kernel(q, k, v):
        seen.append((q.shape[2], k.shape[2]))
        return swept.attention(q, k, v)

    sizes = {"queries": range(1, 8193), "keys": range(1, 8193), "width": [16]}
    coverage = check(kernel, swept.attention, swept.attention_inputs, sizes=sizes).coverage
    pair = re.search(r"at once went up to queries=([\d,]+) with keys=([\d,]+)\.", coverage).groups()
    assert tuple(int(size.replace(",", "")) for size in pair) == max(seen, key=sorted)


def test_the_coverage_lists_values_views_and_gradients():
    coverage = cf.check_kernel(torch.sin, lambda x: x.sin(), lambda: torch.randn(4, 8).requires_grad_()).coverage
    assert re.fullmatch(
        r"No sizes were given, so there was one shape\. Values: as-drawn, and times-32, .* in x\. "
        r"Views: offset, strided and transposed, of x and grad_outputs\. Gradients: of x, also .*",
        coverage,
    )


@pytest.mark.parametrize("kernel", [torch.neg, torch.abs])
def test_a_check_lets_go_of_its_inputs(kernel):
    made = []

    def make(n):
        made.append(weakref.ref(x := torch.randn(n, 8)))
        return x

    verdict = check(kernel, torch.neg, make, sizes={"n": [1, 16]})
    gc.collect()
    assert verdict.passed == (kernel is torch.neg) and made and not any(tensor() is not None for tensor in made)


def torch_s_state():
    modes = _get_current_function_mode_stack(), _python_dispatch._get_current_dispatch_mode_stack()
    settings = torch.is_grad_enabled(), torch._dynamo.eval_frame._stance, _python_dispatch.is_in_torch_dispatch_mode()
    return modes, settings, torch.get_rng_state().tolist(), dict(vars(np.random)), np.random.get_state()[1].tolist()


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_leaves_torch_and_the_modules_as_they_were():
    """The interrupts strike where a context is entered or left, since anywhere else the context cleans up."""
    norm = torch.nn.BatchNorm1d(8)
    run = partial(check, norm, norm, partial(torch.randn, 4, 8), vary_values=True)
    assert run()
    before = torch_s_state()
    for moment in [*range(250), *range(250, 6000, 97)]:
        events = count()

        def interrupt(frame, event, argument, moment=moment, events=events):
            # A signal is handled as a function begins, and when a call that it made returns.
            struck = {"call": frame, "c_return": frame, "return": frame.f_back}.get(event)
            if event == "return" and frame.f_code.co_flags & inspect.CO_GENERATOR:
                return  # an error here would skip the generator's own handlers, which no signal does
            if struck and struck.f_code.co_name in ("__enter__", "__exit__") and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            run()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        gc.collect(1)
        assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction, moment
        assert torch_s_state() == before and not norm.running_mean.any() and (norm.weight == 1).all(), moment
