"""One worker's pipeline stage of the base model, loaded from Hugging Face's files."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.megatron.fused_layers import FusedLayer, UnfusedWeights, fused_layer_at
from tinsmith.backends.megatron.gpt import PackAttentionInputs, build_gpt
from tinsmith.backends.megatron.internals import drop_cached_activations
from tinsmith.backends.megatron.lora import ParallelLoRAHook
from tinsmith.backends.megatron.process_groups import EMBEDDING_WEIGHT, ProcessGroups
from tinsmith.backends.torch.attention.interface import AttentionOptions
from tinsmith.backends.torch.attention.tree import TreeAttention
from tinsmith.backends.torch.head import LMHead, VocabShard
from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Adapter, Routing
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.self_check.kernels import KernelChecks
from tinsmith.backends.torch.shard_reader import ShardReader, TensorSlice
from tinsmith.backends.torch.training.checkpointing import NO_CHECKPOINTING, Checkpointing
from tinsmith.packing.prefix_tree import Pack

_HEAD_WEIGHT = "lm_head.weight"
_ROW_PARALLEL_LINEARS = ("linear_proj", "linear_fc2")
_LINEARS = ("linear_qkv", "linear_fc1", *_ROW_PARALLEL_LINEARS)


class PipelineStage:
    """This worker's layers, with the embeddings on the first stage and the head on the last."""

    def __init__(
        self,
        base_model: str,
        hf_model: Any,
        groups: ProcessGroups,
        device: torch.device,
        kernels: KernelChecks,
        *,
        attention_kernel: bool,
    ) -> None:
        """Loads the stage. `hf_model` is the `transformers` model on the meta device."""
        config = hf_model.config
        self.device = device
        self.dtype: torch.dtype = hf_model.dtype
        self.groups = groups
        self._attention_kernel = attention_kernel
        self._adapter = Adapter()
        self._checkpointing = NO_CHECKPOINTING
        self.gpt = build_gpt(hf_model, groups, device, self.dtype, self._current_routing, kernels)
        with translate_load_errors(base_model):
            hf_weights = _read_shards(base_model, hf_model, groups, device)
        self.head = _build_head(config, groups, hf_weights) if groups.is_last_stage else None

        rope = type(hf_model.model.rotary_emb)(config)
        self._rope_frequencies: Tensor = rope.inv_freq.to(device).repeat(2)  # [head_dim]
        scaling = hf_model.model.layers[0].self_attn.scaling
        # YaRN scales cos and sin, and so both queries and keys. Megatron is given only the angles,
        # so that factor goes into the softmax's scale, squared.
        self._attention_options = AttentionOptions(scaling * rope.attention_scaling**2)

        self.base_weights = UnfusedWeights()  # by Hugging Face name
        # For each Megatron parameter, the Hugging Face tensors that it is fused from.
        self._hf_sources: dict[str, tuple[FusedLayer, list[str]]] = {}
        self._load_weights(hf_weights, config.num_key_value_heads // groups.tp.size())
        self._parameters = ParameterSwapper(dict(self.gpt.named_modules()))
        layers = self.gpt.decoder.layers
        for index, layer in enumerate(layers):
            layer.forward = functools.partial(self._run_layer, index / len(layers), layer.forward)

    def fuse_parameters(self, adapter: Adapter) -> dict[str, Tensor]:
        """Returns a fully fine-tuned model's parameters in Megatron's form, or none for LoRA.

        Their gradients flow back to the adapter's own tensors.
        """
        if not adapter.parameters:
            return {}
        fused = {}
        for name, (fused_layer, hf_names) in self._hf_sources.items():
            fused[name] = fused_layer.fuse([adapter.parameters[key] for key in hf_names], 0)
        return fused

    @contextlib.contextmanager
    def use_adapter(
        self, adapter: Adapter, fused_parameters: Mapping[str, Tensor], checkpointing: Checkpointing
    ) -> Iterator[None]:
        """Makes `forward` run a trained model inside the block."""
        self._adapter = adapter
        self._checkpointing = checkpointing
        self._parameters.use(fused_parameters)
        try:
            yield
        finally:
            self._adapter = Adapter()
            self._parameters.use({})
            drop_cached_activations(self.gpt)  # Their graph leads to the trained model's tensors.

    def forward(self, pack: Pack) -> Tensor:
        """Runs a pack through this stage's layers.

        The last stage returns the head's input, [tokens, hidden_size]. Any other returns the next
        stage's, which has only this worker's tokens: [local_tokens, 1, hidden_size].
        """
        num_tokens = len(pack.tokens)
        # Sequence parallelism gives each tensor-parallel worker an equal part of the tokens.
        padding = (0, -num_tokens % self.groups.tp.size())
        tokens = torch.tensor(np.pad(pack.tokens, padding), device=self.device)
        positions = torch.tensor(np.pad(pack.positions, padding), device=self.device)
        attention = TreeAttention(pack, self.device, use_kernel=self._attention_kernel)
        attention_inputs = PackAttentionInputs(attention, self._attention_options, num_tokens)
        rope_angles = torch.outer(positions.float(), self._rope_frequencies)
        hidden: Tensor = self.gpt(tokens, rope_angles, attention_inputs)
        if not self.groups.is_last_stage:
            return hidden
        hidden = gather_from_sequence_parallel_region(hidden, group=self.groups.tp)
        return hidden[:num_tokens, 0]

    def _load_weights(self, hf_weights: dict[str, Tensor], num_kv_heads: int) -> None:
        """Fuses the shards into Megatron's parameters, and hooks LoRA onto the linear layers.

        Each shard is popped from `hf_weights` as it is fused, so the stage is never held twice.
        """
        for name, parameter in self.gpt.named_parameters():
            module_name, _, attribute = name.rpartition(".")
            fused_layer = fused_layer_at(module_name, self.groups.layer_indices, num_kv_heads)
            hf_names = [f"{module}.{attribute}" for module in fused_layer.hf_modules]
            self._hf_sources[name] = (fused_layer, hf_names)
            output_sizes = [len(hf_weights[key]) for key in hf_names]
            parameter.data = fused_layer.fuse([hf_weights.pop(key) for key in hf_names], 0)
            views = fused_layer.grouped_views(parameter.data, output_sizes)
            self.base_weights.update(zip(hf_names, views, strict=True))
            if module_name.endswith(_LINEARS):
                is_row_parallel = module_name.endswith(_ROW_PARALLEL_LINEARS)
                hook = ParallelLoRAHook(
                    fused_layer,
                    output_sizes,
                    is_row_parallel,
                    self.groups.tp,
                    lambda: self._adapter,
                )
                self.gpt.get_submodule(module_name).register_forward_hook(hook)
        # What remains is the head's weight, which is stored as a single group.
        self.base_weights.update({name: weight[None] for name, weight in hf_weights.items()})

    def _current_routing(self) -> Routing:
        return Routing([(ALL_ROWS, self._adapter)])

    def _run_layer(
        self, depth: float, forward: Callable[..., Any], hidden_states: Tensor, **kwargs: Any
    ) -> Any:
        """Runs a layer with the checkpointing that `use_adapter` has set."""
        return self._checkpointing.run(depth, forward, hidden_states, **kwargs)


def _read_shards(
    base_model: str, hf_model: Any, groups: ProcessGroups, device: torch.device
) -> dict[str, Tensor]:
    """Reads this worker's shards of the base model's parameters, and nothing else of its files."""
    shapes = {name: tuple(parameter.shape) for name, parameter in hf_model.named_parameters()}
    shards = groups.shards(shapes)
    local_slices = {}
    for name, shape in shapes.items():
        # A tensor of another stage gets no rows, so that it is checked but not read.
        leading_axes = shards[name].index if name in shards else (slice(0, 0),)
        trailing_axes = TensorSlice.full(shape).index[len(leading_axes) :]
        local_slices[name] = TensorSlice(shape, (*leading_axes, *trailing_axes))
    tensors = {
        name: torch.empty(local_slice.shape, dtype=hf_model.dtype, device=device)
        for name, local_slice in local_slices.items()
    }
    # A tied head may be in the files too.
    local_slices = {_HEAD_WEIGHT: local_slices[EMBEDDING_WEIGHT]} | local_slices
    ShardReader(base_model, hf_model).fill(tensors, local_slices)
    return {name: tensors[name] for name in shards}


def _build_head(config: Any, groups: ProcessGroups, hf_weights: Mapping[str, Tensor]) -> LMHead:
    """Wraps this worker's range of the vocabulary in the PyTorch backend's tiled head."""

    def all_gather(local: Tensor) -> Tensor:
        """Takes [rows] from each tensor-parallel worker, and returns [rows, tp_size]."""
        gathered: Tensor = gather_from_sequence_parallel_region(local[None], group=groups.tp)
        return gathered.T

    weight_name = EMBEDDING_WEIGHT if config.tie_word_embeddings else _HEAD_WEIGHT
    layer = nn.Linear(1, 1, bias=False)  # Its size is a placeholder, as its weight is replaced.
    layer.weight = nn.Parameter(hf_weights[weight_name], requires_grad=False)
    parameters = ParameterSwapper({weight_name.removesuffix(".weight"): layer})
    vocab_shard = VocabShard(groups.vocab_range.start, all_gather) if groups.tp.size() > 1 else None
    return LMHead("lm_head", layer, parameters, config, vocab_shard)
