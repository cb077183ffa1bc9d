"""The trainer's `Service` on an engine in this process."""

import asyncio
import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import PromptScoring, Sample, SampleRequest, SamplingParams
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.core.weights import (
    BaseModelInfo,
    InFlightWeights,
    ModelSpec,
    ModelState,
    Policy,
    Weights,
    may_adapt_head,
    plain_spec,
)
from tinsmith.engine.engine import Engine
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.losses.registry import resolve_loss
from tinsmith.store.checkpoints.files import write_checkpoint
from tinsmith.store.checkpoints.pointer import server_path
from tinsmith.store.checkpoints.user_folder import (
    check_folder_base,
    check_folder_spec,
    is_peft_adapter,
    open_folder,
)


@dataclass(frozen=True, eq=False)
class LocalSamplingClient:
    """Its weights, and their place in the KV cache, last for as long as something refers to it."""

    engine: Engine
    policy: Policy

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        return (await self.engine.sample(self.policy, SampleRequest(prompt, params))).samples[0]

    async def score(self, tokens: Array, last_n: int) -> Array:
        scoring = PromptScoring(
            logprobs=True, last_n=last_n
        )  # the KV cache supplies what comes before those
        result = await self.engine.sample(
            self.policy, SampleRequest(tokens, SamplingParams(1), scoring=scoring)
        )
        assert result.prompt.logprobs is not None
        return result.prompt.logprobs[-last_n:]


class LocalTrainingClient:
    def __init__(self, engine: Engine, model_id: str, chat: ChatFormat) -> None:
        self._engine = engine
        self._chat = chat
        self._id = model_id
        self.updates = 0
        self._flight: InFlightWeights | None = None

    async def prepare(self, loss: LossSpec) -> None:
        if resolve_loss(loss).reads == "values" and not self._engine.spec(self._id).value_head:
            raise UserError(f"the loss {loss.name} is a critic's, and this model has no value head")

    async def forward_backward(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> ForwardBackwardResult:
        return await self._engine.forward_backward(self._id, data, loss, backward=backward)

    async def optim_step(self, params: AdamParams) -> OptimStepResult:
        self.updates += 1
        return await self._engine.optim_step(self._id, params)

    async def publish(self, *, in_flight: bool) -> LocalSamplingClient:
        weights = await self._engine.publish(self._id)
        if not in_flight:
            return LocalSamplingClient(self._engine, weights)
        self._flight = self._flight or InFlightWeights(weights)
        self._flight.latest = weights
        return LocalSamplingClient(self._engine, self._flight)

    async def save(self, folder: Path) -> None:
        state = await self._engine.export(self._id, optimizer=True)
        try:
            await asyncio.to_thread(
                write_checkpoint, folder, self._engine.info.name, state.with_chat(self._chat)
            )
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror or error}") from error


class LocalService:
    def __init__(self, engine: Engine, chat: ChatFormat | None = None) -> None:
        if engine.tokenizer is None:
            raise UserError(f"training needs a tokenizer, and {engine.info.name} has none")
        self.tokenizer: Tokenizer = engine.tokenizer
        self.chat = chat or ChatFormat()
        self.info: BaseModelInfo = dataclasses.replace(engine.info, context_length=engine.capacity)
        self._engine = engine
        self._stats = engine.sampler_stats()

    async def create_training_client(
        self,
        spec: ModelSpec,
        checkpoint: str | None = None,
        *,
        optimizer: bool = False,
        to_learn: ChatFormat | None = None,
    ) -> LocalTrainingClient:
        model_id = uuid.uuid4().hex
        chat = self.chat if to_learn is None else to_learn
        if checkpoint is None:
            await self._engine.create_model(
                model_id, plain_spec(spec), to_learn if may_adapt_head(spec) else None
            )
            return LocalTrainingClient(self._engine, model_id, chat)
        with contextlib.ExitStack() as stack:
            # The tensors go from the disk to the model one at a time.
            state = await asyncio.to_thread(
                stack.enter_context, self._open(checkpoint, optimizer=optimizer)
            )
            saved = state.weights.spec
            spec.check_can_load(saved, optimizer=optimizer)
            weights = Weights(
                dataclasses.replace(saved, value_head=spec.value_head), state.weights.tensors
            )
            await self._engine.restore_model(model_id, ModelState(weights, state.optimizer))
        return LocalTrainingClient(self._engine, model_id, chat)

    async def create_sampling_client(self, checkpoint: str | None = None) -> LocalSamplingClient:
        def read(checkpoint: str) -> Weights:
            with self._open(checkpoint, optimizer=False) as state:
                weights = dataclasses.replace(state.weights, tensors=dict(state.weights.tensors))
                self._engine.check_weights(weights)
                return weights

        return LocalSamplingClient(
            self._engine, None if checkpoint is None else await asyncio.to_thread(read, checkpoint)
        )

    def device_metrics(self) -> dict[str, float]:
        peak = self._engine.peak_memory()
        metrics = {} if peak is None else {"memory/peak_gb": peak / 1e9}
        earlier, self._stats = self._stats, self._engine.sampler_stats()
        if earlier and self._stats and self._stats.generated_tokens > earlier.generated_tokens:
            stats = self._stats.since(earlier)
            metrics["sampler/tokens_per_second"] = stats.tokens_per_second
            metrics["sampler/preemptions"] = stats.preemptions
            if stats.prompt_tokens:
                metrics["sampler/prefix_hit_rate"] = stats.prefix_hit_rate
        return metrics

    async def delete_external_state(self, folder: Path) -> None:
        """The folder holds everything."""

    async def copy_external_state(self, checkpoint: str, folder: Path) -> None:
        """The folder holds everything."""

    @contextlib.contextmanager
    def _open(self, checkpoint: str, *, optimizer: bool) -> Iterator[ModelState]:
        """Any `UserError` within the context comes to name the checkpoint."""
        with error_prefix(f"checkpoint {checkpoint}"):
            _refuse_remote(checkpoint)
            engine = self._engine
            with open_folder(
                Path(checkpoint),
                engine.info.name,
                engine.fingerprint,
                engine.layers,
                optimizer=optimizer,
            ) as state:
                yield state


def check_checkpoint(
    checkpoint: str,
    spec: ModelSpec | None,
    base_model: str,
    outline: Callable[[], ModelMetadata] | None,
) -> None:
    """Is a `UnloadedModel.check_checkpoint`. `outline` gives the base model's layers, where that needs no weights."""
    with error_prefix(f"checkpoint {checkpoint}"):
        _refuse_remote(checkpoint)
        folder = Path(checkpoint)
        fingerprint = fingerprint_of(base_model)
        check_folder_base(folder, base_model, fingerprint)
        if spec:
            check_folder_spec(folder, spec)
        if outline and is_peft_adapter(folder):  # only its tensors tell which layers it adapts
            metadata = outline()
            with open_folder(
                folder, base_model, fingerprint, _UnloadedLayers(metadata), optimizer=False
            ) as state:
                ParameterLayout(state.weights.spec, metadata).check(state.weights.tensors)
                if spec:
                    spec.check_can_load(state.weights.spec, optimizer=False)


class _UnloadedLayers:
    def __init__(self, metadata: ModelMetadata) -> None:
        self.groups = {target.name: target.group for target in metadata.targets}
        self.text_names = metadata.text_names

    def head_matches(self, parameter: str, values: Array) -> bool:
        """The values are compared once the model has loaded."""
        return True


def _refuse_remote(checkpoint: str) -> None:
    path = server_path(checkpoint)
    if path:
        where = "it is" if path == checkpoint else f"it stands for {path}, which is"
        raise UserError(f'{where} on a Tinker server. Name that server with server="URL"')
