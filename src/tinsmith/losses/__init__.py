"""Each loss once, for every backend."""

from tinsmith.losses.catalog import Loss, resolve_loss

__all__ = ["Loss", "resolve_loss"]
