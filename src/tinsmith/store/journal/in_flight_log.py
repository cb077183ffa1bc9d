"""A file that says what is running, so that the next process can tell what was running when this one died."""

import contextlib
import os
from pathlib import Path

_MAX_LINES = 20_000


class InFlightLog:
    """A count for each name, where the last line wins. It is never flushed: a power cut is no request's fault."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.counts: dict[str, int] = {}
        for line in file.read_text(errors="replace").splitlines() if file.exists() else ():
            name, _, count = line.partition(" ")
            if count.isdecimal():
                self.counts[name] = int(count)
        self.counts = {name: count for name, count in self.counts.items() if count}
        self._lines = 0
        self._descriptor: int | None = None

    def set(self, name: str, count: int) -> None:
        if count:
            self.counts[name] = count
        else:
            self.counts.pop(name, None)
        with contextlib.suppress(OSError):  # on a full disk, sampling goes on without it
            if self._descriptor is None or self._lines >= _MAX_LINES + len(self.counts):
                self._rewrite()
            else:
                os.write(self._descriptor, f"{name} {count}\n".encode())
                self._lines += 1

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _rewrite(self) -> None:
        self.close()
        fresh = self._file.with_suffix(".new")
        fresh.write_text("".join(f"{name} {count}\n" for name, count in self.counts.items()))
        self._descriptor = os.open(fresh.replace(self._file), os.O_WRONLY | os.O_APPEND)
        self._lines = len(self.counts)
