"""Process 0 sends each call of the `ModelRunner` before it makes it, and the others make the same calls in that order."""

import functools
import threading
from collections import deque
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from tinsmith.backends.jax.devices import is_fault
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.multihost.connection import Link
from tinsmith.backends.jax.multihost.serialization import Wire
from tinsmith.core.errors import UserError

_ROUND_CALLS = 256  # then the workers are waited for, and the store forgets what they have read
_STORE_BYTES = 2**17  # the store is slow for more than this, so the devices' own network carries it
_PIECE_BYTES = 2**21  # always, so that it is one program
_AGREE_SECONDS = 10
_LOCAL = ("entries_on_a_device",)  # arithmetic, which need not wait its turn


class _Calls:
    """What every process does with the stream of calls. Each `free_memory` ends a round of them."""

    def __init__(self, link: Link, machine: ModelRunner) -> None:
        self._link, self._machine, self._wire = link, machine, Wire(ModelRunner)
        self._round = self._number = 0

    def _key(self, what: object) -> str:
        return f"round/{self._round}/{self._number}/{what}"

    def _carry(self, body: bytes, size: int) -> bytes:
        """From process 0 to all."""
        pieces = []
        for start in range(0, size, _PIECE_BYTES):
            piece = np.frombuffer(
                body[start : start + _PIECE_BYTES].ljust(_PIECE_BYTES, b"\0"), np.uint32
            )
            arrived = multihost_utils.broadcast_one_to_all(piece)
            pieces += [arrived.tobytes()] if self._link.index else []
        return b"".join(pieces)

    def _make(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """It raises only if every process had the same error and the devices are sound, which leaves them in step."""
        try:
            return getattr(self._machine, name)(*arguments, **keywords)
        except Exception as error:
            link, said = self._link, f"{type(error).__name__}: {error}".partition("\n")[0].encode()
            if not is_fault(error):
                link.put(self._key(f"failed/{link.index}"), said)
                if all(
                    link.get(self._key(f"failed/{each}"), _AGREE_SECONDS) == said
                    for each in range(link.count)
                ):
                    raise
            link.fail(error)
        finally:
            self._number += 1


class Leader(_Calls):
    """Stands in for the `ModelRunner`, for any thread."""

    def __init__(self, link: Link, machine: ModelRunner) -> None:
        super().__init__(link, machine)
        self._turn, self._stopped = threading.Lock(), False
        self._dropped: deque[str] = deque()

    def __getattr__(self, name: str) -> Any:
        is_sent = name in self._wire.methods and name not in _LOCAL
        return functools.partial(self._call, name) if is_sent else getattr(self._machine, name)

    def free_memory(self) -> int:
        """The least of any host's."""
        with self._turn:
            self._catch_up()
            return self._end_round()

    def drop(self, *keys: str) -> None:
        """Never waits, since the garbage collector can call it from within another call. The next one then does it."""
        self._dropped.extend(keys)
        if not self._stopped and self._turn.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self._turn.release()

    def stop(self, *, failed: bool) -> None:
        with self._turn:
            self._stopped = True
            self._send("stop", (failed,), {})

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._turn:
            self._catch_up()
            self._send(name, arguments, keywords)
            return self._make(name, arguments, keywords)

    def _catch_up(self) -> None:
        if self._stopped:
            raise UserError("the server is stopping")
        if keys := tuple(self._dropped.popleft() for _ in range(len(self._dropped))):
            self._send("drop", keys, {})
            self._make("drop", keys, {})
        if self._number >= _ROUND_CALLS:
            self._end_round()

    def _end_round(self) -> int:
        self._send("free_memory", (), {})
        with self._link.vital():
            own = self._machine.free_memory()
        others = [int(self._link.get(self._key(index))) for index in range(1, self._link.count)]
        self._link.forget(f"round/{self._round}")
        self._round, self._number = self._round + 1, 0
        return min([own, *others])

    def _send(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        head, body = self._wire.write((name, arguments, keywords))
        is_small = len(body) <= _STORE_BYTES
        self._link.put(
            self._key("call"), b"%d\n%b\n%b" % (len(body), head, body if is_small else b"")
        )
        if not is_small:
            with self._link.vital():
                self._carry(body, len(body))


class Follower(_Calls):
    def follow(self) -> bool:
        """Returns when process 0 stops, with whether that had failed."""
        with self._link.vital():
            while True:
                size, head, body = self._link.get(self._key("call")).split(b"\n", 2)
                body = body if len(body) == int(size) else self._carry(b"", int(size))
                name, arguments, keywords = self._wire.read(head, body)
                if name == "stop":
                    return bool(arguments[0])
                if name not in self._wire.methods:
                    raise ValueError(f"{name!r} is not a call of the machine")
                if name == "free_memory":
                    self._link.put(self._key(self._link.index), b"%d" % self._machine.free_memory())
                    self._round, self._number = self._round + 1, 0
                else:
                    try:
                        self._make(name, arguments, keywords)
                    except Exception:  # process 0 has the same error, and decides what follows
                        continue
