"""`chat/completions`: the sample that a request asks for, and the message that each sample makes."""

import asyncio
import dataclasses
import json
import uuid

import numpy as np

from tinsmith.chat.reply import BrokenCall, Content, Part, Reasoning, ReplyParser
from tinsmith.chat.template import ChatPrompt, ChatTemplate
from tinsmith.chat.text import TextStream
from tinsmith.chat.tool_calls import CLOSE, ToolCall
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import DrawnToken, PromptScoring, SampleRequest, SamplingParams
from tinsmith.server.openai.answer import Json, Plan
from tinsmith.server.openai.logprobs import chat_logprobs
from tinsmith.server.openai.schemas import ChatBody
from tinsmith.server.openai.served import Served


async def plan_chat(body: ChatBody, model: Served) -> Plan:
    prompt = await asyncio.to_thread(lambda: _prompt(body, model.template))
    params = body.params(body.max_completion_tokens or body.max_tokens)
    if not body.ignore_eos:
        params = dataclasses.replace(params, stop_tokens=params.stop_tokens + prompt.stop_tokens)
    if prompt.reply.calls and (body.tool_choice.function or not body.parallel_tool_calls):
        params = dataclasses.replace(params, stop_strings=(*params.stop_strings, CLOSE))
    request = SampleRequest(np.array(prompt.tokens, np.int64), params, body.n, body.top_logprobs, images=prompt.images)
    length, scorings = len(prompt.tokens), []
    if prompt.images:
        # Only the backend knows how many tokens an image takes, and its scores have a row for each.
        scoring = PromptScoring(logprobs=True, last_n=1)
        scorings = [await model.sample(SampleRequest(request.prompt, SamplingParams(1), 1, 0, scoring, prompt.images))]
        assert scorings[0].prompt.logprobs is not None
        length = len(scorings[0].prompt.logprobs)
    model.check_room(length, params.max_tokens or 1)
    choices = [_ChatChoice(body, model.tokenizer, prompt, params) for _ in range(body.n)]
    return Plan("chat.completion", "chat.completion.chunk", [request], choices, length, scorings)


def _prompt(body: ChatBody, template: ChatTemplate) -> ChatPrompt:
    variables, choice = dict(body.chat_template_kwargs), body.tool_choice
    if body.reasoning_effort is not None:
        if "reasoning_effort" in template.dialect.words:
            variables.setdefault("reasoning_effort", body.reasoning_effort)
        elif body.reasoning_effort == "none":
            variables.setdefault("enable_thinking", False)
        else:
            raise UserError('reasoning_effort: this model\'s chat template has no levels, so only "none" is offered')
    tools = [] if choice.type == "none" else body.tools
    must_call = choice.function.name if choice.function else choice.type == "required"
    return template.prompt(body.messages, tools, must_call=must_call, variables=variables)


class _ChatChoice:
    def __init__(self, body: ChatBody, tokenizer: Tokenizer, prompt: ChatPrompt, params: SamplingParams) -> None:
        self._body, self._tokenizer, self._prompt = body, tokenizer, prompt
        self._text = TextStream(tokenizer, params)
        self._parser = ReplyParser(prompt.reply)
        self._tokens: list[DrawnToken] = []
        self._parts: list[Part] = []
        self._calls_sent = 0
        self._first = True

    def add(self, drawn: DrawnToken) -> None:
        self._tokens.append(drawn)
        self._parts += self._parser.push(self._text.push(drawn.token, drawn.stop_reason), drawn.stop_reason)

    def take(self, *, streaming: bool) -> Json | None:
        finish: str | None = self._tokens[-1].stop_reason if self._tokens else None
        if not (self._parts or finish or self._first):
            return None
        message = self._message(streaming=streaming)
        choice: Json = {
            "delta" if streaming else "message": message,
            "finish_reason": "tool_calls" if finish == "stop" and self._calls_sent else finish,
            "logprobs": chat_logprobs(self._tokenizer, self._tokens) if self._body.logprobs else None,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [each.token for each in self._tokens]
            if self._first:
                choice["prompt_token_ids"] = self._prompt.tokens
        self._tokens, self._parts, self._first = [], [], False
        return choice

    def _message(self, *, streaming: bool) -> Json:
        message: Json = {"role": "assistant"} if self._first else {}
        calls: list[Json] = []
        for call in (part for part in self._parts if isinstance(part, ToolCall)):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            place = {"index": self._calls_sent} if streaming else {}
            calls.append({**place, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
            self._calls_sent += 1
        if calls:
            message["tool_calls"] = calls
        if reasoning := "".join(part.text for part in self._parts if isinstance(part, Reasoning)):
            message["reasoning_content"] = reasoning
        content = "".join(part.text for part in self._parts if isinstance(part, Content | BrokenCall))
        if content or self._first:
            message["content"] = None if calls and not content else content
        return message
