"""Chooses the tokens of each sampling step: continuous batching, chunked prefill, prefix reuse and preemption."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from tinsmith.core.training import Array
from tinsmith.planning.kv_cache import NO_SLOTS, KVCache

Owner = TypeVar("Owner")

_FIRST_TURN = 16  # steps that a new lane runs for before others may overtake it
_TURN_GROWTH = 3  # each turn is this many times all before it, which bounds the work that preemption repeats
_PROMPT_TOKENS_PER_STEP = 32  # the price of a prompt, in steps
_LANES_PER_WAVE = 32  # a larger request queues in waves, so that it cannot hold up the requests after it
_WORTH_WAITING = 16  # common tokens for which a prefill waits one step to reuse another's work


@dataclass(eq=False)
class Lane(Generic[Owner]):
    """One sequence being generated."""

    owner: Owner
    version: int
    prompt: Array
    # The first position whose output is still needed for scoring. Cached tokens cannot stand in from there on.
    score_from: int | None = None
    generated: list[int] = field(default_factory=list)
    slots: Array = field(default_factory=lambda: NO_SLOTS)  # where the KV of the first len(slots) tokens is
    reused: int | None = None  # prompt tokens that the cache supplied at first admission
    deadline: float = 0.0
    turn_end: int = _FIRST_TURN

    def __len__(self) -> int:
        return len(self.prompt) + len(self.generated)

    def tokens(self) -> Array:
        return np.concatenate([self.prompt, np.array(self.generated, np.int64)])


@dataclass(frozen=True, eq=False)
class Chunk(Generic[Owner]):
    """Tokens to run for one lane. Their slots are already the last of `lane.slots`."""

    lane: Lane[Owner]
    start: int
    tokens: Sequence[int]
    # The lanes that draw a token from the last position: none in mid-prefill, and many when they share the prompt.
    drawing: list[Lane[Owner]]


class Scheduler(Generic[Owner]):
    """Weighted fair queueing over lanes: the earliest deadline gets the batch rows and the cache first.

    Deadlines are in a clock that advances by one when every lane could have had a step. A lane that outlasts its turn
    gets a longer one with a later deadline, so a short request overtakes long ones and none of them starves.
    """

    def __init__(self, cache: KVCache, max_lanes: int, prefill_tokens: int) -> None:
        self._cache = cache
        self._max_lanes = max_lanes
        self._prefill_tokens = prefill_tokens
        self._lanes: dict[Lane[Owner], None] = {}
        self._clock = 0.0
        self.preemptions = 0

    def __len__(self) -> int:
        return len(self._lanes)

    def add(self, lanes: Sequence[Lane[Owner]]) -> None:
        """Queues one request's lanes. Each must fit in the cache alone, at its full length."""
        for index, lane in enumerate(lanes):
            waves = 1 + index // _LANES_PER_WAVE
            lane.deadline = self._clock + _FIRST_TURN * waves + len(lane.prompt) / _PROMPT_TOKENS_PER_STEP
            self._lanes[lane] = None

    def remove(self, lane: Lane[Owner], *, reusable: bool) -> None:
        """Ends a lane. Pass `reusable=False` if its slots may not all have been computed."""
        if lane in self._lanes:
            del self._lanes[lane]
            self._vacate(lane, reusable=reusable)

    def plan(self) -> list[Chunk[Owner]]:
        """The next step. Run its chunks, then call `commit`, then append each drawn token to its lane."""
        queue = sorted(self._lanes, key=lambda lane: lane.deadline)
        victims = [lane for lane in queue if len(lane.slots)]
        chunks: list[Chunk[Owner]] = []
        whole_prompts: dict[tuple[int, bytes], Chunk[Owner]] = {}
        underway: set[tuple[int, bytes]] = set()
        budget, rows = self._prefill_tokens, 0
        victims.reverse()  # the least urgent first; each lane leaves the end of the list as its own turn comes
        for lane in queue:
            if rows == self._max_lanes:
                break
            if victims and victims[-1] is lane:
                victims.pop()
            if lane.generated and len(lane.slots) == len(lane) - 1:
                if not self._make_room(1, victims):
                    break
                chunks.append(self._extend(lane, lane.generated[-1:]))
                rows += 1
                continue
            if not budget and not whole_prompts:
                continue
            tokens = lane.tokens()
            twin = whole_prompts.get((lane.version, tokens.tobytes()))
            if twin and lane.score_from is None:
                self._vacate(lane, reusable=False)
                lane.slots = self._cache.share(twin.lane.slots)
                lane.reused = lane.reused or twin.lane.reused
                twin.drawing.append(lane)
                rows += 1
                continue
            if not budget:
                continue
            self._reuse_prefix(lane, tokens)
            start = len(lane.slots)
            ahead = (lane.version, tokens[: start + _WORTH_WAITING].tobytes())
            if ahead in underway and lane.score_from is None:
                continue
            # Admit a lane only if all of it fits and the lanes before it can still grow, or it would soon be evicted.
            if not self._make_room(len(lane) - start + rows, victims):
                self._vacate(lane, reusable=True)
                break
            if lane.reused is None:
                lane.reused = start
            chunk = self._extend(lane, tokens[start : start + budget].tolist())
            chunks.append(chunk)
            underway.add(ahead)
            if chunk.drawing:
                whole_prompts[lane.version, tokens.tobytes()] = chunk
            budget -= len(chunk.tokens)
            rows += 1
        self._clock += rows / max(len(queue), 1)
        return chunks

    def commit(self, chunks: Sequence[Chunk[Owner]]) -> None:
        """Records that the chunks ran."""
        for chunk in chunks:
            decoded = len(chunk.tokens) == 1 and chunk.drawing and chunk.lane.generated
            if not decoded:
                for lane in chunk.drawing or [chunk.lane]:
                    self._remember(lane)
            for lane in chunk.drawing:
                if len(lane.generated) >= lane.turn_end:
                    turn = _TURN_GROWTH * lane.turn_end
                    lane.deadline, lane.turn_end = self._clock + turn, lane.turn_end + turn

    def _extend(self, lane: Lane[Owner], tokens: Sequence[int]) -> Chunk[Owner]:
        start = len(lane.slots)
        lane.slots = np.concatenate([lane.slots, self._cache.take(len(tokens))])
        return Chunk(lane, start, tokens, [lane] if len(lane.slots) == len(lane) else [])

    def _reuse_prefix(self, lane: Lane[Owner], tokens: Array) -> None:
        # The last token is always run, because the cache holds no logits. A lane in mid-prefill has had all its slots
        # remembered, so the match is never shorter than what it holds.
        limit = len(tokens) - 1 if lane.score_from is None else lane.score_from
        held, lane.slots = lane.slots, self._cache.match(lane.version, tokens[:limit])
        self._cache.release(held)

    def _make_room(self, count: int, victims: list[Lane[Owner]]) -> bool:
        while not self._cache.make_room(count):
            if not victims:
                return False
            self._vacate(victims.pop(0), reusable=True)
            self.preemptions += 1
        return True

    def _remember(self, lane: Lane[Owner]) -> None:
        lane.slots = self._cache.remember(lane.version, lane.tokens()[: len(lane.slots)], lane.slots)

    def _vacate(self, lane: Lane[Owner], *, reusable: bool) -> None:
        if reusable and len(lane.slots):
            self._remember(lane)
        self._cache.release(lane.slots)
        lane.slots = NO_SLOTS
