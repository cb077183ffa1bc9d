"""Starts all of the replicas, and puts them to sleep and wakes them together."""

import asyncio
import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TYPE_CHECKING

from tinsmith.backends.ray.connection import connect
from tinsmith.backends.vllm.client import Connection
from tinsmith.backends.vllm.managed import engine_args
from tinsmith.backends.vllm.managed.launch_config import Launch, Patience
from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import DevicePlacement, ModelOptions
from tinsmith.core.weights import canonical_name

if TYPE_CHECKING:
    from tinsmith.backends.vllm.managed.supervisor import Supervisor

logger = logging.getLogger(__name__)


class Pool:
    def __init__(
        self, supervisors: Sequence["Supervisor"], api_key: str, threads: ThreadPoolExecutor
    ) -> None:
        self.urls = [supervisor.url for supervisor in supervisors]
        self.api_key = api_key
        self._supervisors = supervisors
        self._threads = threads

    def connect(self) -> list[Connection]:
        """Returns a connection to each replica, which follows it through restarts."""
        pairs = zip(self.urls, self._supervisors, strict=True)
        return [Connection(url, self.api_key, supervisor.is_running) for url, supervisor in pairs]

    async def set_asleep(self, asleep: bool) -> None:
        loop = asyncio.get_running_loop()
        await asyncio.gather(
            *(
                loop.run_in_executor(self._threads, each.set_asleep, asleep)
                for each in self._supervisors
            )
        )


@contextlib.contextmanager
def start_pool(
    settings: ManagedSettings,
    options: ModelOptions,
    seats: Sequence[DevicePlacement],
    lora_base: str | None,
    patience: Patience | None = None,
    *,
    experts: bool = False,
) -> Iterator[Pool]:
    """Returns once every replica answers."""
    with connect(options.ray_address) as cluster, contextlib.ExitStack() as stack:
        # These import Ray, whose absence `connect` explains.
        from tinsmith.backends.vllm.managed.placement import own_sites, shared_sites
        from tinsmith.backends.vllm.managed.supervisor import Supervisor

        gpu = any(seat.gpu for seat in seats)
        if not settings.colocate and options.device == "auto":
            gpu = gpu or cluster.num_gpus > 0
        gpus_each = engine_args.devices(settings.engine_args) if gpu else 0
        if settings.colocate:
            sites = shared_sites(seats, settings.replicas, gpus_each)
        else:
            sites = stack.enter_context(own_sites(cluster, seats, settings.replicas, gpus_each))
        api_key, marker = secrets.token_urlsafe(32), _marker(lora_base)
        stack.enter_context(marker)
        launch = Launch(
            os.path.abspath(os.path.expanduser(name))
            if os.sep in (name := settings.executable)
            else name,
            engine_args.arguments(
                canonical_name(options.base_model),
                settings.engine_args,
                dtype=options.dtype,
                gpu=gpu,
                colocate=settings.colocate,
                experts=experts,
            ),
            api_key,
            marker.name,
            local=cluster.is_local,
            gpu=gpu,
            threads=_threads(settings.replicas * engine_args.devices(settings.engine_args)),
            python_path=os.environ.get("PYTHONPATH", ""),
            patience=patience or Patience(),
        )
        logger.info("Starting %d vLLM replica(s), which takes a minute or more.", settings.replicas)
        threads = stack.enter_context(ThreadPoolExecutor(len(sites), "tinsmith-vllm-sleep"))
        supervisors = [
            Supervisor(f"vLLM replica {index}", launch, site) for index, site in enumerate(sites)
        ]
        try:
            for started in as_completed(supervisor.started for supervisor in supervisors):
                started.result()
            marker.cleanup()
            yield Pool(supervisors, api_key, threads)
        finally:
            for supervisor in supervisors:
                supervisor.stop()
            for supervisor in supervisors:
                supervisor.join()


def _marker(lora_base: str | None) -> tempfile.TemporaryDirectory[str]:
    base = Path(lora_base or tempfile.gettempdir()).expanduser().resolve()
    try:
        base.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="tinsmith-marker-", dir=base)
    except OSError as error:
        raise UserError(f"cannot write to lora_base, {base}: {error.strerror}") from None


def _threads(processes: int) -> int:
    """For each process of a replica on this machine's CPU."""
    import torch

    return max(torch.get_num_threads() // processes, 1)
