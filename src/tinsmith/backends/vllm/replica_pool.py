"""All of the servers: watches their health, and gives work to one after another until it is done."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tinsmith.backends.vllm.client import Connection, Interrupted, Unreachable
from tinsmith.backends.vllm.lease import Lease
from tinsmith.backends.vllm.replica import Patience, Replica, label_of
from tinsmith.backends.vllm.routing import Router
from tinsmith.backends.vllm.server_info import Facts, inspect
from tinsmith.backends.vllm.storage import Parcel
from tinsmith.core.errors import HttpError, UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import BaseModelInfo
from tinsmith.system.tasks import gather_or_cancel

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SPARE_ATTEMPTS = 3  # beyond one for each server


@dataclass(eq=False)
class Route:
    """All the work of one request, which stays on one replica for as long as that is up."""

    user: str
    prompt: Array
    replica: Replica | None = None


class Fleet:
    def __init__(
        self,
        servers: Sequence[Connection],
        info: BaseModelInfo,
        places: int,
        patience: Patience,
        blank: Parcel | None,
    ) -> None:
        """`blank` is an adapter that changes nothing."""
        self.replicas = [
            Replica(server, places, patience, blank, self._new_salt) for server in servers
        ]
        self._info, self._patience = info, patience
        self._facts: Facts | None = None
        self._router = Router(self.replicas, info.context_length)
        self._next_notice = 0.0
        self._new_salt()

    @property
    def facts(self) -> Facts:
        assert self._facts, "start() waits for a server"
        return self._facts

    async def start(self) -> None:
        """Raises if any server is unfit. One that is down is used once it is up."""
        deadline = time.monotonic() + self._patience.outage
        while True:
            await gather_or_cancel(self._check(replica) for replica in self.replicas)
            if self._facts:
                break
            await self._wait(deadline)
        for replica in self.replicas:
            if not replica.is_up:
                logger.warning(
                    "Sampling begins without a vLLM server that is down: %s", replica.trouble
                )

    async def watch(self, replica: Replica) -> None:
        while True:
            await asyncio.sleep(self._patience.poll)
            was_up, trouble = replica.is_up, replica.trouble
            try:
                await self._check(replica)
            except Exception as error:
                self._lose(replica, str(error))
                replica.interrupt(str(error))
                if not was_up and str(error) != trouble:
                    logger.warning("A vLLM server is back, but cannot be used: %s", error)
            if replica.is_up and not was_up:
                logger.info("vLLM at %s is up.", replica.server.url)

    async def run(
        self,
        route: Route,
        parcel: Parcel | None,
        work: Callable[[Lease], Awaitable[T]],
        *,
        scores_prompt: bool = False,
    ) -> T:
        """`work` is called again if it is interrupted. A parcel of None is the base model."""
        attempts = len(self.replicas) + _SPARE_ATTEMPTS
        for _ in range(attempts):
            if route.replica is None or not route.replica.is_up:
                deadline = time.monotonic() + self._patience.outage
                while not any(replica.is_up for replica in self.replicas):
                    await self._wait(deadline)
                route.replica = self._router.choose(route.user, route.prompt, label_of(parcel))
            replica = route.replica
            try:
                async with (
                    replica.interruptible(),
                    self._lease(replica, route.user, parcel, scores_prompt) as lease,
                ):
                    return await work(lease)
            except Interrupted as error:
                trouble = str(error)
                if isinstance(error, Unreachable):
                    self._lose(replica, trouble)
        raise _unavailable(
            f"vLLM failed {attempts} times at this request. The last time: {trouble}"
        )

    @contextlib.asynccontextmanager
    async def _lease(
        self, replica: Replica, user: str, parcel: Parcel | None, scores: bool
    ) -> AsyncIterator[Lease]:
        label, adapter = (
            label_of(parcel),
            replica.plain if parcel is None or parcel.whole else parcel,
        )
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(replica.turns.take(label, user))
            # vLLM applies the heads of a batch's adapters to the wrong rows of a prompt that it scores.
            if scores or (adapter and adapter.adapts_head):
                await stack.enter_async_context(
                    replica.head_turns.take("scores" if scores else "heads")
                )
            if scores and self.facts.enable_lora:
                await (
                    replica.label()
                )  # the engine answers after it has aborted the samples that we have just left
            await replica.hold(parcel)
            if adapter:
                await replica.load(adapter)
            # With the weights in the salt, even a cache that outlives a reload, as a KV connector's does, is not stale.
            salt = hashlib.sha256(
                f"{self._salt}/{label}/{user}".encode(errors="surrogatepass")
            ).hexdigest()
            yield Lease(replica, label, adapter, salt)

    async def _check(self, replica: Replica) -> None:
        try:
            async with asyncio.timeout(self._patience.health):
                await replica.server.get("/health")
            if not replica.is_up:
                async with asyncio.timeout(self._patience.drain):
                    await self._join(replica)
        except (Interrupted, TimeoutError) as error:
            trouble = str(error) or f"{replica.server.url} does not answer"
            self._lose(replica, trouble)
            replica.interrupt(trouble)

    async def _join(self, replica: Replica) -> None:
        facts = await inspect(replica.server, self._info)
        if self._facts:
            self._facts.check_same(facts, replica.server.url)
        self._facts = self._facts or facts
        replica.join(facts)

    def _lose(self, replica: Replica, trouble: str) -> None:
        if replica.is_up:
            logger.warning("A vLLM server is down, and its work will be done again: %s", trouble)
        replica.is_up, replica.trouble = False, trouble

    async def _wait(self, deadline: float) -> None:
        """One round of an outage."""
        now, troubles = time.monotonic(), "; ".join(replica.trouble for replica in self.replicas)
        if now >= deadline:
            raise _unavailable(
                f"no vLLM server has been usable for {self._patience.outage:g} s: {troubles}"
            )
        if now >= self._next_notice:
            self._next_notice = now + self._patience.notice
            logger.warning(
                "Waiting up to %.0f s more for a vLLM server: %s", deadline - now, troubles
            )
        await asyncio.sleep(self._patience.poll)

    def _new_salt(self) -> None:
        """What a server cached while it had the wrong weights must never be read."""
        self._salt = secrets.token_hex(16)


def _unavailable(message: str) -> UserError:
    return HttpError(message, 503, "service_unavailable")
