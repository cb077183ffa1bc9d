"""Times Tinsmith beside its peers. docs/performance.md has the method and the current figures.

Each module here is a command, but for `workloads` and `models`, which say what is run. `sides` has
the programs that are timed, and `measure` the timing.
"""

import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("tinsmith") is None:  # a bare checkout
    sys.path.append(str(Path(__file__).parents[1] / "src"))
