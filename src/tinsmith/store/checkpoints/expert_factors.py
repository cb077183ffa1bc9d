"""Stacks the factors of an adapter that has a pair for each expert.

Before version 5, `transformers` had a module for each expert, and PEFT adapted those.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import lora_modules
from tinsmith.formats.lora_targets import STACK_PARTS
from tinsmith.formats.peft_layout import ADAPTER, LORA_A, LORA_B
from tinsmith.formats.tensor_files import LazyTensor

_EXPERT_MODULE = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<part>\w+)")

# For each expert in order, the modules whose outputs the stack joins.
ExpertModules = Sequence[Sequence[str]]


def find_expert_modules(factors: Mapping[str, LazyTensor]) -> dict[str, ExpertModules]:
    """Returns the modules that make up each stack, or raises `UserError` if one is missing."""
    indices_by_part = defaultdict[tuple[str, str], set[str]](set)
    for module in lora_modules(factors):
        match = _EXPERT_MODULE.fullmatch(module)
        if match:
            indices_by_part[match["experts"], match["part"]].add(match["index"])
    stacks: dict[str, ExpertModules] = {}
    for (experts, part), indices in sorted(indices_by_part.items()):
        for projection, layouts in STACK_PARTS.items():
            for parts in (layout for layout in layouts if part in layout):
                modules = [[f"{experts}.{i}.{each}" for each in parts] for i in range(len(indices))]
                _check_alike(modules, factors)
                # Mixtral's files have this name for what its modules now call `mlp`.
                stack = f"{experts}.{projection}".replace(".block_sparse_moe.", ".mlp.")
                stacks[stack] = modules
    return stacks


def stack_factors(
    modules: ExpertModules, factors: Mapping[str, LazyTensor]
) -> tuple[LazyTensor, LazyTensor]:
    """Returns a stack's A and B. Each of its parts gets ranks of its own, so B has blocks."""
    num_parts = len(modules[0])
    rank, in_features = factors[modules[0][0] + LORA_A].shape
    out_features, _ = factors[modules[0][0] + LORA_B].shape
    a_shape = (len(modules), num_parts * rank, in_features)
    b_shape = (len(modules), num_parts * out_features, num_parts * rank)

    def load_a() -> Array:
        blocks = [factors[module + LORA_A].load() for parts in modules for module in parts]
        return np.stack(blocks).reshape(a_shape)

    def load_b() -> Array:
        b = np.zeros((len(modules), num_parts, out_features, num_parts, rank), np.float32)
        for expert, parts in enumerate(modules):
            for index, module in enumerate(parts):
                b[expert, index, :, index] = factors[module + LORA_B].load()
        return b.reshape(b_shape)

    return LazyTensor(a_shape, load_a), LazyTensor(b_shape, load_b)


def _check_alike(modules: ExpertModules, factors: Mapping[str, LazyTensor]) -> None:
    """Raises `UserError` unless every module has both factors, shaped as the first one's are."""
    first = modules[0][0]
    for module in (module for parts in modules for module in parts):
        for suffix in (LORA_A, LORA_B):
            name = module + suffix
            if name not in factors:
                raise UserError(
                    f"{ADAPTER} lacks {name!r:.200}. A layer's experts are adapted all together, "
                    "and so are their gate and up projections"
                )
            shape = factors[name].shape
            if len(shape) != 2 or shape != factors[first + suffix].shape:
                raise UserError(
                    f"{ADAPTER}: {name!r:.200} has shape {shape}, unlike other experts'"
                )
