"""The three things that several hosts need of JAX and that have no public name.

No other module imports from `jax._src` or `jaxlib._jax`, and a test checks each name used here.
"""

from typing import Any

from jax._src import distributed, xla_bridge
from jaxlib import _jax


def key_value_store() -> Any:
    """Returns the client of the coordinator's key-value store, once JAX has joined the others."""
    return distributed.global_state.client


def has_run() -> bool:
    """Returns whether JAX has set up its devices, after which it cannot join other hosts."""
    return bool(xla_bridge.backends_are_initialized())


def bind_cpu_collectives(address: str) -> None:
    """Makes gloo listen on `address`, and not on whatever this host's name resolves to."""

    def make_cpu_client() -> Any:
        collectives = _jax.make_gloo_tcp_collectives(key_value_store(), hostname=address)
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", make_cpu_client, priority=0, fail_quietly=False)
