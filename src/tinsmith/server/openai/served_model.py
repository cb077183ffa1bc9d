"""The model that an OpenAI request names: one that is served, or a `tinker://` checkpoint."""

import dataclasses
import functools
import json

from tinsmith.chat.openai.errors import context_exceeded
from tinsmith.chat.template import ChatTemplate, get_chat_template
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import HttpError, NotFoundError, UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampleRequest, SampleResult, TokenCallback
from tinsmith.engine.engine import Engine
from tinsmith.engine.samplers import SamplerInfo
from tinsmith.server.auth.ownership import check_readable
from tinsmith.server.request_limits import check_sample_limits
from tinsmith.server.state import ServerState
from tinsmith.store.db.records import LOCAL_USER


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """A model, opened for one user's request."""

    state: ServerState
    sampler: SamplerInfo
    user: str

    @classmethod
    async def open(cls, state: ServerState, name: str, user: str) -> "ServedModel":
        """Opens the named model. Raises a 404 `HttpError` if this user has no such model."""
        path = CheckpointPath.parse(name) if name.startswith("tinker://") else None
        try:
            if path:
                await check_readable(state.store, user, path)
            sampler = await state.samplers.open(None if path else name, path)
        except UserError as error:
            if path and not isinstance(error, NotFoundError):  # It exists, but cannot be used.
                raise
            raise HttpError(str(error), 404, "model_not_found") from None
        return cls(state, sampler, user)

    @property
    def context_length(self) -> int:
        return self.sampler.engine.info.context_length

    @property
    def tokenizer(self) -> Tokenizer:
        engine = self.sampler.engine
        if engine.tokenizer is None:
            raise UserError(
                f"{engine.info.name} has no tokenizer, so only the Tinker API can sample it"
            )
        return engine.tokenizer

    def chat_template(self) -> ChatTemplate:
        """Returns the template that a checkpoint was trained with, or else the server's own.

        The first call for each template is slow.
        """
        chat = self.sampler.chat
        tokenizer = self.tokenizer
        has_other_template = chat.template not in (None, tokenizer.chat_template)
        has_other_format = chat.response_template not in (None, tokenizer.response_template)
        if not (has_other_template or has_other_format):
            return get_chat_template(tokenizer)
        # A template is a program, and so is a regular expression. With either, one user could
        # exhaust the server for all.
        if chat.from_client and self.user != LOCAL_USER:
            kind = "chat" if has_other_template else "response"
            raise UserError(
                f"this checkpoint was trained with a client's {kind} template, "
                "which a server with keys does not run. Use /v1/completions, "
                f"or start the server with that template as its --{kind}-template"
            )
        source = chat.template or tokenizer.chat_template
        return _checkpoint_template(self.sampler.engine, source, json.dumps(chat.response_template))

    async def sample(
        self, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> SampleResult:
        """Runs a request as this user's, within the operator's limits."""
        check_sample_limits(self.state.access.limits, request, self.context_length)
        request = dataclasses.replace(request, user=self.user)
        return await self.state.sample(self.sampler, request, on_token)

    def check_context_length(self, prompt_tokens: int, reply_tokens: int) -> None:
        if prompt_tokens + reply_tokens > self.context_length:
            raise context_exceeded(self.context_length, prompt_tokens, reply_tokens)


@functools.lru_cache(16)
def _checkpoint_template(engine: Engine, source: str, response_template_json: str) -> ChatTemplate:
    assert engine.tokenizer
    tokenizer = engine.tokenizer.with_template(source)
    return ChatTemplate(tokenizer.with_response_template(json.loads(response_template_json)))
