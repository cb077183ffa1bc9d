"""A script for the sandbox: it views or changes one file of the working folder, as the JSON on its input asks."""

import json
import os
import sys
from pathlib import Path


def edit(command: str, path: str, text: str, old_text: str, line: int) -> str:
    # A link that a command has left may lead anywhere.
    file, folder = Path(os.path.realpath(path)), Path.cwd()
    if not file.is_relative_to(folder):
        raise ValueError(f"{path} is outside the working folder")
    if command == "view" and file.is_dir():
        return "\n".join(
            sorted(
                entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in os.scandir(file)
            )
        )
    if file.exists() and not file.is_file():  # a pipe would block
        raise ValueError(f"{path} is not a plain file")
    if command == "view":
        with file.open(errors="replace") as lines:
            return "".join(
                f"{number}\t{each}" for number, each in enumerate(lines, 1) if number >= line
            )
    content = text.encode()
    if command == "replace":
        if not old_text:
            raise ValueError("replace needs old_text")
        before, old = file.read_bytes(), old_text.encode()
        if old not in before or before.find(old) != before.rfind(old):
            raise ValueError(
                f"old_text occurs {'more than once' if old in before else 'nowhere'} in {path}"
            )
        content = before.replace(old, content)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return f"Wrote {path}."


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(edit(**json.load(sys.stdin)).encode(errors="replace"))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
