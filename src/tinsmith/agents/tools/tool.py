"""Makes tools of typed functions, and answers the calls in a reply."""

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

_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Returns|Raises):[ "
    r"\t]*$|:(?:param|returns?|raises)\b)",
    re.MULTILINE,
)
_FAULTS = (GraderError, SandboxError)


@dataclass(eq=False)
class ToolContext:
    """One episode. A tool gets it through a parameter of this type, which the model does not see."""

    row: Row
    state: dict[str, Any] = field(
        default_factory=dict
    )  # for tools to keep what they like between calls
    answer: Any = None  # a tool that sets it ends the episode
    _counts: Counter[str] = field(default_factory=Counter, init=False, repr=False)


def call_metrics(context: ToolContext) -> dict[str, float]:
    return {name: float(context._counts[name]) for name in ("tool_calls", "tool_errors")}


class ToolError(Exception):
    """The model is shown the message and no more."""


class Tool:
    """The function may be sync or async. `where` is the key that names it in the config."""

    def __init__(self, function: Callable[..., Any], where: str = "agent.tools") -> None:
        self._function = function
        named = getattr(function, "func", function)  # a partial
        self.name: str = getattr(named, "__name__", type(named).__name__)
        docstring = inspect.getdoc(named) or ""
        self._hidden: list[str] = []
        try:
            if not self.name.isidentifier():
                raise TypeError("it has no name. Write it with def")
            self._arguments = self._model(docstring)
            parameters = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"{where}: {plugins.name_of(function)} cannot be a tool: {cause}"
            ) from error
        summary = _SECTION.split(docstring)[0].strip()
        shown = {
            key: parameters[key]
            for key in ("type", "properties", "required", "$defs")
            if key in parameters
        }
        described = {
            "name": self.name,
            **({"description": summary} if summary else {}),
            "parameters": shown,
        }
        self.schema: Mapping[str, Any] = {"type": "function", "function": described}

    def _model(self, docstring: str) -> type[pydantic.BaseModel]:
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self._function, eval_str=True).parameters.items():
            hint = parameter.annotation
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"its parameter {name} cannot be given by name")
            if name in getattr(self._function, "keywords", ()):
                continue
            if hint is parameter.empty:
                raise TypeError(f"its parameter {name} has no type")
            if _is_context(hint):
                self._hidden.append(name)
                continue
            # Under an alias, since pydantic keeps names such as `schema` and `copy` for itself.
            about: dict[str, Any] = (
                {"description": text} if (text := _about(name, docstring)) else {}
            )
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"field_{name}"] = (
                Annotated[hint, pydantic.Field(alias=name, **about)],
                default,
            )
        config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        return pydantic.create_model(self.name, __config__=config, **fields)

    async def __call__(self, arguments: Mapping[str, Any], context: ToolContext) -> str:
        try:
            checked = self._arguments.model_validate(arguments)
        except pydantic.ValidationError as failure:
            problems = "; ".join(
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in failure.errors()
            )
            raise ToolError(
                f"the arguments do not fit {self.name}, so it was not run. {problems}"
            ) from None
        given = {name.removeprefix("field_"): value for name, value in checked}
        return as_text(
            await plugins.call(self._function, **given, **dict.fromkeys(self._hidden, context))
        )


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    plain = to_jsonable_python(
        value, fallback=lambda each: each.tolist() if hasattr(each, "tolist") else str(each)
    )
    return json.dumps(plain, ensure_ascii=False)


def _is_context(hint: Any) -> bool:
    if (origin := typing.get_origin(hint)) in (Annotated, typing.Union, types.UnionType):
        return any(map(_is_context, typing.get_args(hint)))
    return origin is None and isinstance(hint, type) and issubclass(hint, ToolContext)


class _Untitled(GenerateJsonSchema):
    """A title repeats the name, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _about(name: str, docstring: str) -> str:
    """What an `Args:` section or a `:param` line says of a parameter, with the lines indented under it."""
    if not (section := _SECTION.search(docstring)):
        return ""
    entry = rf"^( *)(?::param (?:\S+ )?{name}|{name}(?: \(.*?\))?):(.*(?:\n\1 +\S.*)*)"
    found = re.search(entry, docstring[section.start() :], re.MULTILINE)
    return " ".join(found[2].split()) if found else ""


class Toolbox:
    """Episodes may share one. An observation has at most about `max_output` characters."""

    def __init__(self, tools: Iterable[Tool], max_output: int = 4000) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"two tools are called {tool.name}. Leave one out, or rename it")
        self.schemas = [tool.schema for tool in self._tools.values()]
        self._max_output = max_output

    async def answer(self, parts: Sequence[Part], context: ToolContext) -> list[dict[str, Any]]:
        """A message for each call, broken or not, run in order up to the one that ends the episode.

        They follow the reply's own `message`, which has the calls as the model spelled them, and so keeps their ids.
        A `GraderError` or a `SandboxError` is no doing of the model's, and passes through.
        """
        messages = []
        for call in calls_in(parts):
            if context.answer is not None:
                break
            context._counts["tool_calls"] += 1
            try:
                text = await self._run(call, context)
            except _FAULTS:
                raise
            except Exception as error:
                context._counts["tool_errors"] += 1
                text = (
                    f"Error: {error}"
                    if isinstance(error, ToolError)
                    else f"Error: {type(error).__name__}: {error}"
                )
            text = (
                shortened(text, self._max_output).encode(errors="replace").decode()
            )  # no tokenizer takes a surrogate
            messages.append({"role": "tool", "content": text})
        return messages

    async def _run(self, call: ToolCall | BrokenCall, context: ToolContext) -> str:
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
    return [part for part in parts if isinstance(part, ToolCall | BrokenCall)]


def shortened(text: str, most: int) -> str:
    """Keeps both ends, since an error is usually last."""
    if len(text) <= most:
        return text
    head, tail = text[: most - most // 2], text[len(text) - most // 2 :]
    return f"{head}\n[{len(text) - most} characters are left out]\n{tail}"
