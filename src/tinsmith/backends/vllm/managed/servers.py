"""Starts all the managed vLLM servers, and puts them to sleep and wakes them together."""

import asyncio
import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING

from tinsmith.backends.ray.connection import connect
from tinsmith.backends.vllm.client import VllmClient
from tinsmith.backends.vllm.managed import engine_args
from tinsmith.backends.vllm.managed.launch_config import LaunchConfig, SupervisionTimeouts
from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.backends.vllm.storage import resolve_lora_base
from tinsmith.core.errors import translate_os_errors
from tinsmith.core.options import DevicePlacement, ModelOptions
from tinsmith.core.weights import canonical_name

if TYPE_CHECKING:
    from tinsmith.backends.vllm.managed.supervisor import ServerSupervisor

logger = logging.getLogger(__name__)


class ManagedServers:
    """The running servers, one for each replica. They share one random API key."""

    def __init__(
        self, supervisors: Sequence["ServerSupervisor"], api_key: str, threads: ThreadPoolExecutor
    ) -> None:
        self._supervisors = supervisors
        self._api_key = api_key
        self._threads = threads

    def create_clients(self) -> list[VllmClient]:
        """Returns a client for each replica, which follows it through restarts."""
        return [
            VllmClient(supervisor.url, self._api_key, supervisor.is_running)
            for supervisor in self._supervisors
        ]

    async def set_asleep(self, asleep: bool) -> None:
        loop = asyncio.get_running_loop()
        calls = [
            loop.run_in_executor(self._threads, supervisor.set_asleep, asleep)
            for supervisor in self._supervisors
        ]
        await asyncio.gather(*calls)


@contextlib.contextmanager
def start_servers(
    settings: ManagedSettings,
    options: ModelOptions,
    trainer_placements: Sequence[DevicePlacement],
    lora_base: str | None,
    timeouts: SupervisionTimeouts | None = None,
    *,
    has_experts: bool = False,
) -> Iterator[ManagedServers]:
    """Yields the servers once every one has sampled a token, and stops them after the block."""
    with connect(options.ray_address) as cluster, contextlib.ExitStack() as stack:
        # These modules import Ray, so they come after `connect`, which explains its absence.
        from tinsmith.backends.vllm.managed import placement
        from tinsmith.backends.vllm.managed.supervisor import ServerSupervisor

        use_gpus = any(worker.gpu for worker in trainer_placements)
        if not settings.colocate and options.device == "auto":
            use_gpus = use_gpus or cluster.num_gpus > 0
        num_devices = engine_args.devices_per_replica(settings.engine_args)
        num_gpus = num_devices if use_gpus else 0
        if settings.colocate:
            placements = placement.colocate(trainer_placements, settings.replicas, num_gpus)
        else:
            placements = stack.enter_context(
                placement.reserve_dedicated(
                    cluster, trainer_placements, settings.replicas, num_gpus
                )
            )

        marker = _make_marker_folder(lora_base)
        stack.enter_context(marker)
        arguments = engine_args.serve_arguments(
            canonical_name(options.base_model),
            settings.engine_args,
            dtype=options.dtype,
            use_gpus=use_gpus,
            colocate=settings.colocate,
            has_experts=has_experts,
        )
        config = LaunchConfig(
            executable=_absolute_if_path(settings.executable),
            arguments=arguments,
            api_key=secrets.token_urlsafe(32),
            marker_folder=marker.name,
            is_local=cluster.is_local,
            use_gpus=use_gpus,
            num_threads=_threads_per_process(settings.replicas * num_devices),
            python_path=os.environ.get("PYTHONPATH", ""),
            timeouts=timeouts or SupervisionTimeouts(),
        )

        logger.info("Starting %d vLLM replica(s), which takes a minute or more.", settings.replicas)
        threads = stack.enter_context(ThreadPoolExecutor(len(placements), "tinsmith-vllm-sleep"))
        supervisors = [
            ServerSupervisor(f"vLLM replica {index}", config, actor_placement)
            for index, actor_placement in enumerate(placements)
        ]
        stack.callback(_stop_all, supervisors)
        for started in as_completed(supervisor.started for supervisor in supervisors):
            started.result()
        marker.cleanup()
        yield ManagedServers(supervisors, config.api_key, threads)


def _stop_all(supervisors: Sequence["ServerSupervisor"]) -> None:
    for supervisor in supervisors:
        supervisor.request_stop()
    for supervisor in supervisors:
        supervisor.join()


def _make_marker_folder(lora_base: str | None) -> tempfile.TemporaryDirectory[str]:
    """Makes an empty folder in `lora_base`, by which each node checks that it shares that."""
    base = resolve_lora_base(lora_base)
    with translate_os_errors(f"cannot write to lora_base, {base}"):
        base.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="tinsmith-marker-", dir=base)


def _absolute_if_path(executable: str) -> str:
    """Makes a path absolute, but leaves a bare name for each node to look up."""
    if os.sep not in executable:
        return executable
    return os.path.abspath(os.path.expanduser(executable))


def _threads_per_process(num_processes: int) -> int:
    """Divides this process's PyTorch threads among the servers' processes on a local cluster."""
    import torch

    return max(torch.get_num_threads() // num_processes, 1)
