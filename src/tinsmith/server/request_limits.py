"""Holds a decoded request to the operator's limits.

This happens before a request is accepted and not in the engine, so that a replay does not depend on today's limits.
"""

import contextlib
import io
import math

import PIL.Image
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core.limits import MAX_REQUEST_ENTRIES, MAX_TOP_LOGPROBS, Limits
from tinsmith.core.sampling import SampleRequest
from tinsmith.server.codecs import schemas

_LOGPROB_BYTES = 4
_SCORED_TOKEN_BYTES = 8  # an id and its log-probability


def check_pass(limits: Limits, request: pb.ForwardBackwardRequest) -> None:
    tokens = 0
    for index, datum in enumerate(request.data):
        for chunk in datum.model_input:
            tokens += len(chunk.encoded_text.tokens) // 4 + max(chunk.image.expected_tokens, 0)
            if chunk.HasField("image"):
                _check_image(limits, f"datum {index}", chunk.image.data)
    limits.check("request_tokens", "the number of tokens in the batch", tokens)


def sparse_reply_bytes(request: pb.ForwardBackwardRequest) -> int:
    """Returns the size of the log-probabilities of sparse targets. Those of dense ones are smaller than the request."""
    cells = 0
    for datum in request.data:
        targets = datum.loss_fn_inputs.get("target_tokens")
        if targets is not None and targets.HasField("sparse_csr"):
            cells += abs(math.prod(targets.shape[:2]))
    return _LOGPROB_BYTES * min(cells, MAX_REQUEST_ENTRIES)  # more are refused later, by name


def check_sample(limits: Limits, request: SampleRequest, context_length: int) -> None:
    for image in request.images:
        _check_image(limits, "prompt", image.data)
    limits.check("samples", "num_samples", request.num_samples)
    room = max(context_length - len(request.prompt), 0)
    tokens = len(request.prompt) + request.num_samples * min(
        request.params.max_tokens or room, room
    )
    limits.check("request_tokens", "the prompt's length plus num_samples * max_tokens", tokens)


def largest_reply(body: schemas.Sample, num_samples: int, context_length: int) -> int:
    """Returns the most bytes that the reply to a sampling request can have, which may be far more than its body's."""

    def clipped(value: int | None, most: int) -> int:
        return min(max(value or 0, 0), most)  # a value outside is refused later, by name

    prompt_tokens = sum(
        len(chunk.tokens) + (chunk.expected_tokens or 0) for chunk in body.prompt.chunks
    )
    prompt_tokens = clipped(prompt_tokens, context_length)
    max_tokens = clipped(
        body.sampling_params.max_tokens or context_length, context_length - prompt_tokens
    )
    for_each_sampled = 1 + clipped(body.topk_sample_logprobs, MAX_TOP_LOGPROBS)
    asked = (body.prompt_logprobs, body.topk_prompt_logprobs, body.prompt_alt_tokens_k)
    for_each_in_prompt = sum(clipped(each, MAX_TOP_LOGPROBS) for each in asked)
    return _SCORED_TOKEN_BYTES * (
        num_samples * max_tokens * for_each_sampled + prompt_tokens * for_each_in_prompt
    )


def _check_image(limits: Limits, where: str, data: bytes) -> None:
    """Reads only the header. The backend says what is wrong with an image that has none."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        width, height = PIL.Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]).size
        limits.check(
            "image_pixels",
            f"{where}: the number of pixels in an image of {width} x {height}",
            width * height,
        )
