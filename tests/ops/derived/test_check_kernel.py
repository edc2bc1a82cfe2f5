"""`check_kernel`: its sizes, its values, its guards, and what a failure says."""

import random
import re
from dataclasses import astuple, replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import conformance as cf
from conformance.engine.planner import Budget
from conformance.ops.derived.inputs import plans
from tests.helpers import faked, overlay, running
from tests.kernels import swept
from tests.kernels.swept import SWEPT, fused_rms_norm, norm_inputs, rms_norm

SIZES = {"tokens": range(1, 65), "hidden": range(8, 1025, 8)}
check_norm = partial(cf.check_kernel, reference=rms_norm, make=norm_inputs, sizes=SIZES, raises=False)
check_one_shape = partial(check_norm, sizes={"tokens": [5], "hidden": [24]}, vary_values=False)


@pytest.fixture
def small_budget(monkeypatch):
    sweep = Budget(*(work / 10 for work in astuple(plans.QUICK.sweep)))
    monkeypatch.setattr(plans, "QUICK", replace(plans.QUICK, sweep=sweep))


@pytest.mark.whole_sweep
@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("name", SWEPT)
def test_a_right_kernel_passes(name):
    verdict = SWEPT[name].verdict()
    assert verdict and "Swept" in verdict.coverage and verdict.policies["deterministic"] == "yes", verdict


def planned(sizes, make=norm_inputs, full=False):
    from tests.helpers import check_of

    check = check_of(lambda kernel, **options: cf.check_kernel(kernel, rms_norm, make, **options), sizes=sizes)
    return check.inputs.space(full)


def test_the_sizes_that_are_tried():
    space = planned(swept.TOKENS_AND_HIDDEN | {"dtype": [torch.bfloat16, torch.float32]})
    tokens, hidden, dtypes, _ = (set(sizes) for sizes in zip(*space.landmarks, strict=True))
    assert tokens >= {1, 2, 3, 4096, *(1 << n for n in range(12))} and hidden >= {8, 16, 16_384} and dtypes == {1, 2}
    assert all(any(1 << n < size < 2 << n and size % 2 for size in tokens) for n in range(1, 12))
    assert all(any(1 << n < size < 2 << n and size % 16 for size in hidden) for n in range(4, 14))
    assert {np.sign(shape[0] - shape[1]) for shape in space.landmarks} == {-1, 0, 1}
    assert any(shape[0] >= 512 and shape[1] >= 2048 for shape in space.landmarks)
    assert max(map(space.work, space.landmarks)) <= space.most_work


@pytest.mark.integration
def test_the_full_depth_reaches_llm_sizes():
    assert any(m >= 2048 and n >= 8192 for m, n, _ in planned(swept.TOKENS_AND_HIDDEN, full=True).landmarks)


def loses_columns(x, weight):
    out = fused_rms_norm(x, weight)
    if 256 < x.shape[1] <= 512:
        out[:, 256:] = 0
    return out


@pytest.mark.whole_sweep
def test_a_failure_has_the_place_the_trigger_the_smallest_sizes_a_witness_and_an_entry(tmp_path):
    with running("user/it") as now:
        verdict = check_norm(loses_columns)
    assert "wrong in columns from 256 on" in verdict.diagnosis and "only when 256 < hidden <= 512" in verdict.diagnosis
    assert "smallest failing input has tokens=1, hidden=264." in verdict.diagnosis
    witness = cf.Witness.load(verdict.witness.path)
    assert [list(tensor.shape) for tensor in witness.args] == [[1, 264], [264]] and "witness.args" in str(verdict)
    assert cf.replay(witness, fused_rms_norm) and not cf.replay(witness, loses_columns, raises=False)
    assert not cf.replay(witness, raises=False)

    def wider(x, weight):
        return loses_columns(x, weight) * (1 if x.shape[1] < 1000 else 2)

    registry = overlay(tmp_path, now.records[0].failure.entry)
    with running("user/it", registry, faked("cpu", torch=torch.__version__)) as now:
        assert check_norm(loses_columns) and not check_norm(wider)
    assert now.records[0].expectations[0].witness == "failed"


@pytest.mark.whole_sweep
def test_an_error_that_fades_has_no_upper_edge():
    def drops_the_tail(x, weight):
        hidden = x.shape[1]
        squares = x.float()[:, : hidden - 8 if hidden > 128 else hidden].square().sum(-1, keepdim=True)
        return (x.float() * (squares / hidden + 1e-6).rsqrt() * weight).to(x.dtype)

    diagnosis = check_norm(
        drops_the_tail, sizes={"tokens": [2], "hidden": range(8, 16_385, 8)}, vary_values=False
    ).diagnosis
    assert diagnosis.endswith("It is wrong only when hidden > 128.")


@pytest.mark.whole_sweep
def test_a_fault_that_starts_slight_at_a_power_of_two_is_named():
    def kernel(x, weight):
        squares = x[:, :1024].float().square().sum(-1, keepdim=True)
        return (weight * x.float() * torch.rsqrt(squares / x.shape[1] + 1e-6)).to(x.dtype)

    verdict = SWEPT["RMSNorm"].verdict(kernel, sizes={"tokens": [1], "hidden": range(1, 2049)})
    assert "only when hidden > 1,024." in verdict.diagnosis


@pytest.mark.whole_sweep
def test_a_trigger_may_compare_two_sizes_or_be_a_listed_value():
    def kernel(q, k, v):
        return swept.attention(q, k, v) * (2 if q.shape[2] > k.shape[2] else 1)

    sizes = {"queries": range(1, 300), "keys": range(1, 300), "width": [16]}
    assert "only when queries > keys." in SWEPT["attention"].verdict(kernel, sizes=sizes).diagnosis

    def wrong_in_fp16(x, weight):
        return fused_rms_norm(x, weight) * (2 if x.dtype == torch.float16 else 1)

    with running("user/it") as now:
        verdict = check_norm(wrong_in_fp16, sizes=SIZES | {"dtype": [torch.bfloat16, torch.float16]})
    assert "only when dtype is float16." in verdict.diagnosis and "is:float16" in now.records[0].failure.entry


@pytest.mark.integration
@pytest.mark.usefixtures("known_causes_only")
@pytest.mark.parametrize(
    ("kind", "reference", "kernel"),
    [
        ("tiny", rms_norm, partial(fused_rms_norm, eps=1e-5)),
        (
            "times-32",
            lambda x, w: x.softmax(-1),
            lambda x, w: (x.float().exp() / x.float().exp().sum(-1, True)).to(x.dtype),
        ),
        (
            "zero-rows",
            lambda x, w: F.normalize(x.float()),
            lambda x, w: x.float() / x.float().norm(dim=1, keepdim=True),
        ),
    ],
)
def test_harder_values_show_these_faults(kind, reference, kernel):
    check = partial(check_norm, kernel, reference=reference, sizes={"tokens": [33], "hidden": [256]})
    assert f"with {kind} values" in check().diagnosis and check(vary_values=False)


@pytest.mark.integration
def test_values_on_which_the_reference_overflows_are_left_out():
    def reference(x, weight):
        return x * x / (1 + x * x)

    def kernel(x, weight):
        return reference(x.float(), weight).half()

    verdict = check_norm(kernel, reference=reference, sizes={"tokens": [9], "hidden": [64], "dtype": [torch.float16]})
    assert verdict, verdict
    verdict = check_norm(
        reference, reference=reference, sizes={"tokens": [9], "hidden": [64], "dtype": [torch.float16]}
    )
    assert verdict and "the reference overflows" in verdict.coverage


def test_a_result_that_no_input_can_judge_is_no_pass():
    def reference(x, weight):
        return rms_norm(x, weight), (x / 99 + 1000) - 1000

    assert "No output of result 1 could be checked" in check_one_shape(reference, reference=reference).diagnosis


def test_make_is_seeded_and_leaves_the_generators_as_they_were():
    def make(tokens, hidden):
        return {
            "x": torch.randn(tokens, hidden) * random.random(),
            "weight": torch.tensor(np.random.rand(hidden)).float(),
        }

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    first, second = (check_one_shape(fused_rms_norm, make=make)._record for _ in range(2))
    assert first.outcome == "passed" and first.inputs_digest == second.inputs_digest and states() == before


def test_what_the_reference_writes_is_a_result_and_any_other_write_is_a_fault():
    case = SWEPT["add and norm"]
    check = partial(case.verdict, sizes={"tokens": [5], "hidden": [24]}, vary_values=False)

    def keeps_the_residual(x, residual, weight):
        case.kernel(x, residual.clone(), weight)

    def clears_the_weight(x, residual, weight):
        case.kernel(x, residual, weight)
        weight.zero_()

    assert check() and "what your kernel writes to residual is wrong" in check(keeps_the_residual).diagnosis
    assert re.search("changed its input weight.*pass may_overwrite=True", check(clears_the_weight).diagnosis)
    assert check(clears_the_weight, may_overwrite=True)


def past_the_end(x):
    return x.as_strided((1,), (1,), x.storage_offset() + x.numel())


def writes_past_the_end(x, weight):
    past_the_end(weight).zero_()
    return fused_rms_norm(x, weight)


def never_writes_the_last_row(x, weight):
    out = torch.empty_like(x)
    out[:-1] = fused_rms_norm(x, weight)[:-1]
    return out


def ignores_the_row_stride(x, weight):
    return fused_rms_norm(x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(1) == 1 else x, weight)


def keeps_its_weight(x, weight, kept={}):  # noqa: B006
    if kept.get("source") is not weight:
        kept.update(source=weight, copy=weight.clone())
    return fused_rms_norm(x, kept["copy"])


@pytest.mark.usefixtures("known_causes_only")
@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (writes_past_the_end, "2 bytes past the end of its input weight"),
        (lambda x, weight: fused_rms_norm(x, weight) + 0 * past_the_end(weight), "reads outside its inputs"),
        (never_writes_the_last_row, r"never writes part of its result \((the last row|row 4)\)"),
        (ignores_the_row_stride, r'only on strided views.*pass contiguous_only=\["x"\]'),
        (keeps_its_weight, "after an in-place update of its inputs"),
        (lambda x, weight: fused_rms_norm(x, weight)[:, :8], r"has the shape \[5, 8\], not \[5, 24\]. \(at tokens=5"),
        (lambda x, weight: fused_rms_norm(x, weight).to(torch.float8_e4m3fn), "less precise than the reference's"),
        (lambda x, weight: x.contigous(), "raised AttributeError"),
    ],
)
def test_faults_of_memory_state_and_form(kernel, words):
    verdict = check_one_shape(kernel)
    assert re.search(words, verdict.diagnosis)
    assert cf.replay(verdict.witness.path, fused_rms_norm) and not cf.replay(verdict.witness.path, kernel, raises=False)


def test_an_input_may_be_declared_contiguous_by_name_or_position():
    assert all(check_one_shape(ignores_the_row_stride, contiguous_only=way) for way in (True, ["x"], [0]))
    assert not check_one_shape(ignores_the_row_stride, contiguous_only=["weight"])


def test_arguments_of_any_kind_reach_the_kernel_and_its_witness():
    def make(tokens):
        table = torch.polar(torch.ones(4), torch.arange(4.0))
        return (
            [torch.randn(8, tokens).T, torch.rand(tokens, 8) > 0.5],
            {"table": table, "lengths": [1, 2]},
            torch.float16,
        )

    def reference(pair, options, dtype, gain=1):
        assert options["lengths"] == [1, 2] and pair[0].stride(0) == 1
        return {"out": (pair[0] * pair[1] * torch.view_as_real(options["table"]).flatten() * gain).to(dtype)}

    check = partial(
        cf.check_kernel, reference=reference, make=make, sizes={"tokens": [3]}, vary_values=False, raises=False
    )
    assert check(reference) and cf.replay(check(partial(reference, gain=2)).witness.path, reference)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"make": lambda tokens, hidden: norm_inputs(tokens, hidden // (tokens != 5))},
            r"make raised ZeroDivisionError.*\(at tokens=5, hidden=24\)",
        ),
        (
            {"reference": lambda x, weight: x @ weight[1:]},
            r"the reference raised RuntimeError.*\(at tokens=5, hidden=24\)",
        ),
        ({"make": lambda tokens, hidden: None}, "make must return a tuple"),
        ({"reference": lambda x, weight: None}, "nothing to check"),
        ({"sizes": {"tokens": 5}}, "takes a range or a list"),
        ({"sizes": {"tokens": range(5, 1)}}, "has no values"),
        ({"contiguous_only": ["y"]}, "contiguous_only has 'y', but the inputs are x, weight"),
    ],
)
def test_a_mistake_in_the_call_is_named(options, words):
    with pytest.raises(cf.InputError, match=words):
        check_one_shape(fused_rms_norm, **options)


@pytest.mark.whole_sweep
@pytest.mark.usefixtures("known_causes_only")
def test_it_finds_that_torch_s_bf16_log_softmax_is_imprecise():
    def kernel(x, weight):
        return x.log_softmax(-1)

    witness = check_norm(kernel, reference=lambda x, weight: x.float().log_softmax(-1).to(x.dtype)).witness
    got, exact = kernel(*witness.args).double(), witness.args[0].double().log_softmax(-1)
    assert ((got - exact).abs() > 4 * torch.finfo(torch.bfloat16).eps * exact.abs()).any()


def gate_into(out, x):
    out.copy_(swept.gated(x.float()))


def clears_its_output_first(out, x):
    gate_into(out.zero_(), x)


@pytest.mark.parametrize("part", [slice(0, 16), slice(16, 32)])
def test_an_input_inside_another_still_shares_its_memory(part):
    def make(tokens):
        x = torch.randn(tokens, 32).bfloat16()
        return x[:, part], x

    check = partial(check_one_shape, reference=gate_into, make=make, sizes={"tokens": [5]})
    assert check(gate_into)
    verdict = check(clears_its_output_first)
    assert "writes to x is wrong" in verdict.diagnosis and cf.replay(verdict.witness.path, gate_into)


def test_inputs_that_overlap_in_part_are_apart_for_both_functions():
    def make(tokens):
        memory = torch.randn(tokens, 40).bfloat16()
        return memory[:, 24:], memory[:, :32]

    assert check_one_shape(gate_into, reference=gate_into, make=make, sizes={"tokens": [5]})


def test_a_sweep_judges_as_one_result_does():
    """It passes a result within one rounding without any noisy run, and that must let nothing more through."""

    def kernel(x, weight, gain):
        return (rms_norm(x.float(), weight.float()) * (gain if len(x) == 1 else 1)).to(x.dtype)

    sizes, inputs = {"tokens": [1, 9], "hidden": [4096]}, norm_inputs(1, 4096)
    for gain, passes in ((1.001, True), (1.006, False)):
        scaled = partial(kernel, gain=gain)
        assert bool(check_norm(scaled, sizes=sizes, vary_values=False)) == passes
        assert bool(cf.assert_matches(scaled(*inputs), rms_norm, *inputs, raises=False)) == passes


@pytest.mark.integration
def test_a_compiled_kernel_with_graph_breaks_runs_under_the_guards():
    def by_sign(x):
        out = torch.zeros(x.shape, device=x.device)
        for sign in (-1, 1):
            rows = torch.where(x[:, 0].sign() == sign)[0]
            out.index_add_(0, rows, x[rows].float() * sign)
        return out

    compiled = torch.compile(by_sign, backend="eager")
    verdict = cf.check_kernel(compiled, by_sign, lambda: torch.randn(9, 8), vary_values=False, raises=False)
    assert verdict, verdict


def test_a_view_of_one_row_is_tried():
    """torch's own `_int_mm` on a CPU has this fault."""

    def kernel(x, weight):
        return fused_rms_norm(x, weight) * (2 if x.stride() == (1, 1) else 1)

    assert "views" in check_norm(kernel, vary_values=False).diagnosis
