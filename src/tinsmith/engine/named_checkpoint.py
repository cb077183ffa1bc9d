"""Reads the trained weights that `tinsmith serve RUN_DIR` offers under a name."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import error_prefix
from tinsmith.core.weights import Weights
from tinsmith.engine.engine import Engine
from tinsmith.engine.local_service import read_weights
from tinsmith.formats.checksums import checksum_of
from tinsmith.store.checkpoints.vocabulary import check_added_tokens
from tinsmith.store.run_folder.layout import find_policy, is_run_folder
from tinsmith.store.run_folder.recorded_chat import recorded_chat

logger = logging.getLogger(__name__)

NAMED_KEY_PREFIX = "named:"


@dataclass(frozen=True, eq=False)
class NamedCheckpoint:
    """Trained weights that every user of a server can sample from, by their name."""

    name: str
    engine: Engine
    weights: Weights
    # The journal records this for a sampler, so that a restart never gives it other weights.
    key: str


def read_named_checkpoint(name: str, source: str, engine: Engine) -> NamedCheckpoint:
    """Reads the weights in a folder, or the newest of a run, into memory."""
    # The run may have saved again while the base model loaded, and deleted an older checkpoint.
    folder = Path(find_policy(source) or source)
    if is_run_folder(Path(source)):
        logger.info("%s is the run's newest checkpoint, %s.", name, folder.parent.name)
    if engine.tokenizer:
        with error_prefix(f"checkpoint {folder}"):
            check_added_tokens(folder, engine.tokenizer)
    weights = read_weights(engine, str(folder))
    weights = dataclasses.replace(weights, chat=_choose_chat(folder, engine.default_chat))
    checksums = [checksum_of(file) for file in sorted(folder.glob("*.safetensors"))]
    key = NAMED_KEY_PREFIX + ":".join([name, *checksums])
    return NamedCheckpoint(name, engine, weights, key)


def _choose_chat(folder: Path, from_flags: ChatFormat) -> ChatFormat:
    """Returns the chat format that the weights were trained with, unless the flags replace it."""
    if from_flags.template:
        return from_flags
    chat = recorded_chat(folder, "Name it with --chat-template")
    response_template = from_flags.response_template or chat.response_template
    # Even if a client once sent the templates, it is the operator who now chooses to run them.
    return dataclasses.replace(chat, response_template=response_template, from_client=False)
