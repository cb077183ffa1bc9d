"""The start-up check of the fused modules. Each runs beside the module that it replaces, on that module's own input."""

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

_TOKENS = 12


@torch.no_grad()
def fuse(model: TorchModel, options: dict[nn.Module, AttentionOptions]) -> None:
    """Puts the fused modules in place if all of them pass. `options` has what each attention module asks for."""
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
    except (
        Exception
    ) as error:  # a model that is built in a way we did not expect can fail in any way
        model.why_not_fused = f"its fused modules failed their start-up check ({first_line(error)})"
        logger.warning(
            "%s runs its own SLOWER modules, because %s.", model.info.name, model.why_not_fused
        )
        return
    model.fused = candidates
    for fused in candidates:
        fused.module.forward = fused


def _check(model: TorchModel, candidates: list[FusedModule]) -> None:
    """Runs the model once, at positions near and far. It fails only at the end, since FSDP's workers must keep step."""
    tokens = np.random.default_rng(0).integers(model.info.vocab_size, size=_TOKENS)
    positions = np.geomspace(1, model.info.context_length, _TOKENS).astype(np.int64) - 1
    errors: list[Exception] = []
    for fused in candidates:
        if fused.projections and model.owns_weights:
            fused.projections.merge()
    try:
        for fused in candidates:
            fused.module.forward = functools.partial(_run_both, fused, errors)
        with model.routed(Routing()):
            model.packed_hidden(tokens, positions[None], _Recorder(), ())
    finally:
        for fused in candidates:
            fused.module.forward = fused.own_forward
    if errors:
        raise errors[0]


def _run_both(fused: FusedModule, errors: list[Exception], *args: Any, **kwargs: Any) -> Any:
    is_attention = isinstance(fused, FusedAttention)
    own_kwargs, our_kwargs = (
        {**kwargs, "planned_attention": _Recorder()} if is_attention else kwargs for _ in range(2)
    )
    expected = fused.own_forward(*args, **own_kwargs)
    try:
        actual = fused.forward(*args, **our_kwargs)
        pairs = [(actual, expected)]
        if is_attention:
            seen = (each["planned_attention"].seen for each in (our_kwargs, own_kwargs))
            pairs = [(actual[0], expected[0]), *zip(*seen, strict=True)]
        for ours, own in pairs:
            check_rows_close(f"results at {fused.name}", ours, own)
    except Exception as error:
        errors.append(error)
    return expected


class _Recorder:
    """An `Attention` in which each token sees only itself. A softmax would magnify the rounding of q and k."""

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.seen = q, k, v
        return v[:, :, None].expand(-1, -1, q.shape[1] // v.shape[1], -1).flatten(1, 2)
