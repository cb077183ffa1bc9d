"""Questions that the model answers after it has looked things up, in a local corpus or through a retrieval server."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.base import Environment, Episode, InstructionSettings, Step, add_instruction
from tinsmith.envs.builtin.answer import STRAIGHT, answers, check_answers
from tinsmith.envs.builtin.search.retriever import Retriever, RetrieverSettings
from tinsmith.envs.parsing.answer_format import AnswerFormat, format_of
from tinsmith.envs.parsing.final_answer import Tag, final_answer
from tinsmith.envs.parsing.markup import last_tag_content
from tinsmith.envs.parsing.reasoning import strip_reasoning

_SEARCH = "To look something up, write <search>your query</search>, and the results will follow."
_FORMAT = (
    f"{_SEARCH} When you know the answer, write it in a few words as <answer>your answer</answer>."
)
# All but what gives a number its value, as in -5, 3.5 and 1/2.
_PUNCTUATION = re.compile(rf"(?!(?<=\d)[-./:]\d|(?<![\w.])[-.]\d)[{re.escape(string.punctuation)}]")


class SearchSettings(InstructionSettings, RetrieverSettings):
    pass


class Search(Environment):
    multi_turn = True

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = SearchSettings.parse(config, table)
        self._retriever = Retriever(self._settings, table)

    async def check(self, rows: Sequence[Row]) -> None:
        problems = ErrorCollector()
        with problems.collect():
            check_answers(rows)
        with problems.collect():
            await self._retriever.check()
        problems.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        default = _instruction_for(format_of(row.prompt))
        prompt = add_instruction(row.prompt, self._settings.instruction, default, "<search>")
        return _Enquiry(prompt, max_turns or 4, answers(row), self._retriever)


class _Enquiry(Episode):
    def __init__(
        self, prompt: Messages, max_turns: int, truths: list[str], retriever: Retriever
    ) -> None:
        super().__init__(prompt, max_turns=max_turns, stop=("</search>", "</answer>"))
        self._truths = {_normalised(truth) for truth in truths}
        self._retriever = retriever
        self._format = format_of(prompt)
        self.metrics.update(searches=0, answered=False)

    async def act(self, action: str) -> Step:
        answer = self._answer_in(action)
        if answer is not None:
            self.metrics["answered"] = True
            return Step(reward=float(_normalised(answer) in self._truths))
        if self.turns == self.max_turns:
            return Step()
        content = _instruction_for(self._format)
        if query := last_tag_content(action, "search"):
            self.metrics["searches"] += 1
            content = f"<information>\n{await self._retriever.find(query)}\n</information>"
        return Step([{"role": "user", "content": content}], done=False)

    def _answer_in(self, action: str) -> str | None:
        text = strip_reasoning(action)
        answer = last_tag_content(text, "answer")
        if answer is not None:
            return final_answer(answer) or answer
        if last_tag_content(action, "search") or not _is_own(self._format):
            return None
        answer = final_answer(text, self._format.tags)
        return text if answer is None and self._format.bare and text.strip() else answer


def _is_own(asked: AnswerFormat) -> bool:
    """Says whether the prompt asks for the answer elsewhere than in `<answer>`."""
    return asked.is_stated and Tag("<answer>", "</answer>") not in asked.tags


def _instruction_for(asked: AnswerFormat) -> str:
    return _SEARCH if _is_own(asked) else _FORMAT


def _normalised(text: str) -> str:
    """The usual exact match of question answering, except that an answer such as "A" is not reduced to nothing."""
    words = _PUNCTUATION.sub("", text.lower().translate(STRAIGHT)).split()
    return (
        " ".join([word for word in words if word not in ("a", "an", "the")] or words)
        or text.strip()
    )
