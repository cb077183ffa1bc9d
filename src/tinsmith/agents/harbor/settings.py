"""The `[agent]` table of a Harbor run, and the config of one trial that is made from it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field, field_validator

from tinsmith.core.settings import Settings
from tinsmith.system.redaction import names_a_secret

# Harbor is told to read its API key from here, or it would look for the user's OPENAI_API_KEY.
KEY_VARIABLE = "TINSMITH_PROXY_KEY"
_DEFAULT_AGENT = "terminus-2"
# Its summaries assume a context well above 8,000 tokens, and its recording installs asciinema in
# every sandbox.
_DEFAULT_AGENT_KWARGS = {"enable_summarize": False, "record_terminal_session": False}

# The keys of `trial` that a user cannot set, under the reason.
_RESERVED_KEYS = {
    "the data name the task": ("task", "trial_name", "source_trial"),
    "the model is the one in training": (
        "agent.model_name",
        "agent.base_url",
        "agent.model_api_key_name",
        "agent.model_api_format",
        "agent.kwargs.api_base",
        "agent.kwargs.base_url",
        "agent.kwargs.llm_backend",
        "agent.kwargs.use_responses_api",
    ),
    "rollout.concurrency bounds the trials": ("agent.n_concurrent", "agent.concurrency_group"),
    "the verifier gives the reward": ("install_only", "verifier.disable"),
    "a simulated user needs an agent in the sandbox, which cannot reach the model": ("user_agent",),
}
_TABLE_KEYS = ("agent", "agent.kwargs", "environment", "environment.env")
# A value that holds no secret itself: "${NAME}", "Bearer ${NAME}" or nothing.
_VARIABLE_REFERENCE = re.compile(r"(\w+ )?\$\{\w+(:-)?\}|")


class HarborSettings(Settings):
    """The `[agent]` table of the `harbor` agent."""

    python_path: str | None = Field(None, min_length=1)
    """The Python that has Harbor. Unset, the run's own."""
    reward_key: str = "reward"
    """Which of the verifier's rewards is trained on. The others become metrics. A `reward.txt`
    gives `reward`."""
    trial: dict[str, Any] = Field(default_factory=dict)
    """Harbor's `TrialConfig`, which Harbor checks. Its paths are relative to the current folder."""

    @field_validator("trial")
    @classmethod
    def _check_trial(cls, trial: dict[str, Any]) -> dict[str, Any]:
        for path, value in _nested_items(trial):
            _check_trial_entry(path, value)
        return trial

    def trial_config(self, task_path: str, base_url: str, model: str) -> dict[str, Any]:
        """Returns Harbor's `TrialConfig`, as a dict, for one task and the model at `base_url`."""
        agent = dict(self.trial.get("agent", {}))
        if "import_path" not in agent:
            agent.setdefault("name", _DEFAULT_AGENT)
            if agent["name"] == _DEFAULT_AGENT:
                agent["kwargs"] = {**_DEFAULT_AGENT_KWARGS, **agent.get("kwargs", {})}
        agent["model_name"] = f"openai/{model}"
        agent["base_url"] = base_url
        agent["model_api_key_name"] = KEY_VARIABLE
        return {**self.trial, "task": {"path": task_path}, "agent": agent}


def _check_trial_entry(path: tuple[str, ...], value: Any) -> None:
    """Raises `ValueError` for a reserved key, a value that should be a table, or a secret."""
    key = ".".join(path)
    for reason, keys in _RESERVED_KEYS.items():
        if key in keys:
            raise ValueError(f"{key} cannot be set, since {reason}")
    if key in _TABLE_KEYS and not isinstance(value, Mapping):
        raise ValueError(f"{key} should be a table")
    is_secret = names_a_secret(path) and "secrets" not in path
    if is_secret and isinstance(value, str) and not _VARIABLE_REFERENCE.fullmatch(value):
        raise ValueError(
            f"{key} looks like a secret, and the config is saved with the run. Keep it in an "
            'environment variable, which an `env` table can name as "${NAME}"'
        )


def _nested_items(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields the path and the value of each key, at any depth."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            item_path = (*path, str(key))
            yield item_path, item
            yield from _nested_items(item, item_path)
    elif isinstance(value, list):
        for item in value:
            yield from _nested_items(item, path)
