"""Our side as a user meets it: the official SDK against `tinsmith serve`."""

import asyncio
import contextlib
import os
import resource
import tempfile
from pathlib import Path

import tinker

from benchmarks.measure.memory import peak_of, peak_resident
from benchmarks.models import Setup
from benchmarks.sides.sdk import datum
from benchmarks.sides.server import running
from benchmarks.workloads import LEARNING_RATE, RANK, Example, Rollout, SampleCall

COMPILED = (
    b"Finished XLA compilation"  # in a log under JAX_LOG_COMPILES, for a program from the cache too
)


class Served:
    def __init__(self, setup: Setup) -> None:
        os.environ.update(
            JAX_LOG_COMPILES="1", TINKER_API_KEY="tml-benchmark", TINKER_TELEMETRY="0"
        )
        with contextlib.ExitStack() as stack:
            self._log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            try:
                self._server = stack.enter_context(
                    running(setup, 0, stack.enter_context(self._log.open("ab")))
                )
            except RuntimeError as error:
                raise RuntimeError(f"{error}:\n{self._log.read_text()}") from None
            os.environ.update(TINKER_BASE_URL=self._server.url)
            self._service = tinker.ServiceClient()
            self._stack = stack.pop_all()
        self._clients: dict[int, tinker.TrainingClient] = {}

    async def train(self, tenant: int, examples: list[Example]) -> float:
        client = await self._client(tenant)
        passed = client.forward_backward(list(map(datum, examples)), "cross_entropy")
        stepped = client.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE))
        result, _ = await passed, await stepped
        return result.metrics["loss:sum"]

    async def sample(self, tenant: int, work: Rollout) -> list[list[int]]:
        return await (await self.sampler(tenant))(work)

    async def sampler(self, tenant: int) -> SampleCall:
        client = await (await self._client(tenant)).save_weights_and_get_sampling_client()

        async def sample(work: Rollout) -> list[list[int]]:
            params = tinker.SamplingParams(max_tokens=work.max_tokens, stop=[])
            calls = (
                client.sample(tinker.ModelInput.from_ints(each), work.samples, params)
                for each in work.prompts
            )
            return [
                sequence.tokens
                for response in await asyncio.gather(*calls)
                for sequence in response.sequences
            ]

        return sample

    def compilations(self) -> int:
        return self._log.read_bytes().count(COMPILED)

    def peak(self) -> int:
        return peak_of(self._server.process.pid)

    def close(self) -> int:
        """The server's peak resident memory, which says nothing of a GPU's."""
        with self._stack:
            self._service.close("success").result()
        return peak_resident(resource.RUSAGE_CHILDREN)

    async def _client(self, tenant: int) -> tinker.TrainingClient:
        if tenant not in self._clients:
            create = self._service.create_lora_training_client
            self._clients[tenant] = await create(self._server.model, rank=RANK, train_unembed=False)
        return self._clients[tenant]
