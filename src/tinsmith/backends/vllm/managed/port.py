"""Reserves a TCP port for one server, so that no other program can be mistaken for that server."""

import socket
import sys

import psutil

from tinsmith.system.processes import descendants


class ReservedPort:
    """A free port, held by a socket that never listens.

    vLLM binds its port only after its slow imports. Linux lets it bind this one meanwhile, while
    the kernel gives the port to nobody who asks for a free one.
    """

    def __init__(self, host: str) -> None:
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind((host, 0))
        self.number: int = self._socket.getsockname()[1]
        if sys.platform != "linux":
            self._socket.close()

    def is_served_by(self, pid: int) -> bool:
        """Says whether that process, or a descendant of it, listens on the port."""
        try:
            processes = [psutil.Process(pid), *descendants(pid)]
        except psutil.Error:
            return False
        return any(map(self._is_listening, processes))

    def stop_sharing(self) -> None:
        """Stops anything else from binding the port until `close`, even if the server ends."""
        if sys.platform == "linux":
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)

    def close(self) -> None:
        self._socket.close()

    def _is_listening(self, process: psutil.Process) -> bool:
        try:
            connections = process.net_connections("tcp")
        except psutil.Error:
            return False
        return any(
            connection.status == psutil.CONN_LISTEN and connection.laddr.port == self.number
            for connection in connections
        )
