"""Finds what a run takes from its checkpoint: the chat format and the quantization."""

import contextlib
from dataclasses import replace
from pathlib import Path

from tinsmith.chat.response_template import read_response_template
from tinsmith.chat.template_file import read_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError
from tinsmith.store.checkpoints.pointer import SCHEME
from tinsmith.store.checkpoints.user_folder import trained_quantization
from tinsmith.store.run_folder.layout import (
    fetch_checkpoint,
    find_policy,
    is_run_folder,
    sibling_checkpoints,
)
from tinsmith.store.run_folder.recorded_chat import recorded_chat, stored_chat
from tinsmith.trainer.config.schema import Config


def run_chat_format(config: Config, *, evaluating: bool = False) -> ChatFormat:
    """Returns a run's chat format: the one in its config, or else the one in its checkpoint."""
    variables = config.rollout.chat_template_kwargs
    if config.chat_template:
        chat = ChatFormat(read_template(Path(config.chat_template), "chat_template"))
    else:
        chat = _inherited_chat_format(config, evaluating=evaluating)
    if config.response_template:
        description = read_response_template(Path(config.response_template), "response_template")
        chat = replace(chat, response_template=description)
    plain_text = chat.plain_text and config.method == "sft"
    return replace(
        chat, variables={**chat.variables, **variables}, plain_text=plain_text, from_client=False
    )


def _inherited_chat_format(config: Config, *, evaluating: bool) -> ChatFormat:
    """Returns the chat format of the checkpoint that a run starts from.

    It is empty if the checkpoint cannot be found, which the checks before the run then report.
    """
    checkpoint = _checkpoint_to_inherit_from(config, evaluating=evaluating)
    if checkpoint and checkpoint.startswith(SCHEME):
        return _download_chat_format(config.server, checkpoint) if config.server else ChatFormat()
    try:
        folder = find_policy(checkpoint)
    except UserError:
        return ChatFormat()
    if not folder:
        return ChatFormat()
    return recorded_chat(Path(folder), "Name it with chat_template=FILE")


def inherited_quantization(config: Config, *, evaluating: bool = False) -> str | None:
    """Returns the quantization that a run's checkpoint was trained with, if it was.

    Raises `UserError` if the checkpoint cannot be read.
    """
    checkpoint = _checkpoint_to_inherit_from(config, evaluating=evaluating)
    folder = checkpoint and find_policy(fetch_checkpoint(checkpoint))
    return trained_quantization(Path(folder)) if folder else None


def _checkpoint_to_inherit_from(config: Config, *, evaluating: bool) -> str | None:
    """Returns the config's checkpoint, or the run's own if it resumes: the first may be gone."""
    checkpoint = config.checkpoint
    if checkpoint and config.run_dir and not evaluating and is_run_folder(Path(config.run_dir)):
        with contextlib.suppress(UserError):  # The run may have saved nothing yet.
            checkpoint = _newest_with_chat_format(config.run_dir)
    return checkpoint


def _newest_with_chat_format(run_dir: str) -> str:
    """Returns the run's newest checkpoint that has a chat format, or else one that can be read.

    Every checkpoint of a run has the same chat format, but the newest may be damaged.
    """
    newest = Path(find_policy(run_dir) or run_dir)
    readable = newest
    for weights in reversed(sibling_checkpoints(newest)):
        with contextlib.suppress(UserError):
            if stored_chat(weights):  # A folder that has lost its files reads as having none.
                return str(weights)
            readable = weights
    return str(readable)


def _download_chat_format(server: str, path: str) -> ChatFormat:
    from tinsmith.remote.download import RemoteCheckpoint
    from tinsmith.remote.session import api_key_for

    url = server.strip()
    try:
        checkpoint = RemoteCheckpoint(url, api_key_for(url), CheckpointPath.parse(path))
    except UserError:  # Other Tinker servers keep no chat format, and list no such files.
        return ChatFormat()
    return checkpoint.chat_format()
