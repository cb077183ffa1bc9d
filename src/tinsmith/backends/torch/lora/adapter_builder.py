"""Makes the `Adapter` that a forward pass needs, as views of a tenant's flat tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tinsmith.backends.torch.lora.adapter import Adapter, LoRAFactors
from tinsmith.core.weights import LORA_ALPHA, Weights
from tinsmith.formats.parameter_layout import VALUE_NAMES, ParameterLayout


class AdapterBuilder:
    """`base` has the base model's parameters, whose dtypes a fully fine-tuned tenant's take."""

    def __init__(
        self,
        layout: ParameterLayout,
        base: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._layout, self._device, self._dtype = layout, device, dtype
        self._dtypes = {name: base[name].dtype for name in layout.shapes if name in base}

    def for_training(self, weights: Tensor, gradient: Tensor | None) -> Adapter:
        """A backward pass adds to `gradient`."""
        if self._layout.spec.is_lora and not self._layout.spec.value_head:
            weights = weights.to(self._dtype)  # at once, and not a layer at a time
        return self._adapter(
            split_flat(self._layout, weights),
            {} if gradient is None else split_flat(self._layout, gradient),
        )

    def for_sampling(self, weights: Weights) -> Adapter:
        """On the CPU in fp32, this copies nothing."""
        arrays = self._layout.validated(weights.tensors)
        return self._adapter({name: torch.from_numpy(array) for name, array in arrays}, {})

    def _adapter(self, tensors: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> Adapter:
        def lora(module: str) -> LoRAFactors:
            a, b = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
            factors = (
                tensors[a].to(self._device, self._dtype),
                tensors[b].to(self._device, self._dtype),
            )
            return LoRAFactors(
                *factors, LORA_ALPHA / self._layout.spec.rank, gradients.get(a), gradients.get(b)
            )

        def leaf(name: str, dtype: torch.dtype) -> Tensor:
            return _accumulating_into(gradients.get(name), tensors[name].to(self._device, dtype))

        weight, bias = VALUE_NAMES
        modules = [
            target.name
            for target in self._layout.targets
            if f"{target.name}.lora_A.weight" in tensors
        ]
        return Adapter(
            {module: lora(module) for module in modules},
            {name: leaf(name, dtype) for name, dtype in self._dtypes.items()},
            (leaf(weight, torch.float32), leaf(bias, torch.float32)) if weight in tensors else None,
        )


def split_flat(layout: ParameterLayout, flat: Tensor) -> dict[str, Tensor]:
    parts = flat.split(layout.sizes) if layout.sizes else ()
    return {
        name: part.view(shape)
        for (name, shape), part in zip(layout.shapes.items(), parts, strict=True)
    }


def _accumulating_into(total: Tensor | None, tensor: Tensor) -> Tensor:
    """Autograd's gradient moves to `total` as soon as it is made, so that there is never a second one of everything."""
    if total is None:
        return tensor

    def accumulate(leaf: Tensor) -> None:
        assert leaf.grad is not None
        total.add_(leaf.grad)
        leaf.grad = None

    tensor = tensor.detach().requires_grad_()
    tensor.register_post_accumulate_grad_hook(accumulate)
    return tensor
