"""Digests a function, a class or a callable object by all that decides what it does.

An object that a file defines under its own name is known by its source. Any other, such as a
lambda, a closure or a notebook's function, is known by its bytecode and the values it has captured.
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
from tinsmith.trainer.resume.bytecode import DottedName, SideEffects
from tinsmith.trainer.resume.dependencies import DependencyCollector

_SCALAR_TYPES = (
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
_CONTAINER_TYPES = (tuple, frozenset, list, set, dict)
# The standard library's classes whose attributes are all settings.
_RECORD_TYPES = (SimpleNamespace, string.Template)
_CONSTRUCTORS = ("__init__", "__post_init__")
_MAX_DEPTH = 40


class ObjectDigester:
    """Digests live objects, and adds to `dependencies` the source code that they depend on.

    `side_effects` names the variables that are known to be state, and not settings. It grows by
    those of each function that is digested.
    """

    def __init__(self, dependencies: DependencyCollector, side_effects: SideEffects) -> None:
        self.has_bytecode = False  # Whether a digest depends on the version of Python.
        self.side_effects = side_effects
        self._dependencies = dependencies
        self._digests: dict[tuple[int, bool], str] = {}  # By an object's id, and `is_state`.
        self._objects: list[object] = []  # These are kept alive, so that no id is used again.
        self._depth = 0

    def digest(self, value: Any, *, is_state: bool = False) -> str:
        """Returns a text that changes whenever the value's behaviour does.

        `is_state` says that the code changes the value as it runs. The contents of its lists, sets
        and dicts are then left out, other than functions.
        """
        if isinstance(value, _SCALAR_TYPES):
            return ascii(value)
        key = (id(value), is_state)
        if key not in self._digests:
            self._objects.append(value)
            # The type's name stands for a value that contains itself, or that lies too deep.
            self._digests[key] = type(value).__name__
            if self._depth < _MAX_DEPTH:
                self._depth += 1
                text = self._describe(value, is_state)
                self._depth -= 1
                self._digests[key] = hashlib.sha256(text.encode()).hexdigest()
        return self._digests[key]

    def _describe(self, value: Any, is_state: bool) -> str:
        """Returns the text that the value's digest is a hash of."""
        if isinstance(value, _CONTAINER_TYPES):
            # A defaultdict grows when it is merely read.
            return self._describe_container(value, is_state or isinstance(value, defaultdict))
        if isinstance(value, np.ndarray | np.generic):
            if is_state or value.dtype.hasobject:
                return ""
            return hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, re.Pattern):
            return ascii((value.pattern, value.flags))
        if isinstance(value, functools.partial):
            return self._describe_partial(value)
        if isinstance(value, MethodType):
            return self.digest(value.__self__) + self.digest(value.__func__)
        if isinstance(value, staticmethod | classmethod):
            return self.digest(value.__func__)
        if isinstance(value, property):
            return self.digest(value.fget)
        if isinstance(value, ModuleType):
            return "" if self._dependencies.add_module(value.__name__) else value.__name__
        if self._add_definition(value):
            return str(value.__qualname__)
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, type):
            return self._describe_class(value)
        return self._describe_instance(value)

    def _describe_container(self, value: Any, is_state: bool) -> str:
        items = value.items() if isinstance(value, dict) else value
        if is_state and not isinstance(value, tuple | frozenset):
            items = filter(inspect.isfunction, value.values() if isinstance(value, dict) else value)
        digests = [self.digest(item, is_state=is_state) for item in items]
        is_unordered = isinstance(value, set | frozenset | dict)
        return ",".join(sorted(digests) if is_unordered else digests)

    def _describe_partial(self, partial: "functools.partial[Any]") -> str:
        codes = _code_objects([partial.func])
        # A positional argument goes by its parameter's name where that is known, or by a number.
        parameters = _positional_parameters(codes[0]) if codes else ()
        names = map(str, itertools.chain(parameters, itertools.count()))
        arguments = dict(zip(names, partial.args, strict=False)) | partial.keywords
        return self.digest(partial.func) + self._describe_variables(arguments, codes)

    def _add_definition(self, value: Any) -> bool:
        """Adds the value's source and returns True, if one `def` or `class` fully defines it."""
        is_wrapper = inspect.getattr_static(value, "__wrapped__", None) is not None
        if not (is_wrapper or isinstance(value, FunctionType | type)):
            return False
        name = getattr(value, "__qualname__", "<unnamed>")
        namespace = _module_globals(value)
        file = self._user_file(namespace)
        is_local = "<" in name  # As in `<lambda>` and `<locals>`.
        if file is None or is_local or (is_wrapper and namespace.get(name) is not value):
            return False
        global_name = name.partition(".")[0]
        source = self._dependencies.open(file, _package_of(namespace))
        if not source.defines_once(global_name):
            return False
        self._dependencies.add_name(file, (global_name,))
        return True

    def _describe_function(self, function: FunctionType) -> str:
        code = function.__code__
        namespace = function.__globals__
        variables = _captured_variables(function)
        if not self._dependencies.is_user_code(namespace.get("__name__", ""), code.co_filename):
            # A library's function counts only by its name, and by any functions that it wraps.
            wrapped = list(filter(inspect.isfunction, variables.values()))
            return function.__name__ + self.digest(wrapped)
        self.has_bytecode = True
        self._dependencies.add_imports(code, _package_of(namespace))
        for name in bytecode.find_globals(code):
            has_source = self._add_global(namespace, name)
            if not has_source and name[0] in namespace:
                variables[name[0]] = namespace[name[0]]
        return self.digest(bytecode.disassemble(code)) + self._describe_variables(variables, [code])

    def _add_global(self, namespace: Mapping[str, Any], name: DottedName) -> bool:
        """Adds the source of a global name, and returns whether it has any."""
        file = self._user_file(namespace)
        if file:
            self._dependencies.open(file, _package_of(namespace))
            self._dependencies.add_name(file, name)
            return True
        value = namespace.get(name[0])
        if isinstance(value, ModuleType):
            return self._dependencies.add_module(value.__name__, name[1:])
        return False

    def _describe_class(self, cls: type) -> str:
        if not self._is_user_class(cls):
            return cls.__name__
        members = {
            name: member
            for name, member in vars(cls).items()
            if inspect.isfunction(member) or not name.startswith("__")
        }
        return self.digest(cls.__bases__) + self._describe_variables(members, _method_codes(cls))

    def _describe_instance(self, value: object) -> str:
        cls = type(value)
        if self._is_user_class(cls) or isinstance(value, _RECORD_TYPES):
            class_digest = self.digest(cls)
            return class_digest + self._describe_variables(_attributes(value), _method_codes(cls))
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
        return cls.__name__ + self.digest(wrapped)

    def _describe_variables(self, variables: Mapping[str, Any], codes: Iterable[CodeType]) -> str:
        """Describes the variables that some code uses, apart from the state that it changes."""
        after_construction = [code for code in codes if code.co_name not in _CONSTRUCTORS]
        self.side_effects |= bytecode.find_side_effects(after_construction)
        # Digesting one variable may find more side effects, which must not bear on the next.
        side_effects = self.side_effects
        entries = []
        for name in sorted(variables.keys() - side_effects.rebound):
            digest = self.digest(variables[name], is_state=name in side_effects.mutated)
            entries.append(f"{name}={digest}")
        return ",".join(entries)

    def _user_file(self, namespace: Mapping[str, Any]) -> Path | None:
        """Returns the file of the module with these globals, if it exists and is the user's."""
        file = namespace.get("__file__")
        if not file or not self._dependencies.is_user_code(namespace.get("__name__", ""), file):
            return None
        path = Path(str(file))
        return path if path.is_file() else None

    def _is_user_class(self, cls: type) -> bool:
        if cls.__module__ == "__main__":
            return True
        if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
            return False
        namespace = _module_globals(cls)
        return not namespace or self._user_file(namespace) is not None


def _captured_variables(function: FunctionType) -> dict[str, Any]:
    """Returns the function's default arguments and the variables of its closure, by name."""
    code = function.__code__
    parameters = _positional_parameters(code)
    defaults = function.__defaults__ or ()  # These belong to the last parameters.
    variables: dict[str, Any] = dict(zip(reversed(parameters), reversed(defaults), strict=False))
    variables |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    return variables


def _positional_parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount]


def _package_of(namespace: Mapping[str, Any]) -> str:
    return namespace.get("__package__") or ""


def _module_globals(value: Any) -> Mapping[str, Any]:
    """Returns the globals of the module that a function or a class says it belongs to.

    That module need not be in `sys.modules`, so the functions' own globals are tried first.
    """
    module = getattr(value, "__module__", "")
    members = vars(value).values() if isinstance(value, type) else [value]
    for function in filter(inspect.isfunction, members):
        if function.__globals__.get("__name__") == module:
            return function.__globals__
    return vars(sys.modules[module]) if module in sys.modules else {}


def _attributes(value: object) -> dict[str, Any]:
    """Returns what is in an object's slots and dict, apart from its cached properties' values."""
    members: dict[str, Any] = {}
    for cls in type(value).__mro__:
        members.update(vars(cls))
    attributes = {
        name: getattr(value, name, None)
        for name, member in members.items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    }
    attributes |= getattr(value, "__dict__", {})
    return {
        name: attribute
        for name, attribute in attributes.items()
        if not isinstance(members.get(name), functools.cached_property)
    }


def _method_codes(cls: type) -> list[CodeType]:
    return _code_objects(member for base in cls.__mro__ for member in vars(base).values())


def _code_objects(values: Iterable[object]) -> list[CodeType]:
    return [value.__code__ for value in values if inspect.isfunction(value)]
