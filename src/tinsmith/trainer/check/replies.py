"""Grades replies that the user supplies, as a run would grade the model's own."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinsmith.agents.base import Agent
from tinsmith.chat.detokenize import decode_tokens, encode_continuation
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
from tinsmith.trainer.preflight import ProgressCallback
from tinsmith.trainer.rewards import record_rewards, score_ungraded

_PROMPT_END_TOKENS = 32  # Enough to hold an opening `<think>` and the white space after it.


@dataclass(frozen=True)
class Grade:
    """What a run would make of one reply."""

    origin: str  # Where the reply's row comes from.
    reply: str
    reward: float | None  # None if a run would leave the attempt out.
    cause: str = ""  # What went wrong in grading, if anything.


class _FixedReplySampler:
    """A `SamplingClient` with no weights, whose every sample is the same text."""

    def __init__(self, reply: str, prompt_builder: PromptBuilder) -> None:
        self._reply = reply
        self._prompt_builder = prompt_builder

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        tokens = encode_continuation(self._prompt_builder.tokenizer, self._continuation(prompt))
        # The recorder drops the end of turn, whichever token it is.
        end_of_turn = params.stop_tokens[-1] if params.stop_tokens else 0
        ids = np.array([*tokens, end_of_turn], np.int64)
        logprobs = np.zeros(len(ids), np.float32)
        versions = np.zeros(len(ids), np.int64)
        return Sample(ids, logprobs, "stop", versions)

    async def score(self, tokens: Array, last_n: int) -> Array:
        raise UserError("a check loads no weights, so it cannot score tokens")

    def _continuation(self, prompt: Array) -> str:
        """Returns the reply as it follows this prompt, which may have opened the reasoning.

        In that case, a reply with no reasoning of its own is taken as the answer that follows it.
        """
        prompt_end = decode_tokens(
            self._prompt_builder.tokenizer, prompt[-_PROMPT_END_TOKENS:].tolist()
        )
        template = self._prompt_builder.template
        opener = template.reasoning_prefill(prompt_end).strip()
        if not opener:
            return self._reply
        if self._reply.lstrip().startswith(opener):
            return self._reply.lstrip().removeprefix(opener)
        closer = template.end_of_reasoning().lstrip()
        return self._reply if closer.strip() in self._reply else closer + self._reply


async def grade_replies(
    config: Config,
    model: UnloadedModel,
    agent: Agent,
    replies: Sequence[tuple[Row, str]],
    progress: ProgressCallback,
) -> list[Grade]:
    """Grades each reply as the first turn of an episode on its row, which then ends."""
    settings = config.rollout.model_copy(update={"n_samples_per_prompt": 1})
    first_turn_only = functools.partial(run_text_episode, agent.environments, max_turns=1)
    prompt_builder = PromptBuilder(model.tokenizer, settings.chat_template_kwargs)
    base = _FixedReplySampler("", prompt_builder)
    runner = RolloutRunner(
        settings, first_turn_only, model.tokenizer, model.info.context_length, base
    )
    groups: dict[int, Group] = {}

    async def roll_out(index: int) -> None:
        row, reply = replies[index]
        sampler = _FixedReplySampler(reply, prompt_builder)
        groups[index] = await runner.group(row, sampler, (config.seed, index))

    report_progress = functools.partial(progress, "grading")
    await run_concurrently(range(len(replies)), roll_out, settings.concurrency, report_progress)
    record = record_rewards(RewardRecord(), groups.values())
    grades = []
    for index, (row, reply) in enumerate(replies):
        group = score_ungraded(groups[index], record)
        reward = group.trajectories[0].reward if group.trajectories else None
        cause = group.failures[0].cause if group.failures else ""
        grades.append(Grade(row.origin, reply, reward, cause))
    return grades


async def run_concurrently(
    indices: Sequence[int],
    work: Callable[[int], Awaitable[None]],
    concurrency: int,
    report_progress: Callable[[int, int], None],
) -> None:
    """Does the work for each index, at most `concurrency` at once.

    `report_progress` takes the number that are done and the number in all.
    """
    remaining = iter(indices)
    done = 0

    async def worker() -> None:
        nonlocal done
        for index in remaining:
            await work(index)
            done += 1
            report_progress(done, len(indices))

    report_progress(0, len(indices))
    await gather_or_cancel(worker() for _ in range(min(concurrency, len(indices))))


def require_grader(config: Config, agent: Agent | None, rows: Sequence[Row]) -> Agent:
    """Returns the agent, or raises `UserError` if this run has nothing that could grade a text."""
    if agent is None:
        raise UserError('a reply cannot be graded when method is "sft", which has no reward')
    if not agent.uses_environment:
        raise UserError(
            "a reply cannot be graded, "
            f"since the {config.agent['name']} agent grades a whole episode"
        )
    if config.environment.reward == "none" and not any(row.env_class for row in rows):
        raise UserError('a reply cannot be graded, since environment.reward is "none"')
    return agent


def read_reply_column(source: DataSource, rows: Sequence[Row], column: str) -> list[str]:
    """Returns the reply that each row has in this column.

    The source is read again, because a row does not keep its columns as they were written.
    """
    records = {
        record.origin: replace(record, fields={**record.fields, **record.ignored})
        for record in source.records(ErrorCollector())
    }
    if not any(record.columns(column) for record in records.values()):
        records[rows[0].origin].require(column)  # This raises, and lists the columns.
    reader = MessageReader(source, sft=False)
    return check_each(rows, lambda row: _read_reply(records[row.origin], column, reader))


def _read_reply(record: Record, column: str, reader: MessageReader) -> str:
    """Returns the text of one cell. An empty cell is an empty reply.

    A list of messages stands for its last one, which must be the assistant's.
    """
    key = record.find(column)
    if key is None:
        return ""
    value = record.fields[key]
    if isinstance(value, list | tuple) and not any(map(is_message, value)):
        raise record.error(
            f"{key!r} should be one reply, as text or as messages, not {value!r:.80}"
        )
    last_message = reader.read_messages_or_text(record, key, "assistant")[-1]
    if last_message["role"] != "assistant":
        raise record.error(f"the messages of {key!r} do not end in a reply of the assistant's")
    return message_text(last_message)
