"""The one training loop: take a batch, learn from it, log, and now and then save and evaluate."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.diagnostics import DiagnosticsMonitor
from tinsmith.core.errors import UserError
from tinsmith.core.service import Service, TrainingClient
from tinsmith.store.run_folder.folder import ResumePoint, RunFolder
from tinsmith.store.run_folder.layout import find_policy
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.tracking.trackers import Trackers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MetricsReport:
    """The metrics of a step or an evaluation, and the records for its trajectory file."""

    metrics: Mapping[str, float]
    trajectories: Sequence[Mapping[str, Any]] = ()


# Trains on a batch that has already been gathered.
PendingUpdate: TypeAlias = Callable[[], Awaitable[MetricsReport]]


class Method(Protocol):
    """A way to train, such as RL or SFT, as the loop sees it."""

    @property
    def service(self) -> Service: ...

    @property
    def training_clients(self) -> Mapping[str, TrainingClient]:
        """The models in training by role, which also names their folders in a checkpoint."""

    @property
    def steps(self) -> int:
        """The length of the whole run."""

    @property
    def rows_consumed(self) -> int:
        """The number of training rows that the steps so far have used up."""

    @property
    def rewards(self) -> RewardRecord:
        """What the steps so far have seen of the rewards."""

    async def next_update(self, completed_steps: int) -> PendingUpdate:
        """Gathers the next batch. Nothing that a checkpoint holds changes until the update runs."""

    async def evaluate(self, completed_steps: int) -> MetricsReport:
        """Evaluates the current policy on the held-out rows."""


class Observer(Protocol):
    """Receives a run's progress, in order to show it."""

    def on_start(self, completed_steps: int, steps: int) -> None:
        """Called once before the first step. A resumed run has already completed some."""

    def on_phase(self, phase: str) -> None:
        """Called when the run turns to other work, such as "sampling" or "saving"."""

    def on_progress(self, phase: str, done: int, total: int) -> None:
        """Called during long work before the first step, such as tokenising the rows."""

    def on_step(self, step: int, report: MetricsReport) -> None: ...

    def on_evaluation(self, step: int, report: MetricsReport) -> None: ...


class TrainingLoop:
    """Runs a method's steps, from the last one that the run's folder has saved."""

    def __init__(
        self,
        config: Config,
        method: Method,
        folder: RunFolder,
        trackers: Trackers,
        observer: Observer,
    ) -> None:
        self._config = config
        self._method = method
        self._folder = folder
        self._trackers = trackers
        self._observer = observer
        self._completed_steps = folder.resume_point.step
        self._updates_at_last_step = self._count_updates()
        self._diagnostics = DiagnosticsMonitor(method.steps)

    async def run(self, *, evaluate_anew: bool) -> None:
        """Trains to the last step.

        An error or a cancellation first saves the completed steps, unless the step in progress had
        begun to change the weights. `evaluate_anew` repeats an evaluation of the starting step
        that the log already has.
        """
        self._observer.on_start(self._completed_steps, self._method.steps)
        if self._completed_steps == self._method.steps:
            logger.warning(
                "The run in %s had already finished. Give a new run_dir for a new run.",
                self._folder.path,
            )
        try:
            if evaluate_anew or not self._has_logged_evaluation():
                await self._evaluate_if_due()
            while self._completed_steps < self._method.steps:
                start_time = time.perf_counter()
                self._observer.on_phase("sampling")
                update = await self._method.next_update(self._completed_steps)
                await _finish_before_cancelling(self._train_step(update, start_time))
                if self._is_checkpoint_due():
                    await _finish_before_cancelling(self._save())
                await self._evaluate_if_due()
        except (Exception, asyncio.CancelledError):
            await self._save_after_interruption()
            raise

    async def _train_step(self, update: PendingUpdate, start_time: float) -> None:
        self._observer.on_phase("training")
        report = await update()
        step = self._completed_steps + 1
        metrics = {
            **report.metrics,
            **self._method.service.device_metrics(),
            "time/step": time.perf_counter() - start_time,
        }
        self._folder.log("metrics", {"step": step, **metrics}, self._trajectories_to_save(report))
        self._completed_steps = step
        self._updates_at_last_step = self._count_updates()
        self._trackers.log(step, metrics)
        self._observer.on_step(step, MetricsReport(metrics, report.trajectories))
        for finding in self._diagnostics.observe(step, metrics):
            logger.warning("%s", finding)

    def _count_updates(self) -> int:
        return sum(client.updates for client in self._method.training_clients.values())

    def _is_checkpoint_due(self) -> bool:
        step = self._completed_steps
        return step % self._config.checkpoints.interval == 0 or step == self._method.steps

    async def _save(self) -> None:
        """Saves a checkpoint, and deletes those that `checkpoints.keep` no longer covers."""
        self._observer.on_phase("saving")
        method = self._method
        step = self._completed_steps
        with self._folder.saving(step, method.rows_consumed, method.rewards) as checkpoint:
            for role, client in method.training_clients.items():
                await client.save(checkpoint / role)
        for old_checkpoint in self._folder.checkpoints()[: -self._config.checkpoints.keep]:
            await self._delete_from_server(old_checkpoint)
            self._folder.delete(old_checkpoint)

    async def _save_after_interruption(self) -> None:
        is_mid_step = self._count_updates() != self._updates_at_last_step
        if is_mid_step or self._completed_steps <= self._folder.resume_point.step:
            return
        try:
            await self._save()
        except Exception as error:  # The error that stopped the run is the one to raise.
            logger.warning("Step %d could not be saved: %s", self._completed_steps, error)

    async def _delete_from_server(self, checkpoint: Path) -> None:
        """Deletes what a server holds for the checkpoint, unless a copy of the run may need it."""
        if not self._folder.has_saved(checkpoint):
            if self._config.server:
                logger.info(
                    "%s stays on the server, as another copy of this run may have saved it.",
                    checkpoint.name,
                )
            return
        for role in self._method.training_clients:
            try:
                await self._method.service.delete_external_state(checkpoint / role)
            except UserError as error:  # This is no reason to stop training.
                logger.warning("An old checkpoint could not be deleted from the server: %s", error)

    def _has_logged_evaluation(self) -> bool:
        return any(row["step"] == self._completed_steps for row in self._folder.rows("eval"))

    async def _evaluate_if_due(self) -> None:
        step = self._completed_steps
        if not self._config.eval.is_due(step, self._method.steps):
            return
        self._observer.on_phase("evaluating")
        start_time = time.perf_counter()
        report = await self._method.evaluate(step)
        metrics = {**report.metrics, "time/eval": time.perf_counter() - start_time}
        self._folder.log("eval", {"step": step, **metrics}, self._trajectories_to_save(report))
        self._trackers.log(step, metrics)
        self._observer.on_evaluation(step, MetricsReport(metrics, report.trajectories))

    def _trajectories_to_save(self, report: MetricsReport) -> Sequence[Mapping[str, Any]]:
        return report.trajectories if self._config.save_trajectories else ()


async def open_training_client(
    role: str,
    config: Config,
    service: Service,
    saved: ResumePoint,
    to_learn: ChatFormat | None = None,
) -> TrainingClient:
    """Returns the "policy" or the "critic" as the run last saved it.

    In a new run, the policy starts from the config's `checkpoint` and the critic from the base
    model.
    """
    spec = config.lora.spec(config.seed, value_head=role == "critic")
    if saved.folder:
        return await service.create_training_client(
            spec, str(saved.folder / role), optimizer=True, to_learn=to_learn
        )
    checkpoint = find_policy(config.checkpoint) if role == "policy" else None
    return await service.create_training_client(spec, checkpoint, to_learn=to_learn)


async def _finish_before_cancelling(work: Awaitable[None]) -> None:
    """Awaits the work. A first cancellation waits for it to end, and a second one stops it."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
