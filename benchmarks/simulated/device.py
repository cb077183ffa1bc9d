"""Tensors that say they are on cuda:0, and the device that counts what is done to them.

Inside is either a CPU tensor, so that results are real, or a meta tensor, so that sizes can be.
Like a GPU, it refuses to mix devices, runs out of memory, and lets a graph record neither a wait
nor an upload. It says nothing of time.
"""

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

CUDA = torch.device("cuda", 0)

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
_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)  # by kernel, those inside graphs too
    traffic: Counter[str] = field(default_factory=Counter)  # bytes read and written, by kernel
    graph_replays: int = 0
    waits: int = 0  # of the host for the device
    uploaded_bytes: int = 0
    watched_bytes: int = 0  # copied out of the watched tensors by PyTorch's own operations
    own_seconds: float = 0.0  # that the simulation itself took

    def add(self, other: "Counts") -> None:
        self.launches += other.launches
        self.traffic += other.traffic
        self.watched_bytes += other.watched_bytes


@dataclass
class Recording:
    """A graph.

    With real values, `steps` repeats its work on the very tensors that it was recorded with.
    """

    counts: Counts = field(default_factory=Counts)
    steps: list[Callable[[], object]] = field(default_factory=list)


class DeviceTensor(Tensor):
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
        super().__setitem__(
            _with_tensors(index), value if isinstance(value, Tensor) else torch.tensor(value)
        )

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
    current: ClassVar["SimulatedDevice"]

    def __init__(self, total_bytes: float, *, has_values: bool) -> None:
        super().__init__()
        self.total_bytes = int(total_bytes)
        self.inner = torch.device("cpu" if has_values else "meta")
        self.live_bytes = self.peak_bytes = 0
        self.counts = Counts()
        self.recording: Recording | None = None
        self.watched: set[int] = set()
        self._storages: set[int] = set()
        self._shapes: dict[Any, Any] = {}

    def reset(self) -> Counts:
        """Starts counting anew, and returns the counts that will fill."""
        self.counts = Counts()
        self.peak_bytes = self.live_bytes
        return self.counts

    def watch(self, tensors: list[DeviceTensor]) -> None:
        self.watched = {_storage_id(tensor.inner) for tensor in tensors}

    def allocate(self, inner: Tensor) -> None:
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
        counts = self.recording.counts if self.recording else self.counts
        counts.launches[name] += 1
        counts.traffic[name] += traffic
        if self.recording and self.inner.type == "cpu":
            self.recording.steps.append(repeat)

    def replay(self, recording: Recording) -> None:
        started = time.perf_counter()
        self.counts.add(recording.counts)
        self.counts.graph_replays += 1
        with _disable_current_modes(), torch.inference_mode():
            for step in recording.steps:
                step()
        self.counts.own_seconds += time.perf_counter() - started

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        target = kwargs.get("device") or next(
            (each for each in args if isinstance(each, torch.device)), None
        )
        if not (target and target.type == "cuda") and not any(
            isinstance(each, DeviceTensor) for each in tensors
        ):
            return operation(*args, **kwargs)
        if operation.has_kernel_for_dispatch_key(
            _COMPOSITE
        ):  # in inference mode, autograd has not expanded it
            with self:
                return operation._op_dk(_COMPOSITE, *args, **kwargs)
        started = time.perf_counter()
        try:
            return self._run(operation, args, kwargs, tensors)
        finally:
            self.counts.own_seconds += time.perf_counter() - started

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        name = operation.overloadpacket.__name__
        if name == "_to_copy" and kwargs.get("device", CUDA).type != args[0].device.type:
            return self._transfer(
                args[0], kwargs.get("dtype") or args[0].dtype, kwargs.get("non_blocking", False)
            )
        if name == "copy_" and args[0].device.type != args[1].device.type and args[1].ndim:
            moved = self._transfer(args[1], args[0].dtype, args[2:] == (True,))
            inner(args[0]).copy_(inner(moved))
            return args[0]
        on_host = [each for each in tensors if not isinstance(each, DeviceTensor) and each.ndim]
        if on_host and not (name in _HOST_INDICES and isinstance(args[0], DeviceTensor)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
        if on_host or name in _WAITING or operation is torch.ops.aten.repeat_interleave.Tensor:
            self.wait()
        if name in ("equal", "_local_scalar_dense"):
            return operation(*(_on_host(each.inner) for each in args))

        inner_args, inner_kwargs = tree_map(inner, (args, kwargs))
        if "device" in kwargs:
            inner_kwargs["device"] = self.inner
        result = self._compute(operation, inner_args, inner_kwargs)
        if not (operation.is_view or name in _NO_KERNEL):
            self._count(operation, inner_args, inner_kwargs, list(map(inner, tensors)), result)
        given = {id(each.inner): each for each in tensors if isinstance(each, DeviceTensor)}

        def wrapped(output: Any) -> Any:
            if not isinstance(output, Tensor):
                return output
            if operation._schema.is_mutable and id(output) in given:
                return given[id(output)]
            with torch.inference_mode(
                args[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()
            ):
                return DeviceTensor(output)

        return tree_map(wrapped, result)

    def _compute(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Also does what only CUDA offers."""
        if operation in (torch.ops.aten.mm.dtype, torch.ops.aten.bmm.dtype):
            assert args[0].dtype == args[1].dtype, "the factors must have one dtype"
            return args[0].to(args[2]) @ args[1].to(args[2])
        if operation is torch.ops.aten.histc.default:
            return operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if self.inner.type == "cpu" or operation.is_view or "out" in kwargs:
            return operation(*args, **kwargs)
        # Working out a meta tensor's shape is slow, and every layer asks for the same ones.
        key = operation, repr(tree_map(_layout, (args, kwargs)))
        if key not in self._shapes:
            self._shapes[key] = tree_map(_layout, operation(*args, **kwargs))
        if operation._schema.is_mutable:
            return args[0] if operation._schema.returns else None
        return tree_map(
            lambda each: each.empty() if isinstance(each, _Layout) else each, self._shapes[key]
        )

    def _count(
        self, operation: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], result: Any
    ) -> None:
        name = operation.overloadpacket.__name__
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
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
        if any(_storage_id(each) in self.watched for each in sources):
            (self.recording or self).counts.watched_bytes += written

        def repeat() -> None:
            again = [
                each
                for each in tree_leaves(self._compute(operation, args, kwargs))
                if isinstance(each, Tensor)
            ]
            for output, fresh in zip(outputs, again, strict=True):
                output.copy_(fresh)

        self.launch(name, traffic, repeat)

    def _transfer(self, source: Tensor, dtype: torch.dtype, non_blocking: bool) -> Tensor:
        self._refuse_in_a_graph("copy between the host and the device")
        self.counts.waits += not non_blocking
        if isinstance(source, DeviceTensor):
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


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


def inner(value: Any) -> Any:
    return value.inner if isinstance(value, DeviceTensor) else value


def touched_bytes(tensor: Tensor) -> int:
    """An axis that is only broadcast counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def _layout(value: Any) -> Any:
    return (
        _Layout(tuple(value.shape), value.stride(), value.dtype)
        if isinstance(value, Tensor)
        else value
    )


def _on_host(tensor: Tensor) -> Tensor:
    """A meta tensor reads as zeros. They are never written, so they take no memory."""
    if tensor.is_meta:
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return tensor.clone()


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _with_tensors(index: Any) -> Any:
    """PyTorch would make a list into a tensor on the device, by a way that cannot be intercepted."""
    if isinstance(index, tuple):
        return tuple(map(_with_tensors, index))
    return torch.tensor(index) if isinstance(index, list) else index
