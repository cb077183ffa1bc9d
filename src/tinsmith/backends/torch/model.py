"""The base model that every tenant, the trainer and the sampler share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.backends.common.pretrained import eos_tokens
from tinsmith.backends.torch.attention.interface import Attention, AttentionShape
from tinsmith.backends.torch.device import device_guard, upload
from tinsmith.backends.torch.fused.modules import FusedModule
from tinsmith.backends.torch.head import LMHead
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.lora.adapter_builder import AdapterBuilder
from tinsmith.backends.torch.lora.experts import LoRAExperts
from tinsmith.backends.torch.lora.linear import LoRALinear, routed_linear
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.lora.targets import find_targets, is_expert_stack, linear_matrix
from tinsmith.backends.torch.memory_pool import memory_pool
from tinsmith.backends.torch.self_check.kernels import KernelChecks, ModelShapes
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

_CACHE_NAMES = (
    "cache",
    "past_key_values",
    "cache_params",
)  # it varies with the model, and the library's version
_MOST_KEPT_LOGIT_BYTES = 2**28


class TorchModel:
    """A `transformers` model, changed in place so that its linear layers and experts apply each row's adapter."""

    owns_weights = True  # whether they stay where they are, so that those of several layers can be made one matrix

    def __init__(self, model: PreTrainedModel, info: BaseModelInfo) -> None:
        self.info = info
        self.device = model.device
        self.dtype = model.dtype
        self.eos_tokens = eos_tokens(model.config.get_text_config(), model.generation_config)
        self.config: Any = model.config.get_text_config()
        self.decoder = language_model(model)
        self.memory_pool = memory_pool(self.device)
        # The start-up checks fill in these.
        self.attention_shapes: dict[nn.Module, AttentionShape] = {}
        self.fused: list[FusedModule] = []
        self.why_not_fused: str | None = "it takes the general path"
        self.mixes_adapters = False  # whether one batch can hold rows of several adapters
        self.splits_prompts = True  # whether its cache can take a prompt in parts
        self.joins_caches = False  # whether sequences of different lengths can decode in one batch
        self.token_bytes = self.sequence_bytes = (
            0  # of its own cache: for each token, and for each sequence besides
        )
        self.vision: Vision | None = None
        self.why_no_images = "it is a text model"
        # `routed` sets these.
        self.routing = Routing()
        self._checkpointing = NO_CHECKPOINTING
        self._pause: Pause | None = None
        self._text_positions = np.arange(info.context_length)
        self._arguments = inspect.signature(self.decoder.forward).parameters

        model.eval().requires_grad_(False)
        self.modules, head = language_modules(model)
        self.text_names = LANGUAGE_MODEL in self.modules and _is_saved_under(LANGUAGE_MODEL, model)
        self.parameters = ParameterSwapper(self.modules)
        self.targets = find_targets(self.modules, head)
        self.linears: dict[str, LoRALinear] = {}
        for target in self.targets:
            if target.group == "train_unembed":
                self.head = LMHead(target.name, head, self.parameters, self.config)
            elif not target.stack:
                self._wrap_linear(target.name)
        self.kernels = KernelChecks(info.name)
        self.layers = [
            module
            for module in self.modules.values()
            if isinstance(module, GradientCheckpointingLayer)
        ]
        for name, module in model.named_modules():
            if is_expert_stack(module):
                module.forward = LoRAExperts(
                    name, module, lambda: self.routing, lambda: self.kernels.grouped_matmul
                )
            elif isinstance(module, GradientCheckpointingLayer):
                depth = (
                    self.layers.index(module) / len(self.layers) if module in self.layers else 1.0
                )
                module.forward = functools.partial(self._run_layer, depth, module.forward)

    @property
    def is_packed(self) -> bool:
        """Whether it takes the fast path, where attention is ours and a batch is one flat sequence."""
        return bool(self.attention_shapes)

    @functools.cached_property
    def metadata(self) -> ModelMetadata:
        """Ask only after the start-up checks, which may drop targets."""
        shapes = {name: tuple(each.shape) for name, each in self.parameters.originals.items()}
        return ModelMetadata(
            self.targets, shapes, self.head.weight.shape[1], self.eos_tokens, self.text_names
        )

    def shapes(self) -> ModelShapes:
        hidden_size = self.head.weight.shape[1]
        return ModelShapes(
            self.device,
            self.dtype,
            hidden_size,
            self.info.vocab_size,
            self.attention_shapes.values(),
        )

    def adapter_builder(self, layout: ParameterLayout) -> AdapterBuilder:
        return AdapterBuilder(layout, self.parameters.originals, self.device, self.dtype)

    def linear_groups(self, *, fused: bool) -> list[LoRALinear]:
        """Returns the linear layers as a pass calls them. Fused modules call those that share an input as one."""
        joined = [each.projections.merged for each in self.fused if fused and each.projections]
        merged = [linear for linear in joined if linear]
        covered = {name for linear in merged for name in linear.names}
        return [*merged, *(linear for name, linear in self.linears.items() if name not in covered)]

    @functools.cached_property
    def activation_sizes(self) -> ActivationSizes:
        """What a token keeps for backward is close to the inputs and outputs of the matrices that it crosses."""
        top_k = getattr(self.config, "num_experts_per_tok", None)
        matrices = [target for target in self.targets if target.group != "train_unembed"]
        entries = sum(
            (each.in_features + each.out_features) * ((top_k or 8) if each.stack else 1)
            for each in matrices
        )
        if not self.is_packed:
            copies = 4.0
        elif top_k:
            copies = 2.0
        else:
            copies = 1.0 if self.fused and self.device.type == "cuda" else 1.5
        layers, itemsize = max(len(self.layers), 1), self.dtype.itemsize
        return ActivationSizes(
            layers, entries * copies * itemsize / layers, self.head.weight.shape[1] * itemsize
        )

    def logit_budget(self, tokens: int) -> float:
        """Returns the bytes of logits that the head may keep for the backward pass: little beside what layers keep.

        A kept tile rounds differently, so this must not follow checkpointing, which a replay may choose anew.
        """
        layers, layer_bytes, _ = self.activation_sizes
        return (
            min(tokens * layers * layer_bytes / 4, _MOST_KEPT_LOGIT_BYTES)
            if torch.is_grad_enabled()
            else 0
        )

    @contextlib.contextmanager
    def routed(
        self,
        routing: Routing,
        checkpointing: Checkpointing = NO_CHECKPOINTING,
        pause: Pause | None = None,
    ) -> Iterator[None]:
        """Sets the adapters for the passes inside.

        `pause` is called between layers, forward and backward, and may run a pass of its own. So that it is called on
        this thread, the backward pass does not go to the thread that autograd keeps for a GPU.
        """
        outer = self.routing, self._checkpointing, self._pause
        self.routing, self._checkpointing, self._pause = routing, checkpointing, pause
        self.parameters.use(routing.parameters)
        try:
            with device_guard(self.device), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self.routing, self._checkpointing, self._pause = outer
            self.parameters.use(self.routing.parameters)

    def positions(self, images: Sequence[Image], length: int) -> Array:
        """[axes, length] for a sequence with these images. There are three axes if patches lie on a grid, or one."""
        if not (self.vision and self.vision.on_grid):
            return self._text_positions[None, :length]
        if images:
            return self.vision.grid_positions(images, length)
        return np.broadcast_to(self._text_positions, (3, len(self._text_positions)))[:, :length]

    def packed_hidden(
        self, tokens: Array, positions: Array, attention: Attention, images: Sequence[Image]
    ) -> Tensor:
        """Returns what the output head reads, [tokens, hidden_size], on the fast path."""
        return self._packed_hidden(
            self._inputs(tokens[None], positions[:, None], images), attention
        )

    def packed_text_hidden(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """As `packed_hidden`, for text that is on the device already. A graph can record it."""
        return self._packed_hidden(
            {"input_ids": tokens[None], "position_ids": positions[:, None].squeeze(0)}, attention
        )

    def batch_hidden(self, tokens: Array, positions: Array, images: Sequence[Image]) -> Tensor:
        """Returns the hidden states on the general path, for [sequences, length] tokens, row after row."""
        hidden: Tensor = self.decoder(
            **self._inputs(tokens, positions, images), use_cache=False
        ).last_hidden_state
        return hidden.flatten(0, 1)

    def cached_hidden(
        self,
        tokens: Array,
        positions: Array,
        images: Sequence[Image],
        cache: Any,
        lengths: Sequence[int] = (),
    ) -> tuple[Tensor, Any]:
        """Returns the hidden states of tokens that follow those in the model's own cache, and the cache with them.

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

    def _packed_hidden(self, inputs: dict[str, Any], attention: Attention) -> Tensor:
        if "position_ids" not in self._arguments:
            inputs.pop("position_ids", None)
        hidden: Tensor = self.decoder(
            **inputs, use_cache=False, planned_attention=attention
        ).last_hidden_state
        return hidden.squeeze(0)

    def _wrap_linear(self, name: str) -> None:
        module: Any = self.modules[name]
        linear = LoRALinear(
            [name], linear_matrix(module), None if module.bias is None else module.bias.data
        )
        module.forward = functools.partial(
            routed_linear, linear, module.forward, lambda: self.routing
        )
        self.linears[name] = linear

    def _run_layer(
        self, depth: float, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Runs a layer with the pauses and the checkpointing that `routed` has set."""
        pause = self._pause
        if pause:
            pause()
            if args and args[0].requires_grad:
                args[0].register_hook(lambda _: pause())
        return self._checkpointing.run(depth, forward, *args, **kwargs)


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
    return all(
        saved.startswith(path) for saved in revert_weight_conversion(model, {name: parameter})
    )
