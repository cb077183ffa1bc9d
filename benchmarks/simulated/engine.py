"""The real backend and sampler on a simulated device, at the size of a real model."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.models import Setup
from benchmarks.sides.direct import datum
from benchmarks.simulated.device import Counts, SimulatedDevice
from benchmarks.simulated.loading import load_sizes
from benchmarks.simulated.runtime import LaunchListener, simulating
from benchmarks.workloads import RANK, Example
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check import cuda_graphs, kernels
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.sampling import SampleRequest, SampleResult, SamplingParams
from tinsmith.core.training import AdamParams, ForwardBackwardResult, LossSpec
from tinsmith.core.weights import ModelSpec, Weights
from tinsmith.formats.parameter_layout import ParameterLayout

# The bytes that are free on each kind of card, once CUDA's context and libraries have taken 1 GiB.
CARD_16_GB = 15.0e9  # With error correction on, such a card has 15 GiB,
CARD_48_GB = 47.2e9  # and such a one has 45 GiB.
CARD_24_GB = 24.7e9
CARD_80_GB = 84.4e9

_LORA = ModelSpec(RANK)
_DEFAULT_SETTINGS = TorchSettings()


class SimulatedEngine(NamedTuple):
    """A model on the simulated device, with its backend and its sampler."""

    device: SimulatedDevice
    model: TorchModel
    backend: TorchBackend
    sampler: TorchSampler
    loading_peak: int  # The most bytes that loading and checking the model took.

    def weights(self, rank: int = RANK) -> Weights:
        """Returns a new version of an adapter, or with rank 0 of all the weights."""
        layout = ParameterLayout(ModelSpec(rank), self.model.metadata)
        return Weights(layout.spec, layout.arrays(np.zeros(layout.size, np.float32)))

    def add(
        self,
        request_id: int,
        weights: Weights,
        prompt: Sequence[int],
        samples: int,
        max_tokens: int,
    ) -> None:
        """Adds a request to the sampler, whose samples all run to `max_tokens`."""
        params = SamplingParams(max_tokens, stop_at_eos=False)
        self.sampler.add(request_id, weights, SampleRequest(np.array(prompt), params, samples))

    def step(self) -> Mapping[int, SampleResult | Exception]:
        """Runs a step of the sampler, and raises the error of any request that failed."""
        outcomes = self.sampler.step()
        for outcome in outcomes.values():
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def train(self, examples: Sequence[Example]) -> tuple[ForwardBackwardResult, Counts]:
        """Runs `forward_backward` and an optimizer step. The counts cover only the first."""
        counts = self.device.reset()
        micro_batches = self.backend.forward_backward(
            "", list(map(datum, examples)), LossSpec("cross_entropy"), backward=True
        )
        try:
            while True:
                next(micro_batches)
        except StopIteration as stop:
            self.device.counts = Counts()
            self.backend.step("", AdamParams())
            return stop.value, counts


def _do_nothing(*_: Any) -> None:
    """Stands in for a check. A `Mock` would keep its arguments, and so the device's memory."""


@contextlib.contextmanager
def _skipping_checks() -> Iterator[None]:
    with (
        mock.patch.object(kernels.KernelChecks, "_check", return_value=None),
        mock.patch.object(cuda_graphs, "_run_requests", _do_nothing),
    ):
        yield


@contextlib.contextmanager
def simulated_engine(
    name: str,
    card_bytes: float,
    *,
    on_launch: LaunchListener | None = None,
    dtype: torch.dtype = torch.bfloat16,
    quantization: str | None = None,
    spec: ModelSpec = _LORA,
    settings: TorchSettings = _DEFAULT_SETTINGS,
    runs_checks: bool = False,
    **config: Any,
) -> Iterator[SimulatedEngine]:
    """Yields an engine that trains one model. `config` overrides the base model's.

    The start-up checks have no values to compare. With `runs_checks`, those of the kernels and the
    graphs run all the same, so that their memory is counted.
    """
    model_config = Setup(name, "cuda").config(**config)
    # The model's module must be imported while `torch.cuda` is still the real one.
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)]
    with (
        contextlib.nullcontext() if runs_checks else _skipping_checks(),
        mock.patch("tinsmith.backends.torch.self_check.model._check_close", _do_nothing),
        # Initialising an adapter's values would only take time.
        mock.patch.object(
            ParameterLayout, "initial", lambda layout, _: np.zeros(layout.size, np.float32)
        ),
        simulating(card_bytes, has_values=False, on_launch=on_launch) as device,
    ):
        base = load_sizes(name, model_config, dtype, quantization)
        loading_peak = device.peak_bytes
        engine = SimulatedEngine(
            device,
            base,
            TorchBackend(base, settings),
            TorchSampler(base, settings, None),
            loading_peak,
        )
        engine.backend.create("", spec)
        yield engine
