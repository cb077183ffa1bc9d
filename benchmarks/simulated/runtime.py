"""Puts a simulated device in the place of `torch.cuda`, and of the launching of Triton's kernels."""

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
    Recording,
    SimulatedDevice,
    inner,
    touched_bytes,
)
from tinsmith.backends.torch import memory_pool

_H100 = types.SimpleNamespace(major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120)

LaunchListener = Callable[
    [Any, Any, list[Any], dict[str, Any]], None
]  # the kernel, its grid and its arguments


@contextlib.contextmanager
def simulating(
    total_bytes: float = 80e9, *, has_values: bool, on_launch: LaunchListener | None = None
) -> Iterator[SimulatedDevice]:
    """With values, kernels run under Triton's interpreter.

    Threads that start inside see the device too.
    """
    device = SimulatedDevice.current = SimulatedDevice(total_bytes, has_values=has_values)
    run_thread = threading.Thread.run

    def run_thread_with_device(thread: threading.Thread) -> None:
        with device:
            run_thread(thread)

    torch._C._ensureCUDADeviceGuardSet()
    # cached at first use. With our stand-ins in it, `torch.device("meta")` would miss some.
    _device_constructors()
    patches = [
        *((torch.cuda, name, value) for name, value in _cuda_functions(device).items()),
        (
            KernelInterface,
            "__getitem__",
            lambda kernel, grid: functools.partial(_launch, on_launch, kernel, grid),
        ),
        (threading.Thread, "run", run_thread_with_device),
        (nn.Module, "to", _moved),
        (
            memory_pool,
            "_shared_pool",
            functools.cache(memory_pool.MemoryPool),
        ),  # none of an earlier device's
        (Tensor, "pin_memory", Tensor.clone),
        *((torch, name, _uploading(getattr(torch, name))) for name in ("tensor", "as_tensor")),
        *((torch, name, _unpinned(getattr(torch, name))) for name in ("zeros", "empty")),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        with torch.autograd.set_multithreading_enabled(False), device:
            yield device


def _cuda_functions(device: SimulatedDevice) -> dict[str, Any]:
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
    def record(graph: Graph, *_: Any, **__: Any) -> Iterator[None]:
        device.wait()
        graph.recording = device.recording = Recording()
        try:
            yield
        finally:
            device.recording = None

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
        "graph_pool_handle": object,
        "empty_cache": lambda: None,
        "memory_stats": lambda *_: {},
        "mem_get_info": lambda *_: (device.total_bytes - device.live_bytes, device.total_bytes),
        "max_memory_allocated": lambda *_: device.peak_bytes,
    }


def kernel_name(kernel: Any) -> str:
    """Returns a Triton kernel's module and function, as in `tree_attention.forward`."""
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__.lstrip('_')}"


def _launch(
    on_launch: LaunchListener | None, kernel: Any, grid: Any, *args: Any, **kwargs: Any
) -> None:
    device = SimulatedDevice.current
    tensors = [each for each in args if isinstance(each, Tensor)]
    if not all(isinstance(each, DeviceTensor) for each in tensors):
        raise ValueError(f"a pointer argument of {kernel.fn.__name__} is not on the device")
    inner_args = list(map(inner, args))
    run = functools.partial(kernel.run, *inner_args, grid=grid, warmup=False, **kwargs)
    if on_launch or device.inner.type == "cpu":
        with _disable_current_modes():
            on_launch(kernel, grid, inner_args, kwargs) if on_launch else run()
    device.launch(kernel_name(kernel), sum(map(touched_bytes, tensors)), run)


def _moved(module: nn.Module, *args: Any, _move: Any = nn.Module.to, **kwargs: Any) -> nn.Module:
    """`Module.to`, which cannot change a parameter's class. Tied parameters stay tied."""
    target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if target is None or target.type != "cuda":
        return _move(module, *args, **kwargs)
    moved: dict[Tensor, Tensor] = {}
    for holder in (held for each in module.modules() for held in (each._parameters, each._buffers)):
        for name, tensor in holder.items():
            if tensor is not None and tensor not in moved:
                placed = tensor.detach().to(CUDA, dtype if tensor.is_floating_point() else None)
                moved[tensor] = (
                    nn.Parameter(placed, tensor.requires_grad)
                    if isinstance(tensor, nn.Parameter)
                    else placed
                )
            holder[name] = moved.get(tensor)
    return module


def _uploading(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def made(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        tensor = make(*args, **kwargs)
        return tensor if device is None else tensor.to(device)

    return made


def _unpinned(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)
