"""Copies a run's metrics to TensorBoard and to Weights & Biases."""

import contextlib
import importlib.util
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from pydantic import field_validator

from tinsmith.core.errors import UserError
from tinsmith.core.settings import Settings
from tinsmith.system.redaction import redact_config

logger = logging.getLogger(__name__)

_MODULES = {
    "tensorboard": "tensorboardX",
    "wandb": "wandb",
}  # by key, which is also the extra's name


class TrackingSettings(Settings):
    tensorboard: bool = False
    """Writes to `tensorboard/` in the run's folder. Needs the `tensorboard` extra."""
    wandb: str | None = None
    """A Weights & Biases project. Needs the `wandb` extra, and follows its `WANDB_*` variables. It gets the metrics,
    and the config with keys and passwords hidden."""

    @field_validator("wandb")
    @classmethod
    def _check_project(cls, project: str | None) -> str | None:
        if project is not None and (not project.strip() or set(project) & set("/\\#?%:")):
            raise ValueError(
                f"should be a project's name, not {project!r}. WANDB_ENTITY names the team"
            )
        return project

    def check(self) -> None:
        """Names a missing extra, and imports nothing."""
        for key, module in _MODULES.items():
            # Without an origin it is a mere folder, such as the one that wandb leaves wherever it has run.
            if getattr(self, key) and not getattr(importlib.util.find_spec(module), "origin", None):
                raise UserError(f"tracking.{key} needs {module}: pip install 'tinsmith[{key}]'")


class _TensorBoard:
    """Not `SummaryWriter`, whose thread dies at a full disk and leaves the next call waiting for ever."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # type: ignore[import-untyped]
        from tensorboardX.proto import event_pb2, summary_pb2  # type: ignore[import-untyped]

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # At this mark, TensorBoard drops what earlier files hold from that step on.
        self._write(first_step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [
            self._summary.Value(tag=name, simple_value=value) for name, value in metrics.items()
        ]
        self._write(step, summary=self._summary(value=values))

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class _WeightsAndBiases:
    def __init__(self, project: str, run_dir: Path, run_id: str, config: Mapping[str, Any]) -> None:
        # Or it would report to its makers, even when the project is on the user's own server.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.Settings(
            console="off",  # it would upload every frame of the progress display
            x_disable_meta=True,  # it would upload the command line, whose overrides may hold secrets
        )
        self._run = wandb.init(
            project=project,
            name=run_dir.name,
            id=run_id,
            resume="allow",
            reinit="create_new",  # a notebook may have a run of its own
            dir=run_dir,
            config=redact_config(config),
            allow_val_change=True,
            settings=settings,
        )
        # wandb drops a row whose own step has been seen, as it has after a resume. So ours is a metric.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class Trackers:
    """One that cannot start raises `UserError`. After that, a failure is a warning, and the next step tries again."""

    def __init__(
        self,
        settings: TrackingSettings,
        run_dir: Path,
        run_id: str,
        config: Mapping[str, Any],
        first_step: int,
    ) -> None:
        self._settings = settings
        self._run_dir = run_dir
        self._run_id = run_id
        self._config = config
        self._first_step = first_step
        self._open: dict[str, _TensorBoard | _WeightsAndBiases] = {}
        self._failing: set[str] = set()

    def __enter__(self) -> Self:
        try:
            if self._settings.tensorboard:
                key = "tensorboard"
                self._open[key] = _TensorBoard(self._run_dir / key, self._first_step)
            if project := self._settings.wandb:
                key = "wandb"
                self._open[key] = _WeightsAndBiases(
                    project, self._run_dir, self._run_id, self._config
                )
        except Exception as error:
            self._close(failed=True)
            raise UserError(f"tracking.{key} cannot start: {error}") from error
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(failed=error is not None)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for key, tracker in self._open.items():
            with self._tolerating(key):
                tracker.log(step, metrics)

    def _close(self, *, failed: bool) -> None:
        while self._open:
            key, tracker = self._open.popitem()
            with self._tolerating(key):
                tracker.close(failed=failed)

    @contextlib.contextmanager
    def _tolerating(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if key not in self._failing:
                logger.warning(
                    "tracking.%s failed (%s). The run goes on, and metrics.jsonl is whole.",
                    key,
                    error,
                )
            self._failing.add(key)
        else:
            self._failing.discard(key)
