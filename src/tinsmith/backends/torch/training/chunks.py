"""Runs a long micro-batch through an MLP in chunks of tokens, whose activations come and go.

The chunks depend only on the number of tokens, and their backward passes always run in one order.
So recomputing them changes no bit of the gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tinsmith.backends.torch.lora.linear import AUTOGRAD_ANCHOR

CHUNK_TOKENS = 16384  # A micro-batch of the usual size is a single chunk.

# It takes [tokens, size] to [tokens, size], and treats each token by itself.
TokenWise: TypeAlias = Callable[[Tensor], Tensor]


class _Graph(NamedTuple):
    """The two ends of one chunk's autograd graph. An edge holds none of its tensor's memory."""

    input: Tensor
    output: GradientEdge


def run_in_chunks(function: TokenWise, x: Tensor, *, has_lora: bool, recompute: bool) -> Tensor:
    """Returns `function(x)`. `has_lora` says that it has a gradient even if `x` needs none.

    With `recompute`, the backward pass holds the activations of only one chunk at a time.
    """
    graphs: list[_Graph] = []
    # A checkpointed layer is recomputed only as far as the last tensor that it saves. Saving `x`
    # before the chunks run spares them that run, since the backward pass makes its own.
    output: Tensor = _Chunked.apply(x, AUTOGRAD_ANCHOR if has_lora else None, function, graphs)
    keeps_graphs = output.requires_grad and not recompute
    for chunk, output_chunk in zip(_chunks(x), _chunks(output), strict=True):
        chunk.requires_grad_(keeps_graphs and x.requires_grad)
        with torch.set_grad_enabled(keeps_graphs):
            result = function(chunk)
        output_chunk.copy_(result.detach())
        if keeps_graphs:
            graphs.append(_Graph(chunk, get_gradient_edge(result)))
    return output


def is_long(x: Tensor) -> bool:
    """Returns whether [tokens, size] is more than one chunk."""
    return len(x) > CHUNK_TOKENS


def _chunks(x: Tensor) -> list[Tensor]:
    """Returns views of `x` that autograd does not connect with it."""
    return [chunk.detach() for chunk in x.detach().split(CHUNK_TOKENS)]


class _Chunked(torch.autograd.Function):
    """The backward pass of `run_in_chunks`, which fills in the output and `graphs` afterwards."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _anchor: Tensor | None, function: TokenWise, graphs: list[_Graph]
    ) -> Tensor:
        ctx.function = function
        ctx.graphs = graphs
        ctx.save_for_backward(x)
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        [x] = ctx.saved_tensors
        grad_x = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        for index, (chunk, grad_chunk) in enumerate(zip(_chunks(x), _chunks(grad), strict=True)):
            if ctx.graphs:
                graph = ctx.graphs.pop(0)
            else:
                chunk.requires_grad_(grad_x is not None)
                with torch.enable_grad():
                    graph = _Graph(chunk, get_gradient_edge(ctx.function(chunk)))
            torch.autograd.backward([graph.output], [grad_chunk])
            if grad_x is not None:
                grad_x.narrow(0, index * CHUNK_TOKENS, len(chunk)).copy_(graph.input.grad)
                graph.input.grad = None
        return grad_x, None, None, None
