"""Detection through the real pynvml, against a compiled fake library."""

import csv
import json
import subprocess
from pathlib import Path

import pytest

from tests.helpers import python

H100, RTX, A100 = "NVIDIA H100 80GB HBM3|9|0|0;", "NVIDIA GeForce RTX 5090|12|0|0;", "NVIDIA A100 80GB PCIe|8|0|1;"
CUDA_H100 = ["NVIDIA H100 80GB HBM3", 9, 0, 132, "0"]
ERRORS = {
    "nvmlInitWithFlags:9": "DriverNotLoaded",
    "nvmlInitWithFlags:12": "no record",
    "nvmlInitWithFlags:18": "LibRmVersionMismatch",
    "nvmlInitWithFlags:4": "NoPermission",
    "nvmlDeviceGetHandleByUUID:6": "no record",
    "nvmlDeviceGetHandleByUUID:15": "no record",
    "nvmlDeviceGetName:3": "NotSupported",
    "nvmlDeviceGetUUID:4": "NoPermission",
    "nvmlDeviceGetCudaComputeCapability:13": "FunctionNotFound",
    "nvmlSystemGetDriverVersion:3": "NotSupported",
    "nvmlDeviceGetCount_v2:15": "",
    "nvmlDeviceGetMigMode:4": "",
    "nvmlShutdown:1": "",
}
SCENARIOS = {
    "no cuda": {"gpus": H100 + RTX},
    "mixed": {"gpus": H100 + RTX + A100, "cuda": [["NVIDIA GeForce RTX 5090", 12, 0, 170, "1"], CUDA_H100]},
    "relabelled": {"gpus": "NVIDIA L20D|8|9|0;", "cuda": [["NVIDIA L20D", 10, 3, 148, "0"]]},
    "mig": {"gpus": H100 + A100, "cuda": [["NVIDIA A100 80GB PCIe MIG 1g.10gb", 8, 0, 14, "slice-1"]]},
    "mig, parent hidden": {
        "gpus": A100,
        "cuda": [["NVIDIA A100 80GB PCIe MIG 1g.10gb", 8, 0, 14, "slice-0"]],
        "error": "nvmlDeviceGetDeviceHandleFromMigDeviceHandle:4",
    },
    "lost": {"gpus": H100 + RTX, "error": "nvmlDeviceGetHandleByIndex_v2:15:0"},
    "wsl": {"gpus": "\xf8\x95\xa0|9|0|0;", "cuda": [CUDA_H100]},
    "future": {"gpus": "NVIDIA Graphics Device|10|9|0;", "cuda": [["NVIDIA Graphics Device", 10, 9, 212, "0"]]},
    "no kernels": {
        "gpus": RTX,
        "cuda": [["NVIDIA GeForce RTX 5090", 12, 0, 170, "0"]],
        "launch_error": "CUDA error: no kernel image is available for execution on the device\nCompile with...",
    },
    "exclusive": {"gpus": "exclusive H100|9|0|0;", "cuda": [CUDA_H100]},
    "rocm": {"cuda": [["AMD Radeon", 12, 0, 64, "0"]], "hip": "6.4"},
    **{error: {"gpus": H100, "cuda": [CUDA_H100], "error": error} for error in ERRORS},
    **{f"{error}, no cuda": {"gpus": H100, "error": error} for error in ERRORS},
}


def compiled(folder, *flags):
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def played(library, scenarios):
    result = python("-m", "tests.skus.scenarios", json.dumps(scenarios), env=library)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="module")
def seen(library):
    return played(library, SCENARIOS)


def column(devices, key):
    return [each[key] for each in devices]


@pytest.mark.slow
def test_every_known_gpu_name(library, gpu_table):
    def family(row):
        if row["architecture"] == "blackwell":
            return {"10": "blackwell-datacenter", "11": "thor", "12": "blackwell-rtx"}[row["capability"][:2]]
        return row["architecture"] if row["architecture"] in ("hopper", "ada", "ampere") else "unknown"

    rows = list(csv.DictReader(gpu_table.read_text().splitlines()))
    gpus = "".join(f"{row['name']}|{(row['capability'] or '0.0').replace('.', '|')}|0;" for row in rows)
    result = python("-m", "conformance", "detect", "--json", env=library | {"FAKE_GPUS": gpus})
    assert [(each["name"], each["sku"]) for each in json.loads(result.stdout)] == [
        (row["name"], family(row)) for row in rows
    ]
    assert len(rows) > 60


@pytest.mark.slow
def test_gpus_that_torch_cannot_use_are_listed_and_the_run_is_cpu(seen):
    assert column(seen["no cuda"]["listed"], "sku") == ["hopper", "blackwell-rtx"]
    assert seen["no cuda"]["run"]["sku"] == "cpu" and "NVIDIA H100 80GB HBM3" in seen["no cuda"]["run"]["notices"][0]


def test_devices_are_joined_by_uuid_not_by_index(seen):
    listed = seen["mixed"]["listed"]
    assert column(listed, "sku") == ["blackwell-rtx", "hopper", "ampere"]
    assert column(listed, "device") == ["cuda:0", "cuda:1", ""] and column(listed, "mig") == [False, False, True]
    assert column(listed[:2], "notices") == [[], []] and listed[0]["versions"]["driver"] == "580.126.09"


def test_cuda_wins_a_disagreement_and_both_are_reported(seen):
    run = seen["relabelled"]["run"]
    assert run["sku"] == "blackwell-datacenter" and "8.9" in run["notices"][0] and "10.3" in run["notices"][0]


def test_a_mig_slice(seen):
    for name in ("mig", "mig, parent hidden"):
        assert [seen[name]["run"][key] for key in ("sku", "mig", "sm_count")] == ["ampere", True, 14]
    assert column(seen["mig"]["listed"], "sku") == ["ampere", "hopper"]


def test_a_lost_gpu_does_not_hide_the_others(seen):
    assert column(seen["lost"]["listed"], "sku") == ["unknown", "blackwell-rtx"]
    assert "GpuIsLost" in seen["lost"]["listed"][0]["notices"][0]


def test_a_name_that_is_not_text(seen):
    assert seen["wsl"]["run"]["name"] == CUDA_H100[0] and "UnicodeDecodeError" in seen["wsl"]["run"]["notices"][0]


@pytest.mark.parametrize("name", ["future", "rocm"])
def test_an_unknown_gpu_gets_a_notice_and_no_neighbour_s_sku(seen, name):
    assert seen[name]["run"]["sku"] == "unknown" and "no SKU matches" in seen[name]["run"]["notices"][-1]


def test_a_rocm_device_has_no_capability_to_match_nvidia_s_ranges(seen):
    assert seen["rocm"]["run"]["capability"] is None and seen["future"]["run"]["capability"] == "10.9"


def test_a_gpu_that_the_wheel_has_no_kernels_for_is_listed_and_refused_with_the_reason(seen):
    refusal = seen["no kernels"]["refused"]
    assert all(part in refusal for part in ("RTX 5090", "12.0", "no kernel image", "sm_80, sm_90"))
    assert seen["no kernels"]["listed"][0]["notices"] == [refusal]


@pytest.mark.parametrize("error", ERRORS)
def test_no_nvml_error_stops_a_run(seen, error):
    assert seen[error]["run"]["sku"] == "hopper" and ERRORS[error] in " ".join(seen[error]["run"]["notices"])
    assert seen[f"{error}, no cuda"]["run"]["sku"] == "cpu"


@pytest.mark.slow
def test_a_library_older_than_the_binding(tmp_path):
    result = played(compiled(tmp_path, "-DOLD_DRIVER"), {"old": {"gpus": H100, "cuda": [CUDA_H100]}})
    assert result["old"]["run"]["sku"] == "hopper" and result["old"]["run"]["versions"]["driver"] == "580.126.09"


@pytest.mark.integration
def test_requiring_a_gpu_that_only_nvml_sees_fails(library, tmp_path):
    arguments = "run", "--require", "h100", "--report", tmp_path, "--", "-k", "cast/e5m2/float32"
    result = python("-m", "conformance", *arguments, env=library | {"FAKE_GPUS": H100})
    assert result.returncode == 1 and "SKU hopper is required" in result.stdout and "NVML sees" in result.stdout
    (record,) = tmp_path.iterdir()
    assert record.name.startswith("not-started") and "is required" in record.read_text()


def test_a_gpu_in_exclusive_process_mode_gets_no_second_process(seen):
    assert seen["mixed"]["shared"] and not seen["exclusive"]["shared"]
