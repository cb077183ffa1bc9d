"""Says how much of a base model and of its train states one training process holds."""

from collections.abc import Mapping
from typing import Any

from tinsmith.backends.estimate.planned_model import PlannedModel
from tinsmith.backends.fsdp import memory as fsdp_memory
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.megatron import memory as megatron_memory
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.weights import ModelSpec
from tinsmith.formats.parameter_layout import FLOAT32_BYTES, TRAINING_BYTES_PER_ENTRY

SETTINGS_CLASSES: Mapping[str, type[TorchSettings]] = {
    "torch": TorchSettings,
    "fsdp": FsdpSettings,
    "megatron": MegatronSettings,
}
_GATHERED_LAYERS = 3  # FSDP gathers the next layer, and frees the last, while it runs one.


class ModelShare:
    """The share of the `torch` backend, which is everything. Sizes are in bytes."""

    has_known_activations = True

    def __init__(self, model: PlannedModel, settings: Any) -> None:
        self.model = model
        self.settings = settings

    def weights(self) -> float:
        return self.model.weight_bytes

    def state(self, spec: ModelSpec) -> float:
        """Returns what a train state is admitted by."""
        return TRAINING_BYTES_PER_ENTRY * self.model.layout(spec).size

    def request(self, spec: ModelSpec, *, accumulates: bool) -> float:
        """Returns what a running request adds to that, beside its activations.

        It has the weights in the model's dtype. With one micro-batch, it has one gradient of two.
        """
        itemsize = self.model.dtype.itemsize
        copy_bytes = 0 if itemsize == FLOAT32_BYTES else itemsize
        unused_bytes = 0 if accumulates else FLOAT32_BYTES
        size: float = (copy_bytes - unused_bytes) * self.model.layout(spec).size
        if spec.is_lora:
            return size
        # Autograd makes one parameter's gradient at a time, and one for each use of a tied one.
        largest = max(self.model.layout(spec).sizes)
        return size + largest * itemsize * (2 if self.model.has_tied_head else 1)


class _FsdpShare(ModelShare):
    def weights(self) -> float:
        return self.model.weight_bytes / int(self.settings.world_size)

    def state(self, spec: ModelSpec) -> float:
        size = self.model.layout(spec).size
        shard_size = size // self.settings.world_size
        adapter_size = size if spec.is_lora else 0
        itemsize = self.model.dtype.itemsize
        extra_bytes = fsdp_memory.request_bytes(spec, itemsize, shard_size, adapter_size)
        return float(TRAINING_BYTES_PER_ENTRY * shard_size + extra_bytes)

    def request(self, spec: ModelSpec, *, accumulates: bool) -> float:
        """Returns the bytes of the parameters that are gathered whole, with any gradients."""
        layers = [
            sum(parameter.nbytes for parameter in layer.parameters()) for layer in self.model.layers
        ]
        outside_layers = self.model.weight_bytes - sum(layers)
        gathered_layers = sum(sorted(layers)[-_GATHERED_LAYERS:])
        gathered = outside_layers + gathered_layers / int(self.settings.tensor_parallel_size)
        return gathered if spec.is_lora else 2 * gathered


class _MegatronShare(ModelShare):
    has_known_activations = False

    def weights(self) -> float:
        return self._entries(ModelSpec(rank=0)) * self.model.dtype.itemsize

    def state(self, spec: ModelSpec) -> float:
        size = self._entries(spec)
        extra_bytes = megatron_memory.request_bytes(self.model.dtype.itemsize, size)
        return TRAINING_BYTES_PER_ENTRY * size + extra_bytes

    def request(self, spec: ModelSpec, *, accumulates: bool) -> float:
        return 0

    def _entries(self, spec: ModelSpec) -> int:
        """Returns how many of a model's trained numbers a worker has, on average."""
        settings = self.settings
        layout = self.model.layout(spec)
        sizes = zip(layout.shapes, layout.sizes, strict=True)
        in_experts = sum(size for name, size in sizes if ".experts." in name)
        in_stages = in_experts // settings.expert_parallel_size
        in_stages += (layout.size - in_experts) // settings.tensor_parallel_size
        return int(in_stages // settings.pipeline_parallel_size)


def share_of(model: PlannedModel, settings: TorchSettings) -> ModelShare:
    """Returns what one process holds of a model, under a backend with these settings."""
    classes = {FsdpSettings: _FsdpShare, MegatronSettings: _MegatronShare}
    return classes.get(type(settings), ModelShare)(model, settings)
