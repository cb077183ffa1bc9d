"""A `Learner` on a training client of the SDK."""

import asyncio
import dataclasses
import logging
import re
import uuid
from collections.abc import Awaitable, Hashable, Sequence
from pathlib import Path
from typing import Literal, TypeVar, cast

import numpy as np
import tinker

from tinsmith.core.chat_format import METADATA_KEY, ChatFormat
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.core.weights import ModelSpec
from tinsmith.losses.registry import Loss, resolve_loss
from tinsmith.remote import loss_check, losses
from tinsmith.remote.losses import CROSS_ENTROPY, NativeForm
from tinsmith.remote.sampling_client import RemoteSamplingClient
from tinsmith.remote.session import RefusedError, ServerSession, translate_sdk_errors
from tinsmith.store.checkpoints.chat_files import chat_format_json
from tinsmith.store.checkpoints.pointer import CheckpointPointer, write_pointer

logger = logging.getLogger(__name__)

T = TypeVar("T")

_NORM = re.compile(r"(unclipped_grad_l2|(.*/)?grad_norm)(:\w+)?")


class RemoteTrainingClient:
    def __init__(
        self,
        session: ServerSession,
        client: tinker.TrainingClient,
        base_model: str,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        chat: ChatFormat,
    ) -> None:
        self._chat = chat
        self._session = session
        self._client = client
        self._base_model = base_model
        self._spec = spec
        self._tokenizer = tokenizer
        self._forms: dict[
            Hashable, NativeForm | None
        ] = {}  # by loss; None if it runs in the client
        self._version = self.updates = 0
        self._flight: RemoteSamplingClient | None = None
        self._follows: bool | None = (
            None  # whether a sample in progress takes up new weights here, once that is known
        )

    async def check_spec(self) -> None:
        """A server may take a request for a critic or for rank 0, and make an ordinary adapter."""
        info, spec, url = self._client.get_info(), self._spec, self._session.url
        if not spec.is_lora and info.is_lora is not False and info.lora_rank != 0:
            raise UserError(
                f"{url} does not offer full fine-tuning, which is rank 0. Choose a LoRA rank"
            )
        if spec.is_lora and (info.is_lora is False or info.lora_rank not in (None, spec.rank)):
            raise UserError(
                f"{url} made a model of rank {info.lora_rank or 0}, "
                f"though {spec.rank} was asked for"
            )
        if (
            spec.value_head
            and (await losses.read_outputs(self._send, [loss_check.SEQUENCE])).values is None
        ):
            raise UserError(
                f"{url} does not offer a critic's value head. "
                "Choose an advantage that needs no critic"
            )

    async def prepare(self, loss: LossSpec) -> None:
        await self._form(loss)

    async def forward_backward(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> ForwardBackwardResult:
        resolved, form = resolve_loss(loss), await self._form(loss)
        losses.check_inputs(data, resolved)
        if not (form and form.fits(data)):
            return await losses.run_in_client(self._send, data, resolved, backward=backward)
        result = await form.run(self._send, data, backward=backward)
        if "loss:sum" in result.metrics:
            return result
        total = sum(losses.values_of(resolved, result.logprobs, data))
        return dataclasses.replace(result, metrics={**result.metrics, "loss:sum": total})

    async def optim_step(self, params: AdamParams) -> OptimStepResult:
        self.updates += 1
        reply = await self._wait(
            self._client.optim_step(tinker.AdamParams(**dataclasses.asdict(params)))
        )
        metrics = reply.metrics or {}
        norms = [float(value) for name, value in metrics.items() if _NORM.fullmatch(name)]
        return OptimStepResult(
            grad_norm=norms[0] if norms else 0.0,
            has_norm=bool(norms),
            had_gradient=not metrics.get("skipped_no_gradient:sum"),
            failed_passes=int(metrics.get("failed_passes:sum", 0)),
        )

    async def publish(self, *, in_flight: bool) -> RemoteSamplingClient:
        self._version += 1
        if not in_flight:
            return await self._sampler("snapshot")
        if self._follows is None:
            newest = await self._try_in_flight()
        else:
            newest = await self._sampler("inflight" if self._follows else "snapshot")
        self._flight = self._flight or newest
        self._flight.client, self._flight.version = newest.client, newest.version
        return self._flight

    async def save(self, folder: Path) -> None:
        metadata = {
            METADATA_KEY: chat_format_json(self._chat)
        }  # even if empty, or a server would record its own
        path = (
            await self._wait(
                self._client.save_state(f"tinsmith-{uuid.uuid4().hex}", user_metadata=metadata)
            )
        ).path
        pointer = CheckpointPointer(
            path=path,
            server=self._session.url,
            base_model=self._base_model,
            spec=self._spec,
            chat=self._chat,
        )
        try:
            await asyncio.to_thread(write_pointer, folder, pointer)
        except OSError as error:
            raise UserError(
                f"cannot write to {folder}: {error.strerror or error}. The state is at {path}"
            ) from error

    async def _form(self, spec: LossSpec) -> NativeForm | None:
        key = spec.name, frozenset(spec.config.items()), spec.formula is None
        if key not in self._forms:
            self._forms[key] = await self._find_form(spec, resolve_loss(spec))
        return self._forms[key]

    async def _find_form(self, spec: LossSpec, loss: Loss) -> NativeForm | None:
        url, why = self._session.url, None
        if loss.reads == "values" and not self._spec.value_head:
            raise UserError(f"the loss {spec.name} is a critic's, and this model has no value head")
        batches = await loss_check.probe_batches(self._send, loss)
        for form in losses.native_forms(spec, loss):
            if (objection := await loss_check.objection(self._send, form, loss, batches)) is None:
                return form
            why = why or objection
        why = why or "it is the user's own"
        if not loss.reads_only_logprobs or spec.name == CROSS_ENTROPY.name:
            what = f"{spec.name} with an entropy bonus" if loss.reads_entropy else spec.name
            raise UserError(
                f"the loss {what} needs a server that computes it, and {url} does not ({why})"
            )
        await self._form(CROSS_ENTROPY)
        await losses.run_in_client(
            self._send, batches[0], loss, backward=False
        )  # a user's loss may fail
        logger.info(
            "The loss %s runs in the client, at the cost of a second forward pass (%s).",
            spec.name,
            why,
        )
        return None

    async def _send(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> ForwardBackwardResult:
        def for_sdk(datum: Datum) -> tinker.Datum:
            inputs = {name: losses.tensor_data(array, name) for name, array in datum.inputs.items()}
            return tinker.Datum(tinker.ModelInput.from_ints(datum.tokens.tolist()), inputs)

        method = self._client.forward_backward if backward else self._client.forward
        sent = await asyncio.to_thread(lambda: list(map(for_sdk, data)))
        reply = await self._wait(
            method(sent, cast(tinker.types.LossFnType, loss.name), dict(loss.config) or None)
        )

        def outputs(name: str) -> list[Array] | None:
            found = [each[name].to_numpy() for each in reply.loss_fn_outputs if name in each]
            return found if len(found) == len(data) else None

        logprobs, metrics = outputs("logprobs") or [], dict(reply.metrics)
        if [each.shape for each in logprobs] != [
            datum.inputs["target_tokens"].shape for datum in data
        ]:
            raise RefusedError(
                f"{self._session.url}: its {loss.name} gives no log-probability for each target"
            )
        if "loss:sum" not in metrics and (
            terms := outputs("elementwise_loss")
        ):  # as SkyRL's servers report it
            metrics["loss:sum"] = float(np.concatenate(terms, axis=None).sum(dtype=np.float64))
        return ForwardBackwardResult(logprobs, metrics, outputs("values"))

    async def _try_in_flight(self) -> RemoteSamplingClient:
        """A server may refuse the kind, or ignore it. That shows only once the weights have changed."""

        async def scores(source: RemoteSamplingClient | None) -> Array:
            try:
                return (
                    await source.score(loss_check.TOKENS, len(loss_check.TOKENS) - 1)
                    if source
                    else np.array(np.nan)
                )
            except RefusedError:
                return np.array(np.nan)

        before = await scores(self._flight)
        try:
            newest = await self._sampler("inflight")
        except RefusedError:
            newest, self._follows = await self._sampler("snapshot"), False
        else:
            if (
                np.isfinite(before).all()
                and np.abs((new := await scores(newest)) - before).max() > 1e-4
            ):
                after = await scores(self._flight)
                self._follows = bool(np.abs(after - new).sum() < np.abs(after - before).sum())
        if self._follows is False:
            logger.warning(
                "%s has no in-flight samplers, so new weights apply between requests.",
                self._session.url,
            )
        return newest

    async def _sampler(self, kind: Literal["snapshot", "inflight"]) -> RemoteSamplingClient:
        client = await self._wait(self._client.save_weights_and_get_sampling_client(kind=kind))
        return RemoteSamplingClient(self._session.url, client, self._tokenizer, self._version)

    async def _wait(self, reply: Awaitable[T]) -> T:
        """A call that was cancelled before its turn would hold up all later ones."""
        with translate_sdk_errors(self._session.url):
            return await asyncio.shield(reply)
