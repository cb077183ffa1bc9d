"""The config and tokenizer files of an exported Hugging Face model.

They are copied from the base model and edited as JSON. `transformers` 5 would write them in its own form, in which
llama.cpp, Ollama and `transformers` 4 find no `rope_theta`, and silently use their default.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError

CONFIG = "config.json"
GENERATION = "generation_config.json"
TEMPLATE = "chat_template.jinja"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_NAMED_TEMPLATES = "additional_chat_templates"
_HOLD_A_TEMPLATE = (_TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")
_VOCABULARIES = ("tokenizer.*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_COMPANIONS = (
    *(
        CONFIG,
        GENERATION,
        *_VOCABULARIES,
        "tokenizer*",
        "merges.txt",
        "added_tokens.json",
        _SPECIAL_TOKENS,
    ),
    *("chat_template.*", f"{_NAMED_TEMPLATES}/*", "*processor_config.json"),
)
_CODE = "*.py"  # what `auto_map` names, for a reader that does not know the model's type; it is never run here


def find_model(name: str) -> Path:
    """Returns the folder with a model's config and tokenizer, which for a Hub name are downloaded."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*_COMPANIONS, _CODE]))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot get the config and tokenizer of {name!r}: {error}") from error


def copy_companions(base: Path, folder: Path) -> None:
    """Copies all that a model's folder has beside its weights."""
    names_code = any("auto_map" in _read(base / name) for name in (CONFIG, _TOKENIZER_CONFIG))
    patterns = (*_COMPANIONS, _CODE) if names_code else _COMPANIONS
    for file in {file for pattern in patterns for file in base.glob(pattern) if file.is_file()}:
        copy = folder / file.relative_to(base)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def describe_weights(folder: Path, dtype: str, *, untied: bool) -> None:
    """Makes the config say that the weights are plain tensors of `dtype`, and whether the head has been `untied`."""
    with _editing(folder / CONFIG) as config:
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            part.pop("quantization_config", None)
            for key in ("dtype", "torch_dtype"):
                if part.get(key):
                    part[key] = dtype
        if untied:
            for part in _language_parts(config):
                part["tie_word_embeddings"] = False


def set_chat_format(folder: Path, chat: ChatFormat) -> None:
    """Puts the template in every place where some reader looks for one, with the variables as its defaults."""
    if chat.template:
        shutil.rmtree(folder / _NAMED_TEMPLATES, ignore_errors=True)
        (folder / TEMPLATE).write_bytes(chat.template.encode())
        for name in _HOLD_A_TEMPLATE:
            with _editing(folder / name) as content:
                if "chat_template" in content or (
                    name == _TOKENIZER_CONFIG and has_tokenizer(folder)
                ):
                    content["chat_template"] = chat.template
    if chat.variables:
        _set_defaults(folder, chat.variables)


def stated_template(folder: Path) -> str | None:
    """Returns the template in the folder's `tokenizer_config.json`, where `transformers` 4 used to save it."""
    found = _read(folder / _TOKENIZER_CONFIG).get("chat_template")
    return found if isinstance(found, str) else None


def has_named_templates(folder: Path) -> bool:
    return (folder / _NAMED_TEMPLATES).is_dir()


def eos_tokens_in(folder: Path) -> set[int]:
    """Returns the ids that a model's config or generation config names as EOS."""
    parts = [*_language_parts(_read(folder / CONFIG)), _read(folder / GENERATION)]
    return {token for part in parts for token in _eos_of(part)}


def stop_generation_at(folder: Path, tokens: Sequence[int | None]) -> None:
    """Adds the tokens to the stops of `generate`, vLLM and Ollama, which all read the generation config."""
    config: dict[str, Any] = {}
    for part in reversed(_language_parts(_read(folder / CONFIG))):
        config |= {key: value for key, value in part.items() if value is not None}
    with _editing(folder / GENERATION) as generation:
        stops = _eos_of(generation) or _eos_of(config)
        new = [token for token in tokens if token is not None and token not in stops]
        if not new:
            return
        if not generation:  # the new file takes the place of what the config says
            generation |= {
                key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config
            }
        generation["eos_token_id"] = [*new, *stops]
        generation.pop(
            "_from_model_config", None
        )  # with this, `transformers` 4 may make it anew from the config


def replace_eos(folder: Path, token: int, text: str) -> None:
    """Makes the token the one EOS of the tokenizer and the config, which is all that llama.cpp reads."""
    with _editing(folder / CONFIG) as config:
        for part in _language_parts(config):
            if part is config or "eos_token_id" in part:
                part["eos_token_id"] = token
    with _editing(folder / _TOKENIZER_CONFIG) as tokenizer:
        tokenizer["eos_token"] = text
    with _editing(folder / _SPECIAL_TOKENS) as special:
        if "eos_token" in special:
            special["eos_token"] = text


def _set_defaults(folder: Path, variables: Mapping[str, Any]) -> None:
    for file in [*folder.glob(TEMPLATE), *folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")]:
        file.write_bytes(_with_defaults(file.read_text(encoding="utf-8"), variables).encode())
    for name in _HOLD_A_TEMPLATE:
        with _editing(folder / name) as content:
            found = content.get("chat_template")
            if isinstance(found, str):
                content["chat_template"] = _with_defaults(found, variables)
            elif isinstance(found, list):
                for named in found:
                    named["template"] = _with_defaults(named["template"], variables)


def _with_defaults(template: str, variables: Mapping[str, Any]) -> str:
    """Begins the template with a line for each variable that it reads. A caller can still set them."""
    words = set(re.findall(r"\w+", template))
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in variables.items()
        if name in words and name.isidentifier()
    ]
    return (
        "".join(lines) + template
    )  # chat templates are rendered with `trim_blocks`, which drops those line ends


def _literal(value: Any) -> str:
    """Writes a JSON value in Jinja, which differs only in its name for null."""
    if value is None:
        return "none"
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items())
            + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _language_parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the config and, in a vision model's, the part that describes the language model."""
    return (
        [config, config["text_config"]] if isinstance(config.get("text_config"), dict) else [config]
    )


def _eos_of(config: Mapping[str, Any]) -> list[int]:
    found = config.get("eos_token_id")
    if found is None:
        return []
    return list(found) if isinstance(found, list) else [found]


def _read(file: Path) -> dict[str, Any]:
    """Returns a JSON file's object, which is empty if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file.name} is damaged: {error}") from error


@contextlib.contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    """Gives a JSON file's object, and writes the file only if that has been changed."""
    content = _read(file)
    before = json.dumps(content)
    yield content
    if json.dumps(content) != before:
        file.write_text(json.dumps(content, indent=2) + "\n")
