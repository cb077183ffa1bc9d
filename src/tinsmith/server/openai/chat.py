"""`chat/completions`: the sample that a request asks for."""

import asyncio
import dataclasses

import numpy as np

from tinsmith.chat.length_check import TooLongError
from tinsmith.chat.openai.chat_choice import ChatChoiceBuilder
from tinsmith.chat.openai.errors import context_exceeded
from tinsmith.chat.openai.schemas import ChatCompletionRequest
from tinsmith.chat.template import ChatPrompt
from tinsmith.core.sampling import PromptScoring, SampleRequest, SamplingParams
from tinsmith.server.openai.response import Plan
from tinsmith.server.openai.served_model import Served


async def plan_chat(body: ChatCompletionRequest, model: Served) -> Plan:
    prompt = await asyncio.to_thread(_prompt, body, model)
    params = body.sampling_params(body.max_completion_tokens or body.max_tokens)
    if not body.ignore_eos:
        params = dataclasses.replace(params, stop_tokens=params.stop_tokens + prompt.stop_tokens)
    params = dataclasses.replace(params, stop_strings=(*params.stop_strings, *body.call_stops))
    request = SampleRequest(
        np.array(prompt.tokens, np.int64), params, body.n, body.top_logprobs, images=prompt.images
    )
    length, scorings = len(prompt.tokens), []
    if prompt.images:
        # Only the backend knows how many tokens an image takes, and its scores have a row for each.
        scoring = PromptScoring(logprobs=True, last_n=1)
        scorings = [
            await model.sample(
                SampleRequest(request.prompt, SamplingParams(1), 1, 0, scoring, prompt.images)
            )
        ]
        assert scorings[0].prompt.logprobs is not None
        length = len(scorings[0].prompt.logprobs)
    model.check_context_length(length, params.max_tokens or 1)
    choices = [ChatChoiceBuilder(body, model.tokenizer, prompt, params) for _ in range(body.n)]
    return Plan([request], choices, length, scorings)


def _prompt(body: ChatCompletionRequest, model: Served) -> ChatPrompt:
    template = model.template
    try:
        return template.prompt(
            body.messages,
            body.offered_tools,
            must_call=body.must_call,
            variables={**model.sampler.chat.variables, **body.template_variables(template.info)},
            max_tokens=model.context_length,
        )
    except TooLongError:
        raise context_exceeded(
            model.context_length, None, body.max_completion_tokens or body.max_tokens or 1
        ) from None
