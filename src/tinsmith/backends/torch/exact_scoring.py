"""Scores a text in fp32 with a model of any dtype, and with a checkpoint that is not merged in.

Only one layer at a time is in fp32. Two scores therefore differ by the models' weights alone, and
not by the rounding of 16-bit arithmetic, which would hide that.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.lora.targets import is_expert_stack
from tinsmith.backends.torch.model import language_model, language_modules
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec, lora_modules
from tinsmith.formats.peft_layout import LORA_A, LORA_B

TensorLoaders: TypeAlias = Mapping[str, Callable[[], Array]]
# For each parameter that training changed, a function from its fp32 value to the trained one.
_Updates: TypeAlias = dict[Tensor, Callable[[Tensor], Tensor]]


def score(model: Any, tokens: Sequence[int], spec: ModelSpec, tensors: TensorLoaders) -> Array:
    """Returns the log-probability of each token but the first. The model is left unchanged.

    `tensors` are a checkpoint's. With none, the model is scored as it is.
    """
    modules, head = language_modules(model)
    with contextlib.ExitStack() as hooks, torch.no_grad():
        if spec.is_lora:
            updates = _attach_adapter(modules, spec.scale, tensors, hooks)
        else:
            parameters = ParameterSwapper(modules).originals
            updates = {parameters[name]: _replacement(load) for name, load in tensors.items()}
        for layer in [*_layers(language_model(model)), head]:
            hooks.enter_context(_running_in_float32(layer, updates))
        ids = torch.tensor([tokens])
        logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
        logprobs: Array = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()
    return logprobs


def _layers(decoder: nn.Module) -> Iterator[nn.Module]:
    for child in decoder.children():
        yield from child if isinstance(child, nn.ModuleList) else [child]


@contextlib.contextmanager
def _running_in_float32(layer: nn.Module, updates: _Updates) -> Iterator[None]:
    """Gives a layer's parameters their trained fp32 values for the length of each call."""
    originals = {parameter: parameter.data for parameter in layer.parameters()}

    def widen(*_: object) -> None:
        for parameter, original in originals.items():
            value = original.float()
            parameter.data = updates[parameter](value) if parameter in updates else value

    def restore(*_: object) -> None:
        for parameter, original in originals.items():
            parameter.data = original

    with layer.register_forward_pre_hook(widen), layer.register_forward_hook(restore):
        try:
            yield
        finally:
            restore()


def _attach_adapter(
    modules: Mapping[str, Any], scale: float, tensors: TensorLoaders, hooks: contextlib.ExitStack
) -> _Updates:
    """Adds an adapter's output to that of each linear layer, and returns the experts' updates."""
    updates: _Updates = {}
    for name in lora_modules(tensors):
        factors = _Factors(tensors[name + LORA_A], tensors[name + LORA_B], scale)
        parent_name, _, attribute = name.rpartition(".")
        parent = modules.get(parent_name)
        if parent is not None and is_expert_stack(parent):
            factors.is_transposed = parent.is_transposed
            updates[getattr(parent, attribute)] = factors.add_to_weight
        else:
            hooks.enter_context(modules[name].register_forward_hook(factors.add_to_output))
    return updates


class _Factors:
    """One layer's LoRA factors, which are read only while they are in use."""

    def __init__(self, a: Callable[[], Array], b: Callable[[], Array], scale: float) -> None:
        self._a = a
        self._b = b
        self._scale = scale
        self.is_transposed = False

    def add_to_output(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        low_rank = inputs[0] @ torch.from_numpy(self._a()).T
        return output + self._scale * low_rank @ torch.from_numpy(self._b()).T

    def add_to_weight(self, weight: Tensor) -> Tensor:
        update = torch.from_numpy(self._b()) @ torch.from_numpy(self._a())  # [experts, out, in]
        return weight.add(update.mT if self.is_transposed else update, alpha=self._scale)


def _replacement(load: Callable[[], Array]) -> Callable[[Tensor], Tensor]:
    return lambda _: torch.from_numpy(load())
