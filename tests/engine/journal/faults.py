"""Faults for a server process, each of which is on while a file with its name exists.

fail, kill, stall   The model raises, kills the process or waits, if its input has the token below.
                    While it waits, it keeps touching the file "stalled".
full                The disk is full for the writes whose name or arguments hold this file's text.
fill                This file becomes "full" when a checkpoint named "latest" is written.

Writing a checkpoint named "fatal" always kills the process.
"""

import errno
import functools
import os
import signal
import time

FAILS = 297
KILLS = 298
STALLS = 299


def inject_faults(switches):
    """Patches this process. `switches` is the folder of the files that turn the faults on."""
    _inject_model_faults(switches)
    _inject_disk_faults(switches)


def _inject_model_faults(switches):
    from tinsmith.backends.torch.model import TorchModel

    def faulty(self, forward, tokens, *others):
        if FAILS in tokens and (switches / "fail").exists():
            raise RuntimeError("a passing fault")
        while STALLS in tokens and (switches / "stall").exists():
            (switches / "stalled").touch()
            time.sleep(0.02)
        if KILLS in tokens and (switches / "kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(self, tokens, *others)

    TorchModel.forward_packed = functools.partialmethod(faulty, TorchModel.forward_packed)
    TorchModel.forward_packed_text = functools.partialmethod(faulty, TorchModel.forward_packed_text)


def _inject_disk_faults(switches):
    from tinsmith.store.checkpoints import copying, files
    from tinsmith.store.journal import record_file

    full_switch = switches / "full"
    write_checkpoint = files.write_checkpoint

    def failing_when_full(write):
        def write_unless_full(*arguments, **options):
            if full_switch.exists() and full_switch.read_text() in f"{write.__name__}{arguments}":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(*arguments, **options)

        return write_unless_full

    def faulty_write_checkpoint(folder, base_model, state, path=None):
        if path and path.endswith("/fatal"):
            os.kill(os.getpid(), signal.SIGKILL)
        if path and path.endswith("/latest") and (switches / "fill").exists():
            (switches / "fill").rename(full_switch)
        write_checkpoint(folder, base_model, state, path)

    files.write_checkpoint = faulty_write_checkpoint
    files.atomic_folder = failing_when_full(files.atomic_folder)
    copying.atomic_folder = failing_when_full(copying.atomic_folder)
    record_file.append = failing_when_full(record_file.append)
