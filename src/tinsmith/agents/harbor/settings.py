"""The `[agent]` table of a Harbor run, and the config of one trial that is made from it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field, field_validator

from tinsmith.core.settings import Settings
from tinsmith.system.redaction import names_a_secret

KEY_VARIABLE = (
    "TINSMITH_PROXY_KEY"  # named to Harbor, or it would look for the user's OPENAI_API_KEY
)
_TERMINUS = "terminus-2"

_NOT_OFFERED = {
    "the data name the task": ("task", "trial_name", "source_trial"),
    "the model is the one in training": (
        *(
            "agent.model_name",
            "agent.base_url",
            "agent.model_api_key_name",
            "agent.model_api_format",
        ),
        *("agent.kwargs.api_base", "agent.kwargs.base_url", "agent.kwargs.llm_backend"),
        "agent.kwargs.use_responses_api",
    ),
    "rollout.concurrency bounds the trials": ("agent.n_concurrent", "agent.concurrency_group"),
    "the verifier gives the reward": ("install_only", "verifier.disable"),
    "a simulated user needs an agent in the sandbox, which cannot reach the model": ("user_agent",),
}
_REFERENCE = re.compile(r"(\w+ )?\$\{\w+(:-)?\}|")


class HarborSettings(Settings):
    python_path: str | None = Field(None, min_length=1)
    """The Python that has Harbor. Unset, the run's own."""
    reward_key: str = "reward"
    """Which of the verifier's rewards is trained on. The others become metrics. A `reward.txt` gives `reward`."""
    trial: dict[str, Any] = Field(default_factory=dict)
    """Harbor's `TrialConfig`, which Harbor checks. Its paths are relative to the current folder."""

    @field_validator("trial")
    @classmethod
    def _leaves_us_our_part_and_holds_no_secret(cls, trial: dict[str, Any]) -> dict[str, Any]:
        for path, value in _entries(trial):
            key = ".".join(path)
            for reason, keys in _NOT_OFFERED.items():
                if key in keys:
                    raise ValueError(f"{key} cannot be set, since {reason}")
            if key in (
                "agent",
                "agent.kwargs",
                "environment",
                "environment.env",
            ) and not isinstance(value, Mapping):
                raise ValueError(f"{key} should be a table")
            is_secret = names_a_secret(path) and "secrets" not in path
            if is_secret and isinstance(value, str) and not _REFERENCE.fullmatch(value):
                raise ValueError(
                    f"{key} looks like a secret, and the config is saved with the run. "
                    "Keep it in an environment "
                    'variable, which an `env` table can name as "${NAME}"'
                )
        return trial

    def trial_config(self, task: str, base_url: str, model: str) -> dict[str, Any]:
        agent = dict(self.trial.get("agent", {}))
        if "import_path" not in agent and agent.setdefault("name", _TERMINUS) == _TERMINUS:
            # Its summaries assume a context well above 8,000 tokens, and its recording installs asciinema every time.
            agent["kwargs"] = {
                "enable_summarize": False,
                "record_terminal_session": False,
                **agent.get("kwargs", {}),
            }
        agent |= {
            "model_name": f"openai/{model}",
            "base_url": base_url,
            "model_api_key_name": KEY_VARIABLE,
        }
        return {**self.trial, "task": {"path": task}, "agent": agent}


def _entries(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each key at any depth, with its value."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield (*path, str(key)), each
            yield from _entries(each, (*path, str(key)))
    elif isinstance(value, list):
        for each in value:
            yield from _entries(each, path)
