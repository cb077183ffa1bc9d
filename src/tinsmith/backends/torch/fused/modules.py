"""Faster `forward` methods for a model's norms, gated MLPs and attention modules.

The model stays that of `transformers`, with its own layers, residual stream and hooks. Training and
sampling both use these replacements, once `self_check/fused_modules.py` has found that each gives
the results of the original.
"""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from tinsmith.backends.torch.attention.interface import Attention, AttentionOptions
from tinsmith.backends.torch.fused.ops import apply_rope, rms_norm, swiglu
from tinsmith.backends.torch.internals import has_forward_hooks
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.lora.linear import LoRALinear
from tinsmith.backends.torch.quantization.modules import set_quantized
from tinsmith.backends.torch.quantization.weight import (
    BaseWeight,
    QuantizedWeight,
    can_concatenate,
    concatenate,
)
from tinsmith.backends.torch.training.chunks import is_long, run_in_chunks

if TYPE_CHECKING:
    from tinsmith.backends.torch.model import TorchModel

# The families that may be fused, each with what its norms add to their weight. Another family might
# pass the check and still differ, for instance by clipping only large activations.
_NORM_OFFSETS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "granite", "gpt_oss", "deepseek_v3"), 0.0),
    **dict.fromkeys(
        ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"), 0.0
    ),
    "gemma3_text": 1.0,
}


class Projections:
    """Linear modules that read the same input. After `merge`, one product computes them all."""

    def __init__(self, model: "TorchModel", parent: str, children: Sequence[str]) -> None:
        self._model = model
        self._names = [f"{parent}.{child}" for child in children]
        self._modules: list[Any] = [model.modules[name] for name in self._names]
        self.merged: LoRALinear | None = None

    def __call__(self, x: Tensor, routing: Routing) -> Sequence[Tensor]:
        """Returns each module's output for [tokens, inputs]."""
        if self.merged is None or routing.parameters:
            return [module(x) for module in self._modules]
        return self.merged(x, routing)

    def merge(self) -> None:
        """Stacks the modules' weights into one matrix, unless something needs them separate."""
        is_hooked = any(has_forward_hooks(module) for module in self._modules)
        are_all_targets = all(name in self._model.linears for name in self._names)
        has_bias = {module.bias is not None for module in self._modules}
        if is_hooked or not are_all_targets or len(has_bias) > 1:
            return
        linears = [self._model.linears[name] for name in self._names]
        if not can_concatenate([linear.weight for linear in linears]):
            return
        output_sizes = [module.out_features for module in self._modules]
        weight = self._stack("weight", output_sizes)
        bias = self._stack("bias", output_sizes) if True in has_bias else None
        self.merged = LoRALinear(self._names, weight, bias, output_sizes)

    def _stack(self, attribute: str, output_sizes: list[int]) -> Any:
        """Concatenates a parameter of the modules. Each keeps a view, so nothing is held twice."""
        linears = [self._model.linears[name] for name in self._names]
        stacked = concatenate([getattr(linear, attribute) for linear in linears])
        views: Sequence[BaseWeight] = stacked.split(output_sizes)
        for linear, module, view in zip(linears, self._modules, views, strict=True):
            if isinstance(view, QuantizedWeight):
                set_quantized(module, attribute, view)
            else:
                getattr(module, attribute).data = view
            setattr(linear, attribute, view)
        return stacked


class FusedModule(abc.ABC):
    """Replaces a module's `forward`. A `Routing` can still ask for the original."""

    projections: Projections | None = None

    def __init__(self, model: "TorchModel", name: str) -> None:
        self.name = name
        self.module: Any = model.modules[name]
        self.original_forward = self.module.forward
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._model.routing.fused:
            return self.forward(*args, **kwargs)
        return self.original_forward(*args, **kwargs)

    @abc.abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what the original `forward` does."""


class FusedNorm(FusedModule):
    """RMSNorm as a single operation."""

    def __init__(self, model: "TorchModel", name: str, offset: float) -> None:
        super().__init__(model, name)
        self._offset = offset
        self._eps = getattr(self.module, "variance_epsilon", None) or self.module.eps

    def forward(self, x: Tensor) -> Tensor:
        use_kernel = self._model.kernels.elementwise
        return rms_norm(x, self.module.weight, self._offset, self._eps, use_kernel)


class FusedMLP(FusedModule):
    """A SwiGLU MLP with merged gate and up projections."""

    projections: Projections

    def __init__(self, model: "TorchModel", name: str) -> None:
        super().__init__(model, name)
        self.projections = Projections(model, name, ["gate_proj", "up_proj"])
        self._down_proj = self.module.down_proj

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        routing = self._model.routing
        # A chunk would not know which of several adapters its rows have.
        if not (is_long(tokens) and routing.is_uniform):
            return self._run(tokens).view(x.shape)
        adapted = (name for _, adapter in routing.routes for name in adapter.lora)
        has_lora = any(name.startswith(f"{self.name}.") for name in adapted)
        recompute = self._model.is_recomputed(self.module)
        output = run_in_chunks(self._run, tokens, has_lora=has_lora, recompute=recompute)
        return output.view(x.shape)

    def _run(self, x: Tensor) -> Tensor:
        gate, up = self.projections(x, self._model.routing)
        output: Tensor = self._down_proj(swiglu(gate, up, self._model.kernels.elementwise))
        return output


class FusedAttention(FusedModule):
    """An attention module with merged q, k and v projections, and RoPE as a single operation."""

    projections: Projections

    def __init__(self, model: "TorchModel", name: str, options: AttentionOptions) -> None:
        """`options` are those that the original `forward` passes to the attention function."""
        super().__init__(model, name)
        self.projections = Projections(model, name, ["q_proj", "k_proj", "v_proj"])
        # Sinks are a parameter, which a full fine-tune replaces, so each call looks them up.
        self._options = options._replace(sinks=None)
        self._has_sinks = options.sinks is not None
        self._qk_norms = None
        if hasattr(self.module, "q_norm"):
            self._qk_norms = (self.module.q_norm, self.module.k_norm)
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
        head_dim = self.module.head_dim
        use_kernel = self._model.kernels.elementwise
        x = hidden_states.squeeze(0)
        q, k, v = [
            output.view(x.shape[0], -1, head_dim)
            for output in self.projections(x, self._model.routing)
        ]
        if self._qk_norms:
            q_norm, k_norm = self._qk_norms
            q = q_norm(q)
            k = k_norm(k)
        # Most families repeat the angles for the second half of a head. gpt-oss gives them once.
        cos, sin = [
            table.transpose(0, 1).narrow(2, 0, head_dim // 2) for table in position_embeddings
        ]
        q = apply_rope(q, cos, sin, use_kernel)
        k = apply_rope(k, cos, sin, use_kernel)
        options = self._options
        if self._has_sinks:
            options = options._replace(sinks=self.module.sinks)
        attention_output = planned_attention(self.module, q, k, v, options)
        return self._o_proj(attention_output.flatten(1)).unsqueeze(0), None


def why_not_fusible(model: "TorchModel") -> str | None:
    """Returns why the model's family has no fused modules, or None if it has them."""
    family = model.config.model_type
    if family in _NORM_OFFSETS:
        return None
    return f"it is a {family} model, and not one of {', '.join(_NORM_OFFSETS)}"


def fused_modules(
    model: "TorchModel", options: Mapping[nn.Module, AttentionOptions]
) -> Iterator[FusedModule]:
    """Yields a replacement for each of the model's modules that has one."""
    for name, module in model.modules.items():
        is_gated_mlp = _has_all(module, "gate_proj", "up_proj", "act_fn")
        if type(module).__name__.endswith("RMSNorm"):
            yield FusedNorm(model, name, _NORM_OFFSETS[model.config.model_type])
        elif is_gated_mlp and "SiLU" in type(module.act_fn).__name__:
            yield FusedMLP(model, name)
        elif module in options and _has_all(module, "q_proj", "k_proj", "v_proj", "o_proj"):
            yield FusedAttention(model, name, options[module])


def _has_all(module: nn.Module, *attributes: str) -> bool:
    return all(hasattr(module, attribute) for attribute in attributes)
