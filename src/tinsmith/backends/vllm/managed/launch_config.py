"""What a node needs to know to run a vLLM server, and the environment that follows from it."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


@dataclass(frozen=True)
class SupervisionTimeouts:
    """The time limits and intervals for running a managed server, in seconds."""

    # How long a starting server may log nothing. A download or compilation may take longer, but
    # it logs its progress.
    silence: float = 900
    # The engine answers between steps, and one step may be the loading of all its weights.
    response: float = 300
    exit: float = 10  # between SIGTERM and SIGKILL
    poll: float = 1  # between checks
    max_backoff: float = 60  # between restarts


@dataclass(frozen=True)
class LaunchConfig:
    """The settings that all the managed servers share."""

    executable: str
    arguments: Sequence[str]
    api_key: str = field(repr=False)
    # A new folder in `lora_base`. A node that sees it can also read the weights written there.
    marker_folder: str | None
    is_local: bool  # The cluster is this machine alone.
    use_gpus: bool
    num_threads: int
    # The user's PYTHONPATH. A local cluster's workers have all of Tinsmith's packages on theirs,
    # and vLLM must not see those.
    python_path: str
    timeouts: SupervisionTimeouts

    def environment(
        self, inherited: Mapping[str, str], program: str, host: str, side_channel_port: int
    ) -> dict[str, str]:
        """Returns the server's environment variables.

        The node's own (`inherited`) override the defaults, and the fixed ones override both.
        `side_channel_port` is for NIXL, which only a KV connector in `engine_args` would use.
        """
        defaults = {
            # Without this, vLLM looks for the route to an outside address.
            "VLLM_HOST_IP": host,
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            # Without these, the replicas on one node would take the same port and the same cores.
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel_port),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        fixed = {
            # vLLM runs ninja, which lies beside it.
            "PATH": os.pathsep.join([os.path.dirname(program), inherited.get("PATH", os.defpath)]),
            "VLLM_API_KEY": self.api_key,
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # for the routes that sleep and reload weights
            "VLLM_NO_USAGE_STATS": "1",
            # Only the Python frontend can run the middleware that checks the key.
            "VLLM_USE_RUST_FRONTEND": "0",
        }
        inherited = dict(inherited)
        if not self.use_gpus:
            fixed["VLLM_TARGET_DEVICE"] = "cpu"
            # Ray may leave this empty, which makes vLLM count on Triton finding a GPU later.
            inherited.pop("CUDA_VISIBLE_DEVICES", None)
        if self.is_local:
            fixed |= {
                "VLLM_HOST_IP": host,
                "VLLM_LOOPBACK_IP": host,
                "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
                "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
                "PYTHONPATH": self.python_path,
                "OMP_NUM_THREADS": str(self.num_threads),
            }
        return {**defaults, **inherited, **fixed}
