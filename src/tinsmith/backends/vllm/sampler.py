"""The `RemoteSampler` over vLLM servers. Its HTTP runs on an event loop and a thread of its own."""

import asyncio
import contextlib
import functools
import logging
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future

from tinsmith.backends.vllm.client import Connection, Interrupted
from tinsmith.backends.vllm.generation import Drawing, current, top_to_ask, vllm_temperature
from tinsmith.backends.vllm.probes import probe_tensors
from tinsmith.backends.vllm.prompt_logprobs import Scoring
from tinsmith.backends.vllm.replica import Patience
from tinsmith.backends.vllm.replica_pool import Fleet, Route
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.backends.vllm.storage import WeightStorage
from tinsmith.backends.vllm.weight_sync import Parcels
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampledToken, SampleRequest, SampleResult, TokenCallback
from tinsmith.core.weights import BaseModelInfo, Policy
from tinsmith.inference.stop_rules import StopRule
from tinsmith.system.tasks import gather_or_cancel

logger = logging.getLogger(__name__)


class VllmSampler:
    def __init__(
        self,
        settings: InferenceSettings,
        info: BaseModelInfo,
        metadata: ModelMetadata,
        tokenizer: Tokenizer | None,
        api_key: str | None = None,
        *,
        our_servers: Sequence[Connection] = (),
        patience: Patience = Patience(),  # noqa: B008  (it is frozen)
    ) -> None:
        """Returns once a server is up and fit.

        `our_servers` take the place of the settings' urls, and end when we do.
        """
        self._info, self._metadata, self._tokenizer, self._patience = (
            info,
            metadata,
            tokenizer,
            patience,
        )
        self._outlive_us = not our_servers
        self._started: Future[None] = Future()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        servers = our_servers or [
            Connection(functools.partial(str, url), api_key) for url in settings.urls
        ]
        self._life = self._loop.create_task(self._live(settings, servers))
        self._thread = threading.Thread(target=self._run, name="tinsmith-vllm-client", daemon=True)
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.close()
            raise

    @property
    def capacity(self) -> int:
        return min(self._fleet.facts.max_model_len, self._info.context_length)

    async def sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> SampleResult:
        self._refuse_what_vllm_lacks(request)
        if not self._thread.is_alive():
            raise UserError("the server is stopping")
        caller = asyncio.get_running_loop()

        async def deliver(drawn: SampledToken) -> None:
            if on_token and not outcome.done():
                on_token(drawn)

        async def relay(drawn: SampledToken) -> None:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(deliver(drawn), caller))

        work = self._sample(policy, request, relay if on_token else None)
        outcome = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        return await outcome

    async def settle(self) -> None:
        """Waits for what cancelled samples have left running, such as a change of weights."""

        async def settle() -> None:
            while others := asyncio.all_tasks() - {
                self._life,
                asyncio.current_task(),
                *self._chores,
            }:
                await asyncio.wait(others)

        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(settle(), self._loop))

    def close(self) -> None:
        """Cancels the samples in progress, and leaves the servers as they were found."""
        with contextlib.suppress(RuntimeError):  # it has closed already
            self._loop.call_soon_threadsafe(
                self._closing.set if self._started.done() else self._life.cancel
            )
        self._thread.join()

    def _run(self) -> None:
        with (
            asyncio.Runner(loop_factory=lambda: self._loop) as runner,
            contextlib.suppress(asyncio.CancelledError),
        ):
            runner.get_loop().run_until_complete(self._life)

    async def _live(self, settings: InferenceSettings, servers: Sequence[Connection]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await self._start(stack, settings, servers)
            except Exception as error:
                self._started.set_exception(error)
                return
            self._started.set_result(None)
            await self._closing.wait()

    async def _start(
        self,
        stack: contextlib.AsyncExitStack,
        settings: InferenceSettings,
        servers: Sequence[Connection],
    ) -> None:
        for server in servers:
            stack.push_async_callback(server.close)
        storage = stack.enter_context(
            contextlib.closing(WeightStorage(settings.lora_base, self._info.name))
        )
        plain = [
            target
            for target in self._metadata.targets
            if target.group != "train_unembed" and not target.stack
        ]
        blank = storage.adapter("blank", 1, probe_tensors(plain[:1])) if plain else None
        self._fleet = Fleet(servers, self._info, settings.max_connections, self._patience, blank)
        self._parcels = Parcels(
            self._fleet, storage, self._info, self._metadata, managed=not self._outlive_us
        )
        await self._fleet.start()
        stack.push_async_callback(self._leave, [blank.name] if blank else [])
        for replica in (replica for replica in self._fleet.replicas if replica.is_up):
            for name in replica.facts.adapters:
                if name.startswith(storage.abandoned):
                    await replica.unload(name)
            if blank and replica.facts.enable_lora:
                with contextlib.suppress(Interrupted):
                    await replica.load(blank)  # which shows that it can read the stored weights
        self._chores = [
            asyncio.create_task(self._fleet.watch(replica)) for replica in self._fleet.replicas
        ]
        self._chores.append(asyncio.create_task(self._sweep()))

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._patience.poll)
            await self._parcels.sweep()

    async def _leave(self, adapters: Sequence[str]) -> None:
        while others := asyncio.all_tasks() - {
            self._life
        }:  # httpx can swallow a cancellation while it connects
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=self._patience.poll)
        if not self._outlive_us:
            return
        try:
            async with asyncio.timeout(self._patience.closing):
                await self._parcels.sweep(everything=True)
                for replica in self._fleet.replicas:
                    for name in adapters if replica.is_up and replica.facts.enable_lora else ():
                        await replica.unload(name)
                await gather_or_cancel(replica.restore() for replica in self._fleet.replicas)
        except (TimeoutError, Interrupted, UserError) as error:
            logger.warning(
                "A vLLM server may still hold trained weights: %s",
                str(error) or "it did not answer",
            )

    def _refuse_what_vllm_lacks(self, request: SampleRequest) -> None:
        facts = self._fleet.facts
        if request.images:
            raise UserError("images are not offered when sampling with vLLM")
        if len(request.prompt) >= facts.max_model_len:
            raise UserError(
                "prompt: vLLM needs room for one more token within its max_model_len, "
                f"{facts.max_model_len}"
            )
        vllm_temperature(request.params.temperature)
        counts = {
            "topk_sample_logprobs": request.top_logprobs,
            "topk_prompt_logprobs": request.scoring.top_k,
        }
        for name, count in counts.items():
            if (needed := top_to_ask(count, self._info.vocab_size)) > facts.max_logprobs:
                raise UserError(
                    f"{name} of {count} needs vLLM to be started with a --max-logprobs of "
                    f"{needed} or more"
                )

    async def _sample(
        self,
        policy: Policy,
        request: SampleRequest,
        on_token: Callable[[SampledToken], Awaitable[None]] | None,
    ) -> SampleResult:
        fleet, vocab, route = (
            self._fleet,
            self._info.vocab_size,
            Route(request.user, request.prompt),
        )
        stop = StopRule(request, self._metadata.eos_tokens, self._tokenizer)
        first = current(policy)  # held, so that its parcel lasts until the prompt is scored
        drawings = [
            Drawing(request, index, policy, stop, vocab, on_token)
            for index in range(request.num_samples)
        ]
        parcel = await self._parcels.of(first)
        samples = await gather_or_cancel(
            drawing.run(fleet, self._parcels, route) for drawing in drawings
        )
        scores = await Scoring(request, parcel, fleet, route, vocab).run()
        return SampleResult(
            samples, scores, min(drawing.cached_tokens or 0 for drawing in drawings)
        )
