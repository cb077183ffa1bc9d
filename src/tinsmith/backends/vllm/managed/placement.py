"""Chooses each managed server's node and GPUs: dedicated ones, or the trainer's."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from tinsmith.backends.ray.connection import RayCluster
from tinsmith.backends.ray.placement import reserve_placement_group
from tinsmith.core.errors import UserError
from tinsmith.core.options import DevicePlacement

_ACTOR_START_SECONDS = 30


@dataclass(frozen=True)
class ActorPlacement:
    """Where one server runs, as options for its Ray actor and variables for its process."""

    actor_options: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)


class NodeGpus(NamedTuple):
    """Some GPUs of one node, named as in `DevicePlacement`."""

    node: str | None
    gpus: list[str]


def colocate(
    trainer_placements: Sequence[DevicePlacement], num_replicas: int, gpus_per_replica: int
) -> list[ActorPlacement]:
    """Places the servers on the trainer's devices.

    Ray counts the trainer's GPUs as taken, so these actors ask it for none, and name their own.
    """
    placements = []
    for node, gpus in divide_trainer_gpus(trainer_placements, num_replicas, gpus_per_replica):
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        placements.append(ActorPlacement(_options_for_node(node), environment))
    return placements


def divide_trainer_gpus(
    trainer_placements: Sequence[DevicePlacement], num_replicas: int, gpus_per_replica: int
) -> list[NodeGpus]:
    """Returns each replica's node and GPUs. No two share a GPU, and none spans nodes."""
    if not gpus_per_replica:
        # On CPUs, the replicas are spread evenly over the trainer's workers.
        num_workers = len(trainer_placements)
        ranks = [replica * num_workers // num_replicas for replica in range(num_replicas)]
        return [NodeGpus(trainer_placements[rank].node, []) for rank in ranks]
    gpus_by_node: dict[str | None, list[str]] = {}
    for worker in trainer_placements:
        gpus = gpus_by_node.setdefault(worker.node, [])
        if worker.gpu and worker.gpu not in gpus:
            gpus.append(worker.gpu)
    groups = []
    for node, gpus in gpus_by_node.items():
        for end in range(gpus_per_replica, len(gpus) + 1, gpus_per_replica):
            groups.append(NodeGpus(node, gpus[end - gpus_per_replica : end]))
    if len(groups) < num_replicas:
        gpu_counts = " + ".join(str(len(gpus)) for gpus in gpus_by_node.values())
        raise UserError(
            f"{_describe(num_replicas)} need {gpus_per_replica} GPU(s) each, on one node, "
            f"but with colocate they have only the trainer's {gpu_counts}. "
            "Ask for fewer or smaller replicas, or give the trainer more workers"
        )
    return groups[:num_replicas]


@contextlib.contextmanager
def reserve_dedicated(
    cluster: RayCluster,
    trainer_placements: Sequence[DevicePlacement],
    num_replicas: int,
    gpus_per_replica: int,
) -> Iterator[list[ActorPlacement]]:
    """Reserves devices that the trainer does not have, for the length of the block."""
    with contextlib.ExitStack() as stack:
        if gpus_per_replica:
            num_trainer_gpus = _reserve_trainer_gpus(trainer_placements, stack)
            num_needed = num_replicas * gpus_per_replica
            if num_trainer_gpus and cluster.num_gpus - num_trainer_gpus < num_needed:
                raise UserError(
                    f"{_describe(num_replicas)} need {num_needed} GPU(s), but the trainer has "
                    f"{num_trainer_gpus} of the {cluster.num_gpus} that there are. Ask for fewer, "
                    'or share the trainer\'s with "colocate": true'
                )
        gpus_per_bundle = [gpus_per_replica] * num_replicas
        group = stack.enter_context(
            reserve_placement_group(cluster, gpus_per_bundle, _describe(num_replicas))
        )
        placements = []
        for index in range(num_replicas):
            strategy = PlacementGroupSchedulingStrategy(group, index)
            options = {"scheduling_strategy": strategy, "num_gpus": gpus_per_replica}
            placements.append(ActorPlacement(options))
        yield placements


def _reserve_trainer_gpus(
    trainer_placements: Sequence[DevicePlacement], stack: contextlib.ExitStack
) -> int:
    """Makes Ray count the trainer's GPUs as taken, and returns how many of Ray's they are."""
    count = 0
    for worker in trainer_placements:
        if not worker.gpu:
            continue
        is_ray_actor = worker.node is not None
        if is_ray_actor or _reserve_local_gpu(worker.gpu, stack):
            count += 1
    return count


class _GpuHolder:
    """An actor that only occupies a GPU."""

    def gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


def _reserve_local_gpu(gpu: str, stack: contextlib.ExitStack) -> bool:
    """Occupies a GPU of this node until `stack` closes. Returns False if Ray does not offer it.

    Ray cannot be asked for a particular GPU, so this takes one after another until it has that one.
    """
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    holder_class: Any = ray.remote(_GpuHolder)
    options = {"num_cpus": 0, "num_gpus": 1, **_options_for_node(node_id)}
    with contextlib.ExitStack() as wrong_gpus, contextlib.suppress(ray.exceptions.GetTimeoutError):
        for _ in range(int(node["Resources"].get("GPU", 0))):
            holder = holder_class.options(**options).remote()
            is_wanted = False
            try:
                is_wanted = ray.get(holder.gpu.remote(), timeout=_ACTOR_START_SECONDS) == gpu
            finally:
                owner = stack if is_wanted else wrong_gpus
                owner.callback(ray.kill, holder)
            if is_wanted:
                return True
    return False


def _options_for_node(node_id: str | None) -> dict[str, Any]:
    """Returns the options that pin an actor to that node, or to this one if it is None."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def _describe(num_replicas: int) -> str:
    return f"{num_replicas} vLLM replica(s)"
