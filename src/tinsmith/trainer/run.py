"""Carries out a whole run, or an evaluation alone, from the checks to the result."""

from dataclasses import dataclass, field
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.core.service import ModelOpener
from tinsmith.trainer.config.loading import as_table, as_toml, python_rows
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.loop import Method, MetricsReport, Observer, TrainingLoop
from tinsmith.trainer.methods import rl, sft
from tinsmith.trainer.preflight import OpenedRun, preflight, reject_fewer_steps
from tinsmith.trainer.resume.changes import model_fingerprints
from tinsmith.trainer.tracking.trackers import Trackers

# If a key that starts with one of these has changed, a resumed run evaluates its first step again.
_EVALUATION_KEY_PREFIXES = ("eval.", "environment.", "the environment ")


@dataclass(frozen=True)
class Run:
    """A finished run.

    `checkpoint` is the folder of its last weights. `metrics` has a row for each step, and
    `evaluations` one for each evaluation.
    """

    run_dir: Path
    checkpoint: Path
    metrics: list[dict[str, float]] = field(repr=False)
    evaluations: list[dict[str, float]] = field(repr=False)


async def train(config: Config, open_model: ModelOpener, observer: Observer) -> Run:
    """Starts the run in `run_dir`, or resumes the one that is there, and trains to its end."""
    if config.run_dir is None or not config.data.train:
        raise UserError(f"the config lacks {'data.train' if config.run_dir else 'run_dir'}")
    open_method = sft.open_method if config.method == "sft" else rl.open_method
    async with preflight(config, open_model, "train", progress=observer.on_progress) as checked:
        assert checked.run
        folder = checked.run.folder
        observer.on_phase("loading")
        async with open_method(config, checked, folder) as method:
            reject_fewer_steps(folder, method.steps)
            await _record_start(config, checked.run, method)
            await _run_loop(config, checked.run, method, observer)
        return Run(
            run_dir=folder.path,
            checkpoint=folder.checkpoints()[-1] / "policy",
            metrics=folder.rows("metrics"),
            evaluations=folder.rows("eval"),
        )


async def _record_start(config: Config, run: OpenedRun, method: Method) -> None:
    """Stores what resuming will need: the config, the digests, and copies of frozen weights."""
    folder = run.folder
    folder.begin(
        as_toml(config),
        run.digests.inputs,
        method.steps,
        code=run.digests.code,
        models=model_fingerprints(config),  # Only now are the weights sure to be downloaded.
        rows=python_rows(config),
    )
    for role, checkpoint in folder.pins.items():
        await method.service.copy_external_state(checkpoint, folder.frozen(role))


async def _run_loop(config: Config, run: OpenedRun, method: Method, observer: Observer) -> None:
    folder = run.folder
    first_step = folder.resume_point.step + 1
    evaluate_anew = any(key.startswith(_EVALUATION_KEY_PREFIXES) for key in run.changed_keys)
    with Trackers(
        config.tracking, folder.path, folder.manifest.id, as_table(config), first_step
    ) as trackers:
        loop = TrainingLoop(config, method, folder, trackers, observer)
        await loop.run(evaluate_anew=evaluate_anew)


async def evaluate(config: Config, open_model: ModelOpener) -> MetricsReport:
    """Evaluates the config's `checkpoint`, or else the base model, on `eval.data`."""
    if not config.eval.data:
        raise UserError("the config lacks eval.data, so there is nothing to evaluate on")
    evaluate_checkpoint = sft.evaluate if config.method == "sft" else rl.evaluate
    async with preflight(config, open_model, "eval") as checked:
        return await evaluate_checkpoint(config, checked)
