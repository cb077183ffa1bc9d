"""Decides whether a sample's latest token ends it."""

from collections.abc import Sequence, Set

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampleRequest

_SLACK = 4  # tokens, for a character that the start of the window cuts in two


class StopRule:
    def __init__(self, request: SampleRequest, eos_tokens: Set[int], tokenizer: Tokenizer | None) -> None:
        params = request.params
        if params.stop_strings and tokenizer is None:
            raise UserError("stop: the base model has no tokenizer, so give token ids instead of strings")
        self._tokens = {*params.stop_tokens, *(eos_tokens if params.stop_at_eos else ())}
        self._strings = params.stop_strings
        self._tokenizer = tokenizer
        self._last_of_prompt = int(request.prompt[-1])
        # A token is at least a byte, so a stop string that has just been completed lies within this many.
        self._window = max((len(string.encode()) for string in self._strings), default=0) + _SLACK

    def ends(self, generated: Sequence[int]) -> bool:
        if generated[-1] in self._tokens:
            return True
        if not self._strings or self._tokenizer is None:
            return False
        # Decoded after the token before it, because some tokenizers drop the space at the start of a text.
        tail = [self._last_of_prompt, *generated[-self._window - 1 :]][-self._window - 1 :]
        text = self._tokenizer.decode(tail, special=True)[len(self._tokenizer.decode(tail[:1], special=True)) :]
        return any(string in text for string in self._strings)
