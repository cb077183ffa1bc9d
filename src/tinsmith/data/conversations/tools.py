"""Puts tools' schemas and tool calls into OpenAI's form. What is in that form already is left as it was written."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.chat.tool_calls import load_json
from tinsmith.core.errors import UserError
from tinsmith.data.record import Record, parse_nested

_SCHEMA_KEYS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for `parameters`
_ARGUMENT_KEYS = (
    "args",
    "input",
    "parameters",
)  # LangChain's, Anthropic's and Llama's names for `arguments`
_CALL_TYPES = ("function", "function_call", "tool_call", "tool_use")
_OBJECTS_AS_TEXT = re.compile(r"""\s*\[\s*["']?\{""")


def holds_schemas(value: Any) -> bool:
    """Says whether a column has tools' schemas, and not something else such as their names."""
    if isinstance(value, str) and _OBJECTS_AS_TEXT.match(value):
        return True
    decoded = _decoded(value)
    if isinstance(decoded, Mapping):  # a lone schema
        return "function" in decoded or (
            "name" in decoded and bool(decoded.keys() & {"parameters", *_SCHEMA_KEYS})
        )
    is_list = isinstance(decoded, list) and (bool(decoded) or decoded is value)
    return is_list and all(isinstance(_decoded(tool), Mapping) for tool in decoded)


def functions_column(record: Record) -> str | None:
    """Finds OpenAI's older name for `tools`, if that column has schemas, and not for instance source code."""
    key = record.find("functions")
    if key is None or not holds_schemas(record.fields[key]):
        return None
    listed = _decoded(record.fields[key])
    if not isinstance(listed, list):  # reading it says what is wrong
        return key
    functions = [function for function in map(_decoded, listed) if isinstance(function, Mapping)]
    return (
        key
        if any(
            function.keys() & {"parameters", "description", "function"} for function in functions
        )
        else None
    )


def read_tools(record: Record, keys: Sequence[str]) -> list[dict[str, Any]]:
    """Reads the schemas of these columns. A later column adds those that are new."""
    tools: list[dict[str, Any]] = []
    for key in keys:
        tools += [tool for tool in _read_column(record, key) if tool not in tools]
    return tools


def _read_column(record: Record, key: str) -> list[dict[str, Any]]:
    given = _decoded(record.nested_without_padding(key))
    listed = [given] if isinstance(given, Mapping) else given
    tools = [_decoded(tool) for tool in listed] if isinstance(listed, list | tuple) else None
    if tools is None or not all(isinstance(tool, Mapping) for tool in tools):
        raise record.error(f"{key!r} should be a list of tools' JSON schemas, not {given!r:.80}")
    return [_without_stray_nulls(_tool(tool)) for tool in tools]


def read_calls(given: Any) -> list[dict[str, Any]]:
    """Reads one call or a list of them, which may be JSON text."""
    decoded = _decoded(given)
    return [
        _call(_decoded(call))
        for call in (decoded if isinstance(decoded, list | tuple) else [decoded])
    ]


def _decoded(value: Any) -> Any:
    """Takes off every layer of encoding as text. Text that holds no JSON is returned as it is."""
    while isinstance(value, str):
        try:
            value = parse_nested(value)
        except ValueError:
            break
    return value


def _tool(given: Mapping[str, Any]) -> dict[str, Any]:
    tool = dict(given)
    if tool.get("function") is None and tool.get("name") is not None:
        outer = {
            key: tool.pop(key) for key in ("type", "cache_control") if tool.get(key) is not None
        }
        tool = {"type": "function", **outer, "function": tool}
    function = _decoded(tool.get("function"))
    if not isinstance(function, Mapping):
        return tool
    if function.get("parameters") is None:
        function = {
            ("parameters" if key in _SCHEMA_KEYS else key): each
            for key, each in _filled(function).items()
        }
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": _decoded(function["parameters"])}
    return {**tool, "function": function}


def _without_stray_nulls(value: Any) -> Any:
    """JSON that `datasets` wrote has Arrow's nulls too. Only as a `default` or a `const` can a schema mean one."""
    if isinstance(value, list | tuple):
        return [_without_stray_nulls(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    cleaned = {}
    for key, each in value.items():
        if key in ("default", "const"):
            cleaned[key] = each
        elif each is not None:
            cleaned[key] = _without_stray_nulls(each)
    return cleaned


def _filled(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in given.items() if each is not None}


def _call(given: Any) -> dict[str, Any]:
    if not (isinstance(given, Mapping) and (given.get("function") or given.get("name"))):
        raise UserError(
            f'a tool call should be like {{"name": "...", "arguments": {{...}}}}, not {given!r:.80}'
        )
    call = dict(given) if given.get("function") else _nested_call(given)
    if type(call.get("id")) is int:
        call["id"] = str(call["id"])
    function = _decoded(call["function"])
    if not isinstance(function, Mapping):
        raise UserError(
            f"a tool call's function should be an object with a name, not {function!r:.80}"
        )
    if function.get("arguments") is None and any(key in function for key in _ARGUMENT_KEYS):
        function = {
            ("arguments" if key in _ARGUMENT_KEYS else key): each
            for key, each in _filled(function).items()
        }
    if function.get("arguments") is not None:
        function = {
            **function,
            "arguments": _arguments(function["arguments"], function.get("name")),
        }
    return {**call, "function": function}


def _nested_call(flat: Mapping[str, Any]) -> dict[str, Any]:
    function = _filled(flat)
    kind = function.pop("type", "function")
    identifier = function.pop("id", None)
    identifier = function.pop("call_id", identifier)
    call = {
        "id": identifier,
        "type": "function" if kind in _CALL_TYPES else kind,
        "function": function,
    }
    return _filled(call)


def _arguments(given: Any, tool: Any) -> Any:
    """Returns an object, or the text of one where that is plain JSON, as OpenAI's form has it."""
    if isinstance(given, str) and _is_json_object(given.strip() or "{}"):
        return given
    decoded = _decoded(given)
    if not isinstance(decoded, Mapping):
        raise UserError(
            f"the arguments of its call of {tool!r:.80} should be a JSON object, not {given!r:.80}"
        )
    return decoded


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(load_json(text), dict)
    except ValueError:
        return False
