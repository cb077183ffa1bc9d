"""Training and sampling on one copy of a `transformers` model."""

from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.settings import TorchSettings

__all__ = ["TorchBackend", "TorchSampler", "TorchSettings", "load_model"]
