"""Implements our `TrainingClient` on the SDK's `tinker.TrainingClient`."""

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
from tinsmith.core.errors import UserError, translate_os_errors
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
from tinsmith.remote.losses import CROSS_ENTROPY, ServerLoss
from tinsmith.remote.sampling_client import RemoteSamplingClient
from tinsmith.remote.session import RefusedError, ServerSession, translate_sdk_errors
from tinsmith.store.checkpoints.chat_files import chat_format_json
from tinsmith.store.checkpoints.pointer import CheckpointPointer, write_pointer

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The names under which various servers report the gradient's norm.
_GRAD_NORM_METRIC = re.compile(r"(unclipped_grad_l2|(.*/)?grad_norm)(:\w+)?")
# Log-probabilities that differ by more than this come from different weights.
_MIN_LOGPROB_CHANGE = 1e-4


class RemoteTrainingClient:
    """A model in training on a server, which may have only some of Tinsmith's features."""

    def __init__(
        self,
        session: ServerSession,
        sdk_client: tinker.TrainingClient,
        base_model: str,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        chat: ChatFormat,
    ) -> None:
        self.updates = 0
        self._url = session.url
        self._sdk_client = sdk_client
        self._base_model = base_model
        self._spec = spec
        self._tokenizer = tokenizer
        self._chat = chat
        # For each of our losses, the server's loss that computes it, or None if the client must.
        self._server_losses: dict[Hashable, ServerLoss | None] = {}
        self._weight_version = 0
        self._in_flight_client: RemoteSamplingClient | None = None
        # Whether samples in progress take up new weights on this server. None until that is known.
        self._supports_in_flight: bool | None = None

    async def check_spec(self) -> None:
        """Raises `UserError` unless the server made the kind of model that was asked for.

        A server may accept a request for a critic or for rank 0, and make an ordinary adapter.
        """
        info = self._sdk_client.get_info()
        spec = self._spec
        if not spec.is_lora and info.is_lora is not False and info.lora_rank != 0:
            raise UserError(
                f"{self._url} does not offer full fine-tuning, which is rank 0. Choose a LoRA rank"
            )
        if spec.is_lora and (info.is_lora is False or info.lora_rank not in (None, spec.rank)):
            raise UserError(
                f"{self._url} made a model of rank {info.lora_rank or 0}, "
                f"though {spec.rank} was asked for"
            )
        if spec.value_head:
            result = await losses.read_outputs(self._send, [loss_check.PROBE_DATUM])
            if result.values is None:
                raise UserError(
                    f"{self._url} does not offer a critic's value head. "
                    "Choose an advantage that needs no critic"
                )

    async def prepare(self, loss: LossSpec) -> None:
        await self._server_loss_for(loss)

    async def forward_backward(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> ForwardBackwardResult:
        resolved = resolve_loss(loss)
        server_loss = await self._server_loss_for(loss)
        losses.check_inputs(data, resolved)
        if not (server_loss and server_loss.accepts(data)):
            return await losses.run_in_client(self._send, data, resolved, backward=backward)
        result = await server_loss.run(self._send, data, backward=backward)
        if "loss:sum" in result.metrics:
            return result
        total = sum(losses.loss_values(resolved, result.logprobs, data))
        return dataclasses.replace(result, metrics={**result.metrics, "loss:sum": total})

    async def optim_step(self, params: AdamParams) -> OptimStepResult:
        self.updates += 1
        sdk_params = tinker.AdamParams(**dataclasses.asdict(params))
        response = await self._wait(self._sdk_client.optim_step(sdk_params))
        metrics = response.metrics or {}
        norms = [value for name, value in metrics.items() if _GRAD_NORM_METRIC.fullmatch(name)]
        return OptimStepResult(
            grad_norm=float(norms[0]) if norms else 0.0,
            has_norm=bool(norms),
            had_gradient=not metrics.get("skipped_no_gradient:sum"),
            failed_passes=int(metrics.get("failed_passes:sum", 0)),
        )

    async def publish(self, *, in_flight: bool) -> RemoteSamplingClient:
        self._weight_version += 1
        if not in_flight:
            return await self._save_for_sampling("snapshot")
        if self._supports_in_flight is None:
            newest = await self._publish_and_probe_in_flight()
        else:
            newest = await self._save_for_sampling(
                "inflight" if self._supports_in_flight else "snapshot"
            )
        # On any server, at least the next request of an earlier client takes up the new weights.
        self._in_flight_client = self._in_flight_client or newest
        self._in_flight_client.switch_to(newest)
        return self._in_flight_client

    async def save(self, folder: Path) -> None:
        # Even an empty chat format is sent, or the server would record its own.
        metadata = {METADATA_KEY: chat_format_json(self._chat)}
        request = self._sdk_client.save_state(new_checkpoint_name(), user_metadata=metadata)
        saved = await self._wait(request)
        pointer = CheckpointPointer(
            path=saved.path,
            server=self._url,
            base_model=self._base_model,
            spec=self._spec,
            chat=self._chat,
        )
        remedy = f"The state is at {saved.path}"
        with translate_os_errors(f"cannot write to {folder}", remedy=remedy):
            await asyncio.to_thread(write_pointer, folder, pointer)

    async def _server_loss_for(self, spec: LossSpec) -> ServerLoss | None:
        key = (spec.name, frozenset(spec.config.items()), spec.formula is None)
        if key not in self._server_losses:
            self._server_losses[key] = await self._find_server_loss(spec, resolve_loss(spec))
        return self._server_losses[key]

    async def _find_server_loss(self, spec: LossSpec, loss: Loss) -> ServerLoss | None:
        """Returns a loss of the server's that is seen to equal ours, or None if the client runs it.

        Raises `UserError` if neither can compute the loss.
        """
        if loss.reads == "values" and not self._spec.value_head:
            raise UserError(f"the loss {spec.name} is a critic's, and this model has no value head")
        batches = await loss_check.make_probe_batches(self._send, loss)
        first_mismatch = None
        for candidate in losses.candidate_server_losses(spec, loss):
            mismatch = await loss_check.find_mismatch(self._send, candidate, loss, batches)
            if mismatch is None:
                return candidate
            first_mismatch = first_mismatch or mismatch
        reason = first_mismatch or "it is the user's own"
        if not loss.reads_only_logprobs or spec.name == CROSS_ENTROPY.name:
            name = f"{spec.name} with an entropy bonus" if loss.reads_entropy else spec.name
            raise UserError(
                f"the loss {name} needs a server that computes it, "
                f"and {self._url} does not ({reason})"
            )
        await self._server_loss_for(CROSS_ENTROPY)  # This carries the client's gradient.
        # A trial finds an error in a user's loss before the run starts.
        await losses.run_in_client(self._send, batches[0], loss, backward=False)
        logger.info(
            "The loss %s runs in the client, at the cost of a second forward pass (%s).",
            spec.name,
            reason,
        )
        return None

    async def _send(
        self, data: Sequence[Datum], loss: LossSpec, *, backward: bool
    ) -> ForwardBackwardResult:
        """Implements `losses.SendBatch`."""
        call = self._sdk_client.forward_backward if backward else self._sdk_client.forward
        sdk_data = await asyncio.to_thread(lambda: [_to_sdk_datum(datum) for datum in data])
        loss_name = cast(tinker.types.LossFnType, loss.name)
        response = await self._wait(call(sdk_data, loss_name, dict(loss.config) or None))

        def outputs(name: str) -> list[Array] | None:
            """Returns each datum's output of this name, or None unless all of them have one."""
            arrays = [each[name].to_numpy() for each in response.loss_fn_outputs if name in each]
            return arrays if len(arrays) == len(data) else None

        logprobs = outputs("logprobs") or []
        target_shapes = [datum.inputs["target_tokens"].shape for datum in data]
        if [array.shape for array in logprobs] != target_shapes:
            raise RefusedError(
                f"{self._url}: its {loss.name} gives no log-probability for each target"
            )
        metrics = dict(response.metrics)
        if "loss:sum" not in metrics:
            token_losses = outputs("elementwise_loss")  # SkyRL's servers report this instead.
            if token_losses:
                total = np.concatenate(token_losses, axis=None).sum(dtype=np.float64)
                metrics["loss:sum"] = float(total)
        return ForwardBackwardResult(logprobs, metrics, outputs("values"))

    async def _publish_and_probe_in_flight(self) -> RemoteSamplingClient:
        """Publishes in-flight weights, and tries to learn whether the server supports that.

        A server may refuse the request, or ignore its kind. The second shows only once the weights
        have changed: the earlier client then keeps its old log-probabilities.
        """
        earlier_client = self._in_flight_client
        old_logprobs = await _probe_logprobs(earlier_client)
        try:
            newest = await self._save_for_sampling("inflight")
        except RefusedError:
            newest = await self._save_for_sampling("snapshot")
            self._supports_in_flight = False
        else:
            if np.isfinite(old_logprobs).all():
                new_logprobs = await _probe_logprobs(newest)
                if np.abs(new_logprobs - old_logprobs).max() > _MIN_LOGPROB_CHANGE:
                    logprobs = await _probe_logprobs(earlier_client)
                    distance_to_new = np.abs(logprobs - new_logprobs).sum()
                    distance_to_old = np.abs(logprobs - old_logprobs).sum()
                    self._supports_in_flight = bool(distance_to_new < distance_to_old)
        if self._supports_in_flight is False:
            logger.warning(
                "%s has no in-flight samplers, so new weights apply between requests.", self._url
            )
        return newest

    async def _save_for_sampling(
        self, kind: Literal["snapshot", "inflight"]
    ) -> RemoteSamplingClient:
        request = self._sdk_client.save_weights_and_get_sampling_client(kind=kind)
        sdk_client = await self._wait(request)
        return RemoteSamplingClient(self._url, sdk_client, self._tokenizer, self._weight_version)

    async def _wait(self, request: Awaitable[T]) -> T:
        """Returns the result of one of the SDK's requests, which goes on even if we are cancelled.

        A model's requests run in order, so one that was never sent would hold up all later ones.
        """
        with translate_sdk_errors(self._url):
            return await asyncio.shield(request)


def new_checkpoint_name() -> str:
    """Returns a name for a checkpoint on a server that no other has."""
    return f"tinsmith-{uuid.uuid4().hex}"


def _to_sdk_datum(datum: Datum) -> tinker.Datum:
    inputs = {}
    for name, array in datum.inputs.items():
        dtype = np.int64 if name == "target_tokens" else np.float32
        inputs[name] = tinker.TensorData.from_numpy(array.astype(dtype))
    return tinker.Datum(tinker.ModelInput.from_ints(datum.tokens.tolist()), inputs)


async def _probe_logprobs(client: RemoteSamplingClient | None) -> Array:
    """Returns the client's log-probabilities of fixed tokens, or NaN if they cannot be had."""
    if client is None:
        return np.array(np.nan)
    try:
        return await client.score(loss_check.PROBE_TOKENS, len(loss_check.PROBE_TOKENS) - 1)
    except RefusedError:
        return np.array(np.nan)
