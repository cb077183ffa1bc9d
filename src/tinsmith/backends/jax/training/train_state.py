"""A train state in JAX. The `ModelRunner` holds the arrays, so a buffer here is only their key."""

from collections.abc import Mapping
from typing import get_args

from tinsmith.backends.common.train_state import BufferName, TrainState
from tinsmith.backends.jax.model.base_model import EMBEDDING_AND_HEADS, split_name
from tinsmith.backends.jax.model_runner import ModelRunner, new_key
from tinsmith.core.training import AdamParams, Array
from tinsmith.core.weights import ModelState
from tinsmith.formats.parameter_layout import (
    COPIES_IN_TRAINING,
    FLOAT32_BYTES,
    VALUE_HEAD_NAMES,
    ParameterLayout,
    Shard,
)

_UPLOAD_BYTES = 2**26  # A saved state goes to the devices in batches of about this size.


def peak_bytes(runner: ModelRunner, layout: ParameterLayout) -> int:
    """Returns the most bytes that a train state takes on each device."""
    return COPIES_IN_TRAINING * FLOAT32_BYTES * runner.elements_per_device(layout.shapes)


class JaxTrainState(TrainState[str]):
    """One model's state, sharded as the base model is. Call `close` to free it."""

    def __init__(
        self, runner: ModelRunner, layout: ParameterLayout, saved: ModelState | None
    ) -> None:
        self._runner = runner
        self._keys = {name: new_key(name) for name in get_args(BufferName)}
        super().__init__(layout, self._keys["weights"])
        self.peak_bytes = peak_bytes(runner, layout)
        try:
            if saved:
                self._upload("weights", saved.weights.tensors)
                self._restore_optimizer(saved)
            else:
                self._initialize_weights()
        except BaseException:
            self.close()
            raise

    @property
    def buffer_bytes(self) -> int:
        return self.peak_bytes // COPIES_IN_TRAINING

    def backward_layers(self) -> range:
        """Returns the layers that the backward pass crosses, down to the lowest trained one."""
        num_layers = self._runner.static.config.num_layers
        trained = {split_name(name)[0] for name in self.layout.shapes} - {EMBEDDING_AND_HEADS}
        return range(min(trained, default=num_layers), num_layers)[::-1]

    def add_gradient(self, gradient: str) -> None:
        self._runner.accumulate(gradient, into=self._keys["gradient"])
        self._gradient = self._keys["gradient"]

    def close(self) -> None:
        self._runner.drop(*self._keys.values())

    def _initialize_weights(self) -> None:
        # Full weights are copied on the devices, so only a value head comes from the host.
        host_layout = self.layout
        if not self.layout.spec.is_lora:
            self._runner.copy_base_weights(self.weights)
            value_head = dict.fromkeys(VALUE_HEAD_NAMES, Shard())
            host_layout = ParameterLayout(self.layout.spec, self._runner.metadata, value_head)
        no_base_weights: dict[str, Array] = {}  # `host_layout` has no tensor that starts from one.
        flat = host_layout.initial(no_base_weights.__getitem__)
        self._runner.upload(self.weights, host_layout.arrays(flat), for_training=True)

    def _upload(self, name: BufferName, arrays: Mapping[str, Array]) -> str:
        key = self._keys[name]
        batch = {}
        batch_bytes = 0
        for tensor_name, array in self.layout.validated(arrays):
            batch[tensor_name] = array
            batch_bytes += array.nbytes
            if batch_bytes >= _UPLOAD_BYTES:
                self._runner.upload(key, batch, for_training=True)
                batch = {}
                batch_bytes = 0
        self._runner.upload(key, batch, for_training=True)
        return key

    def _download(self, buffer: str, *, copy: bool) -> dict[str, Array]:
        arrays = self._runner.download(buffer, copy=copy)
        return {name: arrays[name].reshape(shape) for name, shape in self.layout.shapes.items()}

    def _zeros(self, name: BufferName) -> str:
        self._runner.zeros(self._keys[name], like=self.weights)
        return self._keys[name]

    def _free(self, buffer: str) -> None:
        self._runner.drop(buffer)

    def _norm(self, gradient: str) -> float:
        return self._runner.norm(gradient)

    def _adamw(self, gradient: str, params: AdamParams, grad_scale: float) -> None:
        keys = self.weights, *self._moments
        self._runner.adamw(keys, gradient, params, self._steps, grad_scale)
