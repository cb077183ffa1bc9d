"""The base model's Hugging Face tokenizer, behind the `Tokenizer` protocol."""

import copy
import datetime
import functools
import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tinsmith.core.errors import UserError
from tinsmith.core.protocols import AddedToken, Encoder, Tokenizer

logger = logging.getLogger(__name__)

# The two ways in which vocabularies write a byte: SentencePiece's, and GPT-2's alphabet.
_SENTENCEPIECE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_GPT2_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
# How a chat template asks for the date. `transformers` lets no caller replace that function.
_DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(['"])(?P<format>[^'"\\]*)\1\s*\)""")


class HuggingFaceTokenizer:
    """A `Tokenizer` that wraps one from `transformers`. Threads can share it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.response_template: Mapping[str, Any] | None = None
        own = tokenizer.response_template
        self.own_response_template = own if isinstance(own, dict) else None
        self._id_limit = max(tokenizer.get_vocab().values()) + 1
        bos_and_eos = (tokenizer.bos_token_id, tokenizer.eos_token_id)
        self.added_tokens = {
            token: AddedToken(
                added.content, added.special, token in bos_and_eos, added.lstrip or added.rstrip
            )
            for token, added in tokenizer.added_tokens_decoder.items()
        }
        # A template variable with one of these names would be taken as an argument of
        # `apply_chat_template`, and one of those replaces the template.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_variables = {"messages", *parameters}
        # The first `encode` clears any saved truncation and padding. Later calls change nothing,
        # which is what makes the tokenizer safe to share.
        self._anchor_tokens = self.encode("a")
        self._cached_token_bytes = functools.cache(self._compute_token_bytes)

    @property
    def chat_template(self) -> str:
        template = self._tokenizer.chat_template or ""
        return "\n".join(template.values()) if isinstance(template, dict) else template

    @property
    def eos_token(self) -> int | None:
        token: int | None = self._tokenizer.eos_token_id
        return token

    def with_template(self, chat_template: str) -> Tokenizer:
        return self._with_source(chat_template)

    def with_response_template(self, description: Mapping[str, Any] | None) -> Tokenizer:
        other = copy.copy(self)
        other.response_template = description
        return other

    def with_date(self, date: datetime.date) -> Tokenizer:
        def fix_date(source: str) -> str:
            return _DATE_CALL.sub(lambda call: repr(date.strftime(call["format"])), source)

        template = self._tokenizer.chat_template
        if isinstance(template, dict):
            return self._with_source({name: fix_date(each) for name, each in template.items()})
        return self._with_source(fix_date(template or ""))

    def _with_source(self, chat_template: str | dict[str, str]) -> Tokenizer:
        other = copy.copy(self)
        other._tokenizer = copy.copy(self._tokenizer)
        other._tokenizer.chat_template = chat_template
        return other

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Applies the chat template. Raises `UserError` if there is none, or if it fails."""
        if not self.chat_template:
            raise UserError(f"{self._tokenizer.name_or_path} has no chat template")
        variables = variables or {}
        reserved = variables.keys() & self._reserved_variables
        if reserved:
            raise UserError(f"the chat template's variable {min(reserved)!r} cannot be set")
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"the chat template failed on these messages: {error}") from error
        return str(text)

    def with_renamed_tokens(self, names: Mapping[int, str]) -> Encoder:
        if not self._tokenizer.is_fast:
            raise UserError(
                "a text spells a special token, "
                "which a tokenizer without tokenizer.json cannot keep as text"
            )
        return _RenamedEncoder(self._tokenizer, names)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def decode(self, tokens: Sequence[int], *, special: bool) -> str:
        text = self._tokenizer.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return str(text)

    def vocabulary(self) -> Mapping[str, int]:
        return dict(self._tokenizer.get_vocab())

    def token_bytes(self, token: int) -> bytes:
        return self._cached_token_bytes(token) if 0 <= token < self._id_limit else b""

    def is_added_token(self, token: int) -> bool:
        return token in self.added_tokens

    def _compute_token_bytes(self, token: int) -> bytes:
        # The token is decoded after another, because some tokenizers drop a text's leading space.
        anchor_text = self.decode(self._anchor_tokens, special=True)
        text = self.decode([*self._anchor_tokens, token], special=True).removeprefix(anchor_text)
        if "\N{REPLACEMENT CHARACTER}" in text:  # the token holds only part of a character
            piece = self._tokenizer.convert_ids_to_tokens(token)
            byte_match = _SENTENCEPIECE_BYTE.fullmatch(piece)
            if byte_match:
                return bytes.fromhex(byte_match[1])
            if all(character in _GPT2_BYTE_OF_CHARACTER for character in piece):
                return bytes(_GPT2_BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()


class _RenamedEncoder:
    """An encoder in which some added tokens have new spellings, so their old ones are plain text.

    It shares the tokenizer's vocabulary, normalizer and pre-tokenizer. `split_special_tokens` would
    not do: that splits all special tokens or none, and no other added token.
    """

    def __init__(self, tokenizer: Any, names: Mapping[int, str]) -> None:
        original = tokenizer.backend_tokenizer
        self._encoder = tokenizers.Tokenizer(original.model)
        self._encoder.normalizer = original.normalizer
        self._encoder.pre_tokenizer = original.pre_tokenizer
        added_tokens = original.get_added_tokens_decoder()
        for token, name in names.items():
            old = added_tokens[token]
            added_tokens[token] = tokenizers.AddedToken(
                name, lstrip=old.lstrip, rstrip=old.rstrip, normalized=False
            )
        self._encoder.add_tokens(list(added_tokens.values()))

        # For an id that this encoder produces, the original tokenizer's ids, where they differ.
        self._original_ids: dict[int, list[int]] = {}
        # Plain text could still produce a renamed token that is in the vocabulary itself. The
        # tokens of its characters then stand in for it.
        for token in names.keys() - {tokenizer.unk_token_id}:
            piece = original.model.id_to_token(token)
            if piece is not None:
                self._original_ids[token] = [
                    part.id for character in piece for part in original.model.tokenize(character)
                ]
        new_added_tokens = self._encoder.get_added_tokens_decoder()
        new_ids = {added.content: token for token, added in new_added_tokens.items()}
        for token, added in added_tokens.items():
            self._original_ids[new_ids[added.content]] = [token]

    def encode(self, text: str) -> list[int]:
        new_ids = self._encoder.encode(text, add_special_tokens=False).ids
        return [token for new_id in new_ids for token in self._original_ids.get(new_id, [new_id])]


def load_tokenizer(name: str, chat_template: str | None = None) -> Tokenizer | None:
    """Loads a model's tokenizer, or warns and returns None if it has no usable one.

    Tinker clients send token ids, so they need a tokenizer only for stop strings.
    """
    try:
        # Where mistral_common is installed, its wrapper would be chosen, which has no template.
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, mistral_format=False
        )
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        # Given no files, some tokenizer classes make a vocabulary of their special tokens alone.
        if len(tokenizer) > len(tokenizer.all_special_ids):
            return HuggingFaceTokenizer(tokenizer)
        reason = "it has no vocabulary"
    except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
        reason = str(error).partition("\n")[0]
    logger.warning(
        "%s has no usable tokenizer (%s), so stop strings and the OpenAI API are refused.",
        name,
        reason,
    )
    return None
