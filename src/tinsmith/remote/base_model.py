"""Describes a server's base model, from the server's list and from its config on this machine."""

import logging
import os
from pathlib import Path

import huggingface_hub
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from tinker.types import SupportedModel

from tinsmith.core.errors import UserError, error_prefix, reject_unknown
from tinsmith.core.weights import BaseModelInfo, canonical_name
from tinsmith.formats.json_files import read_json
from tinsmith.remote.session import RefusedError, ServerSession, translate_sdk_errors

logger = logging.getLogger(__name__)

_ASSUMED_CONTEXT_LENGTH = 32768
_LISTING_TIMEOUT_SECONDS = 10  # The SDK would retry a "not implemented" answer for minutes.


def _text_config_keys(*names: str) -> AliasChoices:
    """Returns aliases for a key, first under `text_config`, where vision models have it."""
    nested = [AliasPath("text_config", name) for name in names]
    return AliasChoices(*nested, *names)


class _HuggingFaceConfig(BaseModel):
    """The keys of a model's `config.json` that the trainer needs."""

    architecture: str = Field("", validation_alias=_text_config_keys("model_type"))
    # If the size is not known, only the server checks token ids.
    vocab_size: int = Field(2**31, validation_alias=_text_config_keys("vocab_size"))
    context_length: int | None = Field(
        None, validation_alias=_text_config_keys("max_position_embeddings", "n_positions")
    )


async def find_served_model(session: ServerSession, model: str) -> tuple[str, int | None]:
    """Returns the server's name for the model, and its context length if the server gives one.

    Raises `UserError` if the server lists its models and this is not among them.
    """
    listed = await _list_models(session)
    if not listed:
        return model, None  # A wrong name will show when the first request is refused.
    name = model if model in listed else canonical_name(model)
    with error_prefix(session.url):
        reject_unknown("model", [name], listed)
        # Under a Hub name, a model that is only for sampling has a tokenizer, and can be evaluated.
        if listed[name].trainable is False and "/" not in name:
            bases = " or ".join(repr(base) for base, each in listed.items() if each.trainable)
            raise UserError(
                f"{name!r} is a trained model, which is served for sampling only. Set model to its "
                f"base model, {bases}, and checkpoint to the folder of its weights"
            )
    return name, listed[name].max_context_length


async def _list_models(session: ServerSession) -> dict[str, SupportedModel]:
    """Returns the served models by name, or nothing if the server has no list."""
    try:
        with translate_sdk_errors(session.url):
            request = session.rest.get_server_capabilities()
            capabilities = await request.result_async(_LISTING_TIMEOUT_SECONDS)
    except (RefusedError, TimeoutError):
        return {}
    return {model.model_name: model for model in capabilities.supported_models if model.model_name}


def hub_name_or_folder(name: str) -> str:
    """Returns where a served model's files are.

    The hosted service adds suffixes to a Hub name, as in `org/model:peft:131072`.
    """
    if os.path.isabs(name) or os.path.isdir(name):
        return name
    without_suffixes = name.partition(":")[0]
    return "/".join(without_suffixes.split("/")[:2])


def describe_base_model(name: str, context_length: int | None) -> BaseModelInfo:
    """Returns what is known of a served model. `context_length` is the server's, if it gave one."""
    config = _read_local_config(hub_name_or_folder(name))
    context_length = context_length or config.context_length
    if not context_length:
        context_length = _ASSUMED_CONTEXT_LENGTH
        logger.warning(
            "The context of %s is not known, and is taken to be %d tokens.", name, context_length
        )
    return BaseModelInfo(name, config.architecture, config.vocab_size, context_length)


def _read_local_config(location: str) -> _HuggingFaceConfig:
    """Returns the config from a folder or the Hub's cache, or defaults if it is in neither.

    It downloads nothing, since the config came with the tokenizer.
    """
    try:
        file = Path(location, "config.json")
        if not file.exists():
            cached = huggingface_hub.try_to_load_from_cache(location, file.name)
            if isinstance(cached, str):
                file = Path(cached)
        return read_json(file, _HuggingFaceConfig)
    except (UserError, ValueError):
        return _HuggingFaceConfig.model_validate({})
