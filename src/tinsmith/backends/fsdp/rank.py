"""The `Rank` of `--backend fsdp`: one worker's share of the base model and of every tenant."""

from collections.abc import Generator, Mapping, Sequence

import numpy as np
from torch import Tensor

from tinsmith.backends.fsdp.forward_backward import ShardedForwardBackward, added_tensors
from tinsmith.backends.fsdp.loading import load_sharded
from tinsmith.backends.fsdp.mesh import Mesh
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.ray.micro_batch_sizing import GroupSizing
from tinsmith.backends.ray.rank import Place, Role
from tinsmith.backends.ray.shard_reader import TensorSlice
from tinsmith.backends.torch.device import zeros_like
from tinsmith.backends.torch.training.checkpointing import NO_CHECKPOINTING
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.backends.torch.training.train_states import TorchTrainStates
from tinsmith.core.training import Array, Datum, ForwardBackwardResult, LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.formats.parameter_layout import ParameterLayout, Shard, shard_slice
from tinsmith.losses.registry import resolve_loss


class FsdpRank(TorchTrainStates):
    def __init__(self, name: str, dtype: str, settings: FsdpSettings, place: Place) -> None:
        self._mesh = mesh = Mesh(place, settings.tensor_parallel_size)
        self._model = model = load_sharded(name, dtype, mesh)
        super().__init__(
            DeviceMemory(model.base.memory_pool, model.base.activation_sizes, mesh.sharers()),
            mesh.total,
        )
        self.info, self.metadata = model.base.info, model.metadata
        self.role = Role(mesh.replica, reports=mesh.part == 0)
        self._settings = settings
        self._attention_kernel = settings.uses_attention_kernel(name, model.base.kernels)

    def pieces(self, spec: ModelSpec) -> Mapping[str, Shard]:
        """A parameter is cut as the base model's is, and any other tensor along its longest axis."""
        pieces = {}
        for name, shape in ParameterLayout(spec, self.metadata).shapes.items():
            if (box := self._model.shards.boxes.get(name)) is None:
                axis = int(np.argmax(shape))
                box = TensorSlice.full(shape).narrow(
                    axis, shard_slice(shape[axis], self._mesh.rank, self._mesh.workers)
                )
            pieces[name] = Shard(box.index)
        return pieces

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        shrink: int = 0,
    ) -> Generator[None, None, ForwardBackwardResult]:
        state = self._states[model_id]
        request = ShardedForwardBackward(
            self._model,
            state,
            data,
            resolve_loss(loss),
            backward=backward,
            attention_kernel=self._attention_kernel,
        )
        sizing = GroupSizing(
            self._memory, self._mesh, self._settings, self._reserved_bytes(), shrink
        )
        gradient = zeros_like(state.weights) if backward else None
        with request.adapter(gradient) as adapter:
            for index, micro_batch in enumerate(request.plan(range(len(data)), sizing.pack_sizes)):
                if index:
                    yield
                checkpointing = (
                    sizing.checkpointing(micro_batch.tokens.size) if backward else NO_CHECKPOINTING
                )
                request.run(micro_batch, adapter, checkpointing)
        result = request.result()
        if gradient is not None:
            state.add_gradient(gradient)
        return result

    def head_piece(self, parameter: str) -> tuple[Shard, Array] | None:
        head = self._model.base.head
        name = head.bias_name if parameter == "bias" else head.weight_name
        if not name:
            return None
        return Shard(self._model.shards.boxes[name].index), self._base_parameters()[
            name
        ].cpu().float().numpy()

    def _layout(self, spec: ModelSpec) -> ParameterLayout:
        return ParameterLayout(spec, self.metadata, self.pieces(spec))

    def _base_parameters(self) -> Mapping[str, Tensor]:
        return self._model.shards.held

    def _peak_bytes(self, layout: ParameterLayout) -> int:
        """A pass also holds what it gathers, with its gradient; or the base's shards and FSDP's own gradient."""
        width = self._model.base.dtype.itemsize
        lent = 0 if layout.spec.is_lora else 2 * width * layout.size
        gathered = (
            width + 4 + (4 if layout.spec.value_head and width < 4 else 0)
        )  # a critic is gathered in fp32
        return (
            super()._peak_bytes(layout)
            + gathered * added_tensors(layout, self.metadata).size
            + lent
        )
