"""Decodes a sampling request from JSON, and encodes its result as protobuf."""

import base64

import numpy as np
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core.errors import UserError
from tinsmith.core.images import Image
from tinsmith.core.sampling import (
    PromptScoring,
    SampleRequest,
    SampleResult,
    SamplingParams,
    ScoredTokens,
)
from tinsmith.core.training import Array
from tinsmith.server.codecs import schemas, tensors

_UNSCORED_LOGPROB = -99999.0  # The SDK's mark for an empty top-k cell.
_STOP_REASONS = {"stop": pb.STOP_REASON_STOP, "length": pb.STOP_REASON_LENGTH}


def decode_sample(body: schemas.Asample) -> SampleRequest:
    """Returns the request that a body asks for. The engine validates its values later."""
    prompt, images = _decode_prompt(body.prompt)
    targets = body.target_prompt_logprobs
    scoring = PromptScoring(
        logprobs=bool(body.prompt_logprobs),
        top_k=body.topk_prompt_logprobs,
        last_n=body.prompt_logprobs_last_n,
        targets=_decode_targets(targets) if targets else None,
        num_alternatives=body.prompt_alt_tokens_k,
    )
    params = _decode_params(body.sampling_params)
    return SampleRequest(
        prompt, params, body.num_samples, body.topk_sample_logprobs, scoring, images
    )


def _decode_params(params: schemas.AsampleParams) -> SamplingParams:
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    return SamplingParams(
        **params.model_dump(exclude={"stop"}),
        stop_strings=tuple(stop for stop in stops if isinstance(stop, str)),
        stop_tokens=tuple(stop for stop in stops if isinstance(stop, int)),
        stop_at_eos=params.stop != [],  # An empty list, unlike None, asks for no stop at all.
    )


def _decode_prompt(prompt: schemas.ModelInput) -> tuple[Array, list[Image]]:
    """Returns the text's tokens, and the images with their offsets among those."""
    tokens: list[int] = []
    images: list[Image] = []
    for chunk in prompt.chunks:
        if chunk.type == "encoded_text":
            tokens += chunk.tokens
        elif chunk.type == "image":
            try:
                data = base64.b64decode(chunk.data or "")
            except ValueError:
                raise UserError(f"prompt: image {len(images)}: its data is not base64") from None
            images.append(Image(len(tokens), data, chunk.expected_tokens))
        else:
            raise UserError(f"prompt: {chunk.type} chunks are not offered")
    return np.array(tokens, np.int64), images


def _decode_targets(tensor: schemas.IdTensor) -> Array:
    name = "target_prompt_logprobs"
    values = np.array(tensor.data, np.int64)
    if tensor.sparse_crow_indices is None:
        return tensors.from_dense(name, values, tensor.shape)
    row_starts, columns = _sparse_indices(tensor)
    return tensors.from_sparse(name, values, tensor.shape or [], row_starts, columns, fill=-1)


def encode_sample(result: SampleResult, body: schemas.Asample) -> bytes:
    """Returns the serialized `SampleResponse` to the request `body`."""
    scores = result.prompt
    response = pb.SampleResponse(
        prompt_cache_hit_tokens=result.cached_tokens, topk_prompt_logprobs=_encode_top(scores.top)
    )
    for sample in result.samples:
        response.sequences.add(
            stop_reason=_STOP_REASONS[sample.stop_reason],
            tokens=tensors.to_bytes(sample.tokens, "<i4"),
            logprobs=tensors.to_bytes(sample.logprobs, "<f4"),
            topk_sampled_logprobs=_encode_top(sample.top),
        )
    if scores.logprobs is not None:
        response.prompt_logprobs = tensors.to_bytes(scores.logprobs, "<f4")
    if scores.targets is not None and body.target_prompt_logprobs:
        targets = _encode_targets(scores.targets, body.target_prompt_logprobs)
        response.target_prompt_logprobs.CopyFrom(targets)
    if scores.alternatives:
        response.prompt_alt_tokens.tokens.CopyFrom(tensors.to_proto(scores.alternatives.tokens))
        response.prompt_alt_tokens.logprobs.CopyFrom(tensors.to_proto(scores.alternatives.logprobs))
    return bytes(response.SerializeToString())


def _encode_targets(logprobs: Array, requested: schemas.IdTensor) -> pb.Tensor:
    """Encodes the targets' log-probabilities as dense or sparse, whichever their ids were."""
    if requested.sparse_crow_indices is None:
        return tensors.to_proto(logprobs)
    row_starts, columns = _sparse_indices(requested)
    values = logprobs[tensors.sparse_rows(row_starts), columns]
    tensor = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=logprobs.shape)
    tensor.sparse_csr.values = tensors.to_bytes(values, "<f4")
    tensor.sparse_csr.crow_indices = tensors.to_bytes(row_starts, "<i8")
    tensor.sparse_csr.col_indices = tensors.to_bytes(columns, "<i8")
    return tensor


def _sparse_indices(tensor: schemas.IdTensor) -> tuple[Array, Array]:
    row_starts = np.array(tensor.sparse_crow_indices, np.int64)
    columns = np.array(tensor.sparse_col_indices or [], np.int64)
    return row_starts, columns


def _encode_top(top: ScoredTokens | None) -> pb.TopkLogprobs | None:
    if top is None:
        return None
    length, k = top.tokens.shape
    logprobs = np.where(np.isnan(top.logprobs), _UNSCORED_LOGPROB, top.logprobs)
    return pb.TopkLogprobs(
        token_ids=tensors.to_bytes(top.tokens, "<i4"),
        logprobs=tensors.to_bytes(logprobs, "<f4"),
        length=length,
        k=k,
    )
