"""The script that runs a model's program inside the sandbox, for one test case.

Its input is a JSON request: `program`, and one of `stdin`, `function` with `arguments`, or
`asserts`. For the last two it prints the request's `token` and the values that the program gave.
It is never told the expected result.
"""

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

STARTED = "the program starts here\n"  # goes to standard error
# Rewritten asserts call the functions of these names.
REPORT = "__report__"  # takes the index and the value of an expression that is compared outside
REACHED = "__reached__"  # notes that an assert which stays in the sandbox has run

# Contest sites import these modules for a solution, and solutions count on it.
IMPORTED_MODULES = (
    "bisect collections copy datetime functools heapq io itertools math operator os random re "
    "string sys"
)
STAR_IMPORTED_MODULES = (
    "math collections itertools functools heapq bisect typing operator copy string random"
)
ALIASES = {"np": "numpy", "pd": "pandas"}
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def create_module(program: str, name: str) -> types.ModuleType:
    """Returns a module for the program, with the names that a contest site would import."""
    module = sys.modules[name] = types.ModuleType(name)
    namespace = {each: importlib.import_module(each) for each in IMPORTED_MODULES.split()}
    words = set(re.findall(r"\w+", program))
    for library in map(importlib.import_module, STAR_IMPORTED_MODULES.split()):
        exported = getattr(library, "__all__", vars(library))
        for word in words - namespace.keys() - vars(builtins).keys():
            if not word.startswith("_") and word in exported:
                namespace[word] = getattr(library, word)
    vars(module).update(namespace)
    return module


def replace_stdin(text: str) -> None:
    """Makes a file of the text the standard input. Fast solutions ask their input for its size."""
    with tempfile.TemporaryFile() as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        os.dup2(file.fileno(), 0)
    stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]


def encode(value: Any) -> Any:
    """Returns the value as JSON data that keeps apart the types which `==` tells apart.

    Only data leaves the sandbox, so an object cannot bring an `__eq__` of its own.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {"dict": encode([list(pair) for pair in value.items()])}
    if isinstance(value, tuple):
        return {"tuple": encode(list(value))}
    if isinstance(value, set | frozenset):
        return {"frozenset": encode(list(value))}
    if isinstance(value, bytes | bytearray):
        return {"bytes": encode(list(value))}
    if isinstance(value, numbers.Number) and not hasattr(value, "tolist"):
        number = complex(value)  # type: ignore[call-overload]
        return {"complex": [number.real, number.imag]}
    return encode(value.tolist())  # NumPy has this method. Anything else fails the test.


def run_definitions(program: str, module: types.ModuleType) -> None:
    """Runs a program for what it defines.

    A usage example after the last definition may fail, or start a test runner that exits.
    """
    statements = ast.parse(program, "solution.py").body
    names_by_index = {
        index: statement.name
        for index, statement in enumerate(statements)
        if isinstance(statement, DEFINITIONS)
    }
    end = max(names_by_index, default=-1) + 1
    definitions = ast.Module(statements[:end], [])
    rest = ast.Module(statements[end:], [])
    used_by_rest = {node.id for node in ast.walk(rest) if isinstance(node, ast.Name)}
    ignored_errors: list[type[BaseException]] = []
    if not used_by_rest.isdisjoint(names_by_index.values()):
        ignored_errors.append(Exception)
    if not used_by_rest.isdisjoint(["unittest", "pytest"]):
        ignored_errors.append(SystemExit)
    with contextlib.suppress(EOFError):  # The program may ask for input, and there is none.
        exec(compile(definitions, "solution.py", "exec"), vars(module))
        with contextlib.suppress(*ignored_errors):
            exec(compile(rest, "solution.py", "exec"), vars(module))


def call_function(module: types.ModuleType, name: str, arguments: list[Any]) -> list[Any]:
    """Calls the function, or that method of `Solution`. Returns one `[index, value]` in a list."""
    owner = module.Solution() if hasattr(module, "Solution") else module
    value = getattr(owner, name)(*arguments)
    if isinstance(value, tuple):  # The expected value comes from JSON, which has no tuples.
        value = list(value)
    return [[0, encode(value)]]


def run_asserts(module: types.ModuleType, asserts: str) -> list[Any]:
    """Runs the rewritten asserts, and returns each `[index, value]` that they report."""
    results = []
    reached: set[bool] = set()
    namespace = vars(module)
    namespace["__name__"] = "__main__"
    namespace[REPORT] = lambda index, value: results.append([index, encode(value)])
    namespace[REACHED] = lambda: reached.add(True)
    exec(compile(asserts, "tests.py", "exec"), namespace)
    if not (results or reached):
        sys.exit("no assert ran")
    return results


def main() -> None:
    """Runs the request on standard input."""
    request = json.load(sys.stdin)
    program = request["program"]
    is_script = "stdin" in request
    module = create_module(program, "__main__" if is_script else "solution")
    replace_stdin(request.get("stdin", ""))
    sys.set_int_max_str_digits(0)
    os.write(2, STARTED.encode())

    for alias, library in ALIASES.items():
        if re.search(rf"\b{alias}\.", program) and importlib.util.find_spec(library):
            setattr(module, alias, importlib.import_module(library))
    if is_script:
        exec(compile(program, "solution.py", "exec"), vars(module))
        return

    # The report keeps the real standard output, and what the program prints is dropped.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    run_definitions(program, module)
    if "function" in request:
        results = call_function(module, request["function"], request["arguments"])
    else:
        results = run_asserts(module, request["asserts"])
    json.dump([request["token"], results], report)
    report.close()
    os._exit(0)


if __name__ == "__main__":
    main()
