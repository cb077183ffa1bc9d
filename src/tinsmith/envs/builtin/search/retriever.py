"""Finds the passages that match a query, in a local corpus or through a retrieval server."""

import itertools
import re
import sqlite3
import threading
from collections.abc import Iterator
from typing import Self

from pydantic import PositiveInt, model_validator

from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.data.readers.scan import read_records
from tinsmith.envs.endpoint import Endpoint, EndpointSettings, Url
from tinsmith.system import plugins

_QUERY_WORDS = 64  # bounds the time of a search
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, and Korean none before a word's endings.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+)"
)


class RetrieverSettings(EndpointSettings):
    corpus_path: str | None = None
    """A file of passages, which is indexed in memory."""
    search_url: Url | None = None
    """In its place, a retriever's address."""
    topk: PositiveInt = 3
    """Passages for each search."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.corpus_path is None) == (self.search_url is None):
            raise ValueError(
                "set either corpus_path, for a local file of passages, or search_url, for a server"
            )
        if self.search_url is None:
            self.reject_ineffective(EndpointSettings.model_fields, "search_url is set")
        return self


class Retriever:
    """`table` is where the config has `settings`."""

    def __init__(self, settings: RetrieverSettings, table: str) -> None:
        self._count = settings.topk
        self._table = table
        self._source = (
            _Server(settings.search_url, settings)
            if settings.search_url
            else _Corpus(str(settings.corpus_path))
        )

    async def check(self) -> None:
        try:
            await self.find("test")
        except (GraderError, UserError) as error:
            raise UserError(f"{self._table}: {error}") from None

    async def find(self, query: str) -> str:
        """As the model is shown them."""
        passages = await plugins.call(self._source.find, query, self._count)
        found = (f"Doc {rank}: {passage.strip()}" for rank, passage in enumerate(passages, 1))
        return "\n".join(found) or "Nothing was found."


class _Corpus:
    """BM25, by SQLite's full-text index, in memory. The first search loads it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._index: sqlite3.Connection | None = None

    def find(self, query: str, count: int) -> list[str]:
        # Quoted, so that nothing that the model writes is taken for the index's own syntax.
        words = [f'"{word}"' for word in dict.fromkeys(_words(query))][:_QUERY_WORDS]
        with self._lock:
            self._index = self._index or self._load()
            select = "SELECT body FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?"
            return [
                body for (body,) in self._index.execute(select, (" OR ".join(words) or '""', count))
            ]

    def _load(self) -> sqlite3.Connection:
        index = sqlite3.connect(":memory:", check_same_thread=False)
        index.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(body, words, tokenize='porter unicode61')"
        )
        if index.executemany("INSERT INTO passages VALUES (?, ?)", self._passages()).rowcount < 1:
            raise UserError(f"{self._source} has only empty passages")
        index.commit()
        return index

    def _passages(self) -> Iterator[tuple[str, str]]:
        """Yields each passage, with its words if the index could not split it itself."""
        for record in read_records(self._source, expected=("contents", "text")):
            if not (record.columns("contents") or record.columns("text")):
                record.require("text", "contents")
            keys = (
                [whole]
                if (whole := record.find("contents"))
                else [record.find("title"), record.find("text")]
            )
            if passage := "\n".join(record.text(key) for key in keys if key):
                yield passage, " ".join(_words(passage)) if _UNSPACED.search(passage) else ""


def _words(text: str) -> Iterator[str]:
    """In a script without spaces, each character and each pair of neighbours counts as a word."""
    for word in re.findall(r"[^\W_]+", text.lower()):
        for part in filter(None, _UNSPACED.split(word)):
            if _UNSPACED.match(part):
                yield from map("".join, itertools.pairwise(part))
                yield from part
            else:
                yield part


class _Server:
    def __init__(self, url: str, settings: EndpointSettings) -> None:
        self._endpoint = Endpoint("the retriever", url, settings)

    async def find(self, query: str, count: int) -> list[str]:
        response = await self._endpoint.post({"query": query, "topk": count, "return_scores": True})
        try:
            return [
                hit["document"]["contents"].strip() for hits in response["result"] for hit in hits
            ]
        except (LookupError, TypeError, AttributeError):
            form = '{"result": [[{"document": {"contents": text}}]]}'
            raise self._endpoint.failure(f"should answer {form}, not {response}") from None
