"""Schedules sampling for a model that keeps its own cache, where only sequences of one length can share a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from tinsmith.planning.scheduler import Chunk, Lane, Owner
from tinsmith.planning.shares import interleave

_FIRST_TURN = 16  # steps that a new cohort runs for before others may take its room
_TURN_GROWTH = 3  # each turn is this many times all before it, which bounds the work that is repeated
_MAX_LANES = 32


@dataclass(eq=False)
class Cohort(Generic[Owner]):
    """Lanes of one request that advance together, and the cache that holds a row for each."""

    lanes: list[Lane[Owner]]
    deadline: float
    turn_end: int = _FIRST_TURN
    last_step: int = -1
    state: object | None = None
    computed: int = 0  # tokens in each row of `state`
    rows: dict[Lane[Owner], int] = field(default_factory=dict)

    @property
    def user(self) -> str:
        return self.lanes[0].user

    @property
    def tokens(self) -> int:
        return len(self.lanes) * len(self.lanes[0])

    def rows_to_take(self, chunks: Sequence[Chunk[Owner]]) -> list[int] | None:
        """The row of `state` that each chunk carries on from, or None if there is nothing to rearrange."""
        if not self.computed:
            return None
        rows = [self.rows[chunk.lane] for chunk in chunks]
        return None if rows == list(range(max(self.rows.values()) + 1)) else rows

    def record(self, state: object, chunks: Sequence[Chunk[Owner]]) -> None:
        self.state, self.computed = state, self.computed + len(chunks[0].tokens)
        self.rows = dict.fromkeys(self.lanes, 0) | {chunk.lane: row for row, chunk in enumerate(chunks)}

    def forget(self) -> None:
        self.state, self.computed = None, 0


class CohortScheduler(Generic[Owner]):
    """Users take steps in turn, and so do each user's cohorts that fit in memory.

    Users have equal shares of that room, and within a share the earliest deadline is given it first.
    """

    def __init__(self, capacity: int, max_lanes: int, prefill_tokens: int) -> None:
        self._prefill_tokens = prefill_tokens
        self._capacity = capacity
        self._max_lanes = max_lanes
        self._cohorts: dict[Lane[Owner], Cohort[Owner]] = {}
        self._steps = 0
        self._last_steps: dict[str, int] = {}  # of each user
        self._clock = 0.0  # advances by one when every cohort could have had a step
        self.preemptions = 0

    def __len__(self) -> int:
        return len(self._cohorts)

    def cohort_of(self, lane: Lane[Owner]) -> Cohort[Owner]:
        return self._cohorts[lane]

    def add(self, lanes: Sequence[Lane[Owner]]) -> None:
        """Queues one request's lanes. Each must fit alone, at its full length."""
        size = min(self._max_lanes, _MAX_LANES)
        for start in range(0, len(lanes), size):
            self._enrol(Cohort(list(lanes[start : start + size]), self._clock + _FIRST_TURN * (1 + start // size)))

    def remove(self, lane: Lane[Owner], *, reusable: bool) -> None:
        if cohort := self._cohorts.pop(lane, None):
            cohort.lanes.remove(lane)

    def move(self, lanes: Sequence[Lane[Owner]], version: int) -> None:
        """Changes the weights of one request's lanes, whose tokens so far are then computed again."""
        for lane in lanes:
            lane.version = version
            if lane in self._cohorts:
                self._cohorts[lane].forget()

    def plan(self) -> list[Chunk[Owner]]:
        """One cohort's next step: chunks of equal length, one for each row of the batch."""
        if not self._cohorts:
            return []
        queue = sorted(dict.fromkeys(self._cohorts.values()), key=lambda cohort: cohort.deadline)
        resident = self._resident(interleave(queue, lambda cohort: len(cohort.lanes)))
        cohort = min(resident, key=lambda cohort: (self._last_steps.get(cohort.user, -1), cohort.last_step))
        self._last_steps[cohort.user] = self._steps
        self._clock += 1 / len(queue)
        cohort.last_step, self._steps = self._steps, self._steps + 1
        first = cohort.lanes[0]
        if len(first.generated) >= cohort.turn_end:
            turn = _TURN_GROWTH * cohort.turn_end
            cohort.deadline, cohort.turn_end = self._clock + turn, cohort.turn_end + turn
        # Until a token has been drawn, one row serves them all.
        rows = [(lane, [lane]) for lane in cohort.lanes] if first.generated else [(first, list(cohort.lanes))]
        start = cohort.computed
        stop = min(len(first), start + max(self._prefill_tokens // len(rows), 1))
        return [Chunk(lane, start, lane.part(start, stop), ends if stop == len(lane) else []) for lane, ends in rows]

    def _resident(self, queue: list[Cohort[Owner]]) -> list[Cohort[Owner]]:
        while queue[0].tokens > self._capacity and (half := len(queue[0].lanes) // 2):
            self._enrol(Cohort(queue[0].lanes[-half:], queue[0].deadline, queue[0].turn_end))
            del queue[0].lanes[-half:]
        resident: list[Cohort[Owner]] = []
        tokens = lanes = 0
        for cohort in queue:
            tokens, lanes = tokens + cohort.tokens, lanes + len(cohort.lanes)
            if not resident or (tokens <= self._capacity and lanes <= self._max_lanes):
                resident.append(cohort)
            elif cohort.computed:
                cohort.forget()
                self.preemptions += 1
        return resident

    def _enrol(self, cohort: Cohort[Owner]) -> None:
        self._cohorts.update(dict.fromkeys(cohort.lanes, cohort))
