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
    """Yields `read_rows(start, end)`, which returns those rows as fp32, [rows, hidden_size].

    Raises `OSError` if the model's files are not on this machine, or do not have the head.
    """
    head_shape = [head.out_features, head.in_features]
    with contextlib.ExitStack() as stack:
        candidates: dict[str, Any] = {}  # The tensors that have the head's shape.
        for file in local_weight_files(base_model):
            reader = stack.enter_context(safe_open(file, "numpy"))
            for name in reader.offset_keys():
                tensor = reader.get_slice(name)
                if tensor.get_shape() == head_shape:
                    candidates[name] = tensor
        if not candidates:
            raise FileNotFoundError(f"{base_model} stores no output head")
        suffix = f"{head.name.rpartition('.')[2]}.weight"
        head_names = [name for name in candidates if name.endswith(suffix)]
        # A tied head has no tensor of its own, and is stored as the input embeddings.
        weight = candidates[head_names[0] if head_names else min(candidates)]

        def read_rows(start: int, end: int) -> Array:
            rows: Array = weight[start : min(end, head.out_features)].astype(np.float32)
            return rows

        yield read_rows
