"""Scores a reply to a reasoning-gym problem with the task's own scorer, and never lets that scorer run the reply."""

import ast
import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.error_collector import check_each
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.data.readers.gym_tasks import GymTask, find_task
from tinsmith.envs.base import (
    Environment,
    Episode,
    InstructionSettings,
    Step,
    add_instruction,
    message_text,
    row_error,
)
from tinsmith.envs.parsing.answer_format import format_of
from tinsmith.envs.parsing.final_answer import final_answer, inside_tags
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.system import plugins

FORMAT = "Give your final answer between <answer> and </answer>."

# These tasks' scorers pass an answer to Python's `eval`, the second kind by way of SymPy.
EVALUATE_LISTS = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
EVALUATE_FORMULAS = {
    *("countdown", "puzzle24"),
    *("intermediate_integration", "polynomial_multiplication", "simple_integration"),
}
_MALFORMED = (
    "?"  # stands in for an answer that could run code, and earns the task's own mark for nonsense
)
_FUNCTIONS = {
    *("sqrt", "cbrt", "exp", "log", "ln", "abs", "Abs", "Rational"),
    *(
        f"{arc}{name}{h}"
        for arc in ("", "a")
        for name in ("sin", "cos", "tan", "cot", "sec", "csc")
        for h in ("", "h")
    ),
}
_MAX_DEGREE = 1000  # 9**9**9 would hold the interpreter's lock for hours


class ReasoningGym(Environment):
    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = InstructionSettings.parse(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        check_each(rows, _problem)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ("extra_info",)

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        return _Attempt(row, self._settings.instruction)


class _Attempt(Episode):
    def __init__(self, row: Row, instruction: str | None) -> None:
        self._name, self._task, self._problem = _problem(row)
        # What a generated question says of its answer is about what goes between the tags.
        question = self._problem["question"]
        around = [
            {**message, "content": message_text(message).replace(question, "")}
            for message in row.prompt
        ]
        default = "" if format_of(around).is_stated else FORMAT
        super().__init__(add_instruction(row.prompt, instruction, default, "<answer>"))
        self._tags = format_of(add_instruction(around, instruction, "")).tags

    async def act(self, action: str) -> Step:
        from reasoning_gym.utils import extract_answer  # type: ignore[import-untyped]

        text = strip_reasoning(action)
        answer = (
            extract_answer(text)
            or inside_tags(text, self._tags)
            or final_answer(text)
            or text.strip()
        )
        if answer != self._problem["answer"] and not _harmless(self._name, answer):
            answer = _MALFORMED
        self.metrics["scorer_raised"] = False
        try:
            return Step(
                reward=await plugins.call(
                    self._task.dataset.score_answer, answer, copy.deepcopy(self._problem)
                )
            )
        except Exception:  # which is how some scorers meet an answer in the wrong form
            self.metrics["scorer_raised"] = True
            return Step(reward=0.0)


def _problem(row: Row) -> tuple[str, GymTask, dict[str, Any]]:
    """Made again from the row's seed, since JSON cannot hold every problem and some scorers `eval` parts of theirs."""
    match row.extras.get("extra_info"):
        case {"task": str(name), "index": int(index), **rest} if isinstance(
            options := rest.get("options") or {}, dict
        ):
            try:
                task = find_task(name, options)
                problem = task.problem(index)
            except UserError as error:
                raise row_error(row, str(error)) from None
        case _:
            raise row_error(
                row, 'reasoning_gym scores only rows that came from source = "reasoning-gym:TASK"'
            )
    if not any(problem["question"] in message_text(message) for message in row.prompt):
        cause = f"its prompt is not the problem that {task.label} now makes from its extra_info"
        raise row_error(row, f'{cause}. Generate the rows again, with source = "{task.label}"')
    return name, task, problem


def _harmless(task: str, answer: str) -> bool:
    if task not in EVALUATE_LISTS | EVALUATE_FORMULAS:
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(answer, mode="eval").body
        if task in EVALUATE_FORMULAS:
            return _degree(tree) <= _MAX_DEGREE
    except (SyntaxError, ValueError):
        return (
            task in EVALUATE_LISTS
        )  # `eval` will stop there too, but SymPy rewrites text before it parses
    except (RecursionError, MemoryError, OverflowError):
        return False
    plain = ast.Constant | ast.Name | ast.List | ast.Tuple | ast.Load | ast.UnaryOp | ast.USub
    return all(isinstance(node, plain) for node in ast.walk(tree))


def _degree(node: ast.expr) -> float:
    """A bound on the powers in a formula, which is infinite for anything but arithmetic."""
    match node:
        case ast.Name() | ast.Constant(value=int() | float()):
            return 1
        case ast.UnaryOp(operand=operand):
            return _degree(operand)
        case ast.BinOp(left=base, op=ast.Pow(), right=exponent) if _degree(exponent) == 1:
            numbers = [each.value for each in ast.walk(exponent) if isinstance(each, ast.Constant)]
            sizes = (
                max(2, each, 1 / (each or 1)) for each in numbers if isinstance(each, int | float)
            )
            return _degree(base) * max(2, math.prod(sizes))
        case ast.BinOp(
            left=left,
            op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.FloorDiv(),
            right=right,
        ):
            return max(_degree(left), _degree(right))
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as arguments, keywords=[]) if (
            name in _FUNCTIONS
        ):
            return max(map(_degree, arguments))
    return math.inf
