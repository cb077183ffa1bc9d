"""Keeps the generated problems of an evaluation apart from those of training."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.data.sources import DataSource, Sources

# Problem i is generated from seed + i, so this default is far above any problem of training.
EVALUATION_SEED = 1_000_000_000
_REASONING_GYM_DEFAULT_SIZE = 500


def _with_evaluation_seeds(sources: list[DataSource]) -> list[DataSource]:
    return [_with_evaluation_seed(source) for source in sources]


def _with_evaluation_seed(source: DataSource) -> DataSource:
    if source.task is None or source.options.get("seed") is not None:
        return source
    return source.model_copy(update={"options": {**source.options, "seed": EVALUATION_SEED}})


# The type of `eval.data`, in which a generated source without a seed gets `EVALUATION_SEED`.
HeldOutSources = Annotated[Sources, AfterValidator(_with_evaluation_seeds)]


def check_held_out(
    training: Sequence[DataSource], held_out: Sequence[DataSource], errors: ErrorCollector
) -> None:
    """Adds an error for each pair of sources whose seeds differ but share problems, as 0 and 1 do.

    The same seed twice is allowed, because that plainly asks for the same problems.
    """
    for eval_source in held_out:
        eval_seeds = _problem_seeds(eval_source)
        for train_source in training:
            train_seeds = _problem_seeds(train_source)
            if eval_seeds.start == train_seeds.start:
                continue
            overlap_start = max(eval_seeds.start, train_seeds.start)
            num_shared = min(eval_seeds.stop, train_seeds.stop) - overlap_start
            if num_shared > 0 and _generator_of(eval_source) == _generator_of(train_source):
                message = (
                    f"eval.data: {num_shared} of the {len(eval_seeds)} problems of "
                    f"{eval_source.source} are in data.train too, since problem i is made from "
                    "seed + i. Remove the evaluation's options.seed"
                )
                errors.add(UserError(message))


def _problem_seeds(source: DataSource) -> range:
    """Returns the seed of each generated problem, which is an empty range for any other source."""
    seed = source.options.get("seed") or 0
    size = source.options.get("size") or _REASONING_GYM_DEFAULT_SIZE
    # A seed or a size that is not a whole number is reported when the source is read.
    if source.task is None or type(seed) is not int or type(size) is not int:
        return range(0)
    return range(seed, seed + min(size, source.limit or size))


def _generator_of(source: DataSource) -> tuple[str | None, dict[str, object]]:
    """Returns the task and the options that decide which problem a seed gives."""
    options = {key: value for key, value in source.options.items() if key not in ("seed", "size")}
    return source.task, options
