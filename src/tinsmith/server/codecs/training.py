"""Decodes training requests, and encodes their results. Only `forward_backward` uses protobuf."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core.errors import UserError, error_prefix, reject_unknown
from tinsmith.core.images import Image
from tinsmith.core.limits import MAX_REQUEST_ENTRIES
from tinsmith.core.training import (
    AdamParams,
    Array,
    Datum,
    ForwardBackwardResult,
    LossSpec,
    OptimStepResult,
)
from tinsmith.server.codecs import tensors

_ADAM_FIELDS = [field.name for field in dataclasses.fields(AdamParams)]


def parse_forward_backward(body: bytes) -> pb.ForwardBackwardRequest:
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
    """Yields the request's data.

    It is lazy so that the engine does the work, off the event loop. An error then also counts as a
    failed `forward_backward`.
    """
    if request.head_losses:
        raise UserError("head_losses is not offered")
    num_entries = 0
    for index, message in enumerate(request.data):
        with error_prefix(f"datum {index}"):
            datum = _decode_datum(message)
        num_entries += sum(array.size for array in datum.inputs.values())
        if num_entries > MAX_REQUEST_ENTRIES:
            raise UserError(
                f"datum {index}: loss_fn_inputs pass {MAX_REQUEST_ENTRIES} cells; split the batch"
            )
        yield datum


def _decode_datum(datum: pb.Datum) -> Datum:
    if datum.head_loss_fn_inputs:
        raise UserError("head_loss_fn_inputs is not offered")
    text_parts = [np.empty(0, np.int32)]
    images = []
    for chunk in datum.model_input:
        if chunk.HasField("encoded_text"):
            text_parts.append(tensors.from_bytes("model_input", chunk.encoded_text.tokens, "<i4"))
        elif chunk.HasField("image"):
            images.append(_decode_image(chunk.image, offset=sum(map(len, text_parts))))
        else:
            chunk_type = chunk.WhichOneof("chunk") or "empty"
            raise UserError(f"model_input: {chunk_type} chunks are not offered")
    inputs = {
        name: tensors.from_proto(name, tensor) for name, tensor in datum.loss_fn_inputs.items()
    }
    return Datum(np.concatenate(text_parts), inputs, images)


def _decode_image(image: pb.ImageChunk, offset: int) -> Image:
    if image.HasField("override_dimensions"):
        raise UserError(
            "model_input: an image's override_dimensions is not offered; resize the image instead"
        )
    expected_tokens = image.expected_tokens if image.HasField("expected_tokens") else None
    return Image(offset, image.data, expected_tokens)


def encode_forward_backward(result: ForwardBackwardResult) -> bytes:
    """Returns a serialized `ForwardBackwardOutput`.

    The wire batches data together, and a batch has one trailing shape. So each run of consecutive
    data with the same number of targets per position becomes one batch.
    """
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=result.metrics)
    fields = {"logprobs": result.logprobs}
    if result.values:
        fields["values"] = result.values
    start = 0
    for _, same_shape in itertools.groupby(result.logprobs, key=lambda array: array.shape[1:]):
        end = start + len(list(same_shape))
        batch = {name: _encode_batch(arrays[start:end]) for name, arrays in fields.items()}
        output.loss_fn_outputs.add(fields=batch, num_datums=end - start)
        start = end
    return bytes(output.SerializeToString())


def _encode_batch(arrays: Sequence[Array]) -> pb.BatchedTensor:
    parts = [tensors.to_bytes(array, "<f4") for array in arrays]
    byte_offsets = np.cumsum([0, *map(len, parts)])
    return pb.BatchedTensor(
        data=b"".join(parts),
        offsets=tensors.to_bytes(byte_offsets, "<i8"),
        dtype=pb.DTYPE_FLOAT32,
        trailing_shape=arrays[0].shape[1:],
    )


def check_optimizer(config: Mapping[str, Any] | None) -> None:
    """Raises `UserError` unless an `optimizer_config` asks for nothing but AdamW."""
    if config and config.get("type", "adamw") != "adamw":
        raise UserError(f"the optimizer {config['type']!r} is not offered; use AdamW")
    reject_unknown("optimizer_config key", config or {}, ["type"])


def decode_adam(params: Mapping[str, float | str]) -> AdamParams:
    check_optimizer({"type": params.get("type", "adamw")})
    numbers = {}
    for name, value in params.items():
        if name == "type":
            continue
        reject_unknown("AdamParams field", [name], _ADAM_FIELDS)
        if isinstance(value, str):
            raise UserError(f"{name} must be a number, not {value!r}")
        numbers[name] = value
    return AdamParams(**numbers)


def encode_optim_step(result: OptimStepResult) -> dict[str, Any]:
    is_finite = math.isfinite(result.grad_norm)
    metrics = {
        # JSON has no NaN or infinity, so those are sent as text.
        "unclipped_grad_l2:mean": result.grad_norm if is_finite else str(result.grad_norm),
        "skipped_no_gradient:sum": float(not result.had_gradient),
        "skipped_non_finite_gradient:sum": float(not is_finite),
        "failed_passes:sum": float(result.failed_passes),
    }
    return {"metrics": metrics}
