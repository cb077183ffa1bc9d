"""Questions that the model answers after it has looked things up, in a local corpus or through a retrieval server."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.rows import Messages, Row
from tinsmith.envs.answer import STRAIGHT, answers, check_answers
from tinsmith.envs.base import Environment, Episode, Instructions, Step, conclusion, instructed, tagged
from tinsmith.envs.retrieval import Retriever, RetrieverSettings

_FORMAT = (
    "To look something up, write <search>your query</search>, and the results will follow. "
    "When you know the answer, write it in a few words as <answer>your answer</answer>."
)
# All but what gives a number its value, as in -5, 3.5 and 1/2.
_PUNCTUATION = re.compile(rf"(?!(?<=\d)[-./:]\d|(?<![\w.])[-.]\d)[{re.escape(string.punctuation)}]")


class SearchSettings(Instructions, RetrieverSettings):
    pass


class Search(Environment):
    multi_turn = True

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = SearchSettings.parse(config, table)
        self._retriever = Retriever(self._settings, table)

    async def check(self, rows: Sequence[Row]) -> None:
        check_answers(rows)
        await self._retriever.check()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        prompt = instructed(row.prompt, self._settings.instruction, _FORMAT, "<search>")
        return _Enquiry(prompt, max_turns or 4, answers(row), self._retriever)


class _Enquiry(Episode):
    def __init__(self, prompt: Messages, max_turns: int, truths: list[str], retriever: Retriever) -> None:
        super().__init__(prompt, max_turns=max_turns, stop=("</search>", "</answer>"))
        self._truths = {_normalised(truth) for truth in truths}
        self._retriever = retriever
        self.metrics.update(searches=0, answered=False)

    async def act(self, action: str) -> Step:
        if (answer := tagged(conclusion(action), "answer")) is not None:
            self.metrics["answered"] = True
            return Step(reward=float(_normalised(answer) in self._truths))
        if self.turns == self.max_turns:
            return Step()
        content = _FORMAT
        if query := tagged(action, "search"):
            self.metrics["searches"] += 1
            content = f"<information>\n{await self._retriever.find(query)}\n</information>"
        return Step([{"role": "user", "content": content}], done=False)


def _normalised(text: str) -> str:
    """The usual exact match of question answering, except that an answer such as "A" is not reduced to nothing."""
    words = _PUNCTUATION.sub("", text.lower().translate(STRAIGHT)).split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words) or text.strip()
