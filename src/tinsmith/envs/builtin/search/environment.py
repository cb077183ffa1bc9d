"""The `search` environment, in which the model looks things up before it answers."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.base import (
    Environment,
    Episode,
    InstructionSettings,
    StepResult,
    add_instruction,
)
from tinsmith.envs.builtin.answer import ASCII_PUNCTUATION, accepted_answers, check_answers
from tinsmith.envs.builtin.search.retriever import Retriever, RetrieverSettings
from tinsmith.envs.parsing.answer_format import AnswerFormat, requested_format
from tinsmith.envs.parsing.final_answer import Tag, final_answer
from tinsmith.envs.parsing.markup import last_tag_content
from tinsmith.envs.parsing.reasoning import strip_reasoning

_DEFAULT_MAX_TURNS = 4
_HOW_TO_SEARCH = (
    "To look something up, write <search>your query</search>, and the results will follow."
)
_HOW_TO_ANSWER = (
    "When you know the answer, write it in a few words as <answer>your answer</answer>."
)
# All punctuation but that which gives a number its value, as in -5, 3.5 and 1/2.
_PUNCTUATION = re.compile(rf"(?!(?<=\d)[-./:]\d|(?<![\w.])[-.]\d)[{re.escape(string.punctuation)}]")


class SearchSettings(InstructionSettings, RetrieverSettings):
    """The `[environment.config.search]` table."""


class SearchEnvironment(Environment):
    """Answers each `<search>` with passages, and gives 1 for an exact match of the answer."""

    multi_turn = True

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = SearchSettings.parse(config, table)
        self._retriever = Retriever(self._settings, table)

    async def check(self, rows: Sequence[Row]) -> None:
        errors = ErrorCollector()
        with errors.collect():
            check_answers(rows)
        with errors.collect():
            await self._retriever.check()
        errors.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        default = _default_instruction(requested_format(row.prompt))
        prompt = add_instruction(row.prompt, self._settings.instruction, default, "<search>")
        truths = accepted_answers(row)
        return _SearchEpisode(prompt, max_turns or _DEFAULT_MAX_TURNS, truths, self._retriever)


class _SearchEpisode(Episode):
    def __init__(
        self, prompt: Messages, max_turns: int, truths: list[str], retriever: Retriever
    ) -> None:
        super().__init__(prompt, max_turns=max_turns, stop=("</search>", "</answer>"))
        self._truths = {_normalize(truth) for truth in truths}
        self._retriever = retriever
        self._format = requested_format(prompt)
        self.metrics.update(searches=0, answered=False)

    async def act(self, action: str) -> StepResult:
        """Grades an answer, or runs a search, or else repeats the instruction."""
        answer = self._extract_answer(action)
        if answer is not None:
            self.metrics["answered"] = True
            return StepResult(reward=float(_normalize(answer) in self._truths))
        if self.turns == self.max_turns:
            return StepResult()
        query = last_tag_content(action, "search")
        if query:
            self.metrics["searches"] += 1
            content = f"<information>\n{await self._retriever.search(query)}\n</information>"
        else:
            content = _default_instruction(self._format)
        return StepResult([{"role": "user", "content": content}], done=False)

    def _extract_answer(self, action: str) -> str | None:
        text = strip_reasoning(action)
        answer = last_tag_content(text, "answer")
        if answer is not None:
            return final_answer(answer) or answer
        if last_tag_content(action, "search") or not _is_own_format(self._format):
            return None
        answer = final_answer(text, self._format.tags)
        if answer is None and self._format.bare and text.strip():
            return text
        return answer


def _is_own_format(requested: AnswerFormat) -> bool:
    """Returns whether the prompt asks for the answer elsewhere than in `<answer>`."""
    return requested.is_stated and Tag("<answer>", "</answer>") not in requested.tags


def _default_instruction(requested: AnswerFormat) -> str:
    if _is_own_format(requested):
        return _HOW_TO_SEARCH
    return f"{_HOW_TO_SEARCH} {_HOW_TO_ANSWER}"


def _normalize(text: str) -> str:
    """Normalizes for question answering's usual exact match, but never reduces "A" to nothing."""
    words = _PUNCTUATION.sub("", text.lower().translate(ASCII_PUNCTUATION)).split()
    without_articles = [word for word in words if word not in ("a", "an", "the")]
    return " ".join(without_articles or words) or text.strip()
