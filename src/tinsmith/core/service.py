"""What a trainer needs of a model, whether it runs in this process or on a Tinker server."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import Sample, SamplingParams
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.core.weights import BaseModelInfo, ModelSpec


class SamplingClient(Protocol):
    """Weights to sample from. Cancelling a call stops its work."""

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample: ...

    async def score(self, tokens: Array, last_n: int) -> Array:
        """The log-probabilities of the last `last_n` tokens, each after all that come before it."""


class TrainingClient(Protocol):
    """A model in training. Await each call before making the next."""

    @property
    def updates(self) -> int:
        """The calls of `optim_step` that have begun. While it stays the same, so do the weights."""

    async def prepare(self, loss: LossSpec) -> None:
        """Raises `UserError` unless this loss can run here. It changes neither weights nor gradient."""

    async def forward_backward(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> ForwardBackwardResult: ...

    async def optim_step(self, params: AdamParams) -> OptimStepResult: ...

    async def publish(self, *, in_flight: bool) -> SamplingClient:
        """The weights as they are now. Those that were published `in_flight` before move on to these, if these are."""

    async def save(self, folder: Path) -> None:
        """Makes the folder, from which `Service.learner` can bring back the weights and the optimizer."""


class Service(Protocol):
    """One base model. A `checkpoint` is a folder from `TrainingClient.save`, a PEFT adapter's, or a `tinker://` path."""

    @property
    def info(self) -> BaseModelInfo:
        """Its `context_length` is the most tokens that a prompt and its sample can have here."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def chat(self) -> ChatFormat:
        """The run's chat format, which its learners record in their checkpoints."""

    async def create_training_client(
        self,
        spec: ModelSpec,
        checkpoint: str | None = None,
        *,
        optimizer: bool = False,
        to_learn: ChatFormat | None = None,
    ) -> TrainingClient:
        """Raises `UserError` if the spec is not offered, or the checkpoint has another rank or other layers.

        SFT gives the format that its rows teach as `to_learn`, which is then recorded in the place of `chat`.
        """

    async def create_sampling_client(self, checkpoint: str | None = None) -> SamplingClient:
        """The base model, or a checkpoint of it."""

    def device_metrics(self) -> dict[str, float]:
        """Returns what is known here of the sampler since the last call, and of memory, under a run's metric names."""

    async def delete_external_state(self, folder: Path) -> None:
        """Deletes whatever `TrainingClient.save` keeps outside this folder, which the caller is about to delete."""

    async def copy_external_state(self, checkpoint: str, folder: Path) -> None:
        """Makes `folder` outlast the checkpoint. It already has a copy of the checkpoint's files, if those are here."""


@dataclass(frozen=True)
class UnloadedModel:
    """A base model whose config and tokenizer have been read, and whose weights have not."""

    info: BaseModelInfo  # the service's context is shorter if the device has too little memory
    tokenizer: Tokenizer
    load: Callable[[], Awaitable[Service]]  # call it once; the service closes with the model
    # Raises `UserError` if it can tell that the service would refuse the checkpoint: for a learner of the spec, or
    # with None as frozen weights.
    check_checkpoint: Callable[[str, ModelSpec | None], Awaitable[None]]


ModelOpener: TypeAlias = Callable[[str], AbstractAsyncContextManager[UnloadedModel]]  # by its name
