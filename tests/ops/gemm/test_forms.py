"""Forms of a GEMM that are only a combination of a scaling, a layout and a way of stacking."""

from itertools import pairwise

import pytest
import torch

import conformance as cf
from tests.kernels.triggered_faults import scaled

pytestmark = pytest.mark.usefixtures("no_diagnosis")


def by_batch(a, b, scale_a, scale_b, **options):
    return torch.stack([scaled(*each) for each in zip(a, b, scale_a, scale_b, strict=True)])


def from_8x4_tiles(flat, rows, blocks):
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    return flat.view(torch.uint8)[32 * (row // 8 * -(-blocks // 4) + block // 4) + 4 * (row % 8) + block % 4].view(
        flat.dtype
    )


def with_8x4_tiles(a, b, scale_a, scale_b, **options):
    blocks = -(-len(b) // 32)
    return scaled(a, b, from_8x4_tiles(scale_a, len(a), blocks), from_8x4_tiles(scale_b, b.shape[1], blocks).t())


def weight_only_groups(a, b, scale_a, scale_b, offs, bias):
    out = torch.zeros(len(a), b.shape[2], dtype=a.dtype)
    for group, (start, stop) in enumerate(pairwise([0, *offs.tolist()])):
        out[start:stop] = a[start:stop].double() @ b[group].double() * scale_b[group] + bias[group]
    return out


FORMS = {
    **{
        f"float scales on blocks of {length}": (cf.check_scaled_mm, scaled, {"scaling": ((1, length), (length, 1))})
        for length in (32, 64, 256)
    },
    "e8m0 scales on 128-blocks": (cf.check_scaled_mm, scaled, {"scaling": "128x128", "scale_dtype": "e8m0"}),
    "batched": (cf.check_scaled_mm, by_batch, {"scaling": "row", "batched": True}),
    "8x4 tiles": (cf.check_scaled_mm, with_8x4_tiles, {"scaling": "mx", "scale_layout": "swizzled-8x4"}),
    "weight-only groups with a bias": (
        cf.check_grouped_mm,
        weight_only_groups,
        {"scaling": "row", "dtype": "bfloat16", "b_dtype": "e4m3", "bias": True},
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize(("check", "kernel", "options"), FORMS.values(), ids=FORMS)
def test_a_right_kernel_passes_and_one_that_shifts_its_scales_fails(check, kernel, options):
    def shifted(a, b, scale_a, scale_b, *args, **kwargs):
        return kernel(
            a, b, scale_a, scale_b.contiguous().view(torch.uint8).roll(4).view(scale_b.dtype), *args, **kwargs
        )

    verdict = check(kernel, **options)
    assert {"probes", "bound"} <= set(verdict.layers) and "partial" not in verdict.coverage
    assert check(shifted, raises=False, **options).mismatched
