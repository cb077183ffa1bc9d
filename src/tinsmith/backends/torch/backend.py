"""The PyTorch `Backend`: runs a request's passes one pack at a time."""

import logging
from collections.abc import Generator, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.base_layers import TorchLayers
from tinsmith.backends.torch.device import free_memory, is_out_of_memory, zeros_like
from tinsmith.backends.torch.frozen import ALL_ROWS, Routing
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.pack_loss import PackLoss, pack_loss, values_at
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.backends.torch.tenant import Tenant
from tinsmith.backends.torch.tree_attention import TreeAttention
from tinsmith.core.anatomy import Anatomy
from tinsmith.core.errors import OutOfRoomError, UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import AdamParams, Array, Datum, LossSpec, PassResult, StepResult
from tinsmith.core.weights import BaseModelInfo, ModelSpec, ModelState
from tinsmith.losses import Loss, resolve_loss
from tinsmith.planning.layout import Layout, bytes_in_training
from tinsmith.planning.padding import Batch, plan_batches
from tinsmith.planning.tally import Tally, targets_of
from tinsmith.planning.tree import Pack, plan_packs

logger = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_USABLE_SHARE = 0.7  # of the free memory


class _NoRoomError(Exception):
    def __init__(self, pack: Pack | Batch) -> None:
        self.pack = pack


class TorchBackend:
    def __init__(self, model: BaseModel, settings: TorchSettings) -> None:
        self._model = model
        self._settings = settings
        self._tenants: dict[str, Tenant] = {}

    @property
    def info(self) -> BaseModelInfo:
        return self._model.info

    @property
    def anatomy(self) -> Anatomy:
        return self._model.anatomy

    @property
    def layers(self) -> TorchLayers:
        return TorchLayers(self._model)

    def image_tokens(self, image: bytes) -> Array:
        if self._model.vision is None:
            raise UserError(f"{self.info.name} takes no images, because {self._model.why_no_images}")
        return self._model.vision.tokens(image)

    def create(self, model_id: str, spec: ModelSpec) -> None:
        self._tenants[model_id] = Tenant(self._layout(spec), self._model.device, self._model.parameters.originals)

    def restore(self, model_id: str, state: ModelState) -> None:
        self._tenants[model_id] = Tenant(self._layout(state.weights.spec), self._model.device, state)

    def remove(self, model_id: str) -> None:
        self._tenants.pop(model_id, None)

    def run_pass(
        self, model_id: str, data: Sequence[Datum], loss: LossSpec, *, backward: bool, pause: Pause | None = None
    ) -> Generator[None, None, PassResult]:
        tenant, formula = self._tenants[model_id], resolve_loss(loss)
        budget, recompute = self._budget(), self._settings.gradient_checkpointing
        while True:
            try:
                return (yield from self._try_pass(tenant, data, formula, backward, pause, budget, recompute))
            except _NoRoomError as failed:  # it has spoilt the gradient, so the whole request starts again
                longest = max(failed.pack.members, key=lambda member: len(data[member].tokens))
                if failed.pack.tokens.size > (length := len(data[longest].tokens)):
                    budget = max(min(budget, failed.pack.tokens.size) // 2, 1)
                elif backward and recompute == "auto":
                    recompute = True
                else:
                    raise UserError(f"datum {longest}: the server ran out of memory on its {length} tokens") from None
            logger.warning("A pass ran out of memory, and starts again with micro-batches of %d tokens.", budget)

    def step(self, model_id: str, params: AdamParams) -> StepResult:
        return self._tenants[model_id].step(params)

    def export(self, model_id: str, *, optimizer: bool) -> ModelState:
        return self._tenants[model_id].export(optimizer=optimizer)

    def capture(self, model_id: str, *, copy: bool) -> ModelState:
        tenant = self._tenants[model_id]
        if copy and self._model.device.type == "cpu" and tenant.bytes_held > self._room():
            raise OutOfRoomError("there is no room for a copy of the model")
        return tenant.export(optimizer=False, gradient=True, copy=copy)

    def footprint(self, spec: ModelSpec) -> int:
        return bytes_in_training(Layout(spec, self.anatomy))

    def _try_pass(
        self,
        tenant: Tenant,
        data: Sequence[Datum],
        loss: Loss,
        backward: bool,
        pause: Pause | None,
        budget: int,
        recompute: bool | Literal["auto"],
    ) -> Generator[None, None, PassResult]:
        gradient = zeros_like(tenant.weights) if backward else None
        adapter = self._model.views(tenant.layout).for_training(tenant.weights, gradient)
        routing = Routing([(ALL_ROWS, adapter)])
        tally = Tally()
        plan = plan_packs if self._model.is_packed else plan_batches
        for index, pack in enumerate(plan([datum.tokens for datum in data], budget)):
            if index:
                yield
            again = backward and (not self._fits(pack.tokens.size) if recompute == "auto" else recompute)
            try:
                with torch.set_grad_enabled(backward), self._model.routed(routing, recompute=again, pause=pause):
                    found = self._run_pack(pack, [data[member] for member in pack.members], adapter, loss)
            except Exception as error:
                if is_out_of_memory(error):
                    raise _NoRoomError(pack) from None
                raise
            tally.add(pack.members, found.outputs, found.metrics)
        if gradient is not None:
            tenant.add_gradient(gradient)
        return tally.result(loss.metrics, with_values=tenant.layout.spec.value_head)

    def _run_pack(self, pack: Pack | Batch, data: list[Datum], adapter: Adapter, loss: Loss) -> PackLoss:
        found = pack_loss(self._outputs(pack, data, adapter, loss.reads_entropy), data, loss)
        if any(slope.any() for slope in found.slopes):
            found.backward()
        return found._replace(roots=[], slopes=[])  # a graph that was not run would last through the next pack

    def _outputs(
        self, pack: Pack | Batch, data: list[Datum], adapter: Adapter, with_entropy: bool
    ) -> dict[str, Tensor]:
        """All that a loss can read, with the data end to end."""
        model, images = self._model, [image for datum in data for image in datum.images]
        if isinstance(pack, Pack):
            own = [model.positions(datum.images, len(datum.tokens)) for datum in data]
            positions = np.empty((len(own[0]), len(pack.tokens)), np.int64)
            positions[:, np.concatenate(pack.paths)] = np.concatenate(own, 1)
            hidden = model.packed_hidden(pack.tokens, positions, TreeAttention(pack, model.device), images)
        else:
            positions = np.stack([model.positions(datum.images, pack.tokens.shape[1]) for datum in data], 1)
            hidden = model.batch_hidden(pack.tokens, positions, images)
        rows, targets = map(model.tensor, targets_of(pack.paths, data))
        logprobs, entropy = model.head.logprobs(hidden, adapter, rows, targets, with_entropy)
        outputs = {"logprobs": logprobs} if entropy is None else {"logprobs": logprobs, "entropy": entropy}
        return outputs | values_at(hidden, pack.paths, adapter)

    def _layout(self, spec: ModelSpec) -> Layout:
        layout = Layout(spec, self.anatomy)
        needed, free = bytes_in_training(layout), self._room()
        if needed > free:
            what, remedy = (f"rank {spec.rank}", "Lower the rank") if spec.is_lora else ("full fine-tuning", "Use LoRA")
            raise OutOfRoomError(
                f"{what} needs {needed / 1e9:.1f} GB to train, but the server has "
                f"{max(free, 0) / 1e9:.1f} GB to spare. {remedy}, or close clients that are done.",
                shortfall=needed - free,
            )
        return layout

    def _room(self) -> float:
        promised = sum(bytes_in_training(tenant.layout) - tenant.bytes_held for tenant in self._tenants.values())
        return _USABLE_SHARE * free_memory(self._model.device) - promised

    def _budget(self) -> int:
        if self._settings.micro_batch_tokens:
            return self._settings.micro_batch_tokens
        # A smaller pack is cheaper than computing each layer twice, down to where the device is no longer kept busy.
        usual = _MICRO_BATCH_TOKENS[self._model.device.type]
        budget = usual
        while budget > usual // 8 and not self._fits(budget):
            budget //= 2
        return budget

    def _fits(self, tokens: int) -> bool:
        return tokens * self._model.activation_bytes <= _USABLE_SHARE * free_memory(self._model.device)
