"""Finds the tensors that a result depends on, as autograd sees it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch


def differentiated_in(results: Iterable[torch.Tensor], known: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
    """The leaves of the results' graph. A tensor in `known` counts as a leaf, whatever it was computed from."""
    stops = {(tensor.grad_fn, tensor.output_nr): tensor for tensor in known if tensor.grad_fn}
    edges = [torch.autograd.graph.get_gradient_edge(result) for result in results if result.requires_grad]
    waiting: list[tuple[Any, int]] = [(edge.node, edge.output_nr) for edge in edges]
    seen = set(waiting)
    found = []
    while waiting:
        edge = waiting.pop()
        node = edge[0]
        if edge in stops:
            found.append(stops[edge])
        elif hasattr(node, "variable"):
            found.append(node.variable)
        elif node is not None:
            waiting += [following for following in dict.fromkeys(node.next_functions) if following not in seen]
            seen.update(node.next_functions)
    return found
