"""The `Backend` of a group of workers. It runs in the server's process, and holds no model."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Generator, Sequence

from tinsmith.backends.ray.forward_backward import SHRINKS, Request, Run
from tinsmith.backends.ray.history import History
from tinsmith.backends.ray.launcher import GroupError, WorkerMemoryError
from tinsmith.backends.ray.layers import ClusterLayers
from tinsmith.backends.ray.recovery import Faults, Supervisor
from tinsmith.backends.ray.state_transfer import checked_copy
from tinsmith.backends.ray.worker_group import WorkerGroup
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


class ClusterBackend:
    def __init__(self, supervisor: Supervisor, *, shares_device: bool) -> None:
        """It `shares_device` if the built-in sampler runs on the device of one of the workers."""
        self._shares_device = shares_device
        workers = supervisor.workers
        self.info = workers.info
        self.metadata = workers.metadata
        self.layers = ClusterLayers(supervisor)
        self._supervisor = supervisor
        self._replicas = 1 + max(role.replica for role in workers.roles)
        self._histories: dict[str, History] = {}
        self._footprints: dict[ModelSpec, int] = {}
        self._keys = map(str, itertools.count())

    def image_tokens(self, image: bytes) -> Array:
        raise UserError(
            f"{self.info.name} takes no images, because only --backend torch reads them"
        )

    def create(self, model_id: str, spec: ModelSpec) -> None:
        self._admit(model_id, spec, None)

    def restore(self, model_id: str, state: ModelState) -> None:
        self._admit(model_id, state.weights.spec, state)

    def remove(self, model_id: str) -> None:
        if history := self._histories.pop(model_id, None):
            self._supervisor.tidy(lambda workers: workers.remove(history.key))

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        pause: Pause | None = None,
    ) -> Generator[None, None, ForwardBackwardResult]:
        history, constants = self._histories[model_id], resolve_loss(loss).metrics
        if backward and history.is_long:
            self._shorten(history, pause)
        request = Request.of(data, loss, self._replicas, backward=backward, shrink=history.shrink)
        faults = Faults()
        while True:
            try:
                if run := (yield from self._try_pass(history, request, pause)):
                    history.shrink = min(
                        request.shrink, SHRINKS[-2]
                    )  # or each pass would cost a restart
                    return run.accumulator().result(constants, with_values=history.spec.value_head)
            except WorkerMemoryError:
                if (smaller := request.smaller()) is None:
                    raise _too_large(data) from None
                request = smaller
                logger.warning(
                    "A pass ran out of memory, "
                    "and starts again on new workers with smaller micro-batches."
                )
            except GroupError as error:
                faults.bear(error)
                if (
                    faults.count > 1
                ):  # a lack of memory may also show as a kill, or as an error of NCCL or cuBLAS
                    request = request.smaller() or request

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        history = self._histories[model_id]

        def step(workers: WorkerGroup) -> OptimStepResult:
            began = time.monotonic()
            result: OptimStepResult = workers.together("step", workers.alike(history.key, params))[
                0
            ]
            if result.had_gradient:
                history.add(params, time.monotonic() - began)
            return result

        return self._supervisor.persist(history, step)

    def export(self, model_id: str, *, optimizer: bool) -> ModelState:
        history = self._histories[model_id]
        state = self._supervisor.persist(
            history, lambda workers: workers.gather(history.key, optimizer)
        )
        if (
            self._shares_device and not optimizer
        ):  # sampling comes next, and cannot use the blocks that a worker keeps
            self.release_memory()
        return state

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState:
        """It is always a copy, and a replay starts from it too."""
        history = self._histories[model_id]
        state = (
            history.state if history.state and not history.since else self._capture(history, None)
        )
        weights = Weights(history.spec, state.weights.tensors, text_names=state.weights.text_names)
        return dataclasses.replace(state, weights=weights)

    def footprint(self, spec: ModelSpec) -> int:
        """On one worker, as a shortfall is. Until the workers have held such a tenant, it is that of the whole."""
        return self._footprints.get(dataclasses.replace(spec, seed=0)) or bytes_in_training(
            ParameterLayout(spec, self.metadata)
        )

    def peak_memory(self) -> int | None:
        """The devices are the workers'."""
        return None

    def release_memory(self) -> None:
        self._supervisor.tidy(lambda workers: workers.apart("release_memory", workers.alike()))

    def _admit(self, model_id: str, spec: ModelSpec, state: ModelState | None) -> None:
        """Under a new key, so that a model which it replaces lasts until every worker has this one."""
        layout, supervisor = ParameterLayout(spec, self.metadata), self._supervisor
        for other_id, other in list(
            self._histories.items()
        ):  # after a restart they come first, and keep their room
            if other_id != model_id:
                with contextlib.suppress(UserError, RuntimeError):  # its own requests will hear why
                    supervisor.persist(other, lambda workers: None)
        supervisor.persist(None, lambda workers: workers.check_memory(spec))
        history = History(next(self._keys), spec, checked_copy(state, layout) if state else None)
        footprints = supervisor.persist(
            history, lambda workers: workers.together("footprint", workers.alike(spec))
        )
        self._footprints[dataclasses.replace(spec, seed=0)] = max(footprints)
        self.remove(model_id)
        self._histories[model_id] = history

    def _try_pass(
        self, history: History, request: Request, pause: Pause | None
    ) -> Generator[None, None, Run | None]:
        """None if the workers were replaced while it waited for its turn."""
        run, seconds = None, 0.0
        while not (run and run.workers.closed):
            with self._supervisor.ready(history, pause) as workers:
                run, began = run or self._supervisor.run(history, request), time.monotonic()
                if run.workers is not workers:
                    break
                more = run.advance(pause)
                seconds += time.monotonic() - began
                if not more:
                    if request.backward:
                        history.add(request, seconds)
                    return run
            try:
                yield
            except BaseException:
                self._supervisor.abandon(run)
                raise
        return None

    def _capture(self, history: History, pause: Pause | None) -> ModelState:
        def capture(workers: WorkerGroup) -> ModelState:
            began = time.monotonic()
            state = workers.gather(history.key, None, pause)
            history.begin_at(state, time.monotonic() - began)
            return state

        return self._supervisor.persist(history, capture, pause)

    def _shorten(self, history: History, pause: Pause | None) -> None:
        try:
            self._capture(history, pause)
        except UserError as error:
            history.postpone()
            logger.warning(
                "Replacing a worker will take longer, because a model could not be copied: %s",
                error,
            )


def _too_large(data: Sequence[Datum]) -> UserError:
    lengths = [len(datum.tokens) for datum in data] or [0]
    return UserError(
        f"datum {lengths.index(max(lengths))}: "
        f"the server ran out of memory on its {max(lengths)} tokens"
    )
