"""The base model that every tenant, the trainer and the sampler share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from tinsmith.backends.torch.adapter import Target
from tinsmith.backends.torch.attention import IMPLEMENTATION, Attention
from tinsmith.backends.torch.frozen import Frozen, Routing
from tinsmith.backends.torch.head import Head
from tinsmith.backends.torch.lora import LoraLinear
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array
from tinsmith.core.weights import BaseModelInfo

_ATTENTION_NAMES = {"self_attn", "attn", "attention", "self_attention"}
_MLP_NAMES = {"mlp", "feed_forward", "ffn", "fc1", "fc2"}


class BaseModel:
    """A `transformers` model, changed in place to use our attention and our linear layers. It reads one flat batch."""

    def __init__(self, model: PreTrainedModel, info: BaseModelInfo) -> None:
        self.info = info
        self.device, self.dtype = model.device, model.dtype
        self.targets: list[Target] = []
        # For each attention layer, the shapes of one token's key and value. The start-up check fills it in.
        self.kv_shapes: dict[nn.Module, tuple[torch.Size, torch.Size]] = {}
        self.eos_tokens = _eos_tokens(model)
        self.linears: list[Frozen] = []
        self._routing = Routing()
        self._recompute = False
        self._pause: Pause | None = None
        self._decoder = model.base_model

        model.eval().requires_grad_(False)
        model.set_attn_implementation(IMPLEMENTATION)
        head = model.get_output_embeddings()
        # The rows that reach an expert are not the rows of the batch, so routes cannot address them.
        has_experts = any("experts" in name.split(".") for name, _ in model.named_modules())
        for name in [name for name, _ in model.named_modules()]:
            module, path = model.get_submodule(name), set(name.split("."))
            if module is head and isinstance(head, nn.Linear):
                self.head = Head(name, head.weight.data, None if head.bias is None else head.bias.data)
                self.targets.append(Target(name, "train_unembed", head.in_features, head.out_features))
            elif isinstance(module, GradientCheckpointingLayer):
                module.forward = functools.partial(self._run_layer, module.forward)
            elif type(module) in (nn.Linear, Conv1D):
                if path & _ATTENTION_NAMES:
                    self.targets.append(Target(name, "train_attn", *self._adapt(model, name)))
                elif path & _MLP_NAMES and not has_experts:
                    self.targets.append(Target(name, "train_mlp", *self._adapt(model, name)))

        # What a token keeps for the backward pass is close to the inputs and outputs of the linear layers it crosses.
        widths = sum(target.inputs + target.outputs for target in self.targets if target.group != "train_unembed")
        self.activation_bytes = widths * self.dtype.itemsize * (4 if has_experts else 3 / 2)

    @contextlib.contextmanager
    def routed(self, routing: Routing, *, recompute: bool = False, pause: Pause | None = None) -> Iterator[None]:
        """Sets the adapters for the passes inside. With `recompute`, a layer keeps only its input for backward.

        `pause` is called between layers, forward and backward, and may run a pass of its own.
        """
        outer = self._routing, self._recompute, self._pause
        self._routing, self._recompute, self._pause = routing, recompute, pause
        try:
            yield
        finally:
            self._routing, self._recompute, self._pause = outer

    def hidden(self, tokens: Array, positions: Array, attention: Attention) -> Tensor:
        """What the output head reads: [tokens, width]."""
        output = self._decoder(
            input_ids=self.tensor(tokens)[None],
            position_ids=self.tensor(positions)[None],
            use_cache=False,
            planned_attention=attention,
        )
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self.device)

    def _adapt(self, model: PreTrainedModel, name: str) -> tuple[int, int]:
        module: Any = model.get_submodule(name)
        weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        bias = None if module.bias is None else module.bias.data
        self.linears.append(Frozen(name, weight, bias))
        model.set_submodule(name, LoraLinear(self.linears[-1], lambda: self._routing))
        return weight.shape[1], weight.shape[0]

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if pause := self._pause:
            pause()
            if args and args[0].requires_grad:
                args[0].register_hook(lambda _: pause())
        if self._recompute:
            return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)


def _eos_tokens(model: PreTrainedModel) -> frozenset[int]:
    tokens: set[int] = set()
    for config in (model.config.get_text_config(), model.generation_config):
        found = getattr(config, "eos_token_id", None)
        tokens.update([found] if isinstance(found, int) else found or [])
    return frozenset(tokens)
