"""Reads a class of settings, pydantic's or a dataclass: each field's type, default and meaning."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel

REQUIRED = object()

_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    dict: "table",
    Mapping: "table",
    Any: "any",
}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_HUGE = 2**62  # a bound beyond this is only that of a machine's numbers


class Field(NamedTuple):
    name: str
    owner: type  # the class that declares it
    hint: Any
    default: Any
    meaning: str


def fields_of(settings: type) -> Iterator[Field]:
    hints = typing.get_type_hints(settings, include_extras=True)
    if issubclass(settings, BaseModel):
        found = {
            name: (
                Annotated[each.annotation, each],
                REQUIRED if each.is_required() else each.get_default(call_default_factory=True),
            )
            for name, each in settings.model_fields.items()
        }
    else:
        found = {
            each.name: (hints[each.name], _default(each)) for each in dataclasses.fields(settings)
        }
    for name, (hint, default) in found.items():
        owner = next(each for each in settings.__mro__ if name in inspect.get_annotations(each))
        yield Field(name, owner, hint, default, _meanings(owner).get(name, ""))


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


@functools.cache
def _meanings(owner: type) -> dict[str, str]:
    """A field's meaning is the string on the line below it."""
    (definition,) = ast.parse(inspect.getsource(owner)).body
    assert isinstance(definition, ast.ClassDef)
    meanings = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(
                value=ast.Constant(value=str(text))
            ):
                meanings[name] = " ".join(text.split())
    return meanings


def table_in(hint: Any) -> type | None:
    """The class of settings that a field holds, alone, optionally or in a list."""
    if isinstance(hint, type) and (issubclass(hint, BaseModel) or dataclasses.is_dataclass(hint)):
        return hint
    return next(filter(None, map(table_in, typing.get_args(hint))), None)


def type_of(hint: Any, table: Callable[[type], str]) -> str:
    """In words. `table` names a class of settings."""
    origin = typing.get_origin(hint)
    parts = typing.get_args(hint)
    if origin is Annotated:
        return " ".join(filter(None, [type_of(parts[0], table), bounds(*parts[1:])]))
    if origin in (typing.Union, types.UnionType):
        return " or ".join(type_of(each, table) for each in parts if each is not types.NoneType)
    if origin is Literal:
        return listed(map(value_of, parts), "or")
    if origin is typing.get_origin(Callable[..., Any]):
        return "a Python object"
    if (origin or hint) in _NAMES:
        return _NAMES[origin or hint]
    if not origin:
        return table(hint)
    item = type_of(parts[0], table)
    if item.startswith("["):  # a source may be given alone
        return f"{item}, or a list"
    return "list of " + re.sub(r"^(number|path|table)", r"\1s", item)


def listed(items: Iterable[str], conjunction: str) -> str:
    *others, last = items
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def bounds(*constraints: Any) -> str:
    flat = [
        each for constraint in constraints for each in getattr(constraint, "metadata", [constraint])
    ]
    found = ((sign, getattr(each, name, None)) for name, sign in _BOUNDS.items() for each in flat)
    return ", ".join(
        f"{sign} {_number(bound)}" for sign, bound in found if bound is not None and bound < _HUGE
    )


def default_of(value: Any) -> str:
    if value is REQUIRED:
        return "required"
    return "" if isinstance(value, BaseModel) or value in (None, [], (), {}) else value_of(value)


def value_of(value: Any) -> str:
    return f"`{_number(value) if isinstance(value, float) else json.dumps(value)}`"


def _number(value: float) -> str:
    return str(int(value)) if value == int(value) else str(value).replace("e-0", "e-")
