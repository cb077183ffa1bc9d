"""The `Rank` of `--backend megatron`: one worker's stage of the base model, and its pieces of every tenant."""

import logging
from collections.abc import Generator, Mapping, Sequence

from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from tinsmith.backends.cluster.empty import empty_model
from tinsmith.backends.cluster.peers import Peers
from tinsmith.backends.cluster.rank import Place, Role
from tinsmith.backends.host_memory import keep_freed_memory
from tinsmith.backends.megatron.cpu import neutralise_cuda
from tinsmith.backends.megatron.grid import Grid
from tinsmith.backends.megatron.schedule import FILLER, Schedule
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.megatron.stage import Stage
from tinsmith.backends.pretrained import reading
from tinsmith.backends.torch.device import choose_dtype, zeros_like
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.room import Room
from tinsmith.backends.torch.tenants import Tenants
from tinsmith.backends.torch.views import Views, split
from tinsmith.core.training import Array, Datum, LossSpec, PassResult
from tinsmith.core.weights import BaseModelInfo, ModelSpec
from tinsmith.losses import resolve_loss
from tinsmith.planning.layout import Layout, Piece
from tinsmith.planning.tree import Pack, plan_packs

logger = logging.getLogger(__name__)

# The pipeline empties between rounds, so that other tenants get turns. A stage then idles under a fifth of the time.
_PACKS_PER_STAGE = 4
_MOST_CUTS = 8  # of a micro-batch, to keep the stages busy


class MegatronRank(Tenants):
    def __init__(self, name: str, dtype: str, settings: MegatronSettings, place: Place) -> None:
        self._settings = settings
        self._peers = peers = Peers(place)
        precision = choose_dtype(dtype, peers.device)
        logger.info("Loading %s on %d workers in %s", name, place.workers, str(precision).removeprefix("torch."))
        with reading(name):
            model = empty_model(name, precision)
        config = model.config
        self.info = BaseModelInfo(name, config.model_type, config.vocab_size, config.max_position_embeddings)
        self._outline = BaseModel(model, self.info)  # on the meta device
        self.anatomy = self._outline.anatomy
        self._grid = grid = Grid(settings, config)
        if peers.device.type == "cpu":
            neutralise_cuda()
            keep_freed_memory()
        else:
            model_parallel_cuda_manual_seed(0)  # it draws nothing, but forks these states
        self._stage = Stage(name, model, grid, peers.device)
        self.role = Role(grid.data.rank(), reports=grid.is_last and grid.tensor.rank() == 0)
        # The first stage has a part of the layers, but as many packs in flight as there are stages.
        token_bytes = self._outline.activation_bytes / grid.tensor.size()
        super().__init__(Room(peers.device, token_bytes, peers.sharers()), peers.total)

    def pieces(self, spec: ModelSpec) -> Mapping[str, Piece]:
        return self._grid.pieces(Layout(spec, self.anatomy).shapes)

    def run_pass(
        self, model_id: str, data: Sequence[Datum], loss: LossSpec, *, backward: bool, shrink: int = 0
    ) -> Generator[None, None, PassResult]:
        tenant, formula = self._tenants[model_id], resolve_loss(loss)
        gradient = zeros_like(tenant.weights) if backward else None
        views = Views(tenant.layout, self._outline.parameters.originals, self._stage.device, self._stage.dtype)
        schedule = Schedule(self._stage, views.for_training(tenant.weights, gradient), data, formula, backward)
        for index, packs in enumerate(self._rounds(data, shrink)):
            if index:
                yield
            recompute = backward and self._recomputes(packs, shrink)
            if packs:
                schedule.run(packs, recompute=recompute)
        if gradient is not None:
            self._grid.sum_copies(split(tenant.layout, gradient))
            tenant.add_gradient(gradient)
        return schedule.tally.result(formula.metrics, with_values=tenant.layout.spec.value_head)

    def head_piece(self, parameter: str) -> tuple[Piece, Array] | None:
        if parameter != "weight" or self._stage.head is None:
            return None
        piece = Piece((self._grid.vocabulary,), owned=self._grid.data.rank() == 0)
        return piece, self._stage.head.weight.cpu().float().numpy()

    def _rounds(self, data: Sequence[Datum], shrink: int) -> list[list[Pack]]:
        """Every worker gets as many, though some may be empty."""
        stages, sequences = self._grid.pipeline.size(), [datum.tokens for datum in data]
        size = _PACKS_PER_STAGE * stages if stages > 1 else 1
        # Workers see different amounts of free memory, so they agree on whatever follows from it.
        budget = self._settings.micro_batch_tokens or self._peers.least(self._room.micro_batch_tokens())
        budget = max(budget >> shrink, 1)
        packs = list(plan_packs(sequences, budget))
        if len(packs) < size and not self._settings.micro_batch_tokens:
            tokens = sum(len(pack.tokens) for pack in packs)
            packs = list(plan_packs(sequences, max(tokens // size, budget // _MOST_CUTS, 1)))
        most = self._peers.most(len(packs))
        if self._grid.expert.size() > 1:
            packs += [FILLER] * (most - len(packs))
        return [packs[start : start + size] for start in range(0, most, size)]

    def _recomputes(self, packs: Sequence[Pack], shrink: int) -> bool:
        if (setting := self._settings.gradient_checkpointing) != "auto":
            return setting
        return shrink > 0 or self._peers.any(not all(self._room.fits(len(pack.tokens)) for pack in packs))

    def _layout(self, spec: ModelSpec) -> Layout:
        return Layout(spec, self.anatomy, self.pieces(spec))

    def _base(self) -> Mapping[str, Tensor]:
        return self._stage.base

    def _most_bytes(self, layout: Layout) -> int:
        """A pass also holds the weights in the model's dtype, and at most as much again in fused layers."""
        return super()._most_bytes(layout) + 2 * self._stage.dtype.itemsize * layout.size
