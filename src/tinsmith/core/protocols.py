"""The interfaces that the engine needs from a backend: training, sampling and tokenizing.

A *train state* is all that a backend holds for one model: its trainable weights, its optimizer's
moments and its pending gradient. Many models share one copy of the base weights.
"""

import datetime
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.sampling import SampleRequest, SampleResult, SamplerStats, TokenCallback
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.core.weights import BaseLayers, BaseModelInfo, ModelSpec, ModelState, Policy

# Training calls this, such as between two layers, to let the sampler take steps on its thread.
Pause: TypeAlias = Callable[[], None]


class Backend(Protocol):
    """Holds the train states of one base model's models, and trains them.

    Its methods block, and are called from one thread unless they say otherwise. The engine has
    already validated their inputs.
    """

    @property
    def info(self) -> BaseModelInfo:
        """The base model's name, vocabulary size and context length."""

    @property
    def metadata(self) -> ModelMetadata:
        """The names and shapes of what can be trained in the base model."""

    @property
    def layers(self) -> BaseLayers:
        """The base model's layers, as needed to import an adapter that was made elsewhere."""

    def image_tokens(self, image: bytes) -> Array:
        """Returns the token ids that stand for a PNG or JPEG file. Any thread may call this.

        Raises `UserError` if the image cannot be read.
        """

    def create(self, model_id: str, spec: ModelSpec) -> None:
        """Creates a newly initialized train state. Raises `MemoryBudgetError` if it won't fit."""

    def restore(self, model_id: str, state: ModelState) -> None:
        """Creates or replaces a model's train state from `state`.

        Raises `UserError`, and changes nothing, unless the tensors match the model exactly. The
        memory budget is checked before any tensor is read, and each is then read once, so they may
        still be on disk.
        """

    def remove(self, model_id: str) -> None:
        """Frees a model's train state, if the backend has one."""

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        pause: Pause | None = None,
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Computes the loss, and its gradient if `backward` is set, in micro-batches.

        The generator yields between micro-batches, and within one it calls `pause` wherever the
        sampler may take a step. The gradient is added to the model's pending gradient only when
        the generator returns, so a call that fails or is abandoned leaves no trace.
        """

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        """Applies the pending gradient with AdamW if it is finite, and clears it either way."""

    def export(self, model_id: str, *, optimizer: bool, copy: bool = True) -> ModelState:
        """Returns the weights, and perhaps the optimizer.

        Without `copy`, the result is valid only until the model's next call.
        """

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState:
        """Returns the whole train state for `restore`, including the pending gradient.

        Without `copy`, the result is valid only until the model's next call. With it, raises
        `MemoryBudgetError` if there is no memory for the copy.
        """

    def footprint(self, spec: ModelSpec) -> int:
        """Returns the most bytes that the train state of a model with this spec takes."""

    def peak_memory(self) -> int | None:
        """Returns the most bytes that this process has had on its device, or None if unknown.

        Any thread may call this.
        """

    def release_memory(self) -> None:
        """Frees the device memory that is cached for later calls, for another process to use."""


class Sampler(Protocol):
    """Generates tokens from any number of weight versions at once, a batch at a time.

    Its methods block, and are called from the backend's thread. The engine has already validated
    their inputs.
    """

    @property
    def capacity(self) -> int:
        """The most tokens that one sequence can hold, prompt included."""

    @property
    def stats(self) -> SamplerStats:
        """The sampler's running totals.

        `stats.steps` does not advance while all requests are waiting, whether for memory or for
        other sequences to end. That is how the device loop knows not to spin.
        """

    def add(
        self,
        request_id: int,
        policy: Policy,
        request: SampleRequest,
        on_token: TokenCallback | None = None,
    ) -> None:
        """Queues a request. `step` calls `on_token` with each token as it is sampled."""

    def cancel(self, request_id: int) -> None:
        """Stops a request, and frees what it holds."""

    def step(self) -> Mapping[int, SampleResult | Exception]:
        """Runs one batch, and returns the result or error of each request that it ended, by id."""

    def wait_for_device(self) -> None:
        """Waits for the kernels that training has queued on the sampler's device.

        A step would run behind them, and their time would then be counted as the sampler's.
        """


@runtime_checkable
class RemoteSampler(Protocol):
    """A sampler in other processes, such as vLLM, which takes no time from the device thread."""

    @property
    def capacity(self) -> int:
        """The most tokens that one sequence can hold, prompt included."""

    async def sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> SampleResult:
        """Runs a request to its end, and stops the work if it is cancelled.

        It never blocks the caller's event loop, and calls `on_token` on that loop.
        """


class ColocatedSampler(Protocol):
    """The processes of a `RemoteSampler` that shares the trainer's devices. They begin awake."""

    async def sleep(self) -> None:
        """Frees the sampler's device memory.

        No sample is in progress, and none starts before `wake` has returned.
        """

    async def wake(self) -> None:
        """Takes the device memory back, after the trainer has released it."""


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the rest of a text is cut into tokens."""

    text: str
    special: bool
    is_bos_or_eos: bool
    strips_space: bool  # It swallows the white space on one side of it, or on both.


class Encoder(Protocol):
    """Turns text into token ids."""

    def encode(self, text: str) -> list[int]: ...


class Tokenizer(Protocol):
    """A model's tokenizer and chat template. Any thread may call it."""

    @property
    def chat_template(self) -> str:
        """The template's Jinja source, or "" if there is none."""

    @property
    def response_template(self) -> Mapping[str, Any] | None:
        """The description of the replies' format that a user gave, if any."""

    @property
    def own_response_template(self) -> Mapping[str, Any] | None:
        """The `response_template` in the tokenizer's files, which may not fit `chat_template`."""

    @property
    def eos_token(self) -> int | None:
        """The id that the tokenizer's files name as EOS. The model's configs may not list it."""

    @property
    def added_tokens(self) -> Mapping[int, AddedToken]:
        """The tokens that were added to the vocabulary, by id."""

    def with_renamed_tokens(self, names: Mapping[int, str]) -> Encoder:
        """Returns an encoder that knows these added tokens only by the new names.

        It encodes their original spellings as ordinary text.
        """

    def with_template(self, chat_template: str) -> "Tokenizer":
        """Returns a tokenizer that shares this one's vocabulary, and has another chat template."""

    def with_response_template(self, description: Mapping[str, Any] | None) -> "Tokenizer":
        """Returns a tokenizer that differs from this one only in its `response_template`."""

    def with_date(self, date: datetime.date) -> "Tokenizer":
        """Returns a tokenizer that shares this one's vocabulary, and takes `date` for today."""

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Returns the conversation as the chat template writes it.

        `add_generation_prompt` adds the start of the assistant's turn.
        """

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Returns the token ids of a text.

        `add_special_tokens` adds what the model expects around a text, such as BOS. A rendered
        chat already has those.
        """

    def decode(self, tokens: Sequence[int], *, special: bool) -> str:
        """Returns the text of the tokens, which includes special tokens if `special` is set."""

    def vocabulary(self) -> Mapping[str, int]:
        """Returns the id of every token, by its piece as the tokenizer files spell it."""

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds in the middle of a text.

        They may be only part of a character. An unknown id gives no bytes.
        """

    def is_added_token(self, token: int) -> bool:
        """Returns whether a token was added to the vocabulary, as those for turns and tools are."""
