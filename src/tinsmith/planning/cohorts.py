"""Schedules sampling for a model that keeps its own cache, where every row of a step takes as many tokens."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from tinsmith.planning.backlog import Backlog
from tinsmith.planning.scheduler import Chunk, Lane, Owner
from tinsmith.planning.shares import interleave

_FIRST_TURN = 16  # steps that a new cohort runs for before others may take its room
_TURN_GROWTH = 3  # each turn is this many times all before it, which bounds the work that is repeated
_MAX_LANES = 32
_FREE_PADDING = 128  # tokens for each row. Beyond that, padding may take up to half of a cache.


@dataclass(frozen=True, eq=False)
class SharedCache:
    """One of the model's caches. Rows end together, so the shorter are padded on the left."""

    state: Any
    rows: int
    width: int


@dataclass(eq=False)
class Cohort(Generic[Owner]):
    """Lanes with one prompt, version and user, which advance together. So do the cohorts that share a cache."""

    lanes: list[Lane[Owner]]
    deadline: float
    turn_end: int = _FIRST_TURN
    last_step: int = -1
    cache: SharedCache | None = None
    computed: int = 0  # tokens in each of its rows
    rows: dict[Lane[Owner], int] = field(default_factory=dict)

    @property
    def user(self) -> str:
        return self.lanes[0].user

    @property
    def version(self) -> int:
        return self.lanes[0].version

    @property
    def length(self) -> int:
        return len(self.lanes[0])

    @property
    def decoding(self) -> bool:
        return bool(self.lanes[0].generated) and self.computed == self.length - 1

    def row(self, lane: Lane[Owner]) -> int:
        """Until a token has been drawn, the first row serves them all."""
        return self.rows.get(lane, 0)

    def forget(self) -> None:
        self.cache, self.computed, self.rows = None, 0, {}


class CohortScheduler(Generic[Owner]):
    """Users take steps in turn, and so do each user's cohorts that fit in memory.

    Users have equal shares of that room, and within a share the earliest deadline is given it first. If the model's
    caches can be joined, a cohort that decodes takes along the others of its version, whoever's they are.
    """

    def __init__(
        self, capacity: int, max_lanes: int, prefill_tokens: int, *, lane_tokens: int = 0, joins: bool = False
    ) -> None:
        """A lane's state of fixed size takes as much of the `capacity` as `lane_tokens` tokens."""
        self.max_lanes = max_lanes
        self.prefill_tokens = prefill_tokens
        self._capacity = capacity
        self._lane_tokens = lane_tokens
        self._joins = joins
        self._cohorts: dict[Lane[Owner], Cohort[Owner]] = {}
        self._residents: list[Cohort[Owner]] = []  # in the last step
        self._waiting: Backlog[Cohort[Owner]] = Backlog()  # all of the others
        self._newest: weakref.WeakValueDictionary[tuple[int, str, bytes], Cohort[Owner]] = weakref.WeakValueDictionary()
        self._steps = 0
        self._last_steps: dict[str, int] = {}  # of each user
        self._clock = 0.0  # advances by one when every cohort could have had a step
        self.preemptions = 0

    def __len__(self) -> int:
        return len(self._cohorts)

    def add(self, lanes: Sequence[Lane[Owner]]) -> None:
        """Queues one request's lanes. Each must fit alone, at its full length."""
        first, size = lanes[0], min(self.max_lanes, _MAX_LANES)
        key = first.version, first.user, first.prompt.tobytes()
        twin = self._newest.get(key) if first.score_from is None else None
        waiting = twin and twin.lanes and not twin.lanes[0].generated and twin.version == first.version
        if twin and waiting and len(twin.lanes) + len(lanes) <= size:
            twin.lanes += lanes
            self._cohorts.update(dict.fromkeys(lanes, twin))
            return
        for start in range(0, len(lanes), size):
            cohort = Cohort(list(lanes[start : start + size]), self._clock + _FIRST_TURN * (1 + start // size))
            self._newest[key] = cohort
            self._enrol(cohort)

    def remove(self, lane: Lane[Owner], *, reusable: bool) -> None:
        """Ends a lane. Pass `reusable=False` if its last step may have stopped half way."""
        if cohort := self._cohorts.pop(lane, None):
            cohort.lanes.remove(lane)
            cohort.rows.pop(lane, None)
            if not cohort.lanes:
                self._waiting.discard(cohort)
            if not (reusable and cohort.lanes):
                cohort.forget()

    def move(self, lanes: Sequence[Lane[Owner]], version: int) -> None:
        """Changes the weights of one request's lanes, whose tokens so far are then computed again."""
        leaving: defaultdict[Cohort[Owner], list[Lane[Owner]]] = defaultdict(list)
        for lane in lanes:
            lane.version = version
            if lane in self._cohorts:
                leaving[self._cohorts[lane]].append(lane)
                self.remove(lane, reusable=True)
        for old, own in leaving.items():
            self._enrol(Cohort(own, old.deadline, old.turn_end, old.last_step))

    def plan(self) -> list[Chunk[Owner]]:
        """The next step: a chunk for each row of the batch, all of one length. Run it on `sources`, then `record`."""
        if not self._cohorts:
            return []
        staying = [cohort for cohort in self._residents if cohort.lanes]
        cohorts, newcomers = len(staying) + len(self._waiting), self._waiting.front(self.max_lanes, _MAX_LANES)
        queue = sorted([*staying, *newcomers], key=lambda cohort: cohort.deadline)
        resident = self._residents = self._resident(interleave(queue, lambda cohort: len(cohort.lanes)))
        leader = min(resident, key=lambda cohort: (self._last_steps.get(cohort.user, -1), cohort.last_step))
        groups = self._company(leader, resident) if self._joins and leader.decoding else [[leader]]
        self._last_steps[leader.user] = self._steps
        self._clock += sum(map(len, groups)) / cohorts
        for cohort in itertools.chain(*groups):
            cohort.last_step = self._steps
            if len(cohort.lanes[0].generated) >= cohort.turn_end:
                turn = _TURN_GROWTH * cohort.turn_end
                cohort.deadline, cohort.turn_end = self._clock + turn, cohort.turn_end + turn
        self._steps += 1
        # In the order of their rows, so that a cache is rearranged only when lanes come or go.
        by_cache = ([chunk for cohort in group for chunk in self._chunks(cohort)] for group in groups)
        return [chunk for chunks in by_cache for chunk in sorted(chunks, key=self._row)]

    def sources(self, chunks: Sequence[Chunk[Owner]]) -> list[tuple[SharedCache, list[int]]]:
        """The rows that the chunks carry on from, in order. There are none at the start of a prompt."""
        runs = itertools.groupby(chunks, lambda chunk: self._cohorts[chunk.lane].cache)
        return [(cache, list(map(self._row, run))) for cache, run in runs if cache]

    def record(self, state: object, chunks: Sequence[Chunk[Owner]]) -> None:
        """The chunks have run, and `state` has a row for each."""
        cache = SharedCache(state, len(chunks), max(chunk.start + len(chunk.tokens) for chunk in chunks))
        for row, chunk in enumerate(chunks):
            cohort = self._cohorts[chunk.lane]
            cohort.cache, cohort.computed, cohort.rows[chunk.lane] = cache, chunk.start + len(chunk.tokens), row

    def undo(self, chunks: Sequence[Chunk[Owner]]) -> None:
        """Takes back a step that failed. It may have changed its caches, so their tokens are computed again."""
        for chunk in chunks:
            if cohort := self._cohorts.get(chunk.lane):
                cohort.forget()

    def _chunks(self, cohort: Cohort[Owner]) -> list[Chunk[Owner]]:
        first, start = cohort.lanes[0], cohort.computed
        rows = [(lane, [lane]) for lane in cohort.lanes] if first.generated else [(first, list(cohort.lanes))]
        stop = min(len(first), start + max(self.prefill_tokens // len(rows), 1))
        return [Chunk(lane, start, lane.part(start, stop), ends if stop == len(lane) else []) for lane, ends in rows]

    def _company(self, leader: Cohort[Owner], resident: list[Cohort[Owner]]) -> list[list[Cohort[Owner]]]:
        """The cohorts that decode with the leader, by cache. Caches are joined if the padding fits and is modest."""
        by_cache: dict[SharedCache | None, list[Cohort[Owner]]] = {leader.cache: []}
        for cohort in resident:
            if cohort.decoding and cohort.version == leader.version:
                by_cache.setdefault(cohort.cache, []).append(cohort)
        groups: list[list[Cohort[Owner]]] = []
        room = self._capacity - sum(map(self._size, resident))
        rows = width = needed = 0
        for group in by_cache.values():
            new_rows = rows + sum(len(cohort.lanes) for cohort in group)
            new_width = max(width, *(cohort.length + self._lane_tokens for cohort in group))
            new_needed = needed + sum(len(cohort.lanes) * (cohort.length + self._lane_tokens) for cohort in group)
            new_room = room + sum(map(self._size, group))
            if not groups or new_rows * new_width <= min(new_room, 2 * new_needed + _FREE_PADDING * new_rows):
                groups.append(group)
                rows, width, needed, room = new_rows, new_width, new_needed, new_room
        return groups

    def _resident(self, queue: list[Cohort[Owner]]) -> list[Cohort[Owner]]:
        first = queue[0]
        while not self._fits(self._size(first), len(first.lanes)) and (half := len(first.lanes) // 2):
            self._enrol(Cohort(first.lanes[-half:], first.deadline, first.turn_end))
            del first.lanes[-half:]
        resident: list[Cohort[Owner]] = []
        tokens = lanes = 0
        for cohort in queue:
            tokens, lanes = tokens + self._size(cohort), lanes + len(cohort.lanes)
            if not resident or self._fits(tokens, lanes):
                resident.append(cohort)
                self._waiting.discard(cohort)
            elif cohort not in self._waiting:
                self.preemptions += cohort.computed > 0
                cohort.forget()
                self._enrol(cohort)
        return resident

    def _fits(self, tokens: int, lanes: int) -> bool:
        return tokens <= self._capacity and lanes <= self.max_lanes

    def _size(self, cohort: Cohort[Owner]) -> int:
        padding = cohort.cache.width - cohort.computed if cohort.cache else 0
        return len(cohort.lanes) * (cohort.length + padding + self._lane_tokens)

    def _row(self, chunk: Chunk[Owner]) -> int:
        return self._cohorts[chunk.lane].row(chunk.lane)

    def _enrol(self, cohort: Cohort[Owner]) -> None:
        self._cohorts.update(dict.fromkeys(cohort.lanes, cohort))
        self._waiting.add(cohort, cohort.user, cohort.deadline)
