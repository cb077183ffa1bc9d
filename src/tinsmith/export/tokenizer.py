"""Gives an export its base's tokenizer, with the chat template and stop tokens of its training."""

from pathlib import Path

from tinsmith.chat.template import get_chat_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.protocols import Tokenizer
from tinsmith.formats import model_files


def write_config_and_tokenizer(base_model: str, chat: ChatFormat, folder: Path) -> Tokenizer | None:
    """Copies a base model's files but for its weights, and applies the chat format to them.

    Returns the resulting tokenizer, if the base has one.
    """
    model_files.copy_config_and_tokenizer(model_files.find_model(base_model), folder)
    model_files.drop_local_paths(folder)
    model_files.set_chat_format(folder, chat)
    tokenizer = read_tokenizer(folder)
    stop_tokens = _ends_of_turn(tokenizer, chat) if tokenizer else []
    known_eos = {tokenizer.eos_token, *model_files.eos_tokens_in(folder)} if tokenizer else set()
    if tokenizer is None or not stop_tokens or stop_tokens[0] in known_eos:
        model_files.stop_generation_at(folder, stop_tokens)
        return tokenizer
    model_files.stop_generation_at(folder, [*stop_tokens, tokenizer.eos_token])
    model_files.replace_eos(folder, stop_tokens[0], tokenizer.decode(stop_tokens[:1], special=True))
    return tokenizer


def read_tokenizer(folder: Path) -> Tokenizer | None:
    # Importing `transformers` is slow, and a wrong argument should be refused at once.
    from tinsmith.backends.common.tokenizer import load_tokenizer

    return load_tokenizer(str(folder)) if model_files.has_tokenizer(folder) else None


def _ends_of_turn(tokenizer: Tokenizer, chat: ChatFormat) -> list[int]:
    """Returns the tokens that end the trained replies, with that of a plain answer first."""
    tokens = [] if chat.end_of_turn is None else [chat.end_of_turn, *chat.other_ends]
    if tokenizer.chat_template and (tokens or not chat.plain_text):
        tokens += get_chat_template(tokenizer).stop_tokens
    return list(dict.fromkeys(tokens))
