"""Makes every check that needs no weights. `train`, `eval` and `check` all begin here."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tinsmith.agents.base import Agent
from tinsmith.agents.registry import open_agent
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.memory import MemoryEstimate
from tinsmith.core.service import ModelOpener, UnloadedModel
from tinsmith.core.weights import ModelSpec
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
from tinsmith.trainer.resume.changes import Digests, reject_changes, take_digests
from tinsmith.trainer.resume.starting_points import (
    StartingPoint,
    check_tokenizer,
    find_starting_points,
    log_imported_adapter,
    trained_roles,
)
from tinsmith.trainer.workload import evaluation_workload, training_workload

logger = logging.getLogger(__name__)

Command: TypeAlias = Literal["train", "eval", "check"]
# Takes the name of a phase, the number of rows that are done, and the number in all.
ProgressCallback: TypeAlias = Callable[[str, int, int], None]
_MeasureRow: TypeAlias = Callable[[Any], Awaitable[MeasuredRow]]

_ROWS_BETWEEN_PAUSES = 64
# These keys of `[algorithm]` act only on a ratio that is not 1.
_RATIO_KEYS = {
    "policy_loss_type",
    "eps_clip_low",
    "eps_clip_high",
    "clip_ratio_c",
    "cispo",
    "sapo",
    "dppo",
}


@dataclass(frozen=True)
class OpenedRun:
    """A run's folder that this config may write to or resume."""

    folder: RunFolder
    digests: Digests  # Of this config's data and code, for the folder to record.
    changed_keys: Sequence[str]  # The keys that differ from the stored config, as they may.


@dataclass(frozen=True)
class PreflightResult:
    """All that the checks have read and opened. The rows that are too long are still in `data`."""

    data: Splits[MeasuredRow]
    unread_columns: Splits[str]
    model: UnloadedModel
    teacher: UnloadedModel | None  # Only if the teacher has another base model.
    agent: Agent | None  # SFT has none.
    run: OpenedRun | None  # An evaluation has none, and nor has a check without a `run_dir`.
    specs: Mapping[str, ModelSpec]  # What the trained models will be, by role, where that is known.
    is_sft: bool

    def context_length(self, key: DataKey) -> int:
        """Returns the context that these rows must fit. A teacher also reads the training rows."""
        if key == "data.train" and self.is_sft:
            return self.model.training_context_length
        if key == "data.train" and self.teacher:
            return min(self.model.info.context_length, self.teacher.info.context_length)
        return self.model.info.context_length


@contextlib.asynccontextmanager
async def preflight(
    config: Config,
    open_model: ModelOpener,
    command: Command,
    *,
    progress: ProgressCallback = lambda phase, done, total: None,
    errors: ErrorCollector | None = None,
) -> AsyncIterator[PreflightResult]:
    """Checks the config, and yields what it opened to do so, which closes with the context.

    It raises all the errors that it finds together, after any `errors` that the caller has found.
    Only `train` locks the run's folder.
    """
    async with contextlib.AsyncExitStack() as stack:
        errors = ErrorCollector() if errors is None else errors
        yield await _Preflight(config, command, errors, stack).run(open_model, progress)


async def estimate_memory(
    config: Config, checked: PreflightResult, command: Command
) -> MemoryEstimate | str:
    """Returns the memory that the rows which are kept need, or why that cannot be estimated."""
    if checked.model.estimate_memory is None:
        return "the server's memory is not known"
    held_out = _kept_lengths(config, checked, "eval.data")
    if command == "eval":
        workload = evaluation_workload(config, held_out, checked.context_length("eval.data"))
    else:
        lengths = _kept_lengths(config, checked, "data.train")
        context_length = checked.context_length("data.train")
        is_resumed = bool(checked.run and checked.run.folder.resume_point.step)
        workload = training_workload(
            config, checked.specs, lengths, held_out, context_length, is_resumed=is_resumed
        )
    return await asyncio.to_thread(checked.model.estimate_memory, workload)


def _kept_lengths(config: Config, checked: PreflightResult, key: DataKey) -> list[int]:
    lengths = []
    for rows in checked.data.eval if key == "eval.data" else checked.data.train:
        filtered = filter_by_length(config, key, rows, checked.context_length(key))
        lengths += [row.length for row in filtered.kept]
    return lengths


def reject_fewer_steps(folder: RunFolder, steps: int) -> None:
    """Raises `UserError` if the run has already gone past the length that it is now given."""
    if steps < folder.resume_point.step:
        raise UserError(
            f"the run in {folder.path} is already at step {folder.resume_point.step}, past {steps}"
        )


@dataclass
class _Preflight:
    """The checks of one command. Each adds to `errors`, so that the next can still run."""

    config: Config
    command: Command
    errors: ErrorCollector
    stack: contextlib.AsyncExitStack
    # What each trained model will be, by its role, once its checkpoint has had its say.
    specs: dict[str, ModelSpec] = field(default_factory=dict)

    async def run(self, open_model: ModelOpener, progress: ProgressCallback) -> PreflightResult:
        """Makes the checks, the quick ones first, and raises all their errors together."""
        rows, unread_columns = await plugins.call(self._read_data)
        run = await self._open_run(rows)
        starting_points = await self._find_starting_points(run)
        if self.command != "eval":
            self._check_training_settings()
        agent = await self._open_agent(rows)
        # Reading a tokenizer takes seconds, so only `check` goes on once there is an error.
        if self.command != "check":
            self.errors.raise_if_any()

        model, teacher = await self._open_models(open_model)
        await self._check_starting_points(starting_points, model, teacher)
        result = None
        if model:
            with self.errors.collect():
                data = await self._measure_rows(rows, self._row_measurer(model, agent), progress)
                is_sft = self.config.method == "sft"
                result = PreflightResult(
                    data, unread_columns, model, teacher, agent, run, self.specs, is_sft
                )
                self._check_lengths(result)
        self.errors.raise_if_any()
        assert result
        if self.command != "check":  # A check shows the estimate, and may be on another machine.
            estimate = await estimate_memory(self.config, result, self.command)
            if isinstance(estimate, MemoryEstimate):
                estimate.enforce("the evaluation" if self.command == "eval" else "the run")
        return result

    def _read_data(self) -> tuple[Splits[Any], Splits[str]]:
        """Returns the good rows of each source, and the columns that its reader did not use."""
        config = self.config

        def runs_own_code(env_class: str | None) -> bool:
            return bool(config.agent) or config.environment.is_user_defined(env_class)

        read = functools.partial(
            read_source,
            sft=config.method == "sft",
            problems=self.errors,
            runs_own_code=runs_own_code,
        )
        training = [] if self.command == "eval" else list(map(read, config.data.train))
        held_out = list(map(read, config.eval.data))
        rows = Splits([source.rows for source in training], [source.rows for source in held_out])
        unread_columns = Splits(
            [source.unread_columns for source in training],
            [source.unread_columns for source in held_out],
        )
        return rows, unread_columns

    async def _open_run(self, rows: Splits[Any]) -> OpenedRun | None:
        """Opens the run's folder, and checks that this config can go on from what it holds."""
        config = self.config
        # After an error, a row may be missing, which would make the data seem changed.
        if self.command == "eval" or not config.run_dir or self.errors:
            return None
        run = None
        with self.errors.collect():
            digests = await plugins.call(take_digests, config, rows)
            folder = RunFolder(Path(config.run_dir), read_only=self.command == "check")
            self.stack.callback(folder.close)
            changed_keys = await plugins.call(reject_changes, folder, config, digests)
            await plugins.call(
                folder.fall_back_to_intact,
                trained_roles(config),
                accept_lost_rows=config.accept_changes,
            )
            run = OpenedRun(folder, digests, changed_keys)
        return run

    async def _find_starting_points(self, run: OpenedRun | None) -> list[StartingPoint]:
        config = self.config
        evaluating = self.command == "eval"
        if not (run or evaluating) and config.run_dir and is_run_folder(Path(config.run_dir)):
            return []  # A run exists but could not be opened, so what it would load is not known.
        folder = run.folder if run else None
        points: list[StartingPoint] = await plugins.call(
            find_starting_points, config, folder, self.errors, evaluating=evaluating
        )
        return points

    def _check_training_settings(self) -> None:
        """Checks the trackers, the held-out data against the training data, and the algorithm."""
        config = self.config
        with self.errors.collect():
            config.tracking.check_installed()
        check_held_out(config.data.train, config.eval.data, self.errors)
        if config.method == "rl":
            with self.errors.collect():
                check_algorithm(config.algorithm, config.rollout.max_tokens)
            _warn_if_ratio_is_always_one(config)

    async def _open_agent(self, rows: Splits[Any]) -> Agent | None:
        config = self.config
        if config.method != "rl":
            return None
        all_rows = [row for source in (*rows.train, *rows.eval) for row in source]
        skipped_training_rows = self.command == "eval" and bool(config.data.train)
        agent = None
        with self.errors.collect():
            agent_context = open_agent(
                config.agent,
                config.environment,
                all_rows,
                has_every_row=not (self.errors or skipped_training_rows),
                needs_reward=config.needs_reward,
            )
            agent = await self.stack.enter_async_context(agent_context)
        return agent

    async def _open_models(
        self, open_model: ModelOpener
    ) -> tuple[UnloadedModel | None, UnloadedModel | None]:
        """Returns the base model and any separate teacher, with None for one that cannot open."""
        config = self.config
        model = None
        teacher = None
        with self.errors.collect():
            model = await self.stack.enter_async_context(open_model(config.model))
        if self.command != "eval" and config.has_separate_teacher:
            assert config.teacher.model is not None
            with self.errors.collect():
                teacher = await self.stack.enter_async_context(open_model(config.teacher.model))
        if model and teacher:
            with self.errors.collect():
                check_same_vocabulary(model, teacher)
        return model, teacher

    async def _check_starting_points(
        self,
        points: Sequence[StartingPoint],
        model: UnloadedModel | None,
        teacher: UnloadedModel | None,
    ) -> None:
        for point in points:
            is_on_teacher = point.role == "teacher" and self.config.has_separate_teacher
            base_model = teacher if is_on_teacher else model
            if base_model:
                with self.errors.collect():
                    spec = await base_model.check_checkpoint(point.checkpoint, point.spec)
                    await plugins.call(check_tokenizer, point, base_model.tokenizer)
                    if spec:
                        self.specs[point.role] = spec
                        log_imported_adapter(point.checkpoint, spec)

    def _row_measurer(self, model: UnloadedModel, agent: Agent | None) -> _MeasureRow:
        """Returns the function that renders and measures one row.

        If the agent could not be opened, a prompt is measured as it stands.
        """
        if self.config.method == "sft":
            return functools.partial(measure_example, config=self.config, model=model)
        prompt_builder = PromptBuilder(model.tokenizer, self.config.rollout.chat_template_kwargs)
        if agent:
            agent.check_template(prompt_builder)
        return functools.partial(
            measure_prompt,
            agent=agent,
            prompt_builder=prompt_builder,
            context_length=model.info.context_length,
            keep_text=self.command == "check",
        )

    async def _measure_rows(
        self, rows: Splits[Any], measure: _MeasureRow, progress: ProgressCallback
    ) -> Splits[MeasuredRow]:
        total = sum(map(len, (*rows.train, *rows.eval)))
        done = 0

        async def measure_source(source: Sequence[Any]) -> list[MeasuredRow]:
            nonlocal done
            measured = []
            for row in source:
                if done % _ROWS_BETWEEN_PAUSES == 0:
                    progress("tokenising", done, total)
                    await asyncio.sleep(0)  # This lets Ctrl-C cancel the task.
                with self.errors.collect():
                    measured.append(await measure(row))
                done += 1
            return measured

        training = [await measure_source(source) for source in rows.train]
        held_out = [await measure_source(source) for source in rows.eval]
        return Splits(training, held_out)

    def _check_lengths(self, result: PreflightResult) -> None:
        """Checks that every source keeps a row, and that the run is not already past its end."""
        training_row_count = self._count_kept_rows(result, "data.train", result.data.train)
        self._count_kept_rows(result, "eval.data", result.data.eval)
        if result.run and not self.errors:
            reject_fewer_steps(result.run.folder, count_steps(self.config, training_row_count))

    def _count_kept_rows(
        self, result: PreflightResult, key: DataKey, sources: Sequence[Sequence[MeasuredRow]]
    ) -> int:
        """Returns how many rows fit, and records an error for each source of which none does."""
        count = 0
        for rows in sources:
            if rows:  # A source is empty only if its rows' errors have been recorded.
                with self.errors.collect():
                    filtered = filter_by_length(self.config, key, rows, result.context_length(key))
                    count += len(filtered.kept)
        return count


def _warn_if_ratio_is_always_one(config: Config) -> None:
    """Warns of clipping settings in a run that makes a single update on each fresh batch."""
    algorithm = config.algorithm
    has_minibatches = (algorithm.policy_mini_batch_size or config.batch_size) < config.batch_size
    has_several_updates = has_minibatches or algorithm.update_epochs_per_batch > 1
    if config.max_staleness or has_several_updates or algorithm.has_custom_loss:
        return
    changed_keys = algorithm.model_dump(include=_RATIO_KEYS, exclude_defaults=True)
    if changed_keys:
        logger.warning(
            "algorithm.%s changes nothing: with one update on each fresh batch, the ratio is 1. "
            "It acts with max_staleness, update_epochs_per_batch, "
            "or a policy_mini_batch_size below batch_size.",
            " and ".join(changed_keys),
        )


def check_same_vocabulary(student: UnloadedModel, teacher: UnloadedModel) -> None:
    """Raises `UserError` unless every token id of the student's means the same to the teacher.

    The teacher may know more tokens, since it only scores the student's.
    """
    # Decoding each id would take seconds. So only those whose pieces differ are decoded.
    student_entries = student.tokenizer.vocabulary().items()
    teacher_entries = teacher.tokenizer.vocabulary().items()
    differing_ids = sorted(token for _, token in student_entries - teacher_entries)
    for token in differing_ids:
        if token >= student.info.vocab_size:
            break
        text = student.tokenizer.token_bytes(token)
        if text and text != teacher.tokenizer.token_bytes(token):
            raise UserError(
                f"teacher.model: {teacher.info.name} has another tokenizer than "
                f"{student.info.name} (see token {token}), so it cannot score its tokens. "
                "Choose a teacher of the same family"
            )
