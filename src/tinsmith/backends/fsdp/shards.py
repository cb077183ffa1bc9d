"""A model's parameters under FSDP2: which part of each a worker holds, and how they are gathered, lent and reduced."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tinsmith.backends.fsdp.files import Box
from tinsmith.backends.fsdp.mesh import Mesh, span
from tinsmith.backends.fsdp.tensor_parallel import split_model
from tinsmith.core.errors import UserError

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

    def __init__(self, model: PreTrainedModel, mesh: Mesh) -> None:
        layers = _layers(model)
        boxes = {name: Box.around(tuple(each.shape)) for name, each in model.state_dict().items()}
        self.splits = split_model(model, mesh)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            among = mesh.rank, mesh.workers
            if split := self.splits.get(name.rpartition(".")[0]):
                boxes[name], among = boxes[name].within(*split), (mesh.replica, mesh.workers // mesh.ways)
            boxes[name] = boxes[name].within(0, span(len(parameter), *among))
        self.boxes = boxes  # of buffers too, which every worker has whole

        self._root: Any = _Root(model)
        blocks = dict.fromkeys(name.rpartition(".")[0] for name in self.splits)
        for path in blocks:
            block = model.get_submodule(path)
            for name, child in block.named_children():
                if f"{path}.{name}" not in self.splits and list(child.parameters()):
                    _shard(child, mesh.everyone)
            _shard(block, mesh.replicas)
        for layer in reversed(layers):  # the inner before the outer
            _shard(layer, mesh.everyone)
        # The head runs after the layers, and its backward pass before theirs.
        _shard(self._root, mesh.everyone, reshard_after_forward=False)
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
        self._root.reshard()

    def freeze(self) -> None:
        """Call it after the first pass, at which FSDP settles how it would reduce each gradient."""
        for parameter in self._parameters.values():
            parameter.requires_grad_(False)

    @contextlib.contextmanager
    def lent(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor] | None) -> Iterator[None]:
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


def _shard(module: nn.Module, among: Any, *, reshard_after_forward: bool = True) -> None:
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    unit = fully_shard(module, mesh=among, mp_policy=policy, reshard_after_forward=reshard_after_forward)
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)  # or it asks for a scaled sum, which gloo lacks


def _layers(model: PreTrainedModel) -> list[nn.Module]:
    """Those that are gathered one at a time. Raises `UserError` if the workers could not keep step through them."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError("it has no layers that can be gathered one at a time")
    inside = [parameter for layer in layers for parameter in layer.parameters()]
    if len(set(inside)) < len(inside):
        raise UserError("its layers share parameters")
    for name, module in model.named_modules():
        # Workers whose tokens chose different experts would have gradients for different parameters.
        if "experts" in name.rpartition(".")[2] and isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise UserError("each of its experts is a module of its own")
    return layers
