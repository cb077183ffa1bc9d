"""The policy that a rollout talks to: it answers any conversation, and records each call as tokens."""

import asyncio
import dataclasses
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.length_check import TooLongError
from tinsmith.chat.reply_parser import Content, Part, ReplyParser
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages, Row
from tinsmith.core.sampling import Sample, SamplingParams
from tinsmith.core.service import SamplingClient
from tinsmith.rollout.attempt import Attempt
from tinsmith.rollout.prompt_builder import Prompt, PromptBuilder, Spelled
from tinsmith.rollout.trajectory import Trajectory, Turn


class OutOfContextError(UserError):
    """The conversation leaves no room for a reply."""


@dataclass(frozen=True)
class Reply:
    """Neither has the token that ended the turn. Put `message` in the history, so that its ids are kept."""

    text: str  # ends with the stop string, if there was one
    message: Mapping[str, Any]  # may go a little further, to the end of that string's last token
    parts: Sequence[Part]  # `text` as reasoning, content and, if there were tools, calls
    turn: Turn
    sample: Sample
    params: SamplingParams
    spelled: Spelled  # the context and the reply

    @property
    def content(self) -> str:
        """What it says beside its reasoning and its calls."""
        return "".join(part.text for part in self.parts if isinstance(part, Content))


class Recorder:
    """One attempt's calls. The n-th call's seed depends on `seed` and n alone. The first one ends the set-up."""

    def __init__(
        self,
        source: SamplingClient,
        prompt_builder: PromptBuilder,
        params: SamplingParams,
        max_context: int,
        seed: Sequence[int],
        attempt: Attempt,
        base: SamplingClient,
    ) -> None:
        self.turns: list[Turn] = []
        self._source = source
        self.prompt_builder = prompt_builder
        self.params = params
        self.max_context = max_context
        self._seeds = (_seed_of(*seed, call) for call in itertools.count())
        self.attempt = attempt
        self._base = base
        self._known: list[Spelled] = []  # each turn's context and reply
        # If the rollout fails, its trajectory is made from these.
        self.trajectory_so_far: Callable[[], Trajectory] = lambda: Trajectory(self.turns)
        self.wrong_reward = 0.0
        self.graded = False  # whether every reward is in, and only clearing up is left

    async def __call__(
        self, messages: Messages, tools: Sequence[Mapping[str, Any]] = (), stop: Sequence[str] = ()
    ) -> Reply:
        seed = self.next_seed()
        reply = await self.sample(await self.prompt(messages, tools), seed, stop)
        self.record(reply)
        return reply

    def next_seed(self) -> int:
        return next(self._seeds)

    async def prompt(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] = (),
        must_call: bool | str = False,
    ) -> Prompt:
        """A call is this, `draw` and `record`. They are apart for replies that share a prompt, or may go unread."""
        await self.attempt.enter_generation()
        try:
            with self.attempt.paused():
                return await asyncio.to_thread(
                    self.prompt_builder.prompt,
                    messages,
                    tools,
                    tuple(self._known),
                    must_call,
                    max_tokens=self.max_context,
                )
        except TooLongError:
            raise OutOfContextError(
                f"the prompt is longer than the context of {self.max_context} tokens"
            ) from None

    async def sample(
        self, prompt: Prompt, seed: int, stop: Sequence[str] = (), max_tokens: int | None = None
    ) -> Reply:
        """`max_tokens` can only lower the run's."""
        room = self.max_context - len(prompt.tokens)
        if room < 1:
            raise OutOfContextError(
                f"the prompt has {len(prompt.tokens)} tokens, "
                f"so the context of {self.max_context} has no room "
                "for a reply"
            )
        params = dataclasses.replace(
            self.params,
            max_tokens=min(self.params.max_tokens or room, max_tokens or room, room),
            seed=seed,
            stop_strings=tuple(dict.fromkeys([*self.params.stop_strings, *stop])),
            stop_tokens=(*self.params.stop_tokens, *self.prompt_builder.template.stop_tokens),
        )
        with self.attempt.paused():
            sample = await self._source.sample(prompt.tokens, params)

        # The template writes its own end of turn. If that is the one that was drawn, the turns join all the same.
        body = sample.tokens[:-1] if self._ends_with_a_token(sample, params) else sample.tokens
        spelled = self.prompt_builder.extended(prompt, body)
        written = spelled.text[len(prompt.text) :]
        opening = prompt.reply.opening
        end = min(
            (written.find(each) + len(each) for each in params.stop_strings if each in written),
            default=None,
        )
        return Reply(
            opening + written[:end],
            {"role": "assistant", "content": opening + written},
            ReplyParser(prompt.reply).push(written[:end], sample.stop_reason),
            Turn(prompt.tokens, sample.tokens, sample.logprobs, sample.stop_reason),
            sample,
            params,
            spelled,
        )

    def record(self, reply: Reply) -> None:
        self.turns.append(reply.turn)
        self._known.append(reply.spelled)

    def for_base_model(self, params: SamplingParams) -> "Recorder":
        """The base model, for a part that is not being learned. Its turns are its own."""
        seed = [self.next_seed()]
        return Recorder(
            self._base,
            self.prompt_builder,
            params,
            self.max_context,
            seed,
            self.attempt,
            self._base,
        )

    def add_reward(self, amount: float) -> None:
        """Credits the latest turn."""
        self.turns[-1] = dataclasses.replace(self.turns[-1], reward=self.turns[-1].reward + amount)

    def _ends_with_a_token(self, sample: Sample, params: SamplingParams) -> bool:
        """Which ids end a sample is for the model's config to say, so any stop without a stop string was one."""
        if sample.stop_reason == "length":
            return False
        tokenizer, last = self.prompt_builder.tokenizer, int(sample.tokens[-1])
        if last in params.stop_tokens:
            return True
        text = decode_tokens(tokenizer, sample.tokens.tolist())
        return not any(string in text for string in params.stop_strings)


Rollout: TypeAlias = Callable[[Row, Recorder], Awaitable[Trajectory]]


def _seed_of(*indices: int) -> int:
    """Of 31 bits, which any server takes. A hash keeps (1,) and (1, 0) apart, as numpy's seed sequences do not."""
    digest = hashlib.blake2b(
        repr([int(index) for index in indices]).encode(), digest_size=4
    ).digest()
    return int.from_bytes(digest) >> 1
