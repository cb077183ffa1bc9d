"""Chooses the tokens of each sampling step: continuous batching, chunked prefill, prefix reuse and preemption."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from tinsmith.core.training import Array
from tinsmith.planning.backlog import Backlog
from tinsmith.planning.kv_cache import NO_SLOTS, KVCache
from tinsmith.planning.shares import interleave

Owner = TypeVar("Owner")
_Prefix: TypeAlias = tuple[int, str, bytes]  # version, user and tokens

_FIRST_TURN = 16  # steps that a new lane runs for before others may overtake it
_TURN_GROWTH = 3  # each turn is this many times all before it, which bounds the work that preemption repeats
_PROMPT_TOKENS_PER_STEP = 32  # the price of a prompt, in steps
_LANES_PER_WAVE = 32  # a larger request queues in waves, so that it cannot hold up the requests after it
_FAR_LONGER = 4  # times the max_tokens of another lane
_WORTH_WAITING = 16  # common tokens for which a prefill waits one step to reuse another's work


@dataclass(eq=False)
class Lane(Generic[Owner]):
    """One sequence being generated."""

    owner: Owner
    version: int
    prompt: Array
    max_tokens: int
    user: str = ""
    # The first position whose output is still needed for scoring. Cached tokens cannot stand in from there on.
    score_from: int | None = None
    generated: list[int] = field(default_factory=list)
    slots: Array = field(default_factory=lambda: NO_SLOTS)  # where the KV of the first len(slots) tokens is
    reused: int | None = None  # prompt tokens that the cache supplied at first admission
    admitted: bool = False  # whether it has been given room in the cache
    prompt_key: _Prefix = (0, "", b"")
    deadline: float = 0.0
    turn_end: int = _FIRST_TURN

    def __len__(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def decoding(self) -> bool:
        return bool(self.generated) and len(self.slots) == len(self) - 1

    def tokens(self) -> Array:
        return np.concatenate([self.prompt, np.array(self.generated, np.int64)])

    def part(self, start: int, stop: int) -> list[int]:
        offset = len(self.prompt)
        return [*self.prompt[start:stop].tolist(), *self.generated[max(start - offset, 0) : max(stop - offset, 0)]]


@dataclass(frozen=True, eq=False)
class Chunk(Generic[Owner]):
    """Tokens to run for one lane. Their slots are already the last of `lane.slots`."""

    lane: Lane[Owner]
    start: int
    tokens: Sequence[int]
    # The lanes that draw a token from the last position: none in mid-prefill, and many when they share the prompt.
    drawing: list[Lane[Owner]]


@dataclass
class _Step(Generic[Owner]):
    """A plan in the making."""

    budgets: dict[str, int]  # prompt tokens that it can still take from each user
    victims: list[Lane[Owner]]  # the admitted lanes whose turn has yet to come, the least urgent first
    yielding: set[str]  # users who get no more room in the cache while one who has less is waiting for it
    chunks: list[Chunk[Owner]] = field(default_factory=list)
    whole_prompts: dict[_Prefix, Chunk[Owner]] = field(default_factory=dict)
    underway: set[_Prefix] = field(default_factory=set)
    longest_admissible: float = math.inf


class Scheduler(Generic[Owner]):
    """Weighted fair queueing over lanes: the earliest deadline gets the batch rows and the cache first.

    Deadlines are in a clock that advances by one when every lane could have had a step. A lane that outlasts its turn
    gets a longer one with a later deadline, so a short request overtakes long ones and none of them starves.

    That is the order among one user's lanes. Users have equal shares of the rows, the prompt tokens and the cache.
    """

    def __init__(self, cache: KVCache, max_lanes: int, prefill_tokens: int) -> None:
        self._cache = cache
        self.max_lanes = max_lanes
        self.prefill_tokens = prefill_tokens
        self._admitted: dict[Lane[Owner], None] = {}  # no more than the cache has room for
        self._waiting: Backlog[Lane[Owner]] = Backlog()
        self._users: Counter[str] = Counter()  # how many lanes each has
        self._short_of_room = False
        self._clock = 0.0
        self.preemptions = 0

    def __len__(self) -> int:
        return len(self._admitted) + len(self._waiting)

    def add(self, lanes: Sequence[Lane[Owner]]) -> None:
        """Queues one request's lanes. Each must fit in the cache alone, at its full length."""
        prompt_key = lanes[0].version, lanes[0].user, lanes[0].prompt.tobytes()
        self._users[lanes[0].user] += len(lanes)
        for index, lane in enumerate(lanes):
            waves = 1 + index // _LANES_PER_WAVE
            first_turn = min(lane.max_tokens, _FIRST_TURN)
            lane.deadline = self._clock + first_turn * waves + len(lane.prompt) / _PROMPT_TOKENS_PER_STEP
            lane.prompt_key = prompt_key
            self._queue(lane)

    def remove(self, lane: Lane[Owner], *, reusable: bool) -> None:
        """Ends a lane. Pass `reusable=False` if its slots may not all have been computed."""
        if lane.admitted or lane in self._waiting:
            self._users[lane.user] -= 1
            if not self._users[lane.user]:
                del self._users[lane.user]
            self._vacate(lane, reusable=reusable)
            self._waiting.discard(lane)

    def move(self, lanes: Sequence[Lane[Owner]], version: int) -> None:
        """Changes the weights of one request's lanes, whose tokens so far are then computed again."""
        prompt_key = version, *lanes[0].prompt_key[1:]
        for lane in lanes:
            self._vacate(lane, reusable=False)
            lane.version, lane.prompt_key = version, prompt_key

    def plan(self) -> list[Chunk[Owner]]:
        """The next step. Run its chunks, then call `commit`, then append each drawn token to its lane."""
        newcomers = self._waiting.front(self.max_lanes, _LANES_PER_WAVE)
        queue = sorted([*self._admitted, *newcomers], key=lambda lane: lane.deadline)
        prefilling, yielding = set(self._users), set[str]()
        if len(self._users) > 1:
            held = Counter(lane.user for lane in queue if lane.admitted)
            queue = interleave(sorted(queue, key=lambda lane: held.get(lane.user, 0)))
            yielding = self._yielding(held)
            prefilling = {lane.user for lane in queue if not lane.decoding} - yielding
        budgets = dict.fromkeys(self._users, max(self.prefill_tokens // max(len(prefilling), 1), 1))
        step = _Step(budgets, [lane for lane in reversed(queue) if lane.admitted], yielding)
        rows = 0
        for lane in queue:
            if rows == self.max_lanes:
                break
            if step.victims and step.victims[-1] is lane:
                step.victims.pop()
            if not lane.decoding:
                rows += self._prefill(lane, step)
            elif self._make_room(1, step.victims):
                step.chunks.append(self._extend(lane, lane.generated[-1:]))
                rows += 1
        self._clock += rows / max(len(self), 1)
        self._short_of_room = step.longest_admissible < math.inf
        return step.chunks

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

    def undo(self, chunks: Sequence[Chunk[Owner]]) -> None:
        """Takes back a step that failed. Each lane keeps what was computed for it before."""
        for chunk in chunks:
            for lane in {chunk.lane, *chunk.drawing}:
                self._cache.release(lane.slots[chunk.start :])
                lane.slots = lane.slots[: chunk.start]

    def _yielding(self, held: Counter[str]) -> set[str]:
        if not self._short_of_room:
            return set()
        least = min((held[user] for user, lanes in self._users.items() if held[user] < lanes), default=math.inf)
        return {user for user in held if held[user] > least}

    def _prefill(self, lane: Lane[Owner], step: _Step[Owner]) -> bool:
        """Says whether the lane has a part in this step."""
        twin = None if lane.generated or lane.score_from is not None else step.whole_prompts.get(lane.prompt_key)
        budget = step.budgets[lane.user]
        barred = lane.max_tokens > step.longest_admissible or lane.user in step.yielding
        if not (twin or budget) or (barred and not lane.admitted):
            return False
        if twin:
            self._hold(lane, self._cache.share(twin.lane.slots))
            if not self._admit(lane, step):
                return False
            lane.reused = lane.reused or twin.lane.reused
            twin.drawing.append(lane)
            return True

        # The last token is always run, because the cache holds no logits. A lane in mid-prefill has had all its slots
        # remembered, so the match is never shorter than what it holds.
        tokens = lane.tokens()
        reusable = tokens[: -1 if lane.score_from is None else lane.score_from]
        self._hold(lane, self._cache.match(lane.version, lane.user, reusable))
        start = len(lane.slots)
        ahead = lane.version, lane.user, tokens[: start + _WORTH_WAITING].tobytes()
        todo = tokens[start : start + budget]
        if ahead in step.underway and (lane.score_from is None or start + _WORTH_WAITING <= lane.score_from):
            if not lane.admitted:
                self._hold(lane, NO_SLOTS)
            return False
        if not (self._admit(lane, step) and self._make_room(len(todo), step.victims)):
            return False
        if lane.reused is None:
            lane.reused = start
        step.chunks.append(chunk := self._extend(lane, todo.tolist()))
        step.underway.add(ahead)
        step.budgets[lane.user] -= len(todo)
        if chunk.drawing and not lane.generated:
            step.whole_prompts[lane.prompt_key] = chunk
        return True

    def _admit(self, lane: Lane[Owner], step: _Step[Owner]) -> bool:
        """Evicting a lane means computing it again, so a newcomer evicts only far longer ones, and waits for peers."""
        if lane.admitted:
            return True
        longest_peer = _FAR_LONGER * lane.max_tokens
        peers = [other for other in self._admitted if other.max_tokens <= longest_peer]
        needed = sum(map(self._growth, [lane, *peers])) if peers else len(lane) - len(lane.slots)
        if self._make_room(needed, [victim for victim in step.victims if victim.max_tokens > longest_peer]):
            self._waiting.discard(lane)
            lane.admitted, self._admitted[lane] = True, None
            return True
        self._hold(lane, NO_SLOTS)
        # Far shorter lanes may still pass it, unless it is they that keep it waiting.
        far_shorter = (lane.max_tokens - 1) // _FAR_LONGER
        step.longest_admissible = far_shorter if any(other.max_tokens > far_shorter for other in self._admitted) else 0
        return False

    def _growth(self, lane: Lane[Owner]) -> int:
        """The slots to keep free for a lane. Most end well before their limit, so it is not promised all of it."""
        promised = 2 * self._cache.capacity // self.max_lanes
        return len(lane) - len(lane.slots) + min(lane.max_tokens - len(lane.generated) - 1, promised)

    def _extend(self, lane: Lane[Owner], tokens: Sequence[int]) -> Chunk[Owner]:
        start = len(lane.slots)
        lane.slots = np.concatenate([lane.slots, self._cache.take(len(tokens))])
        return Chunk(lane, start, tokens, [lane] if len(lane.slots) == len(lane) else [])

    def _hold(self, lane: Lane[Owner], slots: Array) -> None:
        self._cache.release(lane.slots)
        lane.slots = slots

    def _make_room(self, count: int, victims: list[Lane[Owner]]) -> bool:
        candidates = (victim for victim in victims if victim.admitted)
        while not self._cache.make_room(count):
            if (victim := next(candidates, None)) is None:
                return False
            self._vacate(victim, reusable=True)
            self.preemptions += 1
        return True

    def _remember(self, lane: Lane[Owner]) -> None:
        lane.slots = self._cache.remember(lane.version, lane.user, lane.tokens()[: len(lane.slots)], lane.slots)

    def _vacate(self, lane: Lane[Owner], *, reusable: bool) -> None:
        if reusable and len(lane.slots):
            self._remember(lane)
        self._hold(lane, NO_SLOTS)
        if lane.admitted:
            lane.admitted = False
            del self._admitted[lane]
            self._queue(lane)

    def _queue(self, lane: Lane[Owner]) -> None:
        """Far shorter lanes are in another line, so that they are seen behind any number that they may pass."""
        self._waiting.add(lane, (lane.user, int(lane.max_tokens).bit_length()), lane.deadline)
