"""Training requests and results, between the wire and `core`."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core import limits
from tinsmith.core.errors import UserError, error_prefix, reject_unknown
from tinsmith.core.images import Image
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.server.codecs import tensors


def parse_pass(body: bytes) -> pb.ForwardBackwardRequest:
    try:
        return pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise UserError(
            "the body is not a protobuf ForwardBackwardRequest; use the tinker SDK 0.43 or later"
        ) from None


def decode_loss(request: pb.ForwardBackwardRequest) -> LossSpec:
    config: dict[str, float | str] = dict(request.loss_fn_config)
    for key, value in request.loss_fn_config_v2.items():
        config[key] = value.text if value.HasField("text") else value.number
    return LossSpec(request.loss_fn, config)


def decode_data(request: pb.ForwardBackwardRequest) -> Iterator[Datum]:
    """Lazy, so that the work is done off the event loop, and an error counts as a failed pass."""
    if request.head_losses:
        raise UserError("head_losses is not offered")
    entries = 0
    for index, message in enumerate(request.data):
        with error_prefix(f"datum {index}"):
            datum = _decode_datum(message)
        entries += sum(array.size for array in datum.inputs.values())
        if entries > limits.MAX_REQUEST_ENTRIES:
            raise UserError(
                f"datum {index}: loss_fn_inputs pass {limits.MAX_REQUEST_ENTRIES} cells; "
                "split the batch"
            )
        yield datum


def _decode_datum(datum: pb.Datum) -> Datum:
    if datum.head_loss_fn_inputs:
        raise UserError("head_loss_fn_inputs is not offered")
    parts, images = [np.empty(0, np.int32)], []
    for chunk in datum.model_input:
        if chunk.HasField("encoded_text"):
            parts.append(tensors.from_bytes("model_input", chunk.encoded_text.tokens, "<i4"))
        elif not chunk.HasField("image"):
            raise UserError(
                f"model_input: {chunk.WhichOneof('chunk') or 'empty'} chunks are not offered"
            )
        elif chunk.image.HasField("override_dimensions"):
            raise UserError(
                "model_input: an image's override_dimensions is not offered; "
                "resize the image instead"
            )
        else:
            expected = (
                chunk.image.expected_tokens if chunk.image.HasField("expected_tokens") else None
            )
            images.append(Image(sum(map(len, parts)), chunk.image.data, expected))
    inputs = {
        name: tensors.from_proto(name, tensor) for name, tensor in datum.loss_fn_inputs.items()
    }
    return Datum(np.concatenate(parts), inputs, images)


def encode_forward_backward(result: ForwardBackwardResult) -> bytes:
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=result.metrics)
    fields = {"logprobs": result.logprobs} | ({"values": result.values} if result.values else {})
    for _, run in itertools.groupby(
        range(len(result.logprobs)), key=lambda index: result.logprobs[index].shape[1:]
    ):
        indices = list(run)
        batched = {
            name: _batched([arrays[index] for index in indices]) for name, arrays in fields.items()
        }
        output.loss_fn_outputs.add(fields=batched, num_datums=len(indices))
    return bytes(output.SerializeToString())


def _batched(arrays: list[Array]) -> pb.BatchedTensor:
    parts = [tensors.to_bytes(array, "<f4") for array in arrays]
    return pb.BatchedTensor(
        data=b"".join(parts),
        offsets=tensors.to_bytes(np.cumsum([0, *map(len, parts)]), "<i8"),
        dtype=pb.DTYPE_FLOAT32,
        trailing_shape=arrays[0].shape[1:],
    )


def check_optimizer(config: Mapping[str, Any] | None) -> None:
    if config and config.get("type", "adamw") != "adamw":
        raise UserError(f"the optimizer {config['type']!r} is not offered; use AdamW")
    reject_unknown("optimizer_config key", config or {}, ["type"])


def decode_adam(params: Mapping[str, float | str]) -> AdamParams:
    check_optimizer({"type": params.get("type", "adamw")})
    numbers = {}
    for name, value in params.items():
        if name != "type":
            reject_unknown(
                "AdamParams field", [name], [field.name for field in dataclasses.fields(AdamParams)]
            )
            if isinstance(value, str):
                raise UserError(f"{name} must be a number, not {value!r}")
            numbers[name] = value
    return AdamParams(**numbers)


def encode_optim_step(result: OptimStepResult) -> dict[str, Any]:
    finite = math.isfinite(result.grad_norm)
    metrics = {
        "unclipped_grad_l2:mean": result.grad_norm
        if finite
        else str(result.grad_norm),  # JSON has no such numbers
        "skipped_no_gradient:sum": float(not result.had_gradient),
        "skipped_non_finite_gradient:sum": float(not finite),
        "failed_passes:sum": float(result.failed_passes),
    }
    return {"metrics": metrics}
