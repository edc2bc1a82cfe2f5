"""A failure of `check_kernel` says what is wrong and when, and names only what was tried."""

from functools import partial

import pytest
import torch

import conformance as cf
from tests.kernels import swept
from tests.kernels.swept import fused_rms_norm, norm_inputs, rms_norm

check = partial(cf.check_kernel, raises=False)
FP8 = torch.float8_e4m3fn


def without_bias_correction_after_the_first(weights, gradient, mean, variance, step):
    swept.fused_adam(weights, gradient, mean, variance, 1)


def with_half_the_correction(weights, gradient, mean, variance, step):
    swept.fused_adam(weights, gradient, mean, variance, 1 if step == 1 else step + 1)


@pytest.mark.whole_sweep
@pytest.mark.parametrize("steps", [range(1, 1001), range(1, 11), [1, 2, 10, 1000], [1, 5]], ids=str)
@pytest.mark.parametrize("kernel", [without_bias_correction_after_the_first, with_half_the_correction])
def test_a_fault_at_every_step_after_the_first(kernel, steps):
    diagnosis = check(kernel, swept.adam, swept.adam_inputs, sizes={"n": range(1, 2000), "step": steps}).diagnosis
    assert "writes to weights is wrong" in diagnosis and "only when step > 1." in diagnosis


@pytest.mark.whole_sweep
@pytest.mark.parametrize(
    ("values", "wrong", "words"),
    [
        ([1, 3], [3], "n > 1."),
        ([25, 50, 100], [25, 50], "n <= 50."),
        ([5, 7, 9], [7], "n = 7."),
        ([2, 5, 7, 9], [2, 7], "n is 2 or 7."),
    ],
)
def test_only_listed_values_are_named(values, wrong, words):
    def kernel(x):
        return x * (3 if len(x) in wrong else 2)

    assert (
        f"only when {words}"
        in check(kernel, lambda x: x * 2, partial(lambda n: torch.randn(n, 8)), sizes={"n": values}).diagnosis
    )


def ignoring_strides(x):
    return x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(1) == 1 else x


@pytest.mark.usefixtures("known_causes_only")
def test_a_fault_on_views_names_the_result_and_every_input():
    def kernel(a, b, c):
        return ignoring_strides(a) * b + ignoring_strides(c)

    diagnosis = check(kernel, lambda a, b, c: a * b + c, lambda: [*torch.randn(3, 4, 8)], vary_values=False).diagnosis
    assert "result is wrong in rows from 1 on" in diagnosis and diagnosis.endswith('contiguous_only=["a", "c"].')
    assert "what make returns" not in diagnosis


@pytest.mark.whole_sweep
def test_the_smallest_failing_input_has_no_view_that_does_not_matter():
    def kernel(x, weight):
        return fused_rms_norm(x, weight) * (2 if len(x) == 1 else 1)

    diagnosis = check(kernel, rms_norm, norm_inputs, sizes={"tokens": range(1, 40), "hidden": [64]}).diagnosis
    assert "view" not in diagnosis and "only when tokens" in diagnosis


@pytest.mark.whole_sweep
def test_a_fault_on_all_harder_values_does_not_list_them():
    def kernel(x):
        return x * (2 if 0.5 < x.std(-1).min() <= x.abs().max() < 6 else 3)

    diagnosis = check(kernel, lambda x: x * 2, lambda: torch.randn(8, 256)).diagnosis
    assert "drawn_values is other than as-drawn" in diagnosis and "zero-rows" not in diagnosis


@pytest.mark.usefixtures("known_causes_only")
def test_a_wrong_write_to_a_cache_of_bytes_is_told_in_codes():
    def store(keys, cache, rows=4):
        cache[:rows] = keys[:rows].to(FP8).view(torch.uint8)

    diagnosis = check(
        partial(store, rows=3), store, lambda: (torch.randn(4, 8), torch.full((6, 8), 255).byte())
    ).diagnosis
    assert "row 3" in diagnosis and "which are codes" in diagnosis and "Inf or NaN" not in diagnosis


@pytest.mark.whole_sweep
def test_a_cache_that_is_keyed_by_address_is_named():
    copies = {}

    def kernel(x, weight):
        return fused_rms_norm(x, copies.setdefault((weight.data_ptr(), len(weight)), weight.clone()))

    diagnosis = check(kernel, rms_norm, norm_inputs, sizes={"tokens": range(1, 9), "hidden": [64]}).diagnosis
    assert "the same address" in diagnosis
