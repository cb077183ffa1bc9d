"""One server: whether it is up, which weights it holds, and the changing of them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import numpy as np

from tinsmith.backends.vllm.client import (
    GENERATE,
    Connection,
    Interrupted,
    Rejected,
    Unreachable,
)
from tinsmith.backends.vllm.group_lock import Turns
from tinsmith.backends.vllm.probes import PROBE_PARAMS, PROBE_PROMPT, noise
from tinsmith.backends.vllm.server_info import Facts
from tinsmith.backends.vllm.storage import Parcel
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

logger = logging.getLogger(__name__)

# A server keeps a label for its weights, and puts it on each reply. It starts with the first of these.
BASE_LABEL, _CHANGING_LABEL, _DAMAGED_LABEL = "default", "tinsmith-changing", "tinsmith-damaged"
_SHARING_REMEDY = (
    "Set lora_base (--external-inference-lora-base) to a folder that both can read, "
    "at the same path. "
    "If vLLM runs under another account, give that folder a group of that account's, "
    "and run chmod g+rxs on it"
)


@dataclass(frozen=True)
class Patience:
    """In seconds."""

    poll: float = 1
    health: float = 30  # for an answer to a health check
    outage: float = 600  # for any server to be up, which covers a restart with a large model
    notice: float = 30  # between lines in the log during an outage
    drain: float = 120  # for other clients to finish with a server whose weights must change
    closing: float = 120


def label_of(parcel: Parcel | None) -> str:
    return parcel.name if parcel and parcel.whole else BASE_LABEL


class Replica:
    facts: Facts  # once it has been up

    def __init__(
        self,
        server: Connection,
        places: int,
        patience: Patience,
        blank: Parcel | None,
        on_doubt: Callable[[], None],
    ) -> None:
        self.server = server
        self.is_up = False
        self.trouble = f"{server.url} has not answered yet"
        self.turns = Turns(places)  # by the label of the weights
        self.head_turns = Turns()
        self.era = 0  # moves on when the server turns out to hold weights that we did not expect
        self._patience, self._blank = patience, blank
        self._on_doubt = on_doubt
        self._held: str | None = None  # None if we cannot be sure
        self._was_changed = False
        self._first_answer: Array | None = None  # to the probe, before we reloaded anything
        self._reloads_rightly: bool | None = None
        self._adapters: set[str] = set()  # those that it surely has
        self._offered: set[str] = (
            set()
        )  # and those that it may have, as a load goes on after it is cancelled
        self._holding, self._loading = asyncio.Lock(), asyncio.Lock()
        self._scopes: set[asyncio.Timeout] = set()

    @property
    def plain(self) -> Parcel | None:
        """The adapter for a request that needs none. On a CPU, vLLM would give that the head of another's."""
        return self._blank if self.facts.enable_lora and self.facts.device == "cpu" else None

    def join(self, facts: Facts) -> None:
        """It may have restarted while it was down."""
        self.facts, self._held, self.is_up = facts, None, True
        self._adapters &= facts.adapters

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """A machine that vanishes closes no connection, so `interrupt` has to end the waits."""
        try:
            async with asyncio.timeout(None) as scope:
                self._scopes.add(scope)
                try:
                    yield
                finally:
                    self._scopes.discard(scope)
        except TimeoutError:
            raise Interrupted(self.trouble) from None

    def interrupt(self, trouble: str) -> None:
        self.trouble = trouble
        while self._scopes:
            self._scopes.pop().reschedule(0)

    def expect(self, label: str, era: int, found: set[str]) -> None:
        """Raises unless the server had those weights, and has had no others since that era."""
        if era == self.era and found != {label}:
            logger.warning(
                "vLLM at %s has restarted, or another client changed its weights.", self.server.url
            )
            self.era, self._held = era + 1, None
            self._on_doubt()
            self.interrupt(f"{self.server.url} did not keep the weights that it was given")
        if era != self.era:
            raise Interrupted(self.trouble)

    async def label(self) -> str:
        return str((await self.server.get("/weight_info"))["weight_version"])

    async def hold(self, parcel: Parcel | None) -> None:
        """Gives it the whole weights, or else the base model's. The caller has their turn."""
        if self._held != label_of(parcel):
            # A change goes on at the server even if its request is cancelled, so the next one must wait for it.
            change = asyncio.create_task(self._change(parcel))
            change.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(change)

    async def load(self, adapter: Parcel) -> None:
        if adapter.name in self._adapters:
            return
        async with self._loading:
            if adapter.name in self._adapters:
                return
            self._offered.add(adapter.name)
            body = {"lora_name": adapter.name, "lora_path": str(adapter.folder)}
            try:
                await self.server.post(
                    "/v1/load_lora_adapter",
                    body | {"is_3d_lora_weight": self.facts.enable_mixed_moe_lora_format},
                )
            except Rejected as error:
                if error.status == 404 or "Permission denied" in error.reason:
                    raise UserError(
                        f"vLLM at {self.server.url} cannot read the adapters that Tinsmith "
                        f"writes. {_SHARING_REMEDY}"
                    ) from None
                if "already been loaded" not in error.reason:
                    await self.server.get("/health")  # an engine that has died refuses everything
                    raise
            self._adapters.add(adapter.name)

    def forget(self, adapter: Parcel) -> None:
        self._adapters.discard(adapter.name)

    async def unload(self, name: str) -> None:
        """A server that is down, or that does not have it, has nothing to free."""
        self._adapters.discard(name)
        self._offered.discard(name)
        with contextlib.suppress(Rejected, Interrupted):
            async with self.interruptible():
                await self.server.post("/v1/unload_lora_adapter", {"lora_name": name})

    async def release(self, parcel: Parcel) -> None:
        """After this, the server has no more need of the folder."""
        if parcel.whole:
            async with self._holding:  # it may be reading it still
                pass
        elif parcel.name in self._offered:
            await self.unload(parcel.name)

    async def restore(self) -> None:
        """Leaves it with the base model, if we gave it another."""
        if self.is_up and self._was_changed:
            await self.hold(None)

    async def _change(self, parcel: Parcel | None) -> None:
        wanted = label_of(parcel)
        async with self.interruptible(), self._holding:
            if self._held == wanted:
                return
            self._held = None
            found = await self.label()
            if found == _DAMAGED_LABEL or (found != wanted and self._reloads_rightly is False):
                raise self._damage()
            if found != wanted:
                await self._empty_cache()
                if self._reloads_rightly is None:
                    await self._check_reloading(found)
                await self._reload(
                    str(parcel.folder) if parcel and parcel.whole else self.facts.root
                )
                await self._set_label(wanted)
            self._held = wanted

    async def _check_reloading(self, found: str) -> None:
        """A label cannot show that a reload corrupted the weights, but the base model's answers after one do."""
        if found == BASE_LABEL:
            self._first_answer = await self._answer()
        if self._first_answer is None:  # whoever gave it that label made this check
            return
        await self._reload(self.facts.root)
        if np.abs(await self._answer() - self._first_answer).mean() > noise(self.facts.dtype):
            await self._set_label(_DAMAGED_LABEL)
            self._reloads_rightly = False
            raise self._damage()
        self._reloads_rightly = True

    async def _answer(self) -> Array:
        if self.plain:
            self.forget(self.plain)  # it may have restarted
            await self.load(self.plain)
        params = PROBE_PARAMS | {"logprobs": 0, "detokenize": False, "ignore_eos": True}
        body = {"token_ids": PROBE_PROMPT.tolist(), "sampling_params": params}
        reply = await self.server.post(
            GENERATE, body | {"model": self.plain.name if self.plain else self.facts.name}
        )
        if (choice := reply["choices"][0])["finish_reason"] == "abort":
            raise Interrupted(f"{self.server.url} aborted the request")
        return np.array([token["logprob"] for token in choice["logprobs"]["content"]])

    def _damage(self) -> UserError:
        return UserError(
            f"vLLM at {self.server.url} gave other answers after it reloaded the base model's own "
            "weights, so it "
            "cannot take whole weights. Restart it, and then train an adapter that it can apply, "
            "or start it with "
            "other kernels or quantisation"
        )

    async def _reload(self, path: str) -> None:
        self._was_changed = True
        # If either side dies during the reload, this label tells the next to trust none of the weights.
        await self._set_label(_CHANGING_LABEL)
        try:
            await self.server.post(
                "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}
            )
        except Rejected as error:
            await self.server.get("/health")
            raise UserError(
                f"vLLM at {self.server.url} could not load whole weights: {error.reason}. "
                "See its log, and check that "
                f"it can read {path}. {_SHARING_REMEDY}"
            ) from None
        await self._empty_cache()
        if await self.label() != _CHANGING_LABEL:
            raise Unreachable(f"{self.server.url} restarted while it loaded weights")

    async def _set_label(self, label: str) -> None:
        await self.server.post("/update_weight_version", {"new_version": label})

    async def _empty_cache(self) -> None:
        """vLLM declines while any request runs, so this also waits for those that we cancelled, and for others'."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._patience.drain
        while not (await self.server.post("/reset_prefix_cache"))["success"]:
            if loop.time() > deadline:
                raise UserError(
                    f"the weights of vLLM at {self.server.url} must change, "
                    "but another client has kept it busy for "
                    f"{self._patience.drain:g} s. Whole weights need servers of their own"
                )
            await asyncio.sleep(self._patience.poll / 20)
