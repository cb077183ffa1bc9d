"""Generates a reasoning-gym task's problems as records, and finds them again for scoring."""

import atexit
import dataclasses
import functools
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.data.readers import gym_worker
from tinsmith.data.readers.locations import REASONING_GYM
from tinsmith.data.record import Record
from tinsmith.system.processes import kill_tree, start_process


class _WorkerClient:
    """Asks a `gym_worker` process for problems, and starts one when needed. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def generate(self, task: str, options: Mapping[str, Any], index: int) -> dict[str, Any]:
        """Returns a problem, or raises `RuntimeError` with the task's own error."""
        request = json.dumps([task, json.dumps(options), index]) + "\n"
        with self._lock:
            process = self._process or self._start()
            assert process.stdin is not None
            assert process.stdout is not None
            try:
                os.write(process.stdin.fileno(), request.encode())
                reply: dict[str, Any] | str = pickle.load(process.stdout)
            except BaseException as error:
                # After a Ctrl-C, the next request would otherwise get this one's reply.
                self._stop()
                if isinstance(error, EOFError | OSError):
                    raise RuntimeError("the process that makes problems has ended") from error
                raise
        if isinstance(reply, str):
            raise RuntimeError(reply)
        return reply

    def _start(self) -> subprocess.Popen[bytes]:
        self._process = start_process(
            [sys.executable, "-P", gym_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONHASHSEED": "0"},
        )
        return self._process

    def _stop(self) -> None:
        process = self._process
        self._process = None
        if process is None:
            return
        with process:  # This closes the pipes and reaps the process.
            if process.poll() is None:
                kill_tree(process)


_worker = _WorkerClient()


class GymTask:
    """A reasoning-gym task with its options. `dataset` is the library's, which scores answers."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.label = f"{REASONING_GYM}{name}"
        try:
            from reasoning_gym import factory  # type: ignore[import-untyped]
        except ImportError:
            raise UserError(f"{self.label} needs: pip install 'tinsmith[reasoning-gym]'") from None
        if name == "composite":
            raise UserError(
                f"{self.label} is not offered. To mix tasks, list each as a source with a weight"
            )
        reject_unknown("reasoning-gym task", [name], factory.DATASETS)
        _, config_class = factory.DATASETS[name]
        self._check_options(options, config_class)

        self._name = name
        self._options = {"seed": 0, **options}  # The library's own default is a random seed.
        self._problems: dict[int, dict[str, Any]] = {}
        try:
            self.dataset = factory.create_dataset(name, **self._options)
        except Exception as error:  # Each task checks its options in its own way, often by assert.
            raise UserError(f"{self.label} refuses the options {dict(options)}: {error}") from error

    def problem(self, index: int) -> dict[str, Any]:
        """Returns the library's entry for a problem, which is generated only once."""
        if index not in self._problems:
            try:
                self._problems[index] = self._generate(index)
            except Exception as error:
                raise UserError(
                    f"{self.label} cannot make problem {index + 1} with its options: {error}"
                ) from error
        return self._problems[index]

    def _generate(self, index: int) -> dict[str, Any]:
        if type(self.dataset).__module__.startswith("reasoning_gym."):
            return _worker.generate(self._name, self._options, index)
        # A task that the user has registered exists only in this process.
        problem: dict[str, Any] = self.dataset[index]
        return problem

    def _check_options(self, options: Mapping[str, Any], config_class: Any) -> None:
        known = [field.name for field in dataclasses.fields(config_class)]
        reject_unknown(f"option of {self.label}", options, known)
        seed = options.get("seed", 0)
        size = options.get("size", 1)
        if type(seed) is not int or type(size) is not int or size < 1:
            raise UserError(
                f"{self.label}: options.seed should be a whole number, and options.size one above 0"
            )


def find_task(name: str, options: Mapping[str, Any]) -> GymTask:
    """Returns the cached task, so that the reader and the scorer share its slowly made problems."""
    set_options = {key: value for key, value in options.items() if value is not None}
    try:
        return _cached_task(name, json.dumps(set_options, sort_keys=True))
    except TypeError as error:
        raise UserError(
            f"{REASONING_GYM}{name}: options should be numbers, text and lists: {error}"
        ) from None


@functools.lru_cache(256)
def _cached_task(name: str, options_json: str) -> GymTask:
    return GymTask(name, json.loads(options_json))


def gym_records(name: str, options: Mapping[str, Any]) -> Iterator[Record]:
    """Yields a task's problems. Each one's `extra_info` lets the scorer find it again."""
    task = find_task(name, options)
    for index in range(len(task.dataset)):
        problem = task.problem(index)
        fields = {
            "prompt": problem["question"],
            "answer": problem["answer"],  # None if only the scorer can tell a right answer
            "env_class": "reasoning_gym",
            "reward_spec": {"method": "rule", "ground_truth": problem["answer"]},
            "extra_info": {"task": name, "options": dict(options), "index": index},
        }
        yield Record(fields, f"{task.label}, problem {index + 1}")
