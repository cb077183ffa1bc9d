"""Takes one request through the model, a pack at a time."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.device import zeros_like
from tinsmith.backends.torch.flex_attention import FlexTreeAttention
from tinsmith.backends.torch.frozen import ALL_ROWS, Routing
from tinsmith.backends.torch.llama_layers import LlamaLayers
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.pack_loss import PackLoss, pack_loss, values_at
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.backends.torch.tenant import Tenant
from tinsmith.backends.torch.tree_attention import TreeAttention
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array, Datum, PassResult
from tinsmith.losses import Loss
from tinsmith.planning.padding import Batch, plan_batches
from tinsmith.planning.tally import Tally, targets_of
from tinsmith.planning.tree import Pack, plan_packs


class Pass:
    def __init__(
        self,
        model: BaseModel,
        tenant: Tenant,
        loss: Loss,
        settings: TorchSettings | None = None,
        layers: LlamaLayers | None = None,
        *,
        backward: bool,
    ) -> None:
        self.pack: Pack | Batch | None = None  # the last that it began
        self._model, self._tenant, self._loss, self._backward = model, tenant, loss, backward
        self._attention = FlexTreeAttention if settings and settings.flex_attention else TreeAttention
        self._runs_ahead = settings is not None and settings.run_ahead
        self._layers = layers if tenant.layout.spec.is_lora else None

    def run(
        self, data: Sequence[Datum], budget: int, recompute: Callable[[int], bool], pause: Pause | None = None
    ) -> Generator[None, None, PassResult]:
        """Yields between packs of about `budget` tokens. `recompute` says whether a pack of that size should."""
        gradient = zeros_like(self._tenant.weights) if self._backward else None
        tally, reports = Tally(), []
        with self._adapter(gradient) as adapter:
            routing = Routing([(ALL_ROWS, adapter)])
            for index, pack in enumerate(self._packs(data, budget)):
                if index:
                    yield
                self.pack, again = pack, self._backward and recompute(pack.tokens.size)
                with torch.set_grad_enabled(self._backward), self._model.routed(routing, recompute=again, pause=pause):
                    found = self._run_pack(pack, [data[member] for member in pack.members], adapter)
                reports.append((pack.members, found.report))
                tally.computed += pack.tokens.size
                del found  # a graph that was not run would last through the next pack
        for members, report in reports:  # only now, so that the host runs ahead of a GPU until the end
            tally.add(members, *report.read())
        if gradient is not None:
            self._tenant.add_gradient(gradient)
        return tally.result(self._loss.metrics, with_values=self._tenant.layout.spec.value_head)

    @contextlib.contextmanager
    def _adapter(self, gradient: Tensor | None) -> Iterator[Adapter]:
        """When it ends, `gradient` has that of the packs that were run inside it."""
        yield self._model.views(self._tenant.layout).for_training(self._tenant.weights, gradient)

    def _packs(self, data: Sequence[Datum], budget: int) -> Iterator[Pack | Batch]:
        plan = plan_packs if self._model.is_packed else plan_batches
        return plan([datum.tokens for datum in data], budget)

    def _run_pack(self, pack: Pack | Batch, data: list[Datum], adapter: Adapter) -> PackLoss:
        reach = self._loss.reach(data) if self._runs_ahead else None
        found = pack_loss(self._outputs(pack, data, adapter, reach), data, self._loss, on_cpu=reach is None)
        if found.roots and any(each.any() for each in (found.slopes if reach is None else [reach])):
            found.backward()
        return found

    def _outputs(
        self, pack: Pack | Batch, data: list[Datum], adapter: Adapter, reach: Array | None = None
    ) -> dict[str, Tensor]:
        """All that a loss can read, with the data end to end."""
        model, images = self._model, [image for datum in data for image in datum.images]
        if isinstance(pack, Pack):
            own = [model.positions(datum.images, len(datum.tokens)) for datum in data]
            positions = np.empty((len(own[0]), len(pack.tokens)), np.int64)
            positions[:, np.concatenate(pack.paths)] = np.concatenate(own, 1)
            layers = functools.partial(self._layers, adapter=adapter) if self._layers else None
            hidden = model.packed_hidden(pack.tokens, positions, self._attention(pack, model.device), images, layers)
        else:
            positions = np.stack([model.positions(datum.images, pack.tokens.shape[1]) for datum in data], 1)
            hidden = model.batch_hidden(pack.tokens, positions, images)
        rows, targets = targets_of(pack.paths, data)
        room = model.room_for_logits(len(hidden)) if self._loss.reads == "logprobs" else 0
        logprobs, entropy = model.head.logprobs(hidden, adapter, rows, targets, self._loss.reads_entropy, reach, room)
        outputs = {"logprobs": logprobs} if entropy is None else {"logprobs": logprobs, "entropy": entropy}
        return outputs | values_at(hidden, pack.paths, adapter)
