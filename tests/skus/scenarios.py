"""Runs detection scenarios in a process that has loaded the fake NVML. Arguments and results are JSON."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from conformance.core.errors import InputError
from conformance.skus import detection
from conformance.skus.loading import shipped_registry
from conformance.skus.nvml import gpus_can_be_shared


def play(gpus="", error="", cuda=(), hip=None, launch_error=None):
    """`cuda` lists (name, major, minor, SM count, uuid) for each device that torch sees."""
    os.environb[b"FAKE_GPUS"], os.environ["FAKE_ERROR"] = gpus.encode("latin-1"), error
    fields = ("name", "major", "minor", "multi_processor_count", "uuid")
    with (
        mock.patch.object(torch.version, "hip", hip),
        mock.patch.object(torch, "ones", side_effect=launch_error and RuntimeError(launch_error)),
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: bool(cuda),
            device_count=lambda: len(cuda),
            get_arch_list=lambda: ["sm_80", "sm_90"],
            current_device=lambda: 0,
            get_device_properties=lambda name: SimpleNamespace(**dict(zip(fields, cuda[int(name[5:])], strict=True))),
        ),
    ):
        detection.require_kernels.cache_clear()
        listed = [each.model_dump() for each in detection.list_devices(shipped_registry())]
        try:
            return {
                "listed": listed,
                "run": detection.detect(shipped_registry()).model_dump(),
                "shared": gpus_can_be_shared(),
            }
        except InputError as refusal:
            return {"listed": listed, "refused": str(refusal)}


if __name__ == "__main__":
    print(json.dumps({name: play(**scenario) for name, scenario in json.loads(sys.argv[1]).items()}))
