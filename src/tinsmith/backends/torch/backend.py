"""The PyTorch `Backend`: runs a request's passes one pack at a time."""

from collections.abc import Generator, Sequence

import numpy as np
import torch

from tinsmith.backends.torch.adapter import Adapter, Layout
from tinsmith.backends.torch.device import free_memory, zeros_like
from tinsmith.backends.torch.frozen import ALL_ROWS, Routing
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.backends.torch.tenant import Tenant, bytes_in_training
from tinsmith.backends.torch.tree_attention import TreeAttention
from tinsmith.core.errors import OutOfRoomError, UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import AdamParams, Array, Datum, LossSpec, PassResult, StepResult
from tinsmith.core.weights import BaseModelInfo, ModelSpec, ModelState
from tinsmith.losses import Loss, resolve_loss
from tinsmith.losses.formulas import Ops
from tinsmith.planning.tree import Pack, plan_packs

_OPS = Ops(exp=torch.exp, where=torch.where, clip=torch.clamp, stop_gradient=torch.detach)
_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_USABLE_SHARE = 0.7  # of the free memory


class TorchBackend:
    def __init__(self, model: BaseModel, settings: TorchSettings) -> None:
        self._model = model
        self._settings = settings
        self._tenants: dict[str, Tenant] = {}

    @property
    def info(self) -> BaseModelInfo:
        return self._model.info

    def image_tokens(self, image: bytes) -> Array:
        raise UserError(f"{self.info.name} takes no images")

    def create(self, model_id: str, spec: ModelSpec) -> None:
        self._tenants[model_id] = Tenant(self._layout(spec), self._model.device)

    def restore(self, model_id: str, state: ModelState) -> None:
        self._tenants[model_id] = Tenant(self._layout(state.weights.spec), self._model.device, state)

    def remove(self, model_id: str) -> None:
        self._tenants.pop(model_id, None)

    def run_pass(
        self, model_id: str, data: Sequence[Datum], loss: LossSpec, *, backward: bool, pause: Pause | None = None
    ) -> Generator[None, None, PassResult]:
        tenant, formula = self._tenants[model_id], resolve_loss(loss)
        gradient = zeros_like(tenant.weights) if backward else None
        adapter = tenant.layout.adapter(tenant.weights.to(self._model.dtype), gradient)
        routing = Routing([(ALL_ROWS, adapter)])
        logprobs: dict[int, Array] = {}
        total = 0.0
        for pack in plan_packs([datum.tokens for datum in data], self._budget()):
            if logprobs:
                yield
            recompute = backward and self._must_recompute(pack)
            with torch.set_grad_enabled(backward), self._model.routed(routing, recompute=recompute, pause=pause):
                values, pack_loss = self._run_pack(pack, [data[member] for member in pack.members], adapter, formula)
            logprobs.update(zip(pack.members, values, strict=True))
            total += pack_loss
        if gradient is not None:
            tenant.add_gradient(gradient)
        return PassResult([logprobs[index] for index in range(len(data))], {"loss:sum": total, **formula.metrics})

    def step(self, model_id: str, params: AdamParams) -> StepResult:
        return self._tenants[model_id].step(params)

    def export(self, model_id: str, *, optimizer: bool, gradient: bool = False) -> ModelState:
        return self._tenants[model_id].export(optimizer=optimizer, gradient=gradient)

    def _run_pack(self, pack: Pack, data: list[Datum], adapter: Adapter, loss: Loss) -> tuple[list[Array], float]:
        model = self._model
        targets = [datum.inputs["target_tokens"] for datum in data]
        rows = [np.repeat(path, ids.size // len(path)) for path, ids in zip(pack.paths, targets, strict=True)]
        hidden = model.hidden(pack.tokens, pack.positions, TreeAttention(pack, model.device))
        flat_targets = np.concatenate([ids.ravel() for ids in targets], dtype=np.int64)
        flat = model.head.logprobs(hidden, adapter, model.tensor(np.concatenate(rows)), model.tensor(flat_targets))

        # Losses are many small operations, which the CPU does faster than a GPU can launch them.
        leaf = flat.detach().cpu().requires_grad_(flat.requires_grad)
        parts = [part.view(ids.shape) for part, ids in zip(leaf.split(list(map(len, rows))), targets, strict=True)]
        inputs = ({name: torch.tensor(array) for name, array in datum.inputs.items()} for datum in data)
        total = torch.stack([loss(_OPS, p, arrays) for p, arrays in zip(parts, inputs, strict=True)]).double().sum()
        if flat.requires_grad:
            (slope,) = torch.autograd.grad(total, leaf)
            if slope.any():
                flat.backward(slope.to(model.device))
        return [part.detach().numpy() for part in parts], total.item()

    def _layout(self, spec: ModelSpec) -> Layout:
        layout = Layout(spec, self._model.targets)
        promised = sum(tenant.bytes_to_come for tenant in self._tenants.values())
        needed, free = bytes_in_training(layout), max(_USABLE_SHARE * free_memory(self._model.device) - promised, 0)
        if needed > free:
            raise OutOfRoomError(
                f"rank {spec.rank} needs {needed / 1e9:.1f} GB to train, but the server has "
                f"{free / 1e9:.1f} GB to spare. Lower the rank, or close clients that are done."
            )
        return layout

    def _budget(self) -> int:
        if self._settings.micro_batch_tokens:
            return self._settings.micro_batch_tokens
        # A smaller pack is cheaper than computing each layer twice, down to where the device is no longer kept busy.
        usual = _MICRO_BATCH_TOKENS[self._model.device.type]
        budget = usual
        while budget > usual // 8 and not self._fits(budget):
            budget //= 2
        return budget

    def _must_recompute(self, pack: Pack) -> bool:
        setting = self._settings.gradient_checkpointing
        return not self._fits(len(pack.tokens)) if setting == "auto" else setting

    def _fits(self, tokens: int) -> bool:
        return tokens * self._model.activation_bytes <= _USABLE_SHARE * free_memory(self._model.device)
