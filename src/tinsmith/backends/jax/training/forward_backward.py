"""Takes one request through the model, a pack for each replica at a time. It plans, and the `ModelRunner` computes."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from tinsmith.backends.jax.model.base_model import ENDS
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.backends.jax.training.train_state import Tenant
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array, Datum, ForwardBackwardResult
from tinsmith.losses.numpy_autograd import loss_and_grads
from tinsmith.losses.registry import Loss
from tinsmith.packing.outputs import OutputAccumulator, flatten_targets
from tinsmith.packing.prefix_tree import Pack, plan_packs
from tinsmith.packing.replicas import split_by_tokens
from tinsmith.packing.static_shapes import Chunk, feed_of, plan_chunks

_CPU_TILE, _ACCELERATOR_TILE = 64, 512  # tokens on a side of attention's tiles
_CPU_CHUNK, _ACCELERATOR_CHUNK = 128, 1024  # rows that the head takes at once
_CHUNK_TARGETS = 2**20  # or one wide datum would set the width of every row


class _Targets:
    """A pack's distinct pairs of a node and a target, with the model's outputs and the loss's slopes at each."""

    def __init__(self, pack: Pack | None, data: Sequence[Datum], names: Sequence[str]) -> None:
        self.members = pack.members if pack else []
        self.pairs, self.places = (
            np.zeros((2, 0), np.int64),
            list[Array](),
        )  # for each member, its targets' pairs
        if pack:
            own = [data[member] for member in pack.members]
            nodes, targets = flatten_targets(pack.paths, own)
            distinct, places = np.unique(nodes << 32 | targets, return_inverse=True)
            self.pairs = np.stack(np.divmod(distinct, 2**32))
            shapes = [datum.inputs["target_tokens"].shape for datum in own]
            parts = np.split(places, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
            self.places = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        self.outputs = {name: np.zeros(self.pairs.shape[1], np.float32) for name in names}
        self.slopes = {name: np.zeros(self.pairs.shape[1], np.float32) for name in names}

    def apply(self, loss: Loss, data: Sequence[Datum], accumulator: OutputAccumulator) -> None:
        for member, places in zip(self.members, self.places, strict=True):
            inputs, firsts = data[member].inputs, places.reshape(len(places), -1)[:, 0]
            at = {"logprobs": places, "entropy": firsts, "values": firsts}
            outputs = {name: each[at[name]] for name, each in self.outputs.items()}
            total, slopes = loss_and_grads(loss, outputs, inputs)
            sums = {"loss:sum": total}
            with np.errstate(all="ignore"):
                for name, slope in slopes.items():
                    np.add.at(self.slopes[name], at[name], slope)
                if loss.reads_entropy:
                    sums["entropy:sum"] = float(
                        outputs.pop("entropy").astype(np.float64) @ inputs["weights"]
                    )
            accumulator.add([member], [outputs], sums)


class Pass:
    def __init__(
        self,
        machine: ModelRunner,
        settings: JaxSettings,
        tenant: Tenant,
        loss: Loss,
        *,
        backward: bool,
    ) -> None:
        self.pack: Pack | None = None  # the largest of the last that it began
        self._machine, self._settings, self._tenant, self._loss = machine, settings, tenant, loss
        self._backward, self._on_cpu = backward, machine.plan.grid.platform == "cpu"
        self._sweep, self._gradient = tenant.new_key("sweep"), tenant.new_key("gradient")
        entropy = ("entropy",) if loss.reads_entropy else ()
        self._names = (
            "logprobs",
            *entropy,
            *(("values",) if tenant.layout.spec.value_head else ()),
        )
        self._read = (loss.reads, *entropy)

    def run(
        self,
        data: Sequence[Datum],
        budget: int,
        recompute: Callable[[int], bool],
        pause: Pause | None = None,
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Yields between packs of about `budget` tokens. `recompute` says whether a pack of that size should."""
        accumulator = OutputAccumulator()
        try:
            if self._backward:
                self._machine.zeros(self._gradient, like=self._tenant.weights)
            for index, packs in enumerate(self._rounds(data, budget)):
                if index:
                    yield
                self._run_round(packs, data, accumulator, recompute, pause or (lambda: None))
                accumulator.computed += sum(pack.tokens.size for pack in packs if pack)
            if self._backward:
                self._tenant.add_gradient(self._gradient)
        finally:
            self._machine.drop(self._sweep, self._gradient)
        return accumulator.result(self._loss.metrics, with_values="values" in self._names)

    def _rounds(self, data: Sequence[Datum], budget: int) -> Iterator[list[Pack | None]]:
        def packs_of(share: list[int]) -> Iterator[Pack]:
            for pack in plan_packs([data[member].tokens for member in share], budget, most // busy):
                pack.members[:] = [share[member] for member in pack.members]
                yield pack

        replicas, most = self._machine.plan.grid.replicas, self._settings.train_micro_batch_size
        busy = min(replicas, most or replicas)
        shares = split_by_tokens([datum.tokens for datum in data], busy)
        for packs in itertools.zip_longest(*map(packs_of, shares)):
            yield [*packs, *[None] * (replicas - busy)]

    def _run_round(
        self,
        packs: list[Pack | None],
        data: Sequence[Datum],
        accumulator: OutputAccumulator,
        recompute: Callable[[int], bool],
        pause: Pause,
    ) -> None:
        machine, layers = self._machine, range(len(self._machine.plan.model.sparse))
        self.pack = max(filter(None, packs), key=lambda pack: len(pack.tokens))
        feed = feed_of(packs, _CPU_TILE if self._on_cpu else _ACCELERATOR_TILE)
        size = len(feed.tokens) // len(packs)
        way_back = self._tenant.way_back if self._backward else ()
        again = bool(way_back) and recompute(size)
        machine.begin(self._sweep, self._tenant.weights, feed)
        for layer in layers:
            pause()
            machine.forward(self._sweep, layer, returns=layer in way_back, recompute=again)
        targets = [_Targets(pack, data, self._names) for pack in packs]
        shape = self._chunk_shape(
            size, [data[member] for each in targets for member in each.members]
        )
        chunks = list(plan_chunks([each.pairs for each in targets], *shape))
        scored = machine.score(self._sweep, self._names, [chunk for chunk, _ in chunks])
        for (_, taken), outputs in zip(chunks, scored, strict=True):
            for replica, (each, part) in enumerate(zip(targets, taken, strict=True)):
                for name, values in outputs.items():
                    each.outputs[name][part] = values[replica, : part.stop - part.start]
        for each in targets:
            each.apply(self._loss, data, accumulator)
        if self._backward and (sloped := list(self._sloped_chunks(targets, shape))):
            machine.turn(self._sweep, self._gradient, sloped)
            for layer in way_back:
                if layer != ENDS:
                    pause()
                machine.backward(self._sweep, self._gradient, layer)
            machine.wait(self._gradient)
        machine.drop(self._sweep)

    def _chunk_shape(self, size: int, data: Sequence[Datum]) -> tuple[int, int]:
        """Rows, and targets. Those are more, since a node where sequences part has a target for each."""
        rows = self._settings.loss_chunk_size
        rows = min(
            size,
            (_CPU_CHUNK if self._on_cpu else _ACCELERATOR_CHUNK) if rows is None else rows or size,
        )
        per_position = max(
            datum.inputs["target_tokens"].size // len(datum.tokens) for datum in data
        )
        return rows, max(min(rows << (per_position - 1).bit_length(), _CHUNK_TARGETS), 8 * rows)

    def _sloped_chunks(
        self, targets: list[_Targets], shape: tuple[int, int]
    ) -> Iterator[tuple[Chunk, dict[str, Array]]]:
        """Only the targets that have a slope, so a prompt's logits are not computed again."""
        kept = [
            np.flatnonzero(np.any([each.slopes[name] != 0 for name in self._read], 0))
            for each in targets
        ]
        for chunk, taken in plan_chunks(
            [each.pairs[:, own] for each, own in zip(targets, kept, strict=True)], *shape
        ):
            slopes = {name: np.zeros(chunk.targets.shape, np.float32) for name in self._read}
            for replica, (each, own, part) in enumerate(zip(targets, kept, taken, strict=True)):
                for name, slope in slopes.items():
                    slope[replica, : part.stop - part.start] = each.slopes[name][own[part]]
            yield chunk, slopes
