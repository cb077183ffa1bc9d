"""Reads rows of a base model's output head from its files, whichever backend holds the model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from safetensors import safe_open

from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.training import Array
from tinsmith.formats.fingerprint import local_weight_files


@contextlib.contextmanager
def open_head(base_model: str, head: LoRATarget) -> Iterator[Callable[[int, int], Array]]:
    """Gives a function from a start and an end to those rows in fp32. Raises `OSError` if they are not stored here."""
    leaf = head.name.rpartition(".")[2]
    with contextlib.ExitStack() as stack:
        of_its_shape: dict[str, Any] = {}
        for file in local_weight_files(base_model):
            opened = stack.enter_context(safe_open(file, "numpy"))
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            shape = [head.out_features, head.in_features]
            of_its_shape |= {
                name: each for name, each in slices.items() if each.get_shape() == shape
            }
        # A tied head is stored as the input embeddings.
        names = [name for name in of_its_shape if name.endswith(f"{leaf}.weight")] or sorted(
            of_its_shape
        )
        if not names:
            raise FileNotFoundError(f"{base_model} stores no output head")
        yield lambda start, end: of_its_shape[names[0]][start : min(end, head.out_features)].astype(
            np.float32
        )
