"""The `RemoteSampler` over vLLM servers. Its HTTP runs on an event loop and a thread of its own."""

import asyncio
import contextlib
import functools
import logging
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from tinsmith.backends.vllm.client import VllmClient, VllmInterruptedError
from tinsmith.backends.vllm.generation import (
    AsyncTokenCallback,
    SampleGeneration,
    current_weights,
    vllm_num_logprobs,
    vllm_temperature,
)
from tinsmith.backends.vllm.prompt_logprobs import VllmPromptScorer
from tinsmith.backends.vllm.replica import Timeouts
from tinsmith.backends.vllm.replica_pool import ReplicaPool, RequestAffinity
from tinsmith.backends.vllm.self_check import CHECK_SPEC, make_self_check_adapter
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.backends.vllm.storage import StoredWeights, WeightStorage
from tinsmith.backends.vllm.weight_sync import WeightSync
from tinsmith.core.errors import UserError
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampledToken, SampleRequest, SampleResult, TokenCallback
from tinsmith.core.weights import BaseModelInfo, Policy
from tinsmith.inference.stop_rules import StopRule
from tinsmith.system.tasks import gather_or_cancel

logger = logging.getLogger(__name__)

T = TypeVar("T")


class VllmSampler:
    """Samples on vLLM servers. Its public methods may be called from any thread or event loop."""

    def __init__(
        self,
        settings: InferenceSettings,
        info: BaseModelInfo,
        metadata: ModelMetadata,
        tokenizer: Tokenizer | None,
        api_key: str | None = None,
        *,
        managed_clients: Sequence[VllmClient] = (),
        timeouts: Timeouts = Timeouts(),  # noqa: B008  (it is frozen)
    ) -> None:
        """Returns once a server is up and has passed its checks.

        `managed_clients` take the place of the settings' URLs. Their servers end when this process
        does, so nothing is unloaded from them at the end.
        """
        self._info = info
        self._metadata = metadata
        self._tokenizer = tokenizer
        self._timeouts = timeouts
        self._is_managed = bool(managed_clients)
        self._started: Future[None] = Future()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        # A client takes a function that returns its URL, which for the user's servers is constant.
        clients = managed_clients or [
            VllmClient(functools.partial(str, url), api_key) for url in settings.urls
        ]
        self._main_task = self._loop.create_task(self._main(settings, clients))
        self._thread = threading.Thread(
            target=self._run_loop, name="tinsmith-vllm-client", daemon=True
        )
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.close()
            raise

    @property
    def capacity(self) -> int:
        """The most tokens that a prompt and its sample may have together."""
        return min(self._pool.server_info.max_model_len, self._info.context_length)

    async def sample(
        self, policy: Policy, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> SampleResult:
        """Runs the request on the sampler's own loop, and calls `on_token` on the caller's."""
        self._reject_unsupported(request)
        if not self._thread.is_alive():
            raise UserError("the server is stopping")
        caller_loop = asyncio.get_running_loop()

        async def call_on_token(token: SampledToken) -> None:
            if on_token and not result.done():
                on_token(token)

        async def relay_token(token: SampledToken) -> None:
            await _run_on(caller_loop, call_on_token(token))

        sampling = self._sample(policy, request, relay_token if on_token else None)
        result = _run_on(self._loop, sampling)
        return await result

    async def wait_until_idle(self) -> None:
        """Waits for whatever cancelled samples have left running, such as a reload of weights."""

        async def wait_for_other_tasks() -> None:
            permanent_tasks = {self._main_task, asyncio.current_task(), *self._background_tasks}
            while other_tasks := asyncio.all_tasks() - permanent_tasks:
                await asyncio.wait(other_tasks)

        await _run_on(self._loop, wait_for_other_tasks())

    def close(self) -> None:
        """Cancels the samples in progress, and leaves the servers as they were found."""
        stop = self._closing.set if self._started.done() else self._main_task.cancel
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(stop)
        self._thread.join()

    def _run_loop(self) -> None:
        with (
            asyncio.Runner(loop_factory=lambda: self._loop) as runner,
            contextlib.suppress(asyncio.CancelledError),
        ):
            runner.get_loop().run_until_complete(self._main_task)

    async def _main(self, settings: InferenceSettings, clients: Sequence[VllmClient]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await self._start(stack, settings, clients)
            except Exception as error:
                self._started.set_exception(error)
                return
            self._started.set_result(None)
            await self._closing.wait()

    async def _start(
        self,
        stack: contextlib.AsyncExitStack,
        settings: InferenceSettings,
        clients: Sequence[VllmClient],
    ) -> None:
        """Connects to the servers, and pushes what undoes that onto `stack`."""
        for client in clients:
            stack.push_async_callback(client.close)
        storage = WeightStorage(settings.lora_base, self._info.name)
        stack.callback(storage.close)
        zero_adapter = self._write_zero_adapter(storage)
        self._pool = ReplicaPool(
            clients, self._info, settings.max_connections, self._timeouts, zero_adapter
        )
        self._weight_sync = WeightSync(
            self._pool, storage, self._info, self._metadata, managed=self._is_managed
        )
        await self._pool.start()
        stack.push_async_callback(self._shut_down, zero_adapter)
        await self._prepare_replicas(storage, zero_adapter)
        self._background_tasks = [
            asyncio.create_task(self._pool.monitor(replica)) for replica in self._pool.replicas
        ]
        self._background_tasks.append(asyncio.create_task(self._collect_garbage_forever()))

    def _write_zero_adapter(self, storage: WeightStorage) -> StoredWeights | None:
        """Writes an adapter that changes nothing, on the model's first ordinary linear layer."""
        for target in self._metadata.targets:
            if target.group != "train_unembed" and not target.stack:
                return storage.write_adapter("blank", CHECK_SPEC, make_self_check_adapter([target]))
        return None

    async def _prepare_replicas(
        self, storage: WeightStorage, zero_adapter: StoredWeights | None
    ) -> None:
        """Unloads the adapters of Tinsmith processes that died, and loads the zero adapter.

        That load shows at start-up whether each server can read `storage`.
        """
        for replica in self._pool.replicas:
            if not replica.is_up:
                continue
            for name in replica.server_info.adapters:
                if name.startswith(storage.abandoned_prefixes):
                    await replica.unload_adapter(name)
            if zero_adapter and replica.server_info.enable_lora:
                with contextlib.suppress(VllmInterruptedError):
                    await replica.load_adapter(zero_adapter)

    async def _collect_garbage_forever(self) -> None:
        while True:
            await asyncio.sleep(self._timeouts.poll)
            await self._weight_sync.collect_garbage()

    async def _shut_down(self, zero_adapter: StoredWeights | None) -> None:
        """Cancels all work, and takes this process's weights off servers that will outlive it."""
        # The cancelling is repeated, because httpx can swallow a cancellation while it connects.
        while other_tasks := asyncio.all_tasks() - {self._main_task}:
            for task in other_tasks:
                task.cancel()
            await asyncio.wait(other_tasks, timeout=self._timeouts.poll)
        if self._is_managed:
            return
        replicas = self._pool.replicas
        try:
            async with asyncio.timeout(self._timeouts.shutdown):
                await self._weight_sync.collect_garbage(everything=True)
                for replica in replicas:
                    if zero_adapter and replica.is_up and replica.server_info.enable_lora:
                        await replica.unload_adapter(zero_adapter.name)
                await gather_or_cancel(replica.restore_base_weights() for replica in replicas)
        except (TimeoutError, VllmInterruptedError, UserError) as error:
            reason = str(error) or "it did not answer"
            logger.warning("A vLLM server may still hold trained weights: %s", reason)

    def _reject_unsupported(self, request: SampleRequest) -> None:
        """Raises `UserError` for any part of the request that the servers cannot honour."""
        server_info = self._pool.server_info
        if request.images:
            raise UserError("images are not offered when sampling with vLLM")
        if len(request.prompt) >= server_info.max_model_len:
            raise UserError(
                "prompt: vLLM needs space for one more token within its max_model_len, "
                f"{server_info.max_model_len}"
            )
        vllm_temperature(request.params.temperature)
        top_k_by_field = {
            "topk_sample_logprobs": request.top_logprobs,
            "topk_prompt_logprobs": request.scoring.top_k,
        }
        for field_name, top_k in top_k_by_field.items():
            needed = vllm_num_logprobs(top_k, self._info.vocab_size)
            if needed > server_info.max_logprobs:
                raise UserError(
                    f"{field_name} of {top_k} needs vLLM to be started with a --max-logprobs of "
                    f"{needed} or more"
                )

    async def _sample(
        self, policy: Policy, request: SampleRequest, on_token: AsyncTokenCallback | None
    ) -> SampleResult:
        vocab_size = self._info.vocab_size
        affinity = RequestAffinity(request.user, request.prompt)
        stop_rule = StopRule(request, self._metadata.eos_tokens, self._tokenizer)
        # This reference keeps the weights stored until the prompt has been scored with them.
        initial_weights = current_weights(policy)
        generations = [
            SampleGeneration(request, index, policy, stop_rule, vocab_size, on_token)
            for index in range(request.num_samples)
        ]
        stored = await self._weight_sync.ensure_stored(initial_weights)
        samples = await gather_or_cancel(
            generation.run(self._pool, self._weight_sync, affinity) for generation in generations
        )
        scores = await VllmPromptScorer(request, stored, self._pool, affinity, vocab_size).run()
        cached_tokens = min(generation.cached_tokens or 0 for generation in generations)
        return SampleResult(samples, scores, cached_tokens)


def _run_on(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]
) -> asyncio.Future[T]:
    """Runs a coroutine on another thread's loop. Cancelling the future cancels it there."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))
