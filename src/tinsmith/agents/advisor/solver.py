"""The frozen model that an advisor steers, and the budget of calls to it."""

from collections.abc import Awaitable, Callable
from typing import Self, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.core.sampling import SamplingParams
from tinsmith.envs.chat_endpoint import CONNECTION_REMEDY, ChatEndpoint, ChatReply, ChatSettings
from tinsmith.envs.endpoint import Url
from tinsmith.rollout.attempt import FatalError
from tinsmith.rollout.recorder import Recorder

AskSolver: TypeAlias = Callable[[str], Awaitable[ChatReply]]

_TABLE = "agent.solver"


class SolverSettings(ChatSettings):
    """The `[agent.solver]` table."""

    base_url: Url | None = None
    """An OpenAI-compatible endpoint. Unset, the base model answers with the run's chat template,
    in this process or on the run's `server`."""
    model: str | None = None
    """The endpoint's name for the solver."""
    temperature: float = Field(0.0, ge=0, le=limits.FLOAT32_MAX)
    """Set 1 for a hosted model that takes no other."""
    max_tokens: PositiveInt | None = None
    """Of one reply. Unset, the endpoint's own limit, or the rest of the context."""
    max_calls: PositiveInt | None = None
    """The most calls from one start of the run. Unset, there is no limit."""
    timeout: PositiveFloat = 300.0
    """Seconds for one request to the endpoint."""

    @model_validator(mode="after")
    def _check_one_solver(self) -> Self:
        if self.base_url is None:
            self.reject_ineffective(["model", *ChatSettings.model_fields], "base_url is set")
        elif not self.model:
            raise ValueError("base_url needs a model, the name that the endpoint knows it by")
        reserved = sorted(self.extra_body.keys() & {"temperature", "max_tokens"})
        if reserved:
            raise ValueError(f"extra_body cannot set {reserved[0]}, which has a key of its own")
        return self


class Solver:
    """Writes programs on request, through an endpoint or else the run's own base model."""

    def __init__(self, settings: SolverSettings) -> None:
        self._settings = settings
        self._num_calls = 0
        self._endpoint = None
        if settings.base_url and settings.model:
            self._endpoint = ChatEndpoint(
                "the solver", settings.base_url, settings.model, settings, _TABLE
            )

    async def check(self) -> None:
        """Sends an endpoint one request, and raises `UserError` if that fails."""
        if self._endpoint:
            self._count_call()
            try:
                await self._ask_endpoint(self._endpoint, "Reply with OK.")
            except GraderError as error:
                raise UserError(f"{_TABLE}: {error}. {CONNECTION_REMEDY}") from None

    def for_episode(self, policy: Recorder) -> AskSolver:
        """Returns the function with which one episode asks the solver.

        The episode's clock stops meanwhile. With the base model, it may raise `OutOfContextError`.
        """
        params = SamplingParams(self._settings.max_tokens, self._settings.temperature)
        base_model = policy.for_base_model(params)

        async def ask(request: str) -> ChatReply:
            self._count_call()
            if self._endpoint:
                with policy.attempt.paused():
                    return await self._ask_endpoint(self._endpoint, request)
            reply = await base_model([{"role": "user", "content": request}])
            return ChatReply(reply.text, truncated=reply.turn.stop_reason == "length")

        return ask

    def _count_call(self) -> None:
        """Counts a call against the budget, and stops the run if that is spent.

        A step or an evaluation of only the episodes that were paid for would mislead.
        """
        if self._num_calls == self._settings.max_calls:
            raise FatalError(
                f"the budget of {self._num_calls} calls of the solver is spent "
                f"({_TABLE}.max_calls). Start the run again to go on with a new one, which must be "
                "enough for a whole step or a whole evaluation"
            )
        self._num_calls += 1

    async def _ask_endpoint(self, endpoint: ChatEndpoint, request: str) -> ChatReply:
        options = self._settings.model_dump(
            include={"temperature", "max_tokens"}, exclude_none=True
        )
        return await endpoint.complete([{"role": "user", "content": request}], **options)
