"""Runs mini-swe-agent's own loop in a thread, and its commands in the sandbox. Import it after `import_package`."""

import asyncio
import concurrent.futures
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Messages
from tinsmith.sandbox.base import BASH, Ran
from tinsmith.sandbox.factory import ConfiguredSandbox
from tinsmith.system import plugins

OUT_OF_CONTEXT, OUT_OF_TIME = "OutOfContext", "OutOfTime"

_FOR_EVER = (
    30 * 24 * 3600
)  # a request waits as long as the model is busy, and ends with its episode

litellm.suppress_debug_info = True
# The default client would send its requests to whatever HTTP_PROXY names.
litellm.client_session = httpx.Client(
    trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
)


class _Relay(LocalEnvironment):
    """Runs nothing itself. It hands each command to the episode's task, so none can run once that has ended."""

    def __init__(self, timeout: float, **config: Any) -> None:
        super().__init__(**config)
        self.timeout = timeout  # the package's own is in whole seconds
        self._loop = asyncio.get_running_loop()
        self.requests: asyncio.Queue[tuple[str, concurrent.futures.Future[Ran]] | None] = (
            asyncio.Queue()
        )
        self.ended: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        answer: concurrent.futures.Future[Ran] = concurrent.futures.Future()
        self._loop.call_soon_threadsafe(self.requests.put_nowait, (str(action["command"]), answer))
        concurrent.futures.wait(
            [answer, self.ended], return_when=concurrent.futures.FIRST_COMPLETED
        )
        if self.ended.done():
            raise RuntimeError("the episode is over")
        ran = answer.result()
        output = {
            "output": ran.stdout + ran.stderr,
            "returncode": -1 if ran.exit_code is None else ran.exit_code,
            "exception_info": f"The command was stopped: {ran.complaint()}."
            if ran.exceeded
            else "",
        }
        self._check_finished(output)
        return output

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """Without the trainer's environment variables, which the base class would show to templates."""
        return {
            **self.config.model_dump(),
            "timeout": self.timeout,
            **platform.uname()._asdict(),
            **kwargs,
        }


class Session:
    """One run of the package's `DefaultAgent`, against the model at `base_url`."""

    def __init__(self, config: Mapping[str, Any], base_url: str, model_name: str) -> None:
        request = {
            "api_base": base_url,
            "api_key": "unused",
            "max_retries": 0,
            "timeout": _FOR_EVER,
        }
        ours = {
            "model_kwargs": request,
            "cost_tracking": "ignore_errors",
            "litellm_model_registry": None,
        }
        model: Any = get_model(
            f"openai/{model_name}", {**config["model"], **ours, "set_cache_control": None}
        )
        model.abort_exceptions = [
            BaseException
        ]  # no request is tried twice: what fails on loopback fails again
        self._relay = _Relay(**config["environment"])
        self.agent = DefaultAgent(model, self._relay, **config["agent"])
        self.commands = 0

    async def run(
        self, task: str, sandbox: ConfiguredSandbox, folder: Path, time: ToolTimeBudget
    ) -> str:
        """Gives the package's exit status, such as "Submitted", or `OUT_OF_CONTEXT` or `OUT_OF_TIME`."""
        # Python would not notice an edit that keeps a file's size, within a second of compiling it.
        variables = {"PYTHONDONTWRITEBYTECODE": "1", **self._relay.config.env}
        shell = ["env", *(f"{name}={value}" for name, value in variables.items()), *BASH]
        thread = asyncio.create_task(plugins.call(self.agent.run, task))
        thread.add_done_callback(lambda _: self._relay.requests.put_nowait(None))
        try:
            while request := await self._relay.requests.get():
                command, answer = request
                self.commands += 1
                async with time.spending():
                    ran = await sandbox.run(
                        shell, folder=folder, stdin=command, timeout=self._relay.timeout
                    )
                if time.spent:
                    return OUT_OF_TIME
                answer.set_result(ran)
            return str(thread.result()["exit_status"])
        except litellm.exceptions.ContextWindowExceededError:
            return OUT_OF_CONTEXT
        finally:
            self._relay.ended.set_result(None)
            thread.cancel()


def first_request(config: Mapping[str, Any], task: str) -> tuple[Messages, list[dict[str, Any]]]:
    """The messages and the tools that the package would begin with."""
    agent = Session(config, "", "policy").agent
    templates = {"system": agent.config.system_template, "user": agent.config.instance_template}
    variables = agent.get_template_vars(task=task)
    messages = [
        {"role": role, "content": _filled(template, variables)}
        for role, template in templates.items()
    ]
    return messages, [] if isinstance(agent.model, LitellmTextbasedModel) else [BASH_TOOL]


def check_config(config: Mapping[str, Any]) -> None:
    """Has the package build itself, and fills in each template, without a request or a command."""
    try:
        first_request(config, "")
        agent = Session(config, "", "policy").agent
        model, output = agent.model.config, {"output": "", "returncode": 0, "exception_info": ""}
        _filled(model.observation_template, agent.get_template_vars(task="", output=output))
        mistake = {"error": "", "actions": [], "finish_reason": "stop", "has_tool_calls": False}
        _filled(model.format_error_template, mistake)
        if re.compile(getattr(model, "action_regex", "")).groups > 1:
            raise re.error("it should have one group, for the command")
    except ValidationError as failure:
        first = failure.errors()[0]
        raise UserError(
            f"mini-swe-agent's config: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from None
    except jinja2.TemplateError as error:
        raise UserError(
            f"mini-swe-agent's config: a template cannot be filled in: {error}"
        ) from None
    except re.error as error:
        raise UserError(f"mini-swe-agent's config: action_regex: {error}") from None


def _filled(template: str, variables: Mapping[str, Any]) -> str:
    return (
        jinja2.Environment(undefined=jinja2.StrictUndefined).from_string(template).render(variables)
    )
