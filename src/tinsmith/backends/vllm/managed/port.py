"""A TCP port that is kept for one server, so that no other program is taken for it."""

import contextlib
import socket
import sys

import psutil


class ReservedPort:
    """vLLM binds its port only after its slow imports. Linux lets it share one with a socket that never listens."""

    def __init__(self, host: str) -> None:
        self._holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind((host, 0))
        self.number: int = self._holder.getsockname()[1]
        if sys.platform != "linux":
            self._holder.close()

    def is_served_by(self, pid: int) -> bool:
        """Says whether that process, or a descendant of it, listens on the port."""
        family = []
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            family = [root, *root.children(recursive=True)]
        return any(map(self._has_listener, family))

    def stop_sharing(self) -> None:
        """After this, nothing else can bind the port until `close`, even if the server ends."""
        if sys.platform == "linux":
            self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)

    def close(self) -> None:
        self._holder.close()

    def _has_listener(self, process: psutil.Process) -> bool:
        try:
            connections = process.net_connections("tcp")
        except psutil.Error:
            return False
        return any(
            each.status == psutil.CONN_LISTEN and each.laddr.port == self.number
            for each in connections
        )
