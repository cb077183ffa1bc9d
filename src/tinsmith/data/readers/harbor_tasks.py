"""Reads a folder of Harbor tasks, or one such task, as records."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

from tinsmith.core.errors import UserError
from tinsmith.data.record import Record

TASK_COLUMN = "task_path"


def task_folders(folder: Path) -> list[Path]:
    """In order of name. A task is a folder with a `task.toml`."""
    return [
        file.parent
        for file in sorted(folder.glob("task.toml")) or sorted(folder.glob("*/task.toml"))
    ]


def task_records(tasks: list[Path]) -> Iterator[Record]:
    """The prompt is the instruction, or that of the first step if the task has several."""
    for task in tasks:
        file = task / "task.toml"
        try:
            match tomllib.loads(file.read_text(encoding="utf-8")):
                case {"steps": [{"name": str(first)}, *_]}:
                    file = task / "steps" / first / "instruction.md"
                case _:
                    file = task / "instruction.md"
            instruction = file.read_text(encoding="utf-8").strip()
        except (OSError, ValueError) as error:
            raise UserError(
                f"{file} cannot be read: {getattr(error, 'strerror', None) or error}"
            ) from None
        if not instruction:
            raise UserError(f"{file} is empty. Write the task's instruction in it")
        # As a message, since an instruction may look like a list of messages.
        yield Record(
            {"prompt": [{"role": "user", "content": instruction}], TASK_COLUMN: str(task)},
            str(task),
        )
