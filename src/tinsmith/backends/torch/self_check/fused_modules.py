"""Checks each fused module against the module that it replaces, on that module's real input."""

import functools
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention.interface import AttentionOptions
from tinsmith.backends.torch.fused.modules import (
    FusedAttention,
    FusedModule,
    fused_modules,
    why_not_fusible,
)
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.kernels import check_rows_close, first_line

logger = logging.getLogger(__name__)

_NUM_TOKENS = 12


@torch.no_grad()
def fuse(model: TorchModel, options: dict[nn.Module, AttentionOptions]) -> None:
    """Installs the fused modules if all of them pass, and otherwise sets `model.why_not_fused`.

    `options` has what each attention module passes to the attention function.
    """
    model.why_not_fused = why_not_fusible(model)
    if model.why_not_fused:
        logger.info(
            "%s runs its own modules and not fused ones, because %s.",
            model.info.name,
            model.why_not_fused,
        )
        return
    try:
        candidates = list(fused_modules(model, options))
        _check(model, candidates)
    except Exception as error:  # A model with an unexpected structure can fail in any way.
        model.why_not_fused = f"its fused modules failed their start-up check ({first_line(error)})"
        logger.warning(
            "%s runs its own SLOWER modules, because %s.", model.info.name, model.why_not_fused
        )
        return
    model.fused = candidates
    for fused in candidates:
        fused.module.forward = fused


def _check(model: TorchModel, candidates: list[FusedModule]) -> None:
    """Runs the model once, at positions from the first to the last, and raises the first mismatch.

    It raises only after the whole pass, because FSDP's workers must make the same collective calls.
    """
    tokens = np.random.default_rng(0).integers(model.info.vocab_size, size=_NUM_TOKENS)
    positions = np.geomspace(1, model.info.context_length, _NUM_TOKENS).astype(np.int64) - 1
    errors: list[Exception] = []
    for fused in candidates:
        if fused.projections and model.owns_weights:
            fused.projections.merge()
    try:
        for fused in candidates:
            fused.module.forward = functools.partial(_run_both, fused, errors)
        with model.use_routing(Routing()):
            model.forward_packed(tokens, positions[None], _RecordingAttention(), ())
    finally:
        for fused in candidates:
            fused.module.forward = fused.original_forward
    if errors:
        raise errors[0]


def _run_both(fused: FusedModule, errors: list[Exception], *args: Any, **kwargs: Any) -> Any:
    """Returns the original module's output, and adds to `errors` if the fused module's differs."""
    is_attention = isinstance(fused, FusedAttention)
    original_attention = _RecordingAttention()
    fused_attention = _RecordingAttention()
    if is_attention:
        kwargs["planned_attention"] = original_attention
    expected = fused.original_forward(*args, **kwargs)
    try:
        if is_attention:
            kwargs["planned_attention"] = fused_attention
        actual = fused.forward(*args, **kwargs)
        pairs = [(actual, expected)]
        if is_attention:
            qkv_pairs = zip(fused_attention.qkv, original_attention.qkv, strict=True)
            pairs = [(actual[0], expected[0]), *qkv_pairs]
        for fused_tensor, original_tensor in pairs:
            check_rows_close(f"results at {fused.name}", fused_tensor, original_tensor)
    except Exception as error:
        errors.append(error)
    return expected


class _RecordingAttention:
    """An `Attention` that records q, k and v, and in which each token sees only itself.

    A real softmax would magnify the rounding of q and k.
    """

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.qkv = (q, k, v)
        group_size = q.shape[1] // v.shape[1]
        return v[:, :, None].expand(-1, -1, group_size, -1).flatten(1, 2)
