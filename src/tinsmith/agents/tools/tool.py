"""Makes tools of typed functions, and runs the tool calls in a reply."""

import inspect
import json
import re
import types
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from tinsmith.chat.reply_parser import BrokenCall, Part
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.grader_errors import GraderError
from tinsmith.core.rows import Row
from tinsmith.sandbox.base import SandboxError
from tinsmith.system import plugins

# The line that ends a docstring's summary, in Google's style or in Sphinx's.
_DOCSTRING_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Returns|Raises):[ \t]*$|:(?:param|returns?|raises)\b)", re.MULTILINE
)
# Fields have this prefix and an alias, since pydantic keeps names such as `schema` for itself.
_FIELD_PREFIX = "field_"
_SCHEMA_KEYS = ("type", "properties", "required", "$defs")  # The model is shown only these.


@dataclass(eq=False)
class ToolContext:
    """The state of one episode, which a tool gets through a parameter of this type.

    The model does not see that parameter.
    """

    row: Row
    state: dict[str, Any] = field(default_factory=dict)  # what tools keep between calls
    answer: Any = None  # A tool that sets this ends the episode.
    _counts: Counter[str] = field(default_factory=Counter, init=False, repr=False)


def call_metrics(context: ToolContext) -> dict[str, float]:
    """Returns how many tool calls the episode has made, and how many of them failed."""
    return {name: float(context._counts[name]) for name in ("tool_calls", "tool_errors")}


class ToolError(Exception):
    """A failed call, of which the model is shown the message without the error's type."""


class Tool:
    """A sync or async function, with the JSON schema that its signature and docstring give.

    `config_key` is the key that names the function in the config, for error messages.
    """

    def __init__(self, function: Callable[..., Any], config_key: str = "agent.tools") -> None:
        self._function = function
        unwrapped = getattr(function, "func", function)  # A partial has no name or docstring.
        self.name: str = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        docstring = inspect.getdoc(unwrapped) or ""
        self._context_parameters: list[str] = []
        try:
            if not self.name.isidentifier():
                raise TypeError("it has no name. Write it with def")
            self._arguments_model = self._create_arguments_model(docstring)
            parameters = self._arguments_model.model_json_schema(schema_generator=_UntitledSchema)
        except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"{config_key}: {plugins.name_of(function)} cannot be a tool: {cause}"
            ) from error
        definition: dict[str, Any] = {"name": self.name}
        summary = _DOCSTRING_SECTION.split(docstring)[0].strip()
        if summary:
            definition["description"] = summary
        definition["parameters"] = {
            key: parameters[key] for key in _SCHEMA_KEYS if key in parameters
        }
        self.schema: Mapping[str, Any] = {"type": "function", "function": definition}

    async def __call__(self, arguments: Mapping[str, Any], context: ToolContext) -> str:
        """Returns the function's result as text. Raises `ToolError` if the arguments do not fit."""
        try:
            validated = self._arguments_model.model_validate(arguments)
        except pydantic.ValidationError as failure:
            # The model reads this, so it keeps pydantic's own words.
            problems = []
            for error in failure.errors():
                location = ".".join(map(str, error["loc"]))
                problems.append(f"{location}: {error['msg']}")
            raise ToolError(
                f"the arguments do not fit {self.name}, so it was not run. {'; '.join(problems)}"
            ) from None
        kwargs = {name.removeprefix(_FIELD_PREFIX): value for name, value in validated}
        kwargs |= dict.fromkeys(self._context_parameters, context)
        return as_text(await plugins.call(self._function, **kwargs))

    def _create_arguments_model(self, docstring: str) -> type[pydantic.BaseModel]:
        """Returns a model of the parameters that a call fills, and notes the context's."""
        bound_by_partial = getattr(self._function, "keywords", ())
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self._function, eval_str=True).parameters.items():
            hint = parameter.annotation
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"its parameter {name} cannot be given by name")
            if name in bound_by_partial:
                continue
            if hint is parameter.empty:
                raise TypeError(f"its parameter {name} has no type")
            if _is_context_type(hint):
                self._context_parameters.append(name)
                continue
            options: dict[str, Any] = {"alias": name}
            description = _parameter_description(name, docstring)
            if description:
                options["description"] = description
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[_FIELD_PREFIX + name] = (Annotated[hint, pydantic.Field(**options)], default)
        config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        return pydantic.create_model(self.name, __config__=config, **fields)


class _UntitledSchema(GenerateJsonSchema):
    """Leaves out fields' titles, which repeat their names and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _is_context_type(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (Annotated, typing.Union, types.UnionType):
        return any(map(_is_context_type, typing.get_args(hint)))
    return origin is None and isinstance(hint, type) and issubclass(hint, ToolContext)


def _parameter_description(name: str, docstring: str) -> str:
    """Returns what an `Args:` entry or a `:param` line says, with the lines indented under it."""
    section = _DOCSTRING_SECTION.search(docstring)
    if not section:
        return ""
    heading = rf"(?::param (?:\S+ )?{name}|{name}(?: \(.*?\))?):"
    pattern = rf"^( *){heading}(.*(?:\n\1 +\S.*)*)"
    entry = re.search(pattern, docstring[section.start() :], re.MULTILINE)
    return " ".join(entry[2].split()) if entry else ""


class Toolbox:
    """Tools that episodes may share. A result is cut to about `max_output` characters."""

    def __init__(self, tools: Iterable[Tool], max_output: int = 4000) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"two tools are called {tool.name}. Leave one out, or rename it")
        self.schemas = [tool.schema for tool in self._tools.values()]
        self._max_output = max_output

    async def run_calls(self, parts: Sequence[Part], context: ToolContext) -> list[dict[str, Any]]:
        """Runs a reply's calls in order, up to one that ends the episode.

        Returns a `tool` message for each call, broken or not. They have no ids, because they follow
        the reply's own message, which has the calls as the model spelled them.

        A `GraderError` or a `SandboxError` is not the model's doing, and passes through.
        """
        messages = []
        for call in calls_in(parts):
            if context.answer is not None:
                break
            context._counts["tool_calls"] += 1
            try:
                text = await self._run_call(call, context)
            except (GraderError, SandboxError):
                raise
            except Exception as error:
                context._counts["tool_errors"] += 1
                error_type = "" if isinstance(error, ToolError) else f"{type(error).__name__}: "
                text = f"Error: {error_type}{error}"
            text = truncate_middle(text, self._max_output)
            text = text.encode(errors="replace").decode()  # No tokenizer takes a surrogate.
            messages.append({"role": "tool", "content": text})
        return messages

    async def _run_call(self, call: ToolCall | BrokenCall, context: ToolContext) -> str:
        if isinstance(call, BrokenCall) and call.kind == "cut_short":
            raise ToolError(
                f"{call.problem}, so nothing was run. Write a shorter call, or less before it."
            )
        if isinstance(call, BrokenCall):
            raise ToolError(f"the call is malformed, so nothing was run: {call.problem}")
        try:
            reject_unknown("tool", [call.name], self._tools)
        except UserError as error:
            raise ToolError(str(error)) from None
        return await self._tools[call.name](call.arguments, context)


def calls_in(parts: Sequence[Part]) -> list[ToolCall | BrokenCall]:
    """Returns the tool calls among a reply's parts, with those that did not parse."""
    return [part for part in parts if isinstance(part, ToolCall | BrokenCall)]


def as_text(value: Any) -> str:
    """Returns a tool's result or answer as text: a string as it is, None as "", and else JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    jsonable = to_jsonable_python(
        value, fallback=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)
    )
    return json.dumps(jsonable, ensure_ascii=False)


def truncate_middle(text: str, max_chars: int) -> str:
    """Cuts a long text in the middle. Both ends stay, since an error is usually last."""
    if len(text) <= max_chars:
        return text
    tail_chars = max_chars // 2
    head = text[: max_chars - tail_chars]
    tail = text[len(text) - tail_chars :]
    return f"{head}\n[{len(text) - max_chars} characters are left out]\n{tail}"
