"""A whole run, or an evaluation alone. All that can be refused without the model is refused before it loads."""

from dataclasses import dataclass, field
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.core.service import ModelOpener
from tinsmith.trainer.config.loading import as_table, as_toml, python_rows
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.loop import Loop, MetricsReport, Observer
from tinsmith.trainer.methods import rl, sft
from tinsmith.trainer.preflight import preflight, refuse_fewer_steps
from tinsmith.trainer.resume.changes import model_fingerprints
from tinsmith.trainer.tracking.trackers import Trackers

_BEAR_ON_EVALUATION = ("eval.", "environment.", "the environment ")


@dataclass(frozen=True)
class Run:
    """A finished run. `checkpoint` has its last weights, and the lists have the rows of its two logs."""

    run_dir: Path
    checkpoint: Path
    metrics: list[dict[str, float]] = field(repr=False)
    evaluations: list[dict[str, float]] = field(repr=False)


async def train(config: Config, open_model: ModelOpener, observer: Observer) -> Run:
    if config.run_dir is None or not config.data.train:
        raise UserError(f"the config lacks {'data.train' if config.run_dir else 'run_dir'}")
    open_method = sft.open_method if config.method == "sft" else rl.open_method
    async with preflight(config, open_model, "train", progress=observer.counted) as checked:
        assert checked.run
        folder = checked.run.folder
        observer.entered("loading")
        async with open_method(config, checked, folder) as method:
            refuse_fewer_steps(folder, method.steps)
            digests = checked.run.digests
            models = model_fingerprints(config)  # now that they have been downloaded
            folder.begin(
                as_toml(config),
                digests.inputs,
                method.steps,
                code=digests.code,
                models=models,
                rows=python_rows(config),
            )
            for role, checkpoint in folder.pins.items():
                await method.service.copy_external_state(checkpoint, folder.frozen(role))
            first_step = folder.saved.step + 1
            with Trackers(
                config.tracking, folder.path, folder.manifest.id, as_table(config), first_step
            ) as sinks:
                evaluate_anew = any(
                    key.startswith(_BEAR_ON_EVALUATION) for key in checked.run.changed
                )
                await Loop(config, method, folder, sinks, observer).run(evaluate_anew=evaluate_anew)
        return Run(
            folder.path,
            folder.checkpoints()[-1] / "policy",
            folder.rows("metrics"),
            folder.rows("eval"),
        )


async def evaluate(config: Config, open_model: ModelOpener) -> MetricsReport:
    if not config.eval.data:
        raise UserError("the config lacks eval.data, so there is nothing to evaluate on")
    async with preflight(config, open_model, "eval") as checked:
        return await (sft.evaluate if config.method == "sft" else rl.evaluate)(config, checked)
