from importlib.util import find_spec

import pytest

import conformance as cf

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def h100():
    with cf.emulate.gpu("h100"):
        yield
