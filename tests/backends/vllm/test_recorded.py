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
_OF_THE_MODEL = ("dtype", "max_model_len", "max_logprobs", "logprobs_mode", "quantization")


class Recording(fake_server.LoopbackServer):
    """Between the sampler and a `real.RealVllm` it records, and with none it replays."""

    def __init__(self, model, vllm=None):
        self.exchanges = [] if vllm else json.loads(fake_server.REPLIES.read_text())
        self._model, self._vllm, self._label = str(model), vllm, "default"
        super().__init__()

    def answer(self, path, body):
        if path == "/health":
            return 200, {}
        asked = {"path": path, "body": self._timeless(body)}
        if self._vllm:
            status, reply = self._forward(path, body)
            if "lora_adapter" in path:  # when an adapter is unloaded depends on the clock
                return status, reply
            self.exchanges.append(
                found := asked | {"status": status, "reply": self._timeless(reply)}
            )
        elif "lora_adapter" in path:
            return 200, {}
        elif found := next((each for each in self.exchanges if each | asked == each), None):
            self.exchanges.remove(found)
        else:
            return 400, {"error": {"message": f"this was never recorded: {asked}"}}
        reply = json.loads(
            json.dumps(found["reply"]).replace("MODEL", self._model).replace("PARCEL", self._label)
        )
        if path == "/update_weight_version":
            self._label = body["new_version"]
        return found["status"], (event for event in reply) if isinstance(reply, list) else reply

    def _forward(self, path, body):
        try:
            reply = self._vllm.ask(
                "GET" if re.search("models|_info", path) else "POST", path, **body or {}
            )
        except httpx.HTTPStatusError as error:
            reply = error.response
        if reply.text.startswith("data: "):
            return 200, [json.loads(event) for event in re.findall(r"data: (\{.*)", reply.text)]
        found = reply.json() if reply.text.startswith("{") else {}
        if "vllm_config" in found:  # most of it describes the machine
            config, variable = found["vllm_config"], "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
            config = {name: config[name] for name in ("lora_config", "device_config")} | {
                "model_config": {name: config["model_config"][name] for name in _OF_THE_MODEL}
            }
            found = {"vllm_config": config, "vllm_env": {variable: found["vllm_env"][variable]}}
        return reply.status_code, found

    def _timeless(self, value):
        """Without the names and paths that differ from one run to the next."""
        text = json.dumps(value).replace(self._model, "MODEL")
        text = re.sub(r'"[^"]*tinsmith-\w+-\w+-\d+-v\d+"', '"PARCEL"', text)
        text = re.sub(r'"[^"]*tinsmith-\w+-\w+-\d+-(\w+)"', r'"\1"', text)
        return json.loads(re.sub(r'"(cache_salt|request_id|created)": [^,}]+', r'"\1": null', text))


async def converse(sampler, models):
    async def sample(weights, asked, on_token=None):
        result = await sampler.sample(weights, asked, on_token)
        SamplerSuite().assert_own_logprobs(models.plain(weights), asked, result)
        return result

    lora, seen = models.weights(train_attn=False, train_mlp=False), []
    asked = dataclasses.replace(
        request(PROMPT, max_tokens=3, temperature=0.7, top_p=0.9), top_logprobs=2
    )
    result = await sample(
        lora, dataclasses.replace(asked, scoring=PromptScoring(True, 2)), seen.append
    )
    (drawn,) = result.samples
    assert [each.token for each in seen] == drawn.tokens.tolist()
    with torch.no_grad():
        exact = reference.distribution(models.plain(lora), [*PROMPT, *drawn.tokens[:-1]])
    np.testing.assert_array_equal(
        [*result.prompt.top.tokens[1:], *drawn.top.tokens], exact.topk(2).indices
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
    server = Recording(folder := real_server.save_model(tmp_path))
    hold_conversation(folder, server)
    assert server.exchanges == []


@pytest.mark.vllm
def test_the_real_server_is_asked_what_was_recorded(tmp_path):
    with real_server.running(folder := real_server.save_model(tmp_path), *real_server.LORA) as vllm:
        hold_conversation(folder, server := Recording(folder, vllm))
    if os.environ.get("TINSMITH_RECORD"):
        fake_server.REPLIES.write_text(
            "[\n" + ",\n".join(map(json.dumps, server.exchanges)) + "\n]\n"
        )
    now, then = (
        sorted(json.dumps([each["path"], each["body"], each["status"]]) for each in exchanges)
        for exchanges in (server.exchanges, json.loads(fake_server.REPLIES.read_text()))
    )
    assert now == then
