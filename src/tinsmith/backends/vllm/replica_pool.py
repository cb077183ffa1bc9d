"""All the vLLM servers: checks their health, and moves work off one that fails."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tinsmith.backends.vllm.client import VllmClient, VllmInterruptedError, VllmUnreachableError
from tinsmith.backends.vllm.lease import ReplicaLease
from tinsmith.backends.vllm.replica import Replica, Timeouts, weights_label
from tinsmith.backends.vllm.routing import PrefixRouter
from tinsmith.backends.vllm.server_info import ServerInfo, fetch_server_info
from tinsmith.backends.vllm.storage import StoredWeights
from tinsmith.core.errors import HttpError, UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import BaseModelInfo
from tinsmith.system.tasks import gather_or_cancel

logger = logging.getLogger(__name__)

T = TypeVar("T")

_EXTRA_ATTEMPTS = 3  # beyond one for each server


@dataclass(eq=False)
class RequestAffinity:
    """Keeps all the work of one sample request on one replica, for as long as that is up."""

    user: str
    prompt: Array
    replica: Replica | None = None


class ReplicaPool:
    """Runs each piece of work on a replica that is up and has the right weights loaded."""

    def __init__(
        self,
        clients: Sequence[VllmClient],
        base_model: BaseModelInfo,
        max_connections: int,
        timeouts: Timeouts,
        zero_adapter: StoredWeights | None,
    ) -> None:
        """`max_connections` is for each server. `zero_adapter` changes no output of the model."""
        self.replicas = [
            Replica(client, max_connections, timeouts, zero_adapter, self._rotate_cache_salt)
            for client in clients
        ]
        self._base_model = base_model
        self._timeouts = timeouts
        self._server_info: ServerInfo | None = None
        self._router = PrefixRouter(self.replicas, base_model.context_length)
        self._next_outage_warning = 0.0
        self._rotate_cache_salt()

    @property
    def server_info(self) -> ServerInfo:
        """The config of the first server that answered, which all the others must share."""
        assert self._server_info, "start() waits for a server"
        return self._server_info

    async def start(self) -> None:
        """Waits until a server is up, and raises if any is unsuitable. Others may join later."""
        deadline = time.monotonic() + self._timeouts.outage
        while True:
            await gather_or_cancel(self._check_health(replica) for replica in self.replicas)
            if self._server_info:
                break
            await self._wait_in_outage(deadline)
        for replica in self.replicas:
            if not replica.is_up:
                logger.warning(
                    "Sampling begins without a vLLM server that is down: %s", replica.last_error
                )

    async def monitor(self, replica: Replica) -> None:
        """Checks the replica's health until cancelled, and marks it up or down."""
        while True:
            await asyncio.sleep(self._timeouts.poll)
            was_up = replica.is_up
            previous_error = replica.last_error
            try:
                await self._check_health(replica)
            except Exception as error:
                self._mark_down(replica, str(error))
                replica.interrupt(str(error))
                if not was_up and str(error) != previous_error:
                    logger.warning("A vLLM server is back, but cannot be used: %s", error)
            if replica.is_up and not was_up:
                logger.info("vLLM at %s is up.", replica.client.url)

    async def run(
        self,
        affinity: RequestAffinity,
        weights: StoredWeights | None,
        work: Callable[[ReplicaLease], Awaitable[T]],
        *,
        scores_prompt: bool = False,
    ) -> T:
        """Calls `work` with a lease on these weights, or on the base model's if they are None.

        If the work is interrupted it is called again, on another replica if this one is down.
        `scores_prompt` says that it asks for `prompt_logprobs`.
        """
        max_attempts = len(self.replicas) + _EXTRA_ATTEMPTS
        for _ in range(max_attempts):
            replica = await self._choose_replica(affinity, weights)
            try:
                async with (
                    replica.interruptible(),
                    self._lease(replica, affinity.user, weights, scores_prompt) as lease,
                ):
                    return await work(lease)
            except VllmInterruptedError as error:
                last_error = str(error)
                if isinstance(error, VllmUnreachableError):
                    self._mark_down(replica, last_error)
        raise _unavailable(
            f"vLLM failed {max_attempts} times at this request. The last time: {last_error}"
        )

    async def _choose_replica(
        self, affinity: RequestAffinity, weights: StoredWeights | None
    ) -> Replica:
        """Returns the request's replica, or a new one if that is down. It waits out an outage."""
        if affinity.replica is None or not affinity.replica.is_up:
            deadline = time.monotonic() + self._timeouts.outage
            while not any(replica.is_up for replica in self.replicas):
                await self._wait_in_outage(deadline)
            label = weights_label(weights)
            affinity.replica = self._router.choose(affinity.user, affinity.prompt, label)
        return affinity.replica

    @contextlib.asynccontextmanager
    async def _lease(
        self, replica: Replica, user: str, weights: StoredWeights | None, scores_prompt: bool
    ) -> AsyncIterator[ReplicaLease]:
        """Waits until the replica may have these weights, loads them, and keeps them loaded."""
        label = weights_label(weights)
        adapter = weights
        if weights is None or weights.is_full_model:
            adapter = replica.placeholder_adapter
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(replica.weights_lock.hold(label, user))
            # vLLM applies the output heads of a batch's adapters to the wrong rows of a prompt
            # that it scores, so the two kinds of request never run together.
            if scores_prompt:
                await stack.enter_async_context(replica.head_lock.hold("prompt_logprobs"))
            elif adapter and adapter.adapts_head:
                await stack.enter_async_context(replica.head_lock.hold("adapted_heads"))
            if scores_prompt and self.server_info.enable_lora:
                # This is a barrier. The engine answers only after it has aborted the requests whose
                # streams were just closed, so none of their adapters is left in its batch.
                await replica.fetch_label()
            await replica.ensure_model_weights(weights)
            if adapter:
                await replica.load_adapter(adapter)
            yield ReplicaLease(replica, label, adapter, self._cache_salt_for(label, user))

    def _cache_salt_for(self, label: str, user: str) -> str:
        """Returns a prefix-cache salt that is private to these weights and this user.

        With the label in it, even a cache that outlives a reload, as a KV connector's does, is
        never stale.
        """
        text = f"{self._cache_salt}/{label}/{user}"
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def _rotate_cache_salt(self) -> None:
        """Makes sure that nothing a server cached while it had the wrong weights is ever read."""
        self._cache_salt = secrets.token_hex(16)

    async def _check_health(self, replica: Replica) -> None:
        """Marks the replica up or down. Raises `UserError` if it answers but is unsuitable."""
        try:
            async with asyncio.timeout(self._timeouts.health):
                await replica.client.get("/health")
            if not replica.is_up:
                async with asyncio.timeout(self._timeouts.drain):
                    await self._admit(replica)
        except (VllmInterruptedError, TimeoutError) as error:
            reason = str(error) or f"{replica.client.url} does not answer"
            self._mark_down(replica, reason)
            replica.interrupt(reason)

    async def _admit(self, replica: Replica) -> None:
        """Marks a replica up, once its flags are found suitable and the same as the others'."""
        server_info = await fetch_server_info(replica.client, self._base_model)
        if self._server_info is None:
            self._server_info = server_info
        self._server_info.check_same(server_info, replica.client.url)
        replica.mark_up(server_info)

    def _mark_down(self, replica: Replica, reason: str) -> None:
        if replica.is_up:
            logger.warning("A vLLM server is down, and its work will be done again: %s", reason)
        replica.is_up = False
        replica.last_error = reason

    async def _wait_in_outage(self, deadline: float) -> None:
        """Sleeps for one poll while no server is up, or raises if the deadline has passed."""
        now = time.monotonic()
        errors = "; ".join(replica.last_error for replica in self.replicas)
        if now >= deadline:
            raise _unavailable(
                f"no vLLM server has been usable for {self._timeouts.outage:g} s: {errors}"
            )
        if now >= self._next_outage_warning:
            self._next_outage_warning = now + self._timeouts.outage_warning
            logger.warning(
                "Waiting up to %.0f s more for a vLLM server: %s", deadline - now, errors
            )
        await asyncio.sleep(self._timeouts.poll)


def _unavailable(message: str) -> UserError:
    return HttpError(message, 503, "service_unavailable")
