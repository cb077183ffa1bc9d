"""Writes Harbor task folders, and replies in the format of Harbor's terminus-2."""

import json

GREETS = (
    'if [ "$(cat /app/greeting)" = "hello world" ]; then echo 1; else echo 0; '
    "fi > /logs/verifier/reward.txt"
)


def write_task(folder, verifier=GREETS, toml="", steps=()):
    files = {"environment/Dockerfile": "FROM scratch\n", "environment/name": "world"}
    files["task.toml"] = toml + "".join(f'[[steps]]\nname = "{step}"\n' for step in steps)
    files["tests/test.sh"] = f"#!/bin/bash\n{verifier}\n"
    files |= {f"steps/{step}/instruction.md": f"Do step {step}.\n" for step in steps}
    if not steps:
        files["instruction.md"] = "Greet whoever is in /app/name, in /app/greeting.\n"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def types(command=None, done=False):
    """Returns a reply that types the command, for which the agent then waits 0.3 s."""
    commands = [{"keystrokes": f"{command}\n", "duration": 0.3}] if command else []
    return (
        json.dumps({"analysis": "a", "plan": "p", "commands": commands, "task_complete": done})
        + "<|over|>"
    )
