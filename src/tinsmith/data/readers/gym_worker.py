"""A script that generates reasoning-gym's problems, so that a seed gives the same ones in every
run.

It needs a process of its own. Some tasks iterate over sets of strings, whose order depends on the
hash seed that Python starts with. Others use the global random generator, or print their progress.

Each line of its input is the JSON `[task, options as JSON text, index]`. For each, it writes one
pickle: the problem, or a string that describes the error. It exits when its input ends.
"""

import functools
import json
import os
import pickle
import random
import sys
from typing import Any


@functools.cache
def _create_dataset(task: str, options_json: str) -> Any:
    from reasoning_gym import create_dataset  # type: ignore[import-untyped]

    return create_dataset(task, **json.loads(options_json))


def _main() -> None:
    # Replies use a copy of standard output, and whatever a task prints is discarded.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # The import comes before any seeding, in case it uses the global generator itself.
    import reasoning_gym  # noqa: F401

    for request in sys.stdin:
        task, options_json, index = json.loads(request)
        try:
            random.seed(options_json)
            dataset = _create_dataset(task, options_json)
            random.seed(dataset.seed + index)
            reply = pickle.dumps(dataset[index])
        except Exception as error:
            reply = pickle.dumps(repr(error))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _main()
