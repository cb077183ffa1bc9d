"""The start-up check of CUDA graphs: a replay must give what its step gives when it runs operation by operation."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.inference.cuda_graphs import DecodeGraphs, Forward, RecordingError
from tinsmith.backends.torch.inference.paged_runner import PagedRunner
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.kernels import check_rows_close, first_line
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.training import Array
from tinsmith.core.weights import BASE_VERSION, ModelSpec, Weights
from tinsmith.formats.parameter_layout import ParameterLayout

if TYPE_CHECKING:
    from tinsmith.backends.torch.inference.sampler import TorchSampler

_PROMPT_TOKENS, _SAMPLED_TOKENS = 70, 7
_STEPS_BEFORE_LENDING = 4


def why_no_graphs(model: TorchModel) -> str | None:
    """Returns what rules graphs out, before any is tried."""
    if model.device.type != "cuda":
        return f"it is on {model.device}, and not on a CUDA device"
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return (
            f"its rope_type is {rope['rope_type']}, "
            "which reads each step's positions back from the device"
        )
    why_not = model.kernels.why_not
    return why_not("paged_attention") or why_not("grouped_matmul") or why_not("sampling")


def check_graphs(sampler: "TorchSampler", model: TorchModel) -> str | None:
    """Turns the sampler's graphs on if they pass, and otherwise returns why not. It leaves nothing in the cache."""
    runner = sampler.paged
    assert runner is not None
    requests = [(None, 1), (_random_adapter(model), 2)]
    try:
        runner.graphs = _CheckedGraphs(model.device)
        _sample(sampler, runner, model, requests)
        runner.graphs = DecodeGraphs(model.device)
    except Exception as error:  # recording can fail in any way
        reason = f"its graphs failed the start-up check ({first_line(error)})"
        runner.drop_graphs_for_good(reason)
        return reason
    finally:
        for request_id, (weights, _) in enumerate(requests):
            sampler.cancel(request_id)
            runner.cache.slots.forget(weights.version if weights else BASE_VERSION)
        model.memory_pool.rebalance()
    return None


class _CheckedGraphs(DecodeGraphs):
    def run(
        self,
        weights: object,
        arrays: Sequence[Array],
        forward: Forward,
        amend: Callable[[Sequence[Tensor]], None],
    ) -> tuple[Tensor, ...]:
        try:
            replayed = [output.clone() for output in super().run(weights, arrays, forward, amend)]
        except RecordingError as error:  # which the sampler would carry on from
            raise UserError(str(error)) from error
        inputs = [torch.tensor(array, device=self._device) for array in arrays]
        amend(inputs)
        hidden, tokens, logprobs = forward(inputs)
        check_rows_close("hidden states", replayed[0], hidden)
        if not torch.equal(replayed[1], tokens):
            raise UserError("its tokens differ")
        check_rows_close(
            "log-probabilities", replayed[2][:, None], logprobs[:, None], torch.bfloat16
        )
        return tuple(replayed)


def _sample(
    sampler: "TorchSampler",
    runner: PagedRunner,
    model: TorchModel,
    requests: list[tuple[Weights | None, int]],
) -> None:
    """Decodes with and without an adapter, and lends memory half way."""
    length = max(
        min(
            _PROMPT_TOKENS, min(model.info.context_length, sampler.capacity // 4) - _SAMPLED_TOKENS
        ),
        1,
    )
    prompt = np.random.default_rng(0).integers(model.info.vocab_size, size=length)
    params = SamplingParams(_SAMPLED_TOKENS, seed=0, stop_at_eos=False)
    for request_id, (weights, count) in enumerate(requests):
        sampler.add(request_id, weights, SampleRequest(prompt, params, count))
    steps = finished = 0
    abandoned: list[Tensor] = []
    while finished < len(requests):
        if steps == _STEPS_BEFORE_LENDING:
            # One layer's old tensors are spoilt and kept, so that a graph which still reads them is found out.
            abandoned += next(iter(runner.cache.layers.values()))
            sampler.limit_slots(runner.cache.slots.capacity - 1)
            sampler.limit_slots(sampler.capacity)
            with torch.inference_mode():
                for tensor in abandoned:
                    tensor.fill_(torch.nan)
        for outcome in sampler.step().values():
            if isinstance(outcome, Exception):
                raise outcome
            finished += 1
        steps += 1


def _random_adapter(model: TorchModel) -> Weights:
    """Returns a small one, on a few layers and the head."""
    names = [target.name for target in model.targets if not target.stack]
    layout = ParameterLayout(ModelSpec(4, modules=(*names[:4], names[-1])), model.metadata)
    values = np.random.default_rng(0).normal(0, 0.02, layout.size).astype(np.float32)
    return Weights(layout.spec, layout.arrays(values))
