"""Which piece of each Hugging Face tensor this worker holds, and which other workers hold the same one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.formats.parameter_layout import Shard, shard_slice

EMBEDDING = "model.embed_tokens.weight"

_BY_OUTPUT = re.compile(r"(\.(q|k|v|gate|up)_proj|lm_head|embed_tokens)(\.lora_B)?\.weight$")
_BY_INPUT = re.compile(r"\.(o|down)_proj(\.lora_A)?\.weight$")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_BUCKET = 2**22  # entries in one all-reduce of small tensors


class _Holding(NamedTuple):
    cut: tuple[slice, ...]
    copies: tuple[ProcessGroup, ...]  # the groups along which the piece repeats


class Grid:
    """Megatron's process groups. Making it is a collective.

    Between layers a pack's tokens are spread over the tensor-parallel workers too. So no two workers ever compute the
    same term of a gradient, and a piece's gradient is always the plain sum over the workers that hold it.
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
        self.tensor: ProcessGroup = parallel_state.get_tensor_model_parallel_group()
        self.pipeline: ProcessGroup = parallel_state.get_pipeline_model_parallel_group()
        self.expert: ProcessGroup = parallel_state.get_expert_model_parallel_group()
        self.data: ProcessGroup = parallel_state.get_data_parallel_group()
        self._stage: ProcessGroup = parallel_state.get_tensor_and_data_parallel_group()
        self._same_experts: ProcessGroup = parallel_state.get_expert_data_parallel_group()
        self.is_first, self.is_last = (
            self.pipeline.rank() == 0,
            self.pipeline.rank() == self.pipeline.size() - 1,
        )
        self.layers = range(config.num_hidden_layers)[
            _part_of(config.num_hidden_layers, self.pipeline)
        ]
        self.vocabulary = _part_of(config.vocab_size, self.tensor)
        tied = config.tie_word_embeddings and (self.is_first or self.is_last)
        self._ends: tuple[ProcessGroup, ...] = (
            (parallel_state.get_embedding_group(),) if tied else ()
        )

    def pieces(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Shard]:
        held = {
            name: self._holding(name, shape) for name, shape in shapes.items() if self._holds(name)
        }
        return {
            name: Shard(each.cut, not any(group.rank() for group in each.copies))
            for name, each in held.items()
        }

    def sum_copies(self, gradients: Mapping[str, Tensor]) -> None:
        """In place, over the workers that hold each piece."""
        copies = {name: self._holding(name, each.shape).copies for name, each in gradients.items()}
        # Each is a group of its own, even where their members are the same. Every worker takes them in this order.
        for group in (self.data, self._stage, self._same_experts, *self._ends):
            if group.size() > 1:
                for bucket in _buckets(
                    each.view(-1) for name, each in gradients.items() if group in copies[name]
                ):
                    _sum_bucket(bucket, group)

    def _holds(self, name: str) -> bool:
        if layer := _LAYER.match(name):
            return int(layer[1]) in self.layers
        return self.is_first or bool(self._ends) if name == EMBEDDING else self.is_last

    def _holding(self, name: str, shape: tuple[int, ...]) -> _Holding:
        if ".experts." in name:
            return _Holding((_part_of(shape[0], self.expert),), (self._same_experts,))
        if _BY_OUTPUT.search(name):
            return _Holding(
                (_part_of(shape[0], self.tensor),),
                (self.data, *(self._ends if name == EMBEDDING else ())),
            )
        if _BY_INPUT.search(name):
            return _Holding((slice(0, shape[0]), _part_of(shape[1], self.tensor)), (self.data,))
        return _Holding((), (self._stage,))


def _part_of(size: int, group: ProcessGroup) -> slice:
    """Only a vocabulary may fail to divide. Its last part is then short, as if the rest were padding."""
    return shard_slice(size, group.rank(), group.size())


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + len(tensor) > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += len(tensor)
    if bucket:
        yield bucket


def _sum_bucket(bucket: list[Tensor], group: ProcessGroup) -> None:
    joined = torch.cat(bucket) if len(bucket) > 1 else bucket[0]
    distributed.all_reduce(joined, group=group)
    if len(bucket) > 1:
        torch.split_with_sizes_copy(joined, list(map(len, bucket)), out=bucket)
