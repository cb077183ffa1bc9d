"""Implements the trainer's `Service` protocol on an engine in this process."""

import asyncio
import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError, error_prefix, translate_os_errors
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
from tinsmith.formats.lora_targets import resolve_targets
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.losses.registry import resolve_loss
from tinsmith.store.checkpoints.continuing import continued_spec, with_spec
from tinsmith.store.checkpoints.files import write_checkpoint
from tinsmith.store.checkpoints.pointer import server_path
from tinsmith.store.checkpoints.user_folder import (
    check_folder_base,
    is_peft_adapter,
    open_folder,
    presumed_spec,
)


@dataclass(frozen=True, eq=False)
class LocalSamplingClient:
    """A `SamplingClient` whose weights and cached prefixes last as long as it is referred to."""

    engine: Engine
    policy: Policy

    async def sample(self, prompt: Array, params: SamplingParams) -> Sample:
        result = await self.engine.sample(self.policy, SampleRequest(prompt, params))
        return result.samples[0]

    async def score(self, tokens: Array, last_n: int) -> Array:
        # With `last_n`, the prefix cache can supply all that comes before those tokens.
        scoring = PromptScoring(logprobs=True, last_n=last_n)
        request = SampleRequest(tokens, SamplingParams(max_tokens=1), scoring=scoring)
        result = await self.engine.sample(self.policy, request)
        assert result.prompt.logprobs is not None
        return result.prompt.logprobs[-last_n:]


class LocalTrainingClient:
    """A `TrainingClient` for one of the engine's models."""

    def __init__(self, engine: Engine, model_id: str, chat: ChatFormat) -> None:
        self.updates = 0  # The optimizer steps that have been asked for.
        self._engine = engine
        self._model_id = model_id
        self._chat = chat
        self._in_flight_weights: InFlightWeights | None = None

    async def prepare(self, loss: LossSpec) -> None:
        needs_value_head = resolve_loss(loss).reads == "values"
        if needs_value_head and not self._engine.spec(self._model_id).value_head:
            raise UserError(f"the loss {loss.name} is a critic's, and this model has no value head")

    async def forward_backward(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> ForwardBackwardResult:
        return await self._engine.forward_backward(self._model_id, data, loss, backward=backward)

    async def optim_step(self, params: AdamParams) -> OptimStepResult:
        self.updates += 1
        return await self._engine.optim_step(self._model_id, params)

    async def publish(self, *, in_flight: bool) -> LocalSamplingClient:
        weights = await self._engine.publish(self._model_id)
        if not in_flight:
            return LocalSamplingClient(self._engine, weights)
        # All in-flight clients share this object, so they all move to the new weights.
        self._in_flight_weights = self._in_flight_weights or InFlightWeights(weights)
        self._in_flight_weights.latest = weights
        return LocalSamplingClient(self._engine, self._in_flight_weights)

    async def save(self, folder: Path) -> None:
        def write(state: ModelState) -> None:
            with translate_os_errors(f"cannot write to {folder}"):
                write_checkpoint(folder, self._engine.info.name, state.with_chat(self._chat))

        await self._engine.save(self._model_id, write)


class LocalService:
    """A `Service` that calls an engine directly, with no HTTP, sessions or journal between."""

    def __init__(self, engine: Engine, chat: ChatFormat | None = None) -> None:
        if engine.tokenizer is None:
            raise UserError(f"training needs a tokenizer, and {engine.info.name} has none")
        self.tokenizer: Tokenizer = engine.tokenizer
        self.chat = chat or ChatFormat()
        self.info: BaseModelInfo = dataclasses.replace(engine.info, context_length=engine.capacity)
        self._engine = engine
        self._last_sampler_stats = engine.sampler_stats()

    async def create_training_client(
        self,
        spec: ModelSpec,
        checkpoint: str | None = None,
        *,
        optimizer: bool = False,
        to_learn: ChatFormat | None = None,
    ) -> LocalTrainingClient:
        """Creates a model, either newly initialized or from a checkpoint folder."""
        model_id = uuid.uuid4().hex
        if checkpoint is None:
            head_chat = to_learn if may_adapt_head(spec) else None
            await self._engine.create_model(model_id, plain_spec(spec), head_chat)
        else:
            await self._restore_model(model_id, spec, checkpoint, optimizer=optimizer)
        chat = self.chat if to_learn is None else to_learn
        return LocalTrainingClient(self._engine, model_id, chat)

    async def create_sampling_client(self, checkpoint: str | None = None) -> LocalSamplingClient:
        """Returns a client of a checkpoint folder's weights, or else of the base model."""
        if checkpoint is None:
            return LocalSamplingClient(self._engine, None)
        weights = await asyncio.to_thread(read_weights, self._engine, checkpoint)
        return LocalSamplingClient(self._engine, weights)

    def device_metrics(self) -> dict[str, float]:
        """Returns the peak memory, and the sampler's figures since the previous call."""
        metrics: dict[str, float] = {}
        peak_bytes = self._engine.peak_memory()
        if peak_bytes is not None:
            metrics["memory/peak_gb"] = peak_bytes / 1e9
        previous = self._last_sampler_stats
        current = self._engine.sampler_stats()
        self._last_sampler_stats = current
        if previous and current and current.generated_tokens > previous.generated_tokens:
            stats = current.since(previous)
            metrics["sampler/tokens_per_second"] = stats.tokens_per_second
            metrics["sampler/preemptions"] = stats.preemptions
            if stats.prompt_tokens:
                metrics["sampler/prefix_hit_rate"] = stats.prefix_hit_rate
        return metrics

    async def delete_external_state(self, folder: Path) -> None:
        """Does nothing, because a local checkpoint is wholly in its folder."""

    async def copy_external_state(self, checkpoint: str, folder: Path) -> None:
        """Does nothing, because a local checkpoint is wholly in its folder."""

    async def _restore_model(
        self, model_id: str, spec: ModelSpec, checkpoint: str, *, optimizer: bool
    ) -> None:
        with contextlib.ExitStack() as stack:
            # The checkpoint stays open, so that its tensors go to the backend one at a time.
            opening = _open_checkpoint(self._engine, checkpoint, optimizer=optimizer)
            state = await asyncio.to_thread(stack.enter_context, opening)
            metadata = self._engine.metadata
            new_spec = await asyncio.to_thread(
                continued_spec, spec, state.weights.spec, metadata, optimizer=optimizer
            )
            # The run's own chat format goes into its checkpoints, and not the one it started from.
            new_state = with_spec(state, new_spec).with_chat(ChatFormat())
            await self._engine.restore_model(model_id, new_state)


def read_weights(engine: Engine, checkpoint: str) -> Weights:
    """Reads a checkpoint's or an adapter's folder, or raises `UserError` if it is not the engine's.

    It blocks, and any thread may call it.
    """
    with _open_checkpoint(engine, checkpoint, optimizer=False) as state:
        tensors_in_memory = dict(state.weights.tensors)
        weights = dataclasses.replace(state.weights, tensors=tensors_in_memory)
        engine.check_weights(weights)
        return weights


@contextlib.contextmanager
def _open_checkpoint(engine: Engine, checkpoint: str, *, optimizer: bool) -> Iterator[ModelState]:
    """Opens a folder lazily, and names it in any `UserError` that the block raises."""
    with error_prefix(f"checkpoint {checkpoint}"):
        _reject_remote_checkpoint(checkpoint)
        with open_folder(
            Path(checkpoint),
            engine.info.name,
            engine.fingerprint,
            engine.layers,
            optimizer=optimizer,
        ) as state:
            engine.check_quantization(state.weights)
            yield state


def check_checkpoint(
    checkpoint: str | None,
    spec: ModelSpec | None,
    base_model: str,
    read_metadata: Callable[[], ModelMetadata] | None,
) -> ModelSpec | None:
    """Implements `UnloadedModel.check_checkpoint` for a folder, without loading the base model.

    `read_metadata` gives the base model's layers, if the backend can without loading its weights.
    """
    names_targets = bool(spec and spec.target_modules)
    if checkpoint is None:
        if spec and read_metadata and names_targets:
            return resolve_targets(plain_spec(spec), read_metadata())
        return spec and plain_spec(spec)
    with error_prefix(f"checkpoint {checkpoint}"):
        _reject_remote_checkpoint(checkpoint)
        folder = Path(checkpoint)
        fingerprint = fingerprint_of(base_model)
        check_folder_base(folder, base_model, fingerprint)
        saved = presumed_spec(folder, spec or ModelSpec())
        is_peft = is_peft_adapter(folder)
        metadata = read_metadata() if read_metadata and (is_peft or names_targets) else None
        if metadata and is_peft:
            layers = _UnloadedLayers(metadata)
            with open_folder(folder, base_model, fingerprint, layers, optimizer=False) as state:
                saved = state.weights.spec
                ParameterLayout(saved, metadata).check(state.weights.tensors)
        return spec and continued_spec(spec, saved, metadata, optimizer=False)


class _UnloadedLayers:
    """The `BaseLayers` of a base model whose weights have not been loaded."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self.groups = {target.name: target.group for target in metadata.targets}
        self.text_names = metadata.text_names

    def head_matches(self, parameter: str, values: Array) -> bool:
        """Assumes that the values match. They are compared once the model has loaded."""
        return True


def _reject_remote_checkpoint(checkpoint: str) -> None:
    path = server_path(checkpoint)
    if path:
        subject = "it is" if path == checkpoint else f"it stands for {path}, which is"
        raise UserError(f'{subject} on a Tinker server. Name that server with server="URL"')
