"""The policy that a rollout talks to, which replies to any conversation and records the tokens."""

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
from tinsmith.rollout.prompt_builder import PromptBuilder, TokenizedPrompt, TokenizedTurn
from tinsmith.rollout.trajectory import Trajectory, Turn


class OutOfContextError(UserError):
    """The conversation fills the context, so that not even one token of a reply fits."""


@dataclass(frozen=True)
class Reply:
    """One reply of the model. Its text and its message lack the token that ended the turn."""

    # The text ends with the stop string, if one ended the reply. It has no markup around an answer
    # that the template writes too, such as Cohere's `<|END_RESPONSE|>`.
    text: str
    # The message to put in the history, so that the sampled ids are kept. It may go a little
    # further than `text`, to the end of the stop string's last token.
    message: Mapping[str, Any]
    # The text split into reasoning, content and, if there were tools, calls.
    parts: Sequence[Part]
    turn: Turn
    sample: Sample
    params: SamplingParams
    prompt_and_reply: TokenizedTurn

    @property
    def content(self) -> str:
        """The reply's text without its reasoning and its tool calls."""
        return "".join(part.text for part in self.parts if isinstance(part, Content))


class Recorder:
    """Samples the replies of one attempt, and records each as a `Turn`. Rollouts call it `policy`.

    Calling it runs `prompt`, `sample` and `record`. They are also offered separately, for replies
    that share a prompt or that may never be read. The first prompt ends the attempt's set-up. The
    seed of the n-th reply depends only on `seed` and n.
    """

    def __init__(
        self,
        sampling_client: SamplingClient,
        prompt_builder: PromptBuilder,
        params: SamplingParams,
        max_context: int,
        seed: Sequence[int],
        attempt: Attempt,
        base_client: SamplingClient,
    ) -> None:
        self.turns: list[Turn] = []
        self.prompt_builder = prompt_builder
        self.params = params
        self.max_context = max_context
        self.attempt = attempt
        self._sampling_client = sampling_client
        self._base_client = base_client
        self._seeds = (_derive_seed(*seed, index) for index in itertools.count())
        self._recorded_turns: list[TokenizedTurn] = []

        # A rollout keeps these three up to date. If it fails, its trajectory is made from them.
        self.trajectory_so_far: Callable[[], Trajectory] = lambda: Trajectory(self.turns)
        self.wrong_reward = 0.0  # the most that the attempt earns if it fails before its grade
        self.graded = False  # whether every reward is in, and only cleaning up is left

    async def __call__(
        self, messages: Messages, tools: Sequence[Mapping[str, Any]] = (), stop: Sequence[str] = ()
    ) -> Reply:
        """Samples and records a reply to the conversation."""
        seed = self.next_seed()
        prompt = await self.prompt(messages, tools)
        reply = await self.sample(prompt, seed, stop)
        self.record(reply)
        return reply

    def next_seed(self) -> int:
        return next(self._seeds)

    async def prompt(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] = (),
        must_call: bool | str = False,
    ) -> TokenizedPrompt:
        """Builds a prompt on a worker thread. Raises `OutOfContextError` if it is far too long."""
        await self.attempt.enter_generation()
        try:
            with self.attempt.paused():
                return await self.build_prompt(messages, tools, must_call)
        except TooLongError:
            raise OutOfContextError(
                f"the prompt is longer than the context of {self.max_context} tokens"
            ) from None

    async def build_prompt(
        self, messages: Messages, tools: Sequence[Mapping[str, Any]], must_call: bool | str = False
    ) -> TokenizedPrompt:
        """Builds a prompt with no effect on the attempt. Raises `TooLongError` if far too long."""
        return await asyncio.to_thread(
            self.prompt_builder.prompt,
            messages,
            tools,
            tuple(self._recorded_turns),
            must_call,
            max_tokens=self.max_context,
        )

    async def sample(
        self,
        prompt: TokenizedPrompt,
        seed: int,
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Reply:
        """Samples a reply without recording it. `max_tokens` can only lower the run's own limit."""
        free_tokens = self.max_context - len(prompt.tokens)
        if free_tokens < 1:
            raise OutOfContextError(
                f"the prompt has {len(prompt.tokens)} tokens, "
                f"so the context of {self.max_context} has no room for a reply"
            )
        token_limits = (self.params.max_tokens, max_tokens, free_tokens)
        params = dataclasses.replace(
            self.params,
            max_tokens=min(limit for limit in token_limits if limit),
            seed=seed,
            stop_strings=tuple(dict.fromkeys([*self.params.stop_strings, *stop])),
            stop_tokens=(*self.params.stop_tokens, *self.prompt_builder.template.stop_tokens),
        )
        with self.attempt.paused():
            sample = await self._sampling_client.sample(prompt.tokens, params)
        return self._to_reply(prompt, sample, params)

    def record(self, reply: Reply) -> None:
        """Adds a reply to the turns, and lets later prompts reuse its tokens."""
        self.turns.append(reply.turn)
        self._recorded_turns.append(dataclasses.replace(reply.prompt_and_reply, parts=reply.parts))

    def add_reward(self, amount: float) -> None:
        """Adds to the reward of the latest turn."""
        turn = self.turns[-1]
        self.turns[-1] = dataclasses.replace(turn, reward=turn.reward + amount)

    def for_base_model(self, params: SamplingParams) -> "Recorder":
        """Returns a recorder on the base model, whose turns are its own and are not trained."""
        return Recorder(
            self._base_client,
            self.prompt_builder,
            params,
            self.max_context,
            [self.next_seed()],
            self.attempt,
            self._base_client,
        )

    def _to_reply(self, prompt: TokenizedPrompt, sample: Sample, params: SamplingParams) -> Reply:
        # The stop token is dropped, because the template writes its own end of turn. If that is the
        # token that was sampled, the turns still join into one sequence.
        tokens = sample.tokens[:-1] if self._ends_with_stop_token(sample, params) else sample.tokens
        prompt_and_reply = self.prompt_builder.append_reply(prompt, tokens)
        sampled_text = prompt_and_reply.text[len(prompt.text) :]
        text_to_stop = _cut_after_stop_string(sampled_text, params.stop_strings)
        prefill = prompt.reply_format.prefill
        parser = ReplyParser(prompt.reply_format)
        return Reply(
            text=self.prompt_builder.template.info.strip_header_and_footer(prefill + text_to_stop),
            message={"role": "assistant", "content": prompt_and_reply.content},
            parts=parser.push(text_to_stop, sample.stop_reason, tokens.tolist()),
            turn=Turn(prompt.tokens, sample.tokens, sample.logprobs, sample.stop_reason),
            sample=sample,
            params=params,
            prompt_and_reply=prompt_and_reply,
        )

    def _ends_with_stop_token(self, sample: Sample, params: SamplingParams) -> bool:
        if sample.stop_reason == "length":
            return False
        if int(sample.tokens[-1]) in params.stop_tokens:
            return True
        # The model's config has stop tokens of its own, so any stop without a stop string was one.
        text = decode_tokens(self.prompt_builder.tokenizer, sample.tokens.tolist())
        return not any(string in text for string in params.stop_strings)


# Runs one attempt at a row. A text environment's episode is one, and so is each agent.
Rollout: TypeAlias = Callable[[Row, Recorder], Awaitable[Trajectory]]


def _cut_after_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """Returns the text up to the earliest end of a stop string, or all of it if it has none."""
    ends = [text.find(stop) + len(stop) for stop in stop_strings if stop in text]
    return text[: min(ends, default=len(text))]


def _derive_seed(*indices: int) -> int:
    """Hashes indices into a seed of 31 bits, which any server accepts.

    NumPy's seed sequences would not do, because they give the same seed for (1,) and (1, 0).
    """
    key = repr([int(index) for index in indices]).encode()
    digest = hashlib.blake2b(key, digest_size=4).digest()
    return int.from_bytes(digest) >> 1
