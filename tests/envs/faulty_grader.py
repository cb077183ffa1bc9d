"""A grader that goes wrong on demand, in a module that a worker can import quickly."""

import os
import time
from pathlib import Path


def misbehave(how):
    print("noise")
    if how == "sleep":
        time.sleep(1000)
    elif how == "raise":
        raise ValueError("broken")
    elif how == "die":
        os._exit(3)
    elif how == "swell":
        bytearray(3 << 30)
    elif how != "pid":
        Path(how).write_text(str(os.getpid()))
        return 9**9**99  # holds the GIL
    return os.getpid()
