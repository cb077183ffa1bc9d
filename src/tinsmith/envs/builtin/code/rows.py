"""Reads a programming problem from a row, also in the layouts of HumanEval, MBPP and APPS."""

import ast
import re
from typing import Any

from tinsmith.core.rows import Row, is_blank
from tinsmith.envs.base import ground_truth, message_text, prompt_text, row_error
from tinsmith.envs.builtin.code.cases import FunctionCase, StdioCase, parse_cases, parse_code_column
from tinsmith.envs.builtin.code.extraction import LANGUAGES, try_parse
from tinsmith.envs.parsing.markup import last_code_block

# A row with no answer has its tests in the first of these. MBPP+ has both of the first two, and its
# `test` is the fuller.
_TEST_COLUMNS = ("test", "test_list", "input_output")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_ENTRY_POINT_COLUMN = "entry_point"
_CONVERSIONS = ("set", "list", "tuple", "sorted", "abs", "round", "len", "str", "int", "float")


def columns_read(row: Row) -> tuple[str, ...]:
    """Returns the columns that this module reads beside the row's prompt and answer."""
    columns = (*_SETUP_COLUMNS, _ENTRY_POINT_COLUMN)
    test_column = _test_column(row)
    return (test_column, *columns) if test_column else columns


def read_cases(row: Row) -> list[StdioCase] | list[FunctionCase]:
    """Returns the row's test cases, and raises `UserError` if they cannot be used."""
    column = _test_column(row)
    tests = row.extras[column] if column else ground_truth(row)
    try:
        setup = [
            parse_code_column(row.extras[name], name)
            for name in _SETUP_COLUMNS
            if not is_blank(row.extras.get(name))
        ]
        return parse_cases(tests, "\n".join(setup), _entry_point(row))
    except ValueError as error:
        raise row_error(row, f"its tests cannot be used: {error}") from None


def function_stub(row: Row) -> str:
    """Returns the code with which the prompt begins the row's entry point, or "" if it has none."""
    name = _entry_point(row)
    if name is None:
        return ""
    question = message_text(row.prompt[-1])
    for source in (question, last_code_block(question, *LANGUAGES) or ""):
        # The code may end at the signature, and then needs a body to parse.
        for stub in (source.rstrip(), f"{source.rstrip()}\n    pass"):
            tree = try_parse(stub)
            last = tree.body[-1] if tree and tree.body else None
            if isinstance(last, ast.FunctionDef) and last.name == name:
                return stub
    return ""


def example_call(row: Row) -> str | None:
    """Returns a call from MBPP's tests if the prompt does not name the function to write.

    No model could guess that name.
    """
    if _test_column(row) != "test_list":
        return None
    tree = try_parse(parse_code_column(row.extras["test_list"], "test_list"))
    if tree is None:
        return None
    names_in_prompt = re.findall(r"\w+(?=\(|`)|\w+_\w+", prompt_text(row.prompt))
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id=name)) if not _converts_a_result(name, node.args):
                return None if name in names_in_prompt else ast.unparse(node)
    return None


def _converts_a_result(function: str, arguments: list[ast.expr]) -> bool:
    """Returns whether a call only converts another's result for a comparison, as `set(f(1))`."""
    nodes = (node for argument in arguments for node in ast.walk(argument))
    return function in _CONVERSIONS and any(isinstance(node, ast.Call) for node in nodes)


def _test_column(row: Row) -> str | None:
    if row.answer is not None:
        return None
    return next((name for name in _TEST_COLUMNS if not is_blank(row.extras.get(name))), None)


def _entry_point(row: Row) -> str | None:
    name: Any = row.extras.get(_ENTRY_POINT_COLUMN)
    return None if is_blank(name) else str(name).strip()
