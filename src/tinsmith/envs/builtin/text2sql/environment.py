"""The `text2sql` environment, for questions about a SQLite database.

The model may run queries to explore, and then gives one query as its solution.
"""

import functools
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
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
    StepResult,
    add_instruction,
    ground_truth,
    message_text,
    prompt_text,
    row_error,
)
from tinsmith.envs.builtin.text2sql.query import QueryResult, ResultForm, timed_out
from tinsmith.envs.parsing.answer_format import requested_format
from tinsmith.envs.parsing.final_answer import final_answer, inside_tags
from tinsmith.envs.parsing.markup import last_code_block, last_tag_content
from tinsmith.envs.parsing.reasoning import strip_reasoning
from tinsmith.envs.worker_pool import WorkerPool

# Where the databases are under `db_path`, for each value of the `data` column of SkyRL's rows.
_SKYRL_FOLDERS = {
    "synsql": "SynSQL-2.5M/databases",
    "spider": "spider/database",
    "bird": "bird/train/train_databases",
}
_SCHEMA_QUERY = (
    "SELECT sql || ';' FROM sqlite_master "
    "WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
)
_HOW_TO_SOLVE = "Answer with one SQLite query, like this: <solution>SELECT ...</solution>"
_HOW_TO_EXPLORE = "To see a query's result first, write <sql>SELECT ...</sql>"
_DEFAULT_MAX_TURNS = 5
_PREVIEW_SECONDS = 5
_ASKS_FOR_A_MARK = re.compile(r"\\boxed|[\"'`](?:answer:|####)", re.IGNORECASE)
_ASKS_FOR_A_BLOCK = re.compile(
    r"\bcode block\b|```sql(?!\s+(?:create|select|with|insert)\s+[^\s.])", re.IGNORECASE
)


class Example(Settings):
    """A question and its query, which the prompt shows as an earlier turn."""

    question: str
    """What the user asks in that turn."""
    answer: str
    """The query that the assistant is shown to give."""


class Text2SqlSettings(InstructionSettings):
    """The `[environment.config.text2sql]` table."""

    db_path: str
    """A database file, a `.sql` script that builds one, or a folder of databases."""
    timeout: PositiveFloat = 30
    """Seconds of processor time for a solution or a gold query. A `<sql>` query has at most 5."""
    examples: list[Example] = Field(default_factory=list)
    """Shown as earlier turns, in the place of the instruction on solutions. Not with a folder."""


class Text2SqlEnvironment(Environment):
    """Gives 1 if the solution has the gold query's rows, 0 if not, and -1 for no solution."""

    multi_turn = True

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = settings = Text2SqlSettings.parse(config, table)
        self._db_path_key = f"{table}.db_path"
        if not os.path.exists(settings.db_path):
            raise UserError(f"{self._db_path_key}: {settings.db_path} does not exist")
        self._is_folder = os.path.isdir(settings.db_path)
        if self._is_folder and settings.examples:
            raise UserError(
                f"{table}.examples are about one database, so db_path cannot be a folder"
            )
        self._cached_results: dict[tuple[str, str], str] = {}  # by database and query
        warm_up_database = os.devnull if self._is_folder else settings.db_path
        # SQLite checks its time only between steps, and one step can take long. So the worker has a
        # time limit as well.
        self._workers = WorkerPool(
            "tinsmith.envs.builtin.text2sql.query:run_query",
            timeout=2 * settings.timeout + 1,
            warm_up_args=(warm_up_database, "SELECT 1", "preview", 1),
        )

    async def check(self, rows: Sequence[Row]) -> None:
        """Checks the rows, the first database, and every one whose schema a prompt may show."""
        errors = ErrorCollector()
        errors.map(rows, _gold_query)
        located = errors.map(rows, lambda row: (self._database(row), self._is_skyrl_row(row)))
        first = [database for database, _ in located[:1]]
        shown = [database for database, is_skyrl_row in located if not is_skyrl_row]
        for database in dict.fromkeys([*first, *shown]):
            with errors.collect():
                await self._check_database(database)
        errors.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return ("db_id", "data") if self._is_folder else ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        database = self._database(row)
        max_turns = max_turns or _DEFAULT_MAX_TURNS
        # The gold query runs before any sampling, so that all of the row's episodes fail alike.
        try:
            expected = await self._cached_query(database, _gold_query(row), "digest")
        except GraderError as error:
            raise GraderError(f"{row.origin or 'a row'}: the gold query failed: {error}") from None
        prompt = await self.prompt(row, max_turns)
        run_query = functools.partial(self._query, database)
        return _Text2SqlEpisode(prompt, max_turns, run_query, expected, self._is_skyrl_row(row))

    async def prompt(self, row: Row, max_turns: int | None) -> Messages:
        """Returns the row's prompt with the instruction, the examples and the schema."""
        examples = self._settings.examples
        default = []
        if not examples and not _has_own_format(row.prompt):
            default.append(_HOW_TO_SOLVE)
        if max_turns != 1:
            default.append(_HOW_TO_EXPLORE)
        instruction = self._settings.instruction
        prompt = add_instruction(row.prompt, instruction, "\n".join(default), "<solution>")
        prompt = _with_examples(prompt, examples)
        if self._is_skyrl_row(row) or "create table" in prompt_text(prompt).lower():
            return prompt
        return _with_schema(prompt, await self._schema(self._database(row)))

    def close(self) -> None:
        self._workers.close()

    async def _check_database(self, database: str) -> None:
        try:
            if not await self._schema(database):
                raise GraderError("it has no tables")
        except GraderError as error:
            raise UserError(
                f"{self._db_path_key}: {database} is no usable SQLite database or script: {error}"
            ) from None

    async def _query(self, database: str, sql: str, form: ResultForm) -> QueryResult:
        seconds = self._settings.timeout
        if form == "preview":
            seconds = min(seconds, _PREVIEW_SECONDS)
        try:
            return QueryResult(*await self._workers.call(database, sql, form, seconds))
        except TimeoutError:
            return timed_out(seconds)

    async def _cached_query(self, database: str, sql: str, form: ResultForm) -> str:
        """Returns the result of a query that has to work, and raises `GraderError` if it fails."""
        if (database, sql) not in self._cached_results:
            result = await self._query(database, sql, form)
            if result.text is None:
                raise GraderError(result.error)
            self._cached_results[database, sql] = result.text
        return self._cached_results[database, sql]

    async def _schema(self, database: str) -> str:
        return await self._cached_query(database, _SCHEMA_QUERY, "lines")

    def _is_skyrl_row(self, row: Row) -> bool:
        return self._is_folder and bool(row.extras.get("data"))

    def _database(self, row: Row) -> str:
        """Returns the path of the row's database, and raises `UserError` if it has none."""
        db_path = self._settings.db_path
        if not self._is_folder:
            return db_path
        name = str(row.extras.get("db_id") or "")
        data_set = str(row.extras.get("data") or "")
        if name in ("", "..") or os.sep in name:
            raise row_error(
                row,
                f"{self._db_path_key} is a folder, so the row needs a database's name as db_id, "
                f"not {name!r}",
            )
        if data_set and data_set not in _SKYRL_FOLDERS:
            known = ", ".join(_SKYRL_FOLDERS)
            raise row_error(row, f"its `data` should be one of {known}, not {data_set!r:.80}")
        path = os.path.join(db_path, _SKYRL_FOLDERS.get(data_set, ""), name, f"{name}.sqlite")
        if not os.path.isfile(path):
            raise row_error(row, f"its database {path} does not exist. Check {self._db_path_key}")
        return path


class _Text2SqlEpisode(Episode):
    def __init__(
        self,
        prompt: Messages,
        max_turns: int,
        run_query: Callable[[str, ResultForm], Awaitable[QueryResult]],
        expected_digest: str,
        is_skyrl_row: bool,
    ) -> None:
        super().__init__(prompt, max_turns=max_turns, stop=("</sql>", "</solution>"))
        self._run_query = run_query
        self._expected_digest = expected_digest
        self._has_own_format = _has_own_format(prompt)
        self._uses_skyrl_format = is_skyrl_row and not self._has_own_format
        self._actions: list[str] = []  # SkyRL's format is judged over the whole episode.
        self.metrics.update(queries=0, well_formed=False, correct=False)

    async def act(self, action: str) -> StepResult:
        """Grades a solution, or shows a query's result, or else repeats the instruction."""
        if self._uses_skyrl_format:
            self._actions.append(_with_think_tags(action))
            solution = _skyrl_solution(self._actions)
            has_ended = "<solution>" in action and "</solution>" in action
        else:
            solution = self._extract_solution(action)
            has_ended = solution is not None
        if has_ended or self.turns == self.max_turns:
            return StepResult(reward=await self._grade(solution))
        text = await self._explore(action)
        reminder = f"<reminder>Turns left: {self.max_turns - self.turns}</reminder>"
        content = f"<observation>{text}\n{reminder}</observation>"
        return StepResult([{"role": "user", "content": content}], done=False)

    def _extract_solution(self, action: str) -> str | None:
        text = strip_reasoning(action)
        solution = _tagged_query(text, "solution")
        if solution is None and self._has_own_format and _tagged_query(action, "sql") is None:
            return _solution_in_own_format(text, self.prompt)
        return solution

    async def _grade(self, solution: str | None) -> float:
        if solution is None:
            return -1.0
        result = await self._run_query(solution, "digest")
        is_correct = result.text == self._expected_digest
        self.metrics.update(well_formed=True, correct=is_correct)
        return float(is_correct)

    async def _explore(self, action: str) -> str:
        """Returns what the model is told after a reply that has no solution."""
        sql = _tagged_query(action, "sql")
        if sql is None:
            how_to_solve = _HOW_TO_SOLVE
            if self._has_own_format:
                how_to_solve = "Give your solution in the form that was asked for."
            return f"That has neither a query nor a solution. {how_to_solve}\n{_HOW_TO_EXPLORE}"
        self.metrics["queries"] += 1
        result = await self._run_query(sql, "preview")
        return f"Error: {result.error}" if result.text is None else result.text


def _tagged_query(text: str, tag: str) -> str | None:
    """Returns the query in the last such tag, without a code fence around it."""
    content = last_tag_content(text, tag)
    return content and (last_code_block(content, "sql") or content)


def _has_own_format(prompt: Messages) -> bool:
    """Returns whether the prompt asks for the query elsewhere than in `<solution>`."""
    text = prompt_text(prompt)
    if "<solution>" in text.lower():
        return False
    requested = requested_format(prompt)
    if requested.tags or requested.bare:
        return True
    return bool(_ASKS_FOR_A_BLOCK.search(text) or _ASKS_FOR_A_MARK.search(text))


def _solution_in_own_format(text: str, prompt: Messages) -> str | None:
    """Returns the query of a reply that follows the prompt's own format."""
    requested = requested_format(prompt)
    content = inside_tags(text, requested.tags)
    if content is not None:
        return last_code_block(content, "sql") or content
    block = last_code_block(text, "sql")
    if block:
        return block
    if "Answer:" in text:  # A query may have several lines, and `final_answer` would take one.
        return text.rpartition("Answer:")[2].strip()
    bare_query = text.strip() if requested.bare else None
    return final_answer(text) or bare_query or None


def _with_think_tags(action: str) -> str:
    """Replaces reasoning in another model's markup by the `<think>` that SkyRL's format needs."""
    if "think>" in action:
        return action
    text = strip_reasoning(action)
    return action if text == action else f"<think></think>{text}"


def _skyrl_solution(actions: Sequence[str]) -> str | None:
    """Returns the solution of an episode in SkyRL's format, or None if the episode breaks it.

    An observation that the model makes up counts as one that it was given.
    """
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


def _gold_query(row: Row) -> str:
    gold = ground_truth(row)
    if not isinstance(gold, str):
        raise row_error(row, f"its answer should be the text of a SQL query, not {gold!r:.80}")
    return gold


def _first_question_index(prompt: Messages) -> int:
    """Returns the index of the first user message, or else of the last message."""
    for index, message in enumerate(prompt):
        if message["role"] == "user":
            return index
    return len(prompt) - 1


def _with_examples(prompt: Messages, examples: Sequence[Example]) -> Messages:
    """Adds the examples as earlier turns, which small models follow better than an instruction."""
    index = _first_question_index(prompt)
    turns = []
    for example in examples:
        turns.append({"role": "user", "content": example.question})
        turns.append({"role": "assistant", "content": f"<solution>{example.answer}</solution>"})
    return [*prompt[:index], *turns, *prompt[index:]]


def _with_schema(prompt: Messages, schema: str) -> Messages:
    index = _first_question_index(prompt)
    message = {**prompt[index], "content": f"{schema}\n\n{message_text(prompt[index])}"}
    return [*prompt[:index], message, *prompt[index + 1 :]]
