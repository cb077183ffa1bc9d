"""Checks a decoded request against the operator's limits, and estimates the size of its reply.

This happens before a request is accepted, and not in the engine, so that a replay does not depend
on today's limits. Values that are invalid anyway are let through, for the engine to reject by name.
"""

import contextlib
import io
import math

import PIL.Image
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core.limits import MAX_REQUEST_ENTRIES, MAX_TOP_LOGPROBS, Limits
from tinsmith.core.sampling import SampleRequest
from tinsmith.server.codecs import schemas

_TOKEN_BYTES = 4
_LOGPROB_BYTES = 4


def check_forward_backward_limits(limits: Limits, request: pb.ForwardBackwardRequest) -> None:
    num_tokens = 0
    for index, datum in enumerate(request.data):
        for chunk in datum.model_input:
            num_tokens += len(chunk.encoded_text.tokens) // _TOKEN_BYTES
            num_tokens += max(chunk.image.expected_tokens, 0)
            if chunk.HasField("image"):
                _check_image_size(limits, f"datum {index}", chunk.image.data)
    limits.check("request_tokens", "the number of tokens in the batch", num_tokens)


def sparse_reply_bytes(request: pb.ForwardBackwardRequest) -> int:
    """Returns the size of the log-probabilities of sparse targets, which are sent back dense.

    Those of dense targets are smaller than the request, whose size is already counted.
    """
    num_entries = 0
    for datum in request.data:
        targets = datum.loss_fn_inputs.get("target_tokens")
        if targets is not None and targets.HasField("sparse_csr"):
            num_entries += abs(math.prod(targets.shape[:2]))
    return _LOGPROB_BYTES * min(num_entries, MAX_REQUEST_ENTRIES)


def check_sample_limits(limits: Limits, request: SampleRequest, context_length: int) -> None:
    for image in request.images:
        _check_image_size(limits, "prompt", image.data)
    limits.check("samples", "num_samples", request.num_samples)
    available = max(context_length - len(request.prompt), 0)
    max_tokens = min(request.params.max_tokens or available, available)
    num_tokens = len(request.prompt) + request.num_samples * max_tokens
    limits.check("request_tokens", "the prompt's length plus num_samples * max_tokens", num_tokens)


def max_sample_reply_bytes(body: schemas.Asample, num_samples: int, context_length: int) -> int:
    """Returns the most bytes that a sample's reply can have, which may far exceed its body's."""
    chunk_lengths = [
        len(chunk.tokens) + (chunk.expected_tokens or 0) for chunk in body.prompt.chunks
    ]
    prompt_length = _clamp(sum(chunk_lengths), context_length)
    requested_tokens = body.sampling_params.max_tokens or context_length
    max_tokens = _clamp(requested_tokens, context_length - prompt_length)

    # An entry is a token's id and its log-probability.
    entries_per_sampled_token = 1 + _clamp(body.topk_sample_logprobs, MAX_TOP_LOGPROBS)
    entries_per_prompt_token = (
        bool(body.prompt_logprobs)
        + _clamp(body.topk_prompt_logprobs, MAX_TOP_LOGPROBS)
        + _clamp(body.prompt_alt_tokens_k, MAX_TOP_LOGPROBS)
    )
    sampled_entries = num_samples * max_tokens * entries_per_sampled_token
    prompt_entries = prompt_length * entries_per_prompt_token
    return (_TOKEN_BYTES + _LOGPROB_BYTES) * (sampled_entries + prompt_entries)


def _clamp(value: int, maximum: int) -> int:
    return min(max(value, 0), maximum)


def _check_image_size(limits: Limits, where: str, data: bytes) -> None:
    """Reads only the image's header. The backend says what is wrong with a file that has none."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        width, height = PIL.Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]).size
        description = f"{where}: the number of pixels in an image of {width} x {height}"
        limits.check("image_pixels", description, width * height)
