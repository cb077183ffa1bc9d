"""Scores a reply to a reasoning-gym problem with the task's own scorer.

Some scorers evaluate the answer as Python, so one that could run code never reaches them.
"""

import ast
import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tinsmith.core.error_collector import check_each
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.data.readers.gym_tasks import GymTask, find_task
from tinsmith.envs.base import (
    Environment,
    Episode,
    InstructionSettings,
    StepResult,
    add_instruction,
    message_text,
    row_error,
)
from tinsmith.envs.parsing.answer_format import requested_format
from tinsmith.envs.parsing.final_answer import final_answer, inside_tags
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.system import plugins

FORMAT = "Give your final answer between <answer> and </answer>."

# These tasks' scorers pass an answer to Python's `eval`, the second kind by way of SymPy.
EVALUATE_LISTS = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
EVALUATE_FORMULAS = {
    "countdown",
    "puzzle24",
    "intermediate_integration",
    "polynomial_multiplication",
    "simple_integration",
}
# This replaces an answer that could run code, and earns the task's own score for nonsense.
_MALFORMED_ANSWER = "?"
_TRIGONOMETRIC_FUNCTIONS = {
    name
    for stem in ("sin", "cos", "tan", "cot", "sec", "csc")
    for name in (stem, f"{stem}h", f"a{stem}", f"a{stem}h")
}
_FUNCTIONS = {"sqrt", "cbrt", "exp", "log", "ln", "abs", "Abs", "Rational"}
_FUNCTIONS |= _TRIGONOMETRIC_FUNCTIONS
_LITERAL_NODES = ast.Constant | ast.Name | ast.List | ast.Tuple | ast.Load | ast.UnaryOp | ast.USub
_ARITHMETIC_OPERATORS = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.FloorDiv
_MAX_DEGREE = 1000  # 9**9**9 would hold the GIL for hours.


class _GeneratedProblem(NamedTuple):
    task_name: str
    task: GymTask
    entry: dict[str, Any]  # reasoning-gym's question, answer and metadata


class ReasoningGymEnvironment(Environment):
    """The environment of the rows that come from a `reasoning-gym:TASK` source."""

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = InstructionSettings.parse(config, table)

    async def check(self, rows: Sequence[Row]) -> None:
        check_each(rows, _regenerate_problem)

    def columns(self, row: Row) -> tuple[str, ...]:
        return ("extra_info",)

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        return _ReasoningGymEpisode(row, self._settings.instruction)


class _ReasoningGymEpisode(Episode):
    def __init__(self, row: Row, instruction: str | None) -> None:
        self._problem = _regenerate_problem(row)
        # What the question says of its answer is about what goes between the tags. So only the rest
        # of the prompt can state a format.
        question = self._problem.entry["question"]
        without_question = [
            {**message, "content": message_text(message).replace(question, "")}
            for message in row.prompt
        ]
        default = "" if requested_format(without_question).is_stated else FORMAT
        super().__init__(add_instruction(row.prompt, instruction, default, "<answer>"))
        self._tags = requested_format(add_instruction(without_question, instruction, "")).tags

    async def act(self, action: str) -> StepResult:
        problem = self._problem
        answer = self._extract_answer(action)
        if answer != problem.entry["answer"] and not _is_safe_to_score(problem.task_name, answer):
            answer = _MALFORMED_ANSWER
        self.metrics["scorer_raised"] = False
        try:
            entry = copy.deepcopy(problem.entry)
            return StepResult(
                reward=await plugins.call(problem.task.dataset.score_answer, answer, entry)
            )
        except Exception:  # Some scorers raise for an answer in the wrong form.
            self.metrics["scorer_raised"] = True
            return StepResult(reward=0.0)

    def _extract_answer(self, reply: str) -> str:
        from reasoning_gym.utils import extract_answer  # type: ignore[import-untyped]

        text = strip_reasoning(reply)
        marked = extract_answer(text) or inside_tags(text, self._tags) or final_answer(text)
        return marked or text.strip()


def _regenerate_problem(row: Row) -> _GeneratedProblem:
    """Makes the row's problem again from its seed, and raises `UserError` if that fails.

    The row cannot carry the problem: JSON cannot hold every one, and some scorers `eval` parts.
    """
    wrong_source = 'reasoning_gym scores only rows that came from source = "reasoning-gym:TASK"'
    match row.extras.get("extra_info"):
        case {"task": str(name), "index": int(index), **rest}:
            options = rest.get("options") or {}
        case _:
            raise row_error(row, wrong_source)
    if not isinstance(options, dict):
        raise row_error(row, wrong_source)
    try:
        task = find_task(name, options)
        entry = task.problem(index)
    except UserError as error:
        raise row_error(row, str(error)) from None
    if not any(entry["question"] in message_text(message) for message in row.prompt):
        cause = f"its prompt is not the problem that {task.label} now makes from its extra_info"
        raise row_error(row, f'{cause}. Generate the rows again, with source = "{task.label}"')
    return _GeneratedProblem(name, task, entry)


def _is_safe_to_score(task_name: str, answer: str) -> bool:
    """Returns whether the task's scorer can take the answer without running code or hanging."""
    if task_name not in EVALUATE_LISTS | EVALUATE_FORMULAS:
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(answer, mode="eval").body
        if task_name in EVALUATE_FORMULAS:
            return _degree_bound(tree) <= _MAX_DEGREE
    except (SyntaxError, ValueError):
        # `eval` stops at the same error, but SymPy rewrites a text before it parses it.
        return task_name in EVALUATE_LISTS
    except (RecursionError, MemoryError, OverflowError):
        return False
    return all(isinstance(node, _LITERAL_NODES) for node in ast.walk(tree))


def _degree_bound(node: ast.expr) -> float:
    """Returns a bound on the powers in a formula, which is infinite for anything but arithmetic."""
    match node:
        case ast.Name() | ast.Constant(value=int() | float()):
            return 1
        case ast.UnaryOp(operand=operand):
            return _degree_bound(operand)
        case ast.BinOp(left=base, op=ast.Pow(), right=exponent) if _degree_bound(exponent) == 1:
            return _degree_bound(base) * _exponent_bound(exponent)
        case ast.BinOp() if isinstance(node.op, _ARITHMETIC_OPERATORS):
            return max(_degree_bound(node.left), _degree_bound(node.right))
        case ast.Call(func=ast.Name(id=name), args=[_, *_], keywords=[]) if name in _FUNCTIONS:
            return max(map(_degree_bound, node.args))
    return math.inf


def _exponent_bound(exponent: ast.expr) -> float:
    """Returns a bound on an exponent that has no power in it. A small number may be a divisor."""
    bound: float = 1
    for node in ast.walk(exponent):
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            bound *= max(2, node.value, 1 / (node.value or 1))
    return max(2, bound)
