"""The arguments of a class's methods, as JSON and the bytes of arrays. Reading them builds only the types declared."""

import dataclasses
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args, get_type_hints

import numpy as np


class Wire:
    def __init__(self, receiver: type) -> None:
        methods = {
            name: each
            for name, each in inspect.getmembers(receiver, inspect.isfunction)
            if name[0] != "_"
        }
        hints = (
            hint
            for each in methods.values()
            for name, hint in get_type_hints(each).items()
            if name != "return"
        )
        self.methods = frozenset(methods)
        self._records = {_name(record): record for record in _records(hints)}

    def write(self, value: Any) -> tuple[bytes, bytes]:
        body = bytearray()

        def plain(value: Any) -> Any:
            if isinstance(value, np.ndarray | np.generic):
                start = len(body)
                body.extend(value.tobytes())
                return [
                    "array" if isinstance(value, np.ndarray) else "scalar",
                    value.dtype.name,
                    value.shape,
                    start,
                ]
            if value is None or isinstance(value, str | int | float):
                return value
            if (name := _name(type(value))) in self._records:
                return [
                    "record",
                    name,
                    *(plain(getattr(value, field)) for field in _fields(type(value))),
                ]
            if isinstance(value, Mapping):
                return ["dict", *map(plain, value.items())]
            if type(value) in (tuple, list):
                return [type(value).__name__, *map(plain, value)]
            raise TypeError(f"a {name} cannot be sent to another host")

        return json.dumps(plain(value)).encode(), bytes(body)

    def read(self, head: bytes, body: bytes) -> Any:
        def built(value: Any) -> Any:
            match value:
                case ["array" | "scalar" as kind, dtype, shape, start]:
                    array = (
                        np.frombuffer(body, dtype, int(np.prod(shape)), start).reshape(shape).copy()
                    )
                    return array if kind == "array" else array[()]
                case ["record", name, *fields]:
                    return self._records[name](*map(built, fields))
                case [kind, *items]:
                    return {"dict": dict, "tuple": tuple, "list": list}[kind](map(built, items))
            return value

        return built(json.loads(head))


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _fields(kind: Any) -> list[str]:
    """Of a dataclass or a named tuple. Any other type has none."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def _records(hints: Iterable[Any]) -> Iterator[type]:
    for hint in hints:
        if isinstance(hint, type) and _fields(hint):
            yield hint
            yield from _records(get_type_hints(hint).values())
        yield from _records(get_args(hint))
