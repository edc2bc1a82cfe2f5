"""The model and the verdicts, held against outputs of real GPUs."""

import json

import numpy as np
import pytest

import conformance as cf
from conformance.arguments.tensors import bits_of, from_bits
from tests.tensorcore.recorded import tensor, whole_gemms

ADDERS = {"v100": {"arithmetic": "volta-16bit"}, "a2": {"sku": "a2"}}


def mismatches(a, b, c, d, formats, scales=None, **options):
    """Tiles a [T,M,K], b [T,N,K], c and d [T,M,N] go down the diagonal of a larger product, many at a time."""
    wrong, (m, n) = 0, c.shape[1:]
    for start in range(0, len(a), step := max(64 // m, 1)):
        part, count = slice(start, start + step), len(a[start : start + step])
        grid, diagonal = np.zeros((count, m, count, n), c.dtype), np.arange(count)
        grid[diagonal, :, diagonal] = c[part]
        if scales:
            options["scale_a"] = from_bits(scales[0][part].reshape(-1, 1), "uint8")
            options["scale_b"] = from_bits(scales[1][part].reshape(1, -1), "uint8")
        left, right = (tensor(x[part].reshape(-1, x.shape[2]), name) for x, name in zip((a, b), formats, strict=True))
        addend = tensor(grid.reshape(count * m, -1), "fp32" if c.itemsize == 4 else "fp16")
        got = bits_of(cf.emulate.mma(left, right.t(), addend, **options)).reshape(grid.shape)
        wrong += int((got[diagonal, :, diagonal] != d[part]).sum())
    return wrong


def vectors(a, b, c, d):
    return a[:, None], b[:, None], c[:, None, None], d[:, None, None]


@pytest.mark.slow
def test_toolbox_vectors(recordings):
    outputs = 0
    for path in sorted((recordings / "toolbox").glob("*.npz")):
        (gpu, fmt), data = path.stem.split("_"), dict(np.load(path))
        for c, d in [("c", "d32")] + [("c16", "d16")] * ("d16" in data):
            lowered = fmt[0] == "e" and (gpu == "b200" or (gpu[0] == "h" and d == "d16"))
            options = ADDERS.get(gpu, {"sku": gpu}) | {"path": "lowered" if lowered else "native"}
            assert mismatches(*vectors(data["a"], data["b"], data[c], data[d]), (fmt, fmt), **options) == 0, (path, d)
            outputs += len(data[d])
    assert outputs == 240_000


def test_rtx5070ti_and_a100_tiles(recordings):
    outputs, manifest = 0, json.loads((recordings / "tiles" / "manifest.json").read_text())
    for name, entry in manifest.items():
        data = np.load(recordings / "tiles" / f"{name}.npz")
        d = data["d32" if "d32" in data else "d16"]
        scales = (data["scale_a"], data["scale_b"]) if "scale_a" in data else None
        formats = entry["fmt_a"], entry["fmt_b"]
        assert mismatches(data["a"], data["b"], data["c"], d, formats, scales, sku=entry["gpu"]) == 0, name
        outputs += d.size
    assert outputs == 250_368


def rtx4060_mismatches(recordings, **options):
    data, wrong, outputs = np.load(recordings / "tiles" / "rtx4060_fp8_acc32.npz"), 0, 0
    for name in [key[:-2] for key in data if key.endswith(".a")]:
        _, fmt_a, fmt_b, layout = name.split("_")
        arrays = [data[f"{name}.{part}"] for part in ("a", "b", "c", "d32")]
        wrong += mismatches(*(vectors(*arrays) if layout == "vector" else arrays), (fmt_a, fmt_b), **options)
        outputs += arrays[3].size
    return wrong, outputs


def test_rtx4060_tiles(recordings):
    assert rtx4060_mismatches(recordings, sku="rtx4060") == (0, 616_077)


def test_the_recordings_reject_a_model_that_is_one_bit_off(recordings):
    arithmetic = {"block_length": 16, "alignment_bits": 14, "result_bits": 13}
    assert rtx4060_mismatches(recordings, arithmetic=arithmetic)[0] == 42_386


def test_b200_tcgen05_vectors(recordings):
    entries = json.loads((recordings / "tiles" / "b200_tcgen05_few.json").read_text())
    for entry in entries:
        word = {"tf32": np.uint32, "bf16": np.uint16, "fp16": np.uint16}.get(entry["fmt"], np.uint8)
        arrays = [np.array([entry[key]], word if key in "ab" else np.uint32) for key in ("a", "b", "c", "d32")]
        assert mismatches(*vectors(*arrays), [entry["fmt"]] * 2, sku="b200") == 0, entry
    assert len(entries) == 13


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "count"), [("h100", 53), ("rtx4060", 181)])
def test_whole_gemms_are_reproduced_and_pass_their_own_tolerance(recordings, gpu, count):
    gemms = list(whole_gemms(recordings, gpu))
    for entry, a, b, scales, d in gemms:
        plan = {"splits": entry["splits"], "partials": "pairwise" if entry["scheme"] == "pairwise" else "float32"}
        plan |= {"split": "interleaved", "tile": 64} if gpu == "rtx4060" else {}
        got = cf.emulate.scaled_mm(
            a, b, **scales, out_dtype=d.dtype, use_fast_accum=entry["fast_accum"], sku=gpu, **plan
        )
        assert np.array_equal(bits_of(got), bits_of(d)), entry
        # Lone outputs, and inputs that were built to cancel, can be as small as the error that is allowed.
        may_vanish = d.numel() == 1 or "adv_split" in str(entry)
        cf.assert_gemm_close(d, a, b, **scales, sku=gpu, fast_accum=entry["fast_accum"], allow_zeros=may_vanish)
    assert len(gemms) == count


def test_short_h100_gemms_fail_blackwell_s_tolerance(recordings):
    passed = [
        cf.assert_gemm_close(d, a, b, **scales, sku="b200", fast_accum=entry["fast_accum"], raises=False).passed
        for entry, a, b, scales, d in whole_gemms(recordings, "h100")
        if entry["out"] == "fp32" and len(b) <= 128
    ]
    assert (len(passed), passed.count(False)) == (10, 9)
