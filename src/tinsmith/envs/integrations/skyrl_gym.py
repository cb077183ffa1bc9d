"""Runs an environment that was written for `skyrl_gym`, or any class with the same methods.

The methods may be sync or async. In this module, `env` is always the user's object.
"""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import importlib.util
import inspect
import logging
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import BadResultError
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.base import Environment, Episode, StepResult, row_error
from tinsmith.system import plugins

logger = logging.getLogger(__name__)

_UNSANDBOXED_IDS = ("lcb", "searchcode")
_DEFAULT_MAX_TURNS = 100  # for an environment that states no limit
_TRIAL_SECONDS = 10  # for the constructor, when it is tried at the start of a run
_DISCARD_SECONDS = 2  # for the `close` of an environment that played no episode
_STEP_KEYS = {"observations", "reward", "done"}


def registry() -> Mapping[str, Any]:
    """Returns skyrl_gym's specs by id, or nothing if the package is not installed."""
    if importlib.util.find_spec("skyrl_gym") is None:
        return {}
    specs: Mapping[str, Any] = importlib.import_module("skyrl_gym").registry
    return specs


def registered_by_user(env_id: str) -> bool:
    """Returns whether the user's code has registered this id with skyrl_gym."""
    # Importing the package is slow, and nobody has registered anything unless it is imported.
    if not sys.modules.get("skyrl_gym"):
        return False
    spec = registry().get(env_id)
    if spec is None:
        return False
    return bool(spec.kwargs) or not str(spec.entry_point).startswith("skyrl_gym.envs.")


def load_factory(env_id: str, *, in_config: bool) -> Callable[..., Any]:
    """Returns the constructor that is registered under the id, with its arguments bound.

    An environment that has no sandbox is refused unless the id is named `in_config`.
    """
    if env_id in _UNSANDBOXED_IDS and not in_config and not registered_by_user(env_id):
        raise UserError(
            f"skyrl_gym's {env_id} runs the model's code with no sandbox. "
            f'To allow that, set environment.env_class = "skyrl_gym/{env_id}"'
        )
    spec = registry()[env_id]
    constructor = plugins.load(spec.entry_point, f"the entry point of {env_id}")
    return functools.partial(constructor, **spec.kwargs)


class GymEnvironment(Environment):
    """Calls `factory(env_config, extras)` for each episode, and adapts the object that it gives."""

    multi_turn = True

    def __init__(
        self,
        factory: Callable[..., Any],
        config: Mapping[str, Any],
        name: str,
        max_turns_for: Callable[[Row], int | None],
    ) -> None:
        self._name = name
        self._max_turns_for = max_turns_for
        self._constructor = factory
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        if isinstance(factory, functools.partial):
            self._constructor = factory.func
            self._args = factory.args
            self._kwargs = factory.keywords
        registered_config = self._kwargs.get("env_config", {})
        self._config = {**_config_defaults(self._constructor), **registered_config, **config}
        self._warn_once = functools.cache(
            lambda message: logger.warning("environment %s: %s", name, message)
        )
        try:
            inspect.signature(factory).bind(env_config=None, extras=None)
        except TypeError as error:
            raise UserError(
                f"environment {name} should take (env_config, extras): {error}. "
                "A function that grades a reply belongs in environment.reward"
            ) from None

    async def check(self, rows: Sequence[Row]) -> None:
        """Tries the constructor on the first row with each set of filled columns.

        Only the constructor knows which columns it needs.
        """
        errors = ErrorCollector()
        first_rows = {_filled_columns(row.extras): row for row in reversed(rows)}
        for row in first_rows.values():
            try:
                await self._try_constructor(row)
            except (AssertionError, AttributeError, KeyError, TypeError) as error:
                cause = f"{type(error).__name__}: {error}"
                remedy = ". Set environment.max_turns" if "max_turns" in cause else ""
                problem = row_error(
                    row, f"environment {self._name} cannot be made for this row: {cause}{remedy}"
                )
                problem.__cause__ = error
                errors.add(problem)
            except Exception as error:
                # The fault may pass. If it does not, the rollouts will count it.
                self._warn_once(f"a trial of its constructor gave {error!r}")
        errors.raise_if_any()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        """Constructs the user's environment for the row, and calls its `init`."""
        env = await plugins.call(self._construct, row, max_turns)
        try:
            prompt = await _call_init(env, row.prompt)
            if _overrides_aggregate_metrics(env):
                self._warn_once(
                    "its aggregate_metrics is not called. Each number from get_metrics is averaged"
                )
            return _GymEpisode(env, prompt, max_turns or _own_max_turns(env), self._warn_once)
        except (Exception, asyncio.CancelledError):
            await _discard(env)  # The caller gets no episode to close.
            raise

    async def prompt(self, row: Row, max_turns: int | None) -> Messages:
        """Returns the row's own prompt. Only `init`, the user's code, knows what it adds."""
        return row.prompt

    async def _try_constructor(self, row: Row) -> None:
        async with asyncio.timeout(_TRIAL_SECONDS):
            env = await plugins.call(self._construct, copy.deepcopy(row), self._max_turns_for(row))
            await _discard(env)

    def _construct(self, row: Row, max_turns: int | None) -> Any:
        extras = dict(row.extras)
        if max_turns:
            extras["max_turns"] = max_turns
        config: Any = copy.deepcopy(self._config)
        if self._takes_omegaconf():
            omegaconf = importlib.import_module("omegaconf")
            config = omegaconf.OmegaConf.create(config, flags={"allow_objects": True})
        kwargs = {**copy.deepcopy(self._kwargs), "env_config": config, "extras": extras}
        return self._constructor(*self._args, **kwargs)

    def _takes_omegaconf(self) -> bool:
        """Returns whether the constructor may be skyrl_gym's, which expects a `DictConfig`."""
        package = sys.modules.get("skyrl_gym")
        if not package:
            return False
        return not isinstance(self._constructor, type) or issubclass(self._constructor, package.Env)


class _GymEpisode(Episode):
    def __init__(self, env: Any, prompt: Any, max_turns: int, warn: Callable[[str], None]) -> None:
        super().__init__(prompt, max_turns=max_turns)
        self._env = env
        self._warn = warn

    async def act(self, action: str) -> StepResult:
        result = await plugins.call(self._env.step, action)
        if not (isinstance(result, Mapping) and _STEP_KEYS.issubset(result)):
            raise BadResultError(
                f"step should return a dict with observations, reward and done, not {result!r:.120}"
            )
        if result.get("postprocessed_action") not in (None, action):
            self._warn(
                "its postprocessed_action is not used. "
                "The model sees and trains on the tokens that it sampled"
            )
        observations = result["observations"]
        return StepResult(
            () if observations is None else observations, result["reward"], result["done"]
        )

    async def close(self) -> dict[str, float]:
        try:
            metrics = await _call_optional(self._env, "get_metrics", default={})
        finally:
            await _call_optional(self._env, "close")
        if not isinstance(metrics, Mapping):
            raise BadResultError(f"get_metrics should return a dict, not {metrics!r:.120}")
        self.metrics.update(metrics)
        return await super().close()


async def _call_optional(env: Any, method: str, *args: Any, default: Any = None) -> Any:
    """Calls a sync or async method, or returns `default` if the environment lacks it."""
    if not hasattr(env, method):
        return default
    return await plugins.call(getattr(env, method), *args)


async def _call_init(env: Any, prompt: Messages) -> Any:
    """Returns the messages that the environment's `init` makes of a copy of the prompt."""
    messages = [dict(message) for message in prompt]
    result = await _call_optional(env, "init", messages, default=(messages, {}))
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and isinstance(result[0], list | tuple)):
        raise BadResultError(f"init should return (messages, metadata), not {result!r:.120}")
    return result[0]


async def _discard(env: Any) -> None:
    """Closes an environment that played no episode, and ignores any failure.

    Its `close` may count on an `init` that never ran or ended. A sync one goes on after the wait.
    """
    with contextlib.suppress(Exception):
        async with asyncio.timeout(_DISCARD_SECONDS):
            await _call_optional(env, "close")


def _own_max_turns(env: Any) -> int:
    # skyrl_gym's base class says 1 for every subclass that counts turns in its own way.
    max_turns = getattr(env, "max_turns", 1)
    return max_turns if isinstance(max_turns, int) and max_turns > 1 else _DEFAULT_MAX_TURNS


def _overrides_aggregate_metrics(env: Any) -> bool:
    return any(
        "aggregate_metrics" in vars(base)
        for base in type(env).__mro__
        if base.__name__ != "BaseTextEnv"
    )


def _filled_columns(extras: Mapping[str, Any]) -> frozenset[Any]:
    """Returns the names of the columns that have a value, with those of `reward_spec` nested."""
    columns: list[Any] = [name for name, value in extras.items() if value is not None]
    reward_spec = extras.get("reward_spec")
    if isinstance(reward_spec, Mapping):
        columns.append(_filled_columns(reward_spec))
    return frozenset(columns)


def _config_defaults(constructor: Callable[..., Any]) -> dict[str, Any]:
    """Returns the defaults of the dataclass that annotates `env_config`, as SkyRL fills them in."""
    parameter = inspect.signature(constructor).parameters.get("env_config")
    if parameter is None:
        return {}
    defaults = {}
    for annotation in (parameter.annotation, *typing.get_args(parameter.annotation)):
        if dataclasses.is_dataclass(annotation):
            for field in dataclasses.fields(annotation):
                if field.default is not dataclasses.MISSING:
                    defaults[field.name] = field.default
    return defaults
