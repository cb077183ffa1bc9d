"""Our side as a user meets it: the official SDK against `tinsmith serve`."""

import asyncio
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import tinker
from transformers import AutoConfig

from benchmarks.memory import peak_resident
from benchmarks.models import Setup
from benchmarks.workloads import LEARNING_RATE, RANK, Example, Rollout

COMPILED = b"Finished XLA compilation"  # in a log under JAX_LOG_COMPILES, for a program from the cache too


def datum(example: Example) -> tinker.Datum:
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(example.tokens[:-1]),
        loss_fn_inputs={"target_tokens": example.tokens[1:], "weights": example.weights()},
    )


class Served:
    def __init__(self, setup: Setup) -> None:
        self._model = setup.model
        self._data = tempfile.TemporaryDirectory()
        self._log = Path(self._data.name, "log")
        command = ["serve", "--base-model", setup.model, "--device", setup.device, "--backend", setup.backend]
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "tinsmith", *command, "--port", "0", "--data-dir", f"{self._data.name}/data"],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"JAX_LOG_COMPILES": "1"},
            )
        url = next((line.split("=")[1].strip() for line in self._server.stdout if "TINKER_BASE_URL" in line), None)
        if url is None:
            raise RuntimeError(f"the server did not start:\n{self._log.read_text()}")
        os.environ.update(TINKER_BASE_URL=url, TINKER_API_KEY="tml-benchmark", TINKER_TELEMETRY="0")
        self._service = tinker.ServiceClient()
        self._clients: dict[int, tinker.TrainingClient] = {}
        self.vocabulary = AutoConfig.from_pretrained(setup.model).vocab_size

    async def train(self, tenant: int, examples: list[Example]) -> float:
        client = await self._client(tenant)
        passed = client.forward_backward(list(map(datum, examples)), "cross_entropy")
        stepped = client.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE))
        result, _ = await passed, await stepped
        return result.metrics["loss:sum"]

    async def sample(self, tenant: int, work: Rollout) -> list[list[int]]:
        sampler = await (await self._client(tenant)).save_weights_and_get_sampling_client()
        params = tinker.SamplingParams(max_tokens=work.max_tokens, stop=[])
        calls = (sampler.sample(tinker.ModelInput.from_ints(each), work.samples, params) for each in work.prompts)
        return [sequence.tokens for response in await asyncio.gather(*calls) for sequence in response.sequences]

    def compilations(self) -> int:
        return self._log.read_bytes().count(COMPILED)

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
