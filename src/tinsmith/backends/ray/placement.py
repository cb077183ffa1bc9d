"""Reserves a placement group on a Ray cluster, or explains why the cluster has no space for it."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from tinsmith.backends.ray.connection import RayCluster
from tinsmith.core.errors import UserError

logger = logging.getLogger(__name__)

Resources: TypeAlias = dict[str, float]  # such as {"CPU": 1, "GPU": 2}

_WARN_AFTER_SECONDS = 5
_WAIT_SECONDS = 60  # A server that has just been killed takes a while to free its resources.
_LOCAL_CPUS = 0.001  # Local processes share the machine's cores, however many they are.


@contextlib.contextmanager
def reserve_placement_group(
    cluster: RayCluster, gpus_per_bundle: Sequence[int], description: str
) -> Iterator[Any]:
    """Yields a ready placement group, packed onto few nodes. Start its actors with `num_cpus=0`.

    `description` names the processes in an error message, as in "4 workers".
    """
    import ray

    bundles = [_bundle(cluster, num_gpus) for num_gpus in gpus_per_bundle]
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    demand = f"{description} need {_format_total(bundles, cluster)}"
    if not _fits(bundles, nodes):
        if max(gpus_per_bundle) > 1:
            demand += f", up to {max(gpus_per_bundle)} GPUs on one node"
        raise _too_small_error(demand, nodes, cluster)
    group = ray.util.placement_group(bundles, strategy="PACK")
    try:
        if not group.wait(_WARN_AFTER_SECONDS):
            logger.warning("%s, which others hold now. Waiting up to %d s.", demand, _WAIT_SECONDS)
            if not group.wait(_WAIT_SECONDS):
                free = _format_total([ray.available_resources()], cluster)
                raise UserError(
                    f"{demand}, but only {free} are free. "
                    "Stop what holds the rest, or ask for fewer."
                )
        yield group
    finally:
        ray.util.remove_placement_group(group)


def _bundle(cluster: RayCluster, num_gpus: int) -> Resources:
    bundle = {"CPU": _LOCAL_CPUS if cluster.is_local else 1}
    if num_gpus:
        bundle["GPU"] = num_gpus
    return bundle


def _fits(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    """Says whether the bundles fit on idle nodes, placing those with the most GPUs first."""
    remaining = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.get("GPU", 0)):
        candidates = [node for node in remaining if _covers(node, bundle)]
        if not candidates:
            return False
        for resource, amount in bundle.items():
            candidates[0][resource] -= amount
    return True


def _covers(node: Resources, bundle: Resources) -> bool:
    return all(node.get(resource, 0) >= amount for resource, amount in bundle.items())


def _too_small_error(demand: str, nodes: Sequence[Resources], cluster: RayCluster) -> UserError:
    if cluster.is_local:
        supply = f"this machine has {_format_total(nodes, cluster)}"
        remedy = "join a larger cluster with --ray-address"
    else:
        per_node = "; ".join(_format_total([node], cluster) for node in nodes)
        supply = f"the Ray cluster's {len(nodes)} node(s) have {per_node}"
        remedy = "add nodes with `ray start`"
    return UserError(f"{demand}, but {supply}. Ask for fewer, or {remedy}.")


def _format_total(resources: Sequence[Resources], cluster: RayCluster) -> str:
    cpus = sum(entry.get("CPU", 0) for entry in resources)
    gpus = sum(entry.get("GPU", 0) for entry in resources)
    return f"{gpus:g} GPU(s)" if cluster.is_local else f"{cpus:g} CPU(s) and {gpus:g} GPU(s)"
