"""Replays what the real vLLM answered, to a sampler that must ask just what it asked then.

To record them again, run `make test-vllm ARGS="-k record" TINSMITH_RECORD=1`.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import re

import numpy as np
import pytest
import torch

from tests import needs, reference

needs.modules("httpx", "ml_dtypes", "psutil")

import httpx

from tests.backends.vllm import fake_server, real_server
from tests.conformance.models import Models
from tests.conformance.sampler import SamplerSuite, request
from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.backends.vllm.replica import Timeouts
from tinsmith.backends.vllm.sampler import VllmSampler
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.sampling import PromptScoring

PROMPT = np.array([5, 17, 99])
_MODEL_CONFIG_KEYS = ("dtype", "max_model_len", "max_logprobs", "logprobs_mode", "quantization")


class Recording(fake_server.LoopbackServer):
    """A proxy that records the replies of a `RealVllm`, or replays them if it is given none."""

    def __init__(self, model, vllm=None):
        self.exchanges = [] if vllm else json.loads(fake_server.REPLIES.read_text())
        self._model = str(model)
        self._vllm = vllm
        self._label = "default"
        super().__init__()

    def answer(self, path, body):
        if path == "/health":
            return 200, {}
        call = {"path": path, "body": self._normalized(body)}
        if "lora_adapter" in path:
            # These calls are not recorded, because the time of an unload depends on the clock.
            return self._forward(path, body) if self._vllm else (200, {})
        if self._vllm:
            status, reply = self._forward(path, body)
            exchange = call | {"status": status, "reply": self._normalized(reply)}
            self.exchanges.append(exchange)
        else:
            matches = [exchange for exchange in self.exchanges if call.items() <= exchange.items()]
            if not matches:
                return 400, {"error": {"message": f"this was never recorded: {call}"}}
            exchange = matches[0]
            self.exchanges.remove(exchange)
        reply = json.loads(
            json.dumps(exchange["reply"])
            .replace("MODEL", self._model)
            .replace("PARCEL", self._label)
        )
        if path == "/update_weight_version":
            self._label = body["new_version"]
        return exchange["status"], (event for event in reply) if isinstance(reply, list) else reply

    def _forward(self, path, body):
        try:
            reply = self._vllm.ask(
                "GET" if re.search("models|_info", path) else "POST", path, **body or {}
            )
        except httpx.HTTPStatusError as error:
            reply = error.response
        if reply.text.startswith("data: "):
            return 200, [json.loads(event) for event in re.findall(r"data: (\{.*)", reply.text)]
        content = reply.json() if reply.text.startswith("{") else {}
        if "vllm_config" in content:  # most of it describes the machine
            config = content["vllm_config"]
            variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
            config = {name: config[name] for name in ("lora_config", "device_config")} | {
                "model_config": {name: config["model_config"][name] for name in _MODEL_CONFIG_KEYS}
            }
            content = {"vllm_config": config, "vllm_env": {variable: content["vllm_env"][variable]}}
        return reply.status_code, content

    def _normalized(self, value):
        """Replaces the names and paths that differ from one run to the next with placeholders."""
        text = json.dumps(value).replace(self._model, "MODEL")
        text = re.sub(r'"[^"]*tinsmith-\w+-\w+-\d+-v\d+"', '"PARCEL"', text)
        text = re.sub(r'"[^"]*tinsmith-\w+-\w+-\d+-(\w+)"', r'"\1"', text)
        return json.loads(re.sub(r'"(cache_salt|request_id|created)": [^,}]+', r'"\1": null', text))


async def converse(sampler, models):
    async def sample(weights, sample_request, on_token=None):
        result = await sampler.sample(weights, sample_request, on_token)
        SamplerSuite().assert_own_logprobs(models.plain(weights), sample_request, result)
        return result

    lora = models.weights(train_attn=False, train_mlp=False)
    seen = []
    sample_request = dataclasses.replace(
        request(PROMPT, max_tokens=3, temperature=0.7, top_p=0.9), top_logprobs=2
    )
    result = await sample(
        lora, dataclasses.replace(sample_request, scoring=PromptScoring(True, 2)), seen.append
    )
    (sampled,) = result.samples
    assert [each.token for each in seen] == sampled.tokens.tolist()
    with torch.no_grad():
        exact = reference.distribution(models.plain(lora), [*PROMPT, *sampled.tokens[:-1]])
    np.testing.assert_array_equal(
        [*result.prompt.top.tokens[1:], *sampled.top.tokens], exact.topk(2).indices
    )
    np.testing.assert_allclose(
        result.prompt.logprobs[1:], exact[[0, 1], PROMPT[1:]], rtol=0, atol=1e-4
    )

    await sample(models.weights(rank=0), request(PROMPT, max_tokens=2))
    (free,) = (await sample(None, request(PROMPT, max_tokens=3))).samples
    (stopped,) = (await sample(None, request(PROMPT, stop_tokens=(int(free.tokens[1]),)))).samples
    assert (free.stop_reason, stopped.stop_reason) == ("length", "stop")
    assert stopped.tokens.tolist() == free.tokens[:2].tolist()


def hold_conversation(folder, server):
    models = Models(folder)
    parts = models.single.info, models.single.metadata, load_tokenizer(str(folder), None)
    with contextlib.closing(server):
        sampler = VllmSampler(
            InferenceSettings(urls=[server.url]), *parts, timeouts=Timeouts(outage=5)
        )
        with contextlib.closing(sampler):
            asyncio.run(converse(sampler, models))


def test_recorded_replies_give_the_models_own_logprobs(tmp_path):
    folder = real_server.save_model(tmp_path)
    server = Recording(folder)
    hold_conversation(folder, server)
    assert server.exchanges == []


@pytest.mark.vllm
def test_the_real_server_is_asked_what_was_recorded(tmp_path):
    folder = real_server.save_model(tmp_path)
    with real_server.running(folder, *real_server.LORA) as vllm:
        server = Recording(folder, vllm)
        hold_conversation(folder, server)
    if os.environ.get("TINSMITH_RECORD"):
        fake_server.REPLIES.write_text(
            "[\n" + ",\n".join(map(json.dumps, server.exchanges)) + "\n]\n"
        )
    now, then = (
        sorted(json.dumps([each["path"], each["body"], each["status"]]) for each in exchanges)
        for exchanges in (server.exchanges, json.loads(fake_server.REPLIES.read_text()))
    )
    assert now == then
