"""Reads a programming problem from a row, also in the layouts of HumanEval, MBPP and APPS."""

import ast
import re
from typing import Any

from tinsmith.core.rows import Row, is_blank
from tinsmith.envs.base import ground_truth, message_text, row_error
from tinsmith.envs.builtin.code.cases import Printed, Returned, read_lines, read_tests
from tinsmith.envs.builtin.code.extraction import LANGUAGES, parsed
from tinsmith.envs.parsing.markup import last_code_block

_TEST_COLUMNS = ("test", "test_list", "input_output")  # for a row with no answer
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_ENTRY_POINT = "entry_point"


def columns_read(row: Row) -> tuple[str, ...]:
    tests = _test_column(row)
    return (*([tests] if tests else []), *_SETUP_COLUMNS, _ENTRY_POINT)


def tests_of(row: Row) -> list[Printed] | list[Returned]:
    column = _test_column(row)
    truth = row.extras[column] if column else ground_truth(row)
    try:
        setup = [
            read_lines(row.extras[name], name)
            for name in _SETUP_COLUMNS
            if not is_blank(row.extras.get(name))
        ]
        return read_tests(truth, "\n".join(setup), _entry_point(row))
    except ValueError as error:
        raise row_error(row, f"its tests cannot be used: {error}") from None


def stub_of(row: Row) -> str:
    """Returns the code with which the prompt begins the function that the row names as its entry point, if any."""
    name = _entry_point(row)
    if name is None:
        return ""
    question = message_text(row.prompt[-1])
    for source in (question, last_code_block(question, *LANGUAGES) or ""):
        for stub in (
            source.rstrip(),
            f"{source.rstrip()}\n    pass",
        ):  # it may end at the signature
            tree = parsed(stub)
            last = tree.body[-1] if tree and tree.body else None
            if isinstance(last, ast.FunctionDef) and last.name == name:
                return stub
    return ""


def unnamed_call(row: Row) -> str | None:
    """Returns a call from MBPP's tests if the prompt does not name its function, which no model could guess."""
    if _test_column(row) != "test_list":
        return None
    tree = parsed(read_lines(row.extras["test_list"], "test_list"))
    words = set(re.findall(r"\w+(?=\(|`)|\w+_\w+", "\n".join(map(message_text, row.prompt))))
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Call(func=ast.Name(id=name), args=arguments) if not _wraps_a_call(
                name, arguments
            ):
                return None if name in words else ast.unparse(node)
    return None


def _wraps_a_call(name: str, arguments: list[ast.expr]) -> bool:
    """Says whether this only converts a result for a comparison, as in `set(f(1))`."""
    is_conversion = name in (
        "set",
        "list",
        "tuple",
        "sorted",
        "abs",
        "round",
        "len",
        "str",
        "int",
        "float",
    )
    return is_conversion and any(
        isinstance(node, ast.Call) for each in arguments for node in ast.walk(each)
    )


def _test_column(row: Row) -> str | None:
    if row.answer is not None:
        return None
    # MBPP+ has both of the first two, and its `test` is the fuller.
    return next((name for name in _TEST_COLUMNS if not is_blank(row.extras.get(name))), None)


def _entry_point(row: Row) -> str | None:
    name: Any = row.extras.get(_ENTRY_POINT)
    return None if is_blank(name) else str(name).strip()
