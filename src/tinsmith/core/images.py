"""Images within a sequence of tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Image:
    """A PNG or JPEG that goes before text token `offset`.

    Validation puts the image's own tokens there. Those that stand for its patches have ids beyond the vocabulary, made
    from its content, so that whatever compares prefixes tells one image from another.
    """

    offset: int
    data: bytes
    expected_tokens: int | None = None
