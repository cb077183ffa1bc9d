"""Tensors that claim to be on `cuda:0`, and the simulated device that counts their operations.

Each wraps either a CPU tensor, so that results are real, or a meta tensor, so that sizes can be.
Like a GPU, the device refuses to mix devices, runs out of memory, and lets a graph capture neither
a wait nor an upload. It says nothing about time.
"""

import contextlib
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.simulated import four_bit

CUDA = torch.device("cuda", 0)

# These sets of ATen operations say how each is counted.
_NO_KERNEL = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "lift_fresh",
}
_WAITING = {"nonzero", "bincount", "masked_select", "_unique2", "equal", "_local_scalar_dense"}
_GATHERING = {"index_select", "embedding", "index", "gather"}
_SCATTERING = {"index_copy_", "index_add_", "index_put_"}
# These accept indices that are on the host, at the price of a wait.
_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# With no values, a larger copy to the host is left unwritten, so that it takes no real memory.
_MAX_WRITTEN_BYTES = 2**22


@dataclass
class Counts:
    """What the device has done since its last `reset`."""

    launches: Counter[str] = field(default_factory=Counter)  # By kernel, also inside graphs.
    traffic: Counter[str] = field(default_factory=Counter)  # Bytes read and written, by kernel.
    graph_replays: int = 0
    waits: int = 0  # How often the host waited for the device.
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    watched_bytes: int = 0  # What PyTorch's own operations copied out of the watched tensors.
    simulation_seconds: float = 0.0  # The time that the simulation itself took.

    def add(self, other: "Counts") -> None:
        self.launches += other.launches
        self.traffic += other.traffic
        self.watched_bytes += other.watched_bytes


@dataclass
class Recording:
    """A captured graph. With real values, `steps` repeat its work on the captured tensors."""

    pool: "GraphPool"
    counts: Counts = field(default_factory=Counts)
    steps: list[Callable[[], object]] = field(default_factory=list)


class GraphPool:
    """The memory that some graphs' intermediate results keep to themselves, between replays too."""

    def __init__(self, device: "SimulatedDevice") -> None:
        self._device = device
        self.nbytes = 0

    def __del__(self) -> None:
        self.resize(0)

    def resize(self, nbytes: int) -> None:
        self._device.live_bytes += nbytes - self.nbytes
        self._device.graph_pool_bytes += nbytes - self.nbytes
        self.nbytes = nbytes


class DeviceTensor(Tensor):
    """A tensor that reports `cuda:0` as its device, and keeps its data in `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    inner: Tensor

    @staticmethod
    def __new__(cls: type["DeviceTensor"], inner: Tensor) -> "DeviceTensor":
        layout = inner.shape, inner.stride(), inner.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=CUDA)
        tensor.inner = inner
        SimulatedDevice.current.allocate(inner)
        return tensor

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return SimulatedDevice.current.__torch_dispatch__(operation, types, args, kwargs)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.inner})"

    def __getitem__(self, index: Any) -> Tensor:
        return super().__getitem__(_with_tensors(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(value, Tensor):
            value = torch.tensor(value)
        super().__setitem__(_with_tensors(index), value)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: "DeviceTensor") -> None:
        Tensor.data.__set__(self, other)
        self.inner = other.inner

    def data_ptr(self) -> int:
        return self.inner.data_ptr()

    def tolist(self) -> Any:
        return self.cpu().tolist()


class SimulatedDevice(TorchDispatchMode):
    """Intercepts every operation on a `DeviceTensor`, to check it, count it and run it."""

    current: ClassVar["SimulatedDevice"]

    def __init__(self, total_bytes: float, *, has_values: bool) -> None:
        super().__init__()
        self.total_bytes = int(total_bytes)
        self.host_bytes = 2**40  # What is free on the simulated machine, for offloading.
        self.inner = torch.device("cpu" if has_values else "meta")
        self.live_bytes = self.peak_bytes = 0
        self.graph_pool_bytes = 0  # These are part of `live_bytes`.
        self.counts = Counts()
        self.recording: Recording | None = None
        self.watched: set[int] = set()
        self._storages: set[int] = set()
        self._shapes: dict[Any, Any] = {}

    def reset(self) -> Counts:
        """Starts counting from zero, and returns the counts that will be filled."""
        self.counts = Counts()
        self.peak_bytes = self.live_bytes
        return self.counts

    def watch(self, tensors: list[DeviceTensor]) -> None:
        """Counts in `watched_bytes` what is copied out of these tensors from now on."""
        self.watched = {_storage_id(tensor.inner) for tensor in tensors}

    def allocate(self, inner: Tensor) -> None:
        """Charges a new storage to the device's memory until it is freed."""
        storage = inner.untyped_storage()
        if storage._cdata not in self._storages:
            if self.live_bytes + storage.nbytes() > self.total_bytes:
                raise torch.OutOfMemoryError("CUDA out of memory (simulated)")
            self._storages.add(storage._cdata)
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())

    def wait(self) -> None:
        self._refuse_in_a_graph("wait for the device")
        self.counts.waits += 1

    def launch(self, name: str, traffic: int, repeat: Callable[[], object]) -> None:
        """Counts a kernel. During a capture, `repeat` is kept to run it again at each replay."""
        counts = self.recording.counts if self.recording else self.counts
        counts.launches[name] += 1
        counts.traffic[name] += traffic
        if self.recording and self.inner.type == "cpu":
            self.recording.steps.append(repeat)

    @contextlib.contextmanager
    def record(self, pool: GraphPool) -> Iterator[Recording]:
        """Captures the operations inside the block, whose peak memory then stays with `pool`."""
        self.wait()
        earlier_peak = self.peak_bytes
        pool_bytes = pool.nbytes
        pool.resize(0)  # A capture reuses the memory of the pool's other graphs.
        self.peak_bytes = self.live_bytes
        self.recording = Recording(pool)
        try:
            yield self.recording
        finally:
            self.recording = None
            pool.resize(max(pool_bytes, self.peak_bytes - self.live_bytes))
            self.peak_bytes = max(earlier_peak, self.live_bytes)

    def replay(self, recording: Recording) -> None:
        started = time.perf_counter()
        self.counts.add(recording.counts)
        self.counts.graph_replays += 1
        with _disable_current_modes(), torch.inference_mode():
            for step in recording.steps:
                step()
        self.counts.simulation_seconds += time.perf_counter() - started

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        tensors = _tensors_in((args, kwargs))
        device_args = (arg for arg in args if isinstance(arg, torch.device))
        target = kwargs.get("device") or next(device_args, None)
        writes_to_device = target and target.type == "cuda"
        reads_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
        if not writes_to_device and not reads_device:
            return operation(*args, **kwargs)
        # In inference mode, autograd has not expanded a composite operation into its parts.
        if operation.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return operation._op_dk(_COMPOSITE, *args, **kwargs)
        if operation is four_bit.PRODUCT and not four_bit.is_fused(args[0]):
            with self:
                return four_bit.unfused_product(*args, **kwargs)
        started = time.perf_counter()
        try:
            return self._run(operation, args, kwargs, tensors)
        finally:
            self.counts.simulation_seconds += time.perf_counter() - started

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        name = operation.overloadpacket.__name__
        if name == "_to_copy" and kwargs.get("device", CUDA).type != args[0].device.type:
            dtype = kwargs.get("dtype") or args[0].dtype
            return self._transfer(args[0], dtype, kwargs.get("non_blocking", False))
        if name == "copy_" and args[0].device.type != args[1].device.type and args[1].ndim:
            moved = self._transfer(args[1], args[0].dtype, non_blocking=args[2:] == (True,))
            if self.inner.type == "cpu" or moved.nbytes <= _MAX_WRITTEN_BYTES:
                inner(args[0]).copy_(inner(moved))
            return args[0]
        on_host = [x for x in tensors if not isinstance(x, DeviceTensor) and x.ndim]
        if on_host and not (name in _HOST_INDICES and isinstance(args[0], DeviceTensor)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
        if on_host or name in _WAITING or operation is torch.ops.aten.repeat_interleave.Tensor:
            self.wait()
        if name in ("equal", "_local_scalar_dense"):
            return operation(*(_on_host(arg.inner) for arg in args))

        inner_args, inner_kwargs = _tree_map(inner, (args, kwargs))
        if "device" in kwargs:
            inner_kwargs["device"] = self.inner
        result = self._compute(operation, inner_args, inner_kwargs)
        if not (operation.is_view or name in _NO_KERNEL):
            self._count(operation, inner_args, inner_kwargs, list(map(inner, tensors)), result)
        input_wrappers = {id(x.inner): x for x in tensors if isinstance(x, DeviceTensor)}

        def wrap(output: Any) -> Any:
            if not isinstance(output, Tensor):
                return output
            if operation._schema.is_mutable and id(output) in input_wrappers:
                return input_wrappers[id(output)]
            is_inference = torch.is_inference_mode_enabled()
            if operation.is_view:
                is_inference = args[0].is_inference()
            with torch.inference_mode(is_inference):
                return DeviceTensor(output)

        return _tree_map(wrap, result)

    def _compute(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operation on the inner tensors, emulating those that only CUDA offers."""
        if operation in (torch.ops.aten.mm.dtype, torch.ops.aten.bmm.dtype):
            assert args[0].dtype == args[1].dtype, "the factors must have one dtype"
            return args[0].to(args[2]) @ args[1].to(args[2])
        if operation is torch.ops.aten.histc.default:
            return operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if self.inner.type == "cpu" or operation.is_view or "out" in kwargs:
            return operation(*args, **kwargs)
        # Working out a meta tensor's shape is slow, and every layer asks for the same ones.
        key = operation, repr(_tree_map(_layout, (args, kwargs)))
        if key not in self._shapes:
            self._shapes[key] = _tree_map(_layout, operation(*args, **kwargs))
        if operation._schema.is_mutable:
            return args[0] if operation._schema.returns else None
        return _tree_map(
            lambda leaf: leaf.empty() if isinstance(leaf, _Layout) else leaf, self._shapes[key]
        )

    def _count(
        self, operation: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], result: Any
    ) -> None:
        """Counts an operation as one kernel, with an estimate of its memory traffic."""
        name = operation.overloadpacket.__name__
        outputs = _tensors_in(result)
        written = sum(map(touched_bytes, outputs))
        if name in _SCATTERING:
            traffic = 2 * touched_bytes(inputs[-1])
        elif name in _GATHERING:
            traffic = 2 * written
        elif name.endswith("_like") or name.startswith("new_"):
            traffic = written
        else:
            traffic = written + sum(map(touched_bytes, inputs))
        sources = inputs[1:] if operation._schema.is_mutable else inputs
        if any(_storage_id(source) in self.watched for source in sources):
            (self.recording or self).counts.watched_bytes += written

        def repeat() -> None:
            new_outputs = _tensors_in(self._compute(operation, args, kwargs))
            for output, new_output in zip(outputs, new_outputs, strict=True):
                output.copy_(new_output)

        self.launch(name, traffic, repeat)

    def _transfer(self, source: Tensor, dtype: torch.dtype, non_blocking: bool) -> Tensor:
        self._refuse_in_a_graph("copy between the host and the device")
        self.counts.waits += not non_blocking
        if isinstance(source, DeviceTensor):
            self.counts.downloaded_bytes += source.nbytes
            return _on_host(source.inner).to(dtype)
        self.counts.uploaded_bytes += source.nbytes
        return DeviceTensor(source.to(self.inner, dtype, copy=True))

    def _refuse_in_a_graph(self, action: str) -> None:
        if self.recording:
            raise RuntimeError(f"a graph that is being recorded cannot {action}")

    def _free(self, storage_id: int, size: int) -> None:
        self._storages.discard(storage_id)
        self.watched.discard(storage_id)
        self.live_bytes -= size


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


def inner(value: Any) -> Any:
    """Returns the tensor inside a `DeviceTensor`, and any other value unchanged."""
    return value.inner if isinstance(value, DeviceTensor) else value


def touched_bytes(tensor: Tensor) -> int:
    """Returns the bytes that reading a tensor touches. A broadcast axis counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def _tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Maps an operation's arguments or results. PyTorch's own way takes half of a simulation."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([_tree_map(function, branch) for branch in tree])
    if kind is dict:
        return {name: _tree_map(function, branch) for name, branch in tree.items()}
    return function(tree)


def _tensors_in(tree: Any) -> list[Tensor]:
    leaves: list[Any] = []
    _tree_map(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _layout(value: Any) -> Any:
    return (
        _Layout(tuple(value.shape), value.stride(), value.dtype)
        if isinstance(value, Tensor)
        else value
    )


def _on_host(tensor: Tensor) -> Tensor:
    """Returns a copy on the host. A meta tensor reads as zeros, which take no memory."""
    if tensor.is_meta:
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return tensor.clone()


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _with_tensors(index: Any) -> Any:
    """Turns the lists in an index into tensors, which PyTorch would do out of our sight."""
    if isinstance(index, tuple):
        return tuple(map(_with_tensors, index))
    return torch.tensor(index) if isinstance(index, list) else index
