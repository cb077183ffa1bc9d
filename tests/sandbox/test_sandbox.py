"""What a command in the sandbox can and cannot do.

Each command here is bounded, so a broken guard harms nothing.
"""

import asyncio
import itertools
import os
import random
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

import tinsmith
from tests.engine.journal.restarting import until
from tests.sandbox.helpers import processes_with
from tinsmith.agents.scratch import scratch_folder
from tinsmith.core.errors import UserError
from tinsmith.sandbox import bubblewrap, local, supervisor_script
from tinsmith.sandbox.base import Ran, SandboxError, SandboxLimits
from tinsmith.sandbox.bubblewrap import NOBODY, BubblewrapSandbox
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings
from tinsmith.sandbox.local import LocalSandbox

pytestmark = pytest.mark.usefixtures("bwrap")


@pytest.fixture
def public():
    """A folder that anyone may read, so that only the sandbox can be what hides it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.fixture(params=["as is", "ordinary user"])
def as_each_user(request, monkeypatch, public, bwrap):
    """Where the tests run as root, runs bubblewrap as an ordinary user too."""
    if request.param == "as is":
        return
    if not bubblewrap._is_root():
        pytest.skip("the tests already run as an ordinary user")
    # That user may not reach our Python or bubblewrap, so it gets them by way of mounts that only
    # it sees.
    shown = [sys.prefix, sys.base_prefix, bwrap.parents[1], Path(tinsmith.__file__).parent, public]
    view = [
        *bubblewrap._system_mounts(),
        "--dev",
        "/dev",
        "--bind",
        "/proc",
        "/proc",
        "--perms",
        "1777",
        "--dir",
        "/tmp",
    ]
    for path in shown:
        view += ["--dir", os.path.dirname(path), "--bind", path, path]
    drop = ["setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"]
    start = local._start_supervisor
    outer = [str(part) for part in (bwrap, *view, *drop)]
    monkeypatch.setattr(bubblewrap, "_is_root", lambda: False)
    monkeypatch.setattr(local, "_start_supervisor", lambda launcher: start([*outer, *launcher]))


def run(*command, kind=BubblewrapSandbox, folder=None, stdin="", timeout=60, **limits):
    return asyncio.run(
        kind(SandboxLimits(**limits)).run(command, folder=folder, stdin=stdin, timeout=timeout)
    )


def shell(script, **options):
    return run("sh", "-c", script, **options)


def python(script, **options):
    return run("python", "-S", "-c", script, **options)


def sleepers():
    """Returns a mark, and a script that leaves two processes with it, one in a new session."""
    mark = f"60.{random.SystemRandom().randrange(10**12)}"
    return mark, f"setsid sleep {mark} & sleep {mark} &"


@pytest.mark.parametrize("kind", [BubblewrapSandbox, LocalSandbox])
def test_a_command_has_its_streams_and_exit_code(kind):
    text = "é" * 300_000  # more than a pipe holds
    assert shell("cat; echo no > /dev/stderr; exit 3", kind=kind, stdin=text) == Ran(
        3, text, "no\n"
    )
    assert shell(r"printf '\377'; kill -9 $$", kind=kind, stdin=text) == Ran(-9, "\ufffd", "")
    assert run("no-such-program", kind=kind).exit_code == 127


def test_it_sees_no_files_variables_or_listeners_of_the_user(as_each_user, public, monkeypatch):
    secret = public / "secret"
    secret.write_text("tin")
    monkeypatch.setenv("TEST_SECRET", "copper")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = f"""
import glob, os, socket
print(os.path.exists({str(secret)!r}), os.path.exists({__file__!r}), "TEST_SECRET" in os.environ)
print(socket.socket().connect_ex({listener.getsockname()!r}) == 0)
print(len(glob.glob("/proc/[0-9]*")) > 2)
"""
        assert python(script).stdout.split() == ["False"] * 5
        unsafe = python(script, kind=LocalSandbox, folder=public).stdout.split()
        assert [unsafe[0], *unsafe[2:]] == [
            "True",
            "False",
            "True",
            "True",
        ]  # This shows that the script can detect each.


def test_only_its_scratch_folders_can_be_written(as_each_user):
    script = "import os, sys; print(*(os.access(path, os.W_OK) for path in {}), os.getuid() == 0)"
    paths = "('.', '/tmp', '/dev/shm', '/', '/dev', '/usr/bin', os.path.dirname(os.__file__))"
    assert python(script.format(paths)).stdout.split() == ["True"] * 3 + ["False"] * 5


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_venv_at_the_top_of_the_project_shows_only_its_packages(symlinks, public, monkeypatch):
    venv.create(public, symlinks=symlinks)
    packages = next(public.glob("lib/python*/site-packages"))
    (packages / "ours.py").write_text("print('imported')")
    for name in ("secret", "bin/secret", "lib/secret"):
        (public / name).write_text("tin")
    monkeypatch.setattr(sys, "prefix", str(public))
    monkeypatch.setattr(sys, "executable", str(public / "bin" / "python"))
    monkeypatch.setattr(bubblewrap.sysconfig, "get_path", lambda name: str(packages))
    assert shell(f"python -c 'import ours'; find {public} -name secret") == Ran(0, "imported\n", "")


def test_a_folder_lasts_between_commands(as_each_user, public):
    (public / "given").write_text("one\n")
    assert shell("mkdir made; cp given made/copy", folder=public).exit_code == 0
    assert shell("echo two >> made/copy; cat made/copy", folder=public).stdout == "one\ntwo\n"
    assert (public / "made" / "copy").read_text() == "one\ntwo\n"


def test_a_command_cannot_lock_the_next_one_out_of_the_folder(as_each_user, public):
    folder = public / "work"
    folder.mkdir()
    if os.geteuid() == 0:
        os.chown(folder, NOBODY, NOBODY)
    for lock in ("chmod 000 .", "chmod -R 644 ."):
        shell(lock, folder=folder)
        assert shell("echo tin > a; cat a", folder=folder) == Ran(0, "tin\n", "")


def test_deeply_nested_folders_do_not_break_the_next_command():
    async def nested():
        async with scratch_folder() as folder:
            sandbox = BubblewrapSandbox(SandboxLimits())
            script = "import os\nfor _ in range(1100): os.mkdir('a'); os.chdir('a')"
            await sandbox.run(["python", "-c", script], folder=folder, timeout=60)
            return await sandbox.run(["ls"], folder=folder, timeout=60)

    ran = asyncio.run(nested())
    assert ran.stdout == "a\n" or ran.exceeded == "disk"


def test_a_private_folder_can_be_changed_but_not_what_it_links_to(tmp_path):
    folder = tmp_path / "work"
    folder.mkdir(0o700)
    outside = tmp_path / "outside"
    outside.write_text("kept")
    (folder / "link").symlink_to(outside)
    (folder / "file").write_text("old")
    assert shell("echo new > file; cat link", folder=folder).stdout == ""
    assert (folder / "file").read_text() == "new\n"
    assert outside.stat().st_uid == os.getuid()


def test_each_command_has_its_own_count_of_processes(as_each_user):
    script = """
import os, time
for made in range(12):
    try:
        if not os.fork():
            time.sleep(30)
            os._exit(0)
    except BlockingIOError:
        break
print(made)
time.sleep(0.2)
"""
    sandbox = BubblewrapSandbox(SandboxLimits(processes=5, concurrency=2))

    async def both():
        return await asyncio.gather(
            *(sandbox.run(["python", "-S", "-c", script], timeout=60) for _ in range(2))
        )

    assert [ran.stdout for ran in asyncio.run(both())] == ["4\n", "4\n"]


def test_memory_is_limited_in_one_process_and_over_several(as_each_user):
    assert "MemoryError" in python("b'x' * (100 << 20)", memory_mb=64).stderr
    script = "import os, time; os.fork(); os.fork(); held = b'x' * (30 << 20); time.sleep(20)"
    assert python(script, memory_mb=64).exceeded == "memory"


def test_an_interpreter_keeps_its_state_until_it_passes_a_limit(as_each_user, public):
    interpreter = BubblewrapSandbox(SandboxLimits(disk_mb=1)).interpreter(public)
    fill = "open('{}', 'w').write('x' * size)"

    async def calls(*codes):
        try:
            return [await interpreter.run(code, timeout=60) for code in codes]
        finally:
            await interpreter.close()

    _, first, second, fresh = asyncio.run(
        calls("size = 700_000", fill.format("a"), fill.format("b"), "size")
    )
    assert (first, second.exceeded) == (Ran(None, "700000\n", ""), "disk")
    assert "NameError" in fresh.stderr


def test_output_is_limited():
    ran = shell("head -c 3000000 /dev/zero", output_mb=1)
    assert (ran.exit_code, ran.exceeded, len(ran.stdout)) == (None, "output", 1 << 20)


def test_disk_is_limited_and_a_full_folder_can_be_emptied(as_each_user, public):
    fill = "for name in a b c; do head -c 700000 /dev/zero > $name || exit 9; done"
    assert shell(f"cd /tmp; {fill}", disk_mb=1).exit_code == 9
    assert shell(fill, disk_mb=1, folder=public).exceeded == "disk"
    assert shell("echo more > d", disk_mb=1, folder=public).exit_code != 0
    assert shell("rm *", disk_mb=1, folder=public).exit_code == 0
    assert shell("echo more > d", disk_mb=1, folder=public).exit_code == 0


@pytest.mark.parametrize("place", ["/tmp", "/dev/shm", "."])
def test_a_bubblewrap_without_size_keeps_the_limit_on_disk(place, bwrap, tmp_path, monkeypatch):
    size_error = "case \"$*\" in *--size*) echo 'bwrap: Unknown option --size' >&2; exit 1;; esac"
    (tmp_path / "bwrap").write_text(f'#!/bin/sh\n{size_error}\nexec {bwrap} "$@"')
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    fill = f"cd {place}; head -c 700000 /dev/zero > a"
    assert shell(fill, disk_mb=1) == Ran(0, "", "")
    assert shell(f"{fill}; cp a b", disk_mb=1).exceeded == "disk"
    assert shell(f"{fill}; exec 3< a; rm a; {fill}; sleep 60", disk_mb=1).exceeded == "disk"


def test_nothing_outlives_an_exit_or_a_time_out(as_each_user):
    mark, script = sleepers()
    assert shell(f"{script} sleep 0.1") == Ran(0, "", "")
    assert not processes_with(mark)
    assert shell(f"{script} wait", timeout=0.2) == Ran(None, "", "", "time")
    assert not processes_with(mark)


def test_nothing_outlives_a_cancellation(as_each_user):
    mark, script = sleepers()

    async def cancel():
        task = asyncio.create_task(
            BubblewrapSandbox(SandboxLimits()).run(["sh", "-c", f"{script} wait"], timeout=60)
        )
        await asyncio.to_thread(until, lambda: len(processes_with(mark)) == 2)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not processes_with(mark)

    asyncio.run(cancel())


@pytest.mark.parametrize("kind", ["BubblewrapSandbox", "LocalSandbox"])
def test_nothing_outlives_a_killed_trainer(kind, tmp_path):
    mark, script = sleepers()
    script = script if kind == "BubblewrapSandbox" else script.replace("setsid", "")
    program = "import asyncio; from tinsmith.sandbox.bubblewrap import *\n"
    program += (
        f"asyncio.run({kind}(SandboxLimits()).run(['sh', '-c', '{script} wait'], "
        f"folder={str(tmp_path)!r}, timeout=60))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=Path(tinsmith.__file__).parents[1]
    ) as trainer:
        try:
            until(lambda: len(processes_with(mark)) == 2)
        finally:
            trainer.kill()
    until(lambda: not processes_with(mark))


def test_the_limit_on_concurrency_holds_in_any_event_loop(public):
    sandbox = BubblewrapSandbox(SandboxLimits(concurrency=1))
    alone = ["sh", "-c", "mkdir lock && sleep 0.05 && rmdir lock"]

    async def several():
        return await asyncio.gather(
            *(sandbox.run(alone, folder=public, timeout=60) for _ in range(3))
        )

    assert [ran.exit_code for _ in range(2) for ran in asyncio.run(several())] == [0] * 6


@pytest.mark.parametrize(("queued", "ending"), [(0, "time"), (3600, 0)])
def test_waiting_for_a_core_is_not_counted(queued, ending, monkeypatch, tmp_path):
    """By the fake clock, the command has had 2 s of its 1 s at every check."""
    clock = itertools.chain([0], itertools.repeat(2))
    exits = iter([(0, 0), (7, 0)])
    monkeypatch.setattr(supervisor_script, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(supervisor_script, "seconds_queued", lambda pid: queued)
    monkeypatch.setattr(os, "waitpid", lambda *_: next(exits))
    job = SimpleNamespace(
        timeout=1, output_mb=1, isolated=False, persistent=False, queued_before=0, folder=tmp_path
    )
    silent = SimpleNamespace(transfer=lambda timeout: False, output_size=lambda: 0)
    assert supervisor_script.watch(job, 7, silent, disk_allowed=1) == ending


@pytest.mark.parametrize("kind", [BubblewrapSandbox, LocalSandbox])
def test_a_fault_of_the_sandbox_raises(kind, tmp_path):
    with pytest.raises(SandboxError, match="No such file"):
        shell("true", kind=kind, folder=tmp_path / "missing")


def checked_sandbox(**settings):
    sandbox = ConfiguredSandbox(SandboxSettings.parse(settings, "table"), "table")
    asyncio.run(sandbox.check())
    return sandbox


def test_a_missing_or_barred_bubblewrap_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(
        UserError, match=r'not on the PATH.*apt install bubblewrap.*table.sandbox.*"unsafe"'
    ):
        checked_sandbox()
    (tmp_path / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
    )
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match=r"uid map: Permission denied.*AppArmor"):
        checked_sandbox()
    assert (
        asyncio.run(checked_sandbox(sandbox="unsafe").run(["echo", "hi"], timeout=60)).stdout
        == "hi\n"
    )


class OwnSandbox:
    def __init__(self, limits):
        self.limits = limits

    def run(self, command, *, folder, stdin, timeout):
        done = subprocess.run(
            [sys.executable, *command[1:]], input=stdin, capture_output=True, text=True
        )
        return Ran(done.returncode, done.stdout, str(self.limits.disk_mb))


def test_a_users_own_sandbox_gets_the_limits():
    sandbox = checked_sandbox(sandbox=f"{__name__}:OwnSandbox", disk_mb=7)
    assert asyncio.run(sandbox.run(["python", "-c", "print(1)"], timeout=60)) == Ran(0, "1\n", "7")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sandbox": "docker"}, 'should be "bubblewrap", "unsafe" or "module:name"'),
        ({"sandbox": "unsafe", "processes": 3}, "processes has no effect"),
        (
            {"sandbox": "builtins:repr"},
            "table.sandbox: builtins:repr does not work: AttributeError",
        ),
        ({"memory_mb": 1}, "Python does not run in bubblewrap with these limits"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        checked_sandbox(**settings)
