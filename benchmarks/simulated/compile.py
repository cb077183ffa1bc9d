"""Compiles the kernels as real models launch them, and reads their resource use, with no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from benchmarks.simulated.engine import CARD_80_GB, simulated_engine
from benchmarks.simulated.runtime import kernel_name
from benchmarks.workloads import Example

# Each compute capability, with the most shared memory that a program can have on it.
ARCHITECTURES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
# Between them, these models have dense MLPs and experts, heads of 128 and of 64, windows and sinks.
MODELS = [
    ("random-qwen3-8b", {"num_hidden_layers": 1}),
    ("random-gpt-oss-20b", {"num_hidden_layers": 2}),
    ("random-gpt-oss-20b", {"num_hidden_layers": 1, "quantization": "nf4"}),
]


class KernelBuild(NamedTuple):
    """The resources of one kernel, compiled for one architecture."""

    name: str
    architecture: int
    registers: int
    spilled_bytes: int
    shared_bytes: int

    @property
    def fits(self) -> bool:
        """Whether the kernel spills no registers and fits in shared memory."""
        return not self.spilled_bytes and self.shared_bytes <= ARCHITECTURES[self.architecture]


def compile_kernels(
    name: str, config: dict[str, Any], architectures: list[int]
) -> Iterator[KernelBuild]:
    """Yields each distinct build that a model needs for training, prefill and decoding."""
    launches: list[tuple[Any, Any, list[Any], dict[str, Any]]] = []
    with simulated_engine(
        name, CARD_80_GB, on_launch=lambda *launch: launches.append(launch), **config
    ) as engine:
        launches.clear()
        engine.train([Example(list(range(3000)))])
        engine.add(0, engine.weights(), range(1500), 8, 4)
        while not engine.sampler.step():
            pass
    for architecture in architectures:
        # Triton keeps a kernel's builds by device, and asks the driver for nothing else before it
        # launches one.
        driver = mock.Mock()
        driver.get_current_device.return_value = architecture
        driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
        triton.runtime.driver.set_active(driver)
        builds = {
            kernel.warmup(*args, grid=grid, **kwargs): kernel
            for kernel, grid, args, kwargs in launches
        }
        for build, kernel in builds.items():
            registers, spilled_bytes = _registers_and_stack(build.asm["cubin"])
            yield KernelBuild(
                kernel_name(kernel), architecture, registers, spilled_bytes, build.metadata.shared
            )


def _registers_and_stack(cubin: bytes) -> tuple[int, int]:
    """Returns a binary's registers, and its stack bytes, which in our kernels are all spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(stack)
