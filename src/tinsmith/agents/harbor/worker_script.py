"""The child process's script, which checks and runs trials. Its Python need not have Tinsmith, so it imports none."""

import asyncio
import contextlib
import importlib.metadata
import inspect
import json
import math
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

from harbor.agents.factory import AgentFactory
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.environments.factory import EnvironmentFactory
from harbor.llms.base import ContextLengthExceededError
from harbor.models.task.task import Task
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.error_policy import ERROR_POLICIES
from harbor.trial.hooks import TrialEvent
from harbor.trial.trial import Trial
from harbor.utils.async_cleanup import with_async_cleanup
from pydantic import ValidationError

# pip chooses this version beside vLLM, because later ones need a newer FastAPI than vLLM allows.
_IS_0_25 = importlib.metadata.version("harbor").startswith("0.25.")
# litellm warns in every trial of a price that it lacks.
_FREE = dict.fromkeys(
    [
        "input_cost_per_token",
        "output_cost_per_token",
        "cache_creation_input_token_cost",
        "cache_read_input_token_cost",
    ],
    0,
)
# Of the errors after which Harbor has no reward, those that the model's commands or replies can bring about.
_REPLY_ERRORS = {
    *(
        "VerifierTimeoutError",
        "RewardFileNotFoundError",
        "RewardFileEmptyError",
        "VerifierOutputParseError",
    ),
    *("SandboxLikelyOutOfMemoryError", "MemoryLimitExceededError", "BadRequestError"),
}
_CLOUD_ERROR = re.compile(
    "Daytona|Connect|GRPC|HTTP"
)  # Harbor keeps only the name of an error's class


class Refused(Exception):
    """Its message is complete."""


async def check(given: dict[str, Any], tasks: list[str], folder: str) -> None:
    """Makes the first task's agent and sandbox as objects, and starts neither."""
    for task in tasks:
        try:
            Task(task)
        except Exception as error:
            raise Refused(f"{task}: Harbor cannot read this task: {_describe(error)}") from error
    try:
        config = TrialConfig.model_validate({**given, "trials_dir": folder}, extra="forbid")
        agent, sandbox = AgentFactory.get_agent_class_from_config(config.agent), config.environment
        if issubclass(agent, BaseInstalledAgent):
            raise ValueError(
                f"{agent.name()} runs inside the sandbox, "
                "from where it cannot reach the model on this machine's "
                "loopback. Choose an agent that runs in Harbor's own process, such as terminus-2"
            )
        if not agent.capabilities.base_url:
            raise ValueError(
                f"{agent.name()} takes no base URL, so it cannot call the model. Choose terminus-2"
            )
        AgentFactory.run_preflight(config.agent)
        options = {} if _IS_0_25 else {"kwargs": sandbox.kwargs}
        EnvironmentFactory.run_preflight(sandbox.type, sandbox.import_path, **options)
        EnvironmentFactory.validate_resource_policies(sandbox)
        trial = await Trial.create(config)
        if _IS_0_25:
            _refuse_unknown_options(type(trial.agent_environment), sandbox.kwargs)
    except (Exception, SystemExit) as error:  # Harbor exits when Docker or a credential is missing
        daytona = getattr(error, "package", None) == "daytona"
        note = (
            "\nHarbor also says this of daytona 2, which it cannot use: pip install 'daytona<1'"
            if daytona
            else ""
        )
        raise Refused(f"agent.trial: {_describe(error)}{note}") from error


async def run(
    given: dict[str, Any],
    limits: dict[str, int],
    folder: str,
    reach: Callable[[str, float], Awaitable[None]],
) -> dict[str, Any]:
    config = TrialConfig.model_validate({"trials_dir": folder, **given})
    options = AgentFactory.get_agent_class_from_config(config.agent).options_model
    if options and "model_info" in options.model_fields:
        config.agent.kwargs["model_info"] = {
            **limits,
            **_FREE,
            **config.agent.kwargs.get("model_info", {}),
        }
    trial = await Trial.create(config)
    if _IS_0_25:
        _grade_after_a_full_context(trial.agent)
    steps_left = len(trial.task.config.steps or [None])
    limits_of_steps = iter(_time_limits(trial))

    async def verifying(_: object) -> None:
        nonlocal steps_left
        steps_left -= 1
        if not steps_left:  # an attempt cannot go back from grading to generation
            await reach("grade", 0)

    # Harbor starts the clocks of the agent and the verifier after these hooks, so the wait for a slot is free.
    trial.add_hook(TrialEvent.AGENT_START, lambda _: reach("generate", next(limits_of_steps, 0)))
    trial.add_hook(TrialEvent.VERIFICATION_START, verifying)
    return _grade(await trial.run())


def _time_limits(trial: Any) -> list[float]:
    """Returns the seconds that Harbor gives each step's agent and verifier together. An agent may have no limit."""
    steps = trial.task.config.steps
    if not steps:
        return [(trial.agent_timeout_sec or 0) + trial.verifier_timeout_sec]
    return [
        (trial._step_agent_timeout_sec(step) or 0) + trial._step_verifier_timeout_sec(step)
        for step in steps
    ]


def _refuse_unknown_options(sandbox_class: type, options: dict[str, Any]) -> None:
    """Harbor 0.25 would ignore them."""
    constructors = [
        vars(base)["__init__"] for base in sandbox_class.__mro__ if "__init__" in vars(base)
    ]
    known = {
        name for constructor in constructors for name in inspect.signature(constructor).parameters
    }
    for name in options:
        if name not in known:
            raise ValueError(f"{sandbox_class.__name__}: Unknown option {name!r}")


def _grade_after_a_full_context(agent: Any) -> None:
    """Harbor 0.25 skips the verifier when the agent raises, so a task that was solved would get no reward."""
    run_agent = agent.run

    async def run_until_full(*args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(ContextLengthExceededError):
            await run_agent(*args, **kwargs)

    agent.run = run_until_full


def _grade(result: Any) -> dict[str, Any]:
    """Returns the rewards, or a `failure` that the model may have caused. Any other fault raises.

    Harbor trusts the reward after an error that it does not know. We do not, unless the user's policy says so.
    """
    errors = [
        part.exception_info
        for part in (result, *(result.step_results or ()))
        if part.exception_info
    ]
    for error in errors:
        if _keeps_reward(error):
            continue
        cause = f"Harbor's trial failed: {error.exception_type}: {_ends(error.exception_message)}"
        is_classified = error.exception_type in ERROR_POLICIES
        if error.exception_type not in _REPLY_ERRORS and (
            is_classified or _is_the_sandboxs(error, result)
        ):
            raise Refused(cause)
        return {"failure": cause}
    # Harbor keeps only a step's first error, so the verifier's may be hidden behind the agent's.
    if not all(
        part.verifier_result and part.verifier_result.rewards
        for part in result.step_results or [result]
    ):
        return {"failure": "Harbor's verifier gave no reward"}
    timed_out = any(error.exception_type == "AgentTimeoutError" for error in errors)
    return {"rewards": result.verifier_result.rewards, "timed_out": timed_out}


def _is_the_sandboxs(error: Any, result: Any) -> bool:
    """Returns whether an error that Harbor does not know came from a cloud's client, or after the verifier's grade."""
    last = (result.step_results or [result])[-1]
    is_after_grading = (
        last.verifier_result is not None and error.occurred_at >= last.verifier.finished_at
    )
    return is_after_grading or _CLOUD_ERROR.search(error.exception_type) is not None


def _keeps_reward(error: Any) -> bool:
    if (
        _IS_0_25
    ):  # which has no overrides, and trusts no reward after an error that it does not know
        return bool(error.policy.reward_valid)
    has_policy = error.exception_type in ERROR_POLICIES or error.policy_override is not None
    return has_policy and bool(error.policy.has_valid_reward)


def _ends(message: str) -> str:
    """A failed command's message begins with the command, and ends with the cause."""
    return message if len(message) <= 400 else f"{message[:100]} ... {message[-300:]}"


def _describe(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        message = "Harbor has no such key" if first["type"] == "extra_forbidden" else first["msg"]
        return f"{'.'.join(map(str, first['loc']))}: {message}".removeprefix(": ")
    if isinstance(error, Refused | ValueError | SystemExit):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class Server:
    """Each request gets one last reply, a `result` or an `error`, when all that it started is gone."""

    def __init__(self, writer: asyncio.StreamWriter, scratch: str) -> None:
        self._writer, self._scratch = writer, scratch
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._gates: dict[int, asyncio.Event] = {}
        self._cancelled: set[int] = set()

    async def serve(self, reader: asyncio.StreamReader) -> None:
        self._send({})
        with contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                request = json.loads(line)
                number = request["number"]
                if request["do"] == "cancel":
                    self._cancel(number)
                elif request["do"] != "go":
                    self._begin(number, request)
                elif number in self._gates:
                    self._gates.pop(number).set()

    async def finish(self) -> None:
        for number in self._tasks:
            self._cancel(number)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        # A trial that is cancelled while it stops its sandbox leaves that to go on in a task of its own.
        stopping = [
            task
            for task in asyncio.all_tasks()
            if getattr(task.get_coro(), "__name__", "") == "stop"
        ]
        await asyncio.gather(*stopping, return_exceptions=True)

    def _begin(self, number: int, request: dict[str, Any]) -> None:
        async def reach(stage: str, seconds: float) -> None:
            gate = self._gates[number] = asyncio.Event()
            self._send({"number": number, "stage": stage, "seconds": seconds})
            await gate.wait()

        async def work() -> Any:
            with tempfile.TemporaryDirectory(
                dir=self._scratch, ignore_cleanup_errors=True
            ) as folder:
                if request["do"] == "check":
                    return await check(request["config"], request["tasks"], folder)
                return await run(request["config"], request["limits"], folder, reach)

        def answer(task: asyncio.Task[Any]) -> None:
            del self._tasks[number]
            self._gates.pop(number, None)
            self._cancelled.discard(number)
            error = (
                Refused("Harbor's trial was cancelled") if task.cancelled() else task.exception()
            )
            self._send(
                {
                    "number": number,
                    **({"error": _describe(error)} if error else {"result": task.result()}),
                }
            )

        self._tasks[number] = asyncio.create_task(work())
        self._tasks[number].add_done_callback(answer)

    def _cancel(self, number: int) -> None:
        """Only once, since a second time would interrupt the removal of the sandbox."""
        if (task := self._tasks.get(number)) and number not in self._cancelled:
            self._cancelled.add(number)
            task.cancel()

    def _send(self, message: dict[str, Any]) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")


async def main(descriptor: int, scratch: str, grace: float) -> None:
    # The descriptor itself stays open until the exit, so the parent waits for all of Harbor's own cleaning up.
    os.set_inheritable(descriptor, False)
    reader, writer = await asyncio.open_unix_connection(
        sock=socket.socket(fileno=os.dup(descriptor)), limit=1 << 28
    )
    server = Server(writer, scratch)
    await server.serve(reader)
    signal.alarm(math.ceil(grace) + 1)  # the parent may be dead, and unable to kill us
    await server.finish()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    asyncio.run(with_async_cleanup(main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))))
