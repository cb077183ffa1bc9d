"""Matches layers' names against users' regular expressions, in a process of its own.

An expression can take exponential time in `re`, which holds the GIL all the while. Engines that
cannot take so long lack some of the syntax that PEFT's users rely on, such as lookaheads.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence

from tinsmith.core.errors import UserError
from tinsmith.formats import regex_script

_MAX_CPU_SECONDS = 2


def full_matches(patterns: Sequence[str], names: Iterable[str]) -> list[set[str]]:
    """Returns the names that each pattern matches in full.

    Raises `UserError` for a pattern that is invalid or slow. It blocks, so call it off the loop.
    """
    if not patterns:
        return []
    request = {"patterns": list(patterns), "names": list(names), "seconds": _MAX_CPU_SECONDS}
    process = subprocess.run(
        [sys.executable, "-I", "-S", regex_script.__file__],
        input=json.dumps(request).encode(),
        capture_output=True,
        start_new_session=True,  # A Ctrl-C that stops a server must not fail a request.
        check=False,
    )
    if process.returncode == -signal.SIGPROF:
        raise UserError(
            f"matching the regular expression took over {_MAX_CPU_SECONDS} seconds. "
            "Write it without nested repetition, or list the names"
        )
    process.check_returncode()
    results = json.loads(process.stdout)
    for pattern, result in zip(patterns, results, strict=True):
        if isinstance(result, str):
            raise UserError(f"{pattern!r:.80} is not a regular expression: {result}")
    return [set(result) for result in results]
