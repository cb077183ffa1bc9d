"""The language-model head, which turns hidden states into logits and log-probabilities.

Training never holds all the logits at once. It goes through the vocabulary in *tiles*, each of them
the logits of a range of tokens, and keeps for the backward pass only the tiles that fit a budget.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.device import upload
from tinsmith.backends.torch.internals import onednn_linear
from tinsmith.backends.torch.lora.adapter import Adapter, LoRAFactors, Routing, WeightCopy
from tinsmith.backends.torch.lora.linear import AUTOGRAD_ANCHOR, LoRALinear, merge_lora_
from tinsmith.backends.torch.lora.parameters import ParameterSwapper
from tinsmith.backends.torch.matmul import add_linear, add_outer, linear, linear_fp32, pack
from tinsmith.core.training import Array

_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**27}  # The number of logits in a tile, by device type.


class VocabShard(NamedTuple):
    """Describes a head that holds only some of the vocabulary, under tensor parallelism.

    The gradients that such a head computes are only the terms of its own tokens.
    """

    first_token: int
    all_gather: Callable[[Tensor], Tensor]  # Takes [n] on each shard, and returns [n, shards].


class LMHead(LoRALinear):
    """The output layer, with its LoRA. Logits are in fp32, whatever the dtype of the model."""

    weight: Tensor  # It is never in 4 bits.

    def __init__(
        self,
        name: str,
        module: nn.Linear,
        parameters: ParameterSwapper,
        config: Any,
        shard: VocabShard | None = None,
    ) -> None:
        bias = None if module.bias is None else module.bias.data
        super().__init__([name], module.weight.data, bias)
        self._shard = shard
        self.weight_name = parameters.name_of(module.weight)
        self.bias_name = "" if module.bias is None else parameters.name_of(module.bias)
        self._softcap: float | None = getattr(config, "final_logit_softcapping", None)
        multiplier = getattr(config, "logit_scale", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        self._logit_scale: float = multiplier / divisor

    def logits(self, hidden: Tensor, routing: Routing) -> Tensor:
        """Returns [rows, vocab_size] logits with no gradient. It is meant for a few rows."""
        if routing.parameters:
            weight = routing.parameters[self.weight_name]
            logits = linear_fp32(hidden, weight, routing.parameters.get(self.bias_name))
        elif self._packed is None or routing.copy is WeightCopy.ORIGINAL:
            logits = linear_fp32(hidden, self.weight, self.bias)
        else:
            bias = None if self.bias is None else self.bias.float()
            logits = onednn_linear(hidden.float(), self._packed, bias)
        if self._packed is None or routing.copy is not WeightCopy.PACKED_WITH_ADAPTER:
            self.add_adapters(hidden, [logits], routing)
        return _scale_and_softcap_(logits, self._logit_scale, self._softcap)

    def pack(self, adapter: Adapter | None) -> None:
        """Packs the weight in fp32, because a CPU has no product of bf16 that gives fp32."""
        self._packed = None
        weight = self.weight.to(torch.float32, copy=True)
        self._packed = pack(merge_lora_(weight, self.output_sizes, self.factors_in(adapter)))

    def logprobs(
        self,
        hidden: Tensor,
        adapter: Adapter,
        rows: Array,
        targets: Array,
        with_entropy: bool = False,
        gradient_mask: Array | None = None,
        kept_bytes: float = 0,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the log-probability of each `targets[i]` at `hidden[rows[i]]`, and the entropy.

        Both are in fp32 and under autograd. `gradient_mask` says which targets may get a gradient,
        if that is known in advance. Up to `kept_bytes` of logits are kept for the backward pass,
        which computes the rest again.
        """
        head = _HeadWeights(
            weight=adapter.parameters.get(self.weight_name, self.weight),
            bias=adapter.parameters.get(self.bias_name, self.bias),
            lora=adapter.lora.get(self.names[0]),
            logit_scale=self._logit_scale,
            softcap=self._softcap,
            shard=self._shard,
        )
        if self._shard:
            targets = targets - self._shard.first_token
        request = _Request(rows, targets, with_entropy, gradient_mask, kept_bytes)
        anchor = AUTOGRAD_ANCHOR if head.lora else None
        logprobs, entropy = _TiledLogprobs.apply(
            hidden, head.weight, head.bias, anchor, head, request
        )
        return logprobs, entropy


class _HeadWeights(NamedTuple):
    """The head of one trained model."""

    weight: Tensor
    bias: Tensor | None
    lora: LoRAFactors | None
    logit_scale: float
    softcap: float | None
    shard: VocabShard | None

    def tile_logits(self, hidden: Tensor, low_rank: Tensor | None, columns: slice) -> Tensor:
        """Returns the fp32 logits of a range of tokens. `low_rank` is the output of LoRA's A."""
        bias = None if self.bias is None else self.bias[columns]
        logits = linear_fp32(hidden, self.weight[columns], bias)
        if self.lora and low_rank is not None:
            add_linear(logits, low_rank, self.lora.b[columns], self.lora.scale)
        return _scale_and_softcap_(logits, self.logit_scale, self.softcap)


class _Request(NamedTuple):
    """The arguments of `LMHead.logprobs` that stay on the host, to be read with no GPU sync."""

    rows: Array
    targets: Array
    with_entropy: bool
    gradient_mask: Array | None
    kept_bytes: float


class _Tile(NamedTuple):
    """A range of the vocabulary, and the targets that fall in it."""

    columns: slice
    target_indices: Tensor  # Which of the request's targets they are.
    target_offsets: Tensor  # Where each is in the tile's flattened [rows, columns] logits.


def _scale_and_softcap_(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    if scale != 1:
        logits.mul_(scale)
    if softcap:
        logits.div_(softcap).tanh_().mul_(softcap)
    return logits


def _tiles(
    vocab_size: int, tile_size: int, rows: Array, targets: Array, device: torch.device
) -> Iterator[_Tile]:
    """Yields the tiles of the vocabulary. A target that falls in none is another shard's."""
    starts = range(0, vocab_size, tile_size)
    order = np.argsort(targets, kind="stable")
    bounds = np.searchsorted(targets[order], [*starts, vocab_size]).tolist()
    tile_widths = np.minimum(tile_size, vocab_size - targets // tile_size * tile_size)
    offsets = rows * tile_widths + targets % tile_size
    indices_and_offsets = upload(np.stack([order, offsets[order]]), device)
    by_tile = indices_and_offsets.tensor_split(bounds, 1)[1:-1]
    for start, tile_targets in zip(starts, by_tile, strict=True):
        yield _Tile(slice(start, start + tile_size), tile_targets[0], tile_targets[1])


def _combine(logsumexps: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Combines [rows, parts] statistics of parts of the vocabulary into those of the whole.

    The whole entropy is that of the choice of a part, plus the expected entropy within the part.
    """
    if entropies is not None:
        part_probabilities = logsumexps.softmax(1)
        entropies = (torch.special.entr(part_probabilities) + part_probabilities * entropies).sum(1)
    return logsumexps.logsumexp(1), entropies


class _TiledLogprobs(torch.autograd.Function):
    """Computes log-probabilities and entropies, and their gradients, a tile at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        """Finds each tile's log-sum-exp and target logits, and then combines the tiles."""
        _weight, _bias, _anchor, head, request = inputs
        device = hidden.device
        tile_size = max(_TILE_LOGITS[device.type] // len(hidden) // 256, 1) * 256
        target_logits = torch.zeros(len(request.targets), dtype=torch.float32, device=device)
        low_rank = hidden @ head.lora.a.T if head.lora else None
        tile_logsumexps = []
        tile_entropies = []
        kept_tiles: list[Tensor] = []
        # A kept tile holds exponentials, but these two gradients need the logits themselves.
        backward_needs_logits = request.with_entropy or head.softcap
        bytes_left = 0 if backward_needs_logits else request.kept_bytes
        for tile in _tiles(len(head.weight), tile_size, request.rows, request.targets, device):
            logits = head.tile_logits(hidden, low_rank, tile.columns)
            logits_at_targets = logits.view(-1).index_select(0, tile.target_offsets)
            target_logits.index_copy_(0, tile.target_indices, logits_at_targets)
            row_max = logits.amax(1, keepdim=True)
            exps = logits.sub_(row_max).exp_()
            bytes_left -= exps.nbytes
            if bytes_left >= 0:
                kept_tiles += [exps, row_max]
            row_sum = exps.sum(1, keepdim=True)
            tile_logsumexps.append(row_sum.log().add_(row_max))
            if request.with_entropy:
                tile_entropies.append(torch.special.entr(exps.div_(row_sum), out=exps).sum(1))

        entropies = torch.stack(tile_entropies, 1) if tile_entropies else None
        logsumexp, entropy = _combine(torch.cat(tile_logsumexps, 1), entropies)
        if head.shard:
            target_logits = head.shard.all_gather(target_logits).sum(1)
            logsumexps = head.shard.all_gather(logsumexp)
            entropies = None if entropy is None else head.shard.all_gather(entropy)
            logsumexp, entropy = _combine(logsumexps, entropies)
        ctx.head = head
        ctx.request = request
        ctx.tile_size = tile_size
        ctx.save_for_backward(hidden, low_rank, logsumexp, entropy, *kept_tiles)
        rows = upload(request.rows, device)
        return target_logits - logsumexp[rows], None if entropy is None else entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        """Forms each tile's logit gradient, and at once multiplies it into the other gradients."""
        head = ctx.head
        lora = head.lora
        device = grad.device
        all_hidden, low_rank, logsumexp, entropy, *kept_tiles = ctx.saved_tensors

        # Only the targets that have a gradient are "active". That leaves out a prompt's rows.
        target_ids = _active_targets(ctx.request, grad, grad_entropy)
        row_ids, target_row_ids = np.unique(ctx.request.rows[target_ids], return_inverse=True)
        active_targets = upload(target_ids, device)
        active_rows = upload(row_ids, device)
        target_rows = upload(target_row_ids, device)  # These index the active rows.
        hidden = all_hidden[active_rows]
        logsumexp = logsumexp[active_rows, None]
        low_rank = None if low_rank is None else low_rank[active_rows]

        def sum_by_row(values: Tensor) -> Tensor:
            return values.new_zeros(len(active_rows)).index_add_(0, target_rows, values)[:, None]

        # The logits' gradient is `softmax * (softmax_coef + entropy_coef * log_softmax)`, plus
        # `grad` at the targets. That of the entropy H alone is `-softmax * (log_softmax + H)`.
        grad = grad[active_targets] * head.logit_scale
        softmax_coef = sum_by_row(-grad)
        entropy_coef = None
        if grad_entropy is not None:
            entropy_coef = sum_by_row(-grad_entropy[active_targets] * head.logit_scale)
            softmax_coef += entropy_coef * entropy[active_rows, None]

        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(head.weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(head.bias) if ctx.needs_input_grad[2] else None
        lora_rank = len(lora.a) if lora else 0
        grad_low_rank = hidden.new_zeros(len(hidden), lora_rank, dtype=torch.float32)
        targets = ctx.request.targets[target_ids]
        for tile in _tiles(len(head.weight), ctx.tile_size, target_row_ids, targets, device):
            softcap_derivative = None
            if kept_tiles:
                exps, row_max, *kept_tiles = kept_tiles
                row_coef = row_max[active_rows].sub_(logsumexp).exp_().mul_(softmax_coef)
                if len(active_rows) != len(exps):
                    exps = exps.index_select(0, active_rows)
                grad_logits = exps.mul_(row_coef)  # A kept tile is needed only once.
            else:
                logits = head.tile_logits(hidden, low_rank, tile.columns)
                if head.softcap:
                    softcap_derivative = 1 - (logits / head.softcap) ** 2
                log_softmax = logits.sub_(logsumexp)
                coef = softmax_coef
                if entropy_coef is not None:
                    coef = torch.addcmul(softmax_coef, entropy_coef, log_softmax)
                grad_logits = log_softmax.exp_().mul_(coef)
                del log_softmax  # Otherwise this tile would live on beside the next one.
            grad_logits.view(-1).index_add_(0, tile.target_offsets, grad[tile.target_indices])
            if softcap_derivative is not None:
                grad_logits.mul_(softcap_derivative)
            grad_logits = grad_logits.to(hidden.dtype)

            if ctx.needs_input_grad[0]:
                grad_hidden += linear(grad_logits, head.weight[tile.columns].T)
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[tile.columns])
            if grad_bias is not None:
                grad_bias[tile.columns] = grad_logits.sum(0)
            if low_rank is not None:
                add_outer(lora.b_gradient[tile.columns], grad_logits, low_rank, lora.scale)
                grad_low_rank += linear(grad_logits, lora.b[tile.columns].T)

        if lora:
            add_outer(lora.a_gradient, grad_low_rank.to(hidden.dtype), hidden, lora.scale)
            add_linear(grad_hidden, grad_low_rank, lora.a.T.float(), lora.scale)
        grad_all_hidden = torch.zeros_like(all_hidden)
        grad_all_hidden.index_copy_(0, active_rows, grad_hidden.to(hidden.dtype))
        return grad_all_hidden, grad_weight, grad_bias, None, None, None


def _active_targets(request: _Request, grad: Tensor, grad_entropy: Tensor | None) -> Array:
    """Returns the indices of the targets that may have a gradient, and always at least one.

    A worker that has no gradient must still produce its zeros, for the collectives that follow.
    """
    mask = request.gradient_mask
    if mask is None:
        has_grad = grad if grad_entropy is None else grad.logical_or(grad_entropy)
        mask = has_grad.cpu().numpy()
    return np.flatnonzero(mask if mask.any() else [True])
