"""One vLLM server: whether it is up, which weights and adapters it has, and how they are changed.

vLLM keeps a string for its model weights, `weight_version`, and puts it on each reply. Here that
is the *label*. Tinsmith sets it after each reload, and so can tell which weights gave a reply even
if the server has restarted or has other clients.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tenacity

from tinsmith.backends.vllm.client import (
    GENERATE_PATH,
    VllmClient,
    VllmInterruptedError,
    VllmRejectedError,
    VllmUnreachableError,
)
from tinsmith.backends.vllm.group_lock import GroupLock
from tinsmith.backends.vllm.self_check import CHECK_PARAMS, CHECK_PROMPT, logprob_tolerance
from tinsmith.backends.vllm.server_info import ServerInfo
from tinsmith.backends.vllm.storage import StoredWeights
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BASE_LABEL = "default"  # what a server starts with
_RELOADING_LABEL = "tinsmith-changing"
_CORRUPTED_LABEL = "tinsmith-damaged"
_SHARED_FOLDER_REMEDY = (
    "Set lora_base (--external-inference-lora-base) to a folder that both can read, at the same "
    "path. If vLLM runs under another account, give that folder a group of that account's, "
    "and run chmod g+rxs on it"
)


@dataclass(frozen=True)
class Timeouts:
    """The sampler's time limits and intervals, in seconds."""

    poll: float = 1  # between health checks, and between collections of unused weights
    health: float = 30  # for an answer to a health check
    outage: float = 600  # for any server to be up, which covers a restart with a large model
    outage_warning: float = 30  # between lines in the log during an outage
    # For other clients to finish with a server whose weights must change. It also limits the checks
    # of a server that joins, which wait in the same queue as its other requests.
    drain: float = 120
    shutdown: float = 120  # for unloading adapters and putting the base model back


def weights_label(weights: StoredWeights | None) -> str:
    """Returns the label that a server must have for these weights. An adapter needs the base's."""
    return weights.name if weights and weights.is_full_model else _BASE_LABEL


def start_detached(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task whose error is not logged as unretrieved if all its waiters are cancelled."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


class Replica:
    """This process's view of one server, and the requests that change what the server holds."""

    server_info: ServerInfo  # set by `mark_up`

    def __init__(
        self,
        client: VllmClient,
        max_connections: int,
        timeouts: Timeouts,
        zero_adapter: StoredWeights | None,
        on_unexpected_weights: Callable[[], None],
    ) -> None:
        self.client = client
        self.is_up = False
        self.last_error = f"{client.url} has not answered yet"
        # Requests share this lock if they need the same label, so no reload happens under one.
        self.weights_lock = GroupLock(max_connections)
        self.head_lock = GroupLock()  # keeps prompt scoring apart from adapters on the output head
        self.epoch = 0  # counts the times that the server turned out to have unexpected weights
        self._timeouts = timeouts
        self._zero_adapter = zero_adapter
        self._on_unexpected_weights = on_unexpected_weights
        self._label: str | None = None  # None while it is uncertain
        self._was_reloaded = False
        self._reference_logprobs: Array | None = None  # the base model's, before any reload
        self._reload_is_exact: bool | None = None  # None until it has been checked
        self._loaded_adapters: set[str] = set()
        # The server may have these too, since a load goes on after its request is cancelled.
        self._requested_adapters: set[str] = set()
        self._reload_lock = asyncio.Lock()
        self._adapter_lock = asyncio.Lock()
        self._interruptible_scopes: set[asyncio.Timeout] = set()

    @property
    def placeholder_adapter(self) -> StoredWeights | None:
        """The zero adapter, if a request that needs no adapter must still name one.

        On a CPU, vLLM would apply another request's output-head adapter to one that has none.
        """
        needs_one = self.server_info.enable_lora and self.server_info.device == "cpu"
        return self._zero_adapter if needs_one else None

    def model_name_for(self, adapter: StoredWeights | None) -> str:
        return adapter.name if adapter else self.server_info.served_model_name

    def mark_up(self, server_info: ServerInfo) -> None:
        """Starts using the server, which may have restarted and lost its weights."""
        self.server_info = server_info
        self.is_up = True
        self._label = None
        self._loaded_adapters &= server_info.adapters

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Lets `interrupt` end the block with `VllmInterruptedError`.

        A machine that vanishes closes no connection, so nothing else would end a wait for it.
        """
        try:
            async with asyncio.timeout(None) as scope:
                self._interruptible_scopes.add(scope)
                try:
                    yield
                finally:
                    self._interruptible_scopes.discard(scope)
        except TimeoutError:
            raise VllmInterruptedError(self.last_error) from None

    def interrupt(self, reason: str) -> None:
        """Ends every `interruptible` block, by making its timeout expire at once."""
        self.last_error = reason
        while self._interruptible_scopes:
            self._interruptible_scopes.pop().reschedule(0)

    # The model's weights

    async def fetch_label(self) -> str:
        reply = await self.client.get("/weight_info")
        return str(reply["weight_version"])

    def check_label(self, expected_label: str, epoch: int, actual_labels: set[str]) -> None:
        """Raises `VllmInterruptedError` unless a reply came from the expected weights alone.

        `epoch` is the one in which the request began. A mismatch starts a new epoch, and so
        interrupts all the replica's other work too.
        """
        if epoch == self.epoch and actual_labels != {expected_label}:
            url = self.client.url
            logger.warning("vLLM at %s has restarted, or another client changed its weights.", url)
            self.epoch += 1
            self._label = None
            self._on_unexpected_weights()
            self.interrupt(f"{url} did not keep the weights that it was given")
        if epoch != self.epoch:
            raise VllmInterruptedError(self.last_error)

    async def ensure_model_weights(self, weights: StoredWeights | None) -> None:
        """Loads the weights if they are a full model, and otherwise the base model's.

        The caller must hold `weights_lock` for their label.
        """
        if self._label != weights_label(weights):
            # A reload goes on at the server even if its request is cancelled, so the next one
            # must wait for it.
            await asyncio.shield(start_detached(self._switch_weights(weights)))

    async def restore_base_weights(self) -> None:
        """Leaves the server with the base model, if this process ever gave it another."""
        if self.is_up and self._was_reloaded:
            await self.ensure_model_weights(None)

    # Adapters

    async def load_adapter(self, adapter: StoredWeights) -> None:
        """Has the server read the adapter's folder, unless it is known to have the adapter."""
        if adapter.name in self._loaded_adapters:
            return
        async with self._adapter_lock:
            if adapter.name in self._loaded_adapters:
                return
            self._requested_adapters.add(adapter.name)
            body = {
                "lora_name": adapter.name,
                "lora_path": str(adapter.folder),
                "is_3d_lora_weight": self.server_info.enable_mixed_moe_lora_format,
            }
            try:
                await self.client.post("/v1/load_lora_adapter", body)
            except VllmRejectedError as error:
                if error.status == 404 or "Permission denied" in error.reason:
                    raise UserError(
                        f"vLLM at {self.client.url} cannot read the adapters that Tinsmith "
                        f"writes. {_SHARED_FOLDER_REMEDY}"
                    ) from None
                if "already been loaded" not in error.reason:
                    await self._raise_if_engine_died()
                    raise
            self._loaded_adapters.add(adapter.name)

    def forget_adapter(self, adapter: StoredWeights) -> None:
        """Notes that the server may have lost the adapter, so that its next use loads it again."""
        self._loaded_adapters.discard(adapter.name)

    async def unload_adapter(self, name: str) -> None:
        """Unloads an adapter. A server that is down, or does not have it, has nothing to free."""
        self._loaded_adapters.discard(name)
        self._requested_adapters.discard(name)
        with contextlib.suppress(VllmRejectedError, VllmInterruptedError):
            async with self.interruptible():
                await self.client.post("/v1/unload_lora_adapter", {"lora_name": name})

    async def release(self, weights: StoredWeights) -> None:
        """Returns once the server has no more need of the weights' folder."""
        if weights.is_full_model:
            async with self._reload_lock:  # A reload may still be reading it.
                pass
        elif weights.name in self._requested_adapters:
            await self.unload_adapter(weights.name)

    async def _switch_weights(self, weights: StoredWeights | None) -> None:
        """Reloads the model's weights, unless the server has the wanted label already."""
        wanted_label = weights_label(weights)
        async with self.interruptible(), self._reload_lock:
            if self._label == wanted_label:
                return
            self._label = None
            actual_label = await self.fetch_label()
            if actual_label == _CORRUPTED_LABEL:
                raise self._corrupted_error()
            if actual_label != wanted_label:
                if self._reload_is_exact is False:
                    raise self._corrupted_error()
                await self._reset_prefix_cache()
                if self._reload_is_exact is None:
                    await self._check_reload_is_exact(actual_label)
                if weights and weights.is_full_model:
                    await self._reload(str(weights.folder))
                else:
                    await self._reload(self.server_info.model_path)
                await self._set_label(wanted_label)
            self._label = wanted_label

    async def _check_reload_is_exact(self, actual_label: str) -> None:
        """Reloads the base model's own files, and raises `UserError` if its answers change.

        A label cannot show that a reload corrupted the weights, but this does.
        """
        if actual_label == _BASE_LABEL:
            self._reference_logprobs = await self._self_check_logprobs()
        if self._reference_logprobs is None:
            return  # Whichever client gave the server its label has made this check.
        await self._reload(self.server_info.model_path)
        logprobs = await self._self_check_logprobs()
        mean_error = np.abs(logprobs - self._reference_logprobs).mean()
        if mean_error > logprob_tolerance(self.server_info.dtype):
            await self._set_label(_CORRUPTED_LABEL)
            self._reload_is_exact = False
            raise self._corrupted_error()
        self._reload_is_exact = True

    async def _self_check_logprobs(self) -> Array:
        """Returns the log-probabilities that the server's model gives after `CHECK_PROMPT`."""
        adapter = self.placeholder_adapter
        if adapter:
            self.forget_adapter(adapter)  # The server may have restarted.
            await self.load_adapter(adapter)
        params = CHECK_PARAMS | {"logprobs": 0, "detokenize": False, "ignore_eos": True}
        body = {
            "token_ids": CHECK_PROMPT.tolist(),
            "sampling_params": params,
            "model": self.model_name_for(adapter),
        }
        reply = await self.client.post(GENERATE_PATH, body)
        choice = reply["choices"][0]
        if choice["finish_reason"] == "abort":
            raise VllmInterruptedError(f"{self.client.url} aborted the request")
        return np.array([token["logprob"] for token in choice["logprobs"]["content"]])

    async def _reload(self, path: str) -> None:
        """Replaces the model's weights with those at `path`. The caller then sets the label."""
        self._was_reloaded = True
        # If either side dies during the reload, this label tells the next client to trust none of
        # the weights.
        await self._set_label(_RELOADING_LABEL)
        body = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        try:
            await self.client.post("/collective_rpc", body)
        except VllmRejectedError as error:
            await self._raise_if_engine_died()
            raise UserError(
                f"vLLM at {self.client.url} could not load whole weights: {error.reason}. "
                f"See its log, and check that it can read {path}. {_SHARED_FOLDER_REMEDY}"
            ) from None
        await self._reset_prefix_cache()
        if await self.fetch_label() != _RELOADING_LABEL:
            raise VllmUnreachableError(f"{self.client.url} restarted while it loaded weights")

    async def _set_label(self, label: str) -> None:
        await self.client.post("/update_weight_version", {"new_version": label})

    async def _reset_prefix_cache(self) -> None:
        """Empties the prefix cache, which vLLM declines to do while any request is running.

        So this also waits for the requests that were cancelled, and for other clients'.
        """
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda reply: not reply["success"]),
            wait=tenacity.wait_fixed(self._timeouts.poll / 20),
            stop=tenacity.stop_after_delay(self._timeouts.drain),
        )
        try:
            await retrying(self.client.post, "/reset_prefix_cache")
        except tenacity.RetryError:
            raise UserError(
                f"the weights of vLLM at {self.client.url} must change, but another client has "
                f"kept it busy for {self._timeouts.drain:g} s. "
                "Whole weights need servers of their own"
            ) from None

    async def _raise_if_engine_died(self) -> None:
        """Raises if /health fails. A dead engine rejects every request, and not only bad ones."""
        await self.client.get("/health")

    def _corrupted_error(self) -> UserError:
        return UserError(
            f"vLLM at {self.client.url} gave other answers after it reloaded the base model's own "
            "weights, so it cannot take whole weights. Restart it, and then train an adapter that "
            "it can apply, or start it with other kernels or quantisation"
        )
