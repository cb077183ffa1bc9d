"""Runs a worker group as forked local processes, which start quickly and need no Ray.

Pass `launcher=forked.launch` to `open_workers`, or call `open_backend` inside
`forked.instead_of_ray()`.
"""

import contextlib
import os
import tempfile
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import torch

from tests import forking
from tinsmith.backends.ray import factory
from tinsmith.backends.ray.launcher import (
    DistributedConfig,
    WorkerLostError,
    distributed_backend_for,
)
from tinsmith.backends.ray.worker import Worker
from tinsmith.core.options import DevicePlacement

running_groups = []  # The newest is last.


class ForkedProcesses:
    """The `WorkerProcesses` protocol, over a pipe to each process."""

    def __init__(self, devices, backend, rendezvous_file):
        context = forking.context()
        self.placements = [
            DevicePlacement(None, device.partition(":")[2] or None) for device in devices
        ]
        self.distributed_configs = [
            DistributedConfig(device, backend, 1, "127.0.0.1", rendezvous_file)
            for device in devices
        ]
        self.processes = []
        self._pipes = []
        self._threads = [ThreadPoolExecutor(1) for _ in devices]
        for _ in devices:
            driver_end, worker_end = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(worker_end,), daemon=True))
            self.processes[-1].start()
            worker_end.close()
            self._pipes.append(driver_end)
        running_groups.append(self)

    def send(self, rank, message):
        def exchange():
            try:
                self._pipes[rank].send_bytes(message)
                return self._pipes[rank].recv_bytes()
            except (EOFError, OSError):
                raise WorkerLostError(f"worker {rank} died") from None

        try:
            return self._threads[rank].submit(exchange)
        except RuntimeError:
            stopped = Future()
            stopped.set_exception(WorkerLostError(f"worker {rank} has been stopped"))
            return stopped

    def close(self):
        running_groups.remove(self)
        for process in self.processes:
            process.kill()
        for process, thread, pipe in zip(self.processes, self._threads, self._pipes, strict=True):
            process.join()
            thread.shutdown()
            pipe.close()


@contextlib.contextmanager
def launch(options, world_size):
    """A `Launcher`. Workers that must share GPUs use gloo, because NCCL wants one each."""
    num_gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    devices = [f"cuda:{rank % num_gpus}" if num_gpus else "cpu" for rank in range(world_size)]
    backend = distributed_backend_for(devices[0]) if world_size <= num_gpus else "gloo"
    with tempfile.TemporaryDirectory() as folder:
        yield lambda pause: ForkedProcesses(
            devices, backend, os.path.join(folder, uuid.uuid4().hex)
        )


def instead_of_ray():
    return mock.patch.object(factory, "launch_on_ray", launch)


def _serve(pipe):
    worker = Worker()
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send_bytes(worker.handle(pipe.recv_bytes()))
