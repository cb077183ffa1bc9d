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

# The module that each tracker needs, by its key, which is also the name of its extra.
_REQUIRED_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb"}


class TrackingSettings(Settings):
    """The `[tracking]` table, which says where else the metrics go."""

    tensorboard: bool = False
    """Writes to `tensorboard/` in the run's folder. Needs the `tensorboard` extra."""
    wandb: str | None = None
    """A Weights & Biases project. Needs the `wandb` extra, and follows its `WANDB_*` variables. It
    gets the metrics, and the config with keys and passwords hidden.
    """

    @field_validator("wandb")
    @classmethod
    def _check_project(cls, project: str | None) -> str | None:
        if project is not None and (not project.strip() or set(project) & set("/\\#?%:")):
            raise ValueError(
                f"should be a project's name, not {project!r}. WANDB_ENTITY names the team"
            )
        return project

    def check_installed(self) -> None:
        """Raises `UserError` if a chosen tracker's package is missing. It imports none of them."""
        for key, module in _REQUIRED_MODULES.items():
            if getattr(self, key) and not _is_installed(module):
                raise UserError(f"tracking.{key} needs {module}: pip install 'tinsmith[{key}]'")


def _is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    # A spec with no origin is a mere folder, such as the one that wandb leaves wherever it has run.
    return bool(spec and spec.origin)


class _TensorBoard:
    """Writes TensorBoard's event files directly.

    `SummaryWriter` is not used, because its thread dies at a full disk and leaves the next call
    waiting for ever.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # type: ignore[import-untyped]
        from tensorboardX.proto import event_pb2, summary_pb2  # type: ignore[import-untyped]

        self._event_type = event_pb2.Event
        self._summary_type = summary_pb2.Summary
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # At the start of a session, TensorBoard drops what earlier files hold from that step on.
        self._write(first_step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [
            self._summary_type.Value(tag=name, simple_value=value)
            for name, value in metrics.items()
        ]
        self._write(step, summary=self._summary_type(value=values))

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._event_type(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class _WeightsAndBiases:
    """Logs to one W&B run, which a resumed training run continues."""

    def __init__(self, project: str, run_dir: Path, run_id: str, config: Mapping[str, Any]) -> None:
        # Otherwise wandb reports errors to its makers, even from a project on a private server.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.Settings(
            console="off",  # It would upload every frame of the progress bar.
            x_disable_meta=True,  # It would upload the command line, which may hold secrets.
        )
        self._run = wandb.init(
            project=project,
            name=run_dir.name,
            id=run_id,
            resume="allow",
            reinit="create_new",  # A notebook may have a run of its own.
            dir=run_dir,
            config=redact_config(config),
            allow_val_change=True,
            settings=settings,
        )
        # After a resume, wandb would drop rows for steps that it has seen. So the step is logged as
        # an ordinary metric.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class Trackers:
    """A context manager that sends metrics to every tracker that the settings turn on.

    A tracker that cannot start raises `UserError`. A later failure is only a warning, and the next
    step tries again.
    """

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
        self._trackers: dict[str, _TensorBoard | _WeightsAndBiases] = {}
        self._failing_keys: set[str] = set()

    def __enter__(self) -> Self:
        try:
            if self._settings.tensorboard:
                key = "tensorboard"
                self._trackers[key] = _TensorBoard(self._run_dir / key, self._first_step)
            if self._settings.wandb:
                key = "wandb"
                self._trackers[key] = _WeightsAndBiases(
                    self._settings.wandb, self._run_dir, self._run_id, self._config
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
        for key, tracker in self._trackers.items():
            with self._warn_on_failure(key):
                tracker.log(step, metrics)

    def _close(self, *, failed: bool) -> None:
        while self._trackers:
            key, tracker = self._trackers.popitem()
            with self._warn_on_failure(key):
                tracker.close(failed=failed)

    @contextlib.contextmanager
    def _warn_on_failure(self, key: str) -> Iterator[None]:
        """Turns an error of this tracker into a warning, unless its last call failed too."""
        try:
            yield
        except Exception as error:
            if key not in self._failing_keys:
                logger.warning(
                    "tracking.%s failed (%s). The run goes on, and metrics.jsonl is whole.",
                    key,
                    error,
                )
            self._failing_keys.add(key)
        else:
            self._failing_keys.discard(key)
