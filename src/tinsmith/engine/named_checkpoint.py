"""Reads the trained weights that `tinsmith serve RUN_DIR` offers under a name."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.weights import Weights
from tinsmith.engine.engine import Engine
from tinsmith.engine.local_service import read_weights
from tinsmith.formats.checksums import checksum_of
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


def read_named_checkpoint(
    name: str, source: str, engine: Engine, *, keep_chat: bool
) -> NamedCheckpoint:
    """Reads the weights in a folder, or the newest of a run, into memory.

    Without `keep_chat`, they are prompted with the server's template, and not with their own.
    """
    # The run may have saved again while the base model loaded, and deleted an older checkpoint.
    folder = Path(find_policy(source) or source)
    if is_run_folder(Path(source)):
        logger.info("%s is the run's newest checkpoint, %s.", name, folder.parent.name)
    weights = read_weights(engine, str(folder))
    if keep_chat:
        chat = recorded_chat(folder, "Name it with --chat-template")
        chat = dataclasses.replace(chat, from_client=False)  # The operator has chosen to run it.
    else:
        chat = ChatFormat(end_of_turn=weights.chat.end_of_turn)
    if engine.tokenizer and engine.tokenizer.response_template:
        chat = dataclasses.replace(chat, response_template=engine.tokenizer.response_template)
    weights = dataclasses.replace(weights, chat=chat)
    checksums = [checksum_of(file) for file in sorted(folder.glob("*.safetensors"))]
    key = NAMED_KEY_PREFIX + ":".join([name, *checksums])
    return NamedCheckpoint(name, engine, weights, key)
