"""A tool call that a model wrote: checks its shape, and gives its arguments their types."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

# The JSON Schema of each tool's arguments, by the tool's name.
ParameterSchemas: TypeAlias = Mapping[str, Mapping[str, Any]]

_JSON_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Jinja prints these constants as Python does, so a model sees them that way in earlier calls.
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}
_WRITTEN_ID = re.compile("[A-Za-z0-9]{9}")  # as Mistral's models write them


@dataclass(frozen=True)
class ToolCall:
    """A well-formed call. The tool may not exist, and the arguments may not fit its schema."""

    name: str
    arguments: Mapping[str, Any]
    id: str | None = field(default=None, compare=False)  # if the model wrote one


def to_tool_call(value: Any) -> ToolCall:
    """Converts what a response template has parsed, or raises `ValueError` with what is wrong.

    The value is OpenAI's call or only its `function`, whose `arguments` may be JSON text.
    """
    function = value.get("function", value) if isinstance(value, dict) else value
    name = _get_path(function, "name")
    if not isinstance(name, str) or not name.strip():
        raise ValueError('it is not a JSON object with a "name"')
    unknown_keys = function.keys() - {"name", "arguments", "id", "type"}
    if unknown_keys:
        key = json.dumps(min(unknown_keys))
        raise ValueError(f'it has the key {key} beside "name" and "arguments"')
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not isinstance(arguments, dict):
        raise ValueError('its "arguments" are not a JSON object')
    call_id = value.get("id")
    is_usable_id = isinstance(call_id, str) and _WRITTEN_ID.fullmatch(call_id)
    return ToolCall(name.strip(), arguments, call_id if is_usable_id else None)


def typed(call: ToolCall, schemas: ParameterSchemas) -> ToolCall:
    """Returns a call whose arguments were bare text, with the types in its tool's schema."""
    schema = schemas.get(call.name, {})
    arguments = {}
    for spaced_key, value in call.arguments.items():
        key = spaced_key.strip()
        allowed_types = _allowed_types(_get_path(schema, "properties", key), schema)
        arguments[key] = _convert_value(value, allowed_types) if isinstance(value, str) else value
    return replace(call, arguments=arguments)


def load_json(text: str) -> Any:
    """Parses JSON that a model wrote, in which a string may have unescaped line breaks.

    Raises `ValueError` for invalid JSON, and for a value that could not be sent on as JSON, such as
    NaN or half of a surrogate pair.
    """
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"invalid JSON: {error}") from None
    return value


def to_standard_json(text: str, quotes: Sequence[Sequence[str]]) -> str:
    """Rewrites JSON that has bare keys, Python's constants, or strings between pairs of `quotes`.

    Templates print any key bare, such as `Content-Type`, and `transformers` reads only words.
    """
    strings = [f"{re.escape(opener)}(.*?){re.escape(closer)}" for opener, closer in quotes]
    not_a_quote = "".join(f"(?!{re.escape(opener)})" for opener, _ in quotes)
    bare_key = rf'(?<=[{{,])\s*+((?:{not_a_quote}[^][{{}},:"])++)(?=:)'
    pattern = "|".join([*strings, r'"(?:\\.|[^"\\])*+"', bare_key, *_PYTHON_TO_JSON])

    def rewrite(match: re.Match[str]) -> str:
        if match.lastindex is None:
            return _PYTHON_TO_JSON.get(match[0], match[0])
        string = match[match.lastindex]
        is_key = match.lastindex > len(quotes)
        return json.dumps(string.rstrip() if is_key else string, ensure_ascii=False)

    return re.sub(pattern, rewrite, text, flags=re.DOTALL)


def json_end(text: str, start: int = 0) -> int:
    """Returns where the JSON value at `start` ends, or the text's length if there is none."""
    start = len(text) - len(text[start:].lstrip())
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return len(text)


def _convert_value(text: str, allowed_types: set[str]) -> Any:
    """Converts text to one of the allowed JSON types, or to any if the set is empty.

    Text that fits none of them stays text.
    """
    try:
        value = load_json(_PYTHON_TO_JSON.get(text.strip(), text))
    except ValueError:
        return _convert_python_literal(text, allowed_types)
    needs_integer = "integer" in allowed_types and "number" not in allowed_types
    if needs_integer and isinstance(value, float) and value.is_integer():
        return int(value)
    type_name = _JSON_TYPE_NAMES[type(value)]
    if type_name == "string":
        return text
    is_allowed_as_number = type_name == "integer" and "number" in allowed_types
    if not allowed_types or type_name in allowed_types or is_allowed_as_number:
        return value
    return text


def _convert_python_literal(text: str, allowed_types: set[str]) -> Any:
    """Converts a list or a dict as Jinja prints it, if the schema asks for one and not for text."""
    if "string" in allowed_types or not text.lstrip().startswith(("[", "{")):
        return text
    try:
        value = load_json(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    return value if _JSON_TYPE_NAMES[type(value)] in allowed_types else text


def _allowed_types(schema: Any, root: Any) -> set[str]:
    """Returns the names of the JSON types that a schema allows. `root` resolves its `$ref`s.

    The schema comes from a client, so it may have any shape, and its references may form a cycle.
    """
    allowed: set[str] = set()
    followed_references: set[str] = set()
    pending = [schema]
    while pending:
        node = pending.pop()
        allowed.update(name for name in _get_list(node, "type") if isinstance(name, str))
        for key in ("enum", "const"):
            allowed.update(_JSON_TYPE_NAMES[type(value)] for value in _get_list(node, key))
        for key in ("anyOf", "oneOf", "allOf"):
            pending += _get_list(node, key)
        reference = _get_path(node, "$ref")
        if isinstance(reference, str) and reference not in followed_references:
            followed_references.add(reference)
            pending.append(_get_path(root, *reference.split("/")[1:]))
    return allowed


def _get_path(node: Any, *keys: str) -> Any:
    """Returns the value at a path of keys in nested objects, or None if there is none."""
    for key in keys:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def _get_list(node: Any, key: str) -> list[Any]:
    """Returns an object's value as a list, which is empty if the value is missing or null."""
    value = _get_path(node, key)
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
