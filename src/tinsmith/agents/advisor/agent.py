"""The advisor loop: the model advises a frozen solver, and is rewarded when the solver's programs get better."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from tinsmith.agents.advisor.binary_search import BinarySearch
from tinsmith.agents.advisor.solver import Ask, Solver, SolverSettings
from tinsmith.agents.advisor.task import AdvisorTask, Score
from tinsmith.agents.base import Agent, check_exchange
from tinsmith.agents.tools.tool import (
    Tool,
    Toolbox,
    ToolContext,
    ToolError,
    call_metrics,
    calls_in,
    shortened,
)
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.grader_errors import BadResultError, GraderError
from tinsmith.core.rows import Row, is_blank
from tinsmith.envs.base import row_error
from tinsmith.envs.builtin.code.environment import FORMAT, last_program
from tinsmith.envs.chat_endpoint import Completion
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.recorder import OutOfContextError, Recorder
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings
from tinsmith.system import plugins

_BRIEF = {
    "role": "system",
    "content": "You advise a programmer, who writes a new attempt after each piece of advice. "
    "A higher score is better.",
}
_TASKS = {"binary_search": BinarySearch}
_LONGEST_NOTE = 500  # characters
_LONGEST_SOURCE = 16_000


class AdvisorSettings(SandboxSettings):
    task: plugins.Plugin
    """`binary_search`, or your own as `module:name`."""
    rounds: PositiveInt = 3
    """Pieces of advice in an episode. It ends sooner if the context fills."""
    turns_per_round: PositiveInt = 3
    """The advisor's replies in one round. With 1 there is no tool, and any chat template will do."""
    command_timeout: PositiveFloat = 10.0
    """Seconds for one command in the sandbox."""
    solver: SolverSettings = Field(default_factory=SolverSettings)
    """The frozen model that writes the programs."""


@dataclass(frozen=True)
class _Attempt:
    program: str | None
    score: Score

    @property
    def verdict(self) -> str:
        note = shortened(self.score.note, _LONGEST_NOTE)
        return f"scored {self.score.value:.4g}{f' ({note})' if note else ''}"


@dataclass(eq=False)
class _History(ToolContext):
    attempts: list[_Attempt] = field(default_factory=list)

    @property
    def best(self) -> _Attempt:
        """Of equals, the latest that has a program."""
        return max(
            reversed(self.attempts), key=lambda each: (each.score.value, each.program is not None)
        )

    @property
    def news(self) -> str:
        return f"Attempt {len(self.attempts) - 1} {self.attempts[-1].verdict}."


async def get_call_code(attempt: int, history: _History) -> str:
    """Gives the source of an attempt, by its number."""
    if not 0 <= attempt < len(history.attempts):
        raise ToolError(
            f"there is no attempt {attempt}. "
            f"The first is 0 and the last is {len(history.attempts) - 1}"
        )
    return history.attempts[attempt].program or "That attempt has no program."


class Advisor(Agent):
    uses_environment = False

    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        super().__init__(config, environments)
        self._settings = settings = AdvisorSettings.parse(config, "agent")
        self._sandbox = ConfiguredSandbox(settings, "agent")
        self._task = _task_class(settings.task)(self._sandbox, settings.command_timeout)
        self._solver = Solver(settings.solver)
        self._toolbox = Toolbox(
            [Tool(get_call_code)] if settings.turns_per_round > 1 else [], _LONGEST_SOURCE
        )
        self._starts: dict[Row, _Attempt] = {}
        self._starting: defaultdict[Row, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check(self, rows: Sequence[Row]) -> None:
        problems = ErrorCollector()
        problems.map(rows, self._check_row)
        with problems.collect():
            await self._sandbox.check()
        with problems.collect():
            await self._solver.check()
        problems.raise_if_any()

    def _check_row(self, row: Row) -> None:
        try:
            self._task.problem(row)
            _given_program(row)
        except UserError as error:
            raise row_error(row, str(error)) from error

    def columns(self, row: Row) -> tuple[str, ...] | None:
        return ("program", "n") if type(self._task) is BinarySearch else None

    def check_template(self, prompt_builder: PromptBuilder) -> None:
        if self._toolbox.schemas:
            remedy = "set agent.turns_per_round = 1 to do without get_call_code"
            check_exchange(prompt_builder, self._toolbox.schemas, system=[_BRIEF], remedy=remedy)

    async def with_first_prompt(self, row: Row) -> Row:
        """But for the score of attempt 0, which is not known yet."""
        prompt = [_BRIEF, _turn(self._task.problem(row))]
        return Row(prompt, {"tools": self._toolbox.schemas}, origin=row.origin)

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        ask, problem = self._solver.asker(policy), self._task.problem(row)
        start = await self._start(row, policy, ask)
        history, out_of_context = _History(row, attempts=[start]), False
        messages: list[Mapping[str, Any]] = [_BRIEF]

        def so_far() -> Trajectory:
            transcript = [*messages, _summary(history)]
            return Trajectory(
                policy.turns, transcript, _metrics(history), out_of_context, can_pass=False
            )

        policy.trajectory_so_far = so_far
        news = f"{problem}\n\n{history.news}"
        for left in reversed(range(self._settings.rounds)):
            messages.append(_turn(news))
            try:
                advice = await self._advise(policy, messages, history)
            except OutOfContextError:
                if not policy.turns:
                    raise
                out_of_context = True
                break
            if not advice:
                news = "You gave no advice, so there is no new attempt."
                continue
            best = history.best
            try:
                reply = await ask(_request(problem, best, advice))
            except OutOfContextError:
                news = (
                    "The advice left the programmer no room to reply, so there is no new attempt."
                )
                continue
            if not left:
                await policy.attempt.enter_grading()
            history.attempts.append(attempt := await self._written(reply, row))
            policy.add_reward(max(0.0, float(attempt.score.value - best.score.value)))
            news = history.news
        return so_far()

    async def _start(self, row: Row, policy: Recorder, ask: Ask) -> _Attempt:
        """All of a row's episodes share one, so none is ahead by luck. If one fails to make it, the next one tries."""
        with policy.attempt.paused():  # the clock of the episode that makes it is running
            await self._starting[row].acquire()
        try:
            if row not in self._starts:
                self._starts[row] = await self._unadvised(row, ask)
            return self._starts[row]
        finally:
            self._starting[row].release()

    async def _unadvised(self, row: Row, ask: Ask) -> _Attempt:
        if (program := _given_program(row)) is not None:
            return await self._scored(program, row)
        reply = await ask(f"{self._task.problem(row)}\n\n{FORMAT}")
        if not reply.text.strip():  # any advice would beat it, for the rest of the run
            raise GraderError("the solver's reply for attempt 0 is empty")
        return await self._written(reply, row)

    async def _advise(
        self, policy: Recorder, messages: list[Mapping[str, Any]], history: _History
    ) -> str:
        """The first reply that calls no tool, without its thinking."""
        for _ in range(self._settings.turns_per_round):
            reply = await policy(messages, self._toolbox.schemas)
            messages.append(reply.message)
            if not calls_in(reply.parts):
                return strip_reasoning(reply.content).strip()
            messages += await self._toolbox.answer(reply.parts, history)
        return ""

    async def _written(self, reply: Completion, row: Row) -> _Attempt:
        if (program := last_program(reply.text)) is None:
            return _Attempt(None, Score(0, "the reply has no complete code block"))
        if reply.cut_short:  # so this may be only a draft
            return _Attempt(None, Score(0, "the reply was cut short"))
        return await self._scored(program, row)

    async def _scored(self, program: str, row: Row) -> _Attempt:
        score = await plugins.call(self._task.score, program, row)
        if not isinstance(score, Score):
            raise BadResultError(f"score should return a tinsmith.Score, not {score!r:.80}")
        return _Attempt(program, score)


def _task_class(named: plugins.Plugin) -> type[AdvisorTask]:
    if isinstance(named, str) and ":" not in named:
        reject_unknown("agent.task", [named], _TASKS, 'Name your own as "module:name"')
        return _TASKS[named]
    found = plugins.load(named, "agent.task")
    if not (
        isinstance(found, type)
        and issubclass(found, AdvisorTask)
        and found.score is not AdvisorTask.score
    ):
        raise UserError(
            f"agent.task: {plugins.name_of(named)} should be a subclass of tinsmith.AdvisorTask "
            "with a method score"
        )
    return found


def _given_program(row: Row) -> str | None:
    if is_blank(program := row.extras.get("program")):
        return None
    if not isinstance(program, str):
        raise UserError(f"its program should be text, not {program!r:.80}")
    return program


def _turn(news: str) -> dict[str, str]:
    return {"role": "user", "content": f"{news} Give short advice for the next attempt."}


def _request(problem: str, best: _Attempt, advice: str) -> str:
    shown = (
        f"The best program so far {best.verdict}:\n{_fenced(best.program)}\n\n"
        if best.program
        else ""
    )
    return f"{problem}\n\n{shown}Advice: {advice}\n\n{FORMAT}"


def _summary(history: _History) -> dict[str, str]:
    """For people who read the trajectory. No model sees it."""
    each = (
        f"Attempt {number} {one.verdict}.\n{_fenced(one.program)}"
        for number, one in enumerate(history.attempts)
    )
    return {"role": "attempts", "content": "\n\n".join(each)}


def _fenced(program: str | None) -> str:
    return f"```python\n{program.rstrip()}\n```" if program else ""


def _metrics(history: _History) -> dict[str, float]:
    start, *advised = history.attempts
    return {
        "start_score": float(start.score.value),
        "best_score": float(history.best.score.value),
        "attempts": len(advised),
        "programs": sum(each.program is not None for each in advised),
        **call_metrics(history),
    }
