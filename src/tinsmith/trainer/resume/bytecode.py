"""Reads from compiled code which globals it uses, what it imports, and what it changes.

Bytecode serves better than a syntax tree here, since the compiler has told globals from locals.
"""

import bisect
import dis
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

DottedName: TypeAlias = tuple[str, ...]  # A name and the attributes after it.

MUTATING_METHODS = frozenset(
    {
        "add",
        "append",
        "appendleft",
        "clear",
        "discard",
        "extend",
        "insert",
        "pop",
        "popitem",
        "popleft",
        "register",
        "remove",
        "setdefault",
        "sort",
        "update",
    }
)
_LOAD_GLOBAL_OPS = ("LOAD_GLOBAL", "LOAD_NAME")
_LOAD_ATTRIBUTE_OPS = ("LOAD_ATTR", "LOAD_METHOD")
_REBIND_OPS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_STORE_ITEM_OPS = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_LAYOUT_OPS = ("NOP", "EXTENDED_ARG")  # These come and go with line breaks.


class Import(NamedTuple):
    """One `import module`, or one `from module import names`."""

    level: int  # The number of leading dots.
    module: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class SideEffects:
    """The names of the variables and attributes that some code changes as it runs.

    Their values are the code's state, so a difference in one is no sign of an edit.
    """

    rebound: frozenset[str] = frozenset()  # Those that are assigned to.
    mutated: frozenset[str] = frozenset()  # Those whose contents are changed.

    def __or__(self, other: "SideEffects") -> "SideEffects":
        return SideEffects(self.rebound | other.rebound, self.mutated | other.mutated)


def find_globals(code: CodeType) -> Iterator[DottedName]:
    """Yields each use of a global name, with the attributes that are then read from it."""
    instructions = _nested_instructions(code)
    for index, instruction in enumerate(instructions):
        if instruction.opname in _LOAD_GLOBAL_OPS:
            end = index + 1
            while end < len(instructions) and instructions[end].opname in _LOAD_ATTRIBUTE_OPS:
                end += 1
            yield tuple(load.argval for load in instructions[index:end])


def find_imports(code: CodeType) -> Iterator[Import]:
    """Yields each import in the code, including those within its functions."""
    instructions = _nested_instructions(code)
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, names = instructions[index - 2 : index]  # These load its two operands.
            yield Import(level.argval, instruction.argval, names.argval or ())


def find_side_effects(codes: Iterable[CodeType]) -> SideEffects:
    """Returns the names that any of the code objects rebinds or mutates."""
    rebound: set[str] = set()
    mutated: set[str] = set()
    for code in codes:
        instructions = _nested_instructions(code)
        # In `self.seen[key].append(x)`, the loads of `self` and `seen` start at the same place in
        # the source as the mutation does.
        mutation_starts = set(map(_source_start, filter(_is_mutation, instructions)))
        for instruction in instructions:
            if instruction.opname in _REBIND_OPS:
                rebound.add(instruction.argval)
            is_load = instruction.opname.startswith("LOAD_") and isinstance(instruction.argval, str)
            if is_load and _source_start(instruction) in mutation_starts:
                mutated.add(instruction.argval)
    return SideEffects(frozenset(rebound), frozenset(mutated))


def _is_mutation(instruction: dis.Instruction) -> bool:
    if instruction.opname in _LOAD_ATTRIBUTE_OPS:
        return instruction.argval in MUTATING_METHODS
    return instruction.opname in _STORE_ITEM_OPS


def _source_start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    """Returns the line and column at which the instruction's expression starts."""
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def disassemble(code: CodeType) -> tuple[Any, ...]:
    """Returns the code's local names and instructions, without its file, lines or docstring."""
    instructions = _own_instructions(code)
    offsets = [instruction.offset for instruction in instructions]
    entries: list[Any] = [code.co_varnames]
    for instruction in instructions:
        argument = instruction.argval
        if isinstance(argument, CodeType):
            argument = disassemble(argument)
        elif instruction.opcode in dis.hasjrel:
            # A jump's target is given as an index, since its offset depends on the layout.
            argument = bisect.bisect_left(offsets, argument)
        entries.append((instruction.opname, argument))
    return tuple(entries)


def _own_instructions(code: CodeType) -> list[dis.Instruction]:
    instructions = dis.get_instructions(code)
    return [instruction for instruction in instructions if instruction.opname not in _LAYOUT_OPS]


def _nested_instructions(code: CodeType) -> list[dis.Instruction]:
    """Returns the instructions of the code, and of the functions and classes within it."""
    instructions = _own_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            instructions += _nested_instructions(constant)
    return instructions
