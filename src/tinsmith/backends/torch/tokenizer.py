"""The base model's tokenizer, behind the `Tokenizer` protocol."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoTokenizer

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer

logger = logging.getLogger(__name__)


class _HuggingFaceTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise UserError(f"{self._tokenizer.name_or_path} has no chat template")
        return list(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    def decode(self, tokens: Sequence[int], *, special: bool) -> str:
        text = self._tokenizer.decode(list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        return str(text)


def load_tokenizer(name: str, chat_template: str | None = None) -> Tokenizer | None:
    """None if the model comes without one. Clients send token ids, so only stop strings need it."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        # Given no files, some tokenizer classes make a vocabulary of their special tokens alone.
        if len(tokenizer) > len(tokenizer.all_special_ids):
            return _HuggingFaceTokenizer(tokenizer)
        reason = "it has no vocabulary"
    except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
        reason = str(error).partition("\n")[0]
    logger.warning("%s has no usable tokenizer (%s), so stop strings will be refused.", name, reason)
    return None
