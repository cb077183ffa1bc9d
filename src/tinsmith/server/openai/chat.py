"""Plans a `chat/completions` request: renders its prompt, and says what to sample."""

import asyncio
import dataclasses

import numpy as np

from tinsmith.chat.length_check import TooLongError
from tinsmith.chat.openai.chat_choice import ChatChoiceBuilder
from tinsmith.chat.openai.errors import context_exceeded
from tinsmith.chat.openai.schemas import ChatCompletionRequest
from tinsmith.chat.template import ChatPrompt, ChatTemplate
from tinsmith.core.sampling import PromptScoring, SampleRequest, SampleResult, SamplingParams
from tinsmith.server.openai.response import SamplingPlan
from tinsmith.server.openai.served_model import ServedModel


async def plan_chat(body: ChatCompletionRequest, model: ServedModel) -> SamplingPlan:
    """Returns the plan for a chat. Raises an `HttpError` if it exceeds the model's context."""
    template = await asyncio.to_thread(model.chat_template)
    prompt = await asyncio.to_thread(_render_prompt, body, model, template)
    params = _sampling_params(body, prompt, template)
    tokens = np.array(prompt.tokens, np.int64)
    request = SampleRequest(tokens, params, body.n, body.top_logprobs, images=prompt.images)

    prompt_length = len(prompt.tokens)
    prompt_results = []
    if prompt.images:
        # Only the backend knows how many tokens an image takes, and its scores have a row for each.
        result = await _score_last_token(request, model)
        assert result.prompt.logprobs is not None
        prompt_length = len(result.prompt.logprobs)
        prompt_results.append(result)
    model.check_context_length(prompt_length, params.max_tokens or 1)

    choices = [ChatChoiceBuilder(body, model.tokenizer, prompt, params) for _ in range(body.n)]
    return SamplingPlan([request], choices, prompt_length, prompt_results)


def _render_prompt(
    body: ChatCompletionRequest, model: ServedModel, template: ChatTemplate
) -> ChatPrompt:
    try:
        return template.prompt(
            body.messages,
            body.offered_tools,
            must_call=body.must_call,
            variables={**model.sampler.chat.variables, **body.template_variables(template.info)},
            max_tokens=model.context_length,
        )
    except TooLongError:
        reply_tokens = body.max_completion_tokens or body.max_tokens or 1
        raise context_exceeded(model.context_length, None, reply_tokens) from None


def _sampling_params(
    body: ChatCompletionRequest, prompt: ChatPrompt, template: ChatTemplate
) -> SamplingParams:
    """Returns the request's parameters, with the stops that end a turn or a tool call."""
    params = body.sampling_params(body.max_completion_tokens or body.max_tokens)
    if not body.ignore_eos:
        params = dataclasses.replace(params, stop_tokens=params.stop_tokens + prompt.stop_tokens)
    call_stops = body.call_stops(template.reply_syntax)
    return dataclasses.replace(params, stop_strings=(*params.stop_strings, *call_stops))


async def _score_last_token(request: SampleRequest, model: ServedModel) -> SampleResult:
    scoring = PromptScoring(logprobs=True, last_n=1)
    params = SamplingParams(max_tokens=1)
    return await model.sample(
        SampleRequest(request.prompt, params, scoring=scoring, images=request.images)
    )
