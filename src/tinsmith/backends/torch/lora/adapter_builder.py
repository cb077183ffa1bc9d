"""Builds the `Adapter` for a forward pass from a model's flat tensors or its published weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tinsmith.backends.torch.lora.adapter import Adapter, LoRAFactors
from tinsmith.core.weights import Weights
from tinsmith.formats.parameter_layout import VALUE_HEAD_NAMES, ParameterLayout


class AdapterBuilder:
    """Builds adapters of one layout, on one device."""

    def __init__(
        self,
        layout: ParameterLayout,
        base: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`base` has the base model's parameters, whose dtypes a full fine-tune's are cast to."""
        self._layout = layout
        self._device = device
        self._dtype = dtype
        self._parameter_dtypes = {name: base[name].dtype for name in layout.shapes if name in base}

    def for_training(self, weights: Tensor, gradient: Tensor | None) -> Adapter:
        """Returns an adapter over flat `weights`, whose backward pass adds to flat `gradient`."""
        if self._layout.spec.is_lora and not self._layout.spec.value_head:
            weights = weights.to(self._dtype)  # One cast is faster than one for each layer.
        tensors = split_flat(self._layout, weights)
        gradients = {} if gradient is None else split_flat(self._layout, gradient)
        return self._build(tensors, gradients)

    def for_sampling(self, weights: Weights) -> Adapter:
        """Returns an adapter with no gradients. On the CPU in fp32, this copies nothing."""
        arrays = self._layout.validated(weights.tensors)
        return self._build({name: torch.from_numpy(array) for name, array in arrays}, {})

    def _build(self, tensors: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> Adapter:
        def trainable(name: str, dtype: torch.dtype) -> Tensor:
            return _accumulate_grad_into(gradients.get(name), tensors[name].to(self._device, dtype))

        lora = {}
        for target in self._layout.targets:
            a_name = f"{target.name}.lora_A.weight"
            b_name = f"{target.name}.lora_B.weight"
            if a_name in tensors:
                lora[target.name] = LoRAFactors(
                    a=tensors[a_name].to(self._device, self._dtype),
                    b=tensors[b_name].to(self._device, self._dtype),
                    scale=self._layout.spec.scale,
                    a_gradient=gradients.get(a_name),
                    b_gradient=gradients.get(b_name),
                )
        parameters = {
            name: trainable(name, dtype) for name, dtype in self._parameter_dtypes.items()
        }
        value_head = None
        weight_name, bias_name = VALUE_HEAD_NAMES
        if weight_name in tensors:
            value_head = trainable(weight_name, torch.float32), trainable(bias_name, torch.float32)
        return Adapter(lora, parameters, value_head)


def split_flat(layout: ParameterLayout, flat: Tensor) -> dict[str, Tensor]:
    """Returns a view of each named tensor within a flat tensor that has this layout."""
    parts = flat.split(layout.sizes) if layout.sizes else ()
    return {
        name: part.view(shape)
        for (name, shape), part in zip(layout.shapes.items(), parts, strict=True)
    }


def _accumulate_grad_into(total: Tensor | None, tensor: Tensor) -> Tensor:
    """Returns `tensor` as a leaf whose gradient is added to `total` as soon as autograd makes it.

    That way there is never a second copy of the whole model's gradient.
    """
    if total is None:
        return tensor

    def accumulate(leaf: Tensor) -> None:
        assert leaf.grad is not None
        total.add_(leaf.grad)
        leaf.grad = None

    tensor = tensor.detach().requires_grad_()
    tensor.register_post_accumulate_grad_hook(accumulate)
    return tensor
