"""Follows a page as its reader would, but with a tiny model and short runs."""

import contextlib
import gc
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import threading
import tomllib
from pathlib import Path
from unittest import mock

import httpx

from tests.manual import checks
from tests.manual.pages import RUNNABLE, commands, words
from tests.ports import free_port
from tinsmith import api, cli
from tinsmith.trainer.config.loading import load_config

# The commands that run until they are stopped.
_READY = {
    "serve": "/api/v1/healthz",
    "dashboard": "/",
}


class Reader:
    """It works in the current folder.

    `localise` puts the test's models and addresses in the place of a text's own.
    """

    def __init__(self, localise, capture):
        self.localise = localise
        self._capture = capture
        self.names = {"__name__": "__main__"}

    def follow(self, blocks):
        with mock.patch.object(api, "load_config", _shortened):
            for index, block in enumerate(blocks):
                try:
                    self._take(block, "".join(later.text for later in blocks[index + 1 :]))
                except BaseException as error:
                    error.add_note(f"in the block at {block.where}:\n{block.text}")
                    raise
        for log in Path().rglob("metrics.jsonl"):
            failed = [
                json.loads(line).get("rollouts/failed", 0) for line in log.read_text().splitlines()
            ]
            assert not any(failed), f"rollouts failed in {log.parent}"

    def _take(self, block, rest):
        checks.syntax(block)
        if block.marker == "not ours":
            return
        if block.marker == "not run":
            self._check(block)
            return
        block = block._replace(text=self.localise(block.text))
        if block.marker == "file":
            Path(block.note).parent.mkdir(parents=True, exist_ok=True)
            Path(block.note).write_text(block.text)
            if block.language == "python":
                runpy.run_path(block.note)
            elif block.language == "toml" and block.note not in rest:
                self._tinsmith(["train", block.note])
        elif block.language == "python":
            exec(compile(block.text, block.where, "exec"), self.names)
        elif block.language == "toml":
            api.train(_whole(block), run_dir=f"runs/line-{block.where.split()[-1]}", progress=False)
        elif block.language in RUNNABLE:
            for line, shown in commands(block):
                self._command(line, shown)

    def _check(self, block):
        if block.language == "toml":
            checks.config(_whole(block))
        elif block.language in ("sh", "console"):
            for line, _ in commands(block):
                checks.command(line)

    def _command(self, line, shown):
        match words(line):
            case ["cat", name] if shown and not os.path.exists(name):
                Path(name).write_text(shown)
        self._capture.readouterr()
        self._run(line)
        if shown is not None:
            printed = self._capture.readouterr().out.strip()
            pattern = ".*".join(map(re.escape, shown.strip().split("...")))
            assert re.fullmatch(pattern, printed, re.DOTALL), f"{line} printed:\n{printed}"

    def _run(self, line):
        program = next(
            (word for word in words(line) if not checks.ASSIGNMENT.fullmatch(word)), "export"
        )
        if program == "pip":
            checks.command(line)
            return
        if program not in ("export", "tinsmith", "python") or any(
            map(checks.OPERATOR.fullmatch, words(line))
        ):
            assert not re.search(r"tinsmith (serve|dashboard|train)", line), (
                "give that command a line of its own"
            )
            subprocess.run(["bash", "-eo", "pipefail", "-c", line], check=True, timeout=60)
            return
        expanded = subprocess.check_output(
            ["bash", "-c", rf"printf '%s\0' {line}"], text=True
        ).split("\0")[:-1]
        if program == "export":
            os.environ.update(word.split("=", 1) for word in expanded if word != "export")
            return
        at = expanded.index(program)
        with mock.patch.dict(os.environ, [word.split("=", 1) for word in expanded[:at]]):
            (self._tinsmith if program == "tinsmith" else _python)(expanded[at + 1 :])

    def _tinsmith(self, arguments):
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                stack.callback(signal.signal, number, signal.getsignal(number))
            if arguments[0] in _READY:
                arguments = [
                    *arguments,
                    *stack.enter_context(_stopped_once_ready(_READY[arguments[0]])),
                ]
            _as_program(["tinsmith", *arguments], cli.main)


def _whole(block):
    """A fragment of a config is laid over run.toml."""
    table = tomllib.loads(block.text)
    if "model" in table:
        return table
    base = tomllib.loads(Path("run.toml").read_text())
    return base | table | {"data": base["data"] | table.get("data", {})}


def _shortened(given, overrides, **options):
    """The config is checked as it is written, and only then made small."""
    config = load_config(given, overrides, **options)

    def capped(table, **most):
        return table.model_copy(
            update={key: min(getattr(table, key) or cap, cap) for key, cap in most.items()}
        )

    def two_rows(sources):
        return [capped(source, limit=2) for source in sources]

    small = {
        "steps": 1,
        "epochs": None,
        "batch_size": min(config.batch_size, 2),
        "lora": capped(config.lora, rank=2) if config.lora.rank else config.lora,
        "eval": config.eval.model_copy(update={"data": two_rows(config.eval.data)}),
    }
    if config.method == "rl":
        small["rollout"] = capped(config.rollout, n_samples_per_prompt=2, max_tokens=4)
        if config.eval.max_tokens:
            small["eval"] = capped(small["eval"], max_tokens=4)
        if config.algorithm.overlong_buffer_len:
            small["algorithm"] = capped(config.algorithm, overlong_buffer_len=2)
        if config.environment.max_turns:
            small["environment"] = capped(config.environment, max_turns=2)
    if config.agent:  # some try their rows in a sandbox first
        small["data"] = config.data.model_copy(update={"train": two_rows(config.data.train)})
    return config.model_copy(update=small)


def _python(arguments):
    if arguments[0].endswith(".py"):
        _as_program(arguments, lambda: runpy.run_path(arguments[0], run_name="__main__"))
    else:
        subprocess.run([sys.executable, *arguments], check=True, timeout=60)


def _as_program(arguments, main):
    with mock.patch.object(sys, "argv", arguments):
        try:
            main()
        except SystemExit as stopped:
            if stopped.code:
                raise AssertionError(
                    f"{shlex.join(arguments)} ended with: {stopped.code}"
                ) from None


@contextlib.contextmanager
def _stopped_once_ready(route):
    """Gives the flags for a free loopback port, and presses Ctrl-C when a server answers there."""
    port = free_port()
    over = threading.Event()
    statuses = []

    def watch():
        with httpx.Client(trust_env=False, headers={"accept": "text/html"}) as client:
            while not (statuses or over.wait(0.05)):
                with contextlib.suppress(httpx.TransportError):
                    statuses.append(client.get(f"http://127.0.0.1:{port}{route}").status_code)
                    os.kill(os.getpid(), signal.SIGINT)

    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()  # a server tunes its process
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield ["--host", "127.0.0.1", "--port", str(port)]
    finally:
        over.set()
        gc.unfreeze()
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)
    assert statuses == [200], f"{route} answered {statuses}"
