"""Runs the workers as Ray actors, in a placement group that is reserved once and outlasts them."""

import contextlib
import logging
import os
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import tinsmith
from tinsmith.backends.ray.connection import RayCluster, connect
from tinsmith.backends.ray.launcher import (
    DistributedConfig,
    StartProcesses,
    WorkerLostError,
    distributed_backend_for,
)
from tinsmith.backends.ray.placement import reserve_placement_group
from tinsmith.core.errors import UserError
from tinsmith.core.options import DevicePlacement, ModelOptions
from tinsmith.core.protocols import Pause

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_NODE_CHECK_SECONDS = 1
_WARNING_INTERVAL_SECONDS = 60


@dataclass(frozen=True)
class _ActorInfo:
    """What an actor reports about the node that it started on."""

    host: str
    node_id: str
    gpu: str | None
    tinsmith_version: str | None
    import_error: str | None

    def sort_key(self) -> tuple[str, ...]:
        """Orders actors by node, and then by GPU. The padding puts GPU 10 after GPU 9."""
        return self.host, self.node_id, (self.gpu or "").zfill(4)


@contextlib.contextmanager
def launch_on_ray(options: ModelOptions, world_size: int) -> Iterator[StartProcesses]:
    """Connects to Ray, reserves a bundle for each worker, and yields a function to start them."""
    if options.device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f"device must be auto, cpu or cuda for workers on Ray, not {options.device!r}. "
            "Choose their GPUs with CUDA_VISIBLE_DEVICES."
        )
    with connect(options.ray_address) as cluster:
        use_gpus = options.device == "cuda" or (options.device == "auto" and cluster.num_gpus > 0)
        gpus_per_bundle = [int(use_gpus)] * world_size
        with reserve_placement_group(cluster, gpus_per_bundle, f"{world_size} worker(s)") as group:
            yield lambda pause: _start_actors(cluster, group, use_gpus, pause)


def _start_actors(
    cluster: RayCluster, placement_group: Any, use_gpus: bool, pause: Pause
) -> "RayActors":
    """Starts the actors, and starts over for as long as nodes leave or join during the start."""
    while True:
        nodes_before = _cpus_by_node()
        rendezvous_file = None
        if cluster.folder:
            rendezvous_file = os.path.join(cluster.folder, uuid.uuid4().hex)
        try:
            return RayActors(placement_group, rendezvous_file, use_gpus, pause)
        except WorkerLostError:
            # If the nodes changed, an actor was meant for one that has gone. No request is to
            # blame for that, so it does not count as a fault.
            if _cpus_by_node() == nodes_before:
                raise


class RayActors:
    """The `WorkerProcesses` on Ray: one actor in each bundle of a placement group."""

    def __init__(
        self, placement_group: Any, rendezvous_file: str | None, use_gpus: bool, pause: Pause
    ) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._closed = False
        self._actors = []
        actor_class = _actor_class()
        for index in range(placement_group.bundle_count):
            strategy = PlacementGroupSchedulingStrategy(placement_group, index)
            configured = actor_class.options(num_gpus=int(use_gpus), scheduling_strategy=strategy)
            self._actors.append(configured.remote())
        try:
            infos = self._wait_until_started(placement_group, pause)
            _check_versions(infos)
        except BaseException:
            self.close()
            raise
        # Adjacent ranks exchange the most data, so they get the actors that share a node.
        order = sorted(range(len(infos)), key=lambda index: infos[index].sort_key())
        self._actors = [self._actors[index] for index in order]
        infos = [infos[index] for index in order]
        self.placements = [DevicePlacement(info.node_id, info.gpu) for info in infos]
        self.distributed_configs = _distributed_configs(infos, rendezvous_file, use_gpus)

    def send(self, rank: int, message: bytes) -> Future[bytes]:
        """Calls that rank's actor. Any failure of Ray's becomes a `WorkerLostError`."""
        reply: Future[bytes] = Future()

        def forward_outcome(call: Future[bytes]) -> None:
            error = call.exception()
            if error:
                host = self.distributed_configs[rank].host
                reply.set_exception(_worker_lost_error(f"worker {rank}, on {host},", error))
            else:
                reply.set_result(call.result())

        if self._closed:
            reply.set_exception(WorkerLostError(f"worker {rank} has been stopped"))
        else:
            call = self._actors[rank].handle.remote(message).future()
            call.add_done_callback(forward_outcome)
        return reply

    def close(self) -> None:
        import ray

        self._closed = True
        for actor in self._actors:
            ray.kill(actor)

    def _wait_until_started(self, placement_group: Any, pause: Pause) -> list[_ActorInfo]:
        """Waits with no time limit, because a lost node may take hours to be replaced."""
        import ray

        calls = [actor.start.remote() for actor in self._actors]
        next_check = time.monotonic() + _NODE_CHECK_SECONDS
        try:
            while True:
                _, pending = ray.wait(calls, num_returns=len(calls), timeout=_POLL_SECONDS)
                if not pending:
                    return [_ActorInfo(**fields) for fields in ray.get(calls)]
                pause()
                if time.monotonic() > next_check:
                    next_check = time.monotonic() + _NODE_CHECK_SECONDS
                    if ray.util.placement_group_table(placement_group)["state"] != "CREATED":
                        logger.warning(
                            "A node is lost. Training waits until the Ray cluster has the "
                            "resources for its workers."
                        )
                        next_check += _WARNING_INTERVAL_SECONDS
        except ray.exceptions.RayError as error:
            raise _worker_lost_error("a new worker", error) from None


def _check_versions(infos: Sequence[_ActorInfo]) -> None:
    for info in infos:
        if info.tinsmith_version == tinsmith.__version__:
            continue
        if info.import_error:
            problem = f"cannot import it ({info.import_error})"
        else:
            problem = f"has version {info.tinsmith_version}"
        raise UserError(
            f"every node needs Tinsmith {tinsmith.__version__}, "
            f"but the worker on {info.host} {problem}. "
            "Install it in the environment that `ray start` runs in."
        )


def _distributed_configs(
    infos: Sequence[_ActorInfo], rendezvous_file: str | None, use_gpus: bool
) -> list[DistributedConfig]:
    """Returns each worker's config. The workers on a node divide its CPUs."""
    cpus_by_node = _cpus_by_node()
    if rendezvous_file:
        # The cluster is this machine alone, where the server's own limit on threads applies.
        import torch

        cpus_by_node = dict.fromkeys(cpus_by_node, torch.get_num_threads())
    workers_by_node = Counter(info.node_id for info in infos)
    device = "cuda:0" if use_gpus else "cpu"  # Ray shows each actor only its own GPU.
    backend = distributed_backend_for(device)
    configs = []
    for info in infos:
        num_threads = max(cpus_by_node.get(info.node_id, 1) // workers_by_node[info.node_id], 1)
        configs.append(DistributedConfig(device, backend, num_threads, info.host, rendezvous_file))
    return configs


def _cpus_by_node() -> dict[str, int]:
    """Returns the number of CPUs of each node that is alive, by its id."""
    import ray

    return {
        node["NodeID"]: int(node["Resources"].get("CPU", 1))
        for node in ray.nodes()
        if node["Alive"]
    }


def _worker_lost_error(worker_name: str, error: BaseException) -> WorkerLostError:
    last_line = str(error).strip().rpartition("\n")[2]
    first_sentence = last_line.partition(". ")[0].strip()  # The rest is Ray's general advice.
    return WorkerLostError(f"{worker_name} died ({type(error).__name__}: {first_sentence})")


def _actor_class() -> Any:
    import ray

    # Ray sends a local class as its code, so the actor starts even on a node that lacks Tinsmith,
    # and can report that. For the same reason it must use none of this module's names.
    class TinsmithWorker:
        """The actor, which passes each message to a `Worker`."""

        def start(self) -> dict[str, str | None]:
            """Builds the `Worker`, and returns the fields of an `_ActorInfo`."""
            version = None
            import_error = None
            try:
                from tinsmith import __version__
                from tinsmith.backends.ray.worker import Worker

                self._worker = Worker()
                version = __version__
            except ImportError as error:
                import_error = str(error)
            gpu_ids = ray.get_gpu_ids()
            return {
                "host": ray.util.get_node_ip_address(),
                "node_id": ray.get_runtime_context().get_node_id(),
                "gpu": str(gpu_ids[0]) if gpu_ids else None,
                "tinsmith_version": version,
                "import_error": import_error,
            }

        def handle(self, message: bytes) -> bytes:
            return self._worker.handle(message)

    return ray.remote(num_cpus=0)(TinsmithWorker)
