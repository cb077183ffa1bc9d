"""Builds one choice of a chat completion from the tokens of a sample."""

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
    """The `ChoiceBuilder` of chat completions, which parses reasoning and tool calls."""

    def __init__(
        self,
        request: ChatCompletionRequest,
        tokenizer: Tokenizer,
        prompt: ChatPrompt,
        params: SamplingParams,
    ) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._detokenizer = IncrementalDetokenizer(tokenizer, params)
        self._parser = ReplyParser(prompt.reply_format)
        self._new_tokens: list[SampledToken] = []
        self._new_parts: list[Part] = []
        self._has_call = False
        self._call_ids: list[str] = []  # those of the calls that have been sent
        self._is_first = True
        self.last_message: Json = {}  # the message or delta that `take` last returned
        # Where the reply's text was cut, if only one call was wanted and the model went on.
        self.cut_at: int | None = None

    def add(self, sampled: SampledToken) -> None:
        self._new_tokens.append(sampled)
        text = self._detokenizer.push(sampled.token, sampled.stop_reason)
        for part in self._parser.push(text, sampled.stop_reason, [sampled.token]):
            # In a format with nothing to stop at after a call, the model may have gone on.
            if self._has_call and self._request.wants_one_call:
                self.cut_at = self._parser.first_call_end
            else:
                self._new_parts.append(part)
            self._has_call |= isinstance(part, ToolCall | BrokenCall)

    def take(self, *, streaming: bool) -> Json | None:
        """Returns the choice for the tokens added since the last one, or None if it is empty."""
        finish_reason: str | None = self._new_tokens[-1].stop_reason if self._new_tokens else None
        if not (self._new_parts or finish_reason or self._is_first):
            return None
        self.last_message = self._build_message(streaming=streaming)
        if finish_reason and self.cut_at is not None:
            finish_reason = "stop"
        if finish_reason == "stop" and self._call_ids:
            finish_reason = "tool_calls"
        choice: Json = {
            "delta" if streaming else "message": self.last_message,
            "finish_reason": finish_reason,
            "logprobs": None,
        }
        if self._request.logprobs:
            choice["logprobs"] = chat_logprobs(self._tokenizer, self._new_tokens)
        if self._request.return_token_ids:
            choice["token_ids"] = [sampled.token for sampled in self._new_tokens]
            if self._is_first:
                choice["prompt_token_ids"] = self._prompt.tokens
        self._new_tokens = []
        self._new_parts = []
        self._is_first = False
        return choice

    def _build_message(self, *, streaming: bool) -> Json:
        """Returns the new parts as a message. A call that could not be parsed becomes content."""
        parts = self._new_parts
        calls = [self._build_call(part, streaming) for part in parts if isinstance(part, ToolCall)]
        reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
        content = "".join(part.text for part in parts if isinstance(part, Content | BrokenCall))

        message: Json = {"role": "assistant"} if self._is_first else {}
        if calls:
            message["tool_calls"] = calls
        if reasoning:
            message["reasoning_content"] = reasoning
        if content or self._is_first:
            message["content"] = None if calls and not content else content
        return message

    def _build_call(self, call: ToolCall, streaming: bool) -> Json:
        index = {"index": len(self._call_ids)} if streaming else {}
        call_id = call.id
        if call_id is None or call_id in self._call_ids:
            call_id = f"call_{uuid.uuid4().hex[:24]}"
        self._call_ids.append(call_id)
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return {
            **index,
            "id": call_id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        }
