"""Compares two runs of a model layer by layer, to find in bf16 what the logits cannot show.

Rounding builds up from layer to layer until it hides a fault. So in the second run each layer gets
the input that it had in the first, and only what it adds to the residual stream is compared.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.core.errors import UserError

_TOLERANCE = 0.03  # The error allowed in a token, as a fraction of what the layer adds to it.
# The fraction of tokens that may exceed that. Rounding can flip a router's choice for a few.
_MAX_MISMATCH_RATE = 0.15


class LayerCheck:
    """Records each layer's inputs and outputs in one run, and checks another run against them."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [
            module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
        ]
        # For each layer, these have one [tokens, hidden_size] tensor for each recorded call.
        self._inputs: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)
        self._outputs: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Records the residual stream before and after each layer, for the calls in the block."""

        def record(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            hidden = _hidden_states(output)
            if args and hidden.ndim == 3 and hidden.shape == args[0].shape:
                self._inputs[layer].append(args[0].flatten(0, 1))
                self._outputs[layer].append(hidden.flatten(0, 1))

        with contextlib.ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(record))
            yield

    @contextlib.contextmanager
    def replaying(self, token_indices: Tensor) -> Iterator[None]:
        """Checks the one packed call in the block, and raises `UserError` if a layer differs.

        `token_indices` gives each token of that call its index among all the recorded tokens.
        """
        mismatch_rates: list[Tensor] = []

        def substitute_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            recorded_input = torch.cat(self._inputs[layer])[token_indices][None]
            return (recorded_input, *args[1:])

        def compare(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            layer_input = args[0][0]
            expected = torch.cat(self._outputs[layer])[token_indices].float()
            # The residual stream is rounded too, and can be far larger than what a layer adds.
            rounding = torch.finfo(layer_input.dtype).eps * expected.norm(dim=1)
            allowed = _TOLERANCE * (expected - layer_input).norm(dim=1) + rounding
            is_close = (_hidden_states(output)[0] - expected).norm(dim=1) <= allowed
            mismatch_rates.append(1 - is_close.float().mean())

        with contextlib.ExitStack() as hooks:
            for layer in self._inputs:
                hooks.enter_context(layer.register_forward_pre_hook(substitute_input))
                hooks.enter_context(layer.register_forward_hook(compare))
            yield
        if any(rate > _MAX_MISMATCH_RATE for rate in mismatch_rates):
            raise UserError("its results on packed sequences differ from its own")


def _hidden_states(layer_output: Any) -> Tensor:
    hidden: Tensor = layer_output if isinstance(layer_output, Tensor) else layer_output[0]
    return hidden
