"""Shards a model's parameters with FSDP2, and records which part of each this worker holds."""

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

from tinsmith.backends.fsdp.mesh import FsdpMesh
from tinsmith.backends.fsdp.tensor_parallel import apply_tensor_parallel
from tinsmith.backends.torch.shard_reader import TensorSlice
from tinsmith.core.errors import UserError
from tinsmith.formats.parameter_layout import shard_slice

T = TypeVar("T")


class _RootModule(nn.Module):
    """A module whose forward pass is any function.

    The decoder and the head are called separately, but FSDP must see one forward pass around
    everything that it shards.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], T]) -> T:
        return function()


class ShardedParameters:
    """A model's parameters under FSDP2. No entry of a parameter is on two workers."""

    def __init__(
        self, model: PreTrainedModel, lora_targets: Collection[str], mesh: FsdpMesh
    ) -> None:
        """Shards a model that is on the meta device, and allocates its shards on `mesh.device`."""
        # Where this worker's part lies in each whole tensor. Buffers are not sharded.
        self.local_slices = {
            name: TensorSlice.full(tuple(tensor.shape))
            for name, tensor in model.state_dict().items()
        }
        self.tp_splits = apply_tensor_parallel(model, mesh)
        # FSDP shards the first axis: of a tensor-parallel part over the replicas, and of any other
        # parameter over all the workers.
        for name, parameter in model.named_parameters(remove_duplicate=False):
            local_slice = self.local_slices[name]
            tp_split = self.tp_splits.get(_parent_name(name))
            if tp_split:
                local_slice = local_slice.narrow(tp_split.axis, tp_split.local_range)
                fsdp_rows = shard_slice(len(parameter), mesh.dp_rank, mesh.dp_size)
            else:
                fsdp_rows = shard_slice(len(parameter), mesh.rank, mesh.world_size)
            self.local_slices[name] = local_slice.narrow(0, fsdp_rows)

        self._root: Any = _RootModule(model)
        meshes = _choose_fsdp_units(model, self.tp_splits, lora_targets, mesh)
        innermost_first = reversed(list(model.modules()))
        self._units = [
            _fully_shard(module, meshes[module]) for module in innermost_first if module in meshes
        ]
        # The root has the head, whose backward pass comes straight after its forward pass. So it
        # stays gathered between the two.
        self._units.append(_fully_shard(self._root, mesh.world_mesh, reshard_after_forward=False))
        self._root.to_empty(device=mesh.device)
        self._parameters: dict[str, Any] = dict(model.named_parameters())

    @property
    def local_shards(self) -> dict[str, Tensor]:
        """This worker's shard of each parameter. Tied parameters are under their first name."""
        return {name: parameter.detach().to_local() for name, parameter in self._parameters.items()}

    @contextlib.contextmanager
    def unsharding(self) -> Iterator[Callable[[Callable[[], T]], T]]:
        """Yields a function that runs its argument as FSDP's forward pass.

        FSDP all-gathers each unit's weights as that pass reaches it. The backward pass, if there is
        one, belongs inside the block too.
        """
        yield self._root
        # Weights that stayed gathered would be used by the next request, for whichever model.
        for unit in self._units:
            unit.reshard()

    def freeze(self) -> None:
        """Turns off gradients. Call this only after the first forward pass.

        That is when FSDP decides how to reduce each gradient, and it skips frozen parameters.
        """
        for parameter in self._parameters.values():
            parameter.requires_grad_(False)

    @contextlib.contextmanager
    def swapped_in(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor] | None
    ) -> Iterator[None]:
        """Replaces the base model's shards with a fully fine-tuned model's, inside the block.

        The gradient from the block, summed over the workers, is added to `gradients`.
        """
        local_shards = self.local_shards
        base_shards = {name: shard.clone() for name, shard in local_shards.items()}
        for name, parameter in self._parameters.items():
            local_shards[name].copy_(weights[name])
            parameter.requires_grad_(gradients is not None)
        try:
            yield
            for name, parameter in self._parameters.items():
                if gradients is not None and parameter.grad is not None:
                    gradients[name].add_(parameter.grad.to_local())
        finally:
            self.freeze()
            for name, parameter in self._parameters.items():
                local_shards[name].copy_(base_shards[name])
                parameter.grad = None


def _fully_shard(
    module: nn.Module, mesh: DeviceMesh, *, reshard_after_forward: bool = True
) -> FSDPModule:
    """Makes an FSDP unit of the module's parameters that are in no unit yet. It sums gradients."""
    unsharded = [tensor for tensor in module.parameters() if not isinstance(tensor, DTensor)]
    if len({parameter.dtype for parameter in unsharded}) > 1:
        raise UserError(
            f"its {type(module).__name__} has parameters of two dtypes. Use --dtype float32"
        )
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    unit = fully_shard(
        module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard_after_forward
    )
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)  # FSDP would use a scaled sum, which gloo lacks.
    return unit


def _choose_fsdp_units(
    model: PreTrainedModel,
    tp_linears: Collection[str],
    lora_targets: Collection[str],
    mesh: FsdpMesh,
) -> dict[nn.Module, DeviceMesh]:
    """Returns the modules that are all-gathered one at a time, each with the mesh that shards it.

    No LoRA target is a unit, because targets are recognised by their class, which FSDP changes.
    """
    units: dict[nn.Module, DeviceMesh] = dict.fromkeys(_decoder_layers(model), mesh.world_mesh)
    tp_blocks = {_parent_name(name) for name in tp_linears}
    for name, module in model.named_modules():
        if name in tp_blocks:
            units[module] = mesh.dp_mesh
            continue
        dtypes = {parameter.dtype for parameter in module.parameters()}
        if not dtypes or name in tp_linears or name in lora_targets:
            continue
        is_whole_in_tp_block = _parent_name(name) in tp_blocks  # such as the norm of the queries
        has_own_dtype = model.dtype not in dtypes  # such as a router that stays in fp32
        if is_whole_in_tp_block or has_own_dtype:
            units[module] = mesh.world_mesh
    return units


def _decoder_layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    """Returns the decoder layers. Raises `UserError` if workers could not run them in lockstep."""
    layers = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    if not layers:
        raise UserError("it has no layers that can be gathered one at a time")
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    if len(set(parameters)) < len(parameters):
        raise UserError("its layers share parameters")
    for name, module in model.named_modules():
        # Workers whose tokens chose different experts would have gradients for different
        # parameters.
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if is_container and "experts" in name.rpartition(".")[2]:
            raise UserError("each of its experts is a module of its own")
    return layers


def _parent_name(name: str) -> str:
    return name.rpartition(".")[0]
