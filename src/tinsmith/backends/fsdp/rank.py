"""The `Rank` of `--backend fsdp`: one worker's shards of the base model and each trained model."""

from collections.abc import Generator, Mapping, Sequence

import numpy as np
from torch import Tensor

from tinsmith.backends.fsdp.forward_backward import ShardedForwardBackward, adapter_layout
from tinsmith.backends.fsdp.loading import load_sharded
from tinsmith.backends.fsdp.memory import request_bytes
from tinsmith.backends.fsdp.mesh import FsdpMesh
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.ray.micro_batch_sizing import MicroBatchSizing
from tinsmith.backends.ray.rank import RankInfo, ReplicaRole
from tinsmith.backends.torch.device import zeros_like
from tinsmith.backends.torch.shard_reader import TensorSlice
from tinsmith.backends.torch.training.checkpointing import NO_CHECKPOINTING
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.backends.torch.training.train_state import TorchTrainStates
from tinsmith.core.training import Array, Datum, ForwardBackwardResult, LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.formats.parameter_layout import ParameterLayout, Shard, shard_slice
from tinsmith.losses.registry import resolve_loss


class FsdpRank(TorchTrainStates):
    """Trains on one worker. No entry of a trained tensor is on two workers."""

    def __init__(self, name: str, dtype: str, settings: FsdpSettings, rank_info: RankInfo) -> None:
        mesh = FsdpMesh(rank_info, settings.tensor_parallel_size)
        model = load_sharded(name, dtype, mesh)
        memory = DeviceMemory(
            model.base.memory_pool,
            model.base.activation_sizes,
            mesh.count_workers_on_device(),
            mesh.count_workers_on_host(),
        )
        super().__init__(memory, mesh.all_reduce_sum)
        self.info = model.base.info
        self.metadata = model.metadata
        self.role = ReplicaRole(mesh.dp_rank, returns_results=mesh.tp_rank == 0)
        self._mesh = mesh
        self._model = model
        self._settings = settings
        self._attention_kernel = settings.uses_attention_kernel(name, model.base.kernels)

    def shards(self, spec: ModelSpec) -> Mapping[str, Shard]:
        """Shards a parameter as the base model's is, and any other tensor on its longest axis."""
        shards = {}
        for name, shape in ParameterLayout(spec, self.metadata).shapes.items():
            local_slice = self._model.sharded.local_slices.get(name)
            if local_slice is None:
                axis = int(np.argmax(shape))
                local_range = shard_slice(shape[axis], self._mesh.rank, self._mesh.world_size)
                local_slice = TensorSlice.full(shape).narrow(axis, local_range)
            shards[name] = Shard(local_slice.index)
        return shards

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        shrink: int = 0,
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Runs this replica's data, and yields between micro-batches. `Rank` has the contract."""
        state = self._states[model_id]
        request = ShardedForwardBackward(
            self._model,
            state,
            data,
            resolve_loss(loss),
            backward=backward,
            attention_kernel=self._attention_kernel,
        )
        sizing = MicroBatchSizing(
            self._memory, self._mesh, self._settings, self._reserved_bytes(), shrink
        )
        gradient = zeros_like(state.weights) if backward else None
        with request.adapter(gradient) as adapter:
            micro_batches = request.plan(range(len(data)), sizing.pack_sizes)
            for index, micro_batch in enumerate(micro_batches):
                if index:
                    yield
                checkpointing = NO_CHECKPOINTING
                if backward:
                    checkpointing = sizing.checkpointing(micro_batch.tokens.size)
                request.run(micro_batch, adapter, checkpointing)
        result = request.result()
        if gradient is not None:
            state.add_gradient(gradient)
        return result

    def head_shard(self, parameter: str) -> tuple[Shard, Array] | None:
        head = self._model.base.head
        name = head.bias_name if parameter == "bias" else head.weight_name
        if not name:
            return None
        shard = Shard(self._model.sharded.local_slices[name].index)
        return shard, self._base_parameters()[name].cpu().float().numpy()

    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        return ParameterLayout(spec, self.metadata, self.shards(spec))

    def _base_parameters(self) -> Mapping[str, Tensor]:
        return self._model.sharded.local_shards

    def _peak_bytes(self, layout: ParameterLayout) -> int:
        """Adds what a `forward_backward` holds to the size of the train state."""
        dtype_bytes = self._model.base.dtype.itemsize
        adapter_size = adapter_layout(layout, self.metadata).size
        extra_bytes = request_bytes(layout.spec, dtype_bytes, layout.size, adapter_size)
        return super()._peak_bytes(layout) + extra_bytes
