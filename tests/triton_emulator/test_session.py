"""What code sees inside the context, and that nothing of it is left afterwards."""

import sys
from textwrap import dedent

import pytest
import torch
import triton
from torch.overrides import _get_current_function_mode_stack

import conformance as cf
from conformance.core.launches import Watch, watching
from conformance.skus import context
from conformance.triton_emulator.session import configurations_in_turn
from tests.helpers import only_report, outcomes_of, overlay, python
from tests.kernels import in_triton


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors"), [("H100", (9, 0), 132), ("rtx4090", (8, 9), 128), ("ada", (8, 9), 142)]
)
def test_torch_cuda_describes_the_gpu(name, capability, multiprocessors):
    with cf.emulate.gpu(name):
        x = torch.ones(2).cuda()
        with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()), torch.device("cuda"):
            assert torch.cuda.is_available() and torch.cuda.get_device_capability() == capability
            assert torch.cuda.get_device_properties(x.device).multi_processor_count == multiprocessors
            assert torch.nn.Linear(2, 2).to("cuda")(torch.ones(2)).is_cuda and x.device == torch.device("cuda", 0)
        assert triton.runtime.driver.active.get_current_target().arch == 10 * capability[0] + capability[1]
        assert x.cpu().data_ptr() != x.data_ptr()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return in_triton.add(x, x)

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.is_cuda and gradient.device.type == "cuda"
        return in_triton.add(gradient, gradient + torch.zeros(1, device="cuda"))


def test_a_backward_pass_sees_the_gpu_too(h100):
    assert cf.assert_gradients_match(Doubling.apply, lambda x: 2 * x, torch.randn(40, device="cuda").requires_grad_())


def test_a_kernel_without_a_launch_is_said_to_have_the_cpu_s_arithmetic(h100):
    assert "no Triton kernel" in cf.check_kernel(torch.neg, torch.neg, lambda: torch.randn(9), device="cuda").coverage


def state():
    owners = torch, torch.cuda, torch.cuda.device, torch.accelerator, torch.version, torch.Tensor, triton.runtime.driver
    owners += triton.runtime.JITFunction, triton.runtime.Autotuner
    others = _get_current_function_mode_stack(), torch._dynamo.eval_frame._stance, context.current().environment
    return [dict(vars(owner)) for owner in owners], others


def test_leaving_restores_everything_also_after_an_error_and_beside_a_real_driver(monkeypatch):
    with cf.emulate.gpu("h100"):
        in_triton.add(torch.ones(1), torch.ones(1))
    monkeypatch.setattr(triton.runtime.driver, "_active", object())
    before = state()
    with pytest.raises(ZeroDivisionError), cf.emulate.gpu("h100"):
        kept = torch.cuda.is_available
        with cf.emulate.gpu("b200"):
            assert torch.cuda.get_device_capability() == (10, 0)
        assert torch.cuda.get_device_capability() == (9, 0)
        raise ZeroDivisionError
    assert state() == before and kept() == torch.cuda.is_available() and 0 not in in_triton._add.device_caches


def test_on_a_real_gpu_a_check_chooses_the_configuration_and_nothing_is_timed():
    class Launched:
        fn = staticmethod(lambda size: None)

        def run(self, size, **options):
            return size

    tuner = triton.runtime.Autotuner(Launched(), ["size"], [triton.Config({"size": n}) for n in (1, 2)], [], None, None)
    with configurations_in_turn(), watching(Watch(configuration=1)):
        assert tuner.run() == 2 and not tuner.cache


def test_an_overlay_can_add_a_gpu(tmp_path):
    text = """
        skus:
          small:
            capabilities: ["9.1"]
            arithmetic: {float16: hopper-16bit}
            boards: [{name: Small, capability: 9.0, multiprocessors: 4, shared_memory: 1024, memory_gib: 1}]
    """
    with context.activated(context.Context(overlay(tmp_path, dedent(text)))), cf.emulate.gpu("small"):
        assert torch.cuda.get_device_name() == "Small"
        with pytest.raises(triton.OutOfResources):
            in_triton.attention(*torch.ones(3, 1, 8, 32).half())


def test_each_obstacle_has_a_clear_error(monkeypatch):
    with pytest.raises(cf.InputError, match="cpu has no `boards`"), cf.emulate.gpu("cpu"):
        pass
    monkeypatch.setattr(triton.runtime.JITFunction, "_do_compile", lambda self, key: None)
    with pytest.raises(cf.InputError, match=r"Triton 3.* is not supported .* 3\.6 to 3\.9"), cf.emulate.gpu("h100"):
        pass
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(cf.InputError, match="Triton is not installed"), cf.emulate.gpu("h100"):
        pass


USERS_TESTS = """
import pytest, torch
import conformance as cf

@pytest.mark.sku(requires="cuda")
def test_right(device):
    assert device.type == "cuda"
    cf.check_kernel(torch.neg, torch.neg, lambda: torch.randn(8, device=device))

@pytest.mark.sku
def test_known():
    cf.check_kernel(torch.abs, torch.neg, lambda: torch.randn(8))

@pytest.mark.sku
def test_native():
    torch.ops.our_extension.negate(torch.ones(1))
"""
KNOWN = """
expected_failures:
  known: {tests: test_it.py::test_known, raises: Mismatch, reason: It is wrong., evidence: reported, when: {skus: h100}}
"""


@pytest.mark.integration
def test_a_user_s_tests_run_as_the_gpu_from_conftest_on(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.get_device_capability() == (9, 0)")
    (tmp_path / "test_it.py").write_text(USERS_TESTS)
    (tmp_path / "ours.yaml").write_text(KNOWN)
    result = python("-m", "conformance", "run", "--emulate=h100", "--tests=.", "--skus=ours.yaml", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    report = only_report(tmp_path / "reports")
    outcomes = {name.rpartition("_")[2]: outcome for name, outcome in outcomes_of(report).items()}
    assert outcomes == {"right": "passed", "known": "xfailed", "native": "unsupported"}
    assert (report.environment.origin, report.environment.sku) == ("emulated", "hopper")
