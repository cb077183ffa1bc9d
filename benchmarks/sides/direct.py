"""Our side in process, for a machine that lacks the server's libraries."""

import asyncio

import numpy as np

from benchmarks.measure.memory import own_peak
from benchmarks.models import Setup
from benchmarks.workloads import LEARNING_RATE, RANK, Example, Rollout, SampleCall
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.loading import load_model, wrap_model
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.engine.engine import Engine


def datum(example: Example) -> Datum:
    inputs = {
        "target_tokens": np.array(example.tokens[1:]),
        "weights": np.array(example.weights(), np.float32),
    }
    return Datum(np.array(example.tokens[:-1]), inputs)


def load_base(setup: Setup) -> TorchModel:
    """Loads and checks the model. One that is to be quantised must have files."""
    if setup.quantization:
        return load_model(setup.model, setup.device, setup.dtype, quantization=setup.quantization)
    return wrap_model(setup.load(), setup.model)


class Direct:
    def __init__(self, setup: Setup) -> None:
        settings = TorchSettings.from_mapping(setup.settings)
        model = load_base(setup)
        self._engine = Engine(TorchBackend(model, settings), TorchSampler(model, settings, None))
        self._tenants: set[int] = set()

    async def train(self, tenant: int, examples: list[Example]) -> float:
        model_id = await self._model(tenant)
        data = list(map(datum, examples))
        passed = self._engine.forward_backward(
            model_id, data, LossSpec("cross_entropy"), backward=True
        )
        result, _ = await asyncio.gather(
            passed, self._engine.optim_step(model_id, AdamParams(LEARNING_RATE))
        )
        return result.metrics["loss:sum"]

    async def sample(self, tenant: int, work: Rollout) -> list[list[int]]:
        return await (await self.sampler(tenant))(work)

    async def sampler(self, tenant: int) -> SampleCall:
        weights = await self._engine.publish(await self._model(tenant))

        async def sample(work: Rollout) -> list[list[int]]:
            params = SamplingParams(work.max_tokens, stop_at_eos=False)
            requests = [
                SampleRequest(np.array(prompt), params, work.samples) for prompt in work.prompts
            ]
            results = await asyncio.gather(
                *(self._engine.sample(weights, request) for request in requests)
            )
            return [sample.tokens.tolist() for result in results for sample in result.samples]

        return sample

    def peak(self) -> int:
        return own_peak()

    def close(self) -> int:
        self._engine.close()
        return own_peak()

    async def _model(self, tenant: int) -> str:
        if tenant not in self._tenants:
            await self._engine.create_model(str(tenant), ModelSpec(RANK, train_unembed=False))
            self._tenants.add(tenant)
        return str(tenant)
