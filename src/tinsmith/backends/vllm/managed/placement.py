"""Chooses each replica's node and GPUs: its own, or those of the trainer."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from tinsmith.backends.ray.connection import RayCluster
from tinsmith.backends.ray.placement import reserve_placement_group
from tinsmith.core.errors import UserError
from tinsmith.core.options import DevicePlacement

_ACTOR_SECONDS = 30


@dataclass(frozen=True)
class Site:
    options: Mapping[str, Any]  # of the Ray actor
    variables: Mapping[str, str] = field(default_factory=dict)


def shared_sites(seats: Sequence[DevicePlacement], replicas: int, gpus_each: int) -> list[Site]:
    """Ray's books have the trainer's GPUs as taken, so these ask it for none, and name theirs."""
    groups = share_out(seats, replicas, gpus_each)
    return [
        Site(_on_node(node), {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
        for node, gpus in groups
    ]


def share_out(
    seats: Sequence[DevicePlacement], replicas: int, gpus_each: int
) -> list[tuple[str | None, list[str]]]:
    """Each replica's node and GPUs. No two share a GPU, and none spans nodes."""
    if not gpus_each:
        return [(seats[index * len(seats) // replicas].node, []) for index in range(replicas)]
    nodes: dict[str | None, list[str]] = {}
    for seat in dict.fromkeys(seats):
        nodes.setdefault(seat.node, []).extend([seat.gpu] if seat.gpu else [])
    groups = [
        (node, gpus[end - gpus_each : end])
        for node, gpus in nodes.items()
        for end in range(gpus_each, len(gpus) + 1, gpus_each)
    ]
    if len(groups) < replicas:
        has = " + ".join(str(len(gpus)) for gpus in nodes.values())
        raise UserError(
            f"{_named(replicas)} need {gpus_each} GPU(s) each, on one node, "
            "but with colocate they have only the "
            f"trainer's {has}. Ask for fewer or smaller replicas, or give the trainer more workers"
        )
    return groups[:replicas]


@contextlib.contextmanager
def own_sites(
    cluster: RayCluster, seats: Sequence[DevicePlacement], replicas: int, gpus_each: int
) -> Iterator[list[Site]]:
    with contextlib.ExitStack() as stack:
        if gpus_each:
            taken = sum(
                seat.node is not None or stack.enter_context(_booked(seat.gpu))
                for seat in seats
                if seat.gpu
            )
            if taken and cluster.num_gpus - taken < replicas * gpus_each:
                raise UserError(
                    f"{_named(replicas)} need {replicas * gpus_each} GPU(s), "
                    f"but the trainer has {taken} of the "
                    f"{cluster.num_gpus} that there are. Ask for fewer, "
                    'or share the trainer\'s with "colocate": true'
                )
        group = stack.enter_context(
            reserve_placement_group(cluster, [gpus_each] * replicas, _named(replicas))
        )
        strategies = (PlacementGroupSchedulingStrategy(group, index) for index in range(replicas))
        yield [Site({"scheduling_strategy": each, "num_gpus": gpus_each}) for each in strategies]


class _Booking:
    def gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


@contextlib.contextmanager
def _booked(gpu: str) -> Iterator[bool]:
    """Takes this process's GPU off Ray's offer, and says whether it was on it.

    Ray cannot be asked for a certain GPU, so this takes one after another until it has that one.
    """
    here = ray.get_runtime_context().get_node_id()
    count = next(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["NodeID"] == here)
    with contextlib.ExitStack() as kept:
        found = False
        with contextlib.ExitStack() as others, contextlib.suppress(ray.exceptions.GetTimeoutError):
            for _ in range(int(count)):
                booking: Any = (
                    ray.remote(_Booking).options(num_cpus=0, num_gpus=1, **_on_node(None)).remote()
                )
                try:
                    found = ray.get(booking.gpu.remote(), timeout=_ACTOR_SECONDS) == gpu
                finally:
                    (kept if found else others).callback(ray.kill, booking)
                if found:
                    break
        yield found


def _on_node(node: str | None) -> dict[str, Any]:
    node = node or ray.get_runtime_context().get_node_id()
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _named(replicas: int) -> str:
    return f"{replicas} vLLM replica(s)"
