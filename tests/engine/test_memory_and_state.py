"""Faults that show in memory or from one call to the next, and the keywords that require or accept a behaviour."""

import ctypes

import pytest
import torch

import conformance as cf
from tests.kernels.triggered_faults import beyond, cast, matmul, quantize

pytestmark = pytest.mark.usefixtures("known_causes_only")


def diagnosis(check, kernel, **options):
    verdict = check(kernel, raises=False, **options)
    assert not verdict.passed
    return verdict.diagnosis


def test_a_write_past_an_allocation_is_measured():
    def kernel(a, b):
        out = torch.empty(len(a), b.shape[1], dtype=a.dtype).copy_(matmul(a, b))
        beyond(out, 3).fill_(1.5)
        return out

    assert "wrote up to 6 bytes past the end of the bfloat16 tensor" in diagnosis(cf.check_matmul, kernel)


@pytest.mark.parametrize("distance", [2, -2])
def test_a_masked_read_on_either_side_of_an_input_shows(distance):
    def kernel(a, b):
        address = a.data_ptr() + (distance if distance < 0 else a.nbytes)
        stray = torch.frombuffer(bytearray(ctypes.string_at(address, 2)), dtype=a.dtype) if a.numel() else 0
        return matmul(a, b) + 0 * stray

    assert "reads outside its inputs" in diagnosis(cf.check_matmul, kernel, contiguous_only=True)


def test_out_is_guarded_and_may_be_strided():
    def contiguous_only(a, b, out):
        out.as_strided(out.shape, (out.shape[1], 1)).copy_(matmul(a, b))

    assert cf.check_matmul(lambda a, b, out: out.copy_(matmul(a, b)), out=True)
    assert "between the rows of a strided `out`" in diagnosis(cf.check_matmul, contiguous_only, out=True)
    assert cf.check_matmul(contiguous_only, out=True, contiguous_only=True)


def test_a_result_must_outlive_the_next_call():
    buffers = {}

    def kernel(x):
        return buffers.setdefault(x.shape, cast(x)).copy_(cast(x))

    assert "that its previous call had returned" in diagnosis(cf.check_cast, kernel)


def in_float32_order(order):
    def kernel(a, b):
        terms = order(a)
        return a[:, terms] @ b[terms]

    return kernel


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("deterministic", lambda a: torch.randperm(a.shape[1])),
        ("batch_invariant", lambda a: torch.arange(a.shape[1]).roll(len(a))),
    ],
)
def test_a_property_is_reported_and_can_be_required(name, order):
    options = {"dtype": "float32", "shapes": [(1, 16, 256), (40, 16, 256)]}
    assert cf.check_matmul(in_float32_order(order), **options).policies[name] == "no"
    assert "different bits" in diagnosis(cf.check_matmul, in_float32_order(order), **options, **{name: True})
    assert cf.check_quantize(quantize, **{name: True}).policies[name] == "yes"


def test_a_refused_form_costs_no_value():
    def kernel(x):
        if not x.is_contiguous():
            raise ValueError("contiguous only")
        return cast(x)

    verdict = cf.check_cast(kernel)
    assert verdict.checked == cf.check_cast(cast).checked and "refuses some views" in verdict.coverage


def test_replay_repeats_the_call():
    calls = []

    def wrong_now_and_then(x):
        calls.append(x)
        return cast(-x if len(calls) % 5 == 0 else x)

    witness = cf.check_cast(lambda x: cast(-x), raises=False).witness
    assert not cf.replay(witness, wrong_now_and_then, raises=False) and cf.replay(witness, cast)


@pytest.mark.parametrize(
    ("check", "options", "message"),
    [
        (cf.check_grouped_mm, {"scale_layout": "linear"}, "scale_layout"),
        (cf.check_grouped_mm, {"global_scale": True}, "global_scale"),
        (cf.check_grouped_mm, {"power_of_two": True}, "power_of_two"),
        (cf.check_grouped_mm, {"fast_accum": True}, "fast_accum"),
        (cf.check_scaled_mm, {"tf32": True}, "tf32"),
        (cf.check_quantize, {"block": (None, None), "batch_invariant": True}, "batch_invariant"),
        (cf.check_cast, {"multiple_of": 10**9}, "too large to check"),
        (cf.check_matmul, {"shapes": [(10**6, 10**6, 10**6)]}, "too large"),
    ],
)
def test_a_keyword_that_does_not_apply_or_is_absurd_is_refused(check, options, message):
    with pytest.raises(cf.InputError, match=message):
        check(print, **options)
