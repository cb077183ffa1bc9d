"""The `advisor` agent: the model advises a frozen solver, and earns the gain in its score.

The prompts and the metrics call each of the solver's programs an attempt. Here that is a
`_Submission`, since an attempt is otherwise a whole rollout.
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from tinsmith.agents.advisor.binary_search import BinarySearch
from tinsmith.agents.advisor.solver import AskSolver, Solver, SolverSettings
from tinsmith.agents.advisor.task import AdvisorTask, Score
from tinsmith.agents.base import Agent, check_template_shows_exchange
from tinsmith.agents.tools.tool import (
    Tool,
    Toolbox,
    ToolContext,
    ToolError,
    call_metrics,
    calls_in,
    truncate_middle,
)
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.grader_errors import BadResultError, GraderError
from tinsmith.core.rows import Row, is_blank
from tinsmith.envs.base import row_error
from tinsmith.envs.builtin.code.environment import FORMAT
from tinsmith.envs.builtin.code.extraction import extract_program
from tinsmith.envs.chat_endpoint import ChatReply
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.envs.registry import EnvironmentRegistry
from tinsmith.rollout.prompt_builder import PromptBuilder
from tinsmith.rollout.recorder import OutOfContextError, Recorder
from tinsmith.rollout.trajectory import Trajectory
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings
from tinsmith.system import plugins

_SYSTEM_MESSAGE = {
    "role": "system",
    "content": "You advise a programmer, who writes a new attempt after each piece of advice. "
    "A higher score is better.",
}
_ADVICE_TOO_LONG = "The advice left the programmer no room to reply, so there is no new attempt."
_TASKS = {"binary_search": BinarySearch}
_MAX_NOTE_CHARS = 500
_MAX_SOURCE_CHARS = 16_000


class AdvisorSettings(SandboxSettings):
    """The `[agent]` table of the `advisor` agent."""

    task: plugins.Plugin
    """`binary_search`, or your own as `module:name`."""
    rounds: PositiveInt = 3
    """Pieces of advice in an episode. It ends sooner if the context fills."""
    turns_per_round: PositiveInt = 3
    """The advisor's replies in one round. With 1 there is no tool, and any chat template will
    do."""
    command_timeout: PositiveFloat = 10.0
    """Seconds for one command in the sandbox."""
    solver: SolverSettings = Field(default_factory=SolverSettings)
    """The frozen model that writes the programs."""


@dataclass(frozen=True)
class _Submission:
    """One reply of the solver: its program, if it has one, and the score."""

    program: str | None
    score: Score

    @property
    def verdict(self) -> str:
        """The score and its note, as the end of a sentence."""
        note = truncate_middle(self.score.note, _MAX_NOTE_CHARS)
        verdict = f"scored {self.score.value:.4g}"
        return f"{verdict} ({note})" if note else verdict


@dataclass(eq=False)
class _AdvisorContext(ToolContext):
    """An episode's submissions, of which the first was written without advice."""

    submissions: list[_Submission] = field(default_factory=list)

    @property
    def best(self) -> _Submission:
        """The submission with the highest score. Of equals, it is the latest with a program."""
        return max(
            reversed(self.submissions),
            key=lambda submission: (submission.score.value, submission.program is not None),
        )

    @property
    def latest_result(self) -> str:
        return f"Attempt {len(self.submissions) - 1} {self.submissions[-1].verdict}."


# This function is the advisor's tool, so the model sees its name, `attempt` and its docstring.
async def get_call_code(attempt: int, context: _AdvisorContext) -> str:
    """Gives the source of an attempt, by its number."""
    last = len(context.submissions) - 1
    if not 0 <= attempt <= last:
        raise ToolError(f"there is no attempt {attempt}. The first is 0 and the last is {last}")
    return context.submissions[attempt].program or "That attempt has no program."


class AdvisorAgent(Agent):
    """Plays rounds of advice, each of which earns what it adds to the solver's best score."""

    uses_environment = False

    def __init__(self, config: Mapping[str, Any], environments: EnvironmentRegistry) -> None:
        super().__init__(config, environments)
        self._settings = settings = AdvisorSettings.parse(config, "agent")
        self._sandbox = ConfiguredSandbox(settings, "agent")
        self._task = _load_task_class(settings.task)(self._sandbox, settings.command_timeout)
        self._solver = Solver(settings.solver)
        tools = [Tool(get_call_code)] if settings.turns_per_round > 1 else []
        self._toolbox = Toolbox(tools, _MAX_SOURCE_CHARS)
        self._baselines: dict[Row, _Submission] = {}
        self._baseline_locks: defaultdict[Row, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check(self, rows: Sequence[Row]) -> None:
        errors = ErrorCollector()
        errors.map(rows, self._check_row)
        with errors.collect():
            await self._sandbox.check()
        with errors.collect():
            await self._solver.check()
        errors.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...] | None:
        return ("program", "n") if type(self._task) is BinarySearch else None

    def check_template(self, prompt_builder: PromptBuilder) -> None:
        if self._toolbox.schemas:
            remedy = "set agent.turns_per_round = 1 to do without get_call_code"
            check_template_shows_exchange(
                prompt_builder, self._toolbox.schemas, system=[_SYSTEM_MESSAGE], remedy=remedy
            )

    async def with_first_prompt(self, row: Row) -> Row:
        """Returns the row with its first prompt, less the baseline's score, which is not known."""
        prompt = [_SYSTEM_MESSAGE, _advice_request(self._task.problem(row))]
        return Row(prompt, {"tools": self._toolbox.schemas}, origin=row.origin)

    async def play(self, row: Row, policy: Recorder) -> Trajectory:
        """Plays the rounds, or as many as fit in the context."""
        ask_solver = self._solver.for_episode(policy)
        problem = self._task.problem(row)
        baseline = await self._baseline(row, policy, ask_solver)
        context = _AdvisorContext(row, submissions=[baseline])
        messages: list[Mapping[str, Any]] = [_SYSTEM_MESSAGE]
        out_of_context = False

        def current_trajectory() -> Trajectory:
            transcript = [*messages, _submissions_message(context)]
            return Trajectory(
                policy.turns, transcript, _metrics(context), out_of_context, can_pass=False
            )

        policy.trajectory_so_far = current_trajectory
        feedback = f"{problem}\n\n{context.latest_result}"
        for rounds_left in reversed(range(self._settings.rounds)):
            messages.append(_advice_request(feedback))
            try:
                advice = await self._sample_advice(policy, messages, context)
            except OutOfContextError:
                if not policy.turns:
                    raise
                out_of_context = True
                break
            if not advice:
                feedback = "You gave no advice, so there is no new attempt."
                continue
            best = context.best
            try:
                reply = await ask_solver(_solver_request(problem, best, advice))
            except OutOfContextError:
                feedback = _ADVICE_TOO_LONG
                continue
            if rounds_left == 0:
                await policy.attempt.enter_grading()
            submission = await self._score_reply(reply, row)
            context.submissions.append(submission)
            policy.add_reward(max(0.0, float(submission.score.value - best.score.value)))
            feedback = context.latest_result
        return current_trajectory()

    def _check_row(self, row: Row) -> None:
        try:
            self._task.problem(row)
            _starting_program(row)
        except UserError as error:
            raise row_error(row, str(error)) from error

    async def _baseline(self, row: Row, policy: Recorder, ask_solver: AskSolver) -> _Submission:
        """Returns the submission without advice, which all of the row's episodes share.

        So no episode is ahead by luck. If one fails to make it, the next one tries.
        """
        lock = self._baseline_locks[row]
        with policy.attempt.paused():  # Only the episode that makes it is charged for the time.
            await lock.acquire()
        try:
            if row not in self._baselines:
                self._baselines[row] = await self._create_baseline(row, ask_solver)
            return self._baselines[row]
        finally:
            lock.release()

    async def _create_baseline(self, row: Row, ask_solver: AskSolver) -> _Submission:
        program = _starting_program(row)
        if program is not None:
            return await self._score_program(program, row)
        reply = await ask_solver(f"{self._task.problem(row)}\n\n{FORMAT}")
        if not reply.text.strip():  # Any advice would beat it, for the rest of the run.
            raise GraderError("the solver's reply for attempt 0 is empty")
        return await self._score_reply(reply, row)

    async def _sample_advice(
        self, policy: Recorder, messages: list[Mapping[str, Any]], context: _AdvisorContext
    ) -> str:
        """Returns the round's first reply that calls no tool, without its reasoning, or else "".

        Every reply and tool result is appended to `messages`.
        """
        for _ in range(self._settings.turns_per_round):
            reply = await policy(messages, self._toolbox.schemas)
            messages.append(reply.message)
            if not calls_in(reply.parts):
                return strip_reasoning(reply.content).strip()
            messages += await self._toolbox.run_calls(reply.parts, context)
        return ""

    async def _score_reply(self, reply: ChatReply, row: Row) -> _Submission:
        program = extract_program(reply.text)
        if program is None:
            return _Submission(None, Score(0, "the reply has no complete code block"))
        if reply.truncated:  # The program may then be only a draft.
            return _Submission(None, Score(0, "the reply was cut short"))
        return await self._score_program(program, row)

    async def _score_program(self, program: str, row: Row) -> _Submission:
        score = await plugins.call(self._task.score, program, row)
        if not isinstance(score, Score):
            raise BadResultError(f"score should return a tinsmith.Score, not {score!r:.80}")
        return _Submission(program, score)


def _load_task_class(plugin: plugins.Plugin) -> type[AdvisorTask]:
    if isinstance(plugin, str) and ":" not in plugin:
        reject_unknown("agent.task", [plugin], _TASKS, 'Name your own as "module:name"')
        return _TASKS[plugin]
    loaded = plugins.load(plugin, "agent.task")
    if (
        isinstance(loaded, type)
        and issubclass(loaded, AdvisorTask)
        and loaded.score is not AdvisorTask.score
    ):
        return loaded
    raise UserError(
        f"agent.task: {plugins.name_of(plugin)} should be a subclass of tinsmith.AdvisorTask "
        "with a method score"
    )


def _starting_program(row: Row) -> str | None:
    """Returns the row's `program` column, which then serves as the baseline."""
    program = row.extras.get("program")
    if is_blank(program):
        return None
    if not isinstance(program, str):
        raise UserError(f"its program should be text, not {program!r:.80}")
    return program


def _advice_request(feedback: str) -> dict[str, str]:
    return {"role": "user", "content": f"{feedback} Give short advice for the next attempt."}


def _solver_request(problem: str, best: _Submission, advice: str) -> str:
    paragraphs = [problem]
    if best.program:
        paragraphs.append(f"The best program so far {best.verdict}:\n{_code_block(best.program)}")
    paragraphs += [f"Advice: {advice}", FORMAT]
    return "\n\n".join(paragraphs)


def _submissions_message(context: _AdvisorContext) -> dict[str, str]:
    """Returns a message with every program, for readers of the trajectory. No model sees it."""
    paragraphs = [
        f"Attempt {number} {submission.verdict}.\n{_code_block(submission.program)}"
        for number, submission in enumerate(context.submissions)
    ]
    return {"role": "attempts", "content": "\n\n".join(paragraphs)}


def _code_block(program: str | None) -> str:
    return f"```python\n{program.rstrip()}\n```" if program else ""


def _metrics(context: _AdvisorContext) -> dict[str, float]:
    baseline, *advised = context.submissions
    return {
        "start_score": float(baseline.score.value),
        "best_score": float(context.best.score.value),
        "attempts": len(advised),
        "programs": sum(submission.program is not None for submission in advised),
        **call_metrics(context),
    }
