"""Finds the program in a reply.

Beside the program, a reply may have drafts, usage examples, and helpers in blocks of their own.
"""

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
# The groups are the name of a function or a class, and the name of a lambda.
_DEFINITION = re.compile(r"^(?:(?:async +)?def|class) +(\w+)|^(\w+) *= *lambda\b", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0\b")
# What a whole program has, and an excerpt of it may lack: its input, its output and its result.
_ESSENTIALS = (
    _READS_INPUT,
    re.compile(r"\b(?:print|stdout)\b"),
    re.compile(r"\b(?:return|yield)\b"),
)
_FUTURE_IMPORT = re.compile(r"^from __future__ import .*\n", re.MULTILINE)


@dataclass(frozen=True)
class ProgramSpec:
    """What a row says about the program that a reply should hold."""

    names: Collection[str] = ()  # The tests use these names.
    is_script: bool = False  # The program reads its input and prints its output.
    stub: str = ""  # The prompt's code, up to a function's signature, which a reply may continue.
    tags: Sequence[Tag] = ()  # The prompt asks for the program inside one of these.
    is_bare: bool = False  # The prompt asks for the program and nothing else.


def extract_program(reply: str, spec: ProgramSpec | None = None) -> str | None:
    """Returns the reply's program, with the stub and the helpers that it needs, or None.

    The program is the last block that defines what the tests use, or else the last that is no
    usage example.
    """
    spec = spec or ProgramSpec()
    blocks = _candidate_blocks(strip_reasoning(reply), spec)
    if not blocks:
        return None
    defining = [index for index, block in enumerate(blocks) if _defines_any(block, spec.names)]
    chosen = defining[-1] if defining else _last_non_example(blocks, spec.is_script)
    program = blocks[chosen]
    if spec.stub and not defining:
        return _continue_stub(spec.stub, program)
    # Of two definitions of a helper, the nearest before the program wins, so those come last.
    helpers = _needed_helpers(program, [*blocks[chosen + 1 :], *blocks[:chosen]], spec.names)
    if not (helpers or spec.stub):
        return program
    future_imports = _FUTURE_IMPORT.findall(program)  # These must stay first.
    return "\n".join([*future_imports, spec.stub, *helpers, _FUTURE_IMPORT.sub("", program)])


def try_parse(source: str) -> ast.Module | None:
    """Returns the syntax tree of the source, or None if it is not valid Python."""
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


def _candidate_blocks(text: str, spec: ProgramSpec) -> list[str]:
    """Returns the pieces of code in a reply, from inside the requested tags if it has them."""
    tagged = inside_tags(text, [tag for tag in spec.tags if tag.closer])
    blocks = code_blocks(text if tagged is None else tagged, *LANGUAGES)
    blocks = _drop_excerpts([_strip_repl_session(block) for block in blocks])
    if blocks:
        return blocks
    if tagged is not None:
        return [tagged]
    return [text] if _is_unfenced_program(text, spec) else []


def _defines_any(block: str, names: Collection[str]) -> bool:
    """Returns whether the block defines one of the names, whether or not it parses.

    Otherwise a broken last attempt would be passed over for an earlier one.
    """
    return any((named or assigned) in names for named, assigned in _DEFINITION.findall(block))


def _strip_repl_session(block: str) -> str:
    """Removes a session at Python's prompt from the end of a block, unless it is in a docstring."""
    code, prompt, _ = block.partition("\n>>> ")
    return code if prompt and not try_parse(block) and try_parse(code) else block


def _drop_excerpts(blocks: Sequence[str]) -> list[str]:
    """Drops the blocks with which an explanation quotes only some lines of the program."""
    remaining: list[str] = []
    program_lines = ""  # of the latest block that has any of the essentials
    for block in blocks:
        lines = "".join(f"\n{line.strip()}\n" for line in block.strip().splitlines())
        essentials = _essentials_in(lines)
        if lines in program_lines and _essentials_in(program_lines) - essentials:
            continue
        remaining.append(block)
        if essentials:
            program_lines = lines
    return remaining


def _essentials_in(code: str) -> set[re.Pattern[str]]:
    return {pattern for pattern in _ESSENTIALS if pattern.search(code)}


def _is_unfenced_program(text: str, spec: ProgramSpec) -> bool:
    """Returns whether a reply with no code block is plainly a program, or a function's body."""
    if not text.strip():
        return False
    if (spec.is_bare or _defines_any(text, spec.names)) and try_parse(text):
        return True
    may_be_body = spec.stub and re.search(r"\breturn\b", text)
    return bool(may_be_body and try_parse(_continue_stub(spec.stub, text)))


def _continue_stub(stub: str, body: str) -> str:
    """Joins a stub and a body, which may have lost its indentation on the first line or on all."""
    candidates = [f"{stub}\n{textwrap.indent(body, '    ')}", f"{stub}\n    {body}"]
    if body.lstrip("\r\n").startswith((" ", "\t")):
        candidates.insert(0, f"{stub}\n{body}")
    return next(filter(try_parse, candidates), candidates[0])


def _last_non_example(blocks: Sequence[str], is_script: bool) -> int:
    """Returns the index of the last block that is no usage example."""
    chosen = 0
    for index, block in enumerate(blocks[1:], 1):
        if not _is_example(block, blocks[chosen], is_script):
            chosen = index
    return chosen


def _is_example(block: str, program: str, is_script: bool) -> bool:
    """Returns whether a block is sample data, a session at the prompt, or a call of `program`."""
    has_call = re.search(r"^[^#\n]*\(", block, re.MULTILINE)
    if not has_call or block.lstrip().startswith(">>>"):
        return True
    if is_script and (_READS_INPUT.search(block) or _has_only_definitions(program)):
        return False  # The block is the script's main part.
    tree = try_parse(block)
    if tree is None or _DEFINITION.search(block):
        return False
    import_lists = re.findall(r"^from \w+ import (.+)", block, re.MULTILINE)
    imported = re.findall(r"\w+", " ".join(import_lists))
    return _defines_any(program, {*unbound_names(tree), *imported})


def _has_only_definitions(block: str) -> bool:
    tree = try_parse(block)
    return tree is not None and all(map(_is_definition, tree.body))


def _is_definition(statement: ast.stmt) -> bool:
    """Returns whether the statement binds a name, and is no assignment that calls something."""
    if isinstance(statement, ast.Assign) and not isinstance(statement.value, ast.Lambda):
        return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return bool(_names_bound_by(statement))


def _needed_helpers(program: str, others: Sequence[str], test_names: Collection[str]) -> list[str]:
    """Returns the other blocks' definitions that the program lacks, and it or the tests need."""
    tree = try_parse(program) if others else None
    if tree is None:
        return []
    available: dict[str, tuple[str, ast.stmt]] = {}  # each name's block and statement
    for block in others:
        other_tree = try_parse(block)
        for statement in filter(_is_definition, other_tree.body if other_tree else []):
            for name in _names_bound_by(statement):
                available[name] = (block, statement)
    defined = {name for statement in tree.body for name in _names_bound_by(statement)}
    needed = set()
    pending = [*unbound_names(tree), *(set(test_names) - vars(builtins).keys())]
    while pending:
        name = pending.pop()
        if name in available and name not in defined and name not in needed:
            needed.add(name)
            _, statement = available[name]
            pending += unbound_names(statement)
    sources = [_source_of(*definition) for name, definition in available.items() if name in needed]
    return list(dict.fromkeys(sources))


def _source_of(block: str, statement: ast.stmt) -> str:
    """Returns the block's lines that hold the statement, with its decorators."""
    first_line = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return "\n".join(block.split("\n")[first_line - 1 : statement.end_lineno])
