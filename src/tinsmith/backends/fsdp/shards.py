"""A model's parameters under FSDP2: which part of each a worker holds, and how they are gathered, lent and reduced."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.backends.fsdp.mesh import Mesh
from tinsmith.backends.fsdp.tensor_parallel import split_model
from tinsmith.backends.ray.shard_reader import TensorSlice
from tinsmith.core.errors import UserError
from tinsmith.formats.parameter_layout import shard_slice

T = TypeVar("T")


class _Root(nn.Module):
    """We call the decoder and the head apart, but FSDP must see one forward pass around all that it shards."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Shards:
    """Takes a model on the meta device, and leaves it with empty shards on ours. No entry is on two workers."""

    def __init__(self, model: PreTrainedModel, adapted: Collection[str], mesh: Mesh) -> None:
        boxes = {
            name: TensorSlice.full(tuple(each.shape)) for name, each in model.state_dict().items()
        }
        self.splits = split_model(model, mesh)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            among = mesh.rank, mesh.workers
            if split := self.splits.get(name.rpartition(".")[0]):
                boxes[name], among = (
                    boxes[name].narrow(*split),
                    (mesh.replica, mesh.workers // mesh.ways),
                )
            boxes[name] = boxes[name].narrow(0, shard_slice(len(parameter), *among))
        self.boxes = boxes  # of buffers too, which every worker has whole

        self._root: Any = _Root(model)
        meshes = _units(model, self.splits, adapted, mesh)
        self._units = [
            _shard(each, meshes[each]) for each in reversed(list(model.modules())) if each in meshes
        ]
        # The head runs after the layers, and its backward pass before theirs.
        self._units.append(_shard(self._root, mesh.everyone, reshard_after_forward=False))
        self._root.to_empty(device=mesh.device)
        self._parameters: dict[str, Any] = dict(model.named_parameters())

    @property
    def held(self) -> dict[str, Tensor]:
        """Our part of each parameter, with tied ones under their first name."""
        return {name: parameter.detach().to_local() for name, parameter in self._parameters.items()}

    @contextlib.contextmanager
    def gathering(self) -> Iterator[Callable[[Callable[[], T]], T]]:
        """Gives a way to call a function that runs the model. The backward pass, if any, belongs inside too."""
        yield self._root
        for unit in (
            self._units
        ):  # what stayed gathered would serve the next pass, whichever tenant's it is
            unit.reshard()

    def freeze(self) -> None:
        """Call it after the first pass, at which FSDP settles how it would reduce each gradient."""
        for parameter in self._parameters.values():
            parameter.requires_grad_(False)

    @contextlib.contextmanager
    def lent(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor] | None
    ) -> Iterator[None]:
        """Inside, the model is a fully fine-tuned tenant. Its gradient, summed over the workers, joins `gradients`."""
        held = self.held
        base = {name: shard.clone() for name, shard in held.items()}
        for name, parameter in self._parameters.items():
            held[name].copy_(weights[name])
            parameter.requires_grad_(gradients is not None)
        try:
            yield
            for name, parameter in self._parameters.items():
                if gradients is not None and parameter.grad is not None:
                    gradients[name].add_(parameter.grad.to_local())
        finally:
            self.freeze()
            for name, parameter in self._parameters.items():
                held[name].copy_(base[name])
                parameter.grad = None


def _shard(
    module: nn.Module, among: DeviceMesh, *, reshard_after_forward: bool = True
) -> FSDPModule:
    """Takes the parameters that no module inside it has taken."""
    if len({each.dtype for each in module.parameters() if not isinstance(each, DTensor)}) > 1:
        raise UserError(
            f"its {type(module).__name__} has parameters of two dtypes. Use --dtype float32"
        )
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    unit = fully_shard(
        module, mesh=among, mp_policy=policy, reshard_after_forward=reshard_after_forward
    )
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)  # or it asks for a scaled sum, which gloo lacks
    return unit


def _units(
    model: PreTrainedModel, splits: Collection[str], adapted: Collection[str], mesh: Mesh
) -> dict[nn.Module, DeviceMesh]:
    """The modules that are gathered one at a time, each with the workers that it is sharded among.

    None is one that LoRA reaches, because those are known by their class, which FSDP changes.
    """
    units: dict[nn.Module, DeviceMesh] = dict.fromkeys(_layers(model), mesh.everyone)
    blocks = {name.rpartition(".")[0] for name in splits}
    for name, module in model.named_modules():
        dtypes = {each.dtype for each in module.parameters()}
        # Such as the norm of the queries, whole among split layers; or a router that stays in fp32.
        stands_apart = name.rpartition(".")[0] in blocks or model.dtype not in dtypes
        if name in blocks:
            units[module] = mesh.replicas
        elif dtypes and stands_apart and name not in splits and name not in adapted:
            units[module] = mesh.everyone
    return units


def _layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    """Those that are gathered one at a time. Raises `UserError` if the workers could not keep step through them."""
    layers = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    if not layers:
        raise UserError("it has no layers that can be gathered one at a time")
    inside = [parameter for layer in layers for parameter in layer.parameters()]
    if len(set(inside)) < len(inside):
        raise UserError("its layers share parameters")
    for name, module in model.named_modules():
        # Workers whose tokens chose different experts would have gradients for different parameters.
        if "experts" in name.rpartition(".")[2] and isinstance(
            module, nn.ModuleList | nn.ModuleDict
        ):
            raise UserError("each of its experts is a module of its own")
    return layers
