"""One episode of the `tools` agent: replies and tool calls, up to an answer or a limit.

When the context fills, the model may write a summary and go on from that.
"""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from tinsmith.agents.time_budget import ToolTimeBudget
from tinsmith.agents.tools.tool import (
    Toolbox,
    ToolContext,
    as_text,
    call_metrics,
    calls_in,
    truncate_middle,
)
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.length_check import TooLongError, max_unchecked_bytes
from tinsmith.core.rows import Messages
from tinsmith.core.settings import Settings
from tinsmith.envs.base import Episode, add_instruction, message_text
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.rollout.episode import text_to_grade
from tinsmith.rollout.recorder import OutOfContextError, Recorder, Reply

_SUMMARY_REQUEST = {
    "role": "user",
    "content": "The context is nearly full. Call no tool. "
    "Write down what you have found and what is left to do.",
}
_RESUME_PREFIX = "You have begun already. Go on from your notes:\n"
_MIN_OBSERVATION_CHARS = 32


class ToolLoopSettings(Settings):
    """The limits on one episode of the `tools` agent."""

    max_turns: PositiveInt = 10
    """Replies in an episode, not counting summaries."""
    max_sampled_tokens: PositiveInt | None = None
    """Tokens that the model may write in an episode, summaries included. `rollout.max_tokens`
    bounds one turn."""
    max_tool_seconds: PositiveFloat | None = None
    """Seconds that an episode may spend in tools, apart from the sandbox's queue. Unset, half
    of what set-up leaves of `rollout.timeout`."""
    summarize: bool = False
    """Writes a summary when the context fills, and goes on from it."""


class ToolLoop:
    """Runs one episode. `transcript` has every message, with those that summaries replaced."""

    def __init__(
        self,
        settings: ToolLoopSettings,
        toolbox: Toolbox,
        context: ToolContext,
        episode: Episode,
        policy: Recorder,
    ) -> None:
        self._settings = settings
        self._toolbox = toolbox
        self._context = context
        self._episode = episode
        self._policy = policy
        self._history: list[Mapping[str, Any]] = list(episode.prompt)  # what the model sees
        self.transcript = list(self._history)
        self.out_of_context = False
        self._answered = False
        self._max_turn_tokens = policy.params.max_tokens or policy.max_context
        self._tokens_left = settings.max_sampled_tokens or math.inf
        self._time_budget = ToolTimeBudget(policy.attempt, settings.max_tool_seconds)
        self._summary = ""
        self._num_summaries = 0
        self._max_summary_tokens = 0  # 0 means that no summaries are written.

    @property
    def metrics(self) -> dict[str, float]:
        metrics = call_metrics(self._context)
        if self._settings.summarize:
            metrics["summaries"] = float(self._num_summaries)
        metrics["hit_limit"] = float(not self._answered)
        return metrics

    async def run(self) -> None:
        """Takes turns until the environment is done, or a limit is reached.

        At a limit, the answer is what the last reply says beside its reasoning and its calls.
        """
        if self._settings.summarize:
            # The limit follows from what the prompt leaves free, so that no summary fills the
            # context enough to call for the next.
            free_tokens = await self._tokens_free_for_summary(self._resumed_history())
            self._max_summary_tokens = min(self._max_turn_tokens, free_tokens // 4)
        fallback_answer = None
        for turn in range(self._settings.max_turns):
            reply = await self._next_reply(is_first=turn == 0)
            if reply is None:
                break
            self._append([reply.message])
            # A reply without calls is an answer. One with calls has one only if a tool sets it.
            if calls_in(reply.parts):
                answer = await self._run_tools(reply)
            else:
                answer = text_to_grade(reply, self._episode)
            fallback_answer = reply.content if answer is None else None
            if answer is not None and await self._submit(answer):
                self._answered = True
                break
        await self._policy.attempt.enter_grading()
        if fallback_answer is not None:
            await self._submit(fallback_answer)

    async def _next_reply(self, *, is_first: bool) -> Reply | None:
        """Samples a reply, after a summary if one is due. Returns None at a limit."""
        try:
            may_summarize = self._max_summary_tokens > 0 and not is_first
            if may_summarize and not self._is_budget_spent() and await self._is_context_full():
                await self._summarize()
            if self._is_budget_spent():
                return None
            return await self._sample(self._history, self._max_turn_tokens)
        except OutOfContextError:
            if is_first:
                raise
            self.out_of_context = True
            return None

    def _is_budget_spent(self) -> bool:
        return self._tokens_left <= 0 or self._time_budget.spent

    async def _sample(self, messages: Messages, max_tokens: int) -> Reply:
        policy = self._policy
        prompt = await policy.prompt(messages, self._toolbox.schemas)
        max_tokens = int(min(max_tokens, self._tokens_left))
        reply = await policy.sample(prompt, policy.next_seed(), max_tokens=max_tokens)
        policy.record(reply)
        self._tokens_left -= len(reply.turn.tokens)
        return reply

    async def _run_tools(self, reply: Reply) -> str | None:
        """Runs the reply's calls, and returns the answer if a tool has set one."""
        async with self._time_budget.spending():
            # The calls go one at a time, so that the results before a time-out are kept.
            for call in calls_in(reply.parts):
                self._append(await self._toolbox.run_calls([call], self._context))
        answer = self._context.answer
        self._context.answer = None
        return None if answer is None else as_text(answer)

    async def _submit(self, answer: str) -> bool:
        """Gives the environment the answer, and returns whether that ended the episode.

        An environment of several turns may respond with more messages instead.
        """
        if self._episode.turns + 1 >= self._episode.max_turns:
            await self._policy.attempt.enter_grading()
        step = await self._episode.step(answer)
        self._policy.add_reward(step.reward)
        self._append(step.observations)
        return step.done

    def _append(self, messages: Messages) -> None:
        self._history += messages
        self.transcript += messages

    def _resumed_history(self) -> list[Mapping[str, Any]]:
        """Returns the episode's prompt with the latest summary at its end."""
        return list(add_instruction(self._episode.prompt, _RESUME_PREFIX + self._summary, ""))

    def _with_summary_request(self, history: Messages) -> Messages:
        """Returns the history and the request, which may have to be part of the last message.

        Mistral's templates take no user's message after another, or after a tool's result.
        """
        *earlier, last = history
        needs_reply = self._policy.prompt_builder.template.info.needs_reply_before_user
        if not needs_reply or last["role"] == "assistant":
            return [*history, _SUMMARY_REQUEST]
        text = f"{message_text(last)}\n\n{_SUMMARY_REQUEST['content']}"
        return [*earlier, {**last, "content": text}]

    async def _tokens_free_for_summary(self, history: Messages) -> int:
        """Returns how many tokens of the context a summary of this history could have."""
        max_context = self._policy.max_context
        try:
            messages = self._with_summary_request(history)
            prompt = await self._policy.build_prompt(messages, self._toolbox.schemas)
        except TooLongError:
            return 0
        return max_context - len(prompt.tokens)

    async def _is_context_full(self) -> bool:
        """Returns whether one more turn could leave too few tokens for a summary."""
        return await self._tokens_free_for_summary(self._history) < 2 * self._max_summary_tokens

    async def _summarize(self) -> None:
        """Has the model write a summary, and replaces the history by the prompt and that."""
        history = await self._history_that_fits_summary()
        summary = ""
        with contextlib.suppress(OutOfContextError):
            messages = self._with_summary_request(history)
            reply = await self._sample(messages, self._max_summary_tokens)
            self.transcript += [_SUMMARY_REQUEST, reply.message]
            summary = "" if calls_in(reply.parts) else reply.content.strip()
        self._summary = summary or await asyncio.to_thread(self._fallback_summary)
        self._num_summaries += 1
        self._history = self._resumed_history()
        self.transcript += self._history

    async def _history_that_fits_summary(self) -> Messages:
        """Returns the history, with the newest tool results cut until a summary fits after it."""
        history = self._history
        last_reply = max(i for i, message in enumerate(history) if message["role"] == "assistant")
        seen = history[: last_reply + 1]
        unseen = history[last_reply + 1 :]
        lengths = [len(message["content"]) for message in unseen if message["role"] == "tool"]
        max_chars = max(lengths, default=0) * 3 // 4
        while max_chars >= _MIN_OBSERVATION_CHARS:
            if await self._tokens_free_for_summary(history) >= self._max_summary_tokens:
                break
            history = [*seen, *(_truncate_tool_result(message, max_chars) for message in unseen)]
            max_chars = max_chars * 3 // 4
        return history

    def _fallback_summary(self) -> str:
        """Returns a stand-in for a summary that the model did not write.

        The stand-in is the end of the last summary and of what has followed, without the reasoning.
        """
        texts = [self._summary]
        for message in self._history[len(self._episode.prompt) :]:
            text = message_text(message)
            texts.append(strip_reasoning(text) if message["role"] == "assistant" else text)
        tokenizer = self._policy.prompt_builder.tokenizer
        ending = "\n".join(texts)[-max_unchecked_bytes(self._max_summary_tokens) :]
        tokens = tokenizer.encode(ending)[-self._max_summary_tokens :]
        return decode_tokens(tokenizer, tokens).strip()


def _truncate_tool_result(message: Mapping[str, Any], max_chars: int) -> Mapping[str, Any]:
    if message["role"] != "tool":
        return message
    return {**message, "content": truncate_middle(message["content"], max_chars)}
