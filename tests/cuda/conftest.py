import hashlib
import subprocess
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.skus.test_detection import H100, compiled

STAND_IN = Path(__file__).with_name("stand_in")
# These run only in a process that has the device.
collect_ignore = [] if torch.cuda.is_available() else ["on_the_device.py"]


def built(folder):
    source, of_torch = STAND_IN / "device.cpp", Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch.__version__} {of_torch}".encode()).hexdigest()[:16]
    library = folder / f"{key}.so"
    with FileLock(folder / "lock"):
        if not library.exists():
            command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{of_torch}/include", source, "-o", folder / "new"]
            linking = [f"-L{of_torch}/lib", f"-Wl,-rpath,{of_torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, *linking], check=True)
            (folder / "new").rename(library)
    return library


@pytest.fixture(scope="session")
def stand_in(pytestconfig, tmp_path_factory):
    """The environment of a process that sees an H100, through torch and through NVML. It is no GPU."""
    if torch.version.cuda:
        pytest.skip("the stand-in needs the CPU build of torch")
    cache = getattr(pytestconfig, "cache", None)
    library = built(cache.mkdir("stand-in-cuda") if cache else tmp_path_factory.mktemp("cuda"))
    nvml = compiled(tmp_path_factory.mktemp("nvml")) | {"FAKE_GPUS": H100, "CUDA_VISIBLE_DEVICES": "0"}
    return nvml | {"STAND_IN_CUDA": str(library), "PYTHONPATH": f"{STAND_IN}:{STAND_IN.parents[2]}"}
