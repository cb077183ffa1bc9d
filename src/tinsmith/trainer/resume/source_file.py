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
    """One module's top-level statements, by the global names that they set.

    `package` is where the module's relative imports start.
    """

    def __init__(self, file: Path, package: str) -> None:
        self.package = package
        self.body = _parse(file).body
        # For each global name, the statements that give it its value. Each comes after the
        # conditions that it runs under.
        self.statements: defaultdict[str, list[ast.stmt]] = defaultdict(list)
        # For each imported name, or "*", the imports that it comes from, cut down to that name.
        self.imports: defaultdict[str, list[Import]] = defaultdict(list)
        for statement, conditions in _flatten_blocks(self.body, ()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(statement)
                continue
            for name in self._names_set_by(statement):
                self.statements[name] += [*conditions, statement]

    def defines_once(self, name: str) -> bool:
        """Returns whether exactly one `def` or `class` has this name."""
        definitions = [
            statement
            for statement in self.statements.get(name, ())
            if isinstance(statement, _DEFINITIONS) and statement.name == name
        ]
        return len(definitions) == 1

    def _add_import(self, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                bound_name = alias.asname or alias.name
                origin = Import(statement.level, statement.module or "", (alias.name,))
            elif alias.asname:
                bound_name = alias.asname
                origin = Import(0, alias.name, ())
            else:  # `import a.b` binds the name `a`.
                bound_name = alias.name.partition(".")[0]
                origin = Import(0, bound_name, ())
            self.imports[bound_name].append(origin)

    def _names_set_by(self, statement: ast.stmt) -> set[str]:
        """Returns the global names whose values depend on the statement."""
        if not isinstance(statement, _DEFINITIONS):
            return _names_changed(statement)
        names = {statement.name}
        # A decorator may enter the definition in a global table, which then depends on it too.
        for decorator in statement.decorator_list:
            callee = decorator.func if isinstance(decorator, ast.Call) else decorator
            if isinstance(callee, ast.Attribute) and callee.attr in MUTATING_METHODS:
                names.add(_root_name(callee))
            decorator_definitions = self.statements.get(_root_name(callee))
            if decorator_definitions:
                names |= _names_changed(decorator_definitions[0]) & self.statements.keys()
        return names


def dump_ast(node: Any) -> str:
    """Spells out a syntax tree, regardless of layout, docstrings and the version of Python."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        items = [dump_ast(item) for item in node if not _is_docstring(item)]
        return f"[{','.join(items)}]"
    if isinstance(node, ast.AST):
        fields = [f"{name}={dump_ast(value)}" for name, value in ast.iter_fields(node) if value]
        return f"{type(node).__name__}({','.join(fields)})"
    return str(node)


def compile_statement(statement: ast.stmt) -> CodeType:
    """Returns the bytecode of a module that has only this statement."""
    module = ast.fix_missing_locations(ast.Module([statement], []))
    with warnings.catch_warnings(action="ignore"):
        return compile(module, "<statement>", "exec", dont_inherit=True)


def _parse(file: Path) -> ast.Module:
    """Returns the file's syntax tree, which is empty if the file cannot be read or compiled.

    Such a file fails with its own error if it is ever imported.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
            compile(tree, file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])
    return tree


def _flatten_blocks(
    body: Sequence[ast.stmt], conditions: tuple[ast.stmt, ...]
) -> Iterator[tuple[ast.stmt, tuple[ast.stmt, ...]]]:
    """Yields each statement that runs at the top level, with the heads of the blocks around it."""
    for statement in body:
        if is_main_guard(statement):
            assert isinstance(statement, ast.If)
            yield from _flatten_blocks(statement.body + statement.orelse, conditions)
        elif isinstance(statement, ast.If | ast.While):
            test = ast.Expr(statement.test)
            yield from _flatten_blocks(statement.body + statement.orelse, (*conditions, test))
        elif isinstance(statement, ast.For):
            head = ast.Assign([statement.target], statement.iter)
            yield head, conditions
            yield from _flatten_blocks(statement.body + statement.orelse, (*conditions, head))
        elif isinstance(statement, ast.With):
            heads = [
                ast.Assign([item.optional_vars], item.context_expr)
                for item in statement.items
                if item.optional_vars
            ]
            yield from _flatten_blocks([*heads, *statement.body], conditions)
        elif isinstance(statement, ast.Try):
            handlers = [inner for handler in statement.handlers for inner in handler.body]
            blocks = statement.body + handlers + statement.orelse + statement.finalbody
            yield from _flatten_blocks(blocks, conditions)
        else:
            yield statement, conditions


def _names_changed(statement: ast.stmt) -> set[str]:
    """Returns the names that the statement assigns to, or whose contents it changes."""
    nodes = list(ast.walk(statement))
    comprehension_targets: set[ast.AST] = set()  # These are local to their comprehensions.
    for node in nodes:
        if isinstance(node, ast.comprehension):
            comprehension_targets.update(ast.walk(node.target))
    names = set()
    for node in nodes:
        is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        is_mutating_call = isinstance(node, ast.Attribute) and node.attr in MUTATING_METHODS
        if (is_target and node not in comprehension_targets) or is_mutating_call:
            names.add(_root_name(node))
    return names - {""}


def _root_name(node: ast.AST) -> str:
    """Returns `a` for an expression such as `a.b[c].d`, or "" if it does not start with a name."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
