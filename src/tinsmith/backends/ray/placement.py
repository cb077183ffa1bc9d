"""Reserves room on a Ray cluster for a set of processes, or says why there is none."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from tinsmith.backends.ray.connection import Cluster
from tinsmith.core.errors import UserError

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 5
_PATIENCE_SECONDS = 60  # a server that has just been killed takes a while to give its room back
_LOCAL_CPU = 0.001  # local processes share the machine's cores, however many they are


@contextlib.contextmanager
def reserve(cluster: Cluster, gpus: Sequence[int], what: str) -> Iterator[Any]:
    """A placement group that is ready, on few nodes, with a bundle for each entry of `gpus` that has so many of them.

    `what` names the processes in a message: "4 workers". Start actors in it with `num_cpus=0`.
    """
    import ray

    cpu = _LOCAL_CPU if cluster.is_local else 1
    bundles = [{"CPU": cpu, **({"GPU": count} if count else {})} for count in gpus]
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs = f"{what} need {_amounts(bundles, cluster)}"
    if not _fits(bundles, nodes):
        if cluster.is_local:
            has, remedy = (
                f"this machine has {_amounts(nodes, cluster)}",
                "join a larger cluster with --ray-address",
            )
        else:
            each = "; ".join(_amounts([node], cluster) for node in nodes)
            has, remedy = (
                f"the Ray cluster's {len(nodes)} node(s) have {each}",
                "add nodes with `ray start`",
            )
        together = f", up to {max(gpus)} GPUs on one node" if max(gpus) > 1 else ""
        raise UserError(f"{needs}{together}, but {has}. Ask for fewer, or {remedy}.")
    group = ray.util.placement_group(bundles, strategy="PACK")
    try:
        if not group.wait(_QUIET_SECONDS):
            logger.warning(
                "%s, which others hold now. Waiting up to %d s.", needs, _PATIENCE_SECONDS
            )
            if not group.wait(_PATIENCE_SECONDS):
                free = _amounts([ray.available_resources()], cluster)
                raise UserError(
                    f"{needs}, but only {free} are free. Stop what holds the rest, "
                    "or ask for fewer."
                )
        yield group
    finally:
        ray.util.remove_placement_group(group)


def _fits(bundles: Sequence[dict[str, float]], nodes: Sequence[dict[str, float]]) -> bool:
    left = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda each: -each.get("GPU", 0)):
        node = next(
            (
                node
                for node in left
                if all(node.get(kind, 0) >= need for kind, need in bundle.items())
            ),
            None,
        )
        if node is None:
            return False
        for kind, need in bundle.items():
            node[kind] -= need
    return True


def _amounts(resources: Sequence[dict[str, float]], cluster: Cluster) -> str:
    cpus, gpus = (sum(each.get(kind, 0) for each in resources) for kind in ("CPU", "GPU"))
    return f"{gpus:g} GPU(s)" if cluster.is_local else f"{cpus:g} CPU(s) and {gpus:g} GPU(s)"
