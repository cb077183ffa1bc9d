"""A real server that can be killed and started again on the same port and data, in a fraction of a
second.
"""

import multiprocessing
import os
import socket
import sys
import time

import httpx
import tinker

from tests import forking


def _serve(arguments, log, sabotage):
    from tinsmith.cli import main

    # or a progress bar's lock is reported as leaked
    multiprocessing.set_start_method("fork", force=True)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    if sabotage:
        sabotage(log.parent)
    sys.argv = ["tinsmith", *arguments]
    main()


class Restartable:
    def __init__(self, model, folder, *flags, sabotage=None):
        """`sabotage` is called with the folder, in each server process before it starts."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.model, self.data, self.log = str(model), folder / "data", folder / "server.log"
        self.url, self.flags, self.sabotage = f"http://127.0.0.1:{self.port}", flags, sabotage
        self.process, self.starts, self.key = None, 0, "tml-test"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, *, wait=True):
        places = [
            "--base-model",
            self.model,
            "--data-dir",
            str(self.data),
            "--port",
            str(self.port),
        ]
        arguments = ["serve", *places, "--device", "cpu", *self.flags]
        self.process = forking.context().Process(
            target=_serve, args=(arguments, self.log, self.sabotage)
        )
        self.process.start()
        self.starts += 1
        while wait:
            try:
                wait = httpx.get(f"{self.url}/api/v1/healthz").is_error
            except httpx.TransportError:
                assert self.process.is_alive(), self.log.read_text()
                time.sleep(0.02)

    def kill(self):
        self.process.kill()
        self.process.join()

    def restart(self):
        self.kill()
        self.start()

    def connect(self):
        return tinker.ServiceClient(base_url=self.url, api_key=self.key)

    def http(self):
        return httpx.Client(
            base_url=f"{self.url}/api/v1", headers={"X-API-Key": self.key}, timeout=60
        )


def until(condition):
    deadline = time.monotonic() + 120  # only so that a failure is not a hang
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
