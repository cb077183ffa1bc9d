"""Sampling requests and results, between the wire and `core`."""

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

_UNSCORED = -99999.0  # the SDK's mark for an empty top-k cell
_STOP_REASONS = {"stop": pb.STOP_REASON_STOP, "length": pb.STOP_REASON_LENGTH}


def decode_sample(body: schemas.Sample) -> SampleRequest:
    prompt, images = _decode_prompt(body.prompt)
    given = body.sampling_params
    stops = [given.stop] if isinstance(given.stop, str) else given.stop or []
    params = SamplingParams(
        **given.model_dump(exclude={"stop"}),
        stop_strings=tuple(stop for stop in stops if isinstance(stop, str)),
        stop_tokens=tuple(stop for stop in stops if isinstance(stop, int)),
        stop_at_eos=given.stop != [],
    )
    scoring = PromptScoring(
        logprobs=bool(body.prompt_logprobs),
        top_k=body.topk_prompt_logprobs,
        last_n=body.prompt_logprobs_last_n,
        targets=_decode_targets(body.target_prompt_logprobs)
        if body.target_prompt_logprobs
        else None,
        num_alternatives=body.prompt_alt_tokens_k,
    )
    return SampleRequest(
        prompt, params, body.num_samples, body.topk_sample_logprobs, scoring, images
    )


def encode_sample(result: SampleResult, body: schemas.Sample) -> bytes:
    prompt = result.prompt
    response = pb.SampleResponse(
        prompt_cache_hit_tokens=result.cached_tokens, topk_prompt_logprobs=_top(prompt.top)
    )
    for sample in result.samples:
        response.sequences.add(
            stop_reason=_STOP_REASONS[sample.stop_reason],
            tokens=tensors.to_bytes(sample.tokens, "<i4"),
            logprobs=tensors.to_bytes(sample.logprobs, "<f4"),
            topk_sampled_logprobs=_top(sample.top),
        )
    if prompt.logprobs is not None:
        response.prompt_logprobs = tensors.to_bytes(prompt.logprobs, "<f4")
    if prompt.targets is not None and body.target_prompt_logprobs:
        response.target_prompt_logprobs.CopyFrom(
            _encode_targets(prompt.targets, body.target_prompt_logprobs)
        )
    if prompt.alternatives:
        response.prompt_alt_tokens.tokens.CopyFrom(tensors.to_proto(prompt.alternatives.tokens))
        response.prompt_alt_tokens.logprobs.CopyFrom(tensors.to_proto(prompt.alternatives.logprobs))
    return bytes(response.SerializeToString())


def _decode_prompt(prompt: schemas.ModelInput) -> tuple[Array, list[Image]]:
    tokens: list[int] = []
    images = []
    for chunk in prompt.chunks:
        if chunk.type == "encoded_text":
            tokens += chunk.tokens
        elif chunk.type == "image":
            try:
                images.append(
                    Image(len(tokens), base64.b64decode(chunk.data or ""), chunk.expected_tokens)
                )
            except ValueError:
                raise UserError(f"prompt: image {len(images)}: its data is not base64") from None
        else:
            raise UserError(f"prompt: {chunk.type} chunks are not offered")
    return np.array(tokens, np.int64), images


def _decode_targets(tensor: schemas.IdTensor) -> Array:
    name, values = "target_prompt_logprobs", np.array(tensor.data, np.int64)
    if tensor.sparse_crow_indices is None:
        return tensors.from_dense(name, values, tensor.shape)
    return tensors.from_sparse(name, values, tensor.shape or [], *_sparse_indices(tensor), fill=-1)


def _encode_targets(logprobs: Array, asked: schemas.IdTensor) -> pb.Tensor:
    """In the layout that was asked in."""
    if asked.sparse_crow_indices is None:
        return tensors.to_proto(logprobs)
    starts, columns = _sparse_indices(asked)
    tensor = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=logprobs.shape)
    tensor.sparse_csr.values = tensors.to_bytes(
        logprobs[tensors.sparse_rows(starts), columns], "<f4"
    )
    tensor.sparse_csr.crow_indices = tensors.to_bytes(starts, "<i8")
    tensor.sparse_csr.col_indices = tensors.to_bytes(columns, "<i8")
    return tensor


def _sparse_indices(tensor: schemas.IdTensor) -> tuple[Array, Array]:
    return np.array(tensor.sparse_crow_indices, np.int64), np.array(
        tensor.sparse_col_indices or [], np.int64
    )


def _top(top: ScoredTokens | None) -> pb.TopkLogprobs | None:
    if top is None:
        return None
    return pb.TopkLogprobs(
        token_ids=tensors.to_bytes(top.tokens, "<i4"),
        logprobs=tensors.to_bytes(np.where(np.isnan(top.logprobs), _UNSCORED, top.logprobs), "<f4"),
        length=top.tokens.shape[0],
        k=top.tokens.shape[1],
    )
