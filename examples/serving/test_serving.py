"""Paged attention, an in-place norm, W8A8 and W4A16 under `check_kernel`. Run with `pytest examples/serving`.

Plain torch code stands in for your kernels. The ranges are small so that this runs quickly; give yours in full.
"""

import pytest
import torch
import torch.nn.functional as F

import conformance as cf

pytestmark = pytest.mark.sku
PAGE, HEADS, WIDTH, GROUP = 16, 2, 64, 32


def test_paged_attention():
    def make(sequences, longest):
        pages = -(-longest // PAGE)
        keys, values = torch.randn(2, sequences * pages, PAGE, HEADS, WIDTH).bfloat16()
        lengths = torch.randint(1, longest + 1, (sequences,))
        lengths[0] = longest
        table = torch.randperm(sequences * pages).view(sequences, pages)
        return torch.randn(sequences, HEADS, WIDTH).bfloat16(), keys, values, table, lengths

    def reference(q, keys, values, table, lengths):
        rows = []
        for query, pages, length in zip(q.float(), table, lengths.tolist(), strict=True):
            k, v = (cache[pages].flatten(0, 1)[:length].float() for cache in (keys, values))
            weights = (torch.einsum("hd,thd->ht", query, k) / WIDTH**0.5).softmax(-1)
            rows.append(torch.einsum("ht,thd->hd", weights, v))
        return torch.stack(rows).to(q.dtype)

    def kernel(q, keys, values, table, lengths):
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
        is_used = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(q[:, :, None], k, v, is_used)[:, :, 0]

    cf.check_kernel(kernel, reference, make, sizes={"sequences": [1, 3], "longest": range(1, 130)})


def test_add_and_norm_in_place():
    """Whatever the reference writes is a result. A change to `weight` would be a fault."""

    def make(tokens, hidden):
        return *torch.randn(2, tokens, hidden).bfloat16(), torch.randn(hidden).bfloat16()

    def reference(x, residual, weight):
        residual += x
        wide = residual.float()
        x.copy_(weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype))

    def kernel(x, residual, weight):
        total = x.float() + residual
        residual.copy_(total)
        x.copy_(F.rms_norm(total, weight.shape, weight.float(), 1e-6))

    cf.check_kernel(kernel, reference, make, sizes={"tokens": range(1, 34), "hidden": [64, 1000]})


def test_w8a8():
    """The scales come from the drawn weights, so they stay right when the check replaces the draws."""

    def quantised(x):
        scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
        return (x / scale).round().to(torch.int8), scale

    def make(tokens, hidden):
        return torch.randn(tokens, hidden).bfloat16(), *quantised(torch.randn(64, hidden))

    def reference(x, weights, scales):
        codes, scale = quantised(x)
        return ((codes * scale) @ (weights * scales).T).to(x.dtype)

    def kernel(x, weights, scales):
        codes, scale = quantised(x)
        # On CUDA, _int_mm needs more than 16 rows.
        sums = torch._int_mm(F.pad(codes, (0, 0, 0, 17)).contiguous(), weights.contiguous().T)[: len(x)]
        return (sums * scale * scales.T).to(x.dtype)

    cf.check_kernel(kernel, reference, make, sizes={"tokens": range(1, 34), "hidden": [64, 1024]})


def test_w4a16():
    """The kernel rounds each dequantised weight to bf16, as Marlin does. The default tolerance allows for that."""

    def make(tokens, hidden):
        weights = torch.randn(64, hidden // GROUP, GROUP)
        scales = (weights.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 7).bfloat16()
        codes = ((weights / scales).round().clamp(-8, 7) + 8).to(torch.uint8).flatten(1)
        return torch.randn(tokens, hidden).bfloat16(), codes[:, ::2] | codes[:, 1::2] << 4, scales

    def unpacked(packed):
        return (torch.stack([packed & 15, packed >> 4], -1).to(torch.int8) - 8).reshape(len(packed), -1, GROUP)

    def reference(x, packed, scales):
        return (x.float() @ (unpacked(packed) * scales.float()).flatten(1).T).to(x.dtype)

    def kernel(x, packed, scales):
        return (x.float() @ (unpacked(packed) * scales).flatten(1).float().T).to(x.dtype)

    cf.check_kernel(kernel, reference, make, sizes={"tokens": range(1, 34), "hidden": [GROUP, 1024]})
