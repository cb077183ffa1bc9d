"""Random trained weights for a model, and the `transformers` or PEFT model that has them."""

import numpy as np
import torch
import transformers

from tests import reference
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.weights import VALUE_HEAD, ModelSpec, Weights


class Models:
    """The references for the base model in `folder`. `single` is the PyTorch backend on it."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.single = TorchBackend(load_model(self.folder, "cpu", "float32"), TorchSettings())

    def weights(self, seed=0, rank=4, **spec):
        """Returns weights with noise in every tensor, so that each matters and has a gradient."""
        self.single.create("", ModelSpec(rank, seed, **spec))
        fresh = self.single.export("", optimizer=False).weights
        rng = np.random.default_rng(seed)
        noisy = {
            name: (array + rng.normal(0, 0.01, array.shape)).astype("f")
            for name, array in fresh.tensors.items()
        }
        return Weights(fresh.spec, noisy)

    def plain(self, weights=None):
        """Returns a new `transformers` model, or a PEFT model for LoRA weights."""
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype="float32")
        if weights and weights.spec.is_lora:
            return reference.with_adapter(model, weights)
        for name, array in weights.tensors.items() if weights else ():
            if not name.startswith(VALUE_HEAD):
                model.get_parameter(name).data.copy_(torch.from_numpy(array))
        return model
