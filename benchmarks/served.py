"""Our side as a user meets it: the official SDK against `tinsmith serve`."""

import asyncio
import os
import resource
import subprocess
import sys
import tempfile

import tinker
from transformers import AutoConfig

from benchmarks.memory import peak_resident
from benchmarks.models import Setup
from benchmarks.workloads import LEARNING_RATE, RANK, Example, Rollout


class Served:
    def __init__(self, setup: Setup) -> None:
        self._model = setup.model
        self._data = tempfile.TemporaryDirectory()
        command = ["serve", "--base-model", setup.model, "--device", setup.device, "--port", "0"]
        with tempfile.TemporaryFile("w+") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "tinsmith", *command, "--data-dir", self._data.name],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            url = next((line.split("=")[1].strip() for line in self._server.stdout if "TINKER_BASE_URL" in line), None)
            if url is None:
                log.seek(0)
                raise RuntimeError(f"the server did not start:\n{log.read()}")
        os.environ.update(TINKER_BASE_URL=url, TINKER_API_KEY="tml-benchmark", TINKER_TELEMETRY="0")
        self._service = tinker.ServiceClient()
        self._clients: dict[int, tinker.TrainingClient] = {}
        self.vocabulary = AutoConfig.from_pretrained(setup.model).vocab_size

    async def train(self, tenant: int, examples: list[Example]) -> float:
        client = await self._client(tenant)
        data = [
            tinker.Datum(
                model_input=tinker.ModelInput.from_ints(example.tokens[:-1]),
                loss_fn_inputs={"target_tokens": example.tokens[1:], "weights": example.weights()},
            )
            for example in examples
        ]
        passed = client.forward_backward(data, "cross_entropy")
        stepped = client.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE))
        result, _ = await passed, await stepped
        return result.metrics["loss:sum"]

    async def sample(self, tenant: int, work: Rollout) -> list[list[int]]:
        sampler = await (await self._client(tenant)).save_weights_and_get_sampling_client()
        params = tinker.SamplingParams(max_tokens=work.max_tokens, stop=[])
        calls = (sampler.sample(tinker.ModelInput.from_ints(each), work.samples, params) for each in work.prompts)
        return [sequence.tokens for response in await asyncio.gather(*calls) for sequence in response.sequences]

    def close(self) -> int:
        """The server's peak resident memory, which says nothing of a GPU's."""
        try:
            self._service.close("success").result()
        finally:
            self._server.terminate()
            self._server.wait()
            self._data.cleanup()
        return peak_resident(resource.RUSAGE_CHILDREN)

    async def _client(self, tenant: int) -> tinker.TrainingClient:
        if tenant not in self._clients:
            create = self._service.create_lora_training_client
            self._clients[tenant] = await create(self._model, rank=RANK, train_unembed=False)
        return self._clients[tenant]
