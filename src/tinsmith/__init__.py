"""Reinforcement learning and fine-tuning for language models on your own hardware.

The public interface is the command line, the config, the HTTP API and the names in `__all__`.
Everything else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tinsmith.agents.advisor.task import AdvisorTask, Score
    from tinsmith.agents.tools.tool import ToolContext
    from tinsmith.api import evaluate, evaluate_async, train, train_async
    from tinsmith.core.errors import UserError
    from tinsmith.core.grader_errors import GraderError
    from tinsmith.core.rows import Row
    from tinsmith.rollout.trajectory import Trajectory, Turn
    from tinsmith.sandbox.base import Ran, Sandbox
    from tinsmith.trainer.run import Run

__version__ = "0.1.0"

__all__ = [
    "AdvisorTask",
    "GraderError",
    "Ran",
    "Row",
    "Run",
    "Sandbox",
    "Score",
    "ToolContext",
    "Trajectory",
    "Turn",
    "UserError",
    "__version__",
    "evaluate",
    "evaluate_async",
    "train",
    "train_async",
]

# The modules that define those names, with the quickest to import first. They are imported on first
# use, so that `tinsmith --help` is instant and a backend's worker imports none of them.
_MODULES = (
    "core.errors",
    "core.rows",
    "core.grader_errors",
    "sandbox.base",
    "rollout.trajectory",
    "agents.tools.tool",
    "agents.advisor.task",
    "api",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module_name in _MODULES:
            module = importlib.import_module(f"{__name__}.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
