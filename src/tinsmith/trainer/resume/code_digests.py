"""Digests the user's own code that a config names, so that a resumed run notices an edit.

Comments, layout, the location of files and code that nothing uses leave a digest as it is.
"""

import contextlib
import hashlib
import importlib
import inspect
import itertools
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
from tinsmith.trainer.resume.bytecode import SideEffects
from tinsmith.trainer.resume.dependencies import DependencyCollector
from tinsmith.trainer.resume.object_digests import ObjectDigester

_TOOLS_KEY = "agent.tools"
_SCRIPT_NAME = re.compile(r".*\.(py|js|mjs|cjs|ts|sh|bash|rb|pl|lua|jl|R)")
_IGNORED_TASK_FILE = re.compile(r"(^|/)(\.|__pycache__/|solution/|README)")
_MAX_TASK_FILE_BYTES = 2**20  # A larger file is known by its size alone.
_COMMENT_OR_BLANK_LINE = re.compile(rb"\s*(#(?!!)|//|$)")


def code_digests(config: Config, row_environments: Iterable[str]) -> dict[str, str]:
    """Returns a digest for each key that names code which bears on training.

    `row_environments` are the values of `env_class` in the training rows. Code that cannot be
    loaded is left out, because the check that loads it for the run reports the error.
    """
    digests = {}
    if config.environment.imports:
        digests["environment.imports"] = _digest_modules(config.environment.imports)
    settings = [*_plugin_settings(config), *_registered_environments(config, row_environments)]
    for key, setting in settings:
        values = setting if isinstance(setting, list) else [setting]
        if any(map(_names_code, values)):
            with contextlib.suppress(UserError):
                digests[key] = _digest_plugins(values, key)
    command = config.agent.get("command")
    if isinstance(command, list):
        digests["agent.command"] = _digest_command([str(word) for word in command])
    agent_config = config.agent.get("config_path")
    if isinstance(agent_config, str) and os.path.isfile(agent_config):
        digests["agent.config_path"] = _hash([_read_without_comments(Path(agent_config))])
    return digests


def harbor_tasks_digest(task_folders: Iterable[Path]) -> str:
    """Returns a digest of Harbor tasks, whose own files are their environments and rewards."""
    return _hash(_hash(_task_texts(folder)) for folder in task_folders)


def _task_texts(folder: Path) -> Iterator[str]:
    """Yields the name and then the contents of each file that defines a Harbor task."""
    if not (folder / "task.toml").is_file():  # The agent rejects such a folder.
        return
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        if file.is_file() and not _IGNORED_TASK_FILE.search(name):
            size = file.stat().st_size
            yield name
            yield _read_without_comments(file) if size <= _MAX_TASK_FILE_BYTES else str(size)


def is_edited(old_digest: str, new_digest: str) -> bool:
    """Returns whether two digests show an edit.

    A digest of bytecode ends in a space and the version of Python. Bytecode differs between
    versions, so across them it shows nothing.
    """
    old_python = old_digest.partition(" ")[2]
    new_python = new_digest.partition(" ")[2]
    if old_python and new_python and old_python != new_python:
        return False
    return old_digest != new_digest


def _plugin_settings(config: Config) -> Iterator[tuple[str, Any]]:
    """Yields each key that may name the user's code, with its value."""
    yield "environment.reward", config.environment.reward
    yield "environment.env_class", config.environment.env_class
    yield "algorithm.advantage_estimator", config.algorithm.advantage_estimator
    yield "algorithm.policy_loss_type", config.algorithm.policy_loss_type
    for index, source in enumerate(config.data.train):
        yield f"data.train.{index}.env_class", source.env_class
    for key in ("function", "tools", "task", "sandbox"):
        yield f"agent.{key}", config.agent.get(key)
    for name, table in config.environment.config.items():
        for key, value in table.items():
            if key == "sandbox" or callable(value):
                yield f"environment.config.{name}.{key}", value


def _registered_environments(
    config: Config, row_environments: Iterable[str]
) -> Iterator[tuple[str, Any]]:
    """Yields a key, with the entry point and arguments, of each user's SkyRL-Gym environment in
    use.

    The user registers those in a script, or in a module of `environment.imports`.
    """
    for module in config.environment.imports:
        with contextlib.suppress(Exception):  # Opening the environment reports the error.
            importlib.import_module(module)
    for name in {config.environment.env_class, *row_environments}:
        if isinstance(name, str) and skyrl_gym.registered_by_user(name):
            spec = skyrl_gym.registry()[name]
            yield f"the environment {name}", [spec.entry_point, spec.kwargs]


def _names_code(value: object) -> bool:
    return callable(value) or (isinstance(value, str) and ":" in value)


def _digest_plugins(values: Sequence[Any], key: str) -> str:
    """Returns one digest of a key's values: objects, `module:name` strings and plain settings."""
    texts = []
    has_bytecode = False
    for value in values:
        loaded = plugins.load(value, key) if _names_code(value) else value
        package = re.split("[.:]", plugins.name_of(value))[0]
        # A first pass finds all side effects, since a helper may change its caller's state.
        first_pass = ObjectDigester(DependencyCollector(package), SideEffects())
        first_pass.digest(loaded)
        dependencies = DependencyCollector(package)
        digester = ObjectDigester(dependencies, first_pass.side_effects)
        texts.append(digester.digest(loaded))
        if key == _TOOLS_KEY and callable(loaded):  # The model reads a tool's docstring.
            texts.append(inspect.getdoc(getattr(loaded, "func", loaded)) or "")
        texts += dependencies.collect()
        has_bytecode |= digester.has_bytecode
    digest = _hash(texts)
    return f"{digest} {sys.implementation.cache_tag}" if has_bytecode else digest


def _digest_modules(modules: Sequence[str], program_folder: Path | None = None) -> str:
    texts: set[str] = set()
    for module in modules:
        dependencies = DependencyCollector(module.partition(".")[0], program_folder)
        dependencies.add_module(module)
        texts.update(dependencies.collect())
    return _hash(sorted(texts))


def _digest_command(words: Sequence[str]) -> str:
    """Digests a command line, in which a script or a `-m` module stands for its contents."""
    texts = []
    for previous_word, word in itertools.pairwise(["", *words]):
        file = Path(word)
        if previous_word == "-m":
            texts += [word, _digest_modules([word, f"{word}.__main__"], Path.cwd())]
        elif not _is_script(word):
            texts.append(word)
        elif file.suffix == ".py":
            texts.append(_digest_python_script(file))
        else:
            texts.append(_read_without_comments(file))
    return _hash(texts)


def _digest_python_script(file: Path) -> str:
    dependencies = DependencyCollector(program_folder=file.parent)
    dependencies.open(file, "")
    dependencies.add_name(file, ())
    return _hash(dependencies.collect())


def _is_script(word: str) -> bool:
    """Returns whether the word names a file that has a script's extension or a shebang."""
    if not os.path.isfile(word):
        return False
    if _SCRIPT_NAME.fullmatch(word):
        return True
    try:
        with open(word, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def _read_without_comments(file: Path) -> str:
    """Returns the file's lines that are neither blank nor comments, or "" if it is unreadable."""
    try:
        lines = file.read_bytes().splitlines()
    except OSError:
        return ""
    return ascii([line.rstrip() for line in lines if not _COMMENT_OR_BLANK_LINE.match(line)])


def _hash(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()
