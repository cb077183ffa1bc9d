"""Keeps the generated problems of an evaluation apart from those of training."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.data.sources import DataSource, Sources

EVALUATION_SEED = 1_000_000_000
_DEFAULT_SIZE = 500  # reasoning-gym's


def _with_evaluation_seeds(sources: list[DataSource]) -> list[DataSource]:
    return [_with_evaluation_seed(source) for source in sources]


def _with_evaluation_seed(source: DataSource) -> DataSource:
    if source.task is None or source.options.get("seed") is not None:
        return source
    return source.model_copy(update={"options": {**source.options, "seed": EVALUATION_SEED}})


HeldOutSources = Annotated[Sources, AfterValidator(_with_evaluation_seeds)]


def check_held_out(
    training: Sequence[DataSource], held_out: Sequence[DataSource], problems: ErrorCollector
) -> None:
    """Refuses seeds that differ but share problems, as 0 and 1 do. The same seed twice plainly asks for the same."""
    for evaluated in held_out:
        seeds = _seeds(evaluated)
        for trained in training:
            others = _seeds(trained)
            shared = range(max(seeds.start, others.start), min(seeds.stop, others.stop))
            if shared and seeds.start != others.start and _recipe(evaluated) == _recipe(trained):
                problems.add(
                    UserError(
                        f"eval.data: {len(shared)} of the {len(seeds)} problems of "
                        f"{evaluated.source} are in "
                        "data.train too, since problem i is made from seed + i. "
                        "Remove the evaluation's options.seed"
                    )
                )


def _seeds(source: DataSource) -> range:
    """Returns the seed of each problem. Reading the source refuses a seed or a size that is no whole number."""
    seed = source.options.get("seed") or 0
    size = source.options.get("size") or _DEFAULT_SIZE
    if source.task is None or type(seed) is not int or type(size) is not int:
        return range(0)
    return range(seed, seed + min(size, source.limit or size))


def _recipe(source: DataSource) -> tuple[str | None, dict[str, object]]:
    """Returns what decides the problem that a seed makes."""
    return source.task, {
        key: value for key, value in source.options.items() if key not in ("seed", "size")
    }
