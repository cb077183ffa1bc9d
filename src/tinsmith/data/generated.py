"""Generates the problems of a reasoning-gym task as records."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tinsmith.core.errors import UserError, refuse_unknown
from tinsmith.data.locations import REASONING_GYM
from tinsmith.data.record import Record

_INSTRUCTION = "Give your final answer between <answer> and </answer>."


def create_task(task: str, options: Mapping[str, Any]) -> Any:
    """reasoning-gym's data set, which makes the problems and scores answers to them."""
    try:
        from reasoning_gym import factory
    except ImportError:
        raise UserError(f"{REASONING_GYM}{task} needs: pip install 'tinsmith[reasoning-gym]'") from None
    refuse_unknown("reasoning-gym task", [task], factory.DATASETS)
    known = [each.name for each in dataclasses.fields(factory.DATASETS[task][1])]
    refuse_unknown(f"option of {REASONING_GYM}{task}", options, known)
    try:
        return factory.create_dataset(task, **{"seed": 0, **options})  # its own default is a new seed each time
    except Exception as error:  # each task checks its options in its own way, mostly with assertions
        raise UserError(f"{REASONING_GYM}{task} refuses the options {dict(options)}: {error}") from error


def generated_records(task: str, options: Mapping[str, Any], *, solved: bool) -> Iterator[Record]:
    problems = create_task(task, options)
    if len(problems) < 1:
        raise UserError(f"{REASONING_GYM}{task}: options.size should be at least 1")
    for index in range(len(problems)):
        origin = f"{REASONING_GYM}{task}, problem {index + 1}"
        try:
            entry = problems[index]
        except Exception as error:
            raise UserError(f"{origin} cannot be made with the options {dict(options)}: {error!r}") from error
        fields: dict[str, Any] = {"prompt": f"{entry['question'].rstrip()}\n\n{_INSTRUCTION}"}
        if not solved:
            # The row carries all that the scorer needs, as JSON, so that it can be saved and scored elsewhere.
            info = {"task": task, "options": dict(options), "entry": json.loads(json.dumps(entry, default=_plain))}
            spec = {"method": "rule", "ground_truth": info["entry"]["answer"]}
            fields |= {"env_class": "reasoning_gym", "reward_spec": spec, "extra_info": info}
        elif entry["answer"] is None:
            raise UserError(f"{origin} has a scorer but no answer to imitate, so the task suits RL only")
        else:
            fields["answer"] = f"<answer>{entry['answer']}</answer>"
        yield Record(fields, origin)


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
