"""The base model that every tenant, the trainer and the sampler share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.backends.pretrained import eos_tokens
from tinsmith.backends.torch.attention import Attention
from tinsmith.backends.torch.device import upload
from tinsmith.backends.torch.experts import Experts
from tinsmith.backends.torch.frozen import Frozen, Routing
from tinsmith.backends.torch.head import Head
from tinsmith.backends.torch.lora import routed_linear
from tinsmith.backends.torch.parameters import Parameters
from tinsmith.backends.torch.targets import find_targets, is_expert_stack, linear_matrix
from tinsmith.backends.torch.views import Views
from tinsmith.backends.torch.vision import Vision
from tinsmith.core.anatomy import Anatomy
from tinsmith.core.errors import UserError
from tinsmith.core.images import FIRST_PATCH_ID, Image
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array
from tinsmith.core.weights import LANGUAGE_MODEL, BaseModelInfo
from tinsmith.planning.layout import Layout

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # it varies with the model, and the library's version
_MOST_KEPT_LOGIT_BYTES = 2**28


class BaseModel:
    """A `transformers` model, changed in place so that its linear layers and experts apply each row's adapter."""

    def __init__(self, model: PreTrainedModel, info: BaseModelInfo) -> None:
        self.info = info
        self.device, self.dtype = model.device, model.dtype
        self.eos_tokens = eos_tokens(model.config.get_text_config(), model.generation_config)
        self.config: Any = model.config.get_text_config()
        self.decoder = language_model(model)
        # The start-up checks fill in these.
        self.kv_shapes: dict[nn.Module, tuple[torch.Size, torch.Size]] = {}  # one token's key and value in each layer
        self.mixes_tenants = False  # whether one batch can hold rows of several adapters
        self.splits_prompts = True  # whether its cache can take a prompt in parts
        self.joins_caches = False  # whether sequences of different lengths can decode in one batch
        self.token_bytes = self.lane_bytes = 0  # of its own cache: for each token, and for each sequence besides
        self.vision: Vision | None = None
        self.why_no_images = "it is a text model"
        self._routing = Routing()
        self._recompute = False
        self._pause: Pause | None = None
        self._text_positions = np.arange(info.context_length)
        self._arguments = inspect.signature(self.decoder.forward).parameters

        model.eval().requires_grad_(False)
        self.modules, head = language_modules(model)
        self.text_names = LANGUAGE_MODEL in self.modules and _is_saved_under(LANGUAGE_MODEL, model)
        self.parameters = Parameters(self.modules)
        self.targets = find_targets(self.modules, head)
        self.linears: list[Frozen] = []
        for target in self.targets:
            if target.group == "train_unembed":
                self.head = Head(target.name, head, self.parameters, self.config)
            elif not target.stack:
                self._adapt(target.name)
        for name, module in model.named_modules():
            if is_expert_stack(module):
                module.forward = Experts(name, module, lambda: self._routing)
            elif isinstance(module, GradientCheckpointingLayer):
                module.forward = functools.partial(self.run_layer, module.forward)

    @property
    def is_packed(self) -> bool:
        """Whether it takes the fast path, where attention is ours and a batch is one flat sequence."""
        return bool(self.kv_shapes)

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        """Ask only after the start-up checks, which may drop targets."""
        shapes = {name: tuple(each.shape) for name, each in self.parameters.originals.items()}
        return Anatomy(self.targets, shapes, self.head.weight.shape[1], self.eos_tokens, self.text_names)

    def views(self, layout: Layout) -> Views:
        return Views(layout, self.parameters.originals, self.device, self.dtype)

    @functools.cached_property
    def activation_bytes(self) -> float:
        """What a token keeps for the backward pass: close to the inputs and outputs of the layers that it crosses."""
        choices = getattr(self.config, "num_experts_per_tok", None)
        layers = [target for target in self.targets if target.group != "train_unembed"]
        widths = sum((each.inputs + each.outputs) * ((choices or 8) if each.stack else 1) for each in layers)
        return widths * self.dtype.itemsize * (3 / 2 if self.is_packed and not choices else 4)

    def room_for_logits(self, tokens: int) -> float:
        """The bytes that the head may keep for this pass's way back: little beside what the layers need.

        A kept tile rounds differently, so this must not follow recomputing, which free memory decides anew in a replay.
        """
        return min(tokens * self.activation_bytes / 8, _MOST_KEPT_LOGIT_BYTES) if torch.is_grad_enabled() else 0

    @contextlib.contextmanager
    def routed(self, routing: Routing, *, recompute: bool = False, pause: Pause | None = None) -> Iterator[None]:
        """Sets the adapters for the passes inside. With `recompute`, a layer keeps only its input for backward.

        `pause` is called between layers, forward and backward, and may run a pass of its own.
        """
        outer = self._routing, self._recompute, self._pause
        self._routing, self._recompute, self._pause = routing, recompute, pause
        self.parameters.use(routing.parameters)
        try:
            yield
        finally:
            self._routing, self._recompute, self._pause = outer
            self.parameters.use(self._routing.parameters)

    def positions(self, images: Sequence[Image], length: int) -> Array:
        """[axes, length] for a sequence with these images. There are three axes if patches lie on a grid, or one."""
        if not (self.vision and self.vision.on_grid):
            return self._text_positions[None, :length]
        if images:
            return self.vision.grid_positions(images, length)
        return np.broadcast_to(self._text_positions, (3, len(self._text_positions)))[:, :length]

    def packed_hidden(
        self,
        tokens: Array,
        positions: Array,
        attention: Attention,
        images: Sequence[Image],
        text_layers: Callable[[Tensor, Tensor, Attention], Tensor] | None = None,
    ) -> Tensor:
        """What the output head reads, [tokens, width], on the fast path. `text_layers` is a faster way, for text."""
        if text_layers and not images:
            return text_layers(self.tensor(tokens), self.tensor(positions[0]), attention)
        inputs = self._inputs(tokens[None], positions[:, None], images)
        hidden: Tensor = self.decoder(**inputs, use_cache=False, planned_attention=attention).last_hidden_state
        return hidden.squeeze(0)

    def batch_hidden(self, tokens: Array, positions: Array, images: Sequence[Image]) -> Tensor:
        """The same on the general path, for [sequences, length] tokens, row after row."""
        hidden: Tensor = self.decoder(**self._inputs(tokens, positions, images), use_cache=False).last_hidden_state
        return hidden.flatten(0, 1)

    def cached_hidden(
        self, tokens: Array, positions: Array, images: Sequence[Image], cache: Any, lengths: Sequence[int] = ()
    ) -> tuple[Tensor, Any]:
        """Likewise, after what is in the model's own cache, if one is given. Returns the cache too.

        `lengths` has the tokens that each row of the cache holds, after its padding.
        """
        inputs = self._inputs(tokens, positions, images)
        if self.token_bytes and len(set(lengths)) > 1:  # a cache that does not grow has no padding
            columns = torch.arange(-max(lengths), tokens.shape[1], device=self.device)
            inputs["attention_mask"] = (columns >= -self.tensor(np.array(lengths))[:, None]).long()
        if cache is not None:
            inputs[next(name for name in _CACHE_NAMES if name in self._arguments)] = cache
        output = self.decoder(**inputs, use_cache=True)
        for name in _CACHE_NAMES:
            if name in output:
                return output.last_hidden_state.flatten(0, 1), output[name]
        raise UserError("it keeps no cache of the kind that transformers defines")

    def tensor(self, array: Array) -> Tensor:
        return upload(array, self.device)

    def _inputs(self, tokens: Array, positions: Array, images: Sequence[Image]) -> dict[str, Any]:
        """`positions` is [axes, sequences or 1, length]."""
        if self.vision and images and tokens.max() >= FIRST_PATCH_ID:
            inputs = self.vision.decoder_inputs(tokens, images)
        else:
            inputs = {"input_ids": self.tensor(tokens)}
        if "position_ids" in self._arguments:
            inputs["position_ids"] = self.tensor(positions).expand(-1, *tokens.shape).squeeze(0)
        return inputs

    def _adapt(self, name: str) -> None:
        module: Any = self.modules[name]
        self.linears.append(Frozen(name, linear_matrix(module), None if module.bias is None else module.bias.data))
        module.forward = functools.partial(routed_linear, self.linears[-1], module.forward, lambda: self._routing)

    def run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With the pauses and the recomputing that `routed` has set."""
        if pause := self._pause:
            pause()
            if args and args[0].requires_grad:
                args[0].register_hook(lambda _: pause())
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)


def is_vision_model(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def language_model(model: PreTrainedModel) -> Any:
    """The stack of layers between the tokens and the output head."""
    if is_vision_model(model.config):
        return model.get_decoder()
    return model.model if model.base_model is model else model.base_model


def language_modules(model: PreTrainedModel) -> tuple[dict[str, nn.Module], nn.Linear]:
    """Those of the language model and the output head, by their names in the whole model; and the head itself."""
    head: Any = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        raise UserError("its output head is not a plain linear layer")
    inside = {*language_model(model).modules(), head}
    return {name: module for name, module in model.named_modules() if module in inside}, head


def _is_saved_under(path: str, model: PreTrainedModel) -> bool:
    """Whether the model's files use this module's name. `transformers` renames some families' as it loads them."""
    name, parameter = next(model.get_submodule(path).named_parameters(path))
    return all(saved.startswith(path) for saved in revert_weight_conversion(model, {name: parameter}))
