"""The ways in which models write a tool call between `<tool_call>` and `</tool_call>`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

OPEN, CLOSE = "<tool_call>", "</tool_call>"

Schemas: TypeAlias = Mapping[
    str, Mapping[str, Any]
]  # the JSON Schema of each tool's arguments, by the tool's name


@dataclass(frozen=True)
class ToolCall:
    """Well formed, but not checked: the tool may not exist, and the arguments may not fit it."""

    name: str
    arguments: Mapping[str, Any]


class CallFormat(Protocol):
    def parse(self, body: str, schemas: Schemas) -> ToolCall:
        """Raises `ValueError` with what is wrong."""

    def opening(self, name: str | None) -> str:
        """How a call of this tool starts, or of any tool. It ends where a token usually does."""


class HermesJson:
    """`{"name": "f", "arguments": {"x": 1}}`"""

    def parse(self, body: str, schemas: Schemas) -> ToolCall:
        call = load_json(body)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            raise ValueError('it is not a JSON object with a "name"')
        if others := call.keys() - {"name", "arguments", "id", "type"}:
            raise ValueError(
                f'it has the key {json.dumps(min(others))} beside "name" and "arguments"'
            )
        arguments = call.get("arguments", {})
        if isinstance(arguments, str):
            arguments = load_json(arguments)
        if not isinstance(arguments, dict):
            raise ValueError('its "arguments" are not a JSON object')
        return ToolCall(call["name"], arguments)

    def opening(self, name: str | None) -> str:
        rest = '"' if name is None else f'{json.dumps(name, ensure_ascii=False)}, "arguments":'
        return f'{OPEN}\n{{"name": {rest}'


class QwenXml:
    """`<function=f><parameter=x>1</parameter></function>`. Values are bare text, so the schema gives their types."""

    _FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
    # A value may hold any text, so it ends only at a closing tag that the next parameter or the end follows.
    _PARAMETER = re.compile(
        r"<parameter=([^<>\n]+)>(.*?)</parameter>\s*(?=<parameter=|\Z)", re.DOTALL
    )

    def parse(self, body: str, schemas: Schemas) -> ToolCall:
        if not (function := self._FUNCTION.fullmatch(body)):
            raise ValueError("it is not of the form <function=NAME>...</function>")
        name, inner, position = function[1].strip(), function[2].strip(), 0
        schema, arguments = schemas.get(name, {}), {}
        while position < len(inner):
            if not (parameter := self._PARAMETER.match(inner, position)):
                raise ValueError("an argument is not of the form <parameter=NAME>...</parameter>")
            key, text = parameter[1].strip(), parameter[2].removeprefix("\n").removesuffix("\n")
            if "\n<parameter=" in text and "</parameter>" not in text:
                raise ValueError(f"the argument {key} has no </parameter>")
            arguments[key] = _typed(text, _allowed_types(_at(schema, "properties", key), schema))
            position = parameter.end()
        return ToolCall(name, arguments)

    def opening(self, name: str | None) -> str:
        return f"{OPEN}\n<function" if name is None else f"{OPEN}\n<function={name}>\n"


FORMATS: tuple[CallFormat, ...] = (HermesJson(), QwenXml())


def load_json(text: str) -> Any:
    """Raises `ValueError` for all that could not be sent on as JSON, such as NaN or half of a surrogate pair."""
    try:
        value = json.loads(
            text, strict=False
        )  # models often leave a line break in a string unescaped
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"invalid JSON: {error}") from None
    return value


_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_PYTHON_WORDS = {
    "True": "true",
    "False": "false",
    "None": "null",
}  # as Jinja prints them in the history


def _typed(text: str, allowed: set[str]) -> Any:
    """The text as a value of an allowed type, or of any if none is named. Text that fits none stays text."""
    try:
        value = load_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if (
        isinstance(value, float)
        and value.is_integer()
        and "integer" in allowed
        and "number" not in allowed
    ):
        return int(value)
    kind = _TYPE_NAMES[type(value)]
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _allowed_types(schema: Any, root: Any) -> set[str]:
    """The schema comes from a client, so it may have any shape, and its references may form a cycle."""
    allowed, waiting, followed = set[str](), [schema], set[str]()
    while waiting:
        node = waiting.pop()
        allowed.update(name for name in _listed(_at(node, "type")) if isinstance(name, str))
        allowed.update(
            _TYPE_NAMES[type(value)]
            for key in ("enum", "const")
            for value in _listed(_at(node, key))
        )
        waiting += [
            option for key in ("anyOf", "oneOf", "allOf") for option in _listed(_at(node, key))
        ]
        if isinstance(reference := _at(node, "$ref"), str) and reference not in followed:
            followed.add(reference)
            waiting.append(_at(root, *reference.split("/")[1:]))
    return allowed


def _at(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
