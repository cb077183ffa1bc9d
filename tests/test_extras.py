"""The extras resolve together on Linux.

uv reads the packages' metadata from the index, and installs nothing.
"""

import re
import subprocess
import sys
import tomllib

import pytest

from tests import needs
from tests.paths import ROOT

PYPROJECT = ROOT / "pyproject.toml"
EXTRAS = sorted(tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"])


def resolve(extras, python, folder):
    """Returns the names of the packages that would be installed."""
    needs.modules("uv")
    excluded = folder / "excluded.txt"
    # JAX pins libtpu, nothing else needs it, and not every mirror has it.
    excluded.write_text("libtpu")
    command = [sys.executable, "-m", "uv", "pip", "compile", PYPROJECT, f"--excludes={excluded}"]
    command += [
        f"--python-version={python}",
        "--python-platform=x86_64-manylinux_2_34",
        "--no-python-downloads",
    ]
    command += [f"--extra={extra}" for extra in extras]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if "Failed to fetch" in result.stderr:
        needs.lacking(f"needs the package index: {result.stderr}")
    assert result.returncode == 0, result.stderr
    return set(re.findall(r"^([\w.-]+)==", result.stdout, re.MULTILINE))


def cuda_versions(packages):
    """Returns the CUDA versions for which the packages include NVIDIA's libraries.

    The builds for CUDA 12 and 13 are different packages, which overwrite each other's files.
    """
    return set(
        re.findall(r"^nvidia-(?:cudnn|nccl|nvshmem)-cu(\d+)$", "\n".join(packages), re.MULTILINE)
    )


def test_jax_and_the_newest_pytorch_take_the_same_cuda(tmp_path):
    packages = resolve(["gpu"], "3.11", tmp_path)
    assert {"torch", "jax-cuda13-plugin"} <= packages
    assert cuda_versions(packages) == {"13"}


@pytest.mark.parametrize(("python", "expected"), [("3.11", {"vllm"}), ("3.12", {"vllm", "harbor"})])
def test_all_of_the_extras_resolve_together_and_so_any_set_of_them_does(tmp_path, python, expected):
    packages = resolve(EXTRAS, python, tmp_path)
    assert expected <= packages
    assert cuda_versions(packages) == {"13"}
