"""Replaces `torch.cuda`, and the launching of Triton kernels, with a simulated device."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import KernelInterface

from benchmarks.simulated.device import (
    CUDA,
    DeviceTensor,
    GraphPool,
    Recording,
    SimulatedDevice,
    inner,
    touched_bytes,
)
from benchmarks.simulated.interpreter import fast_launch
from tinsmith.backends.torch import device as backend_device
from tinsmith.backends.torch import memory_pool

_H100 = types.SimpleNamespace(major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120)

# It is called with a kernel, its grid, and its positional and keyword arguments.
LaunchListener = Callable[[Any, Any, list[Any], dict[str, Any]], None]


@contextlib.contextmanager
def simulating(
    total_bytes: float = 80e9, *, has_values: bool, on_launch: LaunchListener | None = None
) -> Iterator[SimulatedDevice]:
    """Simulates a GPU with `total_bytes` of memory inside the block, also in threads it starts.

    With `has_values`, tensors hold real values and kernels run under Triton's interpreter. If
    `on_launch` is given, it is called instead of running a kernel.
    """
    device = SimulatedDevice.current = SimulatedDevice(total_bytes, has_values=has_values)
    run_thread = threading.Thread.run

    def run_thread_with_device(thread: threading.Thread) -> None:
        with device:
            run_thread(thread)

    torch._C._ensureCUDADeviceGuardSet()
    # This list is cached at its first use, and `torch.device("meta")` needs the real functions.
    _device_constructors()
    patches = [
        *((torch.cuda, name, value) for name, value in _cuda_functions(device).items()),
        (
            KernelInterface,
            "__getitem__",
            lambda kernel, grid: functools.partial(_launch, on_launch, kernel, grid),
        ),
        (threading.Thread, "run", run_thread_with_device),
        (nn.Module, "to", _module_to),
        # A new cache forgets the memory pool of any earlier simulated device.
        (memory_pool, "_shared_pool", functools.cache(memory_pool.MemoryPool)),
        (backend_device, "free_host_memory", lambda: device.host_bytes),
        (Tensor, "pin_memory", Tensor.clone),
        *((torch, name, _with_upload(getattr(torch, name))) for name in ("tensor", "as_tensor")),
        *((torch, name, _without_pinning(getattr(torch, name))) for name in ("zeros", "empty")),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        with torch.autograd.set_multithreading_enabled(False), device:
            yield device


def _cuda_functions(device: SimulatedDevice) -> dict[str, Any]:
    """Returns a replacement for each attribute of `torch.cuda` that the backend uses."""

    class Graph:
        recording: Recording

        def replay(self) -> None:
            device.replay(self.recording)

    class Event:
        def record(self) -> None:
            pass

        def synchronize(self) -> None:
            device.wait()

    @contextlib.contextmanager
    def record(graph: Graph, pool: GraphPool | None = None, *_: Any, **__: Any) -> Iterator[None]:
        with device.record(pool or GraphPool(device)) as recording:
            graph.recording = recording
            yield

    stream = mock.Mock(device=CUDA)
    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: _H100,
        "is_current_stream_capturing": lambda: device.recording is not None,
        "device": lambda _: contextlib.nullcontext(),
        "stream": lambda _: contextlib.nullcontext(),
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "synchronize": lambda *_: device.wait(),
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": record,
        "graph_pool_handle": lambda: GraphPool(device),
        "empty_cache": lambda: None,
        # PyTorch reports a graph's pool as it does free blocks, though nothing else can use it.
        "memory_stats": lambda *_: {"reserved_bytes.all.current": device.graph_pool_bytes},
        "host_memory_stats": lambda: {},
        "mem_get_info": lambda *_: (device.total_bytes - device.live_bytes, device.total_bytes),
        "max_memory_allocated": lambda *_: device.peak_bytes,
    }


def kernel_name(kernel: Any) -> str:
    """Returns a Triton kernel's module and function, as in `tree_attention.forward`."""
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__.lstrip('_')}"


def _launch(
    on_launch: LaunchListener | None, kernel: Any, grid: Any, *args: Any, **kwargs: Any
) -> None:
    """Counts a kernel's launch, and runs it on the inner tensors if they have values."""
    device = SimulatedDevice.current
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not all(isinstance(tensor, DeviceTensor) for tensor in tensors):
        raise ValueError(f"a pointer argument of {kernel.fn.__name__} is not on the device")
    inner_args = list(map(inner, args))

    def run() -> None:
        with fast_launch():
            kernel.run(*inner_args, grid=grid, warmup=False, **kwargs)

    with _disable_current_modes():
        if on_launch:
            on_launch(kernel, grid, inner_args, kwargs)
        elif device.inner.type == "cpu":
            run()
    device.launch(kernel_name(kernel), sum(map(touched_bytes, tensors)), run)


def _module_to(
    module: nn.Module, *args: Any, _original_to: Any = nn.Module.to, **kwargs: Any
) -> nn.Module:
    """Replaces `Module.to`, which cannot change a parameter's class. Tied weights stay tied."""
    target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if target is None or target.type != "cuda":
        return _original_to(module, *args, **kwargs)
    moved: dict[Tensor, Tensor] = {}
    for submodule in module.modules():
        for tensors in (submodule._parameters, submodule._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor not in moved:
                    copy = tensor.detach().to(CUDA, dtype if tensor.is_floating_point() else None)
                    if isinstance(tensor, nn.Parameter):
                        copy = nn.Parameter(copy, tensor.requires_grad)
                    moved[tensor] = copy
                tensors[name] = moved.get(tensor)
    return module


def _with_upload(constructor: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a tensor constructor to build on the host and then copy, which the device sees."""

    def construct_and_upload(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        tensor = constructor(*args, **kwargs)
        return tensor if device is None else tensor.to(device)

    return construct_and_upload


def _without_pinning(constructor: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a tensor constructor to ignore `pin_memory`, which needs a real driver."""
    return lambda *args, pin_memory=False, **kwargs: constructor(*args, **kwargs)
