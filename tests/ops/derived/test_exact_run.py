"""The run of a torch kernel without rounding. Triton kernels have theirs in tests/triton_emulator."""

import ctypes
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import conformance as cf
from conformance.ops.derived.exact_run import NEEDS_THE_EMULATOR
from tests.kernels import any_kernel

check = partial(cf.check_kernel, contiguous_only=True, raises=False)


def make(width=512):
    return torch.randn(4, width).bfloat16(), torch.randn(width).bfloat16()


def norm(x, weight, counted=None, gain=1):
    squares = x[:, :counted].float().square().sum(-1, keepdim=True)
    return (weight * x.float() * torch.rsqrt(squares / x.shape[1] + 1e-6) * gain).to(x.dtype)


def test_a_pass_says_how_closely_the_formula_agrees():
    verdict = check(lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), norm, make)
    closeness = re.search(r"agrees with the reference's to (\S+) of a result's size, on 9 inputs\.$", verdict.diagnosis)
    assert float(closeness[1]) < 1e-7 and closeness[0] in verdict.coverage


def test_a_difference_that_rounding_hides_is_a_warning_and_fails_only_on_request():
    kernel = partial(norm, gain=1.001)
    with pytest.warns(cf.ConformanceWarning, match=r"formula differs.* throughout.* 0\.1% too large.*exact=True"):
        assert check(kernel, norm, make)
    verdict = check(kernel, norm, make, exact=True)
    assert verdict.diagnosis.startswith("The formula differs. Your kernel's result is wrong throughout")
    assert cf.replay(verdict.witness.path, norm) and not cf.replay(verdict.witness.path, kernel, raises=False)
    assert not cf.replay(verdict.witness.path, raises=False)


def test_the_trigger_of_a_wrong_formula_is_sharp():
    verdict = check(partial(norm, counted=1000), norm, make, sizes={"width": range(1, 2049)}, vary_values=False)
    assert verdict.diagnosis.startswith("The formula differs. ")
    assert verdict.diagnosis.endswith("It is wrong only when width > 1,000.")


def rounds_its_mean(x, weight):
    mean = x.float().mean(-1, keepdim=True)
    mean = mean.to(x.dtype)
    return ((x.float() - mean) * weight).to(x.dtype)


def rounds_both_sides(x, weight):
    first = (x.float() * 1.01).bfloat16()
    second = (x.float() * 0.99).bfloat16()
    return (first.float() - second.float()).to(x.dtype)


def overflows(x, weight):
    squares = x.half().square()
    return squares.float().sqrt().to(x.dtype)


@pytest.mark.parametrize(
    ("kernel", "reference", "lines"),
    [
        (rounds_its_mean, lambda x, weight: rounds_its_mean(x.float(), weight).to(x.dtype), [2]),
        (rounds_both_sides, lambda x, weight: (x.float() * 0.02).to(x.dtype), [1, 2]),
        (overflows, lambda x, weight: (x.float().abs() + 0 * weight).to(x.dtype), [1]),
    ],
)
def test_the_lines_whose_rounding_costs_most_are_named(kernel, reference, lines):
    diagnosis = check(kernel, reference, lambda: [x * 99 for x in make()], vary_values=False).diagnosis
    assert re.match(r"The formula is right, and this is rounding: \d+% of the error comes from ", diagnosis)
    named = re.findall(r"test_exact_run.py:(\d+) \(`\w+ = .*?`\)", diagnosis)
    assert sorted(int(number) - kernel.__code__.co_firstlineno for number in named) == lines


def test_a_fault_below_the_source_is_not_called_rounding():
    def miscompiled(x, weight):
        return norm(x, weight, gain=1.1 if type(x) is torch.Tensor else 1)

    diagnosis = check(miscompiled, norm, make, vary_values=False).diagnosis
    assert diagnosis.startswith("The formula is right, and the roundings in the source do not explain the error.")


def test_no_other_algorithm_is_offered_for_a_wrong_formula():
    def with_a_bias(x, weight):
        return (norm(x.float(), weight) + 1e-3).to(x.dtype)

    inputs = make()
    assert "reordered=True" in cf.assert_matches(with_a_bias(*inputs), norm, *inputs, raises=False).diagnosis
    assert "reordered" not in check(with_a_bias, norm, make, vary_values=False).diagnosis


def test_writes_and_gradients_are_compared():
    def add_to(total, x, gain=1):
        total.add_(x * gain)

    def scaled_back(x, weight):
        return norm(x + (x - x.detach()) / 1000, weight)

    verdict = check(partial(add_to, gain=1.001), add_to, lambda: torch.randn(2, 64).bfloat16().unbind(), exact=True)
    assert verdict.diagnosis.startswith("The formula differs. What your kernel writes to total")
    inputs = [x.requires_grad_() for x in make(64)]
    verdict = cf.assert_gradients_match(scaled_back, norm, *inputs, exact=True, raises=False)
    assert verdict.diagnosis.startswith("The formula differs. The gradient of x")
    assert "formula agrees" in cf.assert_gradients_match(norm, norm, *inputs, exact=True).diagnosis


def test_a_tie_is_no_difference():
    def to_codes(x, weight, away_from_zero=False):
        scaled = x.float() / x.float().abs().amax(-1, keepdim=True) * 9
        return ((scaled + scaled.sign() / 2).trunc() if away_from_zero else scaled.round()).to(torch.int8)

    def last_maximum(x, weight):
        return x.shape[1] - 1 - x.flip(-1).argmax(-1)

    def in_steps():
        return [x.clamp(-1.5, 1.5) for x in make()]

    assert check(partial(to_codes, away_from_zero=True), to_codes, in_steps, exact=True, vary_values=False)
    assert check(last_maximum, lambda x, weight: x.argmax(-1), in_steps, exact=True, vary_values=False)


def through_an_address(x, weight):
    x = x.contiguous()
    bytes_of_x = bytearray(ctypes.string_at(x.data_ptr(), x.nbytes))
    return norm(torch.frombuffer(bytes_of_x, dtype=x.dtype).view(x.shape), weight)


def by_bits(x, weight):
    bits = norm(x.float(), weight).view(torch.int32)
    return ((bits + 0x8000) & -0x10000).view(torch.float32).bfloat16()


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (through_an_address, "it passes a tensor's address to a custom kernel"),
        (lambda x, weight: norm(torch.from_numpy(x.float().numpy()), weight).bfloat16(), "it calls numpy"),
        (lambda x, weight: norm(x + 0 * torch.randn_like(x), weight), "aten.randn_like.default, which is random"),
        (by_bits, r"it reads the bits of a rounded value, at test_exact_run.py:\d+"),
    ],
)
def test_a_kernel_that_cannot_be_run_exactly_passes_with_the_reason(kernel, reason):
    verdict = check(kernel, norm, make, vary_values=False)
    assert verdict and re.search(f"could not be run without rounding, because .*{reason}", verdict.coverage)
    assert re.search(reason, check(kernel, norm, make, vary_values=False, exact=True).diagnosis)
    wrong = check(lambda *inputs: kernel(*inputs) * 2, norm, make, vary_values=False)
    assert wrong.diagnosis.startswith("Your kernel's result") and re.search(reason, wrong.coverage)


def test_a_triton_kernel_on_a_real_gpu_is_sent_to_the_emulator():
    launcher = {"__name__": "triton.runtime.jit"}
    exec("def bind(x): return x.data_ptr()", launcher, launcher)
    launcher["bind"].__code__ = launcher["bind"].__code__.replace(co_filename="jit.py")

    def kernel(x, weight):
        launcher["bind"](x)
        return norm(x, weight, gain=1.1)

    verdict = check(kernel, norm, make, vary_values=False, sku="h100")
    assert 'replay the witness inside `with cf.emulate.gpu("hopper"):`' in verdict.diagnosis
    assert NEEDS_THE_EMULATOR in verdict.coverage


def test_the_exact_run_leaves_a_kernel_s_tensors_and_generator_alone():
    calls, total, kept, seen = torch.zeros(1, dtype=torch.long), torch.zeros(1), {}, []

    def kernel(x, weight):
        seen.append(type(x) is torch.Tensor)
        calls.add_(1), total.add_(1)
        kept["last"] = x * 2
        return norm(x, weight)

    assert check(kernel, norm, make) and calls == total == sum(seen) < len(seen)
    assert seen == sorted(seen, reverse=True) and type(kept["last"]) is torch.Tensor


def test_casts_to_fp8_that_a_keyword_allows_are_no_difference():
    problem = any_kernel.PROBLEMS["fp8 attention"]
    inputs = partial(any_kernel.attention_inputs, lambda *shape: torch.randn(shape), torch.bfloat16, 16, 16)
    run = partial(check, problem.right["tiled"], problem.reference, inputs, vary_values=False, **problem.options)
    assert "because matmul_operands allows casts to fp8" in run().coverage
    with pytest.raises(cf.InputError, match="write them in the reference"):
        run(exact=True)
