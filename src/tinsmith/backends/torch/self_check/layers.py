"""Compares two runs of a model a layer at a time, which can see in bf16 what a comparison of the logits cannot.

Rounding builds up from layer to layer until it hides a fault. So in the second run each layer is given the input that
it had in the first, and only what it adds to the residual stream is compared.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.core.errors import UserError

_TOLERANCE = 0.03  # as a share of what the layer adds
_MOST_STRAYS = (
    0.15  # of the tokens. Rounding can flip a router's choice, which moves a few of them far.
)


class LayerCheck:
    def __init__(self, model: nn.Module) -> None:
        self._layers = [
            module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
        ]
        self._inputs: defaultdict[nn.Module, list[Tensor]] = defaultdict(
            list
        )  # [tokens, hidden_size] for each call
        self._outputs: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Keeps the residual stream before and after each layer, with the tokens of all calls end to end."""

        def record(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            after = _stream(output)
            if args and after.ndim == 3 and after.shape == args[0].shape:
                self._inputs[layer].append(args[0].flatten(0, 1))
                self._outputs[layer].append(after.flatten(0, 1))

        with contextlib.ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(record))
            yield

    @contextlib.contextmanager
    def replaying(self, recorded_tokens: Tensor) -> Iterator[None]:
        """Covers one packed call of these recorded tokens. Raises `UserError` at its end if any layer differs."""
        strays: list[Tensor] = []

        def substitute(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return torch.cat(self._inputs[layer])[recorded_tokens][None], *args[1:]

        def compare(layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            expected = torch.cat(self._outputs[layer])[recorded_tokens].float()
            # The residual stream is rounded too, and can be far larger than what a layer adds.
            rounding = torch.finfo(args[0].dtype).eps * expected.norm(dim=1)
            allowed = _TOLERANCE * (expected - args[0][0]).norm(dim=1) + rounding
            is_close = (_stream(output)[0] - expected).norm(dim=1) <= allowed
            strays.append(1 - is_close.float().mean())

        with contextlib.ExitStack() as hooks:
            for layer in self._inputs:
                hooks.enter_context(layer.register_forward_pre_hook(substitute))
                hooks.enter_context(layer.register_forward_hook(compare))
            yield
        if any(share > _MOST_STRAYS for share in strays):
            raise UserError("its results on packed sequences differ from its own")


def _stream(output: Any) -> Tensor:
    stream: Tensor = output if isinstance(output, Tensor) else output[0]
    return stream
