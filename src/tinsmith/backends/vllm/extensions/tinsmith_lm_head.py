"""An extension for `vllm serve --worker-extension-cls` that allows LoRA on more output heads.

vLLM's LoRA layer for the head is generic, but is used only where a model's class lists `lm_head` in
its `embedding_modules`. Llama and Qwen3 do, and Qwen2 does not. This module is the only one that
uses vLLM's internals, and `tests/backends/vllm/test_managed.py` runs it on the real vLLM.
"""

from typing import Any

from torch import nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

# vLLM's LoRA layer for the head refuses a larger vocabulary, and the server would not start.
_MAX_VOCAB_SIZE = 258048

_original_load_lora_model = LoRAModelRunnerMixin.load_lora_model


class LmHeadLoRA:
    """An empty extension, which makes each worker import this module before it loads the model.

    An extension may not override a method, so the module patches `load_lora_model` instead.
    """


def _load_lora_model(runner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds `lm_head` to the model's `embedding_modules` where that is safe, and then loads LoRA."""
    owners = [module for module in model.modules() if "lm_head" in dict(module.named_children())]
    if owners and all(map(_has_adaptable_head, owners)):
        embedding_modules = getattr(model, "embedding_modules", {})
        model.embedding_modules = {**embedding_modules, "lm_head": "output_embeddings"}
    return _original_load_lora_model(runner, model, *args, **kwargs)


def _has_adaptable_head(owner: nn.Module) -> bool:
    head = owner.lm_head
    # Every pipeline stage reads the whole adapter, and must accept all its names.
    if isinstance(head, PPMissingLayer):
        return True
    processor: Any = getattr(owner, "logits_processor", None)
    # A subclass may read attributes that vLLM's LoRA wrapper does not pass on.
    is_plain = type(processor) is LogitsProcessor
    if not isinstance(head, ParallelLMHead) or not is_plain:
        return False
    is_packed = not hasattr(head, "weight")  # as some quantised heads are
    return (
        not is_packed and not processor.logits_as_input and processor.vocab_size <= _MAX_VOCAB_SIZE
    )


LoRAModelRunnerMixin.load_lora_model = _load_lora_model
