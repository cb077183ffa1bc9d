"""This worker's part of the base model, loaded from Hugging Face's files, and a tenant's way through it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.megatron.fused_layers import Fusion, Unfused, fusion_of
from tinsmith.backends.megatron.gpt import Plan, build_gpt
from tinsmith.backends.megatron.lora import LoraHook
from tinsmith.backends.megatron.process_groups import EMBEDDING, Grid
from tinsmith.backends.ray.shard_reader import ShardReader, TensorSlice
from tinsmith.backends.torch.attention.interface import AttentionOptions
from tinsmith.backends.torch.attention.tree import TreeAttention
from tinsmith.backends.torch.head import LMHead, VocabShard
from tinsmith.backends.torch.lora.adapter import ALL_ROWS, Adapter, Routing
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.self_check.kernels import KernelChecks
from tinsmith.backends.torch.training.checkpointing import NO_CHECKPOINTING, Checkpointing
from tinsmith.packing.prefix_tree import Pack

_HEAD = "lm_head.weight"
_LINEARS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
_BY_INPUT = ("linear_proj", "linear_fc2")


class Stage:
    def __init__(
        self,
        base_model: str,
        model: Any,
        grid: Grid,
        device: torch.device,
        kernels: KernelChecks,
        *,
        attention_kernel: bool,
    ) -> None:
        """`model` is the `transformers` model on the meta device."""
        self.device = device
        self.dtype: torch.dtype = model.dtype
        self.grid = grid
        self._attention_kernel = attention_kernel
        self._adapter = Adapter()
        self._checkpointing = NO_CHECKPOINTING
        self.gpt = build_gpt(
            model,
            grid,
            self.device,
            self.dtype,
            lambda: Routing([(ALL_ROWS, self._adapter)]),
            kernels,
        )
        with translate_load_errors(base_model):
            base = _read_pieces(base_model, model, grid, device)  # they leave it as they are fused
        self.head = _head(model.config, grid, base) if grid.is_last else None
        rope = type(model.model.rotary_emb)(model.config)
        self._frequencies: Tensor = rope.inv_freq.to(self.device).repeat(2)
        self._options = AttentionOptions(
            model.model.layers[0].self_attn.scaling * rope.attention_scaling**2
        )

        self.base = Unfused()  # under Hugging Face names
        self._sources: dict[str, tuple[Fusion, list[str]]] = {}  # for each of Megatron's parameters
        key_heads = model.config.num_key_value_heads // grid.tensor.size()
        for name, parameter in self.gpt.named_parameters():
            path, _, attribute = name.rpartition(".")
            fusion = fusion_of(path, grid.layers, key_heads)
            sources = [f"{module}.{attribute}" for module in fusion.modules]
            self._sources[name], widths = (fusion, sources), [len(base[each]) for each in sources]
            parameter.data = fusion.join([base.pop(each) for each in sources], 0)
            self.base.update(zip(sources, fusion.views(parameter.data, widths), strict=True))
            if path.endswith(_LINEARS):
                hook = LoraHook(
                    fusion, widths, path.endswith(_BY_INPUT), grid.tensor, lambda: self._adapter
                )
                self.gpt.get_submodule(path).register_forward_hook(hook)
        self.base.update({name: each[None] for name, each in base.items()})  # the head's
        self._parameters = ParameterSwapper(dict(self.gpt.named_modules()))
        for index, layer in enumerate(self.gpt.decoder.layers):
            layer.forward = functools.partial(
                self._run_layer, index / len(self.gpt.decoder.layers), layer.forward
            )

    def fused(self, adapter: Adapter) -> dict[str, Tensor]:
        """A fully fine-tuned tenant's parameters as Megatron's. Their gradients flow back to its own."""
        sources = self._sources.items() if adapter.parameters else ()
        return {
            name: fusion.join([adapter.parameters[each] for each in own], 0)
            for name, (fusion, own) in sources
        }

    @contextlib.contextmanager
    def using(
        self, adapter: Adapter, fused: Mapping[str, Tensor], checkpointing: Checkpointing
    ) -> Iterator[None]:
        self._adapter = adapter
        self._checkpointing = checkpointing
        self._parameters.use(fused)
        try:
            yield
        finally:
            self._adapter = Adapter()
            self._parameters.use({})
            # Megatron keeps these, and their graph leads to the tenant's tensors.
            self.gpt.set_input_tensor(None)
            for layer in self.gpt.decoder.layers:
                if layer.is_moe_layer:
                    layer.mlp.token_dispatcher.probs = None

    def forward(self, pack: Pack) -> Tensor:
        """What the next stage reads, or on the last stage what the head does: [tokens, width]."""
        size = len(pack.tokens)
        padding = (
            0,
            -size % self.grid.tensor.size(),
        )  # each worker takes an equal part of the tokens
        tokens, positions = (
            torch.tensor(np.pad(each, padding), device=self.device)
            for each in (pack.tokens, pack.positions)
        )
        plan = Plan(
            TreeAttention(pack, self.device, use_kernel=self._attention_kernel), self._options, size
        )
        hidden: Tensor = self.gpt(tokens, torch.outer(positions.float(), self._frequencies), plan)
        if self.grid.is_last:
            hidden = gather_from_sequence_parallel_region(hidden, group=self.grid.tensor)[:size, 0]
        return hidden

    def _run_layer(
        self, depth: float, forward: Callable[..., Any], hidden_states: Tensor, **others: Any
    ) -> Any:
        return self._checkpointing.run(depth, forward, hidden_states, **others)


def _read_pieces(name: str, model: Any, grid: Grid, device: torch.device) -> dict[str, Tensor]:
    """Our pieces of the base model's parameters. Nothing else is read from its files."""
    shapes = {key: tuple(each.shape) for key, each in model.named_parameters()}
    pieces, boxes = grid.pieces(shapes), {}
    for key, shape in shapes.items():
        index = pieces[key].index if key in pieces else (slice(0, 0),)
        boxes[key] = TensorSlice(shape, (*index, *TensorSlice.full(shape).index[len(index) :]))
    places = {
        key: torch.empty(box.shape, dtype=model.dtype, device=device) for key, box in boxes.items()
    }
    ShardReader(name, model).fill(
        places, {_HEAD: boxes[EMBEDDING]} | boxes
    )  # a tied head may be in the files too
    return {key: places[key] for key in pieces}


def _head(config: Any, grid: Grid, base: Mapping[str, Tensor]) -> LMHead:
    def gather(own: Tensor) -> Tensor:
        gathered: Tensor = gather_from_sequence_parallel_region(own[None], group=grid.tensor)
        return gathered.T

    name = EMBEDDING if config.tie_word_embeddings else _HEAD
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(base[name], requires_grad=False)
    shard = VocabShard(grid.vocabulary.start, gather) if grid.tensor.size() > 1 else None
    return LMHead(
        "lm_head", layer, ParameterSwapper({name.removesuffix(".weight"): layer}), config, shard
    )
