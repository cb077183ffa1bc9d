"""Parses a row's tests into cases.

A case has a request for `runner_script`, which goes into the sandbox, and an expected result,
which stays outside.
"""

import ast
import contextlib
import decimal
import json
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.envs.builtin.code.extraction import unbound_names
from tinsmith.envs.builtin.code.runner_script import DEFINITIONS, REACHED, REPORT

_DECODERS: dict[str, Any] = {"dict": dict, "tuple": tuple, "frozenset": frozenset, "bytes": bytes}
_STARTS_TEST_RUNNER = re.compile(r"if __name__ == .*\b(pytest|unittest)\.main\(", re.DOTALL)


@dataclass(frozen=True)
class StdioCase:
    """A test in which the program reads `stdin`, and should print `expected`."""

    stdin: str
    expected: str

    def request(self) -> dict[str, Any]:
        return {"stdin": self.stdin}

    def passed(self, stdout: str) -> bool:
        lines = stdout.strip().split("\n")
        expected_lines = self.expected.strip().split("\n")
        return len(lines) == len(expected_lines) and all(map(_same_line, lines, expected_lines))


@dataclass(frozen=True)
class FunctionCase:
    """A test that calls the program's functions, directly or through asserts.

    The runner should get to its end, where it prints `token` and each of the `expected` values.
    """

    action: Mapping[str, Any]  # `function` and `arguments`, or `asserts`
    expected: list[Any]
    names: Collection[str]  # what the program may have to define
    may_be_wrapped: bool = False  # APPS has some of its expected values in a list of one.
    token: str = field(default_factory=secrets.token_hex)

    def request(self) -> dict[str, Any]:
        return {**self.action, "token": self.token}

    def passed(self, stdout: str) -> bool:
        try:
            token, results = json.loads(stdout, object_hook=_decode)
            reported = {index for index, _ in results}
            if token != self.token or reported != set(range(len(self.expected))):
                return False
            return all(self._matches(value, self.expected[index]) for index, value in results)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            return False  # The program can print anything.

    def _matches(self, value: Any, expected: Any) -> bool:
        return bool(value == expected or (self.may_be_wrapped and [value] == expected))


def parse_cases(
    tests: Any, setup: str = "", entry_point: str | None = None
) -> list[StdioCase] | list[FunctionCase]:
    """Returns the cases of tests in any of the supported forms.

    `setup` runs between the program and its asserts. A function `check` that nothing calls is
    called with `entry_point`. Raises `ValueError` for tests that cannot be run, or that a program
    which does nothing would pass.
    """
    if isinstance(tests, str):
        tests = _parse_cell(tests)
    if _is_list_of(tests, str):
        tests = "\n".join(tests)
    if isinstance(tests, str):
        return [_asserts_case(f"{setup}\n{tests}" if setup else tests, entry_point)]
    if setup.strip():
        raise ValueError("set-up code goes only with assert statements")
    if isinstance(tests, Mapping) and "inputs" in tests:
        return _parse_apps_tests(tests)
    if not _is_list_of(tests, Mapping):
        raise ValueError(
            f"they should be assert statements, or a list of inputs and outputs, not {tests!r:.80}"
        )
    pairs = [_text_pair(test.get("input"), test.get("output")) for test in tests]
    if tests[0].get("testtype") != "functional":
        return _stdio_cases(pairs)
    function = _function_name(tests[0].get("metadata"))
    return [_json_call_case(function, *pair) for pair in pairs]


def parse_code_column(value: Any, column: str) -> str:
    """Returns the code in a column that has it as text, or as a list of lines."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_cell(value)
    return _as_text(value, column)


def _is_list_of(value: Any, item_type: type) -> bool:
    """Returns whether the value is a list of such items, and not empty."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(item, item_type) for item in value)


def _parse_cell(text: str) -> Any:
    """Parses a cell as JSON or, since pandas writes those, a Python literal. Other text stays."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def _as_text(value: Any, key: str) -> str:
    """Returns text, or a list of lines joined. `key` names the value in the error."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    if not isinstance(value, str):
        raise ValueError(f"each needs text as its {key}, not {value!r:.80}")
    return value


def _text_pair(test_input: Any, test_output: Any) -> tuple[str, str]:
    return _as_text(test_input, "input"), _as_text(test_output, "output")


def _function_name(metadata: Any) -> str:
    if isinstance(metadata, str):
        metadata = json.loads(metadata)
    name = metadata.get("func_name") if isinstance(metadata, Mapping) else None
    if not isinstance(name, str):
        raise ValueError("a functional test needs the function's name as metadata.func_name")
    return name


def _parse_apps_tests(tests: Mapping[str, Any]) -> list[StdioCase] | list[FunctionCase]:
    """Parses the form of APPS, TACO and verl: `inputs`, `outputs` and, for calls, `fn_name`."""
    inputs = tests["inputs"]
    outputs = tests.get("outputs")
    are_lists = isinstance(inputs, list) and isinstance(outputs, list)
    if not (are_lists and outputs and len(inputs) == len(outputs)):
        raise ValueError("inputs and outputs should be lists of one length, and not empty")
    function = tests.get("fn_name")
    if not function:
        return _stdio_cases(list(map(_text_pair, inputs, outputs)))
    cases = []
    for arguments, output in zip(inputs, outputs, strict=True):
        if isinstance(arguments, list):
            cases.append(_call_case(function, arguments, output, may_be_wrapped=True))
        else:
            cases.append(_json_call_case(function, *_text_pair(arguments, output)))
    return cases


def _stdio_cases(pairs: list[tuple[str, str]]) -> list[StdioCase]:
    if not any(output.strip() for _, output in pairs):
        raise ValueError("none expects any output, so a program that does nothing would pass")
    return [StdioCase(stdin, expected) for stdin, expected in pairs]


def _call_case(
    function: str, arguments: list[Any], expected: Any, *, may_be_wrapped: bool = False
) -> FunctionCase:
    action = {"function": function, "arguments": arguments}
    return FunctionCase(action, [expected], (function, "Solution"), may_be_wrapped)


def _json_call_case(function: str, argument_lines: str, output: str) -> FunctionCase:
    """Returns a call whose arguments are JSON, one on each line, as is its output."""
    try:
        arguments = [json.loads(line) for line in argument_lines.split("\n") if line.strip()]
        expected = json.loads(output) if output else ""
    except json.JSONDecodeError as error:
        raise ValueError(
            f"a functional test's arguments and output should be JSON, not {error.doc!r:.80}"
        ) from None
    return _call_case(function, arguments, expected)


def _asserts_case(source: str, entry_point: str | None) -> FunctionCase:
    """Returns one case for all the asserts in the source, rewritten to keep literals outside."""
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ValueError(
            f"they are neither JSON nor Python: line {error.lineno}: {error.msg}"
        ) from None
    if not any(isinstance(node, ast.Assert) for node in ast.walk(tree)):
        raise ValueError(f"they have no assert statement: {source!r:.80}")
    tree.body = [statement for statement in tree.body if not _starts_test_runner(statement)]
    if entry_point and _is_uncalled("check", tree):
        tree.body += _call_of_check(entry_point)
    names = unbound_names(tree)
    test_functions = _uncalled_test_functions(tree)
    tree.body += [ast.Expr(_call_node(name)) for name in test_functions]

    # Only the asserts that are sure to run can be required to report.
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    expected: list[Any] = []
    _extract_literals(tree.body, expected)
    for name, function in functions.items():
        if name == "check" or name in test_functions:
            _extract_literals(function.body, expected)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            node.test = ast.BoolOp(ast.Or(), [_call_node(REACHED), node.test])
    return FunctionCase({"asserts": ast.unparse(tree)}, expected, names)


def _extract_literals(body: list[ast.stmt], expected: list[Any]) -> None:
    """Replaces each `assert EXPRESSION == LITERAL`, or its reverse, by a report of the expression.

    The literal is appended to `expected`, and the report carries its index there.
    """
    for position, statement in enumerate(body):
        match statement:
            case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
                sides = ((left, right), (right, left))
            case _:
                continue
        for expression, literal in sides:
            try:
                value = ast.literal_eval(literal)
            except (ValueError, TypeError):
                continue
            body[position] = ast.Expr(_call_node(REPORT, ast.Constant(len(expected)), expression))
            expected.append(value)
            break


def _call_node(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function), list(arguments), [])


def _starts_test_runner(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and bool(_STARTS_TEST_RUNNER.match(ast.unparse(statement)))


def _used_names(tree: ast.Module) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _is_uncalled(name: str, tree: ast.Module) -> bool:
    is_defined = any(isinstance(node, ast.FunctionDef) and node.name == name for node in tree.body)
    return is_defined and name not in _used_names(tree)


def _call_of_check(entry_point: str) -> list[ast.stmt]:
    try:
        return ast.parse(f"check({entry_point})").body
    except SyntaxError:
        raise ValueError(f"entry_point should name a function, not {entry_point!r:.80}") from None


def _uncalled_test_functions(tree: ast.Module) -> list[str]:
    """Returns the `test*` functions that are left for pytest to call.

    Raises `ValueError` for any other definition that has tests and that nothing calls.
    """
    used = _used_names(tree)
    names = []
    for statement in tree.body:
        if not isinstance(statement, DEFINITIONS) or statement.name in used:
            continue
        if _is_plain_function(statement) and statement.name.startswith("test"):
            names.append(statement.name)
        elif any(map(_is_test, ast.walk(statement))):
            raise ValueError(
                f"nothing calls {statement.name}. End them with a call, such as check(solve). "
                "Only a test_ function with no arguments or decorators needs none"
            )
    return list(dict.fromkeys(names))


def _is_plain_function(statement: ast.stmt) -> bool:
    """Returns whether this defines a sync function with no arguments and no decorators."""
    if not isinstance(statement, ast.FunctionDef):
        return False
    return not statement.decorator_list and not ast.unparse(statement.args)


def _is_test(node: ast.AST) -> bool:
    if isinstance(node, DEFINITIONS):
        return node.name.startswith("test")
    return isinstance(node, ast.Assert)


def _decode(encoded: dict[str, Any]) -> Any:
    """Reverses `runner_script.encode` for one JSON object, whose only key names a type."""
    ((type_name, items),) = encoded.items()
    if not isinstance(items, list):
        raise TypeError(type_name)
    return complex(*items) if type_name == "complex" else _DECODERS[type_name](items)


def _same_line(line: str, expected: str) -> bool:
    """Returns whether two lines agree. Numbers are compared by exact value, so 0.50 is 0.5."""
    if line.strip() == expected.strip():
        return True
    try:
        return _numbers(line) == _numbers(expected)
    except decimal.InvalidOperation:
        return False


def _numbers(line: str) -> list[decimal.Decimal | str]:
    """Parses each word as a number. Digits with a leading zero, such as bits, stay text."""
    return [word if re.match(r"[-+]?0\d", word) else decimal.Decimal(word) for word in line.split()]
