"""The training losses, each written once for every backend."""
