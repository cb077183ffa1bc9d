"""What the trainer needs of a model, whether it runs in this process or on a Tinker server.

`SamplingClient` and `TrainingClient` are Tinsmith's own protocols. The SDK's classes of the same
names are always written with their module, as in `tinker.TrainingClient`.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.memory import MemoryEstimate, Workload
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
    """Samples from, and scores tokens with, one set of weights.

    Cancelling a call stops its work.
    """

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        """Returns one continuation of the prompt's token ids."""

    async def score(self, tokens: Array, last_n: int) -> Array:
        """Returns the log-probabilities of the last `last_n` tokens, each given all before it."""


class TrainingClient(Protocol):
    """A model in training, with its optimizer. Await each call before making the next."""

    @property
    def updates(self) -> int:
        """The number of `optim_step` calls that have begun. Only they change the weights."""

    async def prepare(self, loss: LossSpec) -> None:
        """Raises `UserError` unless the loss can run here.

        Weights and gradient stay as they are.
        """

    async def forward_backward(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> ForwardBackwardResult:
        """Computes the loss on the data, and with `backward` adds to the accumulated gradient."""

    async def optim_step(self, params: AdamParams) -> OptimStepResult:
        """Applies the accumulated gradient, and clears it."""

    async def publish(self, *, in_flight: bool) -> SamplingClient:
        """Returns a client that samples from the current weights.

        A client that is published `in_flight` moves on to the weights of each later `in_flight`
        call. Any other keeps its weights for good.
        """

    async def save(self, folder: Path) -> None:
        """Creates a folder from which `Service` can restore the weights and the optimizer."""


class Service(Protocol):
    """Makes training and sampling clients on one base model.

    A `checkpoint` is a folder from `TrainingClient.save`, a PEFT adapter's folder, or a
    `tinker://` path.
    """

    @property
    def info(self) -> BaseModelInfo:
        """The base model. Its `context_length` bounds a prompt and its sample on this service."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def chat(self) -> ChatFormat:
        """The run's chat format, which training clients record in their checkpoints."""

    async def create_training_client(
        self,
        spec: ModelSpec,
        checkpoint: str | None = None,
        *,
        optimizer: bool = False,
        to_learn: ChatFormat | None = None,
    ) -> TrainingClient:
        """Creates a model from the base model or a checkpoint, with its state if `optimizer`.

        SFT passes the chat format that its rows teach as `to_learn`, which checkpoints then record
        in place of `chat`. Raises `UserError` if the service does not offer the spec, or if the
        checkpoint has another rank or other layers. What a `PartialSpec` leaves open is taken from
        the checkpoint.
        """

    async def create_sampling_client(self, checkpoint: str | None = None) -> SamplingClient:
        """Returns a client on fixed weights: the checkpoint's, or else the base model's."""

    def device_metrics(self) -> dict[str, float]:
        """Returns a run's metrics on memory, and on the sampler since the last call, if known."""

    async def delete_external_state(self, folder: Path) -> None:
        """Deletes what `TrainingClient.save` stored outside the folder, such as on a server.

        The caller is about to delete the folder itself.
        """

    async def copy_external_state(self, checkpoint: str, folder: Path) -> None:
        """Copies what the checkpoint stores on a server, so that `folder` can outlast it.

        The folder already has a copy of any files that the checkpoint has on this machine.
        """


@dataclass(frozen=True)
class UnloadedModel:
    """A base model whose config and tokenizer have been read, and whose weights have not."""

    # The loaded service has a shorter context than this if the device has too little memory.
    info: BaseModelInfo
    tokenizer: Tokenizer
    # Loads the weights. Call it once. The service closes when this model's context ends.
    load: Callable[[], Awaitable[Service]]
    # Raises `UserError` if it can tell that the service would refuse a training client of the spec,
    # or with no spec a sampling client, on the checkpoint or with None on the base model. Given a
    # spec, it returns that of the model that would be trained, as far as that is known.
    check_checkpoint: Callable[[str | None, ModelSpec | None], Awaitable[ModelSpec | None]]
    # Returns the memory that the work needs on the model's device, beside any teacher's, or else
    # the reason why that cannot be estimated. A model on a server has none.
    estimate_memory: Callable[[Workload], MemoryEstimate | str] | None = None
    # The model's own context, if it is known. That of `info` is also within the KV cache's size.
    full_context_length: int | None = None

    @property
    def training_context_length(self) -> int:
        """The most tokens in a sequence that is trained on and never sampled or scored."""
        return self.full_context_length or self.info.context_length


# Opens a base model by its name.
ModelOpener: TypeAlias = Callable[[str], AbstractAsyncContextManager[UnloadedModel]]
