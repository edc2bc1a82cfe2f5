"""Runs detection scenarios in a process that has loaded the fake NVML. Arguments and results are JSON."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from conformance.skus import detection
from conformance.skus.loading import shipped_registry


def play(gpus="", error="", cuda=(), hip=None):
    """`cuda` lists (name, major, minor, SM count, uuid) for each device that torch sees."""
    os.environb[b"FAKE_GPUS"], os.environ["FAKE_ERROR"] = gpus.encode("latin-1"), error
    fields = ("name", "major", "minor", "multi_processor_count", "uuid")
    with (
        mock.patch.object(torch.version, "hip", hip),
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: bool(cuda),
            device_count=lambda: len(cuda),
            current_device=lambda: 0,
            get_device_properties=lambda name: SimpleNamespace(**dict(zip(fields, cuda[int(name[5:])], strict=True))),
        ),
    ):
        listed, run = detection.list_devices(shipped_registry()), detection.detect(shipped_registry())
    return {"listed": [each.model_dump() for each in listed], "run": run.model_dump()}


if __name__ == "__main__":
    print(json.dumps({name: play(**scenario) for name, scenario in json.loads(sys.argv[1]).items()}))
