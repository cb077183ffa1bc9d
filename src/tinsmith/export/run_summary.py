"""Reads what may be published of the run that made a checkpoint.

A config can hold keys, addresses and paths in many places, and a data source's label comes from a
file's name or a row. So nothing is hidden from a whole: only what is known to be safe is picked.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tinsmith.core.errors import UserError
from tinsmith.data.readers.locations import REASONING_GYM, is_on_hub, parse_name_and_split
from tinsmith.envs.registry import BUILT_INS
from tinsmith.store.run_folder import layout
from tinsmith.trainer.config.loading import flatten
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.evaluation import OVERALL

logger = logging.getLogger(__name__)

Setting: TypeAlias = bool | int | float | str | list[float]

# These settings are always shown, and the others in `_TABLES` where they are not the default.
_MAIN_SETTINGS = ("batch_size", "seed", "optimizer.learning_rate", "optimizer.schedule")
_MAIN_RL_SETTINGS = (
    "algorithm.advantage_estimator",
    "algorithm.policy_loss_type",
    "rollout.n_samples_per_prompt",
    "rollout.temperature",
    "rollout.max_tokens",
)
_TABLES = ("optimizer", "critic", "algorithm", "rollout", "data", "eval", "max_staleness")
# The settings whose text is one of our own words, unless it names the user's `module:function`.
_WORD_SETTING = re.compile(r".*(schedule|estimator|_type|\.type|reduction|_metric|train_on)")
_METRIC = re.compile(r"eval/(?P<source>.+)/(?P<name>reward|loss|pass@\d+|length/mean|truncated)")


@dataclass(frozen=True)
class RunSummary:
    """The facts about a run that a model card shows. Every text in it is safe to publish."""

    is_rl: bool
    has_teacher: bool
    began_from_checkpoint: bool
    step: int
    steps: int | None  # The length of the whole run.
    settings: dict[str, Setting]
    # Each source's name on the Hub or in reasoning-gym, or None for the user's own data.
    train_sources: list[str | None]
    eval_sources: list[str | None]
    # The evaluations before training and at `step`, by source and metric. Either may be empty.
    metrics_at_start: dict[tuple[str, str], float]
    metrics: dict[tuple[str, str], float]

    @property
    def hub_datasets(self) -> list[str]:
        names = [name for name in self.train_sources if name and REASONING_GYM not in name]
        return list(dict.fromkeys(names))


def summarise_run(checkpoint: Path) -> RunSummary | None:
    """Returns the summary for RUN/checkpoints/STEP/ROLE, or None for a folder outside a run."""
    checkpoint = checkpoint.resolve()
    run = layout.enclosing_run(checkpoint)
    step = layout.step_of(checkpoint.parent.name)
    if run is None or step is None:
        return None
    try:
        config = layout.read_config(run)
        train_sources = _public_sources(config.get("data", {}).get("train", []))
        eval_sources = _public_sources(config.get("eval", {}).get("data", []))
        evaluations = _read_evaluations(run) if checkpoint.name == layout.POLICY else {}
        return RunSummary(
            is_rl=config.get("method") != "sft",
            has_teacher=bool(config.get("teacher")),
            began_from_checkpoint="checkpoint" in config,
            step=step,
            steps=layout.read_manifest(run).steps,
            settings=dict(_public_settings(config)),
            train_sources=train_sources,
            eval_sources=eval_sources,
            metrics_at_start=_public_metrics(evaluations.get(0, {}), eval_sources),
            metrics=_public_metrics(evaluations.get(step, {}), eval_sources),
        )
    except (UserError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        # The weights are whole, and a damaged record is no reason to withhold them.
        logger.warning("The card leaves out the run, whose files cannot be read: %s", error)
        return None


def _public_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Setting]]:
    defaults = dict(flatten(Config(model="any").model_dump()))
    is_rl = config.get("method") != "sft"
    main = (*_MAIN_SETTINGS, *_MAIN_RL_SETTINGS) if is_rl else _MAIN_SETTINGS
    for key, value in flatten(config):
        is_changed = key in defaults and key.partition(".")[0] in _TABLES and value != defaults[key]
        if key == "environment.env_class":
            yield key, value if value in BUILT_INS else "custom"
        elif not (key in main or is_changed):
            continue
        elif _is_numeric(value):
            yield key, value
        elif _WORD_SETTING.fullmatch(key):
            yield key, value if re.fullmatch(r"\w+", value) else "custom"


def _is_numeric(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return all(isinstance(each, int | float) for each in values)


def _public_sources(sources: list[dict[str, Any]]) -> list[str | None]:
    names: list[str | None] = []
    for source in sources:
        location = source["source"]
        if re.fullmatch(rf"{REASONING_GYM}\w+", location):
            names.append(location)
        else:
            names.append(parse_name_and_split(location)[0] if is_on_hub(location) else None)
    return names


def _read_evaluations(run: Path) -> dict[int, dict[str, Any]]:
    """Returns the last evaluation of each step. A run that is still going may be mid-line."""
    file = run / layout.log_file("eval")
    complete_lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    rows = [json.loads(line) for line in complete_lines if line.strip()]
    return {row["step"]: row for row in rows}


def _public_metrics(
    row: Mapping[str, Any], sources: list[str | None]
) -> dict[tuple[str, str], float]:
    """Returns the overall metrics and, if there are several sources, those of the public ones."""
    labels = [OVERALL]
    if len(sources) > 1:
        labels += [name.removeprefix(REASONING_GYM) for name in sources if name]
    metrics = {}
    for key, value in row.items():
        match = _METRIC.fullmatch(key)
        if match and match["source"] in labels and isinstance(value, int | float):
            metrics[match["source"], match["name"]] = value
    return metrics
