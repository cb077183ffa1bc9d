"""PEFT's options for LoRA, as a config or a request's `user_metadata` gives them."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import Field, PlainValidator, model_validator

from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.settings import Settings, reject_conflicts
from tinsmith.core.weights import DEFAULT_ALPHA, ModelSpec, TargetModules

# The fields of a `ModelSpec` that the Tinker API has no place for, by their keys in user_metadata.
_FIELDS_BY_KEY = {
    "lora_alpha": "alpha",
    "use_rslora": "use_rslora",
    "target_modules": "target_modules",
}
OPTION_FIELDS = tuple(_FIELDS_BY_KEY.values())
# A server that reads those keys says so in its client config. Any other takes them for labels.
LORA_OPTIONS_FLAG = "tinsmith_lora_options"

_NO_DROPOUT = (
    "sequences share the computation of their common prefixes, and the trainer must give the "
    "sampler's log-probabilities, so no token can have a random mask. To regularise, lower the "
    "rank or use weight decay"
)
NO_DORA = (
    "DoRA rescales the base model's weights, which every adapter in a batch shares. Use plain "
    "LoRA or use_rslora"
)
# Each of these keys is taken only if it is off.
_REASONS_NOT_OFFERED = {
    "dropout": _NO_DROPOUT,
    "lora_dropout": _NO_DROPOUT,
    "dora": NO_DORA,
    "use_dora": NO_DORA,
}
# A bare "alpha" or "dropout" in user_metadata is a label of the user's own, as it always was.
_METADATA_KEYS = (*_FIELDS_BY_KEY, "lora_dropout", "use_dora")
_CONFIG_KEYS = tuple(f"lora.{name}" for name in (*OPTION_FIELDS, *_REASONS_NOT_OFFERED))

_MAX_SHOWN_CHARACTERS = 120
_PLAIN_NAME = re.compile(r"\w+(\.\w+)*")


def _parse_target_modules(value: Any) -> list[str] | str:
    """Validates `target_modules`. Plain names with commas between them count as a list."""
    is_text = isinstance(value, str) and value.isprintable()
    if is_text and 0 < len(value) <= limits.MAX_TARGET_CHARACTERS:
        names = [name.strip() for name in value.split(",")]
        return names if all(map(_PLAIN_NAME.fullmatch, names)) else value
    is_list = isinstance(value, list | tuple | set) and all(isinstance(x, str) for x in value)
    if is_list and 0 < sum(map(len, value)) <= limits.MAX_TARGET_CHARACTERS:
        return sorted(value) if isinstance(value, set) else list(value)  # PEFT keeps a set.
    raise ValueError(
        'should be a list of names, a regular expression or "all-linear", '
        f"of 1 to {limits.MAX_TARGET_CHARACTERS} printable characters, not {value!r:.80}"
    )


Alpha: TypeAlias = Annotated[float, Field(ge=limits.MIN_ALPHA, le=limits.MAX_ALPHA)]
TargetModulesSetting: TypeAlias = Annotated[list[str] | str, PlainValidator(_parse_target_modules)]


class RefusesVariants(Settings):
    """Settings that refuse dropout and DoRA by name, and take them if they are off."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_variants(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        reject_conflicts(_describe_variants(values))
        return {key: value for key, value in values.items() if key not in _REASONS_NOT_OFFERED}


def _describe_variants(values: Mapping[str, Any]) -> Iterator[str]:
    for key, reason in _REASONS_NOT_OFFERED.items():
        if values.get(key) not in (None, 0):  # False equals 0.
            yield f"{key} = {json.dumps(values[key], default=str):.80} is not offered: {reason}"


class MetadataOptions(RefusesVariants):
    """The options in a request's `user_metadata`, under PEFT's names."""

    lora_alpha: Alpha = DEFAULT_ALPHA
    use_rslora: bool = False
    target_modules: TargetModulesSetting | None = None


def lora_entries(user_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of a new model's `user_metadata` that are about LoRA."""
    return {
        key: value
        for key, value in user_metadata.items()
        if key in _METADATA_KEYS or key in _CONFIG_KEYS
    }


def parse_lora_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `ModelSpec` that `lora_entries` set, or raises `UserError`."""
    for key in entries:
        if key not in _METADATA_KEYS:
            raise UserError(
                f"user_metadata: {key!r:.80} is spelled as in a config. "
                f"Here LoRA's options have PEFT's names: {', '.join(_METADATA_KEYS)}"
            )
    values = {key: _from_text(value) for key, value in entries.items()}
    given = {key: value for key, value in values.items() if value is not None}
    options = MetadataOptions.parse(given, "user_metadata")
    return {_FIELDS_BY_KEY[key]: getattr(options, key) for key in options.model_fields_set}


def as_lora_entries(options: Mapping[str, Any]) -> dict[str, str]:
    """Does the reverse of `parse_lora_entries`."""
    return {
        key: json.dumps(options[name]) for key, name in _FIELDS_BY_KEY.items() if name in options
    }


def changed_options(spec: ModelSpec) -> dict[str, Any]:
    """Returns those of the spec's `OPTION_FIELDS` that are not at their defaults."""
    values = {name: getattr(spec, name) for name in OPTION_FIELDS}
    return {name: value for name, value in values.items() if value != getattr(ModelSpec, name)}


def shown_targets(spec: ModelSpec) -> TargetModules | None:
    """Returns what the user named, or else the kinds of layer that an imported adapter has."""
    if spec.target_modules is not None or spec.modules is None:
        return spec.target_modules
    return tuple(dict.fromkeys(module.rpartition(".")[2] for module in spec.modules))


def describe_spec(spec: ModelSpec) -> str:
    """Returns a phrase such as "rsLoRA, rank 8, alpha 16, on q_proj, v_proj"."""
    if not spec.is_lora:
        return "full fine-tuning"
    phrase = f"{'rsLoRA' if spec.use_rslora else 'LoRA'}, rank {spec.rank}, alpha {spec.alpha:g}"
    targets = shown_targets(spec)
    if targets is None:
        return phrase
    text = targets if isinstance(targets, str) else ", ".join(targets)
    ellipsis = "..." if len(text) > _MAX_SHOWN_CHARACTERS else ""
    return f"{phrase}, on {text[:_MAX_SHOWN_CHARACTERS]}{ellipsis}"


def _from_text(value: Any) -> Any:
    """Decodes a value that was sent as text, which is all that the SDK's types allow."""
    if not isinstance(value, str):
        return value
    # `str` writes Python's literals, and so booleans with a capital and a list with single quotes.
    as_json = {"True": "true", "False": "false", "None": "null"}.get(value, value)
    for text in (as_json, as_json.replace("'", '"')):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    return value
