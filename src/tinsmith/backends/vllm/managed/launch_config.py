"""What a node is told about the server that it is to run, and the environment that follows from that."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


@dataclass(frozen=True)
class Patience:
    """In seconds."""

    silence: float = (
        900  # of a server that is starting: it may download or compile for longer, but says so
    )
    answer: float = (
        300  # the engine answers between steps, and a step may be the loading of all of its weights
    )
    exit: float = 10
    poll: float = 1
    longest_backoff: float = 60


@dataclass(frozen=True)
class Launch:
    executable: str
    arguments: Sequence[str]
    api_key: str = field(repr=False)
    marker: (
        str | None
    )  # a new folder beside the adapters and weights, which shows that a node can read those
    local: bool  # the cluster is this machine alone
    gpu: bool
    threads: int
    python_path: str  # the user's. A local cluster's workers have all of our packages there, which vLLM must not see
    patience: Patience

    def environment(
        self, inherited: Mapping[str, str], program: str, host: str, spare_port: int
    ) -> dict[str, str]:
        defaults = {
            "VLLM_HOST_IP": host,  # or it looks for the route to an outside address
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(
                spare_port
            ),  # or replicas on one node would want the same
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or they would take the same cores
        }
        fixed = {
            "PATH": os.pathsep.join(
                [os.path.dirname(program), inherited.get("PATH", os.defpath)]
            ),  # it runs ninja
            "VLLM_API_KEY": self.api_key,
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # the routes for sleep and for full weights
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_USE_RUST_FRONTEND": "0",  # only the Python one can run the middleware that checks the key
        }
        if not self.gpu:
            fixed["VLLM_TARGET_DEVICE"] = "cpu"
            # Ray may leave this empty, which makes vLLM count on Triton finding a GPU later.
            inherited = {
                name: value for name, value in inherited.items() if name != "CUDA_VISIBLE_DEVICES"
            }
        if self.local:
            fixed |= {
                "VLLM_HOST_IP": host,
                "GLOO_SOCKET_IFNAME": _LOOPBACK,
                "NCCL_SOCKET_IFNAME": _LOOPBACK,
            }
            fixed |= {
                "VLLM_LOOPBACK_IP": host,
                "PYTHONPATH": self.python_path,
                "OMP_NUM_THREADS": str(self.threads),
            }
        return {**defaults, **inherited, **fixed}
