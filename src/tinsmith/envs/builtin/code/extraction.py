"""Finds the program in a reply, which may also have drafts, helpers in blocks of their own, and usage examples."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tinsmith.envs.parsing.final_answer import Tag, inside_tags
from tinsmith.envs.parsing.markup import code_blocks
from tinsmith.envs.parsing.reasoning import strip_reasoning

LANGUAGES = ("python", "python3", "py")
_DEFINED = re.compile(r"^(?:(?:async +)?def|class) +(\w+)|^(\w+) *= *lambda\b", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0\b")
_ESSENTIALS = (
    _READS_INPUT,
    re.compile(r"\b(?:print|stdout)\b"),
    re.compile(r"\b(?:return|yield)\b"),
)
_FUTURE = re.compile(r"^from __future__ import .*\n", re.MULTILINE)


@dataclass(frozen=True)
class Wanted:
    """What a row says about its program."""

    names: Collection[str] = ()  # those that the tests use
    is_script: bool = False  # it reads its input and prints its output
    stub: str = ""  # code in the prompt that ends in the function's signature, which a reply may simply continue
    tags: Sequence[Tag] = ()  # the prompt asks for the program between one of these
    is_bare: bool = False  # the prompt asks for the program and nothing else


def find_program(reply: str, wanted: Wanted) -> str | None:
    text = strip_reasoning(reply)
    inside = inside_tags(text, [tag for tag in wanted.tags if tag.closer])
    blocks = [
        _without_session(block)
        for block in code_blocks(text if inside is None else inside, *LANGUAGES)
    ]
    blocks = _without_quotations(blocks)
    if not blocks:
        blocks = _unfenced(text, wanted) if inside is None else [inside]
    if not blocks:
        return None
    solutions = [index for index, block in enumerate(blocks) if _defines(block, wanted.names)]
    chosen = solutions[-1] if solutions else _last_that_is_no_example(blocks, wanted.is_script)
    program = blocks[chosen]
    if wanted.stub and not solutions:
        return _continued(wanted.stub, program)
    helpers = _helpers(program, [*blocks[chosen + 1 :], *blocks[:chosen]], wanted.names)
    if not (helpers or wanted.stub):
        return program
    return "\n".join([*_FUTURE.findall(program), wanted.stub, *helpers, _FUTURE.sub("", program)])


def parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def unbound_names(tree: ast.AST) -> set[str]:
    """Returns the names that the code uses, and nowhere binds."""
    used = set()
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            used.add(node.id)
        else:
            bound.update(_names_bound_by(node))
    return used - bound


def _names_bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return [name]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name.partition(".")[0] for alias in aliases]
        case ast.Assign(targets=targets):
            return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def _defines(block: str, names: Collection[str]) -> bool:
    """A block that does not parse counts too, or a broken last attempt would be passed over for an earlier one."""
    return any((named or assigned) in names for named, assigned in _DEFINED.findall(block))


def _without_session(block: str) -> str:
    """Takes a session at Python's prompt off the end of a block, where it is no part of a docstring."""
    code, prompt, _ = block.partition("\n>>> ")
    return code if prompt and not parsed(block) and parsed(code) else block


def _without_quotations(blocks: Sequence[str]) -> list[str]:
    """An explanation may quote lines of the program. They lack its input, its output or its result."""
    kept: list[str] = []
    quotable = ""
    for block in blocks:
        lines = "".join(f"\n{line.strip()}\n" for line in block.strip().splitlines())
        is_partial = lines in quotable and any(
            each.search(quotable) and not each.search(lines) for each in _ESSENTIALS
        )
        if not is_partial:
            kept.append(block)
            quotable = lines if any(each.search(lines) for each in _ESSENTIALS) else quotable
    return kept


def _unfenced(text: str, wanted: Wanted) -> list[str]:
    """A reply with no code block is a program if it is plainly one, or if the prompt asks for no more."""
    is_whole = (wanted.is_bare or _defines(text, wanted.names)) and parsed(text)
    is_body = (
        wanted.stub and re.search(r"\breturn\b", text) and parsed(_continued(wanted.stub, text))
    )
    return [text] if text.strip() and (is_whole or is_body) else []


def _continued(stub: str, body: str) -> str:
    """The body may have lost its indentation, on all of its lines or on the first."""
    attempts = [f"{stub}\n{textwrap.indent(body, '    ')}", f"{stub}\n    {body}"]
    if body.lstrip("\r\n").startswith((" ", "\t")):
        attempts.insert(0, f"{stub}\n{body}")
    return next(filter(parsed, attempts), attempts[0])


def _last_that_is_no_example(blocks: Sequence[str], is_script: bool) -> int:
    """An example is sample input or output, a session at the prompt, or a call of what an earlier block defines."""
    chosen = 0
    for index, block in enumerate(blocks[1:], 1):
        if not re.search(r"^[^#\n]*\(", block, re.MULTILINE) or block.lstrip().startswith(">>>"):
            continue
        tree = parsed(block)
        imported = re.findall(
            r"\w+", " ".join(re.findall(r"^from \w+ import (.+)", block, re.MULTILINE))
        )
        is_call = (
            tree
            and not _DEFINED.search(block)
            and _defines(blocks[chosen], {*unbound_names(tree), *imported})
        )
        is_main_part = is_script and (
            _READS_INPUT.search(block) or not _runs_something(blocks[chosen])
        )
        if is_main_part or not is_call:
            chosen = index
    return chosen


def _runs_something(block: str) -> bool:
    tree = parsed(block)
    return tree is None or not all(_is_definition(statement) for statement in tree.body)


def _is_definition(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign) and not isinstance(statement.value, ast.Lambda):
        return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return bool(_names_bound_by(statement))


def _helpers(program: str, others: Sequence[str], names: Collection[str]) -> list[str]:
    """Returns the definitions in the other blocks that the program or the tests need, and the program lacks."""
    tree = parsed(program) if others else None
    if tree is None:
        return []
    available: dict[str, tuple[str, ast.stmt]] = {}
    for block in others:
        other = parsed(block)
        for statement in filter(_is_definition, other.body if other else []):
            available.update(dict.fromkeys(_names_bound_by(statement), (block, statement)))
    own = {name for statement in tree.body for name in _names_bound_by(statement)}
    needed = set()
    pending = [*unbound_names(tree), *(set(names) - vars(builtins).keys())]
    while pending:
        name = pending.pop()
        if name in available and name not in own and name not in needed:
            needed.add(name)
            pending += unbound_names(available[name][1])
    sources = (_source(*definition) for name, definition in available.items() if name in needed)
    return list(dict.fromkeys(sources))


def _source(block: str, statement: ast.stmt) -> str:
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return "\n".join(block.split("\n")[first - 1 : statement.end_lineno])
