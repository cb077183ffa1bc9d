"""Describes a run or an evaluation as a `Workload`, from its config and its rows' real lengths."""

import functools
import heapq
from collections.abc import Mapping, Sequence

from tinsmith.core.memory import LengthLimit, Workload, rounded_down
from tinsmith.core.weights import ModelSpec
from tinsmith.rollout.settings import RolloutSettings
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.resume.starting_points import trained_roles

# A limit on the length is not suggested if it keeps less than these fractions.
_MIN_KEPT_ROWS = 0.5
_MIN_KEPT_REPLY = 1 / 8


def training_workload(
    config: Config,
    specs: Mapping[str, ModelSpec],
    lengths: Sequence[int],
    held_out_lengths: Sequence[int],
    context_length: int,
    *,
    is_resumed: bool,
) -> Workload:
    """Returns a run's workload. `lengths` are those of the training rows that it keeps.

    `specs` has the trained models by role, as their checkpoints have made them.
    """
    has_checkpoint = is_resumed or bool(config.checkpoint)
    trained: list[ModelSpec] = []
    for role in trained_roles(config):
        saved = specs.get(role) if has_checkpoint else None
        trained.append(saved or config.lora.spec(config.seed, value_head=role == "critic"))
    is_rl = config.method == "rl"
    samples = is_rl or bool(config.eval.data)
    sampled = [trained[0]] if samples else []
    # A reference or a teacher with no checkpoint is a base model, and takes nothing more.
    if is_rl and config.algorithm.needs_reference and config.checkpoint:
        sampled.append(trained[0])
    if config.teacher.checkpoint:
        sampled.append(trained[0])
    rollout = config.rollout if is_rl else None
    longest, batch_tokens = _sizes(config, rollout, lengths, config.batch_size, context_length)
    return Workload(
        trained=tuple(trained),
        sampled=tuple(sampled),
        samples=samples,
        shortest=min(lengths),
        longest=longest,
        longest_scored=None if is_rl else max(held_out_lengths, default=None),
        batch_tokens=batch_tokens,
        has_fixed_specs=has_checkpoint,
        limit_length=functools.partial(_limit_length, config, rollout, "rollout", lengths),
    )


def evaluation_workload(config: Config, lengths: Sequence[int], context_length: int) -> Workload:
    """Returns an evaluation's workload. `lengths` are those of the held-out rows that it keeps."""
    rollout = config.eval.rollout_settings(config.rollout) if config.method == "rl" else None
    num_rows = config.rollout.concurrency
    longest, batch_tokens = _sizes(config, rollout, lengths, num_rows, context_length)
    sampled: tuple[ModelSpec, ...] = (config.lora.spec(config.seed),) if config.checkpoint else ()
    return Workload(
        sampled=sampled,
        shortest=min(lengths),
        longest=longest,
        batch_tokens=batch_tokens,
        limit_length=functools.partial(_limit_length, config, rollout, "eval", lengths),
    )


def may_have_several_turns(config: Config) -> bool:
    """Returns whether the config says that an episode can go on after its first reply."""
    return bool(config.agent) or (config.environment.max_turns or 1) > 1


def _sizes(
    config: Config,
    rollout: RolloutSettings | None,
    lengths: Sequence[int],
    num_rows: int,
    context_length: int,
) -> tuple[int, int]:
    """Returns the most tokens in a sequence, and in a batch of rows. SFT has no `rollout`."""
    largest = heapq.nlargest(num_rows, lengths)
    if rollout is None:
        return largest[0], sum(largest)
    longest = min(largest[0] + rollout.max_tokens, rollout.context(context_length))
    if rollout.max_context and may_have_several_turns(config):
        longest = rollout.max_context
    reply_tokens = num_rows * rollout.n_samples_per_prompt * (longest - largest[0])
    return longest, sum(largest) + reply_tokens


def _limit_length(
    config: Config,
    rollout: RolloutSettings | None,
    table: str,
    lengths: Sequence[int],
    tokens: int,
) -> LengthLimit | None:
    """Returns the setting that keeps sequences within `tokens`. `table` has `max_tokens`."""
    if rollout is None:
        return _dropping_rows(f"data.max_length={tokens}", lengths, tokens)
    min_reply = max(_MIN_KEPT_REPLY * rollout.max_tokens, 1)
    reply = tokens - max(lengths)
    if reply >= min_reply and not may_have_several_turns(config):
        return LengthLimit(f"{table}.max_tokens={rounded_down(reply)}")
    if tokens // 2 < min_reply:
        return None
    longest_prompt = rollout.model_copy(update={"max_context": tokens}).longest_prompt(tokens)
    return _dropping_rows(f"rollout.max_context={tokens}", lengths, longest_prompt)


def _dropping_rows(setting: str, lengths: Sequence[int], limit: int) -> LengthLimit | None:
    """Returns a setting that drops the rows over `limit`, or None if too few would be left."""
    num_dropped = sum(length > limit for length in lengths)
    if len(lengths) - num_dropped < _MIN_KEPT_ROWS * len(lengths):
        return None
    remark = f"drops {num_dropped:,} of {len(lengths):,} rows" if num_dropped else ""
    return LengthLimit(setting, remark)
