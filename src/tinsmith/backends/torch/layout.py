"""One tenant's trained tensors: which exist, how they start, and how they lie in one flat tensor."""

import hashlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.adapter import Adapter, Lora
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.targets import Target
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array
from tinsmith.core.weights import GROUPS, LORA_ALPHA, VALUE_HEAD, ModelSpec, Weights

_VALUE_NAMES = (f"{VALUE_HEAD}.weight", f"{VALUE_HEAD}.bias")


class Layout:
    """The tensors of a spec, end to end, so that an optimizer step or a copy is a single operation."""

    def __init__(self, spec: ModelSpec, model: BaseModel) -> None:
        self.spec = spec
        self.text_names = model.text_names
        self._model = model
        self._targets = _chosen_targets(spec, model.targets) if spec.is_lora else []
        self._parameters = {} if spec.is_lora else model.parameters.originals
        self._shapes: dict[str, tuple[int, ...]] = {name: tuple(each.shape) for name, each in self._parameters.items()}
        for target in self._targets:
            self._shapes[f"{target.name}.lora_A.weight"] = (*target.stack, spec.rank, target.inputs)
            self._shapes[f"{target.name}.lora_B.weight"] = (*target.stack, target.outputs, spec.rank)
        if spec.value_head:
            self._shapes.update(zip(_VALUE_NAMES, [(1, model.head.weight.shape[1]), (1,)], strict=True))
        self._sizes = list(map(math.prod, self._shapes.values()))
        self.size = sum(self._sizes)

    def initial(self) -> Tensor:
        """LoRA starts as PEFT's does: A uniform within 1/sqrt(inputs), and B zero. A value head starts at zero."""
        flat = np.zeros(self.size, np.float32)
        for name, array in self.arrays(flat).items():
            if name in self._parameters:
                torch.from_numpy(array).copy_(self._parameters[name])
            elif name.endswith("lora_A.weight"):
                entropy = hashlib.sha256(f"{self.spec.seed}/{name}".encode()).digest()
                bound = 1 / math.sqrt(array.shape[-1])
                array[:] = np.random.default_rng(int.from_bytes(entropy)).uniform(-bound, bound, array.shape)
        return torch.from_numpy(flat)

    def for_training(self, weights: Tensor, gradient: Tensor | None) -> Adapter:
        """A backward pass adds to `gradient`."""
        if not self._parameters and not self.spec.value_head:
            weights = weights.to(self._model.dtype)  # at once, and not a layer at a time
        return self._adapter(self._views(weights), {} if gradient is None else self._views(gradient))

    def for_sampling(self, weights: Weights) -> Adapter:
        """On the CPU in fp32, this copies nothing."""
        return self._adapter({name: torch.from_numpy(array) for name, array in self._own(weights.tensors)}, {})

    def arrays(self, flat: Array) -> dict[str, Array]:
        parts = np.split(flat, np.cumsum(self._sizes)[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def flatten(self, arrays: Mapping[str, Array]) -> Tensor:
        flat = np.empty(self.size, np.float32)
        for place, (_, array) in zip(self.arrays(flat).values(), self._own(arrays), strict=True):
            place[...] = array
        return torch.from_numpy(flat)

    def check(self, arrays: Mapping[str, Array]) -> None:
        for _ in self._own(arrays):
            pass

    def _own(self, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Checked, and in our order. Weights that have no value head get a new one."""
        given = set(arrays)
        for name in sorted(given - self._shapes.keys()):
            # An adapter on a layer that text never reaches, such as a vision tower's, keeps B at zero and does nothing.
            b = arrays.get(f"{name.rpartition('.lora_')[0]}.lora_B.weight")
            if b is None or b.any():
                raise UserError(f"the checkpoint has a tensor {name!r} that this model has no place for")
        for name, shape in self._shapes.items():
            if name in _VALUE_NAMES and given.isdisjoint(_VALUE_NAMES):
                yield name, np.zeros(shape, np.float32)
            elif name not in given:
                raise UserError(f"the checkpoint lacks the tensor {name!r}")
            elif (array := arrays[name]).shape != shape:
                raise UserError(f"the checkpoint's {name!r} has shape {array.shape}, but this model's is {shape}")
            else:
                yield name, array

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split(self._sizes)
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def _adapter(self, tensors: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> Adapter:
        device, dtype = self._model.device, self._model.dtype

        def lora(module: str) -> Lora:
            a, b = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
            factors = tensors[a].to(device, dtype), tensors[b].to(device, dtype)
            return Lora(*factors, LORA_ALPHA / self.spec.rank, gradients.get(a), gradients.get(b))

        def leaf(name: str, dtype: torch.dtype) -> Tensor:
            return _draining_into(gradients.get(name), tensors[name].to(device, dtype))

        weight, bias = _VALUE_NAMES
        return Adapter(
            {target.name: lora(target.name) for target in self._targets},
            {name: leaf(name, original.dtype) for name, original in self._parameters.items()},
            (leaf(weight, torch.float32), leaf(bias, torch.float32)) if self.spec.value_head else None,
        )


def _draining_into(total: Tensor | None, tensor: Tensor) -> Tensor:
    """Autograd's gradient moves to `total` as soon as it is made, so that there is never a second one of everything."""
    if total is None:
        return tensor

    def drain(leaf: Tensor) -> None:
        assert leaf.grad is not None
        total.add_(leaf.grad)
        leaf.grad = None

    tensor = tensor.detach().requires_grad_()
    tensor.register_post_accumulate_grad_hook(drain)
    return tensor


def _chosen_targets(spec: ModelSpec, targets: list[Target]) -> list[Target]:
    if spec.modules is not None:
        wanted = set(spec.modules)
        for name in sorted(wanted - {target.name for target in targets}):
            raise UserError(f"the adapter has a layer {name!r} that LoRA does not reach in this model")
        return [target for target in targets if target.name in wanted]
    for group in GROUPS:
        if getattr(spec, group) and not any(target.group == group for target in targets):
            raise UserError(f"{group} is not offered for this model, where LoRA reaches no layer of that kind")
    return [target for target in targets if getattr(spec, target.group)]
