"""A script that runs a model's program inside the sandbox, for one test. It is never told the expected result."""

import ast
import builtins
import contextlib
import importlib.util
import json
import numbers
import os
import re
import sys
import tempfile
import types
from typing import Any

STARTED = "the program starts here\n"
REPORT = "__report__"
REACHED = "__reached__"  # called by each assert that stays in the sandbox

# Contest sites import these for a solution, and solutions count on it.
MODULES = (
    "bisect collections copy datetime functools heapq io itertools math operator os random re "
    "string sys"
)
OPENED = "math collections itertools functools heapq bisect typing operator copy string random"
ALIASES = {"np": "numpy", "pd": "pandas"}
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def module_for(program: str, name: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    given = {each: importlib.import_module(each) for each in MODULES.split()}
    words = set(re.findall(r"\w+", program))
    for opened in map(importlib.import_module, OPENED.split()):
        for word in words - given.keys() - vars(builtins).keys():
            if not word.startswith("_") and word in getattr(opened, "__all__", vars(opened)):
                given[word] = getattr(opened, word)
    vars(module).update(given)
    return module


def encoded(value: Any) -> Any:
    """As JSON that keeps the types which `==` tells apart. An object cannot bring an `__eq__` of its own."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encoded(item) for item in value]
    if isinstance(value, dict):
        return {"dict": encoded([list(pair) for pair in value.items()])}
    for name, kind in (
        ("tuple", tuple),
        ("frozenset", set | frozenset),
        ("bytes", bytes | bytearray),
    ):
        if isinstance(value, kind):
            return {name: encoded(list(value))}
    if isinstance(value, numbers.Number) and not hasattr(value, "tolist"):
        number = complex(value)  # type: ignore[call-overload]
        return {"complex": [number.real, number.imag]}
    return encoded(value.tolist())  # NumPy's; anything else fails the test


def define(program: str, module: types.ModuleType) -> None:
    """Runs a program for its definitions. A usage example after the last of them may fail, or start a test runner."""
    statements = ast.parse(program, "solution.py").body
    names = {
        index: each.name for index, each in enumerate(statements) if isinstance(each, DEFINITIONS)
    }
    end = max(names, default=-1) + 1
    definitions = ast.Module(statements[:end], [])
    rest = ast.Module(statements[end:], [])
    used = {node.id for node in ast.walk(rest) if isinstance(node, ast.Name)}
    excused: list[type[BaseException]] = []
    if not used.isdisjoint(names.values()):
        excused.append(Exception)
    if not used.isdisjoint(["unittest", "pytest"]):
        excused.append(SystemExit)
    with contextlib.suppress(EOFError):  # there is no input to ask for
        exec(compile(definitions, "solution.py", "exec"), vars(module))
        with contextlib.suppress(*excused):
            exec(compile(rest, "solution.py", "exec"), vars(module))


def main() -> None:
    test = json.load(sys.stdin)
    program, is_script = test["program"], "stdin" in test
    module = module_for(program, "__main__" if is_script else "solution")
    with tempfile.TemporaryFile() as stdin:  # quick solutions ask their input for its size
        stdin.write(test.get("stdin", "").encode(errors="replace"))
        stdin.seek(0)
        os.dup2(stdin.fileno(), 0)
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.set_int_max_str_digits(0)
    os.write(2, STARTED.encode())

    for alias, library in ALIASES.items():
        if re.search(rf"\b{alias}\.", program) and importlib.util.find_spec(library):
            setattr(module, alias, importlib.import_module(library))
    if is_script:
        exec(compile(program, "solution.py", "exec"), vars(module))
        return

    report, results = os.fdopen(os.dup(1), "w"), []
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    define(program, module)
    if "function" in test:
        owner = module.Solution() if hasattr(module, "Solution") else module
        result = getattr(owner, test["function"])(*test["arguments"])
        results.append([0, encoded(list(result) if isinstance(result, tuple) else result)])
    else:
        added = {
            "__name__": "__main__",
            REPORT: lambda index, value: results.append([index, encoded(value)]),
        }
        reached: set[bool] = set()
        vars(module).update(added | {REACHED: lambda: reached.add(True)})
        exec(compile(test["asserts"], "tests.py", "exec"), vars(module))
        if not (results or reached):
            sys.exit("no assert ran")
    json.dump([test["token"], results], report)
    report.close()
    os._exit(0)


if __name__ == "__main__":
    main()
