"""The private names of JAX that the backend uses, which a new release may change."""

import inspect

from tests import needs

needs.modules("jax")

import jax

from tinsmith.backends.jax.multihost import internals


def test_the_private_names_of_jax_that_several_hosts_need_still_exist():
    jax.devices()
    assert internals.has_run()
    assert internals.key_value_store() is None  # this process has joined no others
    xla_bridge = internals.xla_bridge
    inspect.signature(xla_bridge.register_backend_factory).bind(
        "cpu", None, priority=0, fail_quietly=False
    )
    assert next(iter(inspect.signature(xla_bridge.make_cpu_client).parameters)) == "collectives"
    assert "hostname" in internals._jax.make_gloo_tcp_collectives.__doc__
