"""A log of the requests in flight, from which the next process learns what a crash interrupted."""

import contextlib
import os
from pathlib import Path

_MAX_STALE_LINES = 20_000


class InFlightLog:
    """A count for each name, stored as lines of `NAME COUNT`, of which a name's last line wins.

    The file is never flushed to disk. It need only outlive the process, since a power cut is no
    request's fault.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self.counts = _read_counts(file)  # Only the counts that are not zero.
        self._line_count = 0
        self._descriptor: int | None = None

    def set(self, name: str, count: int) -> None:
        """Sets a name's count. A count of zero removes the name."""
        if count:
            self.counts[name] = count
        else:
            self.counts.pop(name, None)
        with contextlib.suppress(OSError):  # On a full disk, sampling goes on without the log.
            if self._descriptor is None or self._line_count >= _MAX_STALE_LINES + len(self.counts):
                self._compact()
            else:
                os.write(self._descriptor, f"{name} {count}\n".encode())
                self._line_count += 1

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _compact(self) -> None:
        """Replaces the file with one line for each name, and opens it for appending."""
        self.close()
        new_file = self._file.with_suffix(".new")
        new_file.write_text("".join(f"{name} {count}\n" for name, count in self.counts.items()))
        new_file.replace(self._file)
        self._descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND)
        self._line_count = len(self.counts)


def _read_counts(file: Path) -> dict[str, int]:
    if not file.exists():
        return {}
    counts = {}
    for line in file.read_text(errors="replace").splitlines():
        name, _, count_text = line.partition(" ")
        if count_text.isdecimal():
            counts[name] = int(count_text)
    return {name: count for name, count in counts.items() if count}
