"""Megatron's process groups, and the shard of each Hugging Face tensor that they give a worker."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.formats.parameter_layout import Shard, shard_slice

EMBEDDING_WEIGHT = "model.embed_tokens.weight"

_COLUMN_PARALLEL = re.compile(r"(\.(q|k|v|gate|up)_proj|lm_head|embed_tokens)(\.lora_B)?\.weight$")
_ROW_PARALLEL = re.compile(r"\.(o|down)_proj(\.lora_A)?\.weight$")
_LAYER_PREFIX = re.compile(r"model\.layers\.(\d+)\.")
_BUCKET_SIZE = 2**22  # entries in one all-reduce of small tensors


class _TensorSharding(NamedTuple):
    """Which part of a tensor this worker holds, and which other workers hold the same part."""

    slices: tuple[slice, ...]
    replicated_over: tuple[ProcessGroup, ...]


class ProcessGroups:
    """One worker's tensor, pipeline, expert and data-parallel groups. Building it is a collective.

    With sequence parallelism, a pack's tokens are spread over the tensor-parallel workers between
    layers. So no two workers ever compute the same term of a gradient, and a shard's gradient is
    always the plain sum over the workers that hold it.
    """

    def __init__(self, settings: MegatronSettings, config: Any) -> None:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=settings.tensor_parallel_size,
            pipeline_model_parallel_size=settings.pipeline_parallel_size,
            expert_model_parallel_size=settings.expert_parallel_size,
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,
        )
        self.tp: ProcessGroup = parallel_state.get_tensor_model_parallel_group()
        self.pp: ProcessGroup = parallel_state.get_pipeline_model_parallel_group()
        self.ep: ProcessGroup = parallel_state.get_expert_model_parallel_group()
        self.dp: ProcessGroup = parallel_state.get_data_parallel_group()
        self._tp_dp: ProcessGroup = parallel_state.get_tensor_and_data_parallel_group()
        self._expert_dp: ProcessGroup = parallel_state.get_expert_data_parallel_group()
        self.is_first_stage: bool = self.pp.rank() == 0
        self.is_last_stage: bool = self.pp.rank() == self.pp.size() - 1
        num_layers = config.num_hidden_layers
        self.layer_indices = range(num_layers)[_local_range(num_layers, self.pp)]
        self.vocab_range = _local_range(
            config.vocab_size, self.tp
        )  # this worker's rows of the head
        # Tied embeddings are on both the first stage and the last, which this group joins.
        self._embedding_groups: tuple[ProcessGroup, ...] = ()
        if config.tie_word_embeddings and (self.is_first_stage or self.is_last_stage):
            self._embedding_groups = (parallel_state.get_embedding_group(),)

    def shards(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Shard]:
        """Returns this worker's shard of each of these tensors that is in its pipeline stage."""
        shards = {}
        for name, shape in shapes.items():
            if self._is_in_stage(name):
                sharding = self._sharding(name, shape)
                is_owner = all(group.rank() == 0 for group in sharding.replicated_over)
                shards[name] = Shard(sharding.slices, is_owner)
        return shards

    def all_reduce_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Sums each shard's gradient, in place, over the workers that hold that shard."""
        replicated_over = {
            name: self._sharding(name, gradient.shape).replicated_over
            for name, gradient in gradients.items()
        }
        # These are distinct objects even where their members are the same, so no gradient is summed
        # twice. Every worker must take them in this order, or the collectives would deadlock.
        for group in (self.dp, self._tp_dp, self._expert_dp, *self._embedding_groups):
            if group.size() == 1:
                continue
            flat_gradients = [
                gradient.view(-1)
                for name, gradient in gradients.items()
                if group in replicated_over[name]
            ]
            for bucket in _buckets(flat_gradients):
                _all_reduce_bucket(bucket, group)

    def _is_in_stage(self, name: str) -> bool:
        layer_match = _LAYER_PREFIX.match(name)
        if layer_match:
            return int(layer_match[1]) in self.layer_indices
        if name == EMBEDDING_WEIGHT:
            return self.is_first_stage or bool(self._embedding_groups)
        return self.is_last_stage

    def _sharding(self, name: str, shape: tuple[int, ...]) -> _TensorSharding:
        """Returns how the Hugging Face tensor or LoRA factor with this name is sharded."""
        if ".experts." in name:
            return _TensorSharding((_local_range(shape[0], self.ep),), (self._expert_dp,))
        if _COLUMN_PARALLEL.search(name):
            tied_over = self._embedding_groups if name == EMBEDDING_WEIGHT else ()
            return _TensorSharding((_local_range(shape[0], self.tp),), (self.dp, *tied_over))
        if _ROW_PARALLEL.search(name):
            slices = (slice(0, shape[0]), _local_range(shape[1], self.tp))
            return _TensorSharding(slices, (self.dp,))
        return _TensorSharding((), (self._tp_dp,))


def _local_range(size: int, group: ProcessGroup) -> slice:
    """Returns this worker's part of an axis that is split over the group.

    Only a vocabulary may fail to divide. Its last part is then short, as if the rest were padding.
    """
    return shard_slice(size, group.rank(), group.size())


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Groups flat tensors into lists of at most `_BUCKET_SIZE` entries, unless one is larger."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + len(tensor) > _BUCKET_SIZE:
            yield bucket
            bucket = []
            size = 0
        bucket.append(tensor)
        size += len(tensor)
    if bucket:
        yield bucket


def _all_reduce_bucket(bucket: list[Tensor], group: ProcessGroup) -> None:
    if len(bucket) == 1:
        distributed.all_reduce(bucket[0], group=group)
        return
    joined = torch.cat(bucket)
    distributed.all_reduce(joined, group=group)
    torch.split_with_sizes_copy(joined, [len(tensor) for tensor in bucket], out=bucket)
