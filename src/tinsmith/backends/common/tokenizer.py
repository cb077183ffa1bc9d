"""The base model's tokenizer, behind the `Tokenizer` protocol."""

import copy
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

# The two ways in which vocabularies spell a byte: SentencePiece's, and GPT-2's alphabet.
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


class HuggingFaceTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._id_limit = max(tokenizer.get_vocab().values()) + 1
        framing = (tokenizer.bos_token_id, tokenizer.eos_token_id)
        self.added_tokens = {
            token: AddedToken(
                each.content, each.special, token in framing, each.lstrip or each.rstrip
            )
            for token, each in tokenizer.added_tokens_decoder.items()
        }
        # Variables of these names would be taken as arguments, and one of them replaces the template.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        # The first call clears any saved truncation and padding. Later ones change nothing, so threads can share it.
        self._anchor = self.encode("a")
        self._spelling = functools.cache(self._spell)

    @property
    def chat_template(self) -> str:
        template = self._tokenizer.chat_template or ""
        return "\n".join(template.values()) if isinstance(template, dict) else template

    @property
    def eos_token(self) -> int | None:
        token: int | None = self._tokenizer.eos_token_id
        return token

    def with_template(self, chat_template: str) -> Tokenizer:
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
        if not self.chat_template:
            raise UserError(f"{self._tokenizer.name_or_path} has no chat template")
        apply, variables = self._tokenizer.apply_chat_template, variables or {}
        reserved = variables.keys() & self._reserved
        if reserved:
            raise UserError(f"the chat template's variable {min(reserved)!r} cannot be set")
        try:
            text = apply(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **variables,
            )
        except (
            Exception
        ) as error:  # a template is a program, and can fail in any way on what it does not expect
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
        return self._spelling(token) if 0 <= token < self._id_limit else b""

    def is_added_token(self, token: int) -> bool:
        return token in self.added_tokens

    def _spell(self, token: int) -> bytes:
        # Decoded after another token, because some tokenizers drop the space at the start of a text.
        text = self.decode([*self._anchor, token], special=True).removeprefix(
            self.decode(self._anchor, special=True)
        )
        if "\N{REPLACEMENT CHARACTER}" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if match := _BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(letter in _BYTE_OF_LETTER for letter in piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()


class _RenamedEncoder:
    """Shares a tokenizer's vocabulary and steps, but has added tokens of its own.

    `split_special_tokens` would not do: it splits all special tokens or none, and no other added token.
    """

    def __init__(self, tokenizer: Any, names: Mapping[int, str]) -> None:
        original = tokenizer.backend_tokenizer
        self._core = tokenizers.Tokenizer(original.model)
        self._core.normalizer = original.normalizer
        self._core.pre_tokenizer = original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        for token, name in names.items():
            old = added[token]
            added[token] = tokenizers.AddedToken(
                name, lstrip=old.lstrip, rstrip=old.rstrip, normalized=False
            )
        self._core.add_tokens(list(added.values()))

        # Where the vocabulary itself has a renamed token, plain text could still make it. Its characters stand in.
        self._originals: dict[int, list[int]] = {}
        for token in names.keys() - {tokenizer.unk_token_id}:
            piece = original.model.id_to_token(token)
            if piece is not None:
                self._originals[token] = [
                    each.id for letter in piece for each in original.model.tokenize(letter)
                ]
        new_ids = {
            each.content: token for token, each in self._core.get_added_tokens_decoder().items()
        }
        self._originals |= {new_ids[each.content]: [token] for token, each in added.items()}

    def encode(self, text: str) -> list[int]:
        ids = self._core.encode(text, add_special_tokens=False).ids
        return [token for each in ids for token in self._originals.get(each, [each])]


def load_tokenizer(name: str, chat_template: str | None = None) -> Tokenizer | None:
    """None if the model comes without one. Tinker clients send token ids, so they need it only for stop strings."""
    try:
        # Where mistral_common is installed, its wrapper would be chosen, which has no Jinja template.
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
