"""The frozen model that an advisor steers, and the budget of calls to it."""

from collections.abc import Awaitable, Callable
from typing import Self, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams
from tinsmith.envs.base import GraderError
from tinsmith.envs.chat_endpoint import REMEDY, ChatEndpoint, ChatSettings
from tinsmith.envs.endpoint import Url
from tinsmith.rollout.recorder import OutOfContextError, Recorder

Ask: TypeAlias = Callable[[str], Awaitable[str]]

_TABLE = "agent.solver"


class SolverSettings(ChatSettings):
    base_url: Url | None = None  # unset, the solver is the run's base model
    model: str | None = None
    temperature: float = Field(0.0, ge=0, le=limits.FLOAT32_MAX)
    max_tokens: PositiveInt | None = None
    max_calls: PositiveInt | None = None
    timeout: PositiveFloat = 300.0

    @model_validator(mode="after")
    def _one_solver(self) -> Self:
        if self.base_url is None:
            self.refuse_idle(["model", *ChatSettings.model_fields], "base_url is set")
        elif not self.model:
            raise ValueError("base_url needs a model, the name that the endpoint knows it by")
        if taken := sorted(self.extra_body.keys() & {"temperature", "max_tokens"}):
            raise ValueError(f"extra_body cannot set {taken[0]}, which has a key of its own")
        return self


class Solver:
    def __init__(self, settings: SolverSettings) -> None:
        self._settings = settings
        self._reserved = 0
        self._endpoint = None
        if settings.base_url and settings.model:
            self._endpoint = ChatEndpoint("the solver", settings.base_url, settings.model, settings, _TABLE)

    async def check(self) -> None:
        if self._endpoint:
            self.reserve(1)
            try:
                await self._post(self._endpoint, "Reply with OK.")
            except GraderError as error:
                raise UserError(f"{_TABLE}: {error}. {REMEDY}") from None

    def reserve(self, calls: int) -> None:
        """Nothing is given back, so once one request is refused, so is every later one."""
        self._reserved += calls
        if (most := self._settings.max_calls) and self._reserved > most:
            raise UserError(
                f"the budget of {most} calls of the solver is spent ({_TABLE}.max_calls). Start the run again to go "
                "on with a new one"
            )

    def asker(self, policy: Recorder) -> Ask:
        """For one episode, whose clock stops while the solver works. Reserve each call first."""
        base = policy.untrained(SamplingParams(self._settings.max_tokens, self._settings.temperature))

        async def ask(request: str) -> str:
            if self._endpoint:
                with policy.attempt.paused():
                    return await self._post(self._endpoint, request)
            try:
                return (await base([{"role": "user", "content": request}])).text
            except OutOfContextError as error:
                raise GraderError(f"the solver cannot answer: {error}") from None

        return ask

    async def _post(self, endpoint: ChatEndpoint, request: str) -> str:
        options = self._settings.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
        return (await endpoint.complete([{"role": "user", "content": request}], **options)).text
