"""Tenants for a model in a folder, and the plain `transformers` and PEFT model that each stands
for.
"""

import numpy as np
import torch
import transformers

from tests import reference
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.weights import VALUE_HEAD, ModelSpec, Weights


class Models:
    def __init__(self, folder):
        self.folder = str(folder)
        self.single = TorchBackend(load_model(self.folder, "cpu", "float32"), TorchSettings())

    def weights(self, seed=0, rank=4, **spec):
        """With noise on every tensor, so that they change the model and each gets a gradient."""
        self.single.create("", ModelSpec(rank, seed, **spec))
        fresh, rng = self.single.export("", optimizer=False).weights, np.random.default_rng(seed)
        noisy = {
            name: (each + rng.normal(0, 0.01, each.shape)).astype("f")
            for name, each in fresh.tensors.items()
        }
        return Weights(fresh.spec, noisy)

    def plain(self, weights=None):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype="float32")
        if weights and weights.spec.is_lora:
            return reference.with_adapter(model, weights)
        for name, array in weights.tensors.items() if weights else ():
            if not name.startswith(VALUE_HEAD):
                model.get_parameter(name).data.copy_(torch.from_numpy(array))
        return model
