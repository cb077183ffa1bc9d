"""Indexes a Python file by its global names, without running it."""

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from tinsmith.trainer.resume.bytecode import MUTATING_METHODS, Import

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class SourceFile:
    """One module's statements. `package` is where its relative imports start."""

    def __init__(self, file: Path, package: str) -> None:
        self.package = package
        tree = _parse(file)
        self.body = tree.body
        # For each global name: the statements that give it its value, each after the conditions that it is under.
        self.statements: defaultdict[str, list[ast.stmt]] = defaultdict(list)
        # For each imported name, or "*": the import that it comes from, cut down to that name.
        self.imports: defaultdict[str, list[Import]] = defaultdict(list)
        for statement, conditions in _simple_statements(tree.body, ()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(statement)
                continue
            for name in self._names_set_by(statement):
                self.statements[name] += [*conditions, statement]

    def defines_once(self, name: str) -> bool:
        """Says whether exactly one `def` or `class` has this name."""
        found = [
            each
            for each in self.statements.get(name, ())
            if isinstance(each, _DEFINITIONS) and each.name == name
        ]
        return len(found) == 1

    def _add_import(self, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                source = Import(statement.level, statement.module or "", (alias.name,))
                self.imports[alias.asname or alias.name].append(source)
            else:
                top = alias.name.partition(".")[0]
                self.imports[alias.asname or top].append(
                    Import(0, alias.name if alias.asname else top, ())
                )

    def _names_set_by(self, statement: ast.stmt) -> set[str]:
        if not isinstance(statement, _DEFINITIONS):
            return _names_changed(statement)
        names = {statement.name}
        for decorator in statement.decorator_list:  # which may enter the definition in a table
            called = decorator.func if isinstance(decorator, ast.Call) else decorator
            if isinstance(called, ast.Attribute) and called.attr in MUTATING_METHODS:
                names.add(_root_name(called))
            for definition in self.statements.get(_root_name(called), [])[:1]:
                names |= _names_changed(definition) & self.statements.keys()
        return names


def dump(node: Any) -> str:
    """Spells out a syntax tree, in the same way whatever its layout, its comments or the version of Python."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        return f"[{','.join(dump(each) for each in node if not _is_docstring(each))}]"
    if isinstance(node, ast.AST):
        fields = [f"{name}={dump(value)}" for name, value in ast.iter_fields(node) if value]
        return f"{type(node).__name__}({','.join(fields)})"
    return str(node)


def compiled(statement: ast.stmt) -> CodeType:
    module = ast.fix_missing_locations(ast.Module([statement], []))
    with warnings.catch_warnings(action="ignore"):
        return compile(module, "<statement>", "exec", dont_inherit=True)


def _parse(file: Path) -> ast.Module:
    """A file that cannot be parsed counts as empty. It fails with its own error if it is ever imported."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
            compile(tree, file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])
    return tree


def _simple_statements(
    body: Sequence[ast.stmt], conditions: tuple[ast.stmt, ...]
) -> Iterator[tuple[ast.stmt, tuple[ast.stmt, ...]]]:
    """Yields each statement that runs at the top level, with the heads of the blocks around it."""
    for statement in body:
        if is_main_guard(statement):
            assert isinstance(statement, ast.If)
            yield from _simple_statements(statement.body + statement.orelse, conditions)
        elif isinstance(statement, ast.If | ast.While):
            yield from _simple_statements(
                statement.body + statement.orelse, (*conditions, ast.Expr(statement.test))
            )
        elif isinstance(statement, ast.For):
            head = ast.Assign([statement.target], statement.iter)
            yield head, conditions
            yield from _simple_statements(statement.body + statement.orelse, (*conditions, head))
        elif isinstance(statement, ast.With):
            heads = [
                ast.Assign([each.optional_vars], each.context_expr)
                for each in statement.items
                if each.optional_vars
            ]
            yield from _simple_statements([*heads, *statement.body], conditions)
        elif isinstance(statement, ast.Try):
            handled = [each for handler in statement.handlers for each in handler.body]
            yield from _simple_statements(
                statement.body + handled + statement.orelse + statement.finalbody, conditions
            )
        else:
            yield statement, conditions


def _names_changed(statement: ast.stmt) -> set[str]:
    """Returns the names that the statement assigns to, or whose contents it changes."""
    nodes = list(ast.walk(statement))
    loop_variables = {
        part
        for node in nodes
        if isinstance(node, ast.comprehension)
        for part in ast.walk(node.target)
    }
    names = set()
    for node in nodes:
        is_stored = (
            isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            and node not in loop_variables
        )
        if is_stored or (isinstance(node, ast.Attribute) and node.attr in MUTATING_METHODS):
            names.add(_root_name(node))
    return names - {""}


def _root_name(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
