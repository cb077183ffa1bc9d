"""Generates the problems of a reasoning-gym task as records, and finds a problem again from what its record says."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.data.readers import gym_worker
from tinsmith.data.readers.locations import REASONING_GYM
from tinsmith.data.record import Record


class GymTask:
    """`dataset` is reasoning-gym's, which makes the problems and scores answers to them."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        try:
            from reasoning_gym import factory  # type: ignore[import-untyped]
        except ImportError:
            raise UserError(
                f"{REASONING_GYM}{name} needs: pip install 'tinsmith[reasoning-gym]'"
            ) from None
        if name == "composite":
            raise UserError(
                f"{REASONING_GYM}{name} is not offered. To mix tasks, "
                "list each as a source with a weight"
            )
        reject_unknown("reasoning-gym task", [name], factory.DATASETS)
        self.label = f"{REASONING_GYM}{name}"
        known = [each.name for each in dataclasses.fields(factory.DATASETS[name][1])]
        reject_unknown(f"option of {self.label}", options, known)
        if (
            any(type(options.get(key, 1)) is not int for key in ("size", "seed"))
            or options.get("size", 1) < 1
        ):
            raise UserError(
                f"{self.label}: options.seed should be a whole number, and options.size one above 0"
            )
        self._name, self._options = name, {"seed": 0, **options}  # its own default is a random seed
        try:
            self.dataset = factory.create_dataset(name, **self._options)
        except (
            Exception
        ) as error:  # each task checks its options in its own way, mostly with assertions
            raise UserError(f"{self.label} refuses the options {dict(options)}: {error}") from error
        self._problems: dict[int, dict[str, Any]] = {}

    def problem(self, index: int) -> dict[str, Any]:
        if index not in self._problems:
            # A task that the user has registered exists only in this process.
            stock = type(self.dataset).__module__.startswith("reasoning_gym.")
            try:
                made = (
                    gym_worker.make(self._name, self._options, index)
                    if stock
                    else self.dataset[index]
                )
            except Exception as error:
                raise UserError(
                    f"{self.label} cannot make problem {index + 1} with its options: {error}"
                ) from error
            self._problems[index] = made
        return self._problems[index]


def find_task(name: str, options: Mapping[str, Any]) -> GymTask:
    """The same object each time, so that the reader and the scorer share problems, which can be slow to make."""
    given = {key: value for key, value in options.items() if value is not None}
    try:
        return _task(name, json.dumps(given, sort_keys=True))
    except TypeError as error:
        raise UserError(
            f"{REASONING_GYM}{name}: options should be numbers, text and lists: {error}"
        ) from None


@functools.lru_cache(256)
def _task(name: str, options: str) -> GymTask:
    return GymTask(name, json.loads(options))


def generated_records(name: str, options: Mapping[str, Any]) -> Iterator[Record]:
    task = find_task(name, options)
    for index in range(len(task.dataset)):
        problem = task.problem(index)
        fields = {
            "prompt": problem["question"],
            "answer": problem["answer"],  # None where only the scorer can tell a right answer
            "env_class": "reasoning_gym",
            "reward_spec": {"method": "rule", "ground_truth": problem["answer"]},
            "extra_info": {"task": name, "options": dict(options), "index": index},
        }
        yield Record(fields, f"{task.label}, problem {index + 1}")
