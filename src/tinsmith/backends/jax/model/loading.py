"""Reads slices of a model's weights from its files, so that a device is sent only its shard."""

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np

from tinsmith.backends.common.stored_tensors import check_shape, list_tensors, missing_tensor_error
from tinsmith.backends.jax.model.decoder import EMBEDDING_NAME, LM_HEAD_NAME
from tinsmith.core.training import Array

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_COMPARED_ROWS = 4096  # how many rows of two tied weights are compared at once


class WeightReader:
    """Reads a model's weights. Raises `ValueError` or `OSError` for files that do not fit it."""

    def __init__(self, name: str, *, tie_word_embeddings: bool) -> None:
        self._tensors = {
            key if key.startswith(("model.", "lm_head.")) else f"model.{key}": stored
            for key, stored in list_tensors(name).items()
        }
        if tie_word_embeddings and LM_HEAD_NAME in self._tensors:
            if EMBEDDING_NAME in self._tensors:
                self._check_tied_weights_are_equal()
            else:
                self._tensors[EMBEDDING_NAME] = self._tensors[LM_HEAD_NAME]

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Array:
        """Returns the slice `index` of a weight whose shape on the devices is `shape`."""
        index = tuple(
            slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True)
        )
        # Only the experts have more than two axes: four for `gate_up_proj`, three for `down_proj`.
        if len(shape) == 4:
            return self._read_gate_up_experts(name, shape, index)
        if len(shape) == 3 and name not in self._tensors:
            return self._read_separate_experts(name, "down_proj", shape, index)
        return self._read_stored(name, shape, index)

    def _read_gate_up_experts(
        self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]
    ) -> Array:
        """Returns a slice of [experts, 2, intermediate, hidden], which has both of the halves."""
        num_experts, _, intermediate_size, hidden_size = shape
        experts, _, rows, columns = index
        if name in self._tensors:
            fused_shape = num_experts, 2 * intermediate_size, hidden_size
            up_rows = slice(intermediate_size + rows.start, intermediate_size + rows.stop)
            gate = self._read_stored(name, fused_shape, (experts, rows, columns))
            up = self._read_stored(name, fused_shape, (experts, up_rows, columns))
        else:
            half_shape = num_experts, intermediate_size, hidden_size
            half_index = experts, rows, columns
            gate = self._read_separate_experts(name, "gate_proj", half_shape, half_index)
            up = self._read_separate_experts(name, "up_proj", half_shape, half_index)
        return np.stack([gate, up], 1)

    def _read_separate_experts(
        self, name: str, projection: str, shape: tuple[int, ...], index: tuple[slice, ...]
    ) -> Array:
        """Stacks slices of one projection, from files that have a tensor for each expert."""
        module = name.rpartition(".")[0]
        experts = range(index[0].start, index[0].stop)
        names = [f"{module}.{expert}.{projection}.weight" for expert in experts]
        return np.stack([self._read_stored(each, shape[1:], index[1:]) for each in names])

    def _read_stored(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Array:
        stored = self._tensors.get(name)
        if stored is None:
            raise missing_tensor_error(name)
        if stored.dtype not in _FLOAT_DTYPES:
            raise ValueError(
                f"{name!r} is quantised to {stored.dtype}. Use the model that it was made from"
            )
        check_shape(name, stored.shape, shape)
        values: Array = stored.read("numpy", index)
        return values

    def _check_tied_weights_are_equal(self) -> None:
        shape = self._tensors[LM_HEAD_NAME].shape
        for start in range(0, shape[0], _COMPARED_ROWS):
            index = (slice(start, min(start + _COMPARED_ROWS, shape[0])),)
            embedding = self._read_stored(EMBEDDING_NAME, shape, index)
            lm_head = self._read_stored(LM_HEAD_NAME, shape, index)
            if not np.array_equal(embedding, lm_head):
                raise ValueError(
                    f"its config ties {LM_HEAD_NAME!r} to the embedding, but its files differ"
                )
