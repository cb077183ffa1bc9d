"""A simulated CUDA device, on which a CPU build of PyTorch runs and counts the GPU path.

It needs Linux, g++ and Triton. Import this package before torch, which looks for CUDA's hooks only
once.
"""

import ctypes
import importlib.metadata
import importlib.util
import subprocess
import tempfile
from pathlib import Path

IS_CPU_BUILD = not any(
    Path(importlib.util.find_spec("torch").origin).parent.glob("lib/libtorch_cuda*")
)


def _load_hooks() -> None:
    """Loads `hooks.cpp`, which is built beside torch whenever either of them has changed."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    source = Path(__file__).with_name("hooks.cpp")
    library = (
        torch_folder.parent / f"tinsmith-simulated-cuda-{importlib.metadata.version('torch')}.so"
    )
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built = Path(folder, library.name)
            libraries = torch_folder / "lib"
            flags = [
                "-std=c++20",
                "-shared",
                "-fPIC",
                f"-I{torch_folder / 'include'}",
                f"-L{libraries}",
            ]
            flags += [f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", source, *flags, "-o", built], check=True)
            built.replace(library)
    ctypes.CDLL(str(library))


if IS_CPU_BUILD:
    _load_hooks()
