"""The `Backend` of a worker group, which runs in the server's process and holds no model."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Generator, Sequence

import torch

from tinsmith.backends.ray.forward_backward import SHRINK_LEVELS, RequestAttempt, SplitRequest
from tinsmith.backends.ray.launcher import WorkerGroupError, WorkerMemoryError
from tinsmith.backends.ray.recovery import FaultCounter, ReplayLog, WorkerSupervisor
from tinsmith.backends.ray.state_transfer import StateKind, checked_copy
from tinsmith.backends.ray.worker_group import WorkerGroup
from tinsmith.backends.torch.base_layers import same_but_for_rounding
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Pause
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.core.weights import ModelSpec, ModelState, Weights
from tinsmith.formats.parameter_layout import ParameterLayout, bytes_in_training
from tinsmith.losses.registry import resolve_loss

logger = logging.getLogger(__name__)


class RayBackend:
    """Forwards each call of the `Backend` protocol to the workers, and retries it after a fault."""

    def __init__(self, supervisor: WorkerSupervisor, *, shares_device: bool) -> None:
        """`shares_device` says that the built-in sampler runs on one of the workers' devices."""
        workers = supervisor.workers
        self.info = workers.info
        self.metadata = workers.metadata
        self.layers = RayBaseLayers(supervisor)
        self._supervisor = supervisor
        self._shares_device = shares_device
        self._num_replicas = 1 + max(role.replica for role in workers.roles)
        self._replay_logs: dict[str, ReplayLog] = {}
        self._footprints: dict[ModelSpec, int] = {}
        self._model_keys = map(str, itertools.count())

    def image_tokens(self, image: bytes) -> Array:
        raise UserError(
            f"{self.info.name} takes no images, because only --backend torch reads them"
        )

    def create(self, model_id: str, spec: ModelSpec) -> None:
        self._admit(model_id, spec, None)

    def restore(self, model_id: str, state: ModelState) -> None:
        self._admit(model_id, state.weights.spec, state)

    def remove(self, model_id: str) -> None:
        log = self._replay_logs.pop(model_id, None)
        if log is not None:
            self._supervisor.call_if_running(lambda workers: workers.remove(log.model_key))

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        pause: Pause | None = None,
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Runs the request on the workers, and yields between micro-batches.

        After a fault the request starts again on new workers, with smaller micro-batches if a
        lack of memory may have been the cause.
        """
        log = self._replay_logs[model_id]
        constant_metrics = resolve_loss(loss).metrics
        if backward and log.is_too_long:
            self._compact(log, pause)
        request = SplitRequest.split(
            data, loss, self._num_replicas, backward=backward, shrink=log.shrink
        )
        faults = FaultCounter()
        while True:
            try:
                attempt = yield from self._attempt(log, request, pause)
            except WorkerMemoryError:
                smaller = request.with_smaller_micro_batches()
                if smaller is None:
                    raise _too_large_error(data) from None
                request = smaller
                logger.warning(
                    "A forward_backward ran out of memory, "
                    "and starts again on new workers with smaller micro-batches."
                )
                continue
            except WorkerGroupError as error:
                faults.record(error)
                # A lack of memory may also show as a kill, or as an error of NCCL or cuBLAS.
                if faults.count > 1:
                    request = request.with_smaller_micro_batches() or request
                continue
            if attempt is not None:
                # Later requests start at the size that worked, or each would cost a restart.
                # The last level, at which every sequence runs alone, is never where they start.
                log.shrink = min(request.shrink, SHRINK_LEVELS[-2])
                outputs = attempt.merged_outputs()
                return outputs.result(constant_metrics, with_values=log.spec.value_head)

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        log = self._replay_logs[model_id]

        def step(workers: WorkerGroup) -> OptimStepResult:
            started_at = time.monotonic()
            result: OptimStepResult = workers.collective_rpc("step", log.model_key, params)[0]
            if result.had_gradient:
                log.append(params, time.monotonic() - started_at)
            return result

        return self._supervisor.call_with_recovery(log, step)

    def export(self, model_id: str, *, optimizer: bool, copy: bool = True) -> ModelState:
        """Returns a copy whatever `copy` says."""
        log = self._replay_logs[model_id]
        kind: StateKind = "with_optimizer" if optimizer else "weights_only"
        state = self._supervisor.call_with_recovery(
            log, lambda workers: workers.gather_state(log.model_key, kind)
        )
        if self._shares_device and not optimizer:
            # Sampling comes next, and cannot use the blocks that a worker's allocator caches.
            self.release_memory()
        return state

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState:
        """Returns a copy whatever `copy` says. Later replays start from that copy too."""
        log = self._replay_logs[model_id]
        state = log.state
        if state is None or log.calls:
            state = self._take_snapshot(log, None)
        weights = Weights(log.spec, state.weights.tensors, text_names=state.weights.text_names)
        return dataclasses.replace(state, weights=weights)

    def footprint(self, spec: ModelSpec) -> int:
        """Returns the most bytes that such a model takes on one worker.

        Until the workers have held such a model, this is the size of the unsharded one.
        """
        measured = self._footprints.get(_footprint_key(spec))
        return measured or bytes_in_training(ParameterLayout(spec, self.metadata))

    def peak_memory(self) -> int | None:
        """Returns None, because the devices belong to the workers' processes."""
        return None

    def release_memory(self) -> None:
        self._supervisor.call_if_running(lambda workers: workers.rpc_all("release_memory"))

    def _admit(self, model_id: str, spec: ModelSpec, state: ModelState | None) -> None:
        """Adds a model to the workers, or replaces the one that has this id.

        The model gets a new key, so the old one lasts until every worker has the new one.
        """
        layout = ParameterLayout(spec, self.metadata)
        supervisor = self._supervisor
        self._replay_other_models(model_id)
        supervisor.call_with_recovery(None, lambda workers: workers.check_memory(spec))
        initial_state = checked_copy(state, layout) if state else None
        log = ReplayLog(next(self._model_keys), spec, initial_state)
        # The workers do not know the new key, so the supervisor sends them the model first.
        footprints = supervisor.call_with_recovery(
            log, lambda workers: workers.collective_rpc("footprint", spec)
        )
        self._footprints[_footprint_key(spec)] = max(footprints)
        self.remove(model_id)
        self._replay_logs[model_id] = log

    def _replay_other_models(self, model_id: str) -> None:
        """Puts admitted models back on restarted workers, before a new one takes their memory."""
        for other_id, log in list(self._replay_logs.items()):
            if other_id != model_id:
                # A model that cannot be replayed reports that to its own next request.
                with contextlib.suppress(UserError, RuntimeError):
                    # Acquiring the workers replays the model, so the call itself does nothing.
                    self._supervisor.call_with_recovery(log, lambda workers: None)

    def _attempt(
        self, log: ReplayLog, request: SplitRequest, pause: Pause | None
    ) -> Generator[None, None, RequestAttempt | None]:
        """Runs the request once on the current workers, and yields between micro-batches.

        Returns the finished attempt, or None if another request's fault had the workers replaced
        while this one was suspended.
        """
        attempt: RequestAttempt | None = None
        busy_seconds = 0.0
        while attempt is None or not attempt.workers.closed:
            with self._supervisor.acquire(log, pause) as workers:
                if attempt is None:
                    attempt = self._supervisor.new_attempt(log, request)
                if attempt.workers is not workers:
                    break
                started_at = time.monotonic()
                has_more = attempt.run_micro_batch(pause)
                busy_seconds += time.monotonic() - started_at
                if not has_more:
                    if request.backward:
                        log.append(request, busy_seconds)
                    return attempt
            try:
                yield
            except BaseException:
                self._supervisor.cancel_later(attempt)
                raise
        return None

    def _take_snapshot(self, log: ReplayLog, pause: Pause | None) -> ModelState:
        """Gathers the model's state from the workers, and resets its replay log to that."""

        def gather(workers: WorkerGroup) -> ModelState:
            started_at = time.monotonic()
            state = workers.gather_state(log.model_key, "snapshot", pause)
            log.reset_to(state, time.monotonic() - started_at)
            return state

        return self._supervisor.call_with_recovery(log, gather, pause)

    def _compact(self, log: ReplayLog, pause: Pause | None) -> None:
        """Replaces a long replay log with a snapshot, if there is space for one."""
        try:
            self._take_snapshot(log, pause)
        except UserError as error:
            log.reset_cost()
            logger.warning(
                "Replacing a worker will take longer, because a model could not be copied: %s",
                error,
            )


class RayBaseLayers:
    """The `BaseLayers` that uploaded weights are checked against. Their values are on workers."""

    def __init__(self, supervisor: WorkerSupervisor) -> None:
        workers = supervisor.workers
        self.groups = {target.name: target.group for target in workers.metadata.targets}
        self.text_names = workers.metadata.text_names
        self._supervisor = supervisor
        self._head_shapes = {
            "weight": (workers.info.vocab_size, workers.metadata.hidden_size),
            "bias": (workers.info.vocab_size,),
        }

    def head_matches(self, parameter: str, values: Array) -> bool:
        """Says whether the base model's output head has these values as its `weight` or `bias`."""

        def compare_or_close(workers: WorkerGroup) -> bool:
            try:
                return _head_matches(workers, parameter, values)
            except WorkerGroupError:
                workers.close()
                raise

        if values.shape != self._head_shapes[parameter]:
            return False
        try:
            # This takes no lock, so it runs between the micro-batches of any request.
            return _head_matches(self._supervisor.workers, parameter, values)
        except WorkerGroupError:
            return self._supervisor.call_with_recovery(None, compare_or_close)


def _footprint_key(spec: ModelSpec) -> ModelSpec:
    """Returns the spec without its seed, which has no effect on a model's size."""
    return dataclasses.replace(spec, seed=0)


def _head_matches(workers: WorkerGroup, parameter: str, values: Array) -> bool:
    """Compares `values` with the workers' shards of the head, fetching one shard at a time."""
    has_parameter = False
    for rank in range(workers.world_size):
        reply = workers.rpc(rank, "head_shard", parameter)
        if reply is None:
            continue
        has_parameter = True
        shard, array = reply
        base_values = torch.tensor(array)
        # The shard travels in fp32. It was bfloat16 if converting it back loses nothing.
        as_bfloat16 = base_values.bfloat16()
        if as_bfloat16.float().equal(base_values):
            base_values = as_bfloat16
        if not same_but_for_rounding(base_values, values[shard.index]):
            return False
    return has_parameter


def _too_large_error(data: Sequence[Datum]) -> UserError:
    lengths = [len(datum.tokens) for datum in data] or [0]
    longest = max(lengths)
    return UserError(
        f"datum {lengths.index(longest)}: the server ran out of memory on its {longest} tokens"
    )
