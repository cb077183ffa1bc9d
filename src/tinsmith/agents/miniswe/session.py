"""Runs mini-swe-agent's own loop in a thread, and its commands in the sandbox.

Import this module only after `package.import_package`.
"""

import asyncio
import concurrent.futures
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import jinja2
import litellm
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models import get_model
from minisweagent.models.litellm_textbased_model import LitellmTextbasedModel
from minisweagent.models.utils.actions_toolcall import BASH_TOOL
from pydantic import ValidationError

from tinsmith.agents.time_budget import ToolTimeBudget
from tinsmith.core.errors import UserError, invalid_fields
from tinsmith.core.rows import Messages
from tinsmith.sandbox.base import BASH, Ran
from tinsmith.sandbox.factory import ConfiguredSandbox
from tinsmith.system import plugins

# These two exit statuses are ours, beside the package's.
OUT_OF_CONTEXT = "OutOfContext"
OUT_OF_TIME = "OutOfTime"

# A request waits for as long as the model is busy, and ends with its episode.
_REQUEST_TIMEOUT_SECONDS = 30 * 24 * 3600

litellm.suppress_debug_info = True
# The default client would send its requests to whatever HTTP_PROXY names.
litellm.client_session = httpx.Client(
    trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
)


class _CommandRequest(NamedTuple):
    command: str
    result: concurrent.futures.Future[Ran]


class _RelayEnvironment(LocalEnvironment):
    """The package's environment, which hands each command to the episode's task to run.

    So no command can run once that task has ended, even if the package's thread goes on.
    """

    def __init__(self, timeout: float, **config: Any) -> None:
        super().__init__(**config)
        self.timeout = timeout  # The package's own is in whole seconds.
        self._loop = asyncio.get_running_loop()
        # None in the queue says that the package's thread has ended.
        self.requests: asyncio.Queue[_CommandRequest | None] = asyncio.Queue()
        self.episode_ended: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        """Blocks the package's thread until the command has run, or the episode has ended."""
        request = _CommandRequest(str(action["command"]), concurrent.futures.Future())
        self._loop.call_soon_threadsafe(self.requests.put_nowait, request)
        concurrent.futures.wait(
            [request.result, self.episode_ended], return_when=concurrent.futures.FIRST_COMPLETED
        )
        if self.episode_ended.done():
            raise RuntimeError("the episode is over")
        result = request.result.result()
        stopped = f"The command was stopped: {result.complaint()}." if result.exceeded else ""
        output = {
            "output": result.stdout + result.stderr,
            "returncode": -1 if result.exit_code is None else result.exit_code,
            "exception_info": stopped,
        }
        self._check_finished(output)  # The package's private method raises on a submission.
        return output

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """Returns the base class's variables, without the trainer's environment variables."""
        return {
            **self.config.model_dump(),
            "timeout": self.timeout,
            **platform.uname()._asdict(),
            **kwargs,
        }


class MiniSweSession:
    """One run of the package's `DefaultAgent`, against the model at `base_url`."""

    def __init__(self, config: Mapping[str, Any], base_url: str, model_name: str) -> None:
        model_config = {
            **config["model"],
            "model_kwargs": {
                "api_base": base_url,
                "api_key": "unused",
                "max_retries": 0,
                "timeout": _REQUEST_TIMEOUT_SECONDS,
            },
            "cost_tracking": "ignore_errors",
            "litellm_model_registry": None,
            "set_cache_control": None,
        }
        model: Any = get_model(f"openai/{model_name}", model_config)
        # No request is tried twice, because what fails on loopback would fail again.
        model.abort_exceptions = [BaseException]
        self._relay = _RelayEnvironment(**config["environment"])
        self.agent = DefaultAgent(model, self._relay, **config["agent"])
        self.num_commands = 0

    async def run(
        self, task: str, sandbox: ConfiguredSandbox, folder: Path, time_budget: ToolTimeBudget
    ) -> str:
        """Runs the agent to its end, and returns its exit status.

        That is the package's, such as "Submitted", or else `OUT_OF_CONTEXT` or `OUT_OF_TIME`.
        """
        # Python would not notice an edit that keeps a file's size, within a second of compiling it.
        variables = {"PYTHONDONTWRITEBYTECODE": "1", **self._relay.config.env}
        shell = ["env", *(f"{name}={value}" for name, value in variables.items()), *BASH]
        agent_task = asyncio.create_task(plugins.call(self.agent.run, task))
        agent_task.add_done_callback(lambda _: self._relay.requests.put_nowait(None))
        try:
            while request := await self._relay.requests.get():
                self.num_commands += 1
                async with time_budget.spending():
                    result = await sandbox.run(
                        shell, folder=folder, stdin=request.command, timeout=self._relay.timeout
                    )
                if time_budget.spent:
                    return OUT_OF_TIME
                request.result.set_result(result)
            return str(agent_task.result()["exit_status"])
        except litellm.exceptions.ContextWindowExceededError:
            return OUT_OF_CONTEXT
        finally:
            self._relay.episode_ended.set_result(None)
            agent_task.cancel()


def first_request(config: Mapping[str, Any], task: str) -> tuple[Messages, list[dict[str, Any]]]:
    """Returns the messages and the tools that the package would begin with."""
    agent = MiniSweSession(config, "", "policy").agent
    variables = agent.get_template_vars(task=task)
    messages = [
        {"role": "system", "content": _render(agent.config.system_template, variables)},
        {"role": "user", "content": _render(agent.config.instance_template, variables)},
    ]
    tools = [] if isinstance(agent.model, LitellmTextbasedModel) else [BASH_TOOL]
    return messages, tools


def check_config(config: Mapping[str, Any]) -> None:
    """Builds the package's agent and renders each template, without a request or a command.

    Raises `UserError` if any of that fails.
    """
    try:
        first_request(config, "")
        agent = MiniSweSession(config, "", "policy").agent
        model_config = agent.model.config
        output = {"output": "", "returncode": 0, "exception_info": ""}
        _render(model_config.observation_template, agent.get_template_vars(task="", output=output))
        mistake = {"error": "", "actions": [], "finish_reason": "stop", "has_tool_calls": False}
        _render(model_config.format_error_template, mistake)
        if re.compile(getattr(model_config, "action_regex", "")).groups > 1:
            raise re.error("it should have one group, for the command")
    except ValidationError as failure:
        raise UserError(f"mini-swe-agent's config: {invalid_fields(failure)[0]}") from None
    except jinja2.TemplateError as error:
        raise UserError(
            f"mini-swe-agent's config: a template cannot be filled in: {error}"
        ) from None
    except re.error as error:
        raise UserError(f"mini-swe-agent's config: action_regex: {error}") from None


def _render(template: str, variables: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    return environment.from_string(template).render(variables)
