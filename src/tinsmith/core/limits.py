"""Limits on a request. Each is set above real use, to turn an absurd value into a quick error."""

import dataclasses
import re
from collections.abc import Iterable

import numpy as np

from tinsmith.core.errors import UserError, reject_unknown

FLOAT32_MAX = float(np.finfo(np.float32).max)

MAX_RANK = 1024
MIN_ALPHA = 1e-4
MAX_ALPHA = 1e6
MAX_TARGET_CHARACTERS = 2**18  # All of `target_modules`, which may list every layer in full.
MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 1024
MAX_STOPS = 256
MAX_STOP_BYTES = 1024
MAX_IMAGE_PIXELS = 2**26
MAX_NAME_LENGTH = 200
MIN_TTL_SECONDS = 3600
MAX_TTL_SECONDS = 10 * 366 * 24 * 3600

# The most entries in one of a loss's input arrays, and in all those of a request, once sparse
# arrays are made dense. `forward_backward` needs about 80 bytes for each entry.
MAX_ARRAY_ENTRIES = 2**24
MAX_REQUEST_ENTRIES = 2**26

# The most top log-probabilities in one reply, over all of its samples and tokens.
MAX_REPLY_TOP_LOGPROBS = 2**26

# The fields of `Limits` that an operator can only lower.
_CEILINGS = {"samples": MAX_SAMPLES, "rank": MAX_RANK, "image_pixels": MAX_IMAGE_PIXELS}


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits that a server's operator can set. Those on queued work apply to each user."""

    pass_bytes: int = 2**29
    """The body of a training pass. The SDK is told to split a call at half of this."""
    prompt_bytes: int = 2**26
    """The body of a sampling or OpenAI request."""
    upload_bytes: int = 2**34
    """One uploaded file."""
    request_tokens: int = 2**26
    """The tokens of a pass; or one prompt's, plus `num_samples * max_tokens`."""
    samples: int = MAX_SAMPLES
    """`num_samples`, or OpenAI's `n` times the prompts. It can only be lowered."""
    rank: int = MAX_RANK
    """Of a new or uploaded adapter. It does not stop full fine-tuning, or loading a checkpoint. It
    can only be lowered."""
    image_pixels: int = MAX_IMAGE_PIXELS
    """One image. It can only be lowered."""
    queued_requests: int = 4096
    """A user's training requests that wait or run, or whose replies have not been fetched."""
    queued_samples: int = 8192
    """A user's samples that wait or run, or have not been fetched."""
    queued_bytes: int = 2**31
    """The bodies and unread replies of a user's training requests; and, apart, of their sampling
    requests."""

    @classmethod
    def parse(cls, settings: Iterable[str]) -> "Limits":
        """Reads the values of `--limit`, each of which is NAME=NUMBER."""
        known_names = [field.name for field in dataclasses.fields(cls)]
        values = {}
        for setting in settings:
            name, _, text = setting.partition("=")
            reject_unknown("--limit", [name], known_names)
            values[name] = _parse_limit(name, text)
        return cls(**values)

    def check(self, name: str, description: str, value: int) -> None:
        """Raises `UserError` if `value`, which `description` explains, exceeds the named limit."""
        limit = getattr(self, name)
        if value > limit:
            raise UserError(
                f"{description} is {value}, but this server's limit on {name} is {limit}"
            )


def _parse_limit(name: str, text: str) -> int:
    ceiling = _CEILINGS.get(name, 2**63 - 1)
    if re.fullmatch(r"[0-9]{1,19}", text) and 0 < int(text) <= ceiling:
        return int(text)
    at_most = f" of at most {ceiling}" if name in _CEILINGS else ""
    raise UserError(
        f"--limit {name} must be a positive whole number{at_most}, as in {name}=64, not {text!r}"
    )
