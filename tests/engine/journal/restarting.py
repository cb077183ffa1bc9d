"""A real server that can be killed, and quickly started again on the same port and data."""

import os
import ssl
import sys
import time

import httpx
import tinker

from tests import forking
from tests.ports import free_port

# Each httpx client would otherwise load the system's certificates, which is slower than a request.
_UNUSED_TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _serve(arguments, log, setup):
    from tinsmith.cli import main

    forking.prepare_forked_process()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    if setup:
        setup(log.parent)
    sys.argv = ["tinsmith", *arguments]
    main()


class RestartableServer:
    """A server process. Changes to `model` and `flags` take effect at its next start."""

    def __init__(self, model, folder, *flags, setup=None):
        """`setup` is called with the folder, in each server process before it starts."""
        self.model = str(model)
        self.data = folder / "data"
        self.log = folder / "server.log"
        self.flags = flags
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.key = "tml-test"
        self.process = None
        self.starts = 0
        self._setup = setup

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, *, wait=True):
        places = ["--base-model", self.model, "--data-dir", self.data, "--port", self.port]
        arguments = ["serve", *map(str, places), "--device", "cpu", *self.flags]
        self.process = forking.context().Process(
            target=_serve, args=(arguments, self.log, self._setup)
        )
        self.process.start()
        self.starts += 1
        if wait:
            with self.http() as http:
                until(lambda: self._is_healthy(http))

    def stop(self):
        """Sends SIGTERM, and waits for a clean exit."""
        self.process.terminate()
        self.process.join(60)
        assert self.process.exitcode == 0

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
            base_url=f"{self.url}/api/v1",
            headers={"X-API-Key": self.key},
            timeout=60,
            verify=_UNUSED_TLS_CONTEXT,
        )

    def _is_healthy(self, http):
        try:
            return http.get("healthz").is_success
        except httpx.TransportError:
            assert self.process.is_alive(), self.log.read_text()
            return False


def until(condition):
    """Waits for a condition. The deadline is only there so that a failure is not a hang."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
