"""Grades given replies as a run would grade the model's own."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinsmith.agents.base import Agent
from tinsmith.chat.detokenize import decode_tokens, encode_continuation
from tinsmith.chat.reply_parser import END_THINK, THINK
from tinsmith.core.error_collector import ErrorCollector, check_each
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.core.sampling import Sample, SamplingParams
from tinsmith.core.service import UnloadedModel
from tinsmith.core.training import Array
from tinsmith.data.conversations.content import message_text
from tinsmith.data.conversations.messages import MessageReader, is_message
from tinsmith.data.record import Record
from tinsmith.data.sources import DataSource
from tinsmith.rollout.episode import run_text_episode
from tinsmith.rollout.groups import RolloutRunner
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.trajectory import Group
from tinsmith.store.run_folder.state import RewardRecord
from tinsmith.system.tasks import gather_or_cancel
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.preflight import Progress
from tinsmith.trainer.rewards import record_rewards, score_ungraded

_PROMPT_END_TOKENS = 8  # enough to hold a thinking opener and the white space after it


@dataclass(frozen=True)
class Grade:
    """A reply's reward, which is None if a run would leave the attempt out. `cause` says what failed, if anything."""

    reply: str
    reward: float | None
    cause: str = ""


class _GivenReply:
    """Stands in for the model's weights, and "samples" one text."""

    def __init__(self, text: str, prompt_builder: PromptBuilder) -> None:
        self._text = text
        self._prompt_builder = prompt_builder

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        end_of_turn = (
            params.stop_tokens[-1] if params.stop_tokens else 0
        )  # the recorder drops it, whichever it is
        tokens = [
            *encode_continuation(self._prompt_builder.tokenizer, self._continuation(prompt)),
            end_of_turn,
        ]
        zeros = np.zeros(len(tokens), np.float32)
        return Sample(np.array(tokens, np.int64), zeros, "stop", zeros.astype(np.int64))

    async def score(self, tokens: Array, last_n: int) -> Array:
        raise UserError("a check loads no weights, so it cannot score tokens")

    def _continuation(self, prompt: Array) -> str:
        """Where the prompt has opened the reasoning, a reply that has none is taken as the answer that follows it."""
        prompt_end = decode_tokens(
            self._prompt_builder.tokenizer, prompt[-_PROMPT_END_TOKENS:].tolist()
        )
        if not self._prompt_builder.template.reasoning_prefill(prompt_end):
            return self._text
        if self._text.lstrip().startswith(THINK):
            return self._text.lstrip().removeprefix(THINK)
        return self._text if END_THINK in self._text else f"{END_THINK}\n\n{self._text}"


async def grade_replies(
    config: Config,
    model: UnloadedModel,
    agent: Agent,
    replies: Sequence[tuple[Row, str]],
    progress: Progress,
) -> list[Grade]:
    """Each reply is an episode's first turn, and the episode ends after it."""
    settings = config.rollout.model_copy(update={"n_samples_per_prompt": 1})
    first_turn = functools.partial(run_text_episode, agent.environments, max_turns=1)
    prompt_builder = PromptBuilder(model.tokenizer, settings.chat_template_kwargs)
    rollouts = RolloutRunner(
        settings,
        first_turn,
        model.tokenizer,
        model.info.context_length,
        _GivenReply("", prompt_builder),
    )
    groups: dict[int, Group] = {}

    async def grade(number: int) -> None:
        row, reply = replies[number]
        groups[number] = await rollouts.group(
            row, _GivenReply(reply, prompt_builder), (config.seed, number)
        )

    await for_each(
        range(len(replies)), grade, settings.concurrency, functools.partial(progress, "grading")
    )
    record = record_rewards(RewardRecord(), groups.values())
    return [
        _grade_of(reply, score_ungraded(groups[number], record))
        for number, (_, reply) in enumerate(replies)
    ]


def _grade_of(reply: str, group: Group) -> Grade:
    reward = group.trajectories[0].reward if group.trajectories else None
    return Grade(reply, reward, group.failures[0].cause if group.failures else "")


async def for_each(
    numbers: Sequence[int],
    work: Callable[[int], Awaitable[None]],
    concurrency: int,
    count: Callable[[int, int], None],
) -> None:
    """Does the work for each number, with a bound on how many run at once. `count` takes those done and the total."""
    waiting = iter(numbers)
    done = 0

    async def worker() -> None:
        nonlocal done
        for number in waiting:
            await work(number)
            done += 1
            count(done, len(numbers))

    count(0, len(numbers))
    await gather_or_cancel(worker() for _ in range(min(concurrency, len(numbers))))


def refuse_ungraded(config: Config, agent: Agent | None, rows: Sequence[Row]) -> None:
    """Raises `UserError` if this run has nothing that could grade a text."""
    if agent is None:
        raise UserError('a reply cannot be graded when method is "sft", which has no reward')
    if not agent.uses_environment:
        raise UserError(
            "a reply cannot be graded, "
            f"since the {config.agent['name']} agent grades a whole episode"
        )
    if config.environment.reward == "none" and not any(row.env_class for row in rows):
        raise UserError('a reply cannot be graded, since environment.reward is "none"')


def column_replies(source: DataSource, rows: Sequence[Row], column: str) -> list[str]:
    """Returns each row's cell. The source is read again, because a row does not keep its columns as they were."""
    records = {
        each.origin: replace(each, fields={**each.fields, **each.ignored})
        for each in source.records(ErrorCollector())
    }
    if not any(record.columns(column) for record in records.values()):
        records[rows[0].origin].require(column)
    reader = MessageReader(source, sft=False)
    return check_each(rows, lambda row: _reply_of(records[row.origin], column, reader))


def _reply_of(record: Record, column: str, reader: MessageReader) -> str:
    """An empty cell is an empty reply. A list of messages stands for its last one, which must be the assistant's."""
    key = record.find(column)
    if key is None:
        return ""
    value = record.fields[key]
    if isinstance(value, list | tuple) and not any(map(is_message, value)):
        raise record.error(
            f"{key!r} should be one reply, as text or as messages, not {value!r:.80}"
        )
    last = reader.turn(record, key, "assistant")[-1]
    if last["role"] != "assistant":
        raise record.error(f"the messages of {key!r} do not end in a reply of the assistant's")
    return message_text(last)
