"""Parsers for the formats in which models write a call between `<tool_call>` tags."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"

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


@dataclass(frozen=True)
class ToolCall:
    """A well-formed call. The tool may not exist, and the arguments may not fit its schema."""

    name: str
    arguments: Mapping[str, Any]


class CallFormat(Protocol):
    """A syntax for tool calls."""

    def parse(self, body: str, schemas: ParameterSchemas) -> ToolCall:
        """Parses the text between the tags, or raises `ValueError` with what is wrong."""

    def prefill(self, name: str | None) -> str:
        """Returns the start of a call of the named tool, or of any tool if `name` is None.

        The text ends where a token usually ends, so that the model can continue it naturally.
        """


class HermesJson:
    """The format `{"name": "f", "arguments": {"x": 1}}`."""

    def parse(self, body: str, schemas: ParameterSchemas) -> ToolCall:
        """Parses a JSON object, whose `arguments` may themselves be JSON text."""
        call = load_json(body)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            raise ValueError('it is not a JSON object with a "name"')
        unknown_keys = call.keys() - {"name", "arguments", "id", "type"}
        if unknown_keys:
            key = json.dumps(min(unknown_keys))
            raise ValueError(f'it has the key {key} beside "name" and "arguments"')
        arguments = call.get("arguments", {})
        if isinstance(arguments, str):
            arguments = load_json(arguments)
        if not isinstance(arguments, dict):
            raise ValueError('its "arguments" are not a JSON object')
        return ToolCall(call["name"], arguments)

    def prefill(self, name: str | None) -> str:
        start = f'{CALL_START}\n{{"name": '
        if name is None:
            return f'{start}"'
        return f'{start}{json.dumps(name, ensure_ascii=False)}, "arguments":'


class QwenXml:
    """Qwen3-Coder's format `<function=f><parameter=x>1</parameter></function>`."""

    _FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
    # A value may hold any text, so it ends only at a closing tag that is followed by the next
    # parameter or by the end of the function.
    _PARAMETER = re.compile(
        r"<parameter=([^<>\n]+)>(.*?)</parameter>\s*(?=<parameter=|\Z)", re.DOTALL
    )

    def parse(self, body: str, schemas: ParameterSchemas) -> ToolCall:
        """Parses a call. Its values are bare text, so the tool's schema decides their types."""
        function = self._FUNCTION.fullmatch(body)
        if not function:
            raise ValueError("it is not of the form <function=NAME>...</function>")
        name = function[1].strip()
        parameters = function[2].strip()
        schema = schemas.get(name, {})
        arguments = {}
        position = 0
        while position < len(parameters):
            parameter = self._PARAMETER.match(parameters, position)
            if not parameter:
                raise ValueError("an argument is not of the form <parameter=NAME>...</parameter>")
            key = parameter[1].strip()
            text = parameter[2].removeprefix("\n").removesuffix("\n")
            if "\n<parameter=" in text and "</parameter>" not in text:
                raise ValueError(f"the argument {key} has no </parameter>")
            allowed_types = _allowed_types(_get_path(schema, "properties", key), schema)
            arguments[key] = _convert_value(text, allowed_types)
            position = parameter.end()
        return ToolCall(name, arguments)

    def prefill(self, name: str | None) -> str:
        if name is None:
            return f"{CALL_START}\n<function"
        return f"{CALL_START}\n<function={name}>\n"


CALL_FORMATS: tuple[CallFormat, ...] = (HermesJson(), QwenXml())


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


def _convert_value(text: str, allowed_types: set[str]) -> Any:
    """Converts text to one of the allowed JSON types, or to any if the set is empty.

    Text that fits none of them stays text.
    """
    try:
        value = load_json(_PYTHON_TO_JSON.get(text.strip(), text))
    except ValueError:
        return text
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
