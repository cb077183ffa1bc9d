"""The script behind the `editor` tool, which runs in the sandbox.

It views or changes one file of the working folder, as the JSON on its input asks.
"""

import json
import os
import sys
from pathlib import Path


def edit(command: str, path: str, text: str, old_text: str, line: int) -> str:
    """Runs one command, and returns what the model is shown. Raises `ValueError` for a bad one."""
    file = Path(os.path.realpath(path))  # A link that a command has left may lead anywhere.
    if not file.is_relative_to(Path.cwd()):
        raise ValueError(f"{path} is outside the working folder")
    if command == "view" and file.is_dir():
        return list_folder(file)
    if file.exists() and not file.is_file():  # Opening a pipe would block.
        raise ValueError(f"{path} is not a plain file")
    if command == "view":
        return numbered_lines(file, first=line)
    content = text.encode()
    if command == "replace":
        content = replace_once(file, path, old_text, content)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return f"Wrote {path}."


def list_folder(folder: Path) -> str:
    names = []
    for entry in os.scandir(folder):
        names.append(f"{entry.name}/" if entry.is_dir(follow_symlinks=False) else entry.name)
    return "\n".join(sorted(names))


def numbered_lines(file: Path, first: int) -> str:
    with file.open(errors="replace") as lines:
        return "".join(
            f"{number}\t{line}" for number, line in enumerate(lines, 1) if number >= first
        )


def replace_once(file: Path, path: str, old_text: str, new: bytes) -> bytes:
    """Returns the file's content with its one occurrence of `old_text` replaced."""
    if not old_text:
        raise ValueError("replace needs old_text")
    content = file.read_bytes()
    old = old_text.encode()
    if old not in content:
        raise ValueError(f"old_text occurs nowhere in {path}")
    if content.find(old) != content.rfind(old):
        raise ValueError(f"old_text occurs more than once in {path}")
    return content.replace(old, new)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(edit(**json.load(sys.stdin)).encode(errors="replace"))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
