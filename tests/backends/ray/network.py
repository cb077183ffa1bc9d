"""A Ray cluster of two hosts, and checks that a local one stays on loopback."""

import contextlib
import ipaddress
import re
import sys
import tempfile

from tests.backends.ray import hosts

# These addresses are reserved for examples. Only the link between the two hosts has them.
FIRST = "192.0.2.1"
SECOND = "192.0.2.2"
RAY_ADDRESS = f"{FIRST}:6379"


def start_node(host, address, *flags):
    (host.home / "ray_bootstrap_config.yaml").write_text("{}")
    host.environment |= {
        "RAY_AUTH_TOKEN": "of this test",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "200",
    }
    size = ["--num-cpus=1", "--object-store-memory=100000000"]
    host.run(
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        f"--node-ip-address={address}",
        *size,
        *flags,
    )


@contextlib.contextmanager
def two_nodes(folder):
    """Yields two linked hosts that form a Ray cluster, with one CPU each."""
    with (
        # The path must be short, because Ray's sockets lie below it.
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temp,
        hosts.host(folder / "first") as first,
        hosts.host(folder / "second") as second,
    ):
        first.link(FIRST, second, SECOND)
        start_node(first, FIRST, "--head", "--include-dashboard=false", f"--temp-dir={temp}")
        start_node(second, SECOND, f"--address={RAY_ADDRESS}")
        yield first, second


def traced(trace):
    """Returns a prefix for a command, which logs every address that it calls to that file."""
    options = ["-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto", "-s", "0"]
    return "strace", *options, "-o", trace, "setsid"


def assert_called_only_loopback(trace):
    called = re.findall(r'sin6?_port=htons\((\d+)\).*?"([^"]+)"', trace.read_text())
    assert len(called) > 10
    outside = {
        (address, port) for port, address in called if port == "53" or not _is_loopback(address)
    }
    assert outside == set()


def assert_listens_only_on_loopback(host):
    listening = [
        line.split()[4].rpartition(":")[0] for line in host.run("ss", "-Hltun").splitlines()
    ]
    assert len(listening) > 5
    assert all(map(_is_loopback, listening)), listening


def _is_loopback(text):
    address = ipaddress.ip_address(text.strip("[]").partition("%")[0])
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
