"""Keeps copies on the device of the weights that the sampler is using."""

import torch

from tinsmith.backends.torch.device import is_out_of_memory
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.model import TorchModel
from tinsmith.core.weights import Weights
from tinsmith.formats.parameter_layout import ParameterLayout
from tinsmith.inference.adapter_cache import AdapterCache


class DeviceAdapters(AdapterCache[Adapter]):
    """The `AdapterCache` of a PyTorch model."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__(model.memory_pool.total())
        self._model = model

    def device_bytes(self, weights: Weights) -> int:
        model = self._model
        if model.device.type == "cpu" and model.dtype == torch.float32:
            return 0  # The adapter is a view of the published arrays.
        return sum(array.size for array in weights.tensors.values()) * model.dtype.itemsize

    def _copy_to_device(self, weights: Weights) -> Adapter | None:
        try:
            layout = ParameterLayout(weights.spec, self._model.metadata)
            return self._model.adapter_builder(layout).for_sampling(weights)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        return None
