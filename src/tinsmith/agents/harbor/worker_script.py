"""The script of the child process that checks and runs Harbor's trials.

Its Python need not have Tinsmith, so it imports none of it. Messages are lines of JSON on a socket.
The script first sends `{}` to say that it is ready. Every other message has a request's `id`.

- The parent's `action` is "check" or "run" to begin a request, "cancel" to end one, or "continue".
- A trial sends `stage` and `seconds` before each stage, and waits for "continue".
- A request's last reply is a `result` or an `error`, and comes when all that it started is gone.
"""

import asyncio
import contextlib
import functools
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
# Without these prices, litellm would warn of them in every trial.
_ZERO_PRICES = dict.fromkeys(
    [
        "input_cost_per_token",
        "output_cost_per_token",
        "cache_creation_input_token_cost",
        "cache_read_input_token_cost",
    ],
    0,
)
# Of the errors after which Harbor has no reward, the model's commands or replies can cause these.
_MODEL_ERRORS = {
    "VerifierTimeoutError",
    "RewardFileNotFoundError",
    "RewardFileEmptyError",
    "VerifierOutputParseError",
    "SandboxLikelyOutOfMemoryError",
    "MemoryLimitExceededError",
    "BadRequestError",
}
# Harbor keeps only the name of an error's class.
_CLOUD_ERROR_NAME = re.compile("Daytona|Connect|GRPC|HTTP")
_DAYTONA_NOTE = "\nHarbor also says this of daytona 2, which it cannot use: pip install 'daytona<1'"


class RequestError(Exception):
    """A failed request, whose message goes to the user as it is."""


async def check(trial_config: dict[str, Any], tasks: list[str], folder: str) -> None:
    """Reads every task, and makes the first one's agent and sandbox without starting either."""
    for task in tasks:
        try:
            Task(task)
        except Exception as error:
            cause = _describe(error)
            raise RequestError(f"{task}: Harbor cannot read this task: {cause}") from error
    try:
        config = TrialConfig.model_validate({**trial_config, "trials_dir": folder}, extra="forbid")
        _check_agent(config.agent)
        sandbox = config.environment
        options = {} if _IS_0_25 else {"kwargs": sandbox.kwargs}
        EnvironmentFactory.run_preflight(sandbox.type, sandbox.import_path, **options)
        EnvironmentFactory.validate_resource_policies(sandbox)
        trial = await Trial.create(config)
        if _IS_0_25:
            _check_sandbox_options(type(trial.agent_environment), sandbox.kwargs)
    except (Exception, SystemExit) as error:  # Harbor exits when Docker or a credential is missing.
        note = _DAYTONA_NOTE if getattr(error, "package", None) == "daytona" else ""
        raise RequestError(f"agent.trial: {_describe(error)}{note}") from error


def _check_agent(agent_config: Any) -> None:
    """Raises `ValueError` for an agent that could not reach the model."""
    agent = AgentFactory.get_agent_class_from_config(agent_config)
    if issubclass(agent, BaseInstalledAgent):
        raise ValueError(
            f"{agent.name()} runs inside the sandbox, from where it cannot reach the model on this "
            "machine's loopback. Choose an agent that runs in Harbor's own process, such as "
            "terminus-2"
        )
    if not agent.capabilities.base_url:
        raise ValueError(
            f"{agent.name()} takes no base URL, so it cannot call the model. Choose terminus-2"
        )
    AgentFactory.run_preflight(agent_config)


def _check_sandbox_options(sandbox_class: type, options: dict[str, Any]) -> None:
    """Raises `ValueError` for an unknown option, which Harbor 0.25 would ignore."""
    known: set[str] = set()
    for base in sandbox_class.__mro__:
        if "__init__" in vars(base):
            known.update(inspect.signature(vars(base)["__init__"]).parameters)
    for name in options:
        if name not in known:
            raise ValueError(f"{sandbox_class.__name__}: Unknown option {name!r}")


async def run(
    trial_config: dict[str, Any],
    token_limits: dict[str, int],
    folder: str,
    enter_stage: Callable[[str, float], Awaitable[None]],
) -> dict[str, Any]:
    """Runs one trial, and returns its outcome as `_outcome` describes it."""
    config = TrialConfig.model_validate({"trials_dir": folder, **trial_config})
    options = AgentFactory.get_agent_class_from_config(config.agent).options_model
    if options and "model_info" in options.model_fields:
        user_model_info = config.agent.kwargs.get("model_info", {})
        config.agent.kwargs["model_info"] = {**token_limits, **_ZERO_PRICES, **user_model_info}
    trial = await Trial.create(config)
    if _IS_0_25:
        _ignore_full_context(trial.agent)
    steps_left = len(trial.task.config.steps or [None])
    step_time_limits = iter(_step_time_limits(trial))

    async def on_agent_start(_: object) -> None:
        await enter_stage("generate", next(step_time_limits, 0))

    async def on_verification_start(_: object) -> None:
        nonlocal steps_left
        steps_left -= 1
        if not steps_left:  # An attempt cannot go back from grading to generation.
            await enter_stage("grade", 0)

    # Harbor starts the agent's and the verifier's clocks after these hooks, so the wait for a slot
    # does not count against them.
    trial.add_hook(TrialEvent.AGENT_START, on_agent_start)
    trial.add_hook(TrialEvent.VERIFICATION_START, on_verification_start)
    return _outcome(await trial.run())


def _step_time_limits(trial: Any) -> list[float]:
    """Returns the seconds that Harbor gives each step's agent and verifier together.

    An agent with no limit counts as 0. Harbor has no public name for the limits of a step.
    """
    steps = trial.task.config.steps
    if not steps:
        return [(trial.agent_timeout_sec or 0) + trial.verifier_timeout_sec]
    return [
        (trial._step_agent_timeout_sec(step) or 0) + trial._step_verifier_timeout_sec(step)
        for step in steps
    ]


def _ignore_full_context(agent: Any) -> None:
    """Has the agent end normally when its context fills.

    Harbor 0.25 skips the verifier if the agent raises, so a solved task would get no reward.
    """
    run_agent = agent.run

    async def run_until_full(*args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(ContextLengthExceededError):
            await run_agent(*args, **kwargs)

    agent.run = run_until_full


def _outcome(result: Any) -> dict[str, Any]:
    """Returns `rewards` and `timed_out`, or a `failure` that the model may have caused.

    Any other fault raises. Harbor trusts the reward after an error that it does not know. We do
    not, unless the user's policy says so.
    """
    parts = [result, *(result.step_results or ())]
    errors = [part.exception_info for part in parts if part.exception_info]
    for error in errors:
        if _keeps_reward(error):
            continue
        message = _truncate_middle(error.exception_message)
        cause = f"Harbor's trial failed: {error.exception_type}: {message}"
        if _is_external_fault(error, result):
            raise RequestError(cause)
        return {"failure": cause}
    # Harbor keeps only a step's first error, so the verifier's may be hidden behind the agent's.
    for step in result.step_results or [result]:
        if not (step.verifier_result and step.verifier_result.rewards):
            return {"failure": "Harbor's verifier gave no reward"}
    timed_out = any(error.exception_type == "AgentTimeoutError" for error in errors)
    return {"rewards": result.verifier_result.rewards, "timed_out": timed_out}


def _keeps_reward(error: Any) -> bool:
    """Returns whether the verifier's reward still stands after this error."""
    if _IS_0_25:
        # That version has no overrides, and trusts no reward after an error that it does not know.
        return bool(error.policy.reward_valid)
    has_policy = error.exception_type in ERROR_POLICIES or error.policy_override is not None
    return has_policy and bool(error.policy.has_valid_reward)


def _is_external_fault(error: Any, result: Any) -> bool:
    """Returns whether the model cannot have caused the error.

    An error that Harbor does not know is external if it came after grading, or from a cloud client.
    """
    if error.exception_type in _MODEL_ERRORS:
        return False
    if error.exception_type in ERROR_POLICIES:
        return True
    last_step = (result.step_results or [result])[-1]
    is_graded = last_step.verifier_result is not None
    if is_graded and error.occurred_at >= last_step.verifier.finished_at:
        return True
    return _CLOUD_ERROR_NAME.search(error.exception_type) is not None


def _truncate_middle(message: str) -> str:
    """Keeps both ends of a long message, which has the failed command first and the cause last."""
    return message if len(message) <= 400 else f"{message[:100]} ... {message[-300:]}"


def _describe(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        message = "Harbor has no such key" if first["type"] == "extra_forbidden" else first["msg"]
        return f"{location}: {message}".removeprefix(": ")
    if isinstance(error, RequestError | ValueError | SystemExit):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class TrialServer:
    """Runs each of the parent's requests as a task, in a temporary folder under `scratch`."""

    def __init__(self, writer: asyncio.StreamWriter, scratch: str) -> None:
        self._writer = writer
        self._scratch = scratch
        # These three are by request id.
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._may_continue: dict[int, asyncio.Event] = {}
        self._cancelled: set[int] = set()

    async def serve(self, reader: asyncio.StreamReader) -> None:
        """Handles the parent's messages until it closes the connection or dies."""
        self._send({})
        with contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                message = json.loads(line)
                request_id = message["id"]
                if message["action"] == "cancel":
                    self._cancel(request_id)
                elif message["action"] != "continue":
                    task = self._tasks[request_id] = asyncio.create_task(self._handle(message))
                    task.add_done_callback(functools.partial(self._send_last_reply, request_id))
                elif request_id in self._may_continue:
                    self._may_continue.pop(request_id).set()

    async def shut_down(self) -> None:
        """Cancels every trial, and waits until their sandboxes are gone."""
        for request_id in self._tasks:
            self._cancel(request_id)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        # A trial that is cancelled while it stops its sandbox leaves that to a task of its own.
        stopping = [
            task
            for task in asyncio.all_tasks()
            if getattr(task.get_coro(), "__name__", "") == "stop"
        ]
        await asyncio.gather(*stopping, return_exceptions=True)

    async def _handle(self, request: dict[str, Any]) -> Any:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            if request["action"] == "check":
                return await check(request["config"], request["tasks"], folder)
            enter_stage = functools.partial(self._enter_stage, request["id"])
            return await run(request["config"], request["limits"], folder, enter_stage)

    async def _enter_stage(self, request_id: int, stage: str, seconds: float) -> None:
        may_continue = self._may_continue[request_id] = asyncio.Event()
        self._send({"id": request_id, "stage": stage, "seconds": seconds})
        await may_continue.wait()

    def _send_last_reply(self, request_id: int, task: asyncio.Task[Any]) -> None:
        del self._tasks[request_id]
        self._may_continue.pop(request_id, None)
        self._cancelled.discard(request_id)
        error = (
            RequestError("Harbor's trial was cancelled") if task.cancelled() else task.exception()
        )
        if error:
            self._send({"id": request_id, "error": _describe(error)})
        else:
            self._send({"id": request_id, "result": task.result()})

    def _cancel(self, request_id: int) -> None:
        """Cancels a request only once. A second time would interrupt the removal of its sandbox."""
        if request_id in self._tasks and request_id not in self._cancelled:
            self._cancelled.add(request_id)
            self._tasks[request_id].cancel()

    def _send(self, message: dict[str, Any]) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")


async def main(socket_fd: int, scratch: str, grace: float) -> None:
    # The descriptor itself stays open until the exit, so the parent waits for Harbor's own cleanup.
    os.set_inheritable(socket_fd, False)
    connection = socket.socket(fileno=os.dup(socket_fd))
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 28)
    server = TrialServer(writer, scratch)
    await server.serve(reader)
    signal.alarm(math.ceil(grace) + 1)  # The parent may be dead, and so unable to kill us.
    await server.shut_down()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    asyncio.run(with_async_cleanup(main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))))
