"""Questions that the model answers after it has looked things up, in a local corpus or through a retrieval server."""

import re
import sqlite3
import string
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from pydantic import PositiveInt, model_validator

from tinsmith.core import plugins
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages, Row
from tinsmith.data.records import read_records
from tinsmith.envs.answer import answers
from tinsmith.envs.base import Environment, Episode, GraderError, Instructions, Step, conclusion, instructed
from tinsmith.envs.endpoint import Endpoint, EndpointSettings, Url

_FORMAT = (
    "To look something up, write <search>your query</search>, and the results will follow. "
    "When you know the answer, write it in a few words as <answer>your answer</answer>."
)
_QUERY_WORDS = 64  # bounds the time of a search


class SearchSettings(Instructions, EndpointSettings):
    corpus_path: str | None = None
    search_url: Url | None = None
    topk: PositiveInt = 3

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.corpus_path is None) == (self.search_url is None):
            raise ValueError("set either corpus_path, for a local file of passages, or search_url, for a server")
        if self.search_url is None:
            self.refuse_idle(EndpointSettings.model_fields, "search_url is set")
        return self


class Search(Environment):
    multi_turn = True

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = settings = SearchSettings.parse(config, table)
        self._table = table
        self._source = (
            _Server(settings.search_url, settings) if settings.search_url else _Corpus(str(settings.corpus_path))
        )

    async def check(self, rows: Sequence[Row]) -> None:
        for row in rows:
            answers(row)
        try:
            await self._find("test")
        except (GraderError, UserError) as error:
            raise UserError(f"{self._table}: {error}") from None

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        prompt = instructed(row.prompt, self._settings.instruction, _FORMAT, "<search>")
        return _Enquiry(prompt, max_turns or 4, answers(row), self._find)

    async def _find(self, query: str) -> list[str]:
        passages: list[str] = await plugins.call(self._source.find, query, self._settings.topk)
        return passages


class _Enquiry(Episode):
    def __init__(
        self, prompt: Messages, max_turns: int, truths: list[str], find: Callable[[str], Awaitable[list[str]]]
    ) -> None:
        super().__init__(prompt, max_turns=max_turns, stop=("</search>", "</answer>"))
        self._truths = {_normalised(truth) for truth in truths}
        self._find = find
        self.metrics.update(searches=0, answered=False)

    async def act(self, action: str) -> Step:
        if (answer := _tagged(conclusion(action), "answer")) is not None:
            self.metrics["answered"] = True
            return Step(reward=float(_normalised(answer) in self._truths))
        if self.turns == self.max_turns:
            return Step()
        content = _FORMAT
        if query := _tagged(action, "search"):
            self.metrics["searches"] += 1
            found = (f"Doc {rank}: {passage.strip()}" for rank, passage in enumerate(await self._find(query), 1))
            content = "\n".join(["<information>", "\n".join(found) or "Nothing was found.", "</information>"])
        return Step([{"role": "user", "content": content}], done=False)


def _tagged(text: str, tag: str) -> str | None:
    before, _, _ = text.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.strip() if opened else None


def _normalised(text: str) -> str:
    """The usual exact match of question answering, except that an answer such as "A" is not reduced to nothing."""
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words) or text.strip()


class _Corpus:
    """BM25, by SQLite's full-text index, in memory. The first search loads it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._index: sqlite3.Connection | None = None

    def find(self, query: str, count: int) -> list[str]:
        # Quoted, so that nothing that the model writes is taken for the index's own syntax.
        words = [f'"{word}"' for word in dict.fromkeys(re.findall(r"[^\W_]+", query.lower()))][:_QUERY_WORDS]
        with self._lock:
            self._index = self._index or self._load()
            select = "SELECT body FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?"
            return [body for (body,) in self._index.execute(select, (" OR ".join(words) or '""', count))]

    def _load(self) -> sqlite3.Connection:
        index = sqlite3.connect(":memory:", check_same_thread=False)
        index.execute("CREATE VIRTUAL TABLE passages USING fts5(body, tokenize='porter unicode61')")
        if index.executemany("INSERT INTO passages VALUES (?)", self._passages()).rowcount < 1:
            raise UserError(f"{self._source} has only empty passages")
        index.commit()
        return index

    def _passages(self) -> Iterator[tuple[str]]:
        for record in read_records(self._source, expected=("contents", "text")):
            if not (record.columns("contents") or record.columns("text")):
                record.require("text", "contents")
            keys = [whole] if (whole := record.find("contents")) else [record.find("title"), record.find("text")]
            if passage := "\n".join(record.text(key) for key in keys if key):
                yield (passage,)


class _Server:
    def __init__(self, url: str, settings: EndpointSettings) -> None:
        self._endpoint = Endpoint("the retriever", url, settings)

    async def find(self, query: str, count: int) -> list[str]:
        response = await self._endpoint.post({"query": query, "topk": count, "return_scores": True})
        try:
            return [hit["document"]["contents"].strip() for hits in response["result"] for hit in hits]
        except (LookupError, TypeError, AttributeError):
            form = '{"result": [[{"document": {"contents": text}}]]}'
            raise self._endpoint.failure(f"should answer {form}, not {response}") from None
