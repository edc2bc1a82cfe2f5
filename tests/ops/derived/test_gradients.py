"""`assert_gradients_match`, and the gradients in `check_kernel`."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import conformance as cf
from conformance.ops.derived.inputs.draws import drawing
from tests.kernels import gradients
from tests.kernels.any_kernel import drawn
from tests.kernels.gradients import TRAINING

verdict_on = partial(cf.assert_gradients_match, raises=False)
draw = drawn("normal", 3)
RMS = TRAINING["RMSNorm"]


def small_inputs(rows=24, dtype=torch.bfloat16):
    return [tensor.requires_grad_() for tensor in gradients.norm_inputs(drawn("normal", 0), dtype, rows, 64)]


@pytest.mark.integration
@pytest.mark.parametrize("name", TRAINING)
def test_right_kernels_pass_and_faults_fail(name, no_diagnosis):
    case = TRAINING[name]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for kernel in case.right_kernels.values():
            assert (verdict := verdict_on(kernel, case.reference, *case.leaves(draw, dtype))), verdict.diagnosis
    for fault in case.faults:
        assert not verdict_on(case.with_fault(fault), case.reference, *case.leaves(draw, torch.float16)), fault


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no projection", "The gradient of x is wrong throughout"),
        ("a row left out", "The gradient of weight is wrong"),
        ("no gradient", "The gradient of weight is missing"),
        ("strides ignored", r'only on .* views.*contiguous_only=\["grad_outputs"\]'),
        ("the incoming gradient overwritten", r"changed its input grad_outputs\[0\].*may_overwrite=True"),
    ],
)
def test_a_failure_names_the_gradient_and_has_a_witness(fault, words):
    verdict = verdict_on(RMS.with_fault(fault), RMS.reference, *small_inputs())
    assert re.search(words, verdict.diagnosis)
    assert cf.replay(verdict.witness.path, RMS.with_fault(None))
    assert not cf.replay(verdict.witness.path, RMS.with_fault(fault), raises=False)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["cross entropy", "attention"])
def test_a_saved_log_sum_exp_of_large_scores_passes(name):
    case, inputs = TRAINING[name], TRAINING[name].leaves(lambda *shape, **_: draw(*shape) * 512, torch.float32)
    assert (verdict := verdict_on(case.with_fault(None), case.reference, *inputs, allow_zeros=True)), verdict.diagnosis


def test_terms_that_underflow_at_another_step_pass():
    """The reference scales its scores' gradient before that becomes fp16. All of one key's terms then underflow."""
    case = TRAINING["attention"]
    with drawing("plus-8", None, 2000, "cpu"):
        inputs = case.leaves(lambda *shape, **_: torch.randn(shape), torch.float16)
    for kernel in case.right_kernels.values():
        assert (verdict := verdict_on(kernel, case.reference, *inputs, contiguous_only=True)), verdict.diagnosis


def test_the_forward_result_is_judged_first():
    assert verdict_on(
        lambda x, weight: RMS.reference(x, weight) * 2, RMS.reference, *small_inputs()
    ).diagnosis.startswith("The formula differs. Your kernel's result is wrong")


def test_an_overwritten_gradient_and_a_16_bit_sum_have_to_be_named():
    assert verdict_on(
        RMS.with_fault("the incoming gradient overwritten"), RMS.reference, *small_inputs(), may_overwrite=True
    )
    check = partial(verdict_on, RMS.with_fault("a 16-bit sum"), RMS.reference, *small_inputs(1024))
    assert not check() and check(sums="bfloat16")
    assert not verdict_on(
        RMS.with_fault("a gain of 2%"), RMS.reference, *small_inputs(1024, torch.float16), sums="bfloat16"
    )


def with_backward(function, change):
    """`change` gets the incoming gradients of the results, and returns those to go on with."""

    class Changing(torch.autograd.Function):
        @staticmethod
        def forward(context, *results):
            return tuple(result.clone() for result in results)

        @staticmethod
        def backward(context, *incoming):
            return change(*incoming)

    return lambda *inputs: Changing.apply(*function(*inputs))


def test_every_result_gets_an_incoming_gradient_and_one_is_expanded():
    def reference(x, weight):
        return RMS.reference(x, weight), x.float().logsumexp(-1)

    def mishandles_a_sum(first, second):
        return first * (1 if any(first.stride()) else 2), second

    assert verdict_on(with_backward(reference, lambda *incoming: incoming), reference, *small_inputs())
    assert not verdict_on(
        with_backward(reference, lambda first, second: (first, second * 0)), reference, *small_inputs()
    )
    assert "of a sum" in str(verdict_on(with_backward(reference, mishandles_a_sum), reference, *small_inputs()))


def test_a_module_s_parameters_are_checked_by_name_and_left_as_they_were():
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.GELU(), torch.nn.Linear(32, 8))
    kernel, x = copy.deepcopy(reference), small_inputs(dtype=torch.float32)[0]
    activation = x * 2
    kernel[0].bias.grad = torch.ones(32)
    assert verdict_on(kernel, reference, activation)
    assert x.grad is reference[0].weight.grad is kernel[0].weight.grad is None and (kernel[0].bias.grad == 1).all()
    activation.sum().backward()
    assert (x.grad == 2).all()
    kernel[2].bias.register_hook(lambda gradient: gradient * 1.01)
    assert "The gradient of 2.bias is wrong" in verdict_on(kernel, reference, x.detach()).diagnosis


def test_gradients_may_be_given():
    inputs, incoming = small_inputs(), draw(24, 64).bfloat16()
    of_x, of_weight = torch.autograd.grad(RMS.with_fault(None)(*inputs), inputs, incoming)
    check = partial(verdict_on, grad_outputs=incoming)
    assert check((of_x, of_weight), RMS.reference, *inputs)
    for wrong, words in (
        (None, "missing"),
        (of_weight[:8], "shape"),
        (of_weight.float(), "type"),
        (-of_weight, "sign"),
    ):
        assert words in check((of_x, wrong), RMS.reference, *inputs).diagnosis
    with pytest.raises(cf.InputError, match="got 1 gradients, but 2 are wanted: those of x, weight"):
        check(of_x, RMS.reference, *inputs)


def test_a_backward_pass_has_guards_and_junk_memory():
    def unwritten(incoming):
        out = torch.empty_like(incoming, memory_format=torch.contiguous_format)
        out[:-1] = incoming[:-1]
        return out

    def overrun(incoming):
        out = torch.empty(incoming.shape, dtype=incoming.dtype).copy_(incoming)
        out.as_strided((1,), (1,), out.numel()).zero_()
        return out

    def reference(x, weight):
        return (x * weight,)

    assert not verdict_on(with_backward(reference, unwritten), reference, *small_inputs())
    assert "past the end" in verdict_on(with_backward(reference, overrun), reference, *small_inputs()).diagnosis


def test_the_gradients_follow_the_kernel_s_choice_at_a_tie():
    logits = torch.tensor([[3.0, 2, 2, 0]] * 20).bfloat16().requires_grad_()
    experts = draw(4, 64).bfloat16().requires_grad_()

    def reference(logits, experts, second=None):
        weights = logits.float().softmax(-1)
        chosen = weights.topk(2).indices if second is None else torch.stack([second * 0, second], 1)
        return (weights.gather(1, chosen)[..., None] * experts.float()[chosen]).sum(1).bfloat16()

    assert (verdict := verdict_on(partial(reference, second=torch.tensor([1, 2] * 10)), reference, logits, experts)), (
        verdict
    )


def test_a_backward_operation_that_cannot_be_modelled_is_named():
    def reference(x):
        return F.adaptive_max_pool2d(x[None], 3)

    with pytest.raises(cf.InputError, match="adaptive_max_pool2d_backward"):
        verdict_on(reference, reference, small_inputs()[0])
    with pytest.raises(cf.InputError, match="no input and no parameter requires a gradient"):
        verdict_on(torch.tanh, torch.tanh, draw(4))


@pytest.mark.whole_sweep
def test_check_kernel_sweeps_the_gradients_too():
    def make(tokens, hidden):
        return torch.randn(tokens, hidden).bfloat16().requires_grad_(), torch.randn(hidden).bfloat16().requires_grad_()

    def kernel(x, weight):
        return RMS.with_fault("no projection" if len(x) > 32 else None)(x, weight)

    check = partial(
        cf.check_kernel,
        reference=RMS.reference,
        make=make,
        sizes={"tokens": range(1, 100), "hidden": [64]},
        raises=False,
    )
    assert (verdict := check(RMS.with_fault(None))), verdict
    in_place = RMS.with_fault("the incoming gradient overwritten")
    assert (verdict := check(in_place, sizes={"tokens": [1, 5], "hidden": [64]}, may_overwrite=True)), verdict
    assert re.search("the gradient of x is wrong.* only when tokens > 32", check(kernel).diagnosis)


def test_a_choice_that_the_forward_result_hides_may_go_either_way_and_no_other():
    """Experts 1 and 2 tie, and give the same output. Only their gradients show which was picked."""
    logits, experts = torch.tensor([[3.0, 2, 2, 0]] * 20), draw(4, 64).bfloat16()
    experts[2] = experts[3] = experts[1]

    def reference(experts, second=None):
        chosen = logits.topk(2).indices if second is None else torch.stack([second * 0, second], 1)
        return experts.float()[chosen].sum(1).bfloat16()

    for second, passes in (([1] * 20, True), ([2] * 20, True), ([1, 2] * 10, True), ([3] * 20, False)):
        kernel = partial(reference, second=torch.tensor(second))
        assert bool(verdict_on(kernel, reference, experts.requires_grad_(), contiguous_only=True)) == passes, second


def test_harder_values_on_which_the_reference_s_own_backward_pass_overflows_are_left_out():
    def reference(x):
        """The incoming gradient is multiplied by the size of x before it is divided again."""
        return (x / 1024).float() * x.detach().float().abs().mean() * 128

    def make():
        return torch.randn(16, 64).half().requires_grad_()

    verdict = cf.check_kernel(reference, reference, make, contiguous_only=True, raises=False)
    assert verdict and "the reference overflows" in verdict.coverage, verdict
