"""Matches names against regular expressions, and is killed if that takes too much CPU time.

It reads `{"patterns", "names", "seconds"}` as JSON. It writes a list with an entry for each
pattern: the names that it matches in full, or else the text of its syntax error.
"""

import json
import re
import signal
import sys


def main() -> None:
    request = json.load(sys.stdin)
    # The timer counts CPU time, so a busy machine cannot change the outcome. Its signal is fatal.
    signal.setitimer(signal.ITIMER_PROF, request["seconds"])
    results: list[list[str] | str] = []
    for pattern in request["patterns"]:
        try:
            compiled = re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            results.append(getattr(error, "msg", str(error)))
        else:
            results.append([name for name in request["names"] if compiled.fullmatch(name)])
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
