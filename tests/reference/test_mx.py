import gfloat
import numpy as np
import pytest
from gfloat.formats import format_info_mxfp8_e4m3

import conformance as cf
from conformance.core.formats import FP32, OCP_FP8
from conformance.core.scaling import MX, SCALE_MODES
from conformance.engine.comparison import differ
from conformance.ops.quantize.inputs.blocks import Blocks
from conformance.reference import decode, mx_cast, plain, swizzle_scales, unswizzle_scales


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", SCALE_MODES)
@pytest.mark.parametrize("element", OCP_FP8, ids=lambda each: each.short)
def test_the_kernel_agrees_with_its_plain_twin(element, mode, dtype):
    cases = Blocks(FP32, element, MX, element.max, 32)
    hard = [cases.thresholds(), cases.ties(), cases.zeros(), cases.holding(np.nan), cases.holding(np.inf)]
    blocks = np.concatenate([each[:: len(each) // 40 + 1] for each in hard]).view(np.float32)
    codes, scales = mx_cast(blocks.astype(dtype), element.name, mode)
    twin_codes, twin_scales = zip(*(plain.mx_block(block, element, mode) for block in blocks.tolist()), strict=True)
    assert scales.ravel().tolist() == list(twin_scales)
    assert not differ(decode(codes, element.name), decode(twin_codes, element.name)).any()


@pytest.mark.parametrize(
    ("amax", "expected"),
    [
        (256, (127, 127, 127, 127)),
        (257, (127, 127, 128, 127)),
        (448, (127, 127, 128, 127)),
        (np.nextafter(448, 500), (127, 128, 128, 127)),
        (np.nextafter(496, 0), (127, 128, 128, 127)),
        (496, (127, 128, 128, 128)),
        (np.nextafter(512, 0), (127, 128, 128, 128)),
        (0, (0, 0, 0, 0)),
        (1e300, (254, 254, 254, 254)),
        (np.inf, (255, 255, 255, 255)),
    ],
)
def test_scales_at_each_threshold(amax, expected):
    block = np.append(np.zeros(31), -amax)
    assert tuple(mx_cast(block, "e4m3", mode)[1].item() for mode in ("floor", "rceil", "ceil", "even")) == expected


def test_floor_agrees_with_gfloat():
    for block in np.random.default_rng(0).standard_normal((50, 32)) * np.exp2(np.arange(-25, 25))[:, None]:
        codes, scale = mx_cast(block, "e4m3", "floor")
        theirs = gfloat.quantize_block(format_info_mxfp8_e4m3, block, gfloat.compute_scale_amax)
        assert np.array_equal(decode(codes, "e4m3") * decode(scale, "e8m0"), theirs)


def test_any_axis():
    x = np.random.default_rng(0).standard_normal((3, 64, 5))
    codes, scales = mx_cast(x, "e5m2", axis=1)
    assert scales.shape == (3, 2, 5)
    assert [each.tolist() for each in mx_cast(x[2, :, 4], "e5m2")] == [
        codes[2, :, 4].tolist(),
        scales[2, :, 4].tolist(),
    ]
    with pytest.raises(cf.InputError, match="blocks of 32"):
        mx_cast(x, "e5m2")


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9)])
def test_swizzle_is_cublas_s(shape):
    scales = np.arange(1, shape[0] * shape[1] + 1).reshape(shape)
    flat, (r, c) = swizzle_scales(scales), np.indices(shape)
    offsets = 512 * (r // 128 * -(-shape[1] // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    assert np.array_equal(flat[offsets], scales) and flat.sum() == scales.sum()
    assert np.array_equal(unswizzle_scales(flat, *shape), scales)
