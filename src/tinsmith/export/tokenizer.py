"""Gives an exported model or adapter the chat template and stop tokens that it was trained with."""

import logging
from pathlib import Path

from tinsmith.chat.template import get_chat_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError
from tinsmith.formats import model_files
from tinsmith.store.checkpoints.chat_files import write_chat_format

logger = logging.getLogger(__name__)


def add_tokenizer(base_model: str, chat: ChatFormat, scratch: Path, adapter_folder: Path) -> None:
    """Puts the base model's tokenizer beside an adapter, with the chat format applied to it."""
    write_chat_format(adapter_folder, chat)
    scratch.mkdir()
    try:
        model_files.copy_config_and_tokenizer(model_files.find_model(base_model), scratch)
    except UserError as error:
        logger.warning("The adapter has its chat template but no tokenizer: %s", error)
        return
    apply_chat_format(scratch, chat)
    # With a config.json, the adapter's folder would be taken for a full model.
    (scratch / model_files.CONFIG).unlink(missing_ok=True)
    for entry in scratch.iterdir():
        entry.replace(adapter_folder / entry.name)


def apply_chat_format(folder: Path, chat: ChatFormat) -> None:
    """Edits a copy of a base model's files to use the template and stop at the end of a turn."""
    # Importing `transformers` is slow, and exporting most adapters does not need it.
    from tinsmith.backends.common.tokenizer import load_tokenizer

    model_files.set_chat_format(folder, chat)
    tokenizer = load_tokenizer(str(folder)) if model_files.has_tokenizer(folder) else None
    if tokenizer is None:
        return
    end_of_turn = chat.end_of_turn
    if end_of_turn is None and tokenizer.chat_template and not chat.plain_text:
        end_of_turn = get_chat_template(tokenizer).info.end_of_turn
    if end_of_turn is None:
        return
    if end_of_turn == tokenizer.eos_token or end_of_turn in model_files.eos_tokens_in(folder):
        model_files.stop_generation_at(folder, [end_of_turn])
    else:
        model_files.stop_generation_at(folder, [end_of_turn, tokenizer.eos_token])
        model_files.replace_eos(folder, end_of_turn, tokenizer.decode([end_of_turn], special=True))
