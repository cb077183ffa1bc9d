"""What can be known of a server's base model, from its list and from the model's config on this machine."""

import logging
import os
from pathlib import Path

import huggingface_hub
from pydantic import AliasChoices, AliasPath, BaseModel, Field

from tinsmith.core.errors import UserError, error_prefix, reject_unknown
from tinsmith.core.weights import BaseModelInfo, canonical_name
from tinsmith.formats.json_files import read_json
from tinsmith.remote.session import RefusedError, ServerSession, translate_sdk_errors

logger = logging.getLogger(__name__)

_ASSUMED_CONTEXT = 32768
_LIST_SECONDS = 10  # the SDK would retry "not implemented" for minutes


def _any_of(*names: str) -> AliasChoices:
    """A vision model has them under `text_config`."""
    return AliasChoices(*(AliasPath("text_config", name) for name in names), *names)


class _Config(BaseModel):
    architecture: str = Field("", validation_alias=_any_of("model_type"))
    vocab_size: int = Field(
        2**31, validation_alias=_any_of("vocab_size")
    )  # if unknown, the server checks the ids
    context_length: int | None = Field(
        None, validation_alias=_any_of("max_position_embeddings", "n_positions")
    )


async def find_served(session: ServerSession, model: str) -> tuple[str, int | None]:
    """The server's name for the model, and its context if the server tells."""
    try:
        with translate_sdk_errors(session.url):
            listed = (
                await session.rest.get_server_capabilities().result_async(_LIST_SECONDS)
            ).supported_models
    except (RefusedError, TimeoutError):
        listed = []
    if not (
        served := {each.model_name: each.max_context_length for each in listed if each.model_name}
    ):
        return model, None  # it keeps no list, so its first refusal will have to say
    name = model if model in served else canonical_name(model)
    with error_prefix(session.url):
        reject_unknown("model", [name], served)
    return name, served[name]


def hub_name_or_folder(name: str) -> str:
    """The folder or Hub repository. The hosted service has names such as `org/model:peft:131072`."""
    if os.path.isabs(name) or os.path.isdir(name):
        return name
    return "/".join(name.partition(":")[0].split("/")[:2])


def describe_base_model(name: str, context_length: int | None) -> BaseModelInfo:
    """It downloads nothing: the config came with the tokenizer."""
    source = hub_name_or_folder(name)
    try:
        file = Path(source, "config.json")
        cached = (
            None if file.exists() else huggingface_hub.try_to_load_from_cache(source, file.name)
        )
        config = read_json(Path(cached) if isinstance(cached, str) else file, _Config)
    except (UserError, ValueError):
        config = _Config.model_validate({})
    if not (context_length := context_length or config.context_length):
        logger.warning(
            "The context of %s is not known, and is taken to be %d tokens.", name, _ASSUMED_CONTEXT
        )
    return BaseModelInfo(
        name, config.architecture, config.vocab_size, context_length or _ASSUMED_CONTEXT
    )
