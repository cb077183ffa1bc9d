"""Images within a sequence of tokens."""

from dataclasses import dataclass

FIRST_PATCH_ID = 2**62


@dataclass(frozen=True)
class Image:
    """A PNG or JPEG that goes before text token `offset`.

    Validation puts the image's own tokens there. Those that stand for its patches have ids from `FIRST_PATCH_ID` on,
    made from its content, so that whatever compares prefixes tells one image from another.
    """

    offset: int
    data: bytes
    expected_tokens: int | None = None
