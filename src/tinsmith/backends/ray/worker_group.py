"""One group of workers, from its start to its first fault: the calls that the driver makes on all of them."""

import itertools
import logging
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from typing import Any

from tinsmith.backends.ray.launcher import Group, GroupError, WorkerMemoryError
from tinsmith.backends.ray.rank import Place
from tinsmith.backends.ray.state_transfer import Cut, Outline, blank, index_of, parcels, parts_of
from tinsmith.backends.ray.worker import Introduction, Recipe
from tinsmith.core.errors import MemoryBudgetError
from tinsmith.core.protocols import Pause
from tinsmith.core.weights import ModelSpec, ModelState
from tinsmith.formats.parameter_layout import ParameterLayout, Shard

_PAUSE_SECONDS = 0.005
_NOTICE_SECONDS = 3  # for the news of a death


class WorkerGroup:
    """A call that leaves the workers in doubt closes the group. One thread at a time may use it, but for `ask`."""

    def __init__(self, group: Group, recipe: Recipe, pause: Pause | None) -> None:
        self.seats = group.seats
        self.closed = False
        self._group = group
        self._pieces: dict[
            str, list[Mapping[str, Shard]]
        ] = {}  # of each tenant that the workers hold, by rank
        wirings = group.wirings
        self.size = len(wirings)
        try:
            self.apart(
                "fetch",
                [(recipe, f"worker {at}, on {each.host}") for at, each in enumerate(wirings)],
                pause,
            )
            first = (
                None
                if wirings[0].meeting
                else (wirings[0].host, self.ask(0, "listen", wirings[0].host))
            )
        except BaseException:
            self.close()
            raise
        places = [
            (recipe, Place(rank, self.size, each.device), each, first)
            for rank, each in enumerate(wirings)
        ]
        introductions: list[Introduction] = self.together("join", places, pause)
        self.info, self.metadata, _ = introductions[0]
        self.roles = [each.role for each in introductions]

    def __contains__(self, key: str) -> bool:
        return key in self._pieces

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._group.close()

    def ask(self, rank: int, method: str, *arguments: object) -> Any:
        """Of one worker, between the calls that all of them get."""
        outcome = _outcome(self._send(rank, method, arguments))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def together(
        self, method: str, arguments: Sequence[tuple[object, ...]], pause: Pause | None = None
    ) -> list[Any]:
        """For a call with collectives. If one worker raises, the others may wait for it for ever."""
        return self._exchange(method, arguments, pause, collective=True)

    def apart(
        self, method: str, arguments: Sequence[tuple[object, ...]], pause: Pause | None = None
    ) -> list[Any]:
        """For a call that leaves the group sound if it raises."""
        outcomes = self._exchange(method, arguments, pause, collective=False)
        errors = [each for each in outcomes if isinstance(each, Exception)]
        if errors:
            worst = max(errors, key=lambda error: getattr(error, "shortfall", 0))
            raise (
                MemoryBudgetError("a worker has no memory for the model")
                if type(worst) is WorkerMemoryError
                else worst
            )
        return outcomes

    def alike(self, *arguments: object) -> list[tuple[object, ...]]:
        return [arguments] * self.size

    def check_memory(self, spec: ModelSpec) -> None:
        """Raises `MemoryBudgetError` unless every worker has room for such a tenant."""
        self.apart("check_memory", self.alike(spec))

    def add(self, key: str, start: ModelSpec | ModelState, pause: Pause | None = None) -> None:
        """A new tenant, or one with this whole state, on every worker or on none.

        It does not check for room: a tenant that a replay was refused could be neither trained nor saved.
        """
        pieces = self.apart(
            "pieces", self.alike(start if isinstance(start, ModelSpec) else start.weights.spec)
        )
        try:
            if isinstance(start, ModelSpec):
                self.apart("create", self.alike(key, start), pause)
            else:
                self._scatter(start, pieces, pause)
                self.apart("restore", self.alike(key), pause)
        except Exception:
            if not self.closed:
                self.remove(key)
            raise
        self._pieces[key] = pieces

    def remove(self, key: str) -> None:
        self._pieces.pop(key, None)
        self.together("remove", self.alike(key))

    def gather(self, key: str, optimizer: bool | None, pause: Pause | None = None) -> ModelState:
        """The whole of an export, or with None of a capture."""
        owned = [
            {name: piece for name, piece in each.items() if piece.owned}
            for each in self._pieces[key]
        ]
        try:
            outlines: list[Outline] = self.apart("offer", self.alike(key, optimizer), pause)
            state = blank(outlines[0], ParameterLayout(outlines[0].spec, self.metadata))
            parts = parts_of(state)
            for cuts in _rounds(state, owned):
                given = self.apart("give", [(each,) for each in cuts], pause)
                for pieces, parcel, arrays in zip(owned, cuts, given, strict=True):
                    for cut, array in zip(parcel, arrays, strict=True):
                        whole = parts[cut.part][cut.name]
                        whole[index_of(cut, pieces[cut.name], whole)] = array
        finally:
            if not self.closed:
                self.together("withdraw", self.alike())
        return state

    def _scatter(
        self, state: ModelState, held: Sequence[Mapping[str, Shard]], pause: Pause | None
    ) -> None:
        parts = parts_of(state)

        def filled(parcel: list[Cut], pieces: Mapping[str, Shard]) -> tuple[object, ...]:
            wholes = [(cut, parts[cut.part][cut.name]) for cut in parcel]
            return parcel, [whole[index_of(cut, pieces[cut.name], whole)] for cut, whole in wholes]

        self.apart("expect", [(Outline.of(state), pieces) for pieces in held], pause)
        for cuts in _rounds(state, held):
            self.apart("take", list(map(filled, cuts, held)), pause)

    def _exchange(
        self,
        method: str,
        arguments: Sequence[tuple[object, ...]],
        pause: Pause | None,
        *,
        collective: bool,
    ) -> list[Any]:
        outcomes: list[Any] = [None] * self.size
        try:
            waiting = {self._send(rank, method, each): rank for rank, each in enumerate(arguments)}
            while waiting:
                if pause:
                    pause()
                for future in wait(
                    waiting, _PAUSE_SECONDS if pause else None, FIRST_COMPLETED
                ).done:
                    outcome = outcomes[waiting.pop(future)] = _outcome(future)
                    if isinstance(outcome, Exception) and (
                        collective or type(outcome) is GroupError
                    ):
                        if not isinstance(outcome, WorkerMemoryError):
                            _raise_any_death(waiting)
                        raise outcome
        except BaseException:
            self.close()
            raise
        return outcomes

    def _send(self, rank: int, method: str, arguments: tuple[object, ...]) -> Future[bytes]:
        return self._group.send(rank, pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL))


def _raise_any_death(replies: Iterable[Future[bytes]]) -> None:
    """A worker that dies makes the others fail in any way at all, and they say so sooner than Ray does."""
    for reply in wait(replies, _NOTICE_SECONDS, FIRST_EXCEPTION).done:
        reply.result()


def _outcome(future: Future[bytes]) -> Any:
    outcome, records = pickle.loads(future.result())
    for record in records:
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
    return outcome


def _rounds(
    state: ModelState, pieces: Sequence[Mapping[str, Shard]]
) -> Iterator[tuple[list[Cut], ...]]:
    """A parcel for each worker, until all have had theirs."""
    return itertools.zip_longest(*(parcels(state, each) for each in pieces), fillvalue=[])
