"""Reads from compiled code what it uses and what it changes. The compiler has already told globals from locals."""

import bisect
import dis
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

Dotted: TypeAlias = tuple[str, ...]  # a name and the attributes after it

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
    }
    | {"register", "remove", "setdefault", "sort", "update"}
)
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_REBINDS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_STORES_ITEM = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_LAYOUT = ("NOP", "EXTENDED_ARG")  # these come and go with line breaks


class Import(NamedTuple):
    level: int  # the number of leading dots
    module: str
    names: tuple[str, ...]  # those after `from module import`


@dataclass(frozen=True)
class Effects:
    """What some code changes as it runs. Such values are its state, and say nothing of an edit."""

    rebound: frozenset[str] = frozenset()  # variables and attributes that are assigned to
    mutated: frozenset[str] = frozenset()  # those whose contents are changed

    def __or__(self, other: "Effects") -> "Effects":
        return Effects(self.rebound | other.rebound, self.mutated | other.mutated)


def globals_used(code: CodeType) -> Iterator[Dotted]:
    instructions = _all_instructions(code)
    for place, instruction in enumerate(instructions):
        if instruction.opname in _LOADS_GLOBAL:
            following = (instructions[later] for later in range(place + 1, len(instructions)))
            attributes = itertools.takewhile(
                lambda each: each.opname in _LOADS_ATTRIBUTE, following
            )
            yield instruction.argval, *(each.argval for each in attributes)


def imports_made(code: CodeType) -> Iterator[Import]:
    instructions = _all_instructions(code)
    for place, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, names = instructions[place - 2 : place]
            yield Import(level.argval, instruction.argval, names.argval or ())


def effects_of(codes: Iterable[CodeType]) -> Effects:
    rebound: set[str] = set()
    mutated: set[str] = set()
    for code in codes:
        instructions = _all_instructions(code)
        rebound.update(each.argval for each in instructions if each.opname in _REBINDS)
        # In `self.seen[key].append(x)`, the loads of `self` and `seen` begin where the mutation does.
        starts = {_start_of(each) for each in instructions if _mutates(each)}
        loads = [
            each
            for each in instructions
            if each.opname.startswith("LOAD_") and _start_of(each) in starts
        ]
        mutated.update(each.argval for each in loads if isinstance(each.argval, str))
    return Effects(frozenset(rebound), frozenset(mutated))


def _mutates(instruction: dis.Instruction) -> bool:
    calls_mutator = (
        instruction.opname in _LOADS_ATTRIBUTE and instruction.argval in MUTATING_METHODS
    )
    return calls_mutator or instruction.opname in _STORES_ITEM


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def listing(code: CodeType) -> tuple[Any, ...]:
    """Returns the code's parameters and instructions, without its file, line numbers or docstring."""
    instructions = _instructions(code)
    offsets = [each.offset for each in instructions]
    lines: list[Any] = [code.co_varnames]
    for instruction in instructions:
        argument = instruction.argval
        if isinstance(argument, CodeType):
            argument = listing(argument)
        elif instruction.opcode in dis.hasjrel:
            argument = bisect.bisect_left(offsets, argument)
        lines.append((instruction.opname, argument))
    return tuple(lines)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _LAYOUT]


def _all_instructions(code: CodeType) -> list[dis.Instruction]:
    """Returns those of the code, and of the functions and classes within it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return _instructions(code) + [
        instruction for each in inner for instruction in _all_instructions(each)
    ]
