"""A `Group` of Ray actors, in room that is reserved once and outlasts them."""

import contextlib
import logging
import os
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import tinsmith
from tinsmith.backends.ray.connection import connect
from tinsmith.backends.ray.launcher import StartGroup, Wiring, WorkerLostError, collectives_for
from tinsmith.backends.ray.placement import reserve
from tinsmith.core.errors import UserError
from tinsmith.core.options import DevicePlacement, ModelOptions
from tinsmith.core.protocols import Pause

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_NOTICE_SECONDS = 60


class _Site(NamedTuple):
    """Where an actor finds itself."""

    host: str
    node: str
    gpu: str | None
    version: str | None  # Tinsmith's
    problem: str | None  # with importing it


@contextlib.contextmanager
def launch(options: ModelOptions, workers: int) -> Iterator[StartGroup]:
    if options.device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f"device must be auto, cpu or cuda for workers on Ray, not {options.device!r}. "
            "Choose their GPUs with CUDA_VISIBLE_DEVICES."
        )
    with connect(options.ray_address) as cluster, contextlib.ExitStack() as stack:
        on_gpus = options.device == "cuda" or (options.device == "auto" and cluster.gpus > 0)
        room = stack.enter_context(
            reserve(cluster, [int(on_gpus)] * workers, f"{workers} worker(s)")
        )

        def start(pause: Pause) -> RayGroup:
            while True:
                nodes, meeting = (
                    _cores(),
                    cluster.folder and os.path.join(cluster.folder, uuid.uuid4().hex),
                )
                try:
                    return RayGroup(room, meeting, on_gpus, pause)
                except WorkerLostError:
                    if (
                        _cores() == nodes
                    ):  # otherwise it was meant for a node that has gone, and no request is to blame
                        raise

        yield start


class RayGroup:
    def __init__(self, room: Any, meeting: str | None, on_gpus: bool, pause: Pause) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._closed = False
        actor = _actor_class()
        bundles = [
            PlacementGroupSchedulingStrategy(room, index) for index in range(room.bundle_count)
        ]
        self._actors = [
            actor.options(num_gpus=int(on_gpus), scheduling_strategy=each).remote()
            for each in bundles
        ]
        try:
            sites = self._sites(room, pause)
        except BaseException:
            self.close()
            raise
        # Neighbours exchange the most, so they share a node.
        order = sorted(
            range(len(sites)),
            key=lambda at: (sites[at].host, sites[at].node, (sites[at].gpu or "").zfill(4)),
        )
        self._actors, sites = [self._actors[at] for at in order], [sites[at] for at in order]
        cores = _cores()
        if meeting:  # this machine alone, where the server's own limit holds
            import torch

            cores = dict.fromkeys(cores, torch.get_num_threads())
        sharing, device = Counter(site.node for site in sites), "cuda:0" if on_gpus else "cpu"
        self.seats = [DevicePlacement(site.node, site.gpu) for site in sites]
        self.wirings = [
            Wiring(
                device,
                collectives_for(device),
                max(cores.get(site.node, 1) // sharing[site.node], 1),
                site.host,
                meeting,
            )
            for site in sites
        ]

    def send(self, rank: int, message: bytes) -> Future[bytes]:
        reply: Future[bytes] = Future()

        def settle(done: Future[bytes]) -> None:
            if error := done.exception():
                reply.set_exception(_lost(f"worker {rank}, on {self.wirings[rank].host},", error))
            else:
                reply.set_result(done.result())

        if self._closed:
            reply.set_exception(WorkerLostError(f"worker {rank} has been stopped"))
        else:
            self._actors[rank].answer.remote(message).future().add_done_callback(settle)
        return reply

    def close(self) -> None:
        import ray

        self._closed = True
        for actor in self._actors:
            ray.kill(actor)

    def _sites(self, room: Any, pause: Pause) -> list[_Site]:
        import ray

        asked = [actor.start.remote() for actor in self._actors]
        next_look = time.monotonic() + 1
        try:
            while ray.wait(asked, num_returns=len(asked), timeout=_POLL_SECONDS)[1]:
                pause()
                if time.monotonic() > next_look:
                    next_look = time.monotonic() + 1
                    if ray.util.placement_group_table(room)["state"] != "CREATED":
                        logger.warning(
                            "A node is lost. Training waits until the Ray cluster has room for "
                            "its workers."
                        )
                        next_look += _NOTICE_SECONDS
            sites = [_Site(*each) for each in ray.get(asked)]
        except ray.exceptions.RayError as error:
            raise _lost("a new worker", error) from None
        for site in sites:
            if site.version != tinsmith.__version__:
                found = (
                    f"cannot import it ({site.problem})"
                    if site.problem
                    else f"has version {site.version}"
                )
                raise UserError(
                    f"every node needs Tinsmith {tinsmith.__version__}, "
                    f"but the worker on {site.host} {found}. "
                    "Install it in the environment that `ray start` runs in."
                )
        return sites


def _cores() -> dict[str, int]:
    """Of each node that is alive."""
    import ray

    return {
        node["NodeID"]: int(node["Resources"].get("CPU", 1))
        for node in ray.nodes()
        if node["Alive"]
    }


def _lost(who: str, error: BaseException) -> WorkerLostError:
    cause = (
        str(error).strip().rpartition("\n")[2].partition(". ")[0]
    )  # the rest is Ray's general advice
    return WorkerLostError(f"{who} died ({type(error).__name__}: {cause.strip()})")


def _actor_class() -> Any:
    import ray

    # Ray sends a local class as its code, so it starts even on a node that lacks Tinsmith, and can say so.
    class TinsmithWorker:
        def start(self) -> tuple[str | None, ...]:
            version = problem = None
            try:
                from tinsmith import __version__
                from tinsmith.backends.ray.worker import Worker

                self._worker, version = Worker(), __version__
            except ImportError as error:
                problem = str(error)
            gpu = next(map(str, ray.get_gpu_ids()), None)
            return (
                ray.util.get_node_ip_address(),
                ray.get_runtime_context().get_node_id(),
                gpu,
                version,
                problem,
            )

        def answer(self, message: bytes) -> bytes:
            return self._worker.answer(message)

    return ray.remote(num_cpus=0)(TinsmithWorker)
