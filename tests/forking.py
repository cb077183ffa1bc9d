"""Starts Python programs by forking a process that has already made the slow imports.

Importing PyTorch, transformers and the server's libraries takes several seconds, and the tests
start hundreds of processes. A forked program is still a real process, with its own id, signals and
exit status. Use `subprocess` where the imports themselves are under test, or where the program
needs a variable that a preloaded library reads when it is imported.
"""

import atexit
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.reduction
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from unittest import mock

import torch

from tests.paths import ROOT

# Add only modules that leave CUDA untouched and start no thread. One that is missing is passed
# over.
_PRELOADED_MODULES = [
    __name__,
    "pytest",
    "tinker",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "tinsmith.api",
    "tinsmith.backends.fsdp.factory",
    "tinsmith.backends.torch.factory",
    "tinsmith.cli.app",
    "tinsmith.server.serve",
    "tests.warm_caches",
]
# As it was before any test could change it.
_INITIAL_ENVIRONMENT = dict(os.environ)


@functools.cache
def context():
    """Returns the `multiprocessing` context whose processes have the slow imports made."""
    forks = multiprocessing.get_context("forkserver")
    # Importing Megatron may touch CUDA, which a fork cannot inherit.
    megatron = [] if torch.cuda.is_available() else ["tinsmith.backends.megatron.rank"]
    forks.set_forkserver_preload(_PRELOADED_MODULES + megatron)
    python_path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    environment = _INITIAL_ENVIRONMENT | {"PYTHONPATH": python_path}
    with mock.patch.dict(os.environ, environment, clear=True):
        multiprocessing.forkserver.ensure_running()
    return forks


def prepare_forked_process():
    """Call this in a process of `context()`, before it runs one of our commands."""
    # Otherwise the lock of a progress bar is reported as leaked.
    multiprocessing.set_start_method("fork", force=True)
    gc.freeze()  # Otherwise each collection would go through, and so copy, every preloaded object.


class Process:
    """A forked Python program, with the part of `subprocess.Popen`'s interface that tests use.

    The command is `sys.executable` and then `-m MODULE`, `-c CODE` or a script, with its arguments.
    `stdout` and `stderr` are open files, and `stdout` may be `subprocess.PIPE`, which gives text.
    """

    def __init__(self, command, *, stdout, stderr, cwd=None, env=None):
        assert command[0] == sys.executable
        self.args = [str(word) for word in command]
        self.stdout = None
        if stdout == subprocess.PIPE:
            read_end, stdout_descriptor = os.pipe()
            self.stdout = os.fdopen(read_end)
        else:
            stdout_descriptor = os.dup(stdout.fileno())
        streams = [_Descriptor(stdout_descriptor), _Descriptor(stderr.fileno())]
        folder = os.path.abspath(cwd or os.curdir)
        environment = dict(os.environ if env is None else env)
        self._process = context().Process(
            target=_run_program, args=(self.args[1:], folder, environment, streams)
        )
        self._process.start()
        os.close(stdout_descriptor)
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.stdout:
            self.stdout.close()
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def run(command, *, cwd=None, env=None):
    """Runs a program to its end, as `subprocess.run` does with `capture_output` and `text`."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with Process(command, stdout=stdout, stderr=stderr, cwd=cwd, env=env) as process:
            try:
                process.wait()
            finally:
                process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(
            process.args, process.returncode, stdout.read(), stderr.read()
        )


def check_output(command, *, cwd=None, env=None):
    """Runs a program that must succeed, and returns what it printed."""
    done = run(command, cwd=cwd, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


class _Descriptor:
    """A file descriptor that is passed to the process which unpickles it."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _detach, (multiprocessing.reduction.DupFd(self._number),)


def _detach(duplicate):
    return duplicate.detach()


def _run_program(arguments, folder, environment, streams):
    """Runs in the forked process, and does what the interpreter would do with these arguments."""
    for number, descriptor in enumerate(streams, start=1):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    set_by_imports = dict(os.environ.items() - _INITIAL_ENVIRONMENT.items())
    os.environ.clear()
    os.environ.update(set_by_imports | environment)
    # The Hub's client reads its variables when it is imported.
    importlib.reload(importlib.import_module("huggingface_hub.constants"))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    prepare_forked_process()
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    try:
        _run_main(arguments, folder)
    finally:
        # `multiprocessing` ends its processes without these two steps of a normal exit, or with
        # them in another order.
        threading._shutdown()
        atexit._run_exitfuncs()


def _run_main(arguments, folder):
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, folder)
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, folder)
            exec(compile(code, "<string>", "exec"), {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
            runpy.run_path(script, run_name="__main__")
