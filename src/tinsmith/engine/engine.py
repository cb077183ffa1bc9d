"""One base model's engine: its models, their requests in order, and sampling."""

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
from tinsmith.engine.device_loop import DeviceLoop, Share
from tinsmith.engine.end_of_turn import initial_adapter
from tinsmith.engine.model_queue import ModelQueue, OffloadPool, ended, spawn
from tinsmith.engine.sampler_log import SamplerLog
from tinsmith.formats.fingerprint import are_different_models, fingerprint_of
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.losses.registry import resolve_loss

logger = logging.getLogger(__name__)


class Engine:
    """A call takes its place in its model's queue at once, whether or not its result is awaited.

    Bad input is reported without waiting for that place. Call everything from one event loop.
    """

    def __init__(
        self,
        backend: Backend,
        sampler: Sampler | RemoteSampler,
        parking: OffloadPool | None = None,
        tokenizer: Tokenizer | None = None,
        colocated: ColocatedSampler | None = None,
        chat: ChatFormat | None = None,
        user_of: Callable[[str], str] | None = None,
    ) -> None:
        """`chat` is the format of the models that bring none of their own."""
        self.tokenizer = tokenizer
        self._chat = chat or ChatFormat()
        self.fingerprint = backend.info.fingerprint or fingerprint_of(backend.info.name)
        self.user_of = user_of or (lambda model_id: "")
        self.tokens = dict.fromkeys(
            ("trained", "scored", "prompt", "sampled"), 0
        )  # of requests that have succeeded
        self.activity = Activity()
        self._backend = backend
        self._sampler = sampler
        if isinstance(sampler, RemoteSampler):
            self._device = DeviceLoop(None)
        else:
            self._device = DeviceLoop(sampler, SamplerLog(backend, sampler).stepped)
        self._colocation = (
            Colocation(functools.partial(self._hand_to, colocated)) if colocated else None
        )
        self._parking = parking
        self._models: dict[str, ModelQueue] = {}
        self._notices: set[str] = set()

    @property
    def info(self) -> BaseModelInfo:
        return self._backend.info

    @property
    def layers(self) -> BaseLayers:
        return self._backend.layers

    @property
    def capacity(self) -> int:
        """The most tokens that a prompt and its sample can have."""
        return min(self.info.context_length, self._sampler.capacity)

    def sampler_stats(self) -> SamplerStats | None:
        """Returns a copy of the built-in sampler's, or None for a sampler that runs elsewhere."""
        return (
            None
            if isinstance(self._sampler, RemoteSampler)
            else dataclasses.replace(self._sampler.stats)
        )

    def peak_memory(self) -> int | None:
        return self._backend.peak_memory()

    def __contains__(self, model_id: str) -> bool:
        return model_id in self._models

    def check_base(self, fingerprint: str | None) -> None:
        """Raises `UserError` if weights that record this fingerprint were trained on another base model."""
        if are_different_models(fingerprint, self.fingerprint):
            raise UserError(
                "the checkpoint was trained on another base model: "
                f"{self.info.name} has had its weights replaced "
                "since. Serve a copy of the weights that it was trained on"
            )

    def check_weights(self, weights: Weights) -> None:
        """Raises `UserError` unless they are of this base model, and fit it exactly. Any thread may call this."""
        self.check_base(weights.base_fingerprint)
        ParameterLayout(weights.spec, self._backend.metadata).check(weights.tensors)

    def spec(self, model_id: str) -> ModelSpec:
        return self._model(model_id).spec

    def create_model(
        self, model_id: str, spec: ModelSpec, to_learn: ChatFormat | None = None
    ) -> Awaitable[None]:
        """If the base model has never seen the end of turn that an adapter is `to_learn`, the head is adapted too."""

        async def create(model: ModelQueue) -> None:
            weights = None
            if to_learn and spec.is_lora:
                eos = self.tokenizer.eos_token if self.tokenizer else None
                metadata = self._backend.metadata
                weights = await asyncio.to_thread(
                    initial_adapter, self.info.name, metadata, spec, to_learn, eos
                )
            if weights:
                await model.create(lambda: model.restore(ModelState(weights)))
            else:
                await model.create(lambda: self._backend.create(model_id, spec))

        return self._create(model_id, spec, create)

    def restore_model(self, model_id: str, state: ModelState) -> Awaitable[None]:
        return self._create(
            model_id, state.weights.spec, lambda model: model.create(lambda: model.restore(state))
        )

    def adopt_model(
        self, model_id: str, spec: ModelSpec, folder: Callable[[], Awaitable[Path]]
    ) -> Awaitable[None]:
        """Creates a model that is parked from the start. It takes over the folder, which is known to fit."""

        async def adopt(model: ModelQueue) -> None:
            model.start_parked(await folder())

        return self._create(model_id, spec, adopt)

    def replace_model(self, model_id: str, state: Awaitable[ModelState]) -> Awaitable[None]:
        """Gives a model another state of the same spec."""
        model = self._model(model_id)

        async def work() -> None:
            await model.replace(await state)
            model.failed_passes = 0

        return model.enqueue(work)

    def in_turn(
        self, model_id: str, work: Callable[[ModelQueue], Awaitable[None]]
    ) -> Awaitable[None]:
        """Runs `work` after the calls that have been made, and before any that are made later."""
        model = self._model(model_id)
        return model.enqueue(lambda: work(model))

    def offload_model(self, model_id: str) -> Awaitable[bool]:
        """Its next call brings it back."""
        model = self._model(model_id)
        return model.enqueue(model.park)

    def remove_model(self, model_id: str) -> Awaitable[None]:
        """Takes effect after the calls that came before it."""
        model = self._model(model_id)
        del self._models[model_id]
        return model.enqueue(model.remove)

    def forward_backward(
        self, model_id: str, data: Iterable[Datum], loss: LossSpec, *, backward: bool
    ) -> Awaitable[ForwardBackwardResult]:
        model, user = self._model(model_id), self.user_of(model_id)
        checked = spawn(asyncio.to_thread(self._checked_data, data, loss, model.spec))

        async def work() -> ForwardBackwardResult:
            try:
                valid = await checked
                async with model.resident(), self._turn("trainer"):
                    job = self._backend.forward_backward(
                        model_id, valid, loss, backward=backward, pause=self._device.pause
                    )
                    result = await self._device.run(job, user)
            except Exception:
                model.failed_passes += backward
                raise
            self.tokens["trained" if backward else "scored"] += sum(
                len(datum.tokens) for datum in valid
            )
            self.activity.record_forward_backward(user, model_id, valid, loss, result, backward)
            return result

        async def reply(queued: Awaitable[ForwardBackwardResult]) -> ForwardBackwardResult:
            await asyncio.shield(checked)
            return await queued

        return spawn(reply(model.enqueue(work)))

    def optim_step(self, model_id: str, params: AdamParams) -> Awaitable[OptimStepResult]:
        model, user = self._model(model_id), self.user_of(model_id)
        validation.check_adam(params)

        async def work() -> OptimStepResult:
            async with model.resident(), self._turn("trainer"):
                result = await self._device.call(lambda: self._backend.step(model_id, params), user)
            self.activity.record_optim_step(user, model_id, params, result)
            failed, model.failed_passes = model.failed_passes, 0
            return dataclasses.replace(result, failed_passes=failed)

        return model.enqueue(work)

    def export(
        self, model_id: str, *, optimizer: bool, after: asyncio.Future[Any] | None = None
    ) -> Awaitable[ModelState]:
        """When its turn has come, it still waits for `after` to end."""
        model = self._model(model_id)

        async def work() -> ModelState:
            await ended(after)
            return await model.export(optimizer=optimizer)

        return model.enqueue(work)

    def write_weights(self, model_id: str) -> Awaitable[Path]:
        """A checkpoint folder in the parking's scratch space, for the caller to delete."""
        model = self._model(model_id)
        return model.enqueue(model.write_weights)

    def publish(self, model_id: str) -> Awaitable[Weights]:
        async def weights(exported: Awaitable[ModelState]) -> Weights:
            return (await exported).weights

        return spawn(weights(self.export(model_id, optimizer=False)))

    def sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> Awaitable[SampleResult]:
        def check() -> SampleRequest:
            valid = validation.checked_sample(request, self._backend, self._sampler.capacity)
            return _stopping_at_end_of_turn(valid, policy)

        async def remotely(sampler: RemoteSampler, valid: SampleRequest) -> SampleResult:
            async with self._turn("sampler"):
                return await sampler.sample(policy, valid, on_token)

        def start(valid: SampleRequest) -> asyncio.Future[SampleResult]:
            if isinstance(self._sampler, RemoteSampler):
                future: asyncio.Future[SampleResult] = spawn(remotely(self._sampler, valid))
            else:
                future = self._device.sample(policy, valid, on_token)
            future.add_done_callback(functools.partial(self._count_sampled, len(valid.prompt)))
            return future

        async def after_decoding() -> SampleResult:
            return await start(await asyncio.to_thread(check))

        return spawn(after_decoding()) if request.images else start(check())

    def close(self) -> None:
        self._device.close()

    def _create(
        self, model_id: str, spec: ModelSpec, create: Callable[[ModelQueue], Awaitable[None]]
    ) -> Awaitable[None]:
        validation.check_spec(spec)
        if model_id in self._models:
            raise UserError(f"model {model_id!r} already exists")
        share = Share(
            self._device, self.user_of(model_id), functools.partial(self._turn, "trainer")
        )
        model = self._models[model_id] = ModelQueue(
            model_id, spec, self._backend, self.fingerprint, self._chat, share, self._parking
        )

        async def work() -> None:
            try:
                await create(model)
            except Exception:
                self._models.pop(model_id, None)
                raise

        return model.enqueue(work)

    def _turn(self, side: Side) -> contextlib.AbstractAsyncContextManager[None]:
        return self._colocation.turn(side) if self._colocation else contextlib.nullcontext()

    async def _hand_to(self, colocated: ColocatedSampler, side: Side) -> None:
        if side == "trainer":
            return await colocated.sleep()
        try:
            await self._device.call(self._backend.release_memory)
        finally:
            await colocated.wake()

    def _model(self, model_id: str) -> ModelQueue:
        if model_id not in self._models:
            raise NotFoundError(
                f"model {model_id!r} is not loaded: its session has finished. "
                "Create a training client from its last saved state."
            )
        return self._models[model_id]

    def _count_sampled(self, prompt_tokens: int, done: asyncio.Future[SampleResult]) -> None:
        if not (done.cancelled() or done.exception()):
            self.tokens["prompt"] += prompt_tokens
            self.tokens["sampled"] += sum(len(sample.tokens) for sample in done.result().samples)
            self.activity.sampled(prompt_tokens, done.result())

    def _checked_data(self, data: Iterable[Datum], asked: LossSpec, spec: ModelSpec) -> list[Datum]:
        loss = resolve_loss(asked)
        if loss.notice and loss.notice not in self._notices:
            self._notices.add(loss.notice)
            logger.warning(loss.notice)
        return validation.checked_data(data, loss, spec, self._backend)


def _stopping_at_end_of_turn(request: SampleRequest, policy: Policy) -> SampleRequest:
    """Makes the end of turn that the weights were trained with count as EOS."""
    weights = policy.latest if isinstance(policy, InFlightWeights) else policy
    params = request.params
    if weights is None or weights.chat.end_of_turn is None or not params.stop_at_eos:
        return request
    params = dataclasses.replace(
        params, stop_tokens=(*params.stop_tokens, weights.chat.end_of_turn)
    )
    return dataclasses.replace(request, params=params)
