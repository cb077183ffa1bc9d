"""The model that a request names: a base model or a checkpoint."""

import dataclasses
import functools

from tinsmith.chat.openai.errors import context_exceeded
from tinsmith.chat.template import ChatTemplate, get_chat_template
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import HttpError, NotFoundError, UserError
from tinsmith.core.limits import Limits
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampleRequest, SampleResult, TokenCallback
from tinsmith.engine.engine import Engine
from tinsmith.engine.samplers import SamplerInfo
from tinsmith.engine.sessions import Sessions
from tinsmith.server.auth.ownership import check_readable
from tinsmith.server.request_limits import check_sample
from tinsmith.store.db.records import LOCAL_USER


@dataclasses.dataclass(frozen=True)
class Served:
    sessions: Sessions
    sampler: SamplerInfo
    user: str
    limits: Limits

    @classmethod
    async def named(cls, sessions: Sessions, name: str, user: str, limits: Limits) -> "Served":
        path = CheckpointPath.parse(name) if name.startswith("tinker://") else None
        try:
            if path:
                await check_readable(sessions.store, user, path)
            return cls(
                sessions, await sessions.sampler_for(None if path else name, path), user, limits
            )
        except UserError as error:
            if path and not isinstance(error, NotFoundError):
                raise
            raise HttpError(str(error), 404, "model_not_found") from None

    @property
    def context_length(self) -> int:
        return self.sampler.engine.info.context_length

    @property
    def tokenizer(self) -> Tokenizer:
        if self.sampler.engine.tokenizer is None:
            raise UserError(
                f"{self.sampler.engine.info.name} has no tokenizer, "
                "so only the Tinker API can sample it"
            )
        return self.sampler.engine.tokenizer

    @property
    def template(self) -> ChatTemplate:
        """Is the one that a checkpoint was trained with, or else the server's. Slow the first time."""
        chat = self.sampler.chat
        if chat.template in (None, self.tokenizer.chat_template):
            return get_chat_template(self.tokenizer)
        if (
            chat.from_client and self.user != LOCAL_USER
        ):  # a template is a program, which could use up the server
            raise UserError(
                "this checkpoint was trained with a client's chat template, "
                "which a server with keys does not run. "
                "Use /v1/completions, or start the server with that template as its --chat-template"
            )
        return _checkpoint_template(self.sampler.engine, chat.template)

    async def sample(
        self, request: SampleRequest, on_token: TokenCallback | None = None
    ) -> SampleResult:
        check_sample(self.limits, request, self.context_length)
        return await self.sessions.sample(
            self.sampler, dataclasses.replace(request, user=self.user), on_token
        )

    def check_context_length(self, prompt_tokens: int, reply_tokens: int) -> None:
        if prompt_tokens + reply_tokens > self.context_length:
            raise context_exceeded(self.context_length, prompt_tokens, reply_tokens)


@functools.lru_cache(16)
def _checkpoint_template(engine: Engine, source: str) -> ChatTemplate:
    assert engine.tokenizer
    return ChatTemplate(engine.tokenizer.with_template(source))
