"""Every check that comes before a model's weights load. `train`, `eval` and `check` all begin here."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tinsmith.agents.base import Agent
from tinsmith.agents.registry import open_agent
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.service import ModelOpener, UnloadedModel
from tinsmith.data.held_out import check_held_out
from tinsmith.data.loading import read_source
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.store.run_folder.layout import is_run_folder
from tinsmith.system import plugins
from tinsmith.trainer.algorithms.update import check_algorithm
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.lengths import (
    DataKey,
    MeasuredRow,
    filter_by_length,
    measure_example,
    measure_prompt,
)
from tinsmith.trainer.data.stream import Splits, count_steps
from tinsmith.trainer.resume.changes import Digests, refuse_changes, take_digests
from tinsmith.trainer.resume.starting_points import (
    StartingPoint,
    find_starting_points,
    learner_roles,
)

logger = logging.getLogger(__name__)

Command: TypeAlias = Literal["train", "eval", "check"]
Progress: TypeAlias = Callable[
    [str, int, int], None
]  # takes the phase, the rows done and the rows in all
_Measure: TypeAlias = Callable[[Any], Awaitable[MeasuredRow]]

_ROWS_BETWEEN_PAUSES = 64


@dataclass(frozen=True)
class RunState:
    """A run's folder, the digests that it is to record, and the keys that differ from its config and may."""

    folder: RunFolder
    digests: Digests
    changed: Sequence[str]


@dataclass(frozen=True)
class PreflightResult:
    """What has passed the checks. The rows that are too long are still in `data`."""

    data: Splits[MeasuredRow]
    unread_columns: Splits[str]
    model: UnloadedModel
    teacher: UnloadedModel | None  # if it is another base model
    agent: Agent | None  # SFT has none
    run: RunState | None  # an evaluation has none, nor has a check without a `run_dir`

    def context_length(self, key: DataKey) -> int:
        """Returns the context that these rows must fit. A teacher scores the training rows."""
        if key == "data.train" and self.teacher:
            return min(self.model.info.context_length, self.teacher.info.context_length)
        return self.model.info.context_length


@contextlib.asynccontextmanager
async def preflight(
    config: Config,
    open_model: ModelOpener,
    command: Command,
    *,
    progress: Progress = lambda phase, done, total: None,
    problems: ErrorCollector | None = None,
) -> AsyncIterator[PreflightResult]:
    """Raises all the problems that it finds together, after any `problems` that the caller has found.

    Only `train` locks the run's folder. Reading a tokenizer takes seconds, so only `check` goes on to that once it
    has found a problem.
    """
    problems = ErrorCollector() if problems is None else problems
    async with contextlib.AsyncExitStack() as stack:
        rows, unread_columns = await plugins.call(_read_data, config, command, problems)
        run = None
        if (
            command != "eval" and config.run_dir and not problems
        ):  # with a row missing, the data would seem changed
            with problems.collect():
                run = await _open_run(config, rows, stack, read_only=command == "check")
        points: list[StartingPoint] = []
        if run or command == "eval" or not (config.run_dir and is_run_folder(Path(config.run_dir))):
            folder = run.folder if run else None
            points = await plugins.call(
                find_starting_points, config, folder, problems, evaluating=command == "eval"
            )
        if command != "eval":
            _check_settings(config, problems)
        agent = None
        if config.method == "rl":
            with problems.collect():
                agent = await _open_agent(config, rows, command, stack, problems)
        if command != "check":
            problems.raise_if_any()

        model = teacher = None
        with problems.collect():
            model = await stack.enter_async_context(open_model(config.model))
        if command != "eval" and config.teacher.model not in (None, config.model):
            with problems.collect():
                teacher = await stack.enter_async_context(open_model(config.teacher.model))
        if model and teacher:
            with problems.collect():
                _check_vocabularies(model, teacher)
        for point in points:
            base = (
                teacher
                if point.role == "teacher" and config.teacher.model not in (None, config.model)
                else model
            )
            if base:
                with problems.collect():
                    await base.check_checkpoint(point.weights, point.spec)
        checked = None
        if model:
            with problems.collect():
                data = await _measure_data(
                    rows, _measurer(config, command, model, agent), progress, problems
                )
                checked = PreflightResult(data, unread_columns, model, teacher, agent, run)
                _check_lengths(config, checked, problems)
        problems.raise_if_any()
        assert checked
        yield checked


def refuse_fewer_steps(folder: RunFolder, steps: int) -> None:
    if steps < folder.saved.step:
        raise UserError(
            f"the run in {folder.path} is already at step {folder.saved.step}, past {steps}"
        )


def _read_data(
    config: Config, command: Command, problems: ErrorCollector
) -> tuple[Splits[Any], Splits[str]]:
    """Returns the good rows of each source, and the columns that its reader did not use."""

    def runs_own_code(env_class: str | None) -> bool:
        return bool(config.agent) or config.environment.is_user_defined(env_class)

    read = functools.partial(
        read_source, sft=config.method == "sft", problems=problems, runs_own_code=runs_own_code
    )
    training = [read(source) for source in config.data.train if command != "eval"]
    held_out = [read(source) for source in config.eval.data]
    rows = Splits([each.rows for each in training], [each.rows for each in held_out])
    return rows, Splits(
        [each.unread_columns for each in training], [each.unread_columns for each in held_out]
    )


async def _open_run(
    config: Config, rows: Splits[Any], stack: contextlib.AsyncExitStack, *, read_only: bool
) -> RunState:
    assert config.run_dir
    digests = await plugins.call(take_digests, config, rows)
    folder = stack.enter_context(
        contextlib.closing(RunFolder(Path(config.run_dir), read_only=read_only))
    )
    changed = await plugins.call(refuse_changes, folder, config, digests)
    await plugins.call(
        folder.fall_back_to_intact, learner_roles(config), accept_lost_rows=config.accept_changes
    )
    return RunState(folder, digests, changed)


def _check_settings(config: Config, problems: ErrorCollector) -> None:
    """Checks what the config names, apart from the data, the environment, the models and the checkpoints."""
    with problems.collect():
        config.tracking.check()
    check_held_out(config.data.train, config.eval.data, problems)
    if config.method == "rl":
        with problems.collect():
            check_algorithm(config.algorithm, config.rollout.max_tokens)
        _warn_of_idle_bounds(config)


def _warn_of_idle_bounds(config: Config) -> None:
    algorithm = config.algorithm
    minibatches = (algorithm.policy_mini_batch_size or config.batch_size) < config.batch_size
    if (
        config.max_staleness
        or minibatches
        or algorithm.update_epochs_per_batch > 1
        or algorithm.own_loss
    ):
        return
    bounds = {
        "policy_loss_type",
        "eps_clip_low",
        "eps_clip_high",
        "clip_ratio_c",
        "cispo",
        "sapo",
        "dppo",
    }
    given = algorithm.model_dump(include=bounds, exclude_defaults=True)
    if given:
        logger.warning(
            "algorithm.%s changes nothing: with one update on each fresh batch, the ratio is 1. "
            "It acts with "
            "max_staleness, update_epochs_per_batch, or a policy_mini_batch_size below batch_size.",
            " and ".join(given),
        )


async def _open_agent(
    config: Config,
    rows: Splits[Any],
    command: Command,
    stack: contextlib.AsyncExitStack,
    problems: ErrorCollector,
) -> Agent:
    every_row = [row for source in (*rows.train, *rows.eval) for row in source]
    has_every_row = not problems and (command != "eval" or not config.data.train)
    opening = open_agent(
        config.agent,
        config.environment,
        every_row,
        whole=has_every_row,
        needs_reward=config.needs_reward,
    )
    return await stack.enter_async_context(opening)


def _check_vocabularies(student: UnloadedModel, teacher: UnloadedModel) -> None:
    """The teacher may know more tokens, as it only scores the student's. Their ids must mean the same."""
    for token in range(0, student.info.vocab_size, 7):
        spelling = student.tokenizer.token_bytes(token)
        if spelling and spelling != teacher.tokenizer.token_bytes(token):
            raise UserError(
                f"teacher.model: {teacher.info.name} has another tokenizer than "
                f"{student.info.name} (see token "
                f"{token}), so it cannot score its tokens. Choose a teacher of the same family"
            )


def _measurer(
    config: Config, command: Command, model: UnloadedModel, agent: Agent | None
) -> _Measure:
    """Returns the function that renders a row. If the agent could not be made, a prompt is taken as it stands."""
    if config.method == "sft":
        return functools.partial(measure_example, config=config, model=model)
    prompt_builder = PromptBuilder(model.tokenizer, config.rollout.chat_template_kwargs)
    if agent:
        agent.check_template(prompt_builder)
    return functools.partial(
        measure_prompt,
        agent=agent,
        prompt_builder=prompt_builder,
        context_length=model.info.context_length,
        keep_text=command == "check",
    )


async def _measure_data(
    rows: Splits[Any], measure: _Measure, progress: Progress, problems: ErrorCollector
) -> Splits[MeasuredRow]:
    total = sum(map(len, (*rows.train, *rows.eval)))
    done = 0

    async def measure_source(source: Sequence[Any]) -> list[MeasuredRow]:
        nonlocal done
        measured = []
        for row in source:
            if done % _ROWS_BETWEEN_PAUSES == 0:
                progress("tokenising", done, total)
                await asyncio.sleep(0)  # lets Ctrl-C in
            with problems.collect():
                measured.append(await measure(row))
            done += 1
        return measured

    return Splits(
        [await measure_source(each) for each in rows.train],
        [await measure_source(each) for each in rows.eval],
    )


def _check_lengths(config: Config, checked: PreflightResult, problems: ErrorCollector) -> None:
    sources: dict[DataKey, Sequence[Sequence[MeasuredRow]]] = {
        "data.train": checked.data.train,
        "eval.data": checked.data.eval,
    }
    training_rows = 0
    for key, its_sources in sources.items():
        for rows in filter(
            None, its_sources
        ):  # a source is empty only if its rows' problems are recorded
            with problems.collect():
                kept = filter_by_length(config, key, rows, checked.context_length(key)).kept
                training_rows += len(kept) if key == "data.train" else 0
    if checked.run and not problems:
        refuse_fewer_steps(checked.run.folder, count_steps(config, training_rows))
