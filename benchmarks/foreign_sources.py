"""Imports single files of vLLM and SGLang, as `vllm(path)` and `sglang(path)`."""

import importlib.abc
import importlib.util
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl

FOLDERS = {name: Path(spec.origin).parent for name in ("vllm", "sglang") if (spec := importlib.util.find_spec(name))}


class _TheRest(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """vLLM and SGLang do not import without a GPU. The kernels' files need little of them, so the rest is a mock."""

    def find_spec(self, name, path, target=None):
        project, *inner = name.split(".")
        if project in FOLDERS and name.endswith("attention_helpers"):  # these hold parts of kernels
            return importlib.util.spec_from_file_location(name, FOLDERS[project].joinpath(*inner).with_suffix(".py"))
        return importlib.util.spec_from_loader(name, self, is_package=True) if project in FOLDERS else None

    def create_module(self, spec):
        platform = mock.MagicMock(
            **{f"is_{each}.return_value": False for each in ("cuda", "rocm", "xpu", "cuda_alike", "arch_support_pdl")}
        )
        known = {"tl": tl, "triton": triton, "current_platform": platform, "RCP_LN2": 1.4426950408889634}
        known |= dict.fromkeys(
            ("is_hip", "is_cpu", "is_xpu", "is_arch_support_pdl", "is_batch_invariant_mode_enabled"), lambda: False
        )
        known["triton_kernel_dispatcher_with_warmup"] = _launching
        known["current_arch"] = lambda: mock.MagicMock(props=torch.cuda.get_device_properties(0))
        known["get_fp8_min_max"] = lambda: (-448.0, 448.0)
        platform.fp8_dtype.return_value = torch.float8_e4m3fn
        known["unpack_aux_tensors"] = lambda *_: (None, 0, 0, 0)
        return mock.MagicMock(__path__=[], __spec__=spec, register_op=_as_it_is, **known)

    def exec_module(self, module):
        pass


def _as_it_is(function=None, **options):
    return mock.MagicMock(plain=function) if function else _as_it_is


def _launching(kernel, **options):
    """vLLM's decorator for a function that returns the grid and the arguments of a kernel."""

    def decorator(function):
        def launch(*args, **kwargs):
            grid, arguments = function(*args, **kwargs)
            kernel[grid](**arguments)

        return launch

    return decorator


sys.meta_path.insert(0, _TheRest())


@cache
def source_file(project, path):
    name = ".".join([project, *Path(path).with_suffix("").parts])
    spec = importlib.util.spec_from_file_location(name, FOLDERS[project] / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


vllm, sglang = partial(source_file, "vllm"), partial(source_file, "sglang")
