"""A `Group` of plain local processes, which starts in a second or two and needs no Ray.

Either `open_workers(..., launcher=forked.launch)`, or `with forked.instead_of_ray():
open_backend(options)`.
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

groups = []  # those that are running, the newest last


class ForkedGroup:
    def __init__(self, devices, collectives, rendezvous_file):
        context = forking.context()
        self.placements = [
            DevicePlacement(None, device.partition(":")[2] or None) for device in devices
        ]
        self.distributed_configs = [
            DistributedConfig(device, collectives, 1, "127.0.0.1", rendezvous_file)
            for device in devices
        ]
        self.processes, self._pipes = [], []
        self._threads = [ThreadPoolExecutor(1) for _ in devices]
        for _ in devices:
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(theirs,), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
        groups.append(self)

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
        groups.remove(self)
        for process in self.processes:
            process.kill()
        for process, thread, pipe in zip(self.processes, self._threads, self._pipes, strict=True):
            process.join()
            thread.shutdown()
            pipe.close()


@contextlib.contextmanager
def launch(options, workers):
    """With more workers than GPUs they share them, over gloo, because NCCL wants one each."""
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    devices = [f"cuda:{rank % gpus}" if gpus else "cpu" for rank in range(workers)]
    collectives = distributed_backend_for(devices[0]) if workers <= gpus else "gloo"
    with tempfile.TemporaryDirectory() as folder:
        yield lambda pause: ForkedGroup(
            devices, collectives, os.path.join(folder, uuid.uuid4().hex)
        )


def instead_of_ray():
    return mock.patch.object(factory, "launch_on_ray", launch)


def _serve(pipe):
    worker = Worker()
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send_bytes(worker.handle(pipe.recv_bytes()))
