"""Describes a function, a class or a callable object by all that decides what it does.

One that a file defines under its name is described by its source. Any other, such as a lambda, a closure or a
notebook's function, is described by its bytecode and the values that it has captured.
"""

import contextlib
import decimal
import enum
import fractions
import functools
import hashlib
import inspect
import itertools
import re
import string
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from tinsmith.trainer.resume import bytecode
from tinsmith.trainer.resume.bytecode import Dotted, Effects
from tinsmith.trainer.resume.dependencies import Sources

_PLAIN = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    enum.Enum,
    decimal.Decimal,
    fractions.Fraction,
)
_CONTAINERS = (tuple, frozenset, list, set, dict)
_RECORDS = (
    SimpleNamespace,
    string.Template,
)  # the standard library's classes whose attributes are all settings
_CONSTRUCTORS = ("__init__", "__post_init__")
_MAX_DEPTH = 40


class Describer:
    """Adds to `sources` whatever the values that it describes depend on."""

    def __init__(self, sources: Sources, effects: Effects) -> None:
        self.has_bytecode = False
        self.effects = effects  # grows by those of each function that is described
        self._sources = sources
        self._described: dict[
            tuple[int, bool], tuple[object, str]
        ] = {}  # it holds each value, so no id is used again
        self._depth = 0

    def describe(self, value: Any, *, is_state: bool = False) -> str:
        """`is_state` leaves out the plain contents of lists, sets and dicts, which the code changes as it runs."""
        if isinstance(value, _PLAIN):
            return ascii(value)
        key = id(value), is_state
        if key not in self._described:
            self._described[key] = (
                value,
                type(value).__name__,
            )  # for a value that leads back to itself
            if self._depth < _MAX_DEPTH:
                self._depth += 1
                text = self._spell_out(value, is_state)
                self._depth -= 1
                self._described[key] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._described[key][1]

    def _spell_out(self, value: Any, is_state: bool) -> str:
        if isinstance(value, _CONTAINERS):
            return self._container(
                value, is_state or isinstance(value, defaultdict)
            )  # which grows when it is read
        if isinstance(value, np.ndarray | np.generic):
            return (
                ""
                if is_state or value.dtype.hasobject
                else hashlib.sha256(value.tobytes()).hexdigest()
            )
        if isinstance(value, re.Pattern):
            return ascii((value.pattern, value.flags))
        if isinstance(value, functools.partial):
            codes = _codes([value.func])
            names = itertools.chain(
                codes[0].co_varnames[: codes[0].co_argcount] if codes else (), itertools.count()
            )
            arguments = {str(name): each for name, each in zip(names, value.args, strict=False)}
            return self.describe(value.func) + self._variables(arguments | value.keywords, codes)
        if isinstance(value, MethodType):
            return self.describe(value.__self__) + self.describe(value.__func__)
        if isinstance(value, staticmethod | classmethod):
            return self.describe(value.__func__)
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, ModuleType):
            return "" if self._sources.add_module(value.__name__) else value.__name__
        if self._add_source(value):
            return str(value.__qualname__)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value)

    def _container(self, value: Any, is_state: bool) -> str:
        items = value.items() if isinstance(value, dict) else value
        if is_state and not isinstance(value, tuple | frozenset):
            items = filter(inspect.isfunction, value.values() if isinstance(value, dict) else value)
        texts = [self.describe(item, is_state=is_state) for item in items]
        return ",".join(sorted(texts) if isinstance(value, set | frozenset | dict) else texts)

    def _add_source(self, value: Any) -> bool:
        """Adds the definition that has the value's name, and says whether that is all there is to the value."""
        is_wrapper = inspect.getattr_static(value, "__wrapped__", None) is not None
        if not (is_wrapper or isinstance(value, FunctionType | type)):
            return False
        name = getattr(value, "__qualname__", "<")
        namespace = _namespace_of(value)
        file = self._own_file(namespace)
        if file is None or "<" in name or (is_wrapper and namespace.get(name) is not value):
            return False
        top = name.partition(".")[0]
        if not self._sources.open(file, namespace.get("__package__") or "").defines_once(top):
            return False
        self._sources.add_name(file, (top,))
        return True

    def _function(self, function: FunctionType) -> str:
        code = function.__code__
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]),
            reversed(function.__defaults__ or ()),
            strict=False,
        )
        variables: dict[str, Any] = dict(defaults) | (function.__kwdefaults__ or {})
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                variables[name] = cell.cell_contents
        namespace = function.__globals__
        if not self._sources.is_own(namespace.get("__name__", ""), code.co_filename):
            wrapped = [each for each in variables.values() if inspect.isfunction(each)]
            return function.__name__ + self.describe(wrapped)
        self.has_bytecode = True
        self._sources.add_imports(code, namespace.get("__package__") or "")
        for used in bytecode.globals_used(code):
            if not self._add_global(namespace, used) and used[0] in namespace:
                variables[used[0]] = namespace[used[0]]
        return self.describe(bytecode.listing(code)) + self._variables(variables, [code])

    def _add_global(self, namespace: Mapping[str, Any], used: Dotted) -> bool:
        """Adds the source of a global name, and says whether it has one."""
        file = self._own_file(namespace)
        if file:
            self._sources.open(file, namespace.get("__package__") or "")
            self._sources.add_name(file, used)
            return True
        value = namespace.get(used[0])
        return isinstance(value, ModuleType) and self._sources.add_module(value.__name__, used[1:])

    def _class(self, kind: type) -> str:
        if not self._is_own_class(kind):
            return kind.__name__
        members = {
            name: each
            for name, each in vars(kind).items()
            if inspect.isfunction(each) or name[:2] != "__"
        }
        return self.describe(kind.__bases__) + self._variables(members, _methods_of(kind))

    def _instance(self, value: object) -> str:
        kind = type(value)
        if self._is_own_class(kind) or isinstance(value, _RECORDS):
            return self.describe(kind) + self._variables(_attributes_of(value), _methods_of(kind))
        return kind.__name__ + self.describe(getattr(value, "__dict__", {}).get("__wrapped__"))

    def _variables(self, variables: Mapping[str, Any], codes: Iterable[CodeType]) -> str:
        """Describes the variables that some code uses, but for its state."""
        self.effects |= bytecode.effects_of(
            code for code in codes if code.co_name not in _CONSTRUCTORS
        )
        effects = self.effects
        names = sorted(variables.keys() - effects.rebound)
        return ",".join(
            f"{name}={self.describe(variables[name], is_state=name in effects.mutated)}"
            for name in names
        )

    def _own_file(self, namespace: Mapping[str, Any]) -> Path | None:
        file = namespace.get("__file__")
        is_own = file and self._sources.is_own(namespace.get("__name__", ""), file)
        return Path(str(file)) if is_own and Path(str(file)).is_file() else None

    def _is_own_class(self, kind: type) -> bool:
        if kind.__module__ == "__main__":
            return True
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            return False
        namespace = _namespace_of(kind)
        return not namespace or self._own_file(namespace) is not None


def _namespace_of(value: Any) -> Mapping[str, Any]:
    """Returns the globals of the module that a function or a class says it belongs to, which may not be imported."""
    module = getattr(value, "__module__", "")
    functions = vars(value).values() if isinstance(value, type) else [value]
    for function in filter(inspect.isfunction, functions):
        if function.__globals__.get("__name__") == module:
            return function.__globals__
    return vars(sys.modules[module]) if module in sys.modules else {}


def _attributes_of(value: object) -> dict[str, Any]:
    """Returns those in an object's dict or slots, but for what its cached properties have stored."""
    members = {name: each for kind in type(value).__mro__ for name, each in vars(kind).items()}
    slots = [
        name
        for name, each in members.items()
        if isinstance(each, MemberDescriptorType) and name[:2] != "__"
    ]
    attributes = {name: getattr(value, name, None) for name in slots} | getattr(
        value, "__dict__", {}
    )
    cached = {name for name, each in members.items() if isinstance(each, functools.cached_property)}
    return {name: each for name, each in attributes.items() if name not in cached}


def _methods_of(kind: type) -> list[CodeType]:
    return _codes(member for each in kind.__mro__ for member in vars(each).values())


def _codes(values: Iterable[object]) -> list[CodeType]:
    return [each.__code__ for each in values if inspect.isfunction(each)]
