"""Faster `forward` methods for a model's norms, gated MLPs and attention modules, for training and sampling alike.

The model stays that of `transformers`, with its own layers, residual stream and hooks. Only these modules are replaced,
and only once `fusion_check` has found that each gives the results of the one that it stands for.
"""

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention.interface import Attention, AttentionOptions
from tinsmith.backends.torch.fused.ops import rms_norm, rotate, swiglu
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.lora.linear import LoRALinear

if TYPE_CHECKING:
    from tinsmith.backends.torch.model import TorchModel

# Each family, with what its norms add to their weight. Others may pass the check and yet differ, as one does that clips
# only large activations.
_NORM_OFFSETS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "granite", "gpt_oss", "deepseek_v3"), 0.0),
    **dict.fromkeys(
        ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"), 0.0
    ),
    "gemma3_text": 1.0,
}


class Projections:
    """Linear modules that read one input. Once `merge` has made their weights one matrix, they take one product."""

    def __init__(self, model: "TorchModel", parent: str, children: Sequence[str]) -> None:
        self._model = model
        self._names = [f"{parent}.{child}" for child in children]
        self._modules: list[Any] = [model.modules[name] for name in self._names]
        self.merged: LoRALinear | None = None

    def __call__(self, x: Tensor, routing: Routing) -> Sequence[Tensor]:
        if self.merged is None or routing.parameters:
            return [module(x) for module in self._modules]
        return self.merged(x, routing)

    def merge(self) -> None:
        """Each module's weight becomes a view of the one matrix, so nothing is held twice."""
        parts = [self._model.linears.get(name) for name in self._names]
        is_hooked = any(
            module._forward_hooks or module._forward_pre_hooks for module in self._modules
        )
        if (
            is_hooked
            or not all(parts)
            or len({module.bias is None for module in self._modules}) > 1
        ):
            return
        widths = [module.out_features for module in self._modules]
        joined: dict[str, Any] = {"bias": None}
        for attribute in ("weight",) if self._modules[0].bias is None else ("weight", "bias"):
            joined[attribute] = torch.cat(
                [getattr(module, attribute).data for module in self._modules]
            )
            for module, part, view in zip(
                self._modules, parts, joined[attribute].split(widths), strict=True
            ):
                getattr(module, attribute).data = view
                setattr(part, attribute, view)
        self.merged = LoRALinear(self._names, joined["weight"], joined["bias"], widths)


class FusedModule(abc.ABC):
    projections: Projections | None = None

    def __init__(self, model: "TorchModel", name: str) -> None:
        self.name = name
        self.module: Any = model.modules[name]
        self.own_forward = self.module.forward
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (
            self.forward(*args, **kwargs)
            if self._model.routing.fused
            else self.own_forward(*args, **kwargs)
        )

    @abc.abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...


class FusedNorm(FusedModule):
    def __init__(self, model: "TorchModel", name: str, offset: float) -> None:
        super().__init__(model, name)
        self._offset = offset
        self._eps = getattr(self.module, "variance_epsilon", None) or self.module.eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(
            x, self.module.weight, self._offset, self._eps, self._model.kernels.elementwise
        )


class FusedMLP(FusedModule):
    projections: Projections

    def __init__(self, model: "TorchModel", name: str) -> None:
        super().__init__(model, name)
        self.projections = Projections(model, name, ["gate_proj", "up_proj"])
        self._down_proj = self.module.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.projections(x.flatten(0, -2), self._model.routing)
        output: Tensor = self._down_proj(swiglu(gate, up, self._model.kernels.elementwise))
        return output.view(x.shape)


class FusedAttention(FusedModule):
    projections: Projections

    def __init__(self, model: "TorchModel", name: str, options: AttentionOptions) -> None:
        """`options` are those that the module's own `forward` passes on."""
        super().__init__(model, name)
        self.projections = Projections(model, name, ["q_proj", "k_proj", "v_proj"])
        self._options = options._replace(sinks=None)
        self._has_sinks = options.sinks is not None
        self._norms = (
            (self.module.q_norm, self.module.k_norm) if hasattr(self.module, "q_norm") else None
        )
        self._o_proj = self.module.o_proj

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        *_: Any,
        planned_attention: Attention,
        **__: Any,
    ) -> tuple[Tensor, None]:
        """`hidden_states` is [1, tokens, hidden_size]."""
        model, head_dim = self._model, self.module.head_dim
        x = hidden_states.squeeze(0)
        q, k, v = [
            output.view(x.shape[0], -1, head_dim) for output in self.projections(x, model.routing)
        ]
        if self._norms:
            q, k = self._norms[0](q), self._norms[1](k)
        # Most families repeat the angles for the second half of a head, and gpt-oss gives them once.
        cos, sin = [
            angles.transpose(0, 1).narrow(2, 0, head_dim // 2) for angles in position_embeddings
        ]
        q, k = [rotate(each, cos, sin, model.kernels.elementwise) for each in (q, k)]
        options = (
            self._options._replace(sinks=self.module.sinks) if self._has_sinks else self._options
        )
        attended = planned_attention(self.module, q, k, v, options)
        return self._o_proj(attended.flatten(1)).unsqueeze(0), None


def why_not_fusible(model: "TorchModel") -> str | None:
    family = model.config.model_type
    return (
        None
        if family in _NORM_OFFSETS
        else f"it is a {family} model, and not one of {', '.join(_NORM_OFFSETS)}"
    )


def fused_modules(
    model: "TorchModel", options: Mapping[nn.Module, AttentionOptions]
) -> Iterator[FusedModule]:
    """Yields a replacement for each module that has one."""
    for name, module in model.modules.items():
        has = functools.partial(hasattr, module)
        if type(module).__name__.endswith("RMSNorm"):
            yield FusedNorm(model, name, _NORM_OFFSETS[model.config.model_type])
        elif (
            all(map(has, ("gate_proj", "up_proj", "act_fn")))
            and "SiLU" in type(module.act_fn).__name__
        ):
            yield FusedMLP(model, name)
        elif module in options and all(map(has, ("q_proj", "k_proj", "v_proj", "o_proj"))):
            yield FusedAttention(model, name, options[module])
