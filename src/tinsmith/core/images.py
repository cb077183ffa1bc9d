"""Images within a sequence of tokens."""

from dataclasses import dataclass

FIRST_PATCH_ID = 2**62


@dataclass(frozen=True)
class Image:
    """A PNG or JPEG that goes before the text token at index `offset`.

    Validation inserts the image's own tokens at that index. The tokens that stand for its patches
    get ids from `FIRST_PATCH_ID` upwards, which are derived from the image's content. The prefix
    tree and the prefix cache can therefore tell two images apart by their tokens alone.
    """

    offset: int
    data: bytes
    expected_tokens: int | None = None  # The number of tokens that the client counted for it.
