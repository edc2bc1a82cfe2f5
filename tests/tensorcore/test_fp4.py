"""The wide step, held against its plain twin and against real GPUs."""

import json

import numpy as np
import pytest
import torch

import conformance as cf
from conformance.arguments.tensors import bits_of, from_bits
from conformance.core.formats import E2M1, E4M3, E8M0
from conformance.reference.packing import pack
from conformance.reference.rounding import f32, values_of
from conformance.skus.loading import shipped_registry
from conformance.tensorcore.plain import wide_step

SCALES = {"ue4m3": E4M3.name, "ue8m0": E8M0.name}


def mma(a, b, c, formats=("e2m1", "e2m1"), scales=(), scale_dtype=None, **options):
    """Codes a [M, K] and b [N, K], with scales [M, blocks] and [N, blocks]."""
    left, right = (
        from_bits(pack(x, 1) if name == "e2m1" else x, "uint8") for x, name in zip((a, b), formats, strict=True)
    )
    if len(scales):
        options |= {"scale_a": from_bits(scales[0], scale_dtype), "scale_b": from_bits(scales[1], scale_dtype).t()}
    return bits_of(
        cf.emulate.mma(left, right.t(), from_bits(c, "float32"), a_dtype=formats[0], b_dtype=formats[1], **options)
    )


def rtx_mismatches(recordings, **options):
    wrong, outputs = {}, 0
    for name, entry in json.loads((recordings / "fp4" / "manifest.json").read_text()).items():
        data, wrong[name] = dict(np.load(recordings / "fp4" / f"{name}.npz")), 0
        formats = entry["decode_a_as"], entry["decode_b_as"]
        if "arithmetic" in options and formats[0] != "e2m1":
            continue
        for tile, d in enumerate(data["d32"]):
            scales = [
                data[key][tile].reshape(len(data[key][tile]), -1) for key in ("scale_a", "scale_b") if key in data
            ]
            got = mma(
                *(data[key][tile] for key in "abc"), formats, scales, SCALES.get(entry.get("scale_fmt")), **options
            )
            wrong[name] += int((got != d).sum())
            outputs += d.size
    return sum(wrong.values()), outputs


@pytest.mark.slow
def test_rtx5070ti_tiles(recordings):
    assert rtx_mismatches(recordings, sku="rtx5070ti") == (0, 118_272)


def test_the_recordings_reject_a_step_that_is_one_bit_off(recordings):
    arithmetic = {"block_length": 64, "group_length": 16, "alignment_bits": 34, "result_bits": 23}
    assert rtx_mismatches(recordings, arithmetic=arithmetic)[0] > 100


def test_b200_vectors(recordings):
    entries = json.loads((recordings / "fp4" / "b200_tcgen05_fp4_few.json").read_text())
    for entry in entries:
        a, b, *scales = (np.array([entry[key]], np.uint8) for key in ("a", "b", "scale_a", "scale_b") if key in entry)
        options = {"sku": "b200", "path": "mixed" if "f8f6f4" in entry["instruction"] else "native"}
        got = mma(
            a, b, np.uint32([[entry["c"]]]), [entry["fmt"]] * 2, scales, SCALES.get(entry.get("scale_fmt")), **options
        )
        assert got.item() == entry["d32"], entry
    assert len(entries) == 15


@pytest.mark.parametrize(("fmt", "codes"), [(E4M3, (0, 128)), (E8M0, (40, 80)), (E8M0, (100, 256))])
def test_the_kernel_equals_its_plain_twin(fmt, codes):
    rng, adder = np.random.default_rng(0), shipped_registry().sku("b200").arithmetic["fp4"]
    a, b = (rng.integers(0, 16, (24, 128), np.uint8) * (rng.random((24, 128)) < rng.random((24, 1))) for _ in range(2))
    scales = rng.integers(*codes, (2, 24, 8)).astype(np.uint8)
    c = f32(rng.standard_normal((24, 24)) * np.exp2(rng.integers(-160, 20, (24, 24))))
    got = mma(a, b, c.astype(np.float32).view(np.uint32), scales=scales, scale_dtype=fmt.name, sku="b200")
    a, b, scales = values_of(a, E2M1), values_of(b, E2M1), values_of(scales, fmt)
    for i, j in np.ndindex(c.shape):
        pairs = list(zip(scales[0, i], scales[1, j], strict=True))
        for step in range(2):
            k = slice(64 * step, 64 * step + 64)
            c[i, j] = wide_step(a[i, k], b[j, k], c[i, j], pairs[4 * step : 4 * step + 4], fmt, adder)
    assert np.array_equal(got.view(np.float32), c, equal_nan=True)


@pytest.mark.parametrize("scaling", ["mx", "nvfp4"])
def test_a_tolerance_survives_a_model_with_no_error(scaling):
    advice = cf.tolerance(
        "scaled-mm", dtype="e2m1", scaling=scaling, shape=(64, 64, 512), sku="b200", out_dtype=torch.float32
    )
    assert 0 < advice.atol < 1e-3 and advice.rtol == 2**-23
