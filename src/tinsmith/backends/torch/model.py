"""The base model, which the trainer, the sampler and every trained model share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.backends.common.pretrained import eos_tokens
from tinsmith.backends.torch.attention.interface import Attention, AttentionShape
from tinsmith.backends.torch.device import device_guard, upload
from tinsmith.backends.torch.fused.modules import FusedModule
from tinsmith.backends.torch.head import LMHead
from tinsmith.backends.torch.internals import names_in_checkpoint
from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Adapter, Routing
from tinsmith.backends.torch.lora.adapter_builder import AdapterBuilder
from tinsmith.backends.torch.lora.experts import LoRAExperts
from tinsmith.backends.torch.lora.linear import LoRALinear, routed_linear
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.lora.targets import find_targets, is_expert_stack, linear_matrix
from tinsmith.backends.torch.memory_pool import memory_pool
from tinsmith.backends.torch.quantization.modules import quantized_weights
from tinsmith.backends.torch.self_check.kernels import KernelChecks, ModelShapes
from tinsmith.backends.torch.training.activations import activation_sizes
from tinsmith.backends.torch.training.checkpointing import NO_CHECKPOINTING, Checkpointing
from tinsmith.backends.torch.training.memory import ActivationSizes
from tinsmith.backends.torch.vision import Vision
from tinsmith.core.errors import UserError
from tinsmith.core.images import FIRST_PATCH_ID, Image
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array
from tinsmith.core.weights import LANGUAGE_MODEL, BaseModelInfo
from tinsmith.formats.parameter_layout import ParameterLayout

# The keyword for a model's own cache varies with the model and the version of `transformers`.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_MAX_KEPT_LOGIT_BYTES = 2**28
_BASE_ROUTING = Routing([(ALL_ROWS, Adapter())])


class TorchModel:
    """Wraps a `transformers` model, and changes it in place to apply each row's adapter."""

    owns_weights = True
    """Whether the weights stay in place, so that fused modules can merge several into one matrix.

    They do not under FSDP, which gathers them anew for each pass.
    """

    def __init__(self, model: PreTrainedModel, info: BaseModelInfo) -> None:
        self.info = info
        self.device = model.device
        self.dtype = model.dtype
        self.config: Any = model.config.get_text_config()
        self.eos_tokens = eos_tokens(self.config, model.generation_config)
        self.decoder = language_model(model)
        self.memory_pool = memory_pool(self.device)
        self.kernels = KernelChecks(info.name)
        self._text_positions = np.arange(info.context_length)
        self._decoder_arguments = inspect.signature(self.decoder.forward).parameters

        # The start-up checks fill these in.
        self.attention_shapes: dict[nn.Module, AttentionShape] = {}
        self.fused: list[FusedModule] = []
        self.why_not_fused: str | None = "it takes the fallback path"
        self.mixes_adapters = False  # Whether one batch can hold rows of several adapters.
        self.splits_prompts = True  # Whether the model's own cache can take a prompt in chunks.
        self.joins_caches = False  # Whether sequences of different lengths can decode together.
        self.cache_bytes_per_token = 0  # These two measure the model's own cache.
        self.cache_bytes_per_sequence = 0
        self.vision: Vision | None = None
        self.why_no_images = "it is a text model"

        # `use_routing` sets these for the length of a pass.
        self.routing = Routing()
        self._checkpointing = NO_CHECKPOINTING
        self._pause: Pause | None = None

        model.eval().requires_grad_(False)
        self.modules, head = language_modules(model)
        # Whether adapters are stored under the text-only model's names; see `Weights`.
        self.text_names = LANGUAGE_MODEL in self.modules and _is_saved_under(LANGUAGE_MODEL, model)
        self.parameters = ParameterSwapper(self.modules)
        self.targets = find_targets(self.modules, head)
        self.linears: dict[str, LoRALinear] = {}
        for target in self.targets:
            if target.group == "train_unembed":
                self.head = LMHead(target.name, head, self.parameters, self.config)
            elif not target.stack:
                self._wrap_linear(target.name)
        for name, module in self.modules.items():
            if "weight" in quantized_weights(module) and name not in self.linears:
                # A router's own code would keep its dequantised weight for the backward pass.
                _route_through_linear(name, module, lambda: _BASE_ROUTING)
        self.layers = [
            module
            for module in self.modules.values()
            if isinstance(module, GradientCheckpointingLayer)
        ]
        # For each module within a layer, the fraction of the layers that come before that one.
        self._depths = {
            module: index / len(self.layers)
            for index, layer in enumerate(self.layers)
            for module in layer.modules()
        }
        self._wrap_experts_and_layers(model)

    @property
    def is_packed(self) -> bool:
        """Whether the model takes the fast path, where a batch is one flat sequence."""
        return bool(self.attention_shapes)

    @property
    def hidden_size(self) -> int:
        return self.head.weight.shape[1]

    @functools.cached_property
    def metadata(self) -> ModelMetadata:
        """The model's layers and shapes. Read it after the start-up checks, which drop targets."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self.parameters.originals.items()}
        return ModelMetadata(
            self.targets, shapes, self.hidden_size, self.eos_tokens, self.text_names
        )

    def shapes(self) -> ModelShapes:
        """Returns the sizes at which the kernels are checked."""
        attention = self.attention_shapes.values()
        has_four_bit_experts = self.info.is_four_bit and any(each.stack for each in self.targets)
        return ModelShapes(
            self.device,
            self.dtype,
            self.hidden_size,
            self.info.vocab_size,
            attention,
            has_four_bit_experts,
        )

    def adapter_builder(self, layout: ParameterLayout) -> AdapterBuilder:
        return AdapterBuilder(layout, self.parameters.originals, self.device, self.dtype)

    def linear_groups(self, *, fused: bool) -> list[LoRALinear]:
        """Returns the linear layers as a pass calls them. Fused modules call several as one."""
        merged = []
        if fused:
            for module in self.fused:
                if module.projections and module.projections.merged:
                    merged.append(module.projections.merged)
        merged_names = {name for linear in merged for name in linear.names}
        others = [linear for name, linear in self.linears.items() if name not in merged_names]
        return merged + others

    @functools.cached_property
    def activation_sizes(self) -> ActivationSizes:
        """An estimate of what a token keeps for the backward pass."""
        return activation_sizes(self)

    def logit_budget(self, num_tokens: int) -> float:
        """Returns the bytes of logits that the head may keep for the backward pass.

        The budget is small beside what the layers keep. A kept tile rounds differently from a
        recomputed one, so the budget must not depend on gradient checkpointing, which a replay of
        the request may choose differently.
        """
        if not torch.is_grad_enabled():
            return 0
        sizes = self.activation_sizes
        activation_bytes = num_tokens * sizes.num_layers * sizes.layer_bytes
        return min(activation_bytes / 4, _MAX_KEPT_LOGIT_BYTES)

    @contextlib.contextmanager
    def use_routing(
        self,
        routing: Routing,
        checkpointing: Checkpointing = NO_CHECKPOINTING,
        pause: Pause | None = None,
    ) -> Iterator[None]:
        """Sets the adapters for the forward and backward passes inside the block.

        `pause` is called between layers, in both directions, and may run a pass of its own. It must
        be called on this thread, so the backward pass does not go to autograd's thread for the GPU.
        """
        outer_routing = self.routing
        outer_checkpointing = self._checkpointing
        outer_pause = self._pause
        self._configure(routing, checkpointing, pause)
        try:
            with device_guard(self.device), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self._configure(outer_routing, outer_checkpointing, outer_pause)

    def is_recomputed(self, module: nn.Module) -> bool:
        """Returns whether the running pass checkpoints the layer that a module is part of."""
        return self._checkpointing.recomputes(self._depths.get(module, 1.0))

    def positions(self, images: Sequence[Image], length: int) -> Array:
        """Returns the position ids of a sequence with these images, as [axes, length].

        There are three axes if the model lays image patches on a grid, and otherwise one.
        """
        if not (self.vision and self.vision.on_grid):
            return self._text_positions[None, :length]
        if images:
            return self.vision.grid_positions(images, length)
        return np.broadcast_to(self._text_positions, (3, len(self._text_positions)))[:, :length]

    def forward_packed(
        self, tokens: Array, positions: Array, attention: Attention, images: Sequence[Image]
    ) -> Tensor:
        """Runs one flat sequence on the fast path, and returns [tokens, hidden_size]."""
        inputs = self._decoder_inputs(tokens[None], positions[:, None], images)
        return self._run_packed(inputs, attention)

    def forward_packed_text(
        self, tokens: Tensor, positions: Tensor, attention: Attention
    ) -> Tensor:
        """Runs `forward_packed` on text that is already on the device, as a CUDA graph needs."""
        # `positions` is [axes, tokens]. The decoder takes [1, tokens], or [3, 1, tokens] on a grid.
        inputs = {"input_ids": tokens[None], "position_ids": positions[:, None].squeeze(0)}
        return self._run_packed(inputs, attention)

    def forward_padded(self, tokens: Array, positions: Array, images: Sequence[Image]) -> Tensor:
        """Runs [batch, length] tokens on the fallback path.

        Returns [batch * length, hidden_size].
        """
        inputs = self._decoder_inputs(tokens, positions, images)
        hidden: Tensor = self.decoder(**inputs, use_cache=False).last_hidden_state
        return hidden.flatten(0, 1)

    def forward_cached(
        self,
        tokens: Array,
        positions: Array,
        images: Sequence[Image],
        cache: Any,
        cached_lengths: Sequence[int] = (),
    ) -> tuple[Tensor, Any]:
        """Runs [batch, length] tokens that follow those in the model's own cache, if there is one.

        `cached_lengths` has the tokens in each row of the cache, not counting its left padding.
        Returns the hidden states as [batch * length, hidden_size], and the extended cache.
        """
        inputs = self._decoder_inputs(tokens, positions, images)
        # A cache that does not grow with the tokens has no padding.
        if self.cache_bytes_per_token and len(set(cached_lengths)) > 1:
            offsets = torch.arange(-max(cached_lengths), tokens.shape[1], device=self.device)
            first_offsets = -self.tensor(np.array(cached_lengths))[:, None]
            inputs["attention_mask"] = (offsets >= first_offsets).long()
        if cache is not None:
            keyword = next(name for name in _CACHE_KEYWORDS if name in self._decoder_arguments)
            inputs[keyword] = cache
        output = self.decoder(**inputs, use_cache=True)
        for name in _CACHE_KEYWORDS:
            if name in output:
                return output.last_hidden_state.flatten(0, 1), output[name]
        raise UserError("it keeps no cache of the kind that transformers defines")

    def tensor(self, array: Array) -> Tensor:
        """Copies an array to the model's device."""
        return upload(array, self.device)

    def _configure(
        self, routing: Routing, checkpointing: Checkpointing, pause: Pause | None
    ) -> None:
        """Sets what `use_routing` was given, and swaps in a fully fine-tuned model's weights."""
        self.routing = routing
        self._checkpointing = checkpointing
        self._pause = pause
        self.parameters.use(routing.parameters)

    def _decoder_inputs(
        self, tokens: Array, positions: Array, images: Sequence[Image]
    ) -> dict[str, Any]:
        """Returns the decoder's arguments. `positions` is [axes, batch or 1, length]."""
        if self.vision and images and tokens.max() >= FIRST_PATCH_ID:
            inputs = self.vision.decoder_inputs(tokens, images)
        else:
            inputs = {"input_ids": self.tensor(tokens)}
        if "position_ids" in self._decoder_arguments:
            inputs["position_ids"] = self.tensor(positions).expand(-1, *tokens.shape).squeeze(0)
        return inputs

    def _run_packed(self, inputs: dict[str, Any], attention: Attention) -> Tensor:
        if "position_ids" not in self._decoder_arguments:
            inputs.pop("position_ids", None)
        output = self.decoder(**inputs, use_cache=False, planned_attention=attention)
        hidden: Tensor = output.last_hidden_state
        return hidden.squeeze(0)

    def _wrap_linear(self, name: str) -> None:
        """Makes a linear module apply the current routing's adapters."""
        self.linears[name] = _route_through_linear(name, self.modules[name], lambda: self.routing)

    def _wrap_experts_and_layers(self, model: PreTrainedModel) -> None:
        """Makes the experts apply adapters, and every layer run through `_run_layer`."""
        for name, module in model.named_modules():
            if is_expert_stack(module):
                module.forward = LoRAExperts(
                    name, module, lambda: self.routing, lambda: self.kernels.grouped_matmul
                )
            elif isinstance(module, GradientCheckpointingLayer):
                # A vision tower's layers pause too, but are never checkpointed.
                depth = self._depths.get(module, 1.0)
                module.forward = functools.partial(self._run_layer, depth, module.forward)

    def _run_layer(
        self, depth: float, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Runs a layer with the pauses and the checkpointing that `use_routing` has set."""
        pause = self._pause
        if pause:
            pause()
            if args and args[0].requires_grad:  # The hook pauses the backward pass at this layer.
                args[0].register_hook(lambda _: pause())
        return self._checkpointing.run(depth, forward, *args, **kwargs)


def _route_through_linear(name: str, module: Any, get_routing: Callable[[], Routing]) -> LoRALinear:
    """Makes a linear module run as a `LoRALinear`, which it returns."""
    bias = None if module.bias is None else module.bias.data
    linear = LoRALinear([name], linear_matrix(module), bias)
    module.forward = functools.partial(routed_linear, linear, module.forward, get_routing)
    return linear


def is_vision_model(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def language_model(model: PreTrainedModel) -> Any:
    """Returns the decoder: the module between the tokens and the output head."""
    if is_vision_model(model.config):
        return model.get_decoder()
    return model.model if model.base_model is model else model.base_model


def language_modules(model: PreTrainedModel) -> tuple[dict[str, nn.Module], nn.Linear]:
    """Returns the modules of the decoder and the head by their full names, and the head itself."""
    head: Any = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        raise UserError("its output head is not a plain linear layer")
    wanted = {*language_model(model).modules(), head}
    return {name: module for name, module in model.named_modules() if module in wanted}, head


def _is_saved_under(path: str, model: PreTrainedModel) -> bool:
    """Returns whether the model's files use this module path, which loading may have renamed."""
    name, parameter = next(model.get_submodule(path).named_parameters(path))
    return all(saved.startswith(path) for saved in names_in_checkpoint(model, name, parameter))
