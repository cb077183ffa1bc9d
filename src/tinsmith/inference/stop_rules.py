"""Decides whether a sample's latest token ends it."""

from collections.abc import Sequence, Set

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampleRequest, StopReason


class StopRule:
    """One request's stop tokens, stop strings and length limit, for every kind of sampler.

    Stop strings are matched on bytes, so a token may hold any part of a character.
    """

    def __init__(
        self, request: SampleRequest, eos_tokens: Set[int], tokenizer: Tokenizer | None
    ) -> None:
        """`eos_tokens` come from the model's configs. The tokenizer's own EOS counts too."""
        params = request.params
        if params.stop_strings and tokenizer is None:
            raise UserError(
                "stop: the base model has no tokenizer, so give token ids instead of strings"
            )
        self.tokens = set(params.stop_tokens)
        if params.stop_at_eos:
            self.tokens.update(eos_tokens)
            if tokenizer is not None and tokenizer.eos_token is not None:
                self.tokens.add(tokenizer.eos_token)
        self._strings = [string.encode(errors="surrogatepass") for string in params.stop_strings]
        self._longest_string = max(map(len, self._strings), default=0)
        self._tokenizer = tokenizer
        self._max_tokens = params.max_tokens

    def reason(self, generated: Sequence[int]) -> StopReason | None:
        """Returns why a sample ends at its last token, or None if it goes on."""
        if self.ends(generated):
            return "stop"
        return "length" if len(generated) == self._max_tokens else None

    def ends(self, generated: Sequence[int]) -> bool:
        """Returns whether the last token is a stop token, or completes a stop string."""
        if generated[-1] in self.tokens:
            return True
        if not self._strings or self._tokenizer is None:
            return False
        pieces = map(self._tokenizer.token_bytes, reversed(generated))
        tail = next(pieces)
        if not tail:
            return False
        # A string that this token completes starts within its own length of the token.
        needed_bytes = len(tail) + self._longest_string
        for piece in pieces:
            tail = piece + tail
            if len(tail) >= needed_bytes:
                break
        return any(string in tail for string in self._strings)
