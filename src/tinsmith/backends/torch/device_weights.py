"""Copies a version of the weights to the device, for the sampler."""

import torch

from tinsmith.backends.sampling.kept_weights import KeptWeights
from tinsmith.backends.torch.adapter import Adapter
from tinsmith.backends.torch.device import free_memory, is_out_of_memory
from tinsmith.backends.torch.model import BaseModel
from tinsmith.core.weights import Weights
from tinsmith.planning.layout import Layout


class DeviceWeights(KeptWeights[Adapter]):
    def __init__(self, model: BaseModel) -> None:
        super().__init__(free_memory(model.device))
        self._model = model

    def _bytes(self, weights: Weights) -> int:
        model = self._model
        in_place = model.device.type == "cpu" and model.dtype == torch.float32
        return 0 if in_place else Layout(weights.spec, model.anatomy).size * model.dtype.itemsize

    def _copy(self, weights: Weights) -> Adapter | None:
        try:
            return self._model.views(Layout(weights.spec, self._model.anatomy)).for_sampling(weights)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        return None
