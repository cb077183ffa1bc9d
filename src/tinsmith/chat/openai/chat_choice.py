"""The message that one sample of a chat makes."""

import json
import uuid

from tinsmith.chat.detokenize import IncrementalDetokenizer
from tinsmith.chat.openai.encoder import Json
from tinsmith.chat.openai.logprobs import chat_logprobs
from tinsmith.chat.openai.schemas import ChatCompletionRequest
from tinsmith.chat.reply_parser import BrokenCall, Content, Part, Reasoning, ReplyParser
from tinsmith.chat.template import ChatPrompt
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampledToken, SamplingParams


class ChatChoiceBuilder:
    def __init__(
        self,
        body: ChatCompletionRequest,
        tokenizer: Tokenizer,
        prompt: ChatPrompt,
        params: SamplingParams,
    ) -> None:
        self._body, self._tokenizer, self._prompt = body, tokenizer, prompt
        self._text = IncrementalDetokenizer(tokenizer, params)
        self._parser = ReplyParser(prompt.reply)
        self._tokens: list[SampledToken] = []
        self._parts: list[Part] = []
        self._calls_sent = 0
        self._first = True
        self.taken: Json = {}  # the latest message or delta

    def add(self, drawn: SampledToken) -> None:
        self._tokens.append(drawn)
        self._parts += self._parser.push(
            self._text.push(drawn.token, drawn.stop_reason), drawn.stop_reason
        )

    def take(self, *, streaming: bool) -> Json | None:
        finish: str | None = self._tokens[-1].stop_reason if self._tokens else None
        if not (self._parts or finish or self._first):
            return None
        self.taken = self._message(streaming=streaming)
        choice: Json = {
            "delta" if streaming else "message": self.taken,
            "finish_reason": "tool_calls" if finish == "stop" and self._calls_sent else finish,
            "logprobs": chat_logprobs(self._tokenizer, self._tokens)
            if self._body.logprobs
            else None,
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
            function = {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            }
            place = {"index": self._calls_sent} if streaming else {}
            calls.append(
                {
                    **place,
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": function,
                }
            )
            self._calls_sent += 1
        if calls:
            message["tool_calls"] = calls
        if reasoning := "".join(part.text for part in self._parts if isinstance(part, Reasoning)):
            message["reasoning_content"] = reasoning
        content = "".join(
            part.text for part in self._parts if isinstance(part, Content | BrokenCall)
        )
        if content or self._first:
            message["content"] = None if calls and not content else content
        return message
