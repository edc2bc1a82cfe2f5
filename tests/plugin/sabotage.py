"""A pytest plugin that makes the built-in casts to some targets die, as SABOTAGE says: "float32=exit,..."."""

import ctypes
import os
import signal
import time

import pytest


def sticky(x):
    from conformance.engine import call

    def synchronize(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    call.synchronize = synchronize
    return x


def signal_everyone(number):
    os.killpg(0, number)
    time.sleep(60)


DEATHS = {
    "exit": lambda x: os._exit(1),
    "segfault": lambda x: ctypes.string_at(0),
    "hang": lambda x: time.sleep(600),
    "sticky": sticky,
    "ctrl-c": lambda x: signal_everyone(signal.SIGINT),
    "kill": lambda x: signal_everyone(signal.SIGKILL),
}


@pytest.fixture(autouse=True)
def sabotaged(monkeypatch):
    from conformance.subjects import torch_ops

    deaths, real = dict(pair.split("=") for pair in os.environ["SABOTAGE"].split(",")), torch_ops.cast
    monkeypatch.setattr(torch_ops, "cast", lambda fmt: DEATHS[deaths[fmt.short]] if fmt.short in deaths else real(fmt))
