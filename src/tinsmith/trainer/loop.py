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
    metrics: Mapping[str, float]
    trajectories: Sequence[Mapping[str, Any]] = ()


Update: TypeAlias = Callable[[], Awaitable[MetricsReport]]


class Method(Protocol):
    """RL or SFT."""

    @property
    def service(self) -> Service: ...

    @property
    def learners(self) -> Mapping[str, TrainingClient]: ...

    @property
    def steps(self) -> int: ...

    @property
    def drawn(self) -> int:
        """The rows that the updates so far have used up."""

    @property
    def rewards(self) -> RewardRecord:
        """What the updates so far have seen of the rewards."""

    async def take(self, done: int) -> Update:
        """Gathers the batch that follows `done` updates. Only the update that it returns changes anything."""

    async def evaluate(self, done: int) -> MetricsReport: ...


class Observer(Protocol):
    def began(self, done: int, steps: int) -> None: ...

    def entered(self, phase: str) -> None: ...

    def counted(self, phase: str, done: int, total: int) -> None:
        """Reports on work before the first step, such as tokenising the rows."""

    def stepped(self, step: int, report: MetricsReport) -> None: ...

    def evaluated(self, step: int, report: MetricsReport) -> None: ...


@dataclass
class Loop:
    config: Config
    method: Method
    folder: RunFolder
    trackers: Trackers
    observer: Observer

    async def run(self, *, evaluate_anew: bool) -> None:
        """However it is stopped, it saves the steps that it has made, unless it had begun to change the weights."""
        self._done, self._settled, self._watch = (
            self.folder.saved.step,
            self._updates(),
            DiagnosticsMonitor(self.method.steps),
        )
        self.observer.began(self._done, self.method.steps)
        if self._done == self.method.steps:
            logger.warning(
                "The run in %s had already finished. Give a new run_dir for a new run.",
                self.folder.path,
            )
        try:
            if evaluate_anew or not any(
                row["step"] == self._done for row in self.folder.rows("eval")
            ):
                await self._evaluate()
            while self._done < self.method.steps:
                begun = time.perf_counter()
                self.observer.entered("sampling")
                await _uninterrupted(self._step(await self.method.take(self._done), begun))
                if (
                    self._done % self.config.checkpoints.interval == 0
                    or self._done == self.method.steps
                ):
                    await _uninterrupted(self._save())
                await self._evaluate()
        except (Exception, asyncio.CancelledError):
            if self._updates() == self._settled and self._done > self.folder.saved.step:
                try:
                    await self._save()
                except Exception as error:  # the first one is the one to report
                    logger.warning("Step %d could not be saved: %s", self._done, error)
            raise

    async def _step(self, update: Update, begun: float) -> None:
        self.observer.entered("training")
        report, step = await update(), self._done + 1
        metrics = {
            **report.metrics,
            **self.method.service.device_metrics(),
            "time/step": time.perf_counter() - begun,
        }
        report = MetricsReport(metrics, report.trajectories)
        self.folder.log("metrics", {"step": step, **report.metrics}, self._to_keep(report))
        self._done, self._settled = step, self._updates()
        self.trackers.log(step, report.metrics)
        self.observer.stepped(step, report)
        for finding in self._watch.observe(step, report.metrics):
            logger.warning("%s", finding)

    def _updates(self) -> int:
        return sum(learner.updates for learner in self.method.learners.values())

    async def _save(self) -> None:
        self.observer.entered("saving")
        with self.folder.saving(self._done, self.method.drawn, self.method.rewards) as folder:
            for name, learner in self.method.learners.items():
                await learner.save(folder / name)
        for old in self.folder.checkpoints()[: -self.config.checkpoints.keep]:
            await self._release(old)
            self.folder.delete(old)

    async def _release(self, checkpoint: Path) -> None:
        """Deletes what a server holds for the checkpoint, unless another copy of the run may need it."""
        if self.folder.has_saved(checkpoint):
            for name in self.method.learners:
                try:
                    await self.method.service.delete_external_state(checkpoint / name)
                except UserError as error:  # which is no reason to stop training
                    logger.warning(
                        "An old checkpoint could not be deleted from the server: %s", error
                    )
        elif self.config.server:
            logger.info(
                "%s stays on the server, as another copy of this run may have saved it.",
                checkpoint.name,
            )

    async def _evaluate(self) -> None:
        if self.config.eval.is_due(self._done, self.method.steps):
            self.observer.entered("evaluating")
            begun, report = time.perf_counter(), await self.method.evaluate(self._done)
            report = MetricsReport(
                {**report.metrics, "time/eval": time.perf_counter() - begun}, report.trajectories
            )
            self.folder.log("eval", {"step": self._done, **report.metrics}, self._to_keep(report))
            self.trackers.log(self._done, report.metrics)
            self.observer.evaluated(self._done, report)

    def _to_keep(self, report: MetricsReport) -> Sequence[Mapping[str, Any]]:
        return report.trajectories if self.config.save_trajectories else ()


async def open_learner(
    name: str,
    config: Config,
    service: Service,
    saved: ResumePoint,
    to_learn: ChatFormat | None = None,
) -> TrainingClient:
    """The "policy" or the "critic", as the run left it. A new critic starts from the base model."""
    spec = config.lora.spec(config.seed, value_head=name == "critic")
    if saved.folder:
        return await service.create_training_client(
            spec, str(saved.folder / name), optimizer=True, to_learn=to_learn
        )
    return await service.create_training_client(
        spec, find_policy(config.checkpoint) if name == "policy" else None, to_learn=to_learn
    )


async def _uninterrupted(work: Awaitable[None]) -> None:
    """A first cancellation waits for the work to end, and a second does not."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
