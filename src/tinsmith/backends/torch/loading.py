"""Loads a base model, and proves at start-up that our way of running it gives the model's own results."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from tinsmith.backends.torch.device import choose_device, choose_dtype, keep_freed_memory
from tinsmith.backends.torch.frozen import Routing
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.tree_attention import TreeAttention
from tinsmith.core.errors import UserError
from tinsmith.core.weights import BaseModelInfo, canonical_name
from tinsmith.planning.tree import plan_packs

logger = logging.getLogger(__name__)

# The error allowed in the logits, as a share of their spread.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def load_model(name: str, device: str = "auto", dtype: str = "auto", *, language_model_only: bool = False) -> BaseModel:
    """`name` is a Hub name or a folder. Neither a pickle nor a model's own code is ever run."""
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    name = canonical_name(name)
    if name.startswith(("/", ".", "~")) and not Path(name, "config.json").is_file():
        raise UserError(f"cannot load base model {name!r}: it is not a folder with a config.json")
    logger.info("Loading %s on %s in %s", name, place, str(precision).removeprefix("torch."))
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=precision, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"cannot load base model {name!r}: {error}") from error
    model, report = loaded
    if report["missing_keys"]:
        raise UserError(f"cannot load base model {name!r}: its files lack the tensor {min(report['missing_keys'])!r}")
    return adopt(model.to(place), name)


def adopt(model: PreTrainedModel, name: str) -> BaseModel:
    """Takes over a loaded model. Raises `UserError` if packing would change its results."""
    config = model.config.get_text_config()
    try:
        _check_config(config)
        vocabulary = model.get_output_embeddings().out_features
        info = BaseModelInfo(name, config.model_type, vocabulary, _context_length(config))
        # Two sequences share a prefix and one stands apart, so any layer that mixes tokens by itself is found out.
        probes = np.random.default_rng(0).integers(vocabulary, size=(3, min(12, info.context_length)))
        probes[1, :5] = probes[0, :5]
        with torch.no_grad():
            expected = model.eval()(torch.tensor(probes, device=model.device), use_cache=False).logits.float()
            base = BaseModel(model, info)
            actual, windowed = _packed_logits(base, list(probes))
        if len(base.kv_shapes) != config.num_hidden_layers:
            raise UserError("not all of its layers are plain attention")
        spread = (expected - expected.mean(-1, keepdim=True)).norm()
        if not (actual - expected).norm() <= _TOLERANCE[base.dtype] * spread:
            raise UserError("its results on packed sequences differ from its own")
    except Exception as error:  # a model that is built in a way we did not expect can fail in any way
        raise UserError(f"base model {name!r} ({config.model_type}) is not supported: {error}") from error
    # Some models apply their window only in a mask, which we never build. Within the window, that changes nothing.
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and not windowed and window < info.context_length:
        logger.warning("The context of %s is limited to its sliding window of %d tokens.", name, window)
        base.info = dataclasses.replace(info, context_length=window)
    if base.device.type == "cpu":
        keep_freed_memory()
    return base


def _check_config(config: Any) -> None:
    """Refuses what a short probe would miss."""
    if getattr(config, "final_logit_softcapping", None):
        raise UserError("it soft-caps its logits")
    if other := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        raise UserError(f"it has {min(other)} layers")
    if getattr(config, "quantization_config", None):
        raise UserError("it is quantised")


def _context_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length LongRoPE rescales a whole batch, so one sequence would change its neighbours.
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    if not getattr(config, "max_position_embeddings", None):
        raise UserError("its config has no max_position_embeddings")
    return int(config.max_position_embeddings)


def _packed_logits(base: BaseModel, probes: list[Any]) -> tuple[Tensor, bool]:
    """Also says whether any layer asked for a window."""
    windows = set()
    (pack,) = plan_packs(probes, budget=1024)
    tree = TreeAttention(pack, base.device)

    def attention(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        if layer in base.kv_shapes:
            raise UserError("it runs an attention layer more than once")
        base.kv_shapes[layer] = k.shape[1:], v.shape[1:]
        windows.add(window)
        return tree(layer, q, k, v, scale, window)

    logits = base.head.logits(base.hidden(pack.tokens, pack.positions, attention), Routing())
    return logits[base.tensor(np.stack(pack.paths)[np.argsort(pack.members)])], any(windows)
