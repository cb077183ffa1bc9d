"""One episode of the tool-using agent: turns and tool calls up to an answer or a limit, with summaries on the way."""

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
    shortened,
)
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.length_check import TooLongError, max_unchecked_bytes
from tinsmith.core.rows import Messages
from tinsmith.core.settings import Settings
from tinsmith.envs.base import Episode, add_instruction, message_text
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.rollout.recorder import OutOfContextError, Recorder, Reply

_REQUEST = {
    "role": "user",
    "content": "The context is nearly full. Call no tool. "
    "Write down what you have found and what is left to do.",
}
_RESUMPTION = "You have begun already. Go on from your notes:\n"
_SHORTEST_OBSERVATION = 32  # characters


class LoopSettings(Settings):
    max_turns: PositiveInt = 10
    """Replies in an episode, not counting summaries."""
    max_sampled_tokens: PositiveInt | None = None
    """Tokens that the model may write in an episode, summaries included. `rollout.max_tokens` bounds one turn."""
    max_tool_seconds: PositiveFloat | None = None
    """Seconds that an episode may spend in tools, apart from the sandbox's queue. Unset, half of what set-up leaves
    of `rollout.timeout`."""
    summarize: bool = False
    """Writes a summary when the context fills, and goes on from it."""


class ToolLoop:
    def __init__(
        self,
        settings: LoopSettings,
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
        self.transcript = list(self._history)  # and all that summaries have replaced
        self._turn_tokens = policy.params.max_tokens or policy.max_context
        self._tokens_left = settings.max_sampled_tokens or math.inf
        self._time = ToolTimeBudget(policy.attempt, settings.max_tool_seconds)
        self._notes = ""
        self._summaries = self._summary_tokens = 0
        self._answered = self.out_of_context = False

    @property
    def metrics(self) -> dict[str, float]:
        summaries = {"summaries": float(self._summaries)} if self._settings.summarize else {}
        return call_metrics(self._context) | summaries | {"hit_limit": float(not self._answered)}

    async def run(self) -> None:
        """At a limit, what the last reply says beside its reasoning and its calls is taken for the answer."""
        if self._settings.summarize:
            # By what the prompt leaves, so that no summary fills the context enough to call for the next.
            self._summary_tokens = min(self._turn_tokens, await self._room(self._resumed()) // 4)
        ungraded = None
        for turn in range(self._settings.max_turns):
            if (reply := await self._next_reply(first=not turn)) is None:
                break
            self._add([reply.message])
            answer = await self._use_tools(reply) if calls_in(reply.parts) else reply.text
            ungraded = reply.content if answer is None else None
            if answer is not None and await self._submit(answer):
                self._answered = True
                break
        await self._policy.attempt.enter_grading()
        if ungraded is not None:
            await self._submit(ungraded)

    async def _next_reply(self, *, first: bool) -> Reply | None:
        """None at a limit."""
        try:
            if (
                self._summary_tokens > 0
                and not first
                and not self._spent()
                and await self._is_full()
            ):
                await self._summarize()
            return None if self._spent() else await self._sample(self._history, self._turn_tokens)
        except OutOfContextError:
            if first:
                raise
            self.out_of_context = True
            return None

    def _spent(self) -> bool:
        return self._tokens_left <= 0 or self._time.spent

    async def _sample(self, messages: Messages, most: int) -> Reply:
        policy = self._policy
        prompt = await policy.prompt(messages, self._toolbox.schemas)
        reply = await policy.sample(
            prompt, policy.next_seed(), max_tokens=int(min(most, self._tokens_left))
        )
        policy.record(reply)
        self._tokens_left -= len(reply.turn.tokens)
        return reply

    async def _use_tools(self, reply: Reply) -> str | None:
        """Gives the answer, if a tool has set one."""
        async with self._time.spending():
            for call in calls_in(reply.parts):
                self._add(await self._toolbox.answer([call], self._context))
        answer, self._context.answer = self._context.answer, None
        return None if answer is None else as_text(answer)

    async def _submit(self, answer: str) -> bool:
        """Says whether that was the end. An environment of several turns may reply instead."""
        if self._episode.turns + 1 >= self._episode.max_turns:
            await self._policy.attempt.enter_grading()
        step = await self._episode.step(answer)
        self._policy.add_reward(step.reward)
        self._add(step.observations)
        return step.done

    def _add(self, messages: Messages) -> None:
        self._history += messages
        self.transcript += messages

    def _resumed(self) -> list[Mapping[str, Any]]:
        return list(add_instruction(self._episode.prompt, _RESUMPTION + self._notes, ""))

    async def _room(self, history: Messages) -> int:
        """The tokens that a summary of it could have."""
        context = self._policy.max_context
        try:
            prompt = await asyncio.to_thread(
                self._policy.prompt_builder.prompt,
                [*history, _REQUEST],
                self._toolbox.schemas,
                max_tokens=context,
            )
        except TooLongError:
            return 0
        return context - len(prompt.tokens)

    async def _is_full(self) -> bool:
        """Whether one more turn could leave a summary too little room."""
        return await self._room(self._history) < 2 * self._summary_tokens

    async def _summarize(self) -> None:
        """The newest observations may have overfilled the context, and are cut until the summary has its room."""
        seen = 1 + max(
            index for index, message in enumerate(self._history) if message["role"] == "assistant"
        )
        old, new = self._history[:seen], self._history[seen:]
        history, most = (
            self._history,
            max((len(each["content"]) for each in new if each["role"] == "tool"), default=0),
        )
        while (most := most * 3 // 4) >= _SHORTEST_OBSERVATION and await self._room(
            history
        ) < self._summary_tokens:
            cut = (
                {**each, "content": shortened(each["content"], most)}
                if each["role"] == "tool"
                else each
                for each in new
            )
            history = [*old, *cut]
        notes = ""
        with contextlib.suppress(OutOfContextError):
            reply = await self._sample([*history, _REQUEST], self._summary_tokens)
            self.transcript += [_REQUEST, reply.message]
            notes = "" if calls_in(reply.parts) else reply.content.strip()
        self._notes = notes or await asyncio.to_thread(self._tail)
        self._summaries += 1
        self._history = self._resumed()
        self.transcript += self._history

    def _tail(self) -> str:
        """Stands in for a summary: the end of the last notes and of what has followed, without the thinking."""
        recent = self._history[len(self._episode.prompt) :]
        texts = (
            strip_reasoning(message_text(each))
            if each["role"] == "assistant"
            else message_text(each)
            for each in recent
        )
        tokenizer = self._policy.prompt_builder.tokenizer
        ending = "\n".join([self._notes, *texts])[-max_unchecked_bytes(self._summary_tokens) :]
        return decode_tokens(tokenizer, tokenizer.encode(ending)[-self._summary_tokens :]).strip()
