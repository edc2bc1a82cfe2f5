"""The private names of torch that may change. Each is looked up when it is first needed, and breaks only its feature.

`TorchDispatchMode`, `_pytree`, `_make_wrapper_subclass` and `_schema` are used directly, as all of torch's own tensor
subclasses use them. The emulator's stand-in for `torch.cuda` has its own few, and is imported only when asked for.
"""

from enum import Enum
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

from conformance.core.errors import InputError

_FLOAT64 = "running a reference in float64"
_COMPILED = "checking a kernel under torch.compile"
_INTERRUPT = "cleaning up after Ctrl-C"


class Private(Enum):
    """Each has its dotted name, and the feature that needs it."""

    DECOMPOSITIONS = "torch._decomp:decomposition_table", _FLOAT64
    HAS_KERNEL = "torch._C:_dispatch_has_kernel_for_dispatch_key", _FLOAT64
    REFUSE_ADDRESS = "torch._C:_set_throw_on_mutable_data_ptr", _FLOAT64
    SET_DETERMINISTIC = "torch._C:_set_deterministic_algorithms", _FLOAT64
    UNFREEZE_FLAGS = "torch.backends:__allow_nonbracketed_mutation", "setting cuDNN's precision in PyTorch's own tests"
    SET_CUDNN = "torch._C:_set_cudnn_enabled", _FLOAT64
    WITHOUT_DISPATCH = "torch._C:_DisableTorchDispatch", _FLOAT64
    WITHOUT_MODES = "torch.utils._python_dispatch:_disable_current_modes", _FLOAT64
    DISPATCH_MODES = "torch.utils._python_dispatch:_get_current_dispatch_mode_stack", _FLOAT64
    ATTENTION = "torch:_scaled_dot_product_attention_math", "scaled_dot_product_attention in a reference"
    FLEX_ATTENTION = "torch._higher_order_ops.flex_attention:math_attention", "flex_attention in a reference"
    IS_UNDER_VMAP = "torch._C:_functorch.is_functorch_wrapped_tensor", "guarding what a kernel allocates"
    DYNAMO_CONFIG = "torch._dynamo:config", _COMPILED
    SET_FRAME_STRATEGY = "torch._C._dynamo.eval_frame:set_code_exec_strategy", _COMPILED
    FRAME_STRATEGY = "torch._C._dynamo.eval_frame:_FrameExecStrategy", _COMPILED
    SKIP_FRAME = "torch._C._dynamo.eval_frame:_FrameAction.SKIP", _COMPILED
    FUNCTION_MODES = "torch.overrides:_get_current_function_mode_stack", _INTERRUPT
    POP_FUNCTION_MODE = "torch.overrides:_pop_mode", _INTERRUPT
    POP_DISPATCH_MODE = "torch.utils._python_dispatch:_pop_mode", _INTERRUPT
    SET_STANCE = "torch._dynamo.eval_frame:_set_stance", _INTERRUPT
    STANCE = "torch._dynamo.eval_frame:DynamoStance", _INTERRUPT

    @cached_property
    def found(self) -> Any:
        name, feature = self.value
        try:
            return resolve_name(name)
        except (ImportError, AttributeError) as error:
            version = resolve_name("torch:__version__")
            raise InputError(
                f"torch {version} has no {name.replace(':', '.')}, which {feature} needs. "
                "Use another version of torch, or a newer one of this package"
            ) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.found(*args, **kwargs)
