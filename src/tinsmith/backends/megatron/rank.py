"""The `Rank` of `--backend megatron`: one worker's stage of the base model, and its pieces of every tenant."""

import logging
from collections.abc import Generator, Mapping, Sequence

from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from tinsmith.backends.common.host_memory import keep_freed_memory
from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.megatron.internals import neutralise_cuda
from tinsmith.backends.megatron.process_groups import Grid
from tinsmith.backends.megatron.schedule import FILLER, Schedule
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.ray.collectives import Peers
from tinsmith.backends.ray.meta_model import empty_model
from tinsmith.backends.ray.micro_batch_sizing import GroupSizing
from tinsmith.backends.ray.rank import Place, Role
from tinsmith.backends.torch.attention.interface import AttentionShape
from tinsmith.backends.torch.device import choose_dtype, zeros_like
from tinsmith.backends.torch.lora.adapter_builder import AdapterBuilder, split_flat
from tinsmith.backends.torch.memory_pool import memory_pool
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.kernels import KernelChecks, ModelShapes
from tinsmith.backends.torch.training.checkpointing import NO_CHECKPOINTING
from tinsmith.backends.torch.training.memory import ActivationSizes, DeviceMemory, PackSizes
from tinsmith.backends.torch.training.train_states import TorchTrainStates
from tinsmith.core.training import Array, Datum, ForwardBackwardResult, LossSpec
from tinsmith.core.weights import BaseModelInfo, ModelSpec
from tinsmith.formats.parameter_layout import ParameterLayout, Shard
from tinsmith.losses.registry import resolve_loss
from tinsmith.packing.prefix_tree import Pack, plan_packs

logger = logging.getLogger(__name__)

# The pipeline empties between rounds, so that other tenants get turns. A stage then idles under a fifth of the time.
_PACKS_PER_STAGE = 4
_MOST_CUTS = 8  # of a micro-batch, to keep the stages busy


class MegatronRank(TorchTrainStates):
    def __init__(self, name: str, dtype: str, settings: MegatronSettings, place: Place) -> None:
        self._settings = settings
        self._peers = peers = Peers(place)
        precision = choose_dtype(dtype, peers.device)
        logger.info(
            "Loading %s on %d workers in %s",
            name,
            place.workers,
            str(precision).removeprefix("torch."),
        )
        with translate_load_errors(name):
            model = empty_model(name, precision)
        config = model.config
        self.info = BaseModelInfo(
            name, config.model_type, config.vocab_size, config.max_position_embeddings
        )
        self._outline = TorchModel(model, self.info)  # on the meta device
        self.metadata = self._outline.metadata
        self._grid = grid = Grid(settings, config)
        if peers.device.type == "cpu":
            neutralise_cuda()
            keep_freed_memory()
        else:
            model_parallel_cuda_manual_seed(0)  # it draws nothing, but forks these states
        heads, kv_heads = (
            count // grid.tensor.size()
            for count in (config.num_attention_heads, config.num_key_value_heads)
        )
        head_dim = model.model.layers[0].self_attn.head_dim
        kernels = KernelChecks(name)
        attention = [AttentionShape(heads, kv_heads, head_dim, head_dim)]
        kernels.enable(
            ModelShapes(peers.device, precision, config.hidden_size, config.vocab_size, attention)
        )
        attention_kernel = settings.uses_attention_kernel(name, kernels)
        self._stage = Stage(
            name, model, grid, peers.device, kernels, attention_kernel=attention_kernel
        )
        self.role = Role(grid.data.rank(), reports=grid.is_last and grid.tensor.rank() == 0)
        # The first stage has a part of the layers, but as many packs in flight as there are stages.
        layers, layer_bytes, input_bytes = self._outline.activation_sizes
        sizes = ActivationSizes(
            layers, layer_bytes / grid.tensor.size(), input_bytes / grid.tensor.size()
        )
        super().__init__(
            DeviceMemory(memory_pool(peers.device), sizes, peers.sharers()), peers.total
        )

    def pieces(self, spec: ModelSpec) -> Mapping[str, Shard]:
        return self._grid.pieces(ParameterLayout(spec, self.metadata).shapes)

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        shrink: int = 0,
    ) -> Generator[None, None, ForwardBackwardResult]:
        tenant, formula = self._states[model_id], resolve_loss(loss)
        gradient = zeros_like(tenant.weights) if backward else None
        views = AdapterBuilder(
            tenant.layout, self._outline.parameters.originals, self._stage.device, self._stage.dtype
        )
        schedule = Schedule(
            self._stage, views.for_training(tenant.weights, gradient), data, formula, backward
        )
        sizing = GroupSizing(
            self._memory, self._peers, self._settings, self._reserved_bytes(), shrink
        )
        for index, packs in enumerate(self._rounds(data, sizing.pack_sizes)):
            if index:
                yield
            largest = max((len(pack.tokens) for pack in packs), default=0)
            checkpointing = sizing.checkpointing(largest) if backward else NO_CHECKPOINTING
            if packs:
                schedule.run(packs, checkpointing)
        if gradient is not None:
            self._grid.sum_copies(split_flat(tenant.layout, gradient))
            tenant.add_gradient(gradient)
        return schedule.accumulator.result(
            formula.metrics, with_values=tenant.layout.spec.value_head
        )

    def head_piece(self, parameter: str) -> tuple[Shard, Array] | None:
        if parameter != "weight" or self._stage.head is None:
            return None
        piece = Shard((self._grid.vocabulary,), owned=self._grid.data.rank() == 0)
        return piece, self._stage.head.weight.cpu().float().numpy()

    def _rounds(self, data: Sequence[Datum], sizes: PackSizes) -> list[list[Pack]]:
        """Every worker gets as many, though some may be empty."""
        stages, sequences = self._grid.pipeline.size(), [datum.tokens for datum in data]
        size = _PACKS_PER_STAGE * stages if stages > 1 else 1
        packs = list(plan_packs(sequences, sizes.budget, stretch=sizes.stretch))
        if len(packs) < size and not self._settings.micro_batch_tokens:
            tokens = sum(len(pack.tokens) for pack in packs)
            budget = max(tokens // size, sizes.budget // _MOST_CUTS, 1)
            packs = list(plan_packs(sequences, budget, stretch=sizes.stretch))
        most = self._peers.most(len(packs))
        if self._grid.expert.size() > 1:
            packs += [FILLER] * (most - len(packs))
        return [packs[start : start + size] for start in range(0, most, size)]

    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        return ParameterLayout(spec, self.metadata, self.pieces(spec))

    def _base_parameters(self) -> Mapping[str, Tensor]:
        return self._stage.base

    def _peak_bytes(self, layout: ParameterLayout) -> int:
        """A pass also holds the weights in the model's dtype, and at most as much again in fused layers."""
        return super()._peak_bytes(layout) + 2 * self._stage.dtype.itemsize * layout.size
