"""Serializes the arguments of a class's methods as a JSON header and a body of array bytes.

Unlike unpickling, decoding builds only plain values and the types that those methods declare.
"""

import dataclasses
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args, get_type_hints

import numpy as np

_CONTAINERS = {"dict": dict, "tuple": tuple, "list": list}


class CallSerializer:
    """Encodes and decodes calls of the public methods of `receiver`.

    In the header, anything but a JSON scalar is a list that begins with a tag. A *record* is a
    dataclass or a named tuple.
    """

    def __init__(self, receiver: type) -> None:
        functions = inspect.getmembers(receiver, inspect.isfunction)
        methods = {name: method for name, method in functions if not name.startswith("_")}
        self.methods = frozenset(methods)
        argument_types = [
            hint
            for method in methods.values()
            for name, hint in get_type_hints(method).items()
            if name != "return"
        ]
        self._record_types = {_full_name(cls): cls for cls in _record_types_in(argument_types)}

    def encode(self, value: Any) -> tuple[bytes, bytes]:
        """Returns the header and the body. Raises `TypeError` for a type that is not declared."""
        body = bytearray()
        header = json.dumps(self._to_json(value, body))
        return header.encode(), bytes(body)

    def decode(self, header: bytes, body: bytes) -> Any:
        return self._from_json(json.loads(header), body)

    def _to_json(self, value: Any, body: bytearray) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            offset = len(body)
            body.extend(value.tobytes())
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return [tag, value.dtype.name, value.shape, offset]
        if value is None or isinstance(value, str | int | float):
            return value
        type_name = _full_name(type(value))
        if type_name in self._record_types:
            fields = [getattr(value, name) for name in _field_names(type(value))]
            return ["record", type_name, *(self._to_json(field, body) for field in fields)]
        if isinstance(value, Mapping):
            return ["dict", *(self._to_json(item, body) for item in value.items())]
        if type(value) in (tuple, list):
            return [type(value).__name__, *(self._to_json(item, body) for item in value)]
        raise TypeError(f"a {type_name} cannot be sent to another host")

    def _from_json(self, value: Any, body: bytes) -> Any:
        match value:
            case ["array" | "scalar" as tag, dtype, shape, offset]:
                flat = np.frombuffer(body, dtype, int(np.prod(shape)), offset)
                array = flat.reshape(shape).copy()
                return array if tag == "array" else array[()]
            case ["record", type_name, *fields]:
                record_type = self._record_types[type_name]
                return record_type(*(self._from_json(field, body) for field in fields))
            case [tag, *items]:
                return _CONTAINERS[tag](self._from_json(item, body) for item in items)
        return value


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _field_names(cls: Any) -> list[str]:
    """Returns the fields of a dataclass or a named tuple, and none for any other type."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ()))


def _record_types_in(hints: Iterable[Any]) -> Iterator[type]:
    """Yields the record types that these annotations mention, at any depth."""
    for hint in hints:
        if isinstance(hint, type) and _field_names(hint):
            yield hint
            yield from _record_types_in(get_type_hints(hint).values())
        yield from _record_types_in(get_args(hint))
