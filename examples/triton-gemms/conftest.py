from contextlib import nullcontext

import pytest
import torch

import conformance as cf


@pytest.fixture(autouse=True)
def gpu():
    with nullcontext() if torch.cuda.is_available() else cf.emulate.gpu("h100"):
        yield
