"""Makes reasoning-gym's problems in a process of their own, so that a seed gives the same ones in every run.

Some tasks iterate over sets of strings, whose order is fixed only by the hash seed that Python starts with. Others draw
from the global generator, or print their progress.
"""

import atexit
import functools
import json
import os
import pickle
import random
import subprocess
import sys
import threading
from typing import Any

_lock = threading.Lock()


def make(task: str, options: dict[str, Any], index: int) -> dict[str, Any]:
    """Raises `RuntimeError` with the task's own complaint."""
    with _lock:
        child = _child()
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            os.write(
                child.stdin.fileno(), f"{json.dumps([task, json.dumps(options), index])}\n".encode()
            )
            made: dict[str, Any] | str = pickle.load(child.stdout)
        except BaseException as error:  # after Ctrl-C, the next request would get this one's reply
            _child.cache_clear()
            _end(child)
            if isinstance(error, EOFError | OSError):
                raise RuntimeError("the process that makes problems has ended") from error
            raise
    if isinstance(made, str):
        raise RuntimeError(made)
    return made


@functools.cache
def _child() -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONHASHSEED": "0"},
        start_new_session=True,  # Ctrl-C is the parent's to handle, and the child ends with its input
    )
    atexit.register(_end, child)
    return child


def _end(child: "subprocess.Popen[bytes]") -> None:
    with child:
        child.kill()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    from reasoning_gym import create_dataset  # type: ignore[import-untyped]

    create = functools.cache(lambda task, options: create_dataset(task, **json.loads(options)))
    for request in sys.stdin:
        task, options, index = json.loads(request)
        try:
            random.seed(options)
            dataset = create(task, options)
            random.seed(dataset.seed + index)
            reply = pickle.dumps(dataset[index])
        except Exception as error:
            reply = pickle.dumps(repr(error))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
