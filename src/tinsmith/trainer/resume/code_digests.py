"""Finds the user's own code in a config, and gives a digest of it for each key."""

import contextlib
import hashlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.envs.integrations import skyrl_gym
from tinsmith.system import plugins
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.resume.bytecode import Effects
from tinsmith.trainer.resume.dependencies import Sources
from tinsmith.trainer.resume.object_digests import Describer

_TOOLS = "agent.tools"
_SCRIPT = re.compile(r".*\.(py|js|mjs|cjs|ts|sh|bash|rb|pl|lua|jl|R)")
_NOT_OF_A_TASK = re.compile(r"(^|/)(\.|__pycache__/|solution/|README)")
_MAX_TASK_FILE_BYTES = 2**20  # a larger file is known by its size
_COMMENT_LINE = re.compile(rb"\s*(#(?!!)|//|$)")


def code_digests(config: Config, row_environments: Iterable[str]) -> dict[str, str]:
    """Returns a digest for each key that names code which bears on training. It writes nothing.

    `row_environments` are the values of `env_class` in the training rows. Code that cannot be loaded is left out,
    because the check that loads it for the run says why.
    """
    digests = {}
    if config.environment.imports:
        digests["environment.imports"] = _of_modules(config.environment.imports)
    for key, given in (*_plugins(config), *_registered(config, row_environments)):
        listed = given if isinstance(given, list) else [given]
        if any(map(_names_code, listed)):
            with contextlib.suppress(UserError):
                digests[key] = _of_plugins(listed, key)
    if isinstance(config.agent.get("command"), list):
        digests["agent.command"] = _of_command(list(map(str, config.agent["command"])))
    agent_config = config.agent.get("config_path")
    if isinstance(agent_config, str) and os.path.isfile(agent_config):
        digests["agent.config_path"] = _digest([_without_comment_lines(Path(agent_config))])
    return digests


def tasks_digest(tasks: Iterable[Path]) -> str:
    """Returns a digest of Harbor tasks, whose own files are their environments and their rewards."""
    return _digest(_digest(_task_files(task)) for task in tasks)


def _task_files(task: Path) -> Iterator[str]:
    if not (task / "task.toml").is_file():  # the agent refuses it
        return
    for file in sorted(task.rglob("*")):
        name = file.relative_to(task).as_posix()
        if file.is_file() and not _NOT_OF_A_TASK.search(name):
            size = file.stat().st_size
            yield name
            yield _without_comment_lines(file) if size <= _MAX_TASK_FILE_BYTES else str(size)


def is_edited(before: str, now: str) -> bool:
    """Compares two digests. Bytecode differs between versions of Python, so across those it shows nothing."""
    python_before = before.partition(" ")[2]
    python_now = now.partition(" ")[2]
    if python_before and python_now and python_before != python_now:
        return False
    return before != now


def _plugins(config: Config) -> Iterator[tuple[str, Any]]:
    yield "environment.reward", config.environment.reward
    yield "environment.env_class", config.environment.env_class
    yield "algorithm.advantage_estimator", config.algorithm.advantage_estimator
    yield "algorithm.policy_loss_type", config.algorithm.policy_loss_type
    for number, source in enumerate(config.data.train):
        yield f"data.train.{number}.env_class", source.env_class
    for key in ("function", "tools", "task", "sandbox"):
        yield f"agent.{key}", config.agent.get(key)
    for name, table in config.environment.config.items():
        for key, value in table.items():
            if key == "sandbox" or callable(value):
                yield f"environment.config.{name}.{key}", value


def _registered(config: Config, row_environments: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yields the environments in use that the user has registered, in a script or in `environment.imports`."""
    for module in config.environment.imports:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    for name in {config.environment.env_class, *row_environments}:
        if isinstance(name, str) and skyrl_gym.registered_by_user(name):
            spec = skyrl_gym.registry()[name]
            yield f"the environment {name}", [spec.entry_point, spec.kwargs]


def _names_code(given: object) -> bool:
    return callable(given) or (isinstance(given, str) and ":" in given)


def _of_plugins(listed: Sequence[Any], key: str) -> str:
    pieces = []
    has_bytecode = False
    for given in listed:
        value = plugins.load(given, key) if _names_code(given) else given
        package = re.split("[.:]", plugins.name_of(given))[0]
        first_pass = Describer(
            Sources(package), Effects()
        )  # finds the state that a helper changes for its caller
        first_pass.describe(value)
        sources = Sources(package)
        describer = Describer(sources, first_pass.effects)
        pieces.append(describer.describe(value))
        if key == _TOOLS and callable(value):  # the model reads a tool's docstring
            pieces.append(inspect.getdoc(getattr(value, "func", value)) or "")
        sources.finish()
        pieces += sorted(sources.pieces)
        has_bytecode |= describer.has_bytecode
    return f"{_digest(pieces)} {sys.implementation.cache_tag}" if has_bytecode else _digest(pieces)


def _of_modules(modules: Sequence[str], folder: Path | None = None) -> str:
    pieces: set[str] = set()
    for module in modules:
        sources = Sources(module.partition(".")[0], folder)
        sources.add_module(module)
        sources.finish()
        pieces |= sources.pieces
    return _digest(sorted(pieces))


def _of_command(words: Sequence[str]) -> str:
    """A script stands for its contents, and any other word for itself."""
    pieces = []
    for previous, word in zip(["", *words], words, strict=False):
        file = Path(word)
        if previous == "-m":
            pieces += [word, _of_modules([word, f"{word}.__main__"], Path.cwd())]
        elif not (os.path.isfile(word) and (_SCRIPT.fullmatch(word) or _has_shebang(file))):
            pieces.append(word)
        elif file.suffix == ".py":
            pieces.append(_of_python_script(file))
        else:
            pieces.append(_without_comment_lines(file))
    return _digest(pieces)


def _of_python_script(file: Path) -> str:
    sources = Sources(folder=file.parent)
    sources.open(file, "")
    sources.add_name(file, ())
    sources.finish()
    return _digest(sorted(sources.pieces))


def _has_shebang(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(2) == b"#!"
    return False


def _without_comment_lines(file: Path) -> str:
    with contextlib.suppress(OSError):
        return ascii(
            [
                line.rstrip()
                for line in file.read_bytes().splitlines()
                if not _COMMENT_LINE.match(line)
            ]
        )
    return ""


def _digest(pieces: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(pieces)).encode()).hexdigest()
