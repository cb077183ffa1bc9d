"""One base model's engine: the asynchronous front of a backend and a sampler."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.protocols import Backend, ColocatedSampler, RemoteSampler, Sampler, Tokenizer
from tinsmith.core.sampling import SampleRequest, SampleResult, SamplerStats, TokenCallback
from tinsmith.core.training import (
    AdamParams,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.core.weights import (
    BaseLayers,
    BaseModelInfo,
    InFlightWeights,
    ModelSpec,
    ModelState,
    Policy,
    Weights,
)
from tinsmith.engine import validation
from tinsmith.engine.activity import Activity
from tinsmith.engine.colocation import Colocation, Side
from tinsmith.engine.device_loop import DeviceLoop, UserDevice
from tinsmith.engine.end_of_turn import initial_adapter
from tinsmith.engine.model_queue import ModelQueue, OffloadPool
from tinsmith.engine.sampler_log import SamplerLog
from tinsmith.formats.fingerprint import are_different_models, fingerprint_of
from tinsmith.formats.lora_targets import resolve_targets
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.losses.registry import resolve_loss
from tinsmith.system.futures import KeyedLock, spawn, wait_until_done

logger = logging.getLogger(__name__)


class Engine:
    """Validates the calls on one base model, and runs each model's calls in order.

    A call takes its place in its model's queue when it is made, whether or not its result is
    awaited. That is why these methods return awaitables and are not coroutines. Bad input is
    reported without waiting for that place. Call everything from one event loop.
    """

    def __init__(
        self,
        backend: Backend,
        sampler: Sampler | RemoteSampler,
        offload_pool: OffloadPool | None = None,
        tokenizer: Tokenizer | None = None,
        colocated: ColocatedSampler | None = None,
        chat: ChatFormat | None = None,
        user_of: Callable[[str], str] | None = None,
        *,
        is_quantization_chosen: bool = False,
    ) -> None:
        """Starts the device thread.

        Without `offload_pool`, train states never leave memory. `colocated` is given if a remote
        sampler shares the trainer's device. `chat` is the format of the models that bring none of
        their own. `user_of` gives the user who owns a model id, since users get equal shares of the
        device. By default all models have the same user. `is_quantization_chosen` says that the
        base model's quantization was asked for, so that it holds for any checkpoint.
        """
        self.tokenizer = tokenizer
        self.fingerprint = backend.info.fingerprint or fingerprint_of(backend.info.name)
        self.user_of = user_of or (lambda model_id: "")
        # The tokens of all requests that have succeeded, by their use.
        self.token_counts = {"trained": 0, "scored": 0, "prompt": 0, "sampled": 0}
        self.activity = Activity()
        self._backend = backend
        self._sampler = sampler
        self.default_chat = chat or ChatFormat()
        self._offload_pool = offload_pool
        self._is_quantization_chosen = is_quantization_chosen
        self._models: dict[str, ModelQueue] = {}
        self._logged_notices: set[str] = set()
        self._matching_lock = KeyedLock()
        if isinstance(sampler, RemoteSampler):
            self._device = DeviceLoop(None)
        else:
            self._device = DeviceLoop(sampler, SamplerLog(backend, sampler).log_if_due)
        self._colocation: Colocation | None = None
        if colocated:
            self._colocation = Colocation(functools.partial(self._switch_memory_to, colocated))

    def close(self) -> None:
        """Stops the device thread, and cancels unfinished work."""
        self._device.close()

    @property
    def info(self) -> BaseModelInfo:
        return self._backend.info

    @property
    def layers(self) -> BaseLayers:
        return self._backend.layers

    @property
    def metadata(self) -> ModelMetadata:
        return self._backend.metadata

    @property
    def capacity(self) -> int:
        """The most tokens that a prompt and its sample can have together."""
        return min(self.info.context_length, self._sampler.capacity)

    def sampler_stats(self) -> SamplerStats | None:
        """Returns a copy of the built-in sampler's totals, or None for a remote sampler."""
        if isinstance(self._sampler, RemoteSampler):
            return None
        return dataclasses.replace(self._sampler.stats)

    def peak_memory(self) -> int | None:
        return self._backend.peak_memory()

    def __contains__(self, model_id: str) -> bool:
        return model_id in self._models

    def spec(self, model_id: str) -> ModelSpec:
        return self._model(model_id).spec

    def check_base(self, fingerprint: str | None) -> None:
        """Raises `UserError` if the fingerprint is that of another base model."""
        if are_different_models(fingerprint, self.fingerprint):
            raise UserError(
                f"the checkpoint was trained on another base model: {self.info.name} has had its "
                "weights replaced since. Serve a copy of the weights that it was trained on"
            )

    def check_quantization(self, weights: Weights, *, resuming: bool = False) -> None:
        """Raises `UserError` if the weights were trained on the base in another quantization.

        Where this one was chosen, it only warns, unless a client is `resuming` its training.
        """
        trained_with = weights.base_quantization or "none"
        held_with = self.info.quantization or "none"
        if trained_with == held_with:
            return
        problem = (
            f"the checkpoint records quantization {trained_with}, and {self.info.name} is loaded "
            f"with {held_with}, which gives other results"
        )
        if not self._is_quantization_chosen:
            raise UserError(
                f"{problem}. Set the quantization of the server or the run to {trained_with} for "
                f"the trained ones, or to {held_with} to accept these"
            )
        if resuming:
            raise UserError(
                f"{problem}. Resume on a server with --quantization {trained_with}, "
                "or load the weights without their optimizer"
            )
        self._log_once(f"As was asked for, {problem}.")

    def check_weights(self, weights: Weights) -> None:
        """Raises `UserError` unless the weights are for this base model, with the right tensors.

        Any thread may call this.
        """
        self.check_base(weights.base_fingerprint)
        self.info.check_can_hold(weights.spec)
        self.check_quantization(weights)
        ParameterLayout(weights.spec, self._backend.metadata).check(weights.tensors)

    def create_model(
        self, model_id: str, spec: ModelSpec, to_learn: ChatFormat | None = None
    ) -> Awaitable[None]:
        """Creates a newly initialized model.

        `to_learn` is the chat format that it will be trained in. If the base model has never seen
        that format's end of turn, an adapter also covers the output head: see `end_of_turn.py`.
        """

        async def create(model: ModelQueue) -> None:
            if spec.target_modules is not None:
                model.spec = await self.match_targets(
                    model_id, lambda: resolve_targets(spec, self.metadata)
                )
            weights = None
            if to_learn and spec.is_lora:
                eos = self.tokenizer.eos_token if self.tokenizer else None
                weights = await asyncio.to_thread(
                    initial_adapter, self.info.name, self.metadata, model.spec, to_learn, eos
                )
            if weights:
                await model.create(lambda: model.restore_in_backend(ModelState(weights)))
            else:
                await model.create(lambda: self._backend.create(model_id, model.spec))

        return self._add_model(model_id, spec, create)

    async def match_targets(self, model_id: str, match: Callable[[], ModelSpec]) -> ModelSpec:
        """Runs a function that matches a model's `target_modules`, which may take seconds.

        Each user has one such call at a time, so that none can take every thread.
        """
        async with self._matching_lock(self.user_of(model_id)):
            return await asyncio.to_thread(match)

    def restore_model(self, model_id: str, state: ModelState) -> Awaitable[None]:
        """Creates a model from a saved state."""

        async def restore(model: ModelQueue) -> None:
            await model.create(lambda: model.restore_in_backend(state))

        return self._add_model(model_id, state.weights.spec, restore)

    def create_offloaded_model(
        self, model_id: str, spec: ModelSpec, make_folder: Callable[[], Awaitable[Path]]
    ) -> Awaitable[None]:
        """Creates a model whose state stays on disk until it is used.

        The model takes over the scratch folder that `make_folder` returns. The caller has already
        checked that its tensors fit the base model.
        """

        async def create(model: ModelQueue) -> None:
            model.create_offloaded(await make_folder())

        return self._add_model(model_id, spec, create)

    def replace_model(
        self,
        model_id: str,
        state: Awaitable[ModelState],
        fit: Callable[[ModelState, ModelSpec], ModelState] = lambda state, spec: state,
    ) -> Awaitable[None]:
        """Gives a model another state.

        `fit` adapts the state to the spec that the model has by then, or raises `UserError`.
        """
        model = self._model(model_id)

        async def replace() -> None:
            await model.replace(fit(await state, model.spec))
            model.failed_passes = 0

        return model.enqueue(replace)

    def offload_model(self, model_id: str) -> Awaitable[bool]:
        """Moves a model's state to disk until its next call. Gives whether its memory is free."""
        model = self._model(model_id)
        return model.enqueue(model.offload)

    def remove_model(self, model_id: str) -> Awaitable[None]:
        """Refuses any further calls on a model, and frees it after those that it has accepted."""
        model = self._model(model_id)
        del self._models[model_id]
        return model.enqueue(model.remove)

    def enqueue(
        self, model_id: str, work: Callable[[ModelQueue], Awaitable[None]]
    ) -> Awaitable[None]:
        """Runs `work` on a model after the calls made so far, and before any later one."""
        model = self._model(model_id)
        return model.enqueue(lambda: work(model))

    def forward_backward(
        self, model_id: str, data: Iterable[Datum], loss: LossSpec, *, backward: bool
    ) -> Awaitable[ForwardBackwardResult]:
        """Computes the loss, and with `backward` adds its gradient to the model's pending one.

        `data` is read and validated on a worker thread while the call waits in the queue.
        """
        model = self._model(model_id)
        user = self.user_of(model_id)
        validating = spawn(asyncio.to_thread(self._validate_data, data, loss, model.spec))

        async def run() -> ForwardBackwardResult:
            try:
                valid_data = await validating
                async with model.resident(), self._use_memory("trainer"):
                    job = self._backend.forward_backward(
                        model_id, valid_data, loss, backward=backward, pause=self._device.pause
                    )
                    result = await self._device.run(job, user)
            except Exception:
                if backward:
                    model.failed_passes += 1
                raise
            num_tokens = sum(len(datum.tokens) for datum in valid_data)
            self.token_counts["trained" if backward else "scored"] += num_tokens
            self.activity.record_forward_backward(
                user, model_id, valid_data, loss, result, backward
            )
            return result

        async def fail_early_or_wait(
            queued: Awaitable[ForwardBackwardResult],
        ) -> ForwardBackwardResult:
            await asyncio.shield(validating)
            return await queued

        return spawn(fail_early_or_wait(model.enqueue(run)))

    def optim_step(self, model_id: str, params: AdamParams) -> Awaitable[OptimStepResult]:
        """Applies a model's pending gradient."""
        model = self._model(model_id)
        user = self.user_of(model_id)
        validation.check_adam(params)

        async def run() -> OptimStepResult:
            async with model.resident(), self._use_memory("trainer"):
                result = await self._device.call(lambda: self._backend.step(model_id, params), user)
            self.activity.record_optim_step(user, model_id, params, result)
            result = dataclasses.replace(result, failed_passes=model.failed_passes)
            model.failed_passes = 0
            return result

        return model.enqueue(run)

    def export(
        self, model_id: str, *, optimizer: bool, after: asyncio.Future[Any] | None = None
    ) -> Awaitable[ModelState]:
        """Copies a model's state. At the head of the queue, it first waits for `after` to end."""
        model = self._model(model_id)

        async def run() -> ModelState:
            await wait_until_done(after)
            return await model.export(optimizer=optimizer)

        return model.enqueue(run)

    def save(self, model_id: str, write: Callable[[ModelState], None]) -> Awaitable[None]:
        """Lets `write` read a model's state in place, while the model's later calls wait."""
        model = self._model(model_id)
        return model.enqueue(lambda: model.save(write))

    def write_weights(self, model_id: str) -> Awaitable[Path]:
        """Writes a model's weights to a scratch folder, which the caller must delete."""
        model = self._model(model_id)
        return model.enqueue(model.write_weights)

    def publish(self, model_id: str) -> Awaitable[Weights]:
        """Copies a model's weights, for sampling."""

        async def weights_of(exporting: Awaitable[ModelState]) -> Weights:
            state = await exporting
            return state.weights

        return spawn(weights_of(self.export(model_id, optimizer=False)))

    def sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> Awaitable[SampleResult]:
        """Samples from a policy. Cancelling the result stops the work."""
        if not request.images:
            return self._start_sample(policy, self._validate_sample(policy, request), on_token)

        async def validate_in_thread_and_sample() -> SampleResult:
            # Validation decodes the images, which is too slow for the event loop.
            valid_request = await asyncio.to_thread(self._validate_sample, policy, request)
            return await self._start_sample(policy, valid_request, on_token)

        return spawn(validate_in_thread_and_sample())

    def _start_sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None
    ) -> asyncio.Future[SampleResult]:
        async def sample_remotely(sampler: RemoteSampler) -> SampleResult:
            async with self._use_memory("sampler"):
                return await sampler.sample(policy, request, on_token)

        future: asyncio.Future[SampleResult]
        if isinstance(self._sampler, RemoteSampler):
            future = spawn(sample_remotely(self._sampler))
        else:
            future = self._device.sample(policy, request, on_token)
        future.add_done_callback(functools.partial(self._record_sample, len(request.prompt)))
        return future

    def _record_sample(self, prompt_tokens: int, future: asyncio.Future[SampleResult]) -> None:
        if future.cancelled() or future.exception():
            return
        result = future.result()
        self.token_counts["prompt"] += prompt_tokens
        self.token_counts["sampled"] += sum(len(sample.tokens) for sample in result.samples)
        self.activity.record_sample(prompt_tokens, result)

    def _validate_sample(self, policy: Policy, request: SampleRequest) -> SampleRequest:
        request = validation.checked_sample(request, self._backend, self._sampler.capacity)
        return _with_end_of_turn_stop(request, policy)

    def _validate_data(
        self, data: Iterable[Datum], loss_spec: LossSpec, spec: ModelSpec
    ) -> list[Datum]:
        loss = resolve_loss(loss_spec)
        if loss.notice:
            self._log_once(loss.notice)
        return validation.checked_data(data, loss, spec, self._backend)

    def _log_once(self, notice: str) -> None:
        if notice not in self._logged_notices:
            self._logged_notices.add(notice)
            logger.warning(notice)

    def _add_model(
        self, model_id: str, spec: ModelSpec, create: Callable[[ModelQueue], Awaitable[None]]
    ) -> Awaitable[None]:
        """Adds a model whose queue starts with `create`, and drops the model if that fails."""
        validation.check_spec(spec)
        self.info.check_can_hold(spec)
        if model_id in self._models:
            raise UserError(f"model {model_id!r} already exists")
        use_memory = functools.partial(self._use_memory, "trainer")
        device = UserDevice(self._device, self.user_of(model_id), use_memory)
        model = ModelQueue(
            model_id,
            spec,
            self._backend,
            self.fingerprint,
            self.default_chat,
            device,
            self._offload_pool,
        )
        self._models[model_id] = model

        async def create_or_drop() -> None:
            try:
                await create(model)
            except Exception:
                self._models.pop(model_id, None)
                raise

        return model.enqueue(create_or_drop)

    def _model(self, model_id: str) -> ModelQueue:
        if model_id not in self._models:
            raise NotFoundError(
                f"model {model_id!r} is not loaded: its session has finished. "
                "Create a training client from its last saved state."
            )
        return self._models[model_id]

    def _use_memory(self, side: Side) -> contextlib.AbstractAsyncContextManager[None]:
        """Keeps the device's memory with one side, if the sampler is colocated with the trainer."""
        return self._colocation.use_memory(side) if self._colocation else contextlib.nullcontext()

    async def _switch_memory_to(self, colocated: ColocatedSampler, side: Side) -> None:
        """Has the other side give up the device's memory."""
        if side == "trainer":
            await colocated.sleep()
            return
        try:
            await self._device.call(self._backend.release_memory)
        finally:
            await colocated.wake()


def _with_end_of_turn_stop(request: SampleRequest, policy: Policy) -> SampleRequest:
    """Makes the ends of a turn that the weights were trained with count as EOS."""
    weights = policy.latest if isinstance(policy, InFlightWeights) else policy
    params = request.params
    if weights is None or not weights.chat.stop_tokens or not params.stop_at_eos:
        return request
    stop_tokens = (*params.stop_tokens, *weights.chat.stop_tokens)
    params = dataclasses.replace(params, stop_tokens=stop_tokens)
    return dataclasses.replace(request, params=params)
