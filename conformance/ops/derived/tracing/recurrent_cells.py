"""The fused cells of an LSTM and a GRU in simpler operations. Only CUDA has them, and torch has no decomposition.

Each forward function returns a workspace for its backward one.
"""

import torch
from torch import Tensor

Optional = Tensor | None


def _with_bias(gates: Tensor, bias: Optional) -> Tensor:
    wide = gates.to(torch.promote_types(gates.dtype, torch.float32))
    return wide if bias is None else wide + bias


def lstm(of_input: Tensor, of_state: Tensor, cell: Tensor, *biases: Optional) -> tuple[Tensor, ...]:
    first, second = (*biases, None, None)[:2]
    admit, keep, new, show = (_with_bias(of_input, first) + _with_bias(of_state, second)).chunk(4, 1)
    admit, keep, new, show = admit.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    next_cell = keep * cell + admit * new
    return tuple(x.to(cell.dtype) for x in (show * next_cell.tanh(), next_cell, torch.cat([admit, keep, new, show], 1)))


def lstm_backward(
    of_state: Optional, of_cell: Optional, cell: Tensor, next_cell: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Optional, ...]:
    admit, keep, new, show = _with_bias(workspace, None).chunk(4, 1)
    shown = _with_bias(next_cell, None).tanh()
    of_state = torch.zeros_like(cell) if of_state is None else of_state
    total = of_state * show * (1 - shown * shown) + (0 if of_cell is None else of_cell)
    parts = total * new * admit * (1 - admit), total * cell * keep * (1 - keep), total * admit * (1 - new * new)
    of_gates = torch.cat([*parts, of_state * shown * show * (1 - show)], 1).to(cell.dtype)
    return of_gates, (total * keep).to(cell.dtype), of_gates.sum(0) if has_bias else None


def gru(of_input: Tensor, of_state: Tensor, state: Tensor, *biases: Optional) -> tuple[Tensor, ...]:
    first, second = (*biases, None, None)[:2]
    given, held = _with_bias(of_input, first).chunk(3, 1), _with_bias(of_state, second).chunk(3, 1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    new = (given[2] + reset * held[2]).tanh()
    workspace = torch.cat([reset, keep, new, state.to(new.dtype), held[2]], 1)
    return (new + keep * (state - new)).to(state.dtype), workspace.to(state.dtype)


def gru_backward(incoming: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Optional, ...]:
    reset, keep, new, state, held = _with_bias(workspace, None).chunk(5, 1)
    of_new = incoming * (1 - keep) * (1 - new * new)
    shared = of_new * held * reset * (1 - reset), incoming * (state - new) * keep * (1 - keep)
    of_input, of_state = (torch.cat([*shared, last], 1).to(incoming.dtype) for last in (of_new, of_new * reset))
    of_biases = (of_input.sum(0), of_state.sum(0)) if has_bias else (None, None)
    return of_input, of_state, (incoming * keep).to(incoming.dtype), *of_biases
