"""Reads a Harbor task, or a folder of them, as records."""

import contextlib
import tomllib
from collections.abc import Iterator
from pathlib import Path

from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.data.record import Record

TASK_COLUMN = "task_path"


def task_folders(folder: Path) -> list[Path]:
    """Returns the folder if it has a `task.toml`, or else its subfolders that do, in order."""
    configs = sorted(folder.glob("task.toml")) or sorted(folder.glob("*/task.toml"))
    return [config.parent for config in configs]


def task_records(tasks: list[Path]) -> Iterator[Record]:
    """Yields a record for each task, with its instruction as the prompt and with its path."""
    for task in tasks:
        file = _instruction_file(task)
        with _translate_read_errors(file):
            instruction = file.read_text(encoding="utf-8").strip()
        if not instruction:
            raise UserError(f"{file} is empty. Write the task's instruction in it")
        # The prompt is a message, because plain text that looks like messages would be parsed.
        prompt = [{"role": "user", "content": instruction}]
        yield Record({"prompt": prompt, TASK_COLUMN: str(task)}, str(task))


def _instruction_file(task: Path) -> Path:
    """Returns the file with the task's instruction, or its first step's if it has several."""
    config_file = task / "task.toml"
    with _translate_read_errors(config_file):
        config = tomllib.loads(config_file.read_text(encoding="utf-8"))
    match config:
        case {"steps": [{"name": str(first_step)}, *_]}:
            return task / "steps" / first_step / "instruction.md"
        case _:
            return task / "instruction.md"


@contextlib.contextmanager
def _translate_read_errors(file: Path) -> Iterator[None]:
    failure = f"{file} cannot be read"
    try:
        with translate_os_errors(failure):
            yield
    except ValueError as error:  # The file is not UTF-8, or not TOML.
        raise UserError(f"{failure}: {error}") from None
