"""Questions about a SQLite database, which the model may query before it gives one query as its solution."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, PositiveFloat

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.core.rows import Messages, Row
from tinsmith.core.settings import Settings
from tinsmith.envs.base import (
    Environment,
    Episode,
    InstructionSettings,
    Step,
    add_instruction,
    ground_truth,
    message_text,
    row_error,
)
from tinsmith.envs.builtin.text2sql.query import Form, too_slow
from tinsmith.envs.parsing.answer_format import format_of
from tinsmith.envs.parsing.final_answer import final_answer, inside_tags
from tinsmith.envs.parsing.markup import last_code_block, last_tag_content
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.envs.worker_pool import WorkerPool

_LAYOUTS = {
    "synsql": "SynSQL-2.5M/databases",
    "spider": "spider/database",
    "bird": "bird/train/train_databases",
}
_SCHEMA = (
    "SELECT sql || ';' FROM sqlite_master WHERE type IN ('table', "
    "'view') AND name NOT GLOB 'sqlite_*'"
)
_SOLVE = "Answer with one SQLite query, like this: <solution>SELECT ...</solution>"
_EXPLORE = "To see a query's result first, write <sql>SELECT ...</sql>"
_EXPLORING_SECONDS = 5
_ASKS_FOR_A_MARK = re.compile(r"\\boxed|[\"'`](?:answer:|####)", re.IGNORECASE)
_ASKS_FOR_A_BLOCK = re.compile(
    r"\bcode block\b|```sql(?!\s+(?:create|select|with|insert)\s+[^\s.])", re.IGNORECASE
)


class Example(Settings):
    question: str
    """What the user asks in that turn."""
    answer: str
    """The query that the assistant is shown to give."""


class Text2SqlSettings(InstructionSettings):
    db_path: str
    """A database file, a `.sql` script that builds one, or a folder of databases."""
    timeout: PositiveFloat = 30
    """Seconds of processor time for a solution or a gold query. A `<sql>` query has at most 5."""
    examples: list[Example] = Field(default_factory=list)
    """Shown as earlier turns, in the place of the instruction on solutions. Not with a folder."""


class Text2Sql(Environment):
    multi_turn = True

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = settings = Text2SqlSettings.parse(config, table)
        self._key = f"{table}.db_path"
        if not os.path.exists(settings.db_path):
            raise UserError(f"{self._key}: {settings.db_path} does not exist")
        self._is_folder = os.path.isdir(settings.db_path)
        if self._is_folder and settings.examples:
            raise UserError(
                f"{table}.examples are about one database, so db_path cannot be a folder"
            )
        self._known: dict[tuple[str, str], str] = {}
        # SQLite checks its time only between steps, and one step can take long, so the worker has a limit as well.
        warm_up = (os.devnull if self._is_folder else settings.db_path, "SELECT 1", "preview", 1)
        self._workers = WorkerPool(
            "tinsmith.envs.builtin.text2sql.query:query", 2 * settings.timeout + 1, warm_up
        )

    async def check(self, rows: Sequence[Row]) -> None:
        problems = ErrorCollector()
        problems.map(rows, _gold)
        databases = problems.map(rows, lambda row: (self._database(row), self._is_skyrls(row)))
        first = [database for database, _ in databases[:1]]
        shown = [database for database, is_skyrls in databases if not is_skyrls]
        for database in dict.fromkeys([*first, *shown]):
            try:
                if not await self._fact(database, _SCHEMA, "lines"):
                    raise GraderError("it has no tables")
            except GraderError as error:
                problems.add(
                    UserError(
                        f"{self._key}: {database} is no usable SQLite database or script: {error}"
                    )
                )
        problems.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return ("db_id", "data") if self._is_folder else ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        database, max_turns = self._database(row), max_turns or 5
        try:  # before any sampling, so that all of the row's episodes fail alike
            expected = await self._fact(database, _gold(row), "digest")
        except GraderError as error:
            raise GraderError(f"{row.origin or 'a row'}: the gold query failed: {error}") from None
        prompt = await self.prompt(row, max_turns)
        return _Session(prompt, max_turns, self, database, expected, self._is_skyrls(row))

    async def prompt(self, row: Row, max_turns: int | None) -> Messages:
        examples = self._settings.examples
        needs_format = not examples and not _has_own_format(row.prompt)
        default = "\n".join(
            text for text, needed in ((_SOLVE, needs_format), (_EXPLORE, max_turns != 1)) if needed
        )
        prompt = _with_examples(
            add_instruction(row.prompt, self._settings.instruction, default, "<solution>"), examples
        )
        if self._is_skyrls(row) or any(
            "create table" in message_text(message).lower() for message in prompt
        ):
            return prompt
        return _with_schema(prompt, await self._fact(self._database(row), _SCHEMA, "lines"))

    def close(self) -> None:
        self._workers.close()

    async def query(self, database: str, sql: str, form: Form) -> tuple[str | None, str | None]:
        """Gives the result, or else what is wrong with the query."""
        seconds = (
            min(self._settings.timeout, _EXPLORING_SECONDS)
            if form == "preview"
            else self._settings.timeout
        )
        try:
            result, problem = await self._workers.call(database, sql, form, seconds)
        except TimeoutError:
            return None, too_slow(seconds)
        return result, problem

    async def _fact(self, database: str, sql: str, form: Form) -> str:
        """The result of a query that has to work, and does not change."""
        if (database, sql) not in self._known:
            result, problem = await self.query(database, sql, form)
            if result is None:
                raise GraderError(problem)
            self._known[database, sql] = result
        return self._known[database, sql]

    def _is_skyrls(self, row: Row) -> bool:
        return self._is_folder and bool(row.extras.get("data"))

    def _database(self, row: Row) -> str:
        if not self._is_folder:
            return self._settings.db_path
        name, layout = str(row.extras.get("db_id") or ""), str(row.extras.get("data") or "")
        if name in ("", "..") or os.sep in name:
            raise row_error(
                row,
                f"{self._key} is a folder, so the row needs a database's name as db_id, "
                f"not {name!r}",
            )
        if layout and layout not in _LAYOUTS:
            raise row_error(
                row, f"its `data` should be one of {', '.join(_LAYOUTS)}, not {layout!r:.80}"
            )
        path = os.path.join(
            self._settings.db_path, _LAYOUTS.get(layout, ""), name, f"{name}.sqlite"
        )
        if not os.path.isfile(path):
            raise row_error(row, f"its database {path} does not exist. Check {self._key}")
        return path


class _Session(Episode):
    def __init__(
        self,
        prompt: Messages,
        max_turns: int,
        owner: Text2Sql,
        database: str,
        expected: str,
        strict: bool,
    ) -> None:
        super().__init__(prompt, max_turns=max_turns, stop=("</sql>", "</solution>"))
        self._owner, self._database, self._expected, self._strict = (
            owner,
            database,
            expected,
            strict,
        )
        self._actions: list[str] = []
        self._has_own_format = _has_own_format(prompt)
        self.metrics.update(queries=0, well_formed=False, correct=False)

    async def act(self, action: str) -> Step:
        if self._strict and not self._has_own_format:
            if (
                "think>" not in action and strip_reasoning(action) != action
            ):  # other markup stands for SkyRL's <think>
                self._actions.append(f"<think></think>{strip_reasoning(action)}")
            else:
                self._actions.append(action)
            ended, solution = (
                "<solution>" in action and "</solution>" in action,
                _skyrls_solution(self._actions),
            )
        else:
            solution = _query(strip_reasoning(action), "solution")
            if solution is None and self._has_own_format and _query(action, "sql") is None:
                solution = _own_solution(strip_reasoning(action), self.prompt)
            ended = solution is not None
        if ended or self.turns == self.max_turns:
            if solution is None:
                return Step(reward=-1.0)
            result, _ = await self._owner.query(self._database, solution, "digest")
            self.metrics.update(well_formed=True, correct=result == self._expected)
            return Step(reward=float(result == self._expected))
        solve = (
            "Give your solution in the form that was asked for." if self._has_own_format else _SOLVE
        )
        text = f"That has neither a query nor a solution. {solve}\n{_EXPLORE}"
        if (asked := _query(action, "sql")) is not None:
            self.metrics["queries"] += 1
            result, problem = await self._owner.query(self._database, asked, "preview")
            text = f"Error: {problem}" if result is None else result
        content = (
            f"<observation>{text}\n<reminder>Turns left: "
            f"{self.max_turns - self.turns}</reminder></observation>"
        )
        return Step([{"role": "user", "content": content}], done=False)


def _query(text: str, tag: str) -> str | None:
    inside = last_tag_content(text, tag)
    return inside and (last_code_block(inside, "sql") or inside)


def _has_own_format(prompt: Messages) -> bool:
    """Says whether the prompt asks for the query elsewhere than in `<solution>`."""
    text = "\n".join(map(message_text, prompt))
    asked = format_of(prompt)
    is_stated = (
        asked.tags or asked.bare or _ASKS_FOR_A_BLOCK.search(text) or _ASKS_FOR_A_MARK.search(text)
    )
    return bool(is_stated) and "<solution>" not in text.lower()


def _own_solution(text: str, prompt: Messages) -> str | None:
    """Returns the query of a reply that follows the prompt's own format."""
    asked = format_of(prompt)
    inside = inside_tags(text, asked.tags)
    if inside is not None:
        return last_code_block(inside, "sql") or inside
    if "Answer:" in text:  # a query may have several lines
        return last_code_block(text, "sql") or text.rpartition("Answer:")[2].strip()
    return (
        last_code_block(text, "sql")
        or final_answer(text)
        or (text.strip() if asked.bare else None)
        or None
    )


def _skyrls_solution(actions: Sequence[str]) -> str | None:
    """None if the episode is malformed. An observation that the model makes up counts as one that it was given."""
    transcript = "</observation>".join(actions)
    before, *after = transcript.split("<solution>")
    if len(after) != 1 or after[0].count("</solution>") != 1:
        return None
    solution = after[0].partition("</solution>")[0]
    if re.search(r"</?(think|sql|observation)\b", solution, re.IGNORECASE):
        return None
    has_thought = "</think>" in transcript.partition("<think>")[2]
    skips_thought = re.search(r"</observation>(?!\s*<think>)", before, re.IGNORECASE)
    return None if skips_thought or not has_thought else solution


def _gold(row: Row) -> str:
    if not isinstance(gold := ground_truth(row), str):
        raise row_error(row, f"its answer should be the text of a SQL query, not {gold!r:.80}")
    return gold


def _first_question(prompt: Messages) -> int:
    return next(
        (index for index, message in enumerate(prompt) if message["role"] == "user"),
        len(prompt) - 1,
    )


def _with_examples(prompt: Messages, examples: Sequence[Example]) -> Messages:
    """As earlier turns, which small models follow where they ignore an instruction."""
    index, turns = _first_question(prompt), []
    for example in examples:
        turns.append({"role": "user", "content": example.question})
        turns.append({"role": "assistant", "content": f"<solution>{example.answer}</solution>"})
    return [*prompt[:index], *turns, *prompt[index:]]


def _with_schema(prompt: Messages, schema: str) -> Messages:
    index = _first_question(prompt)
    message = {**prompt[index], "content": f"{schema}\n\n{message_text(prompt[index])}"}
    return [*prompt[:index], message, *prompt[index + 1 :]]
