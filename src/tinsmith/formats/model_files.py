"""Copies and edits the config and tokenizer files of an exported Hugging Face model.

They are copied from the base model and edited as JSON. `transformers` 5 would write them in its
own form, in which llama.cpp, Ollama and `transformers` 4 find no `rope_theta`, and then silently
use their default.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError

CONFIG = "config.json"
GENERATION = "generation_config.json"
TEMPLATE = "chat_template.jinja"
TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_NAMED_TEMPLATES = "additional_chat_templates"
# The files in which an adapter's folder may have its chat template.
TEMPLATE_PATTERNS = (TEMPLATE, _TOKENIZER_CONFIG, f"{_NAMED_TEMPLATES}/*")
# The JSON files that may have a `chat_template` key.
_JSON_WITH_TEMPLATE = (_TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")
_VOCABULARY_PATTERNS = ("tokenizer.*", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
CONFIG_AND_TOKENIZER_PATTERNS = (
    CONFIG,
    GENERATION,
    *_VOCABULARY_PATTERNS,
    _TOKENIZER_CONFIG,
    "merges.txt",
    "added_tokens.json",
    _SPECIAL_TOKENS,
    "chat_template.*",
    f"{_NAMED_TEMPLATES}/*",
    "*processor_config.json",
)
# The code that `auto_map` names, for a program that does not know the model's type. Tinsmith only
# copies it, and never runs it.
_CODE_PATTERN = "*.py"
_AUTO_MAP_MODULE = re.compile(r"(\w+)\.\w+")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)|\s+import\s+([\w, ]+))", re.MULTILINE)
# Where `transformers` last loaded a model from. No program reads it back.
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")


def find_model(name: str) -> Path:
    """Returns a folder with a model's config and tokenizer, downloading them for a Hub name."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute():
        raise UserError(f"the base model {name!r} is not a folder on this machine")
    patterns = [*CONFIG_AND_TOKENIZER_PATTERNS, _CODE_PATTERN]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The client passes on the errors of its several transports.
        raise UserError(f"cannot get the config and tokenizer of {name!r}: {error}") from error


def copy_config_and_tokenizer(source: Path, target: Path) -> None:
    """Copies the files that a model's folder has beside its weights."""
    matches: set[Path] = set()
    for pattern in CONFIG_AND_TOKENIZER_PATTERNS:
        matches.update(source.glob(pattern))
    matches |= _own_code(source, [file for file in matches if file.match("*config.json")])
    for file in filter(Path.is_file, matches):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def drop_local_paths(folder: Path) -> None:
    """Removes the paths that `transformers` noted in a model's configs as it saved them."""
    for file in folder.glob("*config.json"):
        with _editing_json(file) as config:
            _drop_local_paths(config)


def drop_remote_code(folder: Path) -> None:
    """Removes a model's own code and what names it, so that no program can be made to run it."""
    for file in folder.glob(_CODE_PATTERN):
        file.unlink()
    for file in folder.glob("*config.json"):
        with _editing_json(file) as config:
            config.pop("auto_map", None)


def is_vision_model(folder: Path) -> bool:
    return _read_json(folder / CONFIG).get("vision_config") is not None


def generation_settings(folder: Path) -> dict[str, Any]:
    return _read_json(folder / GENERATION)


def set_adds_bos(folder: Path, adds_bos: bool) -> None:
    """Says whether the tokenizer puts BOS before a text, where llama.cpp's converter reads it."""
    with _editing_json(folder / _TOKENIZER_CONFIG) as tokenizer_config:
        tokenizer_config["add_bos_token"] = adds_bos


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_PATTERNS)


def set_weights_format(folder: Path, dtype: str, *, untied: bool) -> None:
    """Edits the config to say that the weights are unquantised tensors of `dtype`.

    With `untied`, it also says that the output head no longer shares the input embeddings.
    """
    with _editing_json(folder / CONFIG) as config:
        nested_configs = [value for value in config.values() if isinstance(value, dict)]
        for section in (config, *nested_configs):
            section.pop("quantization_config", None)
            for key in ("dtype", "torch_dtype"):
                if section.get(key):
                    section[key] = dtype
        if untied:
            for section in _language_sections(config):
                section["tie_word_embeddings"] = False


def set_chat_format(folder: Path, chat: ChatFormat) -> None:
    """Writes the template wherever some program looks for one, with the variables as defaults."""
    if chat.template:
        shutil.rmtree(folder / _NAMED_TEMPLATES, ignore_errors=True)
        (folder / TEMPLATE).write_bytes(chat.template.encode())
        for name in _JSON_WITH_TEMPLATE:
            with _editing_json(folder / name) as content:
                is_tokenizer_config = name == _TOKENIZER_CONFIG and has_tokenizer(folder)
                if "chat_template" in content or is_tokenizer_config:
                    content["chat_template"] = chat.template
    if (chat.template or chat.response_template) and has_tokenizer(folder):
        with _editing_json(folder / _TOKENIZER_CONFIG) as config:
            config.pop("response_template", None)  # It describes the base model's own replies.
            if chat.response_template:
                config["response_template"] = chat.response_template
    if chat.variables:
        _set_template_defaults(folder, chat.variables)


def template_in_tokenizer_config(folder: Path) -> str | None:
    """Returns the template in `tokenizer_config.json`, which is where `transformers` 4 saved it."""
    template = _read_json(folder / _TOKENIZER_CONFIG).get("chat_template")
    return template if isinstance(template, str) else None


class SavedTokenizer(NamedTuple):
    """What a folder's JSON files say of its tokenizer. All is empty if it has none."""

    added_tokens: dict[int, str]
    pad_token: str | None
    template: str


def read_saved_tokenizer(folder: Path) -> SavedTokenizer:
    """Reads a tokenizer's added tokens without loading it, or raises `UserError`."""
    config = _read_json(folder / _TOKENIZER_CONFIG)
    try:
        # Only `transformers` 4 lists them in the config, and only a fast tokenizer has the other.
        entries = dict(config.get("added_tokens_decoder") or {})
        for entry in _read_json(folder / TOKENIZER).get("added_tokens") or []:
            entries[entry["id"]] = entry
        added_tokens = {int(token): str(entry["content"]) for token, entry in entries.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"the tokenizer's list of added tokens is damaged: {error!r}") from error
    pad = config.get("pad_token")
    file = folder / TEMPLATE
    template = file.read_text("utf-8", "replace") if file.is_file() else config.get("chat_template")
    pad_token = pad.get("content") if isinstance(pad, dict) else pad
    return SavedTokenizer(added_tokens, pad_token, str(template or ""))


def has_named_templates(folder: Path) -> bool:
    """Returns whether the folder has several chat templates, such as one for tool use."""
    return (folder / _NAMED_TEMPLATES).is_dir()


def eos_tokens_in(folder: Path) -> set[int]:
    """Returns the ids that a model's config or generation config names as EOS."""
    tokens = set()
    for section in _language_sections(_read_json(folder / CONFIG)):
        tokens.update(_eos_tokens_of(section))
    tokens.update(_eos_tokens_of(_read_json(folder / GENERATION)))
    return tokens


def stop_generation_at(folder: Path, tokens: Sequence[int | None]) -> None:
    """Adds stop tokens to the generation config, and writes that file if the model has none."""
    config: dict[str, Any] = {}  # The top level's values override those of `text_config`.
    for section in reversed(_language_sections(_read_json(folder / CONFIG))):
        config |= {key: value for key, value in section.items() if value is not None}
    with _editing_json(folder / GENERATION) as generation:
        old_stops = _eos_tokens_of(generation) or _eos_tokens_of(config)
        new_stops = [token for token in tokens if token is not None and token not in old_stops]
        if not new_stops and (generation or not old_stops):
            return
        if not generation:  # A new generation config replaces what the model's config says.
            for key in ("bos_token_id", "pad_token_id"):
                if key in config:
                    generation[key] = config[key]
        generation["eos_token_id"] = [*new_stops, *old_stops]
        # With this key, `transformers` 4 may derive the generation config from the model's again.
        generation.pop("_from_model_config", None)


def replace_eos(folder: Path, token: int, text: str) -> None:
    """Makes the token the only EOS of the tokenizer and the config. llama.cpp reads no other."""
    with _editing_json(folder / CONFIG) as config:
        for section in _language_sections(config):
            if section is config or "eos_token_id" in section:
                section["eos_token_id"] = token
    with _editing_json(folder / _TOKENIZER_CONFIG) as tokenizer_config:
        tokenizer_config["eos_token"] = text
    with _editing_json(folder / _SPECIAL_TOKENS) as special_tokens:
        if "eos_token" in special_tokens:
            special_tokens["eos_token"] = text


def _own_code(folder: Path, configs: list[Path]) -> set[Path]:
    """Returns the modules that `auto_map` names or that those import, and no other script."""
    modules = []
    for config in configs:
        modules += _AUTO_MAP_MODULE.findall(str(_read_json(config).get("auto_map")))
    files: set[Path] = set()
    while modules:
        file = folder / f"{modules.pop()}.py"
        if file.is_file() and file not in files:
            files.add(file)
            for module, names in _RELATIVE_IMPORT.findall(file.read_text("utf-8", "replace")):
                modules += [module, *re.findall(r"\w+", names)]
    return files


def _drop_local_paths(config: dict[str, Any]) -> None:
    for key, value in list(config.items()):
        if isinstance(value, dict):
            _drop_local_paths(value)
        elif key in _ORIGIN_KEYS or (key.endswith(("_path", "_file", "_dir")) and _is_place(value)):
            del config[key]


def _is_place(value: Any) -> bool:
    """Returns whether a value is a URL or a path, and not a Hub name or a file of the model."""
    return str(value).startswith(("/", "~", ".")) or ":" in str(value) or str(value).count("/") > 1


def _set_template_defaults(folder: Path, variables: Mapping[str, Any]) -> None:
    for file in [*folder.glob(TEMPLATE), *folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")]:
        file.write_bytes(_with_defaults(file.read_text(encoding="utf-8"), variables).encode())
    for name in _JSON_WITH_TEMPLATE:
        with _editing_json(folder / name) as content:
            template = content.get("chat_template")
            if isinstance(template, str):
                content["chat_template"] = _with_defaults(template, variables)
            elif isinstance(template, list):
                for named in template:
                    named["template"] = _with_defaults(named["template"], variables)


def _with_defaults(template: str, variables: Mapping[str, Any]) -> str:
    """Prepends a line that sets a default for each of the variables that the template mentions."""
    words = set(re.findall(r"\w+", template))
    lines = []
    for name, value in variables.items():
        if name in words and name.isidentifier():
            assignment = f"{{% set {name} = {_jinja_literal(value)} %}}"
            # Chat templates are rendered with `trim_blocks`, which drops the line's end.
            lines.append(f"{{% if {name} is not defined %}}{assignment}{{% endif %}}\n")
    return "".join(lines) + template


def _jinja_literal(value: Any) -> str:
    """Spells a JSON value in Jinja, which differs from JSON only in its name for null."""
    if value is None:
        return "none"
    if isinstance(value, Mapping):
        pairs = [f"{_jinja_literal(key)}: {_jinja_literal(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_jinja_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _language_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the config and, for a vision model, its section on the language model."""
    if isinstance(config.get("text_config"), dict):
        return [config, config["text_config"]]
    return [config]


def _eos_tokens_of(config: Mapping[str, Any]) -> list[int]:
    eos = config.get("eos_token_id")
    if eos is None:
        return []
    return list(eos) if isinstance(eos, list) else [eos]


def _read_json(file: Path) -> dict[str, Any]:
    """Returns a JSON file's object, which is empty if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file.name} is damaged: {error}") from error


@contextlib.contextmanager
def _editing_json(file: Path) -> Iterator[dict[str, Any]]:
    """Yields a JSON file's object, and writes the file back only if the block changed that."""
    content = _read_json(file)
    before = json.dumps(content)
    yield content
    if json.dumps(content) != before:
        file.write_text(json.dumps(content, indent=2) + "\n")
