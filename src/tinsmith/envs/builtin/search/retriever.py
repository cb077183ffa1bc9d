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

_MAX_QUERY_WORDS = 64  # This bounds the time of a search.
_SELECT = "SELECT body FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?"
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, and Korean
# none before a word's endings.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+)"
)


class RetrieverSettings(EndpointSettings):
    """Where passages come from, and how many a search gives."""

    corpus_path: str | None = None
    """A file of passages, which is indexed in memory."""
    search_url: Url | None = None
    """In its place, a retriever's address."""
    topk: PositiveInt = 3
    """Passages for each search."""

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.corpus_path is None) == (self.search_url is None):
            raise ValueError(
                "set either corpus_path, for a local file of passages, or search_url, for a server"
            )
        if self.search_url is None:
            self.reject_ineffective(EndpointSettings.model_fields, "search_url is set")
        return self


class Retriever:
    """Searches a corpus or a server. `table` names the config's table that holds `settings`."""

    def __init__(self, settings: RetrieverSettings, table: str) -> None:
        self._top_k = settings.topk
        self._table = table
        self._index: _RemoteIndex | _LocalIndex
        if settings.search_url:
            self._index = _RemoteIndex(settings.search_url, settings)
        else:
            self._index = _LocalIndex(str(settings.corpus_path))

    async def check(self) -> None:
        """Makes one search, which also loads a corpus, and raises `UserError` if that fails."""
        try:
            await self.search("test")
        except (GraderError, UserError) as error:
            raise UserError(f"{self._table}: {error}") from None

    async def search(self, query: str) -> str:
        """Returns the best passages, as the text that the model is shown."""
        passages = await plugins.call(self._index.search, query, self._top_k)
        lines = [f"Doc {rank}: {passage.strip()}" for rank, passage in enumerate(passages, 1)]
        return "\n".join(lines) or "Nothing was found."


class _RemoteIndex:
    """A retrieval server with SkyRL's protocol."""

    def __init__(self, url: str, settings: EndpointSettings) -> None:
        self._endpoint = Endpoint("the retriever", url, settings)

    async def search(self, query: str, top_k: int) -> list[str]:
        response = await self._endpoint.post({"query": query, "topk": top_k, "return_scores": True})
        try:
            hits = itertools.chain.from_iterable(response["result"])
            return [hit["document"]["contents"].strip() for hit in hits]
        except (LookupError, TypeError, AttributeError):
            expected = '{"result": [[{"document": {"contents": text}}]]}'
            raise self._endpoint.error(f"should answer {expected}, not {response}") from None


class _LocalIndex:
    """A corpus in SQLite's in-memory full-text index, with BM25. The first search loads it."""

    def __init__(self, corpus_path: str) -> None:
        self._corpus_path = corpus_path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def search(self, query: str, top_k: int) -> list[str]:
        words = list(dict.fromkeys(_words(query)))[:_MAX_QUERY_WORDS]
        # Words are quoted, so that nothing that the model writes is taken for the index's syntax.
        expression = " OR ".join(f'"{word}"' for word in words) or '""'
        with self._lock:
            if self._connection is None:
                self._connection = self._load()
            return [body for (body,) in self._connection.execute(_SELECT, (expression, top_k))]

    def _load(self) -> sqlite3.Connection:
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        connection.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(body, words, tokenize='porter unicode61')"
        )
        cursor = connection.executemany("INSERT INTO passages VALUES (?, ?)", self._passages())
        if cursor.rowcount < 1:
            raise UserError(f"{self._corpus_path} has only empty passages")
        connection.commit()
        return connection

    def _passages(self) -> Iterator[tuple[str, str]]:
        """Yields each passage, with its words if the index could not split it itself."""
        for record in read_records(self._corpus_path, expected=("contents", "text")):
            if not (record.columns("contents") or record.columns("text")):
                record.require("text", "contents")
            contents_key = record.find("contents")
            keys = [contents_key] if contents_key else [record.find("title"), record.find("text")]
            passage = "\n".join(record.text(key) for key in keys if key)
            if passage:
                words = " ".join(_words(passage)) if _UNSPACED.search(passage) else ""
                yield passage, words


def _words(text: str) -> Iterator[str]:
    """Yields the text's words. In a script without spaces, each character and pair is one."""
    for word in re.findall(r"[^\W_]+", text.lower()):
        for part in filter(None, _UNSPACED.split(word)):
            if _UNSPACED.match(part):
                yield from map("".join, itertools.pairwise(part))
                yield from part
            else:
                yield part
