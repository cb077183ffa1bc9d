"""The PyTorch backend's keys of `--backend-config`."""

from dataclasses import dataclass

from tinsmith.backends.settings import Settings


@dataclass(frozen=True)
class TorchSettings(Settings):
    """It has none but those that every backend has."""
