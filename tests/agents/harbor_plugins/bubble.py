"""A Harbor environment in bubblewrap, with no network, whose root is a folder.

Only Harbor's Python imports this.
"""

import asyncio
import itertools
import os
import shlex
import shutil
import tempfile
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult

SYSTEM = [f"{top}/{name}" for top in ("", "/usr") for name in ("bin", "lib", "lib64", "share")]
# One sandbox lives for the whole trial, since the agent's tmux must outlive each command.
LOOP = 'while read -r n; do (bash /io/$n >/io/$n.out 2>/io/$n.err </dev/null; echo "$n $?") & done'


class Bubble(BaseEnvironment):
    """Each live sandbox has a folder in `home`, and its processes have `home` as an argument."""

    def __init__(self, *args, home, bwrap, tmux, stubborn=False, stop_error=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.home = home
        self.bwrap = bwrap
        self.tmux = Path(tmux)
        self.stubborn = stubborn
        self.stop_error = stop_error
        self.root = self.process = None
        self.numbers = itertools.count()
        self.waiting = {}

    @staticmethod
    def type():
        return "bubble"

    def _validate_definition(self):
        pass

    async def start(self, force_build):
        self.root = Path(tempfile.mkdtemp(dir=self.home))
        for name in ("io", "tmp", "logs/agent", "logs/verifier", "logs/artifacts"):
            (self.root / name).mkdir(parents=True)
        shutil.copytree(self.environment_dir, self.root / "app")
        shown = [*SYSTEM, "/etc/alternatives", "/etc/ld.so.cache", self.tmux.parent]
        shown += [self.tmux.parent.with_name(name) for name in ("lib", "share")]
        self.process = await asyncio.create_subprocess_exec(
            self.bwrap,
            "--unshare-all",
            "--die-with-parent",
            "--cap-drop",
            "ALL",
            "--bind",
            self.root,
            "/",
            *(word for path in shown for word in ("--ro-bind-try", path, path)),
            *("--proc", "/proc", "--dev", "/dev", "--chdir", "/app", "bash", "-c", LOOP, self.home),
            env={"PATH": f"/usr/bin:/bin:{self.tmux.parent}", "HOME": "/tmp", "LANG": "C.UTF-8"},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        self.listening = asyncio.create_task(self._listen())

    async def _listen(self):
        async for line in self.process.stdout:
            number, status = map(int, line.split())
            self.waiting.pop(number).put_nowait(status)

    async def stop(self, delete):
        if self.stubborn:
            await asyncio.Event().wait()
        if self.process:
            self.process.stdin.close()
            self.process.kill()
            await self.listening
            await self.process.wait()
        if self.root:
            shutil.rmtree(self.root)
        if self.stop_error:
            raise RuntimeError(self.stop_error)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        number = next(self.numbers)
        variables = self._merge_env(env) or {}
        exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        script = self.root / "io" / str(number)
        script.write_text("\n".join([*exports, f"cd {shlex.quote(cwd or '/app')}", command]))
        ended = self.waiting[number] = asyncio.Queue()
        self.process.stdin.write(b"%d\n" % number)
        status = await asyncio.wait_for(ended.get(), timeout_sec)
        out, err = (
            script.with_suffix(suffix).read_text(errors="replace") for suffix in (".out", ".err")
        )
        return ExecResult(stdout=out, stderr=err, return_code=status)

    def _inside(self, path):
        return self.root / os.path.relpath(path, "/")

    async def upload_file(self, source_path, target_path):
        shutil.copy(source_path, self._inside(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self._inside(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self._inside(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(self._inside(source_dir), target_dir, dirs_exist_ok=True)
