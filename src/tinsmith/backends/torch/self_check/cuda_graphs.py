"""Checks that replaying a CUDA graph gives the results of running its step eagerly."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.inference.cuda_graphs import (
    CaptureError,
    DecodeGraphs,
    Forward,
    StepOutput,
)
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

_PROMPT_TOKENS = 70
_SAMPLED_TOKENS = 7
_STEPS_BEFORE_RESIZE = 4


def why_no_graphs(model: TorchModel) -> str | None:
    """Returns what rules CUDA graphs out before any is tried, or None."""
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
    """Turns the sampler's graphs on if they pass, and otherwise returns why they failed.

    The check leaves nothing in the KV cache.
    """
    runner = sampler.paged
    assert runner is not None
    requests = [(None, 1), (_random_adapter(model), 2)]  # The weights, and the number of samples.
    try:
        runner.graphs = _CheckedGraphs(model.device)
        _run_requests(sampler, runner, model, requests)
        runner.graphs = DecodeGraphs(model.device)
    except Exception as error:  # A capture can fail in any way.
        reason = f"its graphs failed the start-up check ({first_line(error)})"
        runner.disable_graphs(reason)
        return reason
    finally:
        for request_id, (weights, _) in enumerate(requests):
            sampler.cancel(request_id)
            runner.cache.slots.drop_version(weights.version if weights else BASE_VERSION)
        model.memory_pool.rebalance()
    return None


class _CheckedGraphs(DecodeGraphs):
    """Runs each step both as a graph and eagerly, and raises `UserError` if the two differ."""

    def run(
        self,
        weights_owner: object,
        arrays: Sequence[Array],
        forward: Forward,
        fill_inputs: Callable[[Sequence[Tensor]], None],
    ) -> StepOutput:
        try:
            replayed = super().run(weights_owner, arrays, forward, fill_inputs)
        except CaptureError as error:  # The sampler would catch this and go on without graphs.
            raise UserError(str(error)) from error
        replayed = StepOutput(*(tensor.clone() for tensor in replayed))
        inputs = [torch.tensor(array, device=self._device) for array in arrays]
        fill_inputs(inputs)
        eager = forward(inputs)
        check_rows_close("hidden states", replayed.hidden, eager.hidden)
        if not torch.equal(replayed.tokens, eager.tokens):
            raise UserError("its tokens differ")
        check_rows_close(
            "log-probabilities", replayed.logprobs[:, None], eager.logprobs[:, None], torch.bfloat16
        )
        return replayed


def _run_requests(
    sampler: "TorchSampler",
    runner: PagedRunner,
    model: TorchModel,
    requests: list[tuple[Weights | None, int]],
) -> None:
    """Samples the requests to their ends, and moves the KV cache half way through."""
    max_length = min(model.info.context_length, sampler.capacity // 4)
    prompt_length = max(min(_PROMPT_TOKENS, max_length - _SAMPLED_TOKENS), 1)
    prompt = np.random.default_rng(0).integers(model.info.vocab_size, size=prompt_length)
    params = SamplingParams(_SAMPLED_TOKENS, seed=0, stop_at_eos=False)
    for request_id, (weights, num_samples) in enumerate(requests):
        sampler.add(request_id, weights, SampleRequest(prompt, params, num_samples))
    num_steps = 0
    num_finished = 0
    stale_tensors: list[Tensor] = []
    while num_finished < len(requests):
        if num_steps == _STEPS_BEFORE_RESIZE:
            # One layer's old tensors stay alive, full of NaN, to expose a graph that reads them.
            stale_tensors += next(iter(runner.cache.layers.values()))
            sampler.limit_slots(runner.cache.slots.capacity - 1)
            sampler.limit_slots(sampler.capacity)
            with torch.inference_mode():
                for tensor in stale_tensors:
                    tensor.fill_(torch.nan)
        for outcome in sampler.step().values():
            if isinstance(outcome, Exception):
                raise outcome
            num_finished += 1
        num_steps += 1


def _random_adapter(model: TorchModel) -> Weights:
    """Returns a small random adapter, on a few layers and the head."""
    names = [target.name for target in model.targets if not target.stack]
    layout = ParameterLayout(ModelSpec(4, modules=(*names[:4], names[-1])), model.metadata)
    values = np.random.default_rng(0).normal(0, 0.02, layout.size).astype(np.float32)
    return Weights(layout.spec, layout.arrays(values))
