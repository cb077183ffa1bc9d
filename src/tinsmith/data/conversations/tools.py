"""Converts tool schemas and tool calls to OpenAI's format. What has that format is not changed."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tinsmith.chat.tool_calls import load_json
from tinsmith.core.errors import UserError
from tinsmith.data.record import Record, parse_nested

# Anthropic's and MCP's names for `parameters`.
_PARAMETERS_ALIASES = ("input_schema", "inputSchema")
# LangChain's, Anthropic's and Llama's names for `arguments`.
_ARGUMENTS_ALIASES = ("args", "input", "parameters")
_CALL_TYPES = ("function", "function_call", "tool_call", "tool_use")
_LIST_OF_OBJECTS_AS_TEXT = re.compile(r"""\s*\[\s*["']?\{""")


def holds_tool_schemas(value: Any) -> bool:
    """Returns whether a cell is meant as tool schemas, and not as something like tools' names."""
    if isinstance(value, str) and _LIST_OF_OBJECTS_AS_TEXT.match(value):
        return True
    decoded = _decode(value)
    if isinstance(decoded, Mapping):  # It may be a single schema.
        has_parameters = any(key in decoded for key in ("parameters", *_PARAMETERS_ALIASES))
        return "function" in decoded or ("name" in decoded and has_parameters)
    if not isinstance(decoded, list):
        return False
    if not decoded:
        return isinstance(value, list)  # The text "[]" says nothing of what the column is for.
    return all(isinstance(_decode(tool), Mapping) for tool in decoded)


def functions_column(record: Record) -> str | None:
    """Returns the key of `functions`, OpenAI's older name for `tools`, if it holds schemas.

    In other data sets a column of that name holds something else, such as source code.
    """
    key = record.find("functions")
    if key is None or not holds_tool_schemas(record.fields[key]):
        return None
    functions = _decode(record.fields[key])
    if not isinstance(functions, list):
        return key  # It is one schema, or it is damaged and reading it will say how.
    schema_keys = {"parameters", "description", "function"}
    for function in map(_decode, functions):
        if isinstance(function, Mapping) and function.keys() & schema_keys:
            return key
    return None


def read_tools(record: Record, keys: Sequence[str]) -> list[dict[str, Any]]:
    """Reads the tool schemas in these columns. A later column adds only those that are new."""
    tools: list[dict[str, Any]] = []
    for key in keys:
        tools += [tool for tool in _read_tools_column(record, key) if tool not in tools]
    return tools


def read_tool_calls(value: Any) -> list[dict[str, Any]]:
    """Reads one tool call or a list of them, any of which may be JSON text."""
    decoded = _decode(value)
    calls = decoded if isinstance(decoded, list | tuple) else [decoded]
    return [_normalize_call(_decode(call)) for call in calls]


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a shallow copy of an object without its null fields."""
    return {key: value for key, value in fields.items() if value is not None}


def _decode(value: Any) -> Any:
    """Parses text for as long as the result is text again, since JSON is often encoded twice."""
    while isinstance(value, str):
        try:
            value = parse_nested(value)
        except ValueError:
            break
    return value


def _rename_keys(fields: Mapping[str, Any], aliases: Collection[str], name: str) -> dict[str, Any]:
    """Returns an object's non-null fields, with `name` in place of any of its aliases."""
    filled = without_nulls(fields)
    return {(name if key in aliases else key): value for key, value in filled.items()}


def _read_tools_column(record: Record, key: str) -> list[dict[str, Any]]:
    value = _decode(record.nested_without_padding(key))
    items = [value] if isinstance(value, Mapping) else value
    tools = [_decode(item) for item in items] if isinstance(items, list | tuple) else None
    if tools is None or not all(isinstance(tool, Mapping) for tool in tools):
        raise record.error(f"{key!r} should be a list of tools' JSON schemas, not {value!r:.80}")
    return [_drop_padding_nulls(_normalize_tool(tool)) for tool in tools]


def _normalize_tool(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool as `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    tool = dict(schema)
    is_bare_function = tool.get("function") is None and tool.get("name") is not None
    if is_bare_function:
        outer_keys = [key for key in ("type", "cache_control") if tool.get(key) is not None]
        outer_fields = {key: tool.pop(key) for key in outer_keys}
        tool = {"type": "function", **outer_fields, "function": tool}
    function = _decode(tool.get("function"))
    if not isinstance(function, Mapping):
        return tool
    if function.get("parameters") is None:
        function = _rename_keys(function, _PARAMETERS_ALIASES, "parameters")
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": _decode(function["parameters"])}
    return {**tool, "function": function}


def _drop_padding_nulls(value: Any) -> Any:
    """Removes from a schema the nulls that Arrow pads objects with, at any depth.

    JSON that `datasets` wrote has them too. A schema can mean a null only as a `default` or
    `const`.
    """
    if isinstance(value, list | tuple):
        return [_drop_padding_nulls(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    cleaned = {}
    for key, item in value.items():
        if key in ("default", "const"):
            cleaned[key] = item
        elif item is not None:
            cleaned[key] = _drop_padding_nulls(item)
    return cleaned


def _normalize_call(value: Any) -> dict[str, Any]:
    """Returns a call as `{"id": ..., "function": {"name": ..., "arguments": ...}}`."""
    if not (isinstance(value, Mapping) and (value.get("function") or value.get("name"))):
        raise UserError(
            f'a tool call should be like {{"name": "...", "arguments": {{...}}}}, not {value!r:.80}'
        )
    call = dict(value) if value.get("function") else _nest_flat_call(value)
    if type(call.get("id")) is int:
        call["id"] = str(call["id"])
    function = _decode(call["function"])
    if not isinstance(function, Mapping):
        raise UserError(
            f"a tool call's function should be an object with a name, not {function!r:.80}"
        )
    if function.get("arguments") is None and any(key in function for key in _ARGUMENTS_ALIASES):
        function = _rename_keys(function, _ARGUMENTS_ALIASES, "arguments")
    if function.get("arguments") is not None:
        arguments = _normalize_arguments(function["arguments"], function.get("name"))
        function = {**function, "arguments": arguments}
    return {**call, "function": function}


def _nest_flat_call(flat_call: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the name and the arguments of a call that has no `function` into one."""
    function = without_nulls(flat_call)
    call_type = function.pop("type", "function")
    if call_type in _CALL_TYPES:
        call_type = "function"
    call_id = function.pop("id", None)
    call_id = function.pop("call_id", call_id)
    return without_nulls({"id": call_id, "type": call_type, "function": function})


def _normalize_arguments(arguments: Any, tool_name: Any) -> Any:
    """Returns arguments as an object, unless they are plain JSON text, as in OpenAI's format."""
    if isinstance(arguments, str) and _is_json_object(arguments.strip() or "{}"):
        return arguments
    decoded = _decode(arguments)
    if not isinstance(decoded, Mapping):
        raise UserError(
            f"the arguments of its call of {tool_name!r:.80} should be a JSON object, "
            f"not {arguments!r:.80}"
        )
    return decoded


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(load_json(text), dict)
    except ValueError:
        return False
