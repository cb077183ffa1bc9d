"""A row's tests of a program, each split into what goes into the sandbox and what is expected to come out."""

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
from tinsmith.envs.builtin.code.runner_script import REACHED, REPORT

_DECODERS: dict[str, Any] = {"dict": dict, "tuple": tuple, "frozenset": frozenset, "bytes": bytes}
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_RUNS_A_RUNNER = re.compile(r"if __name__ == .*\b(pytest|unittest)\.main\(", re.DOTALL)


@dataclass(frozen=True)
class Printed:
    """The program reads `stdin`, and should print `expected`."""

    stdin: str
    expected: str

    def request(self) -> dict[str, Any]:
        return {"stdin": self.stdin}

    def passed(self, stdout: str) -> bool:
        lines, expected = stdout.strip().split("\n"), self.expected.strip().split("\n")
        return len(lines) == len(expected) and all(map(_same_line, lines, expected))


@dataclass(frozen=True)
class Returned:
    """The harness should get to its end, where it prints `token`, and report each of the `expected` values."""

    asked: Mapping[str, Any]
    expected: list[Any]
    names: Collection[str]  # those that the program may have to define
    may_be_wrapped: bool = False  # APPS has some of its expected values in a list of one
    token: str = field(default_factory=secrets.token_hex)

    def request(self) -> dict[str, Any]:
        return {**self.asked, "token": self.token}

    def passed(self, stdout: str) -> bool:
        try:
            token, results = json.loads(stdout, object_hook=_decoded)
            complete = token == self.token and {index for index, _ in results} == set(
                range(len(self.expected))
            )
            return complete and all(
                self._is_expected(value, self.expected[index]) for index, value in results
            )
        except (
            ValueError,
            TypeError,
            LookupError,
            OverflowError,
            RecursionError,
        ):  # the program can print anything
            return False

    def _is_expected(self, value: Any, expected: Any) -> bool:
        return bool(value == expected or (self.may_be_wrapped and [value] == expected))


def read_tests(
    truth: Any, setup: str = "", entry_point: str | None = None
) -> list[Printed] | list[Returned]:
    """Raises `ValueError` for tests that cannot be run, or that a program which does nothing would pass.

    `setup` runs between the program and its asserts. A `check` that nothing calls is called with `entry_point`.
    """
    if isinstance(truth, str):
        truth = _parsed(truth)
    if isinstance(truth, list) and truth and all(isinstance(test, str) for test in truth):
        truth = "\n".join(truth)
    if isinstance(truth, str):
        return [_asserts(f"{setup}\n{truth}" if setup else truth, entry_point)]
    if setup.strip():
        raise ValueError("set-up code goes only with assert statements")
    if isinstance(truth, Mapping) and "inputs" in truth:
        return _paired(truth)
    if not (isinstance(truth, list) and truth and all(isinstance(test, Mapping) for test in truth)):
        raise ValueError(
            f"they should be assert statements, or a list of inputs and outputs, not {truth!r:.80}"
        )
    cases = [(_text(test, "input"), _text(test, "output")) for test in truth]
    if truth[0].get("testtype") == "functional":
        metadata = truth[0].get("metadata")
        metadata = json.loads(metadata) if isinstance(metadata, str) else metadata
        if not (
            isinstance(metadata, Mapping) and isinstance(function := metadata.get("func_name"), str)
        ):
            raise ValueError("a functional test needs the function's name as metadata.func_name")
        return [_call(function, *case) for case in cases]
    return _printed(cases)


def read_lines(given: Any, column: str) -> str:
    """Returns the code in a column that has it as text, or as a list of lines."""
    lines = _parsed(given) if isinstance(given, str) and given.lstrip().startswith("[") else given
    return _text({column: lines}, column)


def _paired(tests: Mapping[str, Any]) -> list[Printed] | list[Returned]:
    """Reads the form of APPS, TACO and verl: `inputs`, `outputs` and, for calls, `fn_name`."""
    inputs = tests["inputs"]
    outputs = tests.get("outputs")
    if not (
        isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs) > 0
    ):
        raise ValueError("inputs and outputs should be lists of one length, and not empty")
    pairs = [
        {"input": given, "output": output} for given, output in zip(inputs, outputs, strict=True)
    ]
    function = tests.get("fn_name")
    if not function:
        return _printed([(_text(pair, "input"), _text(pair, "output")) for pair in pairs])
    return [
        Returned(
            {"function": function, "arguments": pair["input"]},
            [pair["output"]],
            (function, "Solution"),
            True,
        )
        if isinstance(pair["input"], list)
        else _call(function, _text(pair, "input"), _text(pair, "output"))
        for pair in pairs
    ]


def _printed(cases: list[tuple[str, str]]) -> list[Printed]:
    if not any(output.strip() for _, output in cases):
        raise ValueError("none expects any output, so a program that does nothing would pass")
    return [Printed(*case) for case in cases]


def _parsed(text: str) -> Any:
    """A cell has a list as JSON or, when pandas wrote it, as a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def _text(test: Mapping[str, Any], key: str) -> str:
    given = test.get(key)
    if isinstance(given, list) and all(isinstance(line, str) for line in given):
        return "\n".join(given)
    if not isinstance(given, str):
        raise ValueError(f"each needs text as its {key}, not {given!r:.80}")
    return given


def _call(function: str, lines: str, output: str) -> Returned:
    try:
        arguments = [json.loads(line) for line in lines.split("\n") if line.strip()]
        expected = json.loads(output) if output else ""
        return Returned(
            {"function": function, "arguments": arguments}, [expected], (function, "Solution")
        )
    except json.JSONDecodeError as error:
        raise ValueError(
            f"a functional test's arguments and output should be JSON, not {error.doc!r:.80}"
        ) from None


def _asserts(source: str, entry_point: str | None) -> Returned:
    """Turns `assert EXPRESSION == LITERAL` into a report of the expression, where it is sure to be reached."""
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ValueError(
            f"they are neither JSON nor Python: line {error.lineno}: {error.msg}"
        ) from None
    if not any(isinstance(node, ast.Assert) for node in ast.walk(tree)):
        raise ValueError(f"they have no assert statement: {source!r:.80}")
    tree.body = [
        each
        for each in tree.body
        if not (isinstance(each, ast.If) and _RUNS_A_RUNNER.match(ast.unparse(each)))
    ]
    if entry_point and _is_uncalled("check", tree):
        tree.body += _call_of_check(entry_point)
    names = unbound_names(tree)
    uncalled = _uncalled_tests(tree)
    tree.body += [ast.Expr(ast.Call(ast.Name(name), [], [])) for name in uncalled]
    expected: list[Any] = []
    defined = {each.name: each.body for each in tree.body if isinstance(each, ast.FunctionDef)}
    checks = [body for name, body in defined.items() if name in ("check", *uncalled)]
    for body in (tree.body, *checks):
        for place, statement in enumerate(body):
            match statement:
                case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
                    for expression, literal in ((left, right), (right, left)):
                        with contextlib.suppress(ValueError, TypeError):  # not a literal
                            expected.append(ast.literal_eval(literal))
                            arguments = [ast.Constant(len(expected) - 1), expression]
                            body[place] = ast.Expr(ast.Call(ast.Name(REPORT), arguments, []))
                            break
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            node.test = ast.BoolOp(ast.Or(), [ast.Call(ast.Name(REACHED), [], []), node.test])
    return Returned({"asserts": ast.unparse(tree)}, expected, names)


def _is_uncalled(name: str, tree: ast.Module) -> bool:
    is_defined = any(isinstance(each, ast.FunctionDef) and each.name == name for each in tree.body)
    return is_defined and not any(
        isinstance(node, ast.Name) and node.id == name for node in ast.walk(tree)
    )


def _call_of_check(entry_point: str) -> list[ast.stmt]:
    try:
        return ast.parse(f"check({entry_point})").body
    except SyntaxError:
        raise ValueError(f"entry_point should name a function, not {entry_point!r:.80}") from None


def _uncalled_tests(tree: ast.Module) -> list[str]:
    """The functions that are left for pytest to call. Any other check that nothing calls is refused."""
    used, names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, []
    for each in tree.body:
        if not isinstance(each, _DEFINITIONS) or each.name in used:
            continue
        is_plain = isinstance(each, ast.FunctionDef) and not (
            each.decorator_list or ast.unparse(each.args)
        )
        if is_plain and each.name.startswith("test"):
            names.append(each.name)
        elif any(map(_is_test, ast.walk(each))):
            raise ValueError(
                f"nothing calls {each.name}. End them with a call, such as check(solve). "
                "Only a test_ function with no arguments or decorators needs none"
            )
    return list(dict.fromkeys(names))


def _is_test(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert) or (
        isinstance(node, _DEFINITIONS) and node.name.startswith("test")
    )


def _decoded(tagged: dict[str, Any]) -> Any:
    ((kind, items),) = tagged.items()
    if not isinstance(items, list):
        raise TypeError(kind)
    return complex(*items) if kind == "complex" else _DECODERS[kind](items)


def _same_line(line: str, expected: str) -> bool:
    """Lines of numbers are compared by exact value, so 0.50 is 0.5."""
    if line.strip() == expected.strip():
        return True
    try:
        return list(map(_number, line.split())) == list(map(_number, expected.split()))
    except decimal.InvalidOperation:
        return False


def _number(word: str) -> decimal.Decimal | str:
    """Digits with a leading zero, such as a string of bits, stay text."""
    return word if re.match(r"[-+]?0\d", word) else decimal.Decimal(word)
