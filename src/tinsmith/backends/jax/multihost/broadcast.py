"""Process 0 broadcasts each call of its `ModelRunner`, and the others make the same calls in order.

Calls are numbered within rounds. At the end of a round process 0 waits for every follower, and
then deletes the round's messages from the store.
"""

import functools
import threading
from collections import deque
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from tinsmith.backends.jax.devices import is_device_failure
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.multihost.connection import HostConnection
from tinsmith.backends.jax.multihost.serialization import CallSerializer
from tinsmith.core.errors import UserError

_MAX_ROUND_CALLS = 256
_MAX_STORE_BYTES = 2**17  # the store is slow for more, so the devices' own network carries that
_BROADCAST_BYTES = 2**21  # in every collective broadcast, so that one program serves for all
_ERROR_AGREEMENT_SECONDS = 10
_LOCAL_METHODS = ("elements_per_device",)  # pure arithmetic, which the followers need not repeat


class _CallStream:
    """What the leader and the followers have in common: their place in the stream of calls."""

    def __init__(self, connection: HostConnection, runner: ModelRunner) -> None:
        self._connection = connection
        self._runner = runner
        self._serializer = CallSerializer(ModelRunner)
        self._round = 0
        self._call_number = 0

    def _key(self, name: object) -> str:
        """Returns the store's key for a message about the current call."""
        return f"round/{self._round}/{self._call_number}/{name}"

    def _begin_next_round(self) -> None:
        self._round += 1
        self._call_number = 0

    def _broadcast(self, body: bytes, size: int) -> bytes:
        """Sends `size` bytes from process 0 over the devices, and returns them on a follower."""
        received = []
        for start in range(0, size, _BROADCAST_BYTES):
            padded = body[start : start + _BROADCAST_BYTES].ljust(_BROADCAST_BYTES, b"\0")
            part = multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.uint32))
            if self._connection.process_id != 0:
                received.append(part.tobytes())
        return b"".join(received)

    def _execute(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a method of the local runner.

        It raises only if every process had the same error and the devices are sound, which leaves
        them all in step. Any other error ends every process.
        """
        try:
            return getattr(self._runner, name)(*args, **kwargs)
        except Exception as error:
            if not is_device_failure(error) and self._all_failed_alike(error):
                raise
            self._connection.abort_with(error)
        finally:
            self._call_number += 1

    def _all_failed_alike(self, error: Exception) -> bool:
        connection = self._connection
        summary = f"{type(error).__name__}: {error}".partition("\n")[0].encode()
        connection.put(self._key(f"failed/{connection.process_id}"), summary)
        return all(
            connection.get(self._key(f"failed/{process_id}"), _ERROR_AGREEMENT_SECONDS) == summary
            for process_id in range(connection.num_processes)
        )


class Leader(_CallStream):
    """Stands in for the `ModelRunner` in process 0. Any thread may call it."""

    def __init__(self, connection: HostConnection, runner: ModelRunner) -> None:
        super().__init__(connection, runner)
        self._lock = threading.Lock()
        self._stopped = False
        self._keys_to_drop: deque[str] = deque()

    def __getattr__(self, name: str) -> Any:
        if name in self._serializer.methods and name not in _LOCAL_METHODS:
            return functools.partial(self._call, name)
        return getattr(self._runner, name)

    def free_memory(self) -> int:
        """Returns the least free memory of any host. Asking the followers ends the round."""
        with self._lock:
            self._catch_up()
            return self._end_round()

    def drop(self, *keys: str) -> None:
        """Frees the keys now, or else before the next call.

        It never waits for the lock, since the garbage collector can call it within another call.
        """
        self._keys_to_drop.extend(keys)
        if not self._stopped and self._lock.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self._lock.release()

    def stop(self, *, failed: bool) -> None:
        """Tells the followers to leave, and whether that is because of an error."""
        with self._lock:
            self._stopped = True
            self._send("stop", (failed,), {})

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._catch_up()
            self._send(name, args, kwargs)
            return self._execute(name, args, kwargs)

    def _catch_up(self) -> None:
        """Makes any deferred drops, and ends the round if it is full."""
        if self._stopped:
            raise UserError("the server is stopping")
        keys = tuple(self._keys_to_drop.popleft() for _ in range(len(self._keys_to_drop)))
        if keys:
            self._send("drop", keys, {})
            self._execute("drop", keys, {})
        if self._call_number >= _MAX_ROUND_CALLS:
            self._end_round()

    def _end_round(self) -> int:
        """Waits for each follower to report its free memory, and returns the least of any host."""
        self._send("free_memory", (), {})
        with self._connection.abort_on_error():
            free_bytes = [self._runner.free_memory()]
        for process_id in range(1, self._connection.num_processes):
            free_bytes.append(int(self._connection.get(self._key(process_id))))
        self._connection.delete_folder(f"round/{self._round}")
        self._begin_next_round()
        return min(free_bytes)

    def _send(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Stores a call as the body's size, the header and, if it is small, the body."""
        header, body = self._serializer.encode((name, args, kwargs))
        fits_in_store = len(body) <= _MAX_STORE_BYTES
        message = b"%d\n%b\n%b" % (len(body), header, body if fits_in_store else b"")
        self._connection.put(self._key("call"), message)
        if not fits_in_store:
            with self._connection.abort_on_error():
                self._broadcast(body, len(body))


class Follower(_CallStream):
    """Repeats the leader's calls on this host's `ModelRunner`."""

    def follow(self) -> bool:
        """Runs until process 0 stops, and returns whether that stopped because of an error."""
        with self._connection.abort_on_error():
            while True:
                name, args, kwargs = self._receive()
                if name == "stop":
                    return bool(args[0])
                if name not in self._serializer.methods:
                    raise ValueError(f"{name!r} is not a method of the model runner")
                if name == "free_memory":
                    own_key = self._key(self._connection.process_id)
                    self._connection.put(own_key, b"%d" % self._runner.free_memory())
                    self._begin_next_round()
                    continue
                try:
                    self._execute(name, args, kwargs)
                except Exception:  # process 0 has the same error, and decides what follows
                    continue

    def _receive(self) -> Any:
        size, header, body = self._connection.get(self._key("call")).split(b"\n", 2)
        if len(body) != int(size):
            body = self._broadcast(b"", int(size))
        return self._serializer.decode(header, body)
