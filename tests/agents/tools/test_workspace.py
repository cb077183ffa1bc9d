"""The interpreter, the shell and the editor, in a real sandbox."""

import asyncio
import os
import random
import tempfile

import psutil
import pytest

from tests.agents.tools.helpers import call, observed, played
from tests.engine.journal.restarting import until
from tests.sandbox.helpers import processes_with
from tinsmith.agents.tools import workspace
from tinsmith.agents.tools.tool import Tool, ToolContext
from tinsmith.core.errors import UserError
from tinsmith.sandbox.local import LocalSandbox

pytestmark = pytest.mark.usefixtures("bwrap")
both = pytest.mark.parametrize("sandbox", ["bubblewrap", "unsafe"])


@pytest.fixture(autouse=True)
def leaves_no_folder(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield
    assert not os.listdir(scratch)


def python(code):
    return call("python", code=code)


def shell(command):
    return call("shell", command=command)


def editor(command, path, **rest):
    return call("editor", command=command, path=path, **rest)


def results(*calls, **agent):
    tools = [
        name
        for name in ("python", "shell", "editor")
        if any(f'"name": "{name}"' in each for each in calls)
    ]
    return observed(played({"tools": tools, **agent}, "".join(calls), "42", max_tokens=4000))


@both
def test_the_interpreter_keeps_its_state_and_runs_nothing_twice(sandbox):
    first, second, error, syntax, no_input, last = results(
        python(
            "import os\nopen('log', 'a').write('once')\ncounter = iter(range(9))\n"
            "print(os.urandom(8).hex())"
        ),
        python("next(counter)\nnext(counter)"),
        python("next(counter)\n1 / 0"),
        python("def f(:"),
        python("input()"),
        python("os.system('cat log; echo')\n[next(counter), 'é']"),
        sandbox=sandbox,
    )
    assert (len(first), second, last) == (16, "1", "once\n[3, 'é']")
    assert error.startswith(
        'Traceback (most recent call last):\n  File "<call 3>", line 2, in <module>\n    1 / 0'
    )
    assert ("SyntaxError" in syntax, "EOFError" in no_input) == (True, True)


def test_the_model_is_told_when_the_state_is_lost():
    lost = "The interpreter has lost its variables."
    calls = ["x = 1; exit()", "'x' in dir()", "while True: print('x' * 9999)", "print(2)"]
    left, fresh, flooded, last = results(*map(python, calls), output_mb=1)
    assert (left, fresh, last) == (f"Exit code 0. {lost}", "False", "2")
    assert flooded.endswith(f"Stopped at the limit on output. {lost}")
    assert len(flooded) < 4100
    stuck = results(python("import time; time.sleep(60)"), shell("sleep 60"), command_timeout=0.2)
    assert stuck == [f"Stopped at the limit on time. {lost}", "Stopped at the limit on time."]


def test_the_three_tools_share_a_folder():
    assert results(
        python("import sys"),
        editor("create", "lib/m.py", text="A = 1\nB = 1\n"),
        editor("replace", "lib/m.py", old_text="= 1", text="= 2"),
        editor("replace", "lib/m.py", old_text="C", text="D"),
        editor("replace", "lib/m.py", old_text="A = 1", text="A = 2"),
        editor("replace", "lib/m.py", text="all"),
        editor("create", "lib/m.py", old_text="A"),
        shell(
            "echo 'raise SystemExit' > ast.py; echo C = 3 >> lib/m.py; echo done; echo oops >&2; "
            "exit 3"
        ),
        editor("view", "lib/m.py", line=2),
        editor("view", "."),
        python("from lib.m import *; A + B + C"),
    )[1:] == [
        "Wrote lib/m.py.",
        "Error: old_text occurs more than once in lib/m.py",
        "Error: old_text occurs nowhere in lib/m.py",
        "Wrote lib/m.py.",
        "Error: replace needs old_text",
        "Error: view takes line, create takes text, and replace takes old_text and text",
        "done\noops\nExit code 3.",
        "2\tB = 1\n3\tC = 3",
        "ast.py\nlib/",
        "6",
    ]


def test_the_editor_removes_text_only_when_told_to_and_takes_null_for_nothing():
    assert results(
        editor("create", "f", text="tin can"),
        editor("create", "f"),
        editor("replace", "f", old_text="tin", text=None),
        editor("replace", "f", old_text=" can", text=""),
        editor("view", "f", text=None, old_text=None, line=None),
    )[1:] == [
        "Error: create needs text, which may be empty",
        "Error: replace needs text, which may be empty",
        "Wrote f.",
        "1\ttin",
    ]
    assert (
        Tool(workspace.editor).schema["function"]["parameters"]["properties"]["text"]["type"]
        == "string"
    )


def test_a_file_named_like_a_standard_module_stops_no_tool():
    broken = shell("echo 'raise SystemExit(9)' | tee json.py signal.py")
    assert results(broken, editor("view", "json.py"), python("1 + 1"))[1:] == [
        "1\traise SystemExit(9)",
        "2",
    ]


@both
def test_the_editor_does_not_leave_the_folder(sandbox, tmp_path):
    outside = tmp_path / "outside"
    outside.write_text("kept")
    *refused, pipe = results(
        shell(f"ln -s {outside} file; ln -s {tmp_path} folder; mkfifo pipe"),
        editor("view", "file"),
        editor("replace", "file", old_text="kept", text="lost"),
        editor("create", "folder/new", text=""),
        editor("create", "../new", text=""),
        editor("view", "pipe"),
        sandbox=sandbox,
    )[1:]
    assert all(each.endswith("is outside the working folder") for each in refused)
    assert pipe == "Error: pipe is not a plain file"
    assert (outside.read_text(), (tmp_path / "new").exists()) == ("kept", False)


def sleeper():
    mark = f"60.{random.SystemRandom().randrange(10**12)}"
    return mark, f"import subprocess; child = subprocess.Popen(['sleep', '{mark}'])"


@both
def test_what_the_interpreter_starts_is_frozen_between_calls_and_ends_with_the_episode(sandbox):
    mark, start = sleeper()

    def frozen():
        until(lambda: [each.status() for each in processes_with(mark)] == [psutil.STATUS_STOPPED])

    calls = python(start) + call("frozen") + python("print(child.poll())")
    episode = played(
        {"tools": ["python", frozen], "sandbox": sandbox, "concurrency": 1}, calls, "42"
    )
    assert observed(episode) == ["No output.", "", "None"]
    until(lambda: not processes_with(mark))


def test_a_cancelled_attempt_leaves_no_process():
    mark, start = sleeper()

    async def cancel(context: ToolContext):
        episode = asyncio.current_task()
        context.state["wait"] = wait = asyncio.create_task(
            asyncio.to_thread(until, lambda: processes_with(mark))
        )
        wait.add_done_callback(lambda _: episode.cancel())

    ended = played({"tools": ["python", cancel]}, call("cancel") + python(f"{start}; child.wait()"))
    assert "Cancelled" in ended.failure.cause
    assert not processes_with(mark)


def test_a_locked_and_deep_folder_is_removed():
    code = "import os\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')\nos.chmod('.', 0)"
    assert len(results(python(code), sandbox="unsafe")) == 1


class OnlyRuns:
    def __init__(self, limits):
        self._inner = LocalSandbox(limits)

    async def run(self, command, *, folder=None, stdin="", timeout):
        if stdin == "break":
            raise ConnectionError("gone")
        return await self._inner.run(command, folder=folder, stdin=stdin, timeout=timeout)


class Forgets(OnlyRuns):
    async def run(self, command, *, folder=None, **rest):
        return await super().run(command, **rest)


def test_a_sandbox_with_only_run_has_the_shell_and_the_editor_but_no_interpreter():
    assert results(editor("create", "f", text="tin"), shell("cat f"), sandbox=OnlyRuns)[1] == "tin"
    with pytest.raises(
        UserError,
        match=r"python needs a sandbox with an `interpreter` method, which .*OnlyRuns lacks",
    ):
        results(python("1"), sandbox=OnlyRuns)
    with pytest.raises(UserError, match=r"shell does not work in .*Forgets"):
        results(shell("true"), sandbox=Forgets)


def test_a_fault_of_the_sandbox_fails_the_attempt():
    failure = played({"tools": ["shell"], "sandbox": OnlyRuns}, shell("break"), "42")
    assert failure.cause.startswith("SandboxError: ConnectionError: gone")
