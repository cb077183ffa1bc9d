"""Training and sampling on one copy of a `transformers` model."""

from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.sampler import TorchSampler
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.backends.torch.tokenizer import load_tokenizer

__all__ = ["TorchBackend", "TorchSampler", "TorchSettings", "load_model", "load_tokenizer"]
