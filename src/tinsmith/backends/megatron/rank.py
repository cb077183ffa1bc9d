"""The `Rank` of `--backend megatron`: one worker's pipeline stage, and its shards of each model."""

import logging
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from tinsmith.backends.common.host_memory import keep_freed_memory
from tinsmith.backends.common.pretrained import translate_load_errors
from tinsmith.backends.megatron.internals import patch_for_cpu
from tinsmith.backends.megatron.memory import request_bytes
from tinsmith.backends.megatron.process_groups import ProcessGroups
from tinsmith.backends.megatron.schedule import DUMMY_PACK, PipelineRunner
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.megatron.stage import PipelineStage
from tinsmith.backends.ray.collectives import Collectives
from tinsmith.backends.ray.micro_batch_sizing import MicroBatchSizing
from tinsmith.backends.ray.rank import RankInfo, ReplicaRole
from tinsmith.backends.torch.attention.interface import AttentionShape
from tinsmith.backends.torch.device import choose_dtype, zeros_like
from tinsmith.backends.torch.lora.adapter_builder import AdapterBuilder, split_flat
from tinsmith.backends.torch.memory_pool import memory_pool
from tinsmith.backends.torch.meta_model import build_meta_model
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.kernels import KernelChecks, ModelShapes
from tinsmith.backends.torch.training.checkpointing import NO_CHECKPOINTING
from tinsmith.backends.torch.training.memory import ActivationSizes, DeviceMemory, PackSizes
from tinsmith.backends.torch.training.train_state import TorchTrainStates
from tinsmith.core.training import Array, Datum, ForwardBackwardResult, LossSpec
from tinsmith.core.weights import BaseModelInfo, ModelSpec
from tinsmith.formats.parameter_layout import ParameterLayout, Shard
from tinsmith.losses.registry import resolve_loss
from tinsmith.packing.prefix_tree import Pack, plan_packs

logger = logging.getLogger(__name__)

# The pipeline empties between rounds, so that other models' requests can run. With this many
# packs for each stage in a round, a stage is idle for less than a fifth of the time.
_PACKS_PER_STAGE = 4
# To keep the stages busy, a small request may get micro-batches this many times smaller.
_MAX_SUBDIVISION = 8


class MegatronRank(TorchTrainStates):
    """Trains on one worker. Its train states hold shards of the Hugging Face tensors."""

    def __init__(
        self, name: str, dtype: str, settings: MegatronSettings, rank_info: RankInfo
    ) -> None:
        self._settings = settings
        self._collectives = Collectives(rank_info)
        device = self._collectives.device
        torch_dtype = choose_dtype(dtype, device)
        dtype_name = str(torch_dtype).removeprefix("torch.")
        logger.info("Loading %s on %d workers in %s", name, rank_info.world_size, dtype_name)
        with translate_load_errors(name):
            hf_model = build_meta_model(name, torch_dtype)
        config = hf_model.config
        self.info = BaseModelInfo(
            name, config.model_type, config.vocab_size, config.max_position_embeddings
        )
        self._meta_model = TorchModel(hf_model, self.info)
        self.metadata = self._meta_model.metadata

        groups = ProcessGroups(settings, config)
        self._groups = groups
        returns_results = groups.is_last_stage and groups.tp.rank() == 0
        self.role = ReplicaRole(groups.dp.rank(), returns_results)
        if device.type == "cpu":
            patch_for_cpu()
            keep_freed_memory()
        else:
            # Nothing here is random, but Megatron forks these generator states.
            model_parallel_cuda_manual_seed(0)

        kernels = self._check_kernels(hf_model, torch_dtype)
        attention_kernel = settings.uses_attention_kernel(name, kernels)
        self._stage = PipelineStage(
            name, hf_model, groups, device, kernels, attention_kernel=attention_kernel
        )
        super().__init__(self._device_memory(), self._collectives.all_reduce_sum)

    def shards(self, spec: ModelSpec) -> Mapping[str, Shard]:
        return self._groups.shards(ParameterLayout(spec, self.metadata).shapes)

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        shrink: int = 0,
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Runs this replica's data, and yields between pipeline rounds. `Rank` has the contract."""
        state = self._states[model_id]
        stage = self._stage
        resolved_loss = resolve_loss(loss)
        gradient = zeros_like(state.weights) if backward else None
        builder = AdapterBuilder(
            state.layout, self._meta_model.parameters.originals, stage.device, stage.dtype
        )
        adapter = builder.for_training(state.weights, gradient)
        runner = PipelineRunner(stage, adapter, data, resolved_loss, backward)
        sizing = MicroBatchSizing(
            self._memory, self._collectives, self._settings, self._reserved_bytes(), shrink
        )
        for index, packs in enumerate(self._plan_rounds(data, sizing.pack_sizes)):
            if index:
                yield
            max_tokens = max((len(pack.tokens) for pack in packs), default=0)
            checkpointing = sizing.checkpointing(max_tokens) if backward else NO_CHECKPOINTING
            if packs:
                runner.run(packs, checkpointing)
        if gradient is not None:
            self._groups.all_reduce_gradients(split_flat(state.layout, gradient))
            state.add_gradient(gradient)
        return runner.accumulator.result(
            resolved_loss.metrics, with_values=state.layout.spec.value_head
        )

    def head_shard(self, parameter: str) -> tuple[Shard, Array] | None:
        if parameter != "weight" or self._stage.head is None:
            return None
        shard = Shard((self._groups.vocab_range,), owned=self._groups.dp.rank() == 0)
        return shard, self._stage.head.weight.cpu().float().numpy()

    def _check_kernels(self, hf_model: Any, dtype: torch.dtype) -> KernelChecks:
        """Enables the kernels that pass their start-up checks at this worker's shapes."""
        config = hf_model.config
        num_heads = config.num_attention_heads // self._groups.tp.size()
        num_kv_heads = config.num_key_value_heads // self._groups.tp.size()
        head_dim = hf_model.model.layers[0].self_attn.head_dim
        attention = [AttentionShape(num_heads, num_kv_heads, head_dim, head_dim)]
        device = self._collectives.device
        kernels = KernelChecks(self.info.name)
        kernels.enable(ModelShapes(device, dtype, config.hidden_size, config.vocab_size, attention))
        return kernels

    def _device_memory(self) -> DeviceMemory:
        # The sizes are for all of the model's layers. The first stage has only its part of them,
        # but it has as many packs in flight as there are stages.
        whole = self._meta_model.activation_sizes
        tp_size = self._groups.tp.size()
        sizes = ActivationSizes(
            num_layers=whole.num_layers,
            layer_bytes=whole.layer_bytes / tp_size,
            input_bytes=whole.input_bytes / tp_size,
            logit_bytes=whole.logit_bytes / tp_size,
            mlp_peak_bytes=whole.mlp_peak_bytes / tp_size,
            other_peak_bytes=whole.other_peak_bytes / tp_size,
        )
        pool = memory_pool(self._collectives.device)
        sharers = self._collectives.count_workers_on_device()
        return DeviceMemory(pool, sizes, sharers, self._collectives.count_workers_on_host())

    def _plan_rounds(self, data: Sequence[Datum], sizes: PackSizes) -> list[list[Pack]]:
        """Returns the packs of each round. Every worker gets as many rounds, some perhaps empty."""
        num_stages = self._groups.pp.size()
        round_size = _PACKS_PER_STAGE * num_stages if num_stages > 1 else 1
        sequences = [datum.tokens for datum in data]
        packs = list(plan_packs(sequences, sizes.budget, stretch=sizes.stretch))
        if len(packs) < round_size and not self._settings.micro_batch_tokens:
            num_tokens = sum(len(pack.tokens) for pack in packs)
            budget = max(num_tokens // round_size, sizes.budget // _MAX_SUBDIVISION, 1)
            packs = list(plan_packs(sequences, budget, stretch=sizes.stretch))
        max_packs = self._collectives.all_reduce_max(len(packs))
        # Expert parallelism joins the replicas in every MoE layer, so all must run as many packs.
        if self._groups.ep.size() > 1:
            packs += [DUMMY_PACK] * (max_packs - len(packs))
        return [packs[start : start + round_size] for start in range(0, max_packs, round_size)]

    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        return ParameterLayout(spec, self.metadata, self.shards(spec))

    def _base_parameters(self) -> Mapping[str, Tensor]:
        return self._stage.base_weights

    def _peak_bytes(self, layout: ParameterLayout) -> int:
        """Adds what a `forward_backward` holds to the size of the train state."""
        return super()._peak_bytes(layout) + request_bytes(self._stage.dtype.itemsize, layout.size)
