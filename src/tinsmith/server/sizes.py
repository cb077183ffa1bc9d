"""Holds a decoded request to the operator's limits.

This happens before a request is accepted and not in the engine, so that a replay does not depend on today's limits.
"""

import contextlib
import io

import PIL.Image
from tinker.proto import tinker_public_pb2 as pb

from tinsmith.core.limits import Limits
from tinsmith.core.sampling import SampleRequest


def check_pass(limits: Limits, request: pb.ForwardBackwardRequest) -> None:
    tokens = 0
    for index, datum in enumerate(request.data):
        for chunk in datum.model_input:
            tokens += len(chunk.encoded_text.tokens) // 4 + max(chunk.image.expected_tokens, 0)
            if chunk.HasField("image"):
                _check_image(limits, f"datum {index}", chunk.image.data)
    limits.check("request_tokens", "the number of tokens in the batch", tokens)


def check_sample(limits: Limits, request: SampleRequest, context_length: int) -> None:
    for image in request.images:
        _check_image(limits, "prompt", image.data)
    limits.check("samples", "num_samples", request.num_samples)
    room = max(context_length - len(request.prompt), 0)
    tokens = len(request.prompt) + request.num_samples * min(request.params.max_tokens or room, room)
    limits.check("request_tokens", "the prompt's length plus num_samples * max_tokens", tokens)


def _check_image(limits: Limits, where: str, data: bytes) -> None:
    """Reads only the header. The backend says what is wrong with an image that has none."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        width, height = PIL.Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]).size
        limits.check("image_pixels", f"{where}: the number of pixels in an image of {width} x {height}", width * height)
