"""Takes one `forward_backward` request through the model, a micro-batch at a time.

A micro-batch is one pack for each replica. This module plans on the host and computes the loss
there, at each sequence's true length. The `ModelRunner` does the rest.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from tinsmith.backends.jax.model_runner import ModelRunner, new_key
from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.backends.jax.training.train_state import JaxTrainState
from tinsmith.core.protocols import Pause
from tinsmith.core.training import Array, Datum, ForwardBackwardResult
from tinsmith.losses.numpy_autograd import loss_and_grads
from tinsmith.losses.registry import Loss
from tinsmith.packing.outputs import OutputAccumulator, flatten_targets
from tinsmith.packing.prefix_tree import Pack, plan_packs
from tinsmith.packing.replicas import split_by_tokens
from tinsmith.packing.static_shapes import HeadChunk, pad_packs, plan_head_chunks

# The tokens on a side of attention's tiles.
_CPU_TILE_SIZE = 64
_ACCELERATOR_TILE_SIZE = 512
# The rows whose logits exist at once.
_CPU_CHUNK_ROWS = 128
_ACCELERATOR_CHUNK_ROWS = 1024
# Without a limit, one datum with many targets for each position would widen every row.
_MAX_CHUNK_TARGETS = 2**20
# A node where sequences branch has a target for each branch, so a chunk has spare targets.
_MIN_TARGETS_PER_ROW = 8


class _PackTargets:
    """A pack's distinct (node, target token) pairs, with the outputs and their gradients.

    A node is a token of the pack's prefix trees, and a member is the index of a datum in the
    request. Members that share a prefix share its pairs, so each is computed once.
    """

    def __init__(self, pack: Pack | None, data: Sequence[Datum], names: Sequence[str]) -> None:
        self.members = pack.members if pack else []
        self.pairs: Array = np.zeros((2, 0), np.int64)  # the nodes, sorted, and the target tokens
        # For each member, the index in `pairs` of each of its targets, in `target_tokens`' shape.
        self._pair_indices: list[Array] = []
        if pack:
            pack_data = [data[member] for member in pack.members]
            nodes, targets = flatten_targets(pack.paths, pack_data)
            encoded_pairs = nodes << 32 | targets  # One integer for each sorts faster than a pair.
            distinct, pair_indices = np.unique(encoded_pairs, return_inverse=True)
            self.pairs = np.stack(np.divmod(distinct, 2**32))
            start = 0
            for datum in pack_data:
                target_tokens = datum.inputs["target_tokens"]
                stop = start + target_tokens.size
                self._pair_indices.append(pair_indices[start:stop].reshape(target_tokens.shape))
                start = stop
        num_pairs = self.pairs.shape[1]
        self.outputs = {name: np.zeros(num_pairs, np.float32) for name in names}
        self.grads = {name: np.zeros(num_pairs, np.float32) for name in names}

    def apply_loss(self, loss: Loss, data: Sequence[Datum], accumulator: OutputAccumulator) -> None:
        """Computes each member's loss from `outputs`, adds to `grads`, and records the results."""
        for member, pair_indices in zip(self.members, self._pair_indices, strict=True):
            inputs = data[member].inputs
            # A position has one entropy and one value, however many targets it has.
            first_pairs = pair_indices.reshape(len(pair_indices), -1)[:, 0]
            indices = {"logprobs": pair_indices, "entropy": first_pairs, "values": first_pairs}
            outputs = {name: values[indices[name]] for name, values in self.outputs.items()}
            loss_sum, grads = loss_and_grads(loss, outputs, inputs)
            metric_sums = {"loss:sum": loss_sum}
            with np.errstate(all="ignore"):
                for name, grad in grads.items():
                    np.add.at(self.grads[name], indices[name], grad)
                if loss.reads_entropy:
                    entropy = outputs.pop("entropy").astype(np.float64)
                    metric_sums["entropy:sum"] = float(entropy @ inputs["weights"])
            accumulator.add([member], [outputs], metric_sums)

    def pairs_with_gradient(self, names: Sequence[str]) -> Array:
        """Returns the indices of the pairs at which any of these outputs has a gradient."""
        return np.flatnonzero(np.any([self.grads[name] != 0 for name in names], 0))


class JaxForwardBackward:
    """Runs one request for one model. A failed run leaves no trace, so it can be repeated."""

    def __init__(
        self,
        runner: ModelRunner,
        settings: JaxSettings,
        state: JaxTrainState,
        data: Sequence[Datum],
        loss: Loss,
        *,
        backward: bool,
    ) -> None:
        self.data = data
        self.backward = backward
        self.largest_running_pack: Pack | None = None  # after a failure, the one to blame
        self._runner = runner
        self._mesh = runner.static.mesh
        self._settings = settings
        self._state = state
        self._loss = loss
        self._micro_batch_key = new_key("micro_batch")
        self._gradient_key = new_key("request_gradient")
        entropy = ("entropy",) if loss.reads_entropy else ()
        values = ("values",) if state.layout.spec.value_head else ()
        self._output_names = ("logprobs", *entropy, *values)
        self._loss_input_names = (loss.reads, *entropy)  # the outputs that get a gradient

    def run(
        self, token_budget: int, should_recompute: Callable[[int], bool], pause: Pause | None
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Runs the request in packs of about `token_budget` tokens, and yields between them.

        `should_recompute` says whether a pack of a given size needs gradient checkpointing, and
        `pause` is called between layers. The gradient joins the model's only at the very end.
        """
        self.largest_running_pack = None
        accumulator = OutputAccumulator()
        try:
            if self.backward:
                self._runner.zeros(self._gradient_key, like=self._state.weights)
            for index, packs in enumerate(self._plan_micro_batches(token_budget)):
                if index:
                    yield
                self._run_micro_batch(packs, accumulator, should_recompute, pause or (lambda: None))
                accumulator.computed_tokens += sum(pack.tokens.size for pack in packs if pack)
            if self.backward:
                self._state.add_gradient(self._gradient_key)
        finally:
            self._runner.drop(self._micro_batch_key, self._gradient_key)
        return accumulator.result(self._loss.metrics, with_values="values" in self._output_names)

    def _plan_micro_batches(self, token_budget: int) -> Iterator[list[Pack | None]]:
        """Yields a pack for each replica, or None for a replica that has nothing to do."""
        num_replicas = self._mesh.num_replicas
        max_sequences = self._settings.train_micro_batch_size  # over all replicas; 0 is no limit
        num_busy = min(num_replicas, max_sequences or num_replicas)

        def plan_replica(members: list[int]) -> Iterator[Pack]:
            sequences = [self.data[member].tokens for member in members]
            for pack in plan_packs(sequences, token_budget, max_sequences // num_busy):
                pack.members[:] = [members[index] for index in pack.members]
                yield pack

        members_by_replica = split_by_tokens([datum.tokens for datum in self.data], num_busy)
        idle_replicas = [None] * (num_replicas - num_busy)
        for packs in itertools.zip_longest(*map(plan_replica, members_by_replica)):
            yield [*packs, *idle_replicas]

    def _run_micro_batch(
        self,
        packs: list[Pack | None],
        accumulator: OutputAccumulator,
        should_recompute: Callable[[int], bool],
        pause: Pause,
    ) -> None:
        self.largest_running_pack = max(filter(None, packs), key=lambda pack: len(pack.tokens))
        padded = pad_packs(packs, _CPU_TILE_SIZE if self._mesh.on_cpu else _ACCELERATOR_TILE_SIZE)
        padded_size = len(padded.tokens) // len(packs)
        backward_layers = self._state.backward_layers() if self.backward else range(0)
        recompute = bool(backward_layers) and should_recompute(padded_size)

        lora_scale = self._state.layout.spec.scale
        self._runner.begin_micro_batch(
            self._micro_batch_key, self._state.weights, lora_scale, padded
        )
        for layer in range(self._runner.static.config.num_layers):
            pause()
            self._runner.forward_layer(
                self._micro_batch_key,
                layer,
                needs_backward=layer in backward_layers,
                recompute=recompute,
            )

        targets = [_PackTargets(pack, self.data, self._output_names) for pack in packs]
        chunk_shape = self._head_chunk_shape(padded_size, targets)
        self._forward_head(targets, chunk_shape)
        for pack_targets in targets:
            pack_targets.apply_loss(self._loss, self.data, accumulator)

        if self.backward:
            chunks = list(self._chunks_with_gradient(targets, chunk_shape))
            if chunks:
                self._run_backward(chunks, backward_layers, pause)
        self._runner.drop(self._micro_batch_key)

    def _head_chunk_shape(self, padded_size: int, targets: list[_PackTargets]) -> tuple[int, int]:
        """Returns how many rows and how many targets a `HeadChunk` has for each replica."""
        num_rows = self._settings.loss_chunk_size
        if num_rows is None:
            num_rows = _CPU_CHUNK_ROWS if self._mesh.on_cpu else _ACCELERATOR_CHUNK_ROWS
        num_rows = min(num_rows or padded_size, padded_size)  # A setting of 0 is the whole pack.
        data = [self.data[member] for pack_targets in targets for member in pack_targets.members]
        per_position = max(
            datum.inputs["target_tokens"].size // len(datum.tokens) for datum in data
        )
        next_power_of_two = 1 << (per_position - 1).bit_length()
        num_targets = min(num_rows * next_power_of_two, _MAX_CHUNK_TARGETS)
        return num_rows, max(num_targets, _MIN_TARGETS_PER_ROW * num_rows)

    def _forward_head(self, targets: list[_PackTargets], chunk_shape: tuple[int, int]) -> None:
        """Fills in each replica's `outputs`."""
        planned = list(plan_head_chunks([each.pairs for each in targets], *chunk_shape))
        chunks = [chunk for chunk, _ in planned]
        all_outputs = self._runner.forward_head(self._micro_batch_key, self._output_names, chunks)
        for (_, spans), outputs in zip(planned, all_outputs, strict=True):
            for replica, span in enumerate(spans):
                for name, values in outputs.items():
                    targets[replica].outputs[name][span] = values[replica, : span.stop - span.start]

    def _chunks_with_gradient(
        self, targets: list[_PackTargets], chunk_shape: tuple[int, int]
    ) -> Iterator[tuple[HeadChunk, dict[str, Array]]]:
        """Yields chunks of only the targets that have a gradient, each with those gradients.

        So the logits of a prompt are not computed again.
        """
        names = self._loss_input_names
        selected = [each.pairs_with_gradient(names) for each in targets]
        pairs = [each.pairs[:, indices] for each, indices in zip(targets, selected, strict=True)]
        for chunk, spans in plan_head_chunks(pairs, *chunk_shape):
            grads = {name: np.zeros(chunk.targets.shape, np.float32) for name in names}
            for replica, span in enumerate(spans):
                indices = selected[replica][span]
                for name, grad in grads.items():
                    grad[replica, : len(indices)] = targets[replica].grads[name][indices]
            yield chunk, grads

    def _run_backward(
        self, chunks: list[tuple[HeadChunk, dict[str, Array]]], layers: range, pause: Pause
    ) -> None:
        self._runner.backward_head(self._micro_batch_key, self._gradient_key, chunks)
        for layer in layers:
            pause()
            self._runner.backward_layer(self._micro_batch_key, self._gradient_key, layer)
        if not self._state.layout.spec.is_lora:
            self._runner.backward_embedding(self._micro_batch_key, self._gradient_key)
        self._runner.wait(self._gradient_key)
