"""The contracts between the engine, the backends below it and the clients above it."""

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

Pause: TypeAlias = Callable[[], None]


class Backend(Protocol):
    """Holds the tenants' weights and trains them. It is synchronous, and its inputs have been validated."""

    @property
    def info(self) -> BaseModelInfo: ...

    @property
    def metadata(self) -> ModelMetadata: ...

    @property
    def layers(self) -> BaseLayers: ...

    def image_tokens(self, image: bytes) -> Array:
        """The ids that stand for an image. Raises `UserError` if it cannot be read. Any thread may call this."""

    def create(self, model_id: str, spec: ModelSpec) -> None: ...

    def restore(self, model_id: str, state: ModelState) -> None:
        """Creates or replaces the tenant. Raises `UserError`, and changes nothing, unless the state fits exactly.

        It checks for room before it reads the state, and then reads each tensor once, so those may still be on disk.
        """

    def remove(self, model_id: str) -> None: ...

    def forward_backward(
        self,
        model_id: str,
        data: Sequence[Datum],
        loss: LossSpec,
        *,
        backward: bool,
        pause: Pause | None = None,
    ) -> Generator[None, None, ForwardBackwardResult]:
        """Yields between micro-batches. The gradient joins the tenant's only when the generator returns.

        Within a micro-batch it calls `pause` wherever the sampler may take a step.
        """

    def step(self, model_id: str, params: AdamParams) -> OptimStepResult:
        """Applies the pending gradient if it is finite, and clears it either way."""

    def export(self, model_id: str, *, optimizer: bool) -> ModelState:
        """A copy that later training leaves alone."""

    def snapshot(self, model_id: str, *, copy: bool) -> ModelState:
        """All that `restore` needs, the pending gradient too.

        Unless it is a copy, it lasts until the tenant's next call. A copy that does not fit raises `MemoryBudgetError`.
        """

    def footprint(self, spec: ModelSpec) -> int:
        """The most bytes that such a tenant holds."""

    def peak_memory(self) -> int | None:
        """Returns the most bytes that this process has had on its device, if it can tell. Any thread may call this."""

    def release_memory(self) -> None:
        """Gives back the device's memory that it keeps for later passes, so that another process can have it."""


class Sampler(Protocol):
    """Generates from any number of weight versions at once. It is synchronous, and its inputs have been validated."""

    @property
    def capacity(self) -> int:
        """The most tokens that one sequence can hold, prompt included."""

    @property
    def stats(self) -> SamplerStats:
        """Its `steps` stand still while its requests only wait: for memory, or for other episodes to end."""

    def add(
        self,
        request_id: int,
        policy: Policy,
        request: SampleRequest,
        on_token: TokenCallback | None = None,
    ) -> None:
        """Queues a request. `step` calls `on_token` with each token as it is drawn."""

    def cancel(self, request_id: int) -> None: ...

    def step(self) -> Mapping[int, SampleResult | Exception]:
        """Runs one batch, and returns the outcome of each request_id that it ended."""

    def wait_for_device(self) -> None:
        """Waits for the work that training has queued on the sampler's device, which a step would run behind."""


@runtime_checkable
class RemoteSampler(Protocol):
    """A `Sampler` whose work is done elsewhere, so it takes no time from the device thread."""

    @property
    def capacity(self) -> int:
        """As for a `Sampler`."""

    async def sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> SampleResult:
        """Cancelling it stops the work. It never blocks the caller's event loop, and calls `on_token` there."""


class ColocatedSampler(Protocol):
    """The processes behind a `RemoteSampler`, if they share the trainer's devices. They begin awake."""

    async def sleep(self) -> None:
        """Frees their share of the memory. No sample is in progress, and none starts before `wake` has returned."""

    async def wake(self) -> None: ...


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the rest of a text is cut into tokens."""

    text: str
    special: bool
    is_bos_or_eos: bool
    strips_space: bool  # it swallows the white space on one side of it, or on both


class Encoder(Protocol):
    def encode(self, text: str) -> list[int]: ...


class Tokenizer(Protocol):
    """Any thread may call it."""

    @property
    def chat_template(self) -> str:
        """The template's source, or "" if there is none."""

    @property
    def eos_token(self) -> int | None:
        """The id that the tokenizer's own files name as EOS, which the model's configs do not always list."""

    @property
    def added_tokens(self) -> Mapping[int, AddedToken]: ...

    def with_renamed_tokens(self, names: Mapping[int, str]) -> Encoder:
        """Returns an encoder that knows these added tokens only by new names. Their own are ordinary text to it."""

    def with_template(self, chat_template: str) -> "Tokenizer":
        """Returns a tokenizer that shares this one's vocabulary, and has another chat template."""

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """The conversation under the chat template. `add_generation_prompt` adds the start of the assistant's turn."""

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """`add_special_tokens` adds what the model expects around a text, such as BOS. A chat template has done that itself."""

    def decode(self, tokens: Sequence[int], *, special: bool) -> str:
        """The text of the tokens, with or without the special ones."""

    def vocabulary(self) -> Mapping[str, int]:
        """Returns the id of every token, by its piece as the tokenizer files spell it."""

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text: maybe part of a character, and nothing for an unknown id."""

    def is_added_token(self, token: int) -> bool:
        """Whether it was added to the vocabulary, as the tokens are that mark turns, calls and images."""
