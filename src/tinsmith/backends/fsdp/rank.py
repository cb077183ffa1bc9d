"""The `Rank` of `--backend fsdp`: one worker's share of the base model and of every tenant."""

from collections.abc import Generator, Mapping, Sequence

import numpy as np
from torch import Tensor

from tinsmith.backends.cluster.files import Box
from tinsmith.backends.cluster.rank import Place, Role
from tinsmith.backends.fsdp.loading import load_sharded
from tinsmith.backends.fsdp.mesh import Mesh
from tinsmith.backends.fsdp.passes import ShardedPass, added_tensors
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.torch.room import Room
from tinsmith.backends.torch.tenants import Tenants
from tinsmith.core.training import Array, Datum, LossSpec, PassResult
from tinsmith.core.weights import ModelSpec
from tinsmith.losses import resolve_loss
from tinsmith.planning.layout import Layout, Piece, span


class FsdpRank(Tenants):
    def __init__(self, name: str, dtype: str, settings: FsdpSettings, place: Place) -> None:
        self._mesh = mesh = Mesh(place, settings.tensor_parallel_size)
        self._model = model = load_sharded(name, dtype, mesh)
        super().__init__(Room(mesh.device, model.base.activation_bytes, mesh.sharers()), mesh.total)
        self.info, self.anatomy = model.base.info, model.anatomy
        self.role = Role(mesh.replica, reports=mesh.part == 0)
        self._settings = settings

    def pieces(self, spec: ModelSpec) -> Mapping[str, Piece]:
        """A parameter is cut as the base model's is, and any other tensor along its longest axis."""
        pieces = {}
        for name, shape in Layout(spec, self.anatomy).shapes.items():
            if (box := self._model.shards.boxes.get(name)) is None:
                axis = int(np.argmax(shape))
                box = Box.around(shape).within(axis, span(shape[axis], self._mesh.rank, self._mesh.workers))
            pieces[name] = Piece(box.index)
        return pieces

    def run_pass(
        self, model_id: str, data: Sequence[Datum], loss: LossSpec, *, backward: bool, shrink: int = 0
    ) -> Generator[None, None, PassResult]:
        # Workers see different amounts of free memory, so they agree on whatever follows from it.
        budget = self._settings.micro_batch_tokens or self._mesh.least(self._room.micro_batch_tokens())
        setting = self._settings.gradient_checkpointing

        def recompute(tokens: int) -> bool:
            return (shrink > 0 or self._mesh.any(not self._room.fits(tokens))) if setting == "auto" else setting

        running = ShardedPass(self._model, self._tenants[model_id], resolve_loss(loss), backward=backward)
        return running.run(data, max(budget >> shrink, 1), recompute)

    def head_piece(self, parameter: str) -> tuple[Piece, Array] | None:
        if not (name := self._model.base.head.names[parameter == "bias"]):
            return None
        return Piece(self._model.shards.boxes[name].index), self._base()[name].cpu().float().numpy()

    def _layout(self, spec: ModelSpec) -> Layout:
        return Layout(spec, self.anatomy, self.pieces(spec))

    def _base(self) -> Mapping[str, Tensor]:
        return self._model.shards.held

    def _most_bytes(self, layout: Layout) -> int:
        """A pass also holds what it gathers, with its gradient; or the base's shards and FSDP's own gradient."""
        width = self._model.base.dtype.itemsize
        lent = 0 if layout.spec.is_lora else 2 * width * layout.size
        gathered = width + 4 + (4 if layout.spec.value_head and width < 4 else 0)  # a critic is gathered in fp32
        return super()._most_bytes(layout) + gathered * added_tensors(layout, self.anatomy).size + lent
