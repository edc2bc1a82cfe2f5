"""Judges the operations of PyTorch's OpInfo database with `assert_matches`, each against itself."""

import copy
import warnings
from dataclasses import dataclass
from itertools import islice
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import foreach_binary_op_db, foreach_pointwise_op_db, op_db
from torch.utils._pytree import tree_leaves, tree_map

import conformance as cf

# Their results are not determined by their inputs.
_UNDETERMINED = ("empty", "resize_", "resize_as_")
OPERATIONS = [op for op in op_db if not any(word in op.name for word in _UNDETERMINED)]
OPERATIONS += [*foreach_binary_op_db, *foreach_pointwise_op_db]
# A correctly rounded result is within half of this many steps of its type from the float64 one.
_IMPRECISE_FROM = 2


@dataclass(frozen=True)
class Outcome:
    """`kind` is "pass", "imprecise", "false alarm", "refused" or "unclear"."""

    kind: str
    note: str = ""


def _steps_off(op, sample, result):
    """From a direct call in float64: how far torch's result is, in steps of its type."""

    def widened(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.double() if is_float else torch.float64 if value is getattr(sample.input, "dtype", 0) else value

    first, args, kwargs = tree_map(widened, (sample.input, sample.args, sample.kwargs))
    worst = 0.0
    for got, exact in zip(tree_leaves(result), tree_leaves(op(first, *args, **kwargs)), strict=True):
        if got.is_floating_point() and got.numel():
            info = torch.finfo(got.dtype)
            right = exact.to(got.dtype).double()
            steps = (got.double() - exact).abs() / (exact.abs().clamp(min=info.tiny) * info.eps)
            agree = (got.double() == right) | (got.isnan() & right.isnan())
            worst = max(worst, float(steps.nan_to_num(torch.inf, torch.inf).masked_fill(agree, 0).max()))
    return worst


def _outcome(op, sample):
    def reference(first, args, kwargs):
        return op(first, *args, **kwargs)

    inputs = sample.input, sample.args, sample.kwargs
    try:
        result = reference(*copy.deepcopy(inputs))
    except Exception:
        return None  # torch itself does not take this sample
    try:
        verdict = cf.assert_matches(result, reference, *inputs, allow_zeros=True, raises=False)
    except cf.InputError as error:
        if "actual is empty" in str(error) or "actual must be" in str(error):
            return None
        return Outcome("unclear" if "the reference raised" in str(error) else "refused", str(error))
    except Exception as error:
        return Outcome("unclear", repr(error))
    if verdict:
        return Outcome("pass")
    steps = _steps_off(op, sample, result)
    note = f"{steps:.3g} steps from a direct call in float64. {verdict.diagnosis}"
    return Outcome("imprecise" if steps >= _IMPRECISE_FROM else "false alarm", note)


def outcomes(op, dtype, most_samples):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    # For each sample torch would search the whole stack for a test of its own, which takes longer than our check.
    with warnings.catch_warnings(), mock.patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None):
        warnings.simplefilter("ignore")
        samples = list(islice(op.sample_inputs("cpu", dtype), 10 * most_samples))
        chosen = samples[:: -max(len(samples) // most_samples, 1)][:most_samples]
        return list(filter(None, (_outcome(op, sample) for sample in chosen)))
