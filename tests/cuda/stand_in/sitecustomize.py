"""Gives every Python process that has this folder on its path the stand-in `cuda` device. It cannot be unloaded."""

import ctypes
import os
import warnings
from types import SimpleNamespace

# torch looks for its CUDA hooks only once, so the library comes first.
ctypes.CDLL(os.environ["STAND_IN_CUDA"])

import torch  # noqa: E402

aten = torch.ops.aten
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", major=9, minor=0, uuid="0", multi_processor_count=132, total_memory=80 << 30
)
# The device draws from the CPU's generator, so its own only has to keep a state.
generator = torch.Generator()


def answering(answer):
    return lambda *args, **kwargs: answer


vars(torch.cuda).update(
    # dynamo needs each to be a function of its own.
    {name: answering(None) for name in ("_lazy_init", "synchronize", "manual_seed_all", "empty_cache", "set_device")},
    is_available=answering(True),
    is_bf16_supported=answering(True),
    is_current_stream_capturing=answering(False),
    device_count=answering(1),
    current_device=answering(0),
    _exchange_device=answering(-1),
    _maybe_exchange_device=answering(-1),
    get_device_properties=answering(H100),
    get_device_capability=answering((H100.major, H100.minor)),
    mem_get_info=answering((8 << 30, H100.total_memory)),
    default_generators=(generator,),
    get_rng_state=lambda device=0: generator.get_state(),
    set_rng_state=lambda state, device=0: generator.set_state(state),
)


def cudnn_batch_norm(x, *rest):
    return *aten.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


def rms_norm(x, shape, weight, epsilon):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    factors = (squares + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon)).rsqrt()
    return (wide * factors * (1 if weight is None else weight)).to(x.dtype).contiguous(), factors


def index_add_in_any_order(out, axis, index, source, *, alpha=1):
    """As atomics do, unless torch was told to be deterministic."""
    order = torch.randperm(len(index), generator=generator, device="cpu")
    order = order.sort().values if torch.are_deterministic_algorithms_enabled() else order
    return out.copy_(
        out.cpu().index_add_(axis, index.cpu()[order], source.cpu().index_select(axis, order), alpha=alpha)
    )


# The operations that only CUDA has, or that it does in another way.
kernels = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    kernels.impl("cudnn_batch_norm", cudnn_batch_norm, "CUDA")
    kernels.impl("index_add_", index_add_in_any_order, "CUDA")
    kernels.impl("_fused_rms_norm", rms_norm, "CUDA")
    backward = aten._fused_rms_norm_backward.default
    kernels.impl(backward, torch._decomp.decomposition_table[backward], "CUDA")
