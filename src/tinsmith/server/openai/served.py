"""The model that a request names: a base model or a checkpoint."""

import dataclasses

from tinsmith.chat.openai.errors import context_exceeded
from tinsmith.chat.template import ChatTemplate, template_of
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import NotFoundError, Refusal, UserError
from tinsmith.core.limits import Limits
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampleRequest, SampleResult, Watcher
from tinsmith.engine.samplers import SamplerInfo
from tinsmith.engine.sessions import Sessions
from tinsmith.server.ownership import check_readable
from tinsmith.server.sizes import check_sample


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
            return cls(sessions, await sessions.sampler_for(None if path else name, path), user, limits)
        except UserError as error:
            if path and not isinstance(error, NotFoundError):
                raise
            raise Refusal(str(error), 404, "model_not_found") from None

    @property
    def context_length(self) -> int:
        return self.sampler.engine.info.context_length

    @property
    def tokenizer(self) -> Tokenizer:
        if self.sampler.engine.tokenizer is None:
            raise UserError(f"{self.sampler.engine.info.name} has no tokenizer, so only the Tinker API can sample it")
        return self.sampler.engine.tokenizer

    @property
    def template(self) -> ChatTemplate:
        """Slow the first time."""
        return template_of(self.tokenizer)

    async def sample(self, request: SampleRequest, watch: Watcher | None = None) -> SampleResult:
        check_sample(self.limits, request, self.context_length)
        return await self.sessions.sample(self.sampler, dataclasses.replace(request, user=self.user), watch)

    def check_context_length(self, prompt_tokens: int, reply_tokens: int) -> None:
        if prompt_tokens + reply_tokens > self.context_length:
            raise context_exceeded(self.context_length, prompt_tokens, reply_tokens)
