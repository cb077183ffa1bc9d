"""The least time that a workload could take, from the arithmetic and the weight traffic that it
cannot do without.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from benchmarks.measure.machine import Machine, measure_machine
from benchmarks.models import Setup
from benchmarks.workloads import RANK, Crowd, Example, Grpo, Rollout, Tenants, Train, Work

_DENSE_FAMILIES = ("llama", "qwen2", "qwen3")
# It reads a weight, its gradient and two moments, and writes three of them, in fp32.
_ADAM_BYTES = 7 * 4


@dataclass(frozen=True)
class Shape:
    layers: int
    layer: int  # weights in one layer's matrices
    adapter: int  # and in its LoRA factors
    attention: int  # the width of all its query heads
    head: int

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """Returns a config's shape, or None for a family whose arithmetic is not counted here."""
        if config.model_type not in _DENSE_FAMILIES:
            return None
        hidden = config.hidden_size
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or hidden // heads
        widths = (
            2 * [heads * size]
            + 2 * [config.num_key_value_heads * size]
            + 3 * [config.intermediate_size]
        )
        adapter = sum(RANK * (hidden + width) for width in widths)
        return cls(
            config.num_hidden_layers,
            hidden * sum(widths),
            adapter,
            heads * size,
            hidden * config.vocab_size,
        )

    @property
    def weights(self) -> int:
        return self.layers * self.layer + self.head


class Phase(NamedTuple):
    """Work that must end before the next can begin."""

    flops: float
    traffic: float  # bytes


def describe_model_and_machine(setup: Setup) -> tuple[int, Shape | None, Machine]:
    """Returns the size of the vocabulary, the model's shape and the machine's rates."""
    config = setup.config().get_text_config()
    return config.vocab_size, Shape.of(config), measure_machine(setup)


def least_seconds(work: Work, shape: Shape, machine: Machine) -> float | None:
    if isinstance(work, Crowd):  # whose least time depends on how many histories the cache holds
        return None
    counted = phases(work, shape, machine.weight_bytes)
    return sum(
        max(each.flops / machine.flops, each.traffic / machine.bandwidth) for each in counted
    )


def phases(work: Work, shape: Shape, weight_bytes: int) -> list[Phase]:
    if isinstance(work, Train):
        return _training([work.examples], shape, weight_bytes)
    if isinstance(work, Rollout):
        return _sampling([work], shape, weight_bytes)
    assert isinstance(work, Tenants | Grpo)
    rollouts = work.rollouts if isinstance(work, Tenants) else [work.rollout]
    return _sampling(rollouts, shape, weight_bytes) + _training(
        list(map(_replies, rollouts)), shape, weight_bytes
    )


def _training(tenants: Sequence[Sequence[Example]], shape: Shape, weight_bytes: int) -> list[Phase]:
    """A frozen weight costs 2 operations forward and 2 for its input's gradient.

    It has no gradient of its own.
    """
    flops = 0.0
    for examples in tenants:
        rows, pairs, scored = _distinct(examples, shape.layers)
        flops += 4 * (rows * shape.layer + scored * shape.head) + 12 * pairs * shape.attention
        flops += 4 * rows * shape.adapter + _applying_adapter(rows, shape)
    step = Phase(0, len(tenants) * shape.layers * shape.adapter * _ADAM_BYTES)
    return [Phase(flops, 2 * shape.weights * weight_bytes), step]


def _sampling(tenants: Sequence[Rollout], shape: Shape, weight_bytes: int) -> list[Phase]:
    """The prompts, and then each later token of all samples at once, with one reading of the
    weights for each.
    """
    flops = [0.0] * max(each.max_tokens for each in tenants)
    for each in tenants:
        rows, pairs, scored = _distinct(
            [Example([*prompt, 0], len(prompt)) for prompt in each.prompts], shape.layers
        )
        batch_size = len(each.prompts) * each.samples
        flops[0] += 2 * (rows * shape.layer + scored * shape.head) + 4 * pairs * shape.attention
        flops[0] += _applying_adapter(
            rows + batch_size * (each.max_tokens - 1) * shape.layers, shape
        )
        for step in range(1, each.max_tokens):
            pairs = shape.layers * each.samples * sum(len(prompt) + step for prompt in each.prompts)
            flops[step] += 2 * batch_size * shape.weights + 4 * pairs * shape.attention
    return [Phase(each, shape.weights * weight_bytes) for each in flops]


def _applying_adapter(rows: int, shape: Shape) -> int:
    """To each row, or merged into the weights once, whichever is less."""
    return 2 * min(rows * shape.adapter, RANK * shape.layers * shape.layer)


def _distinct(examples: Sequence[Example], layers: int) -> tuple[int, int, int]:
    """Counting a shared prefix once: tokens through a layer, pairs of a query and a key, and tokens
    through the head.

    The last layer counts only where the head follows it.
    """
    nodes: dict[tuple[int, int], int] = {}  # by parent and token
    depths: dict[int, int] = {}
    scored = set()
    for example in examples:
        node = -1
        for depth, token in enumerate(example.tokens[:-1], 1):
            node = nodes.setdefault((node, token), len(nodes))
            depths[node] = depth
            if depth >= example.reply_start:
                scored.add(node)
    pairs = (layers - 1) * sum(depths.values()) + sum(depths[node] for node in scored)
    return (layers - 1) * len(nodes) + len(scored), pairs, len(scored)


def _replies(work: Rollout) -> list[Example]:
    """Samples are taken to differ from their first token on."""
    samples = [[number] * work.max_tokens for number in range(work.samples)]
    return [Example(prompt + sample, len(prompt)) for prompt in work.prompts for sample in samples]
