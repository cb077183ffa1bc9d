"""Finds each row's environment by its id, and holds one of each for the length of a run."""

import copy
import importlib
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError, reject_unknown
from tinsmith.core.rows import Messages, Row
from tinsmith.core.settings import Settings
from tinsmith.envs.base import Environment, Episode, SingleTurnEpisode, row_error
from tinsmith.envs.data_sources import built_in_for
from tinsmith.envs.integrations import skyrl_gym
from tinsmith.system import plugins

# Each is a subclass of `Environment`, and is imported only when a row needs it.
BUILT_INS = {
    "aime": "tinsmith.envs.builtin.math.environment:AimeEnvironment",
    "answer": "tinsmith.envs.builtin.answer:AnswerEnvironment",
    "code": "tinsmith.envs.builtin.code.environment:CodeEnvironment",
    "gsm8k": "tinsmith.envs.builtin.gsm8k:Gsm8kEnvironment",
    "gsm8k_multi_turn": "tinsmith.envs.builtin.gsm8k:Gsm8kMultiTurnEnvironment",
    "lcb": "tinsmith.envs.builtin.code.environment:CodeEnvironment",
    "llm_judge": "tinsmith.envs.builtin.judge:JudgeEnvironment",
    "math": "tinsmith.envs.builtin.math.environment:MathEnvironment",
    "reasoning_gym": "tinsmith.envs.integrations.reasoning_gym:ReasoningGymEnvironment",
    "search": "tinsmith.envs.builtin.search.environment:SearchEnvironment",
    "text2sql": "tinsmith.envs.builtin.text2sql.environment:Text2SqlEnvironment",
}
# Before an id, this asks for skyrl_gym's own environment in place of our built-in.
_SKYRL_PREFIX = "skyrl_gym/"
# The config key of a reward function, which also serves as the id of its environment.
_REWARD_ID = "environment.reward"


class EnvironmentSettings(Settings):
    """The `[environment]` table."""

    env_class: plugins.Plugin | None = None
    """For rows with no `env_class` of their own: a built-in, an id that is registered with
    `skyrl_gym`, or `module:Class`. Unset, the built-in for a `data_source` that verl grades, or
    else `answer`."""
    reward: plugins.Plugin | None = None
    """In the place of `env_class`: a function as `module:name`, or `"none"` to grade nothing."""
    max_turns: PositiveInt | None = None
    """The most replies in an episode. Unset, the row's `max_turns` or `extra_info.max_turns`, or
    else the environment's."""
    imports: list[str] = Field(default_factory=list)
    """Modules to import first, which call `skyrl_gym.register`."""
    config: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """A table for each environment, under its id. `module:Class` goes by `Class`. SkyRL's name for
    this key, `skyrl_gym`, also works."""

    @model_validator(mode="before")
    @classmethod
    def _accept_skyrl_key(cls, table: Any) -> Any:
        if isinstance(table, dict) and "skyrl_gym" in table:
            if table.get("config"):
                raise ValueError("skyrl_gym is another name for config, so give only one of them")
            table = dict(table)
            table["config"] = table.pop("skyrl_gym")
        return table

    @model_validator(mode="after")
    def _check_one_default(self) -> Self:
        if self.env_class is not None and self.reward is not None:
            raise ValueError(
                "set env_class or reward, not both: "
                "each says how to grade the rows with no env_class"
            )
        return self

    def is_user_defined(self, env_class: str | None) -> bool:
        """Returns whether a row with this `env_class` gets an environment that is no built-in."""
        name = env_class or (self.env_class and plugins.name_of(self.env_class))
        return bool(name) and name not in BUILT_INS


class EnvironmentRegistry:
    """A run's environments by id. Each is made when a row first needs it.

    `needs_reward` is false for a run that can learn without rewards, such as from a teacher.
    """

    def __init__(self, settings: EnvironmentSettings, *, needs_reward: bool = True) -> None:
        self._settings = settings
        self._needs_reward = needs_reward
        self._environments: dict[str, Environment] = {}
        # The name is as the config spells it, and the id is its short form.
        self._default_name = plugins.name_of(settings.env_class or "answer")
        self._default_id = _REWARD_ID if settings.reward else _short_name(self._default_name)
        for module in settings.imports:
            _import_user_module(module)

    async def check(self, rows: Sequence[Row], *, has_every_row: bool = True) -> None:
        """Has each environment check its rows, and raises one `UserError` with every problem.

        Call this once. With `has_every_row`, a setting that no row uses is also a problem.
        """
        rows_by_id: dict[str, list[Row]] = {}
        for row in rows:
            rows_by_id.setdefault(self._id_for(row), []).append(row)
        errors = ErrorCollector()
        errors.map(rows_by_id.values(), self._create_for_rows)
        if has_every_row and rows and not errors:
            with errors.collect():
                self._check_unused_settings(list(rows_by_id))
        for env_id, env_rows in rows_by_id.items():
            environment = self._environments.get(env_id)
            if environment is None:
                continue
            if environment.multi_turn:
                errors.map(env_rows, self._max_turns)
            with errors.collect():
                await environment.check(env_rows)
        errors.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...] | None:
        """Returns the columns that are read beside the prompt and the answer.

        None means that the user's code gets them all.
        """
        environment = self._environment_for(row)
        columns = environment.columns(row)
        if columns is None or not environment.multi_turn or self._settings.max_turns:
            return columns
        if _nested_max_turns(row) is None:
            return (*columns, "max_turns")
        return (*columns, "max_turns", "extra_info")

    async def open(self, row: Row) -> Episode:
        """Starts an episode on a copy of the row."""
        environment = self._environment_for(row)
        max_turns = self._max_turns(row) if environment.multi_turn else None
        episode = await environment.open(copy.deepcopy(row), max_turns)
        if plugins.name_of(type(environment)) in BUILT_INS.values():
            episode.wrong_reward = environment.wrong_reward
        episode.can_pass = not self._is_ungraded(row)
        return episode

    async def prompt(self, row: Row) -> Messages:
        """Returns what the row's episodes begin with, as far as is known without user code."""
        environment = self._environment_for(row)
        max_turns = self._max_turns(row) if environment.multi_turn else None
        return await environment.prompt(row, max_turns)

    def is_multi_turn(self, row: Row) -> bool:
        """Returns whether the row's episodes may take more than one turn."""
        return self._environment_for(row).multi_turn and self._max_turns(row) != 1

    def lacks_reward(self, row: Row) -> bool:
        """Returns whether nothing grades the row, in a run that has nothing else to learn from."""
        return self._needs_reward and self._is_ungraded(row)

    def close(self) -> None:
        while self._environments:
            _, environment = self._environments.popitem()
            environment.close()

    def _is_ungraded(self, row: Row) -> bool:
        return self._settings.reward == "none" and self._id_for(row) == _REWARD_ID

    def _id_for(self, row: Row) -> str:
        """Returns the row's `env_class`, or else the config's default, or else a built-in's id."""
        settings = self._settings
        if not (row.env_class or settings.env_class or settings.reward):
            return built_in_for(row, settings.config)
        if not row.env_class or (settings.env_class and row.env_class == self._default_name):
            return self._default_id
        return row.env_class

    def _max_turns(self, row: Row) -> int | None:
        """Returns the limit that the config sets, or else the row, or else None."""
        candidates = (self._settings.max_turns, row.extras.get("max_turns"), _nested_max_turns(row))
        for value in candidates:
            if value in (None, ""):
                continue
            text = str(value).removesuffix(".0")
            if not text.isdecimal() or int(text) < 1:
                cause = f"max_turns should be a whole number above 0, not {value!r:.80}"
                raise row_error(row, cause)
            return int(text)
        return None

    def _create_for_rows(self, rows: Sequence[Row]) -> None:
        """Makes the environment that the rows share.

        Only the config may name code to import, so a row whose id came from there is preferred.
        """
        self._environment_for(max(rows, key=lambda row: row.env_from_config))

    def _environment_for(self, row: Row) -> Environment:
        env_id = self._id_for(row)
        if env_id not in self._environments:
            self._environments[env_id] = self._create(env_id, row)
        return self._environments[env_id]

    def _create(self, env_id: str, row: Row) -> Environment:
        settings = self._settings
        if env_id == self._default_id and settings.reward:
            return _RewardFunctionEnvironment(settings.reward)
        configured_keys = [key for key in self._config_keys(env_id) if key in settings.config]
        key = configured_keys[0] if configured_keys else _short_name(env_id)
        config = settings.config.get(key, {})
        factory = self._load_factory(env_id, row)
        if isinstance(factory, type) and issubclass(factory, Environment):
            return factory(config, f"environment.config.{key}")
        return skyrl_gym.GymEnvironment(factory, config, env_id, self._max_turns)

    def _load_factory(self, env_id: str, row: Row) -> Any:
        """Returns a subclass of `Environment`, or a constructor in skyrl_gym's style."""
        is_default = env_id == self._default_id
        if is_default and self._settings.env_class and ":" in self._default_name:
            return plugins.load(self._settings.env_class, "environment.env_class")
        if row.env_from_config and ":" in env_id:
            return plugins.load(env_id, "a source's env_class")
        name = self._default_name if is_default else env_id
        try:
            return _look_up(name, in_config=is_default or row.env_from_config)
        except UserError as error:
            where = "environment.env_class" if is_default else row.origin or "a row"
            raise UserError(f"{where}: {error}") from error.__cause__

    def _config_keys(self, env_id: str) -> list[str]:
        """Returns the keys of `environment.config` that may hold this environment's table."""
        if env_id == _REWARD_ID:
            return []
        full_name = self._default_name if env_id == self._default_id else env_id
        return [_short_name(env_id), full_name]

    def _check_unused_settings(self, env_ids: list[str]) -> None:
        """Raises `UserError` for a setting that has no effect on any of these environments."""
        settings = self._settings
        used = ", ".join(env_ids)
        if (settings.env_class or settings.reward) and self._default_id not in env_ids:
            key = "reward" if settings.reward else "env_class"
            raise UserError(
                f"environment.{key} has no effect, since every row names its own env_class "
                f"({used}). Remove the key or, to use it for the rows of a source, give that "
                'as {source = "...", env_class = "default"}'
            )
        for key in settings.config:
            if not any(key in self._config_keys(env_id) for env_id in env_ids):
                raise UserError(
                    f"environment.config.{key} has no effect, since no row uses it. "
                    f"They use: {used}"
                )
        has_multi_turn = any(self._environments[env_id].multi_turn for env_id in env_ids)
        if (settings.max_turns or 1) > 1 and not has_multi_turn:
            raise UserError(
                f"environment.max_turns has no effect, since these take only one turn: {used}"
            )


def _import_user_module(module: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:  # Importing runs the user's code.
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"environment.imports: cannot import {module!r}: {cause}") from error


def _nested_max_turns(row: Row) -> Any:
    """Returns the row's `extra_info.max_turns`, or None."""
    extra_info = row.extras.get("extra_info")
    return extra_info.get("max_turns") if isinstance(extra_info, dict) else None


def _short_name(name: str) -> str:
    """Returns `Class` for `module:Class`, and `gsm8k` for `skyrl_gym/gsm8k`."""
    if ":" in name:
        return name.replace(":", ".").rpartition(".")[2]
    return name.removeprefix(_SKYRL_PREFIX)


def _look_up(name: str, *, in_config: bool) -> Any:
    """Returns the factory for an id. `in_config` is false if the id comes from a data file.

    What the user registered with skyrl_gym comes first, then our built-ins, then skyrl_gym's own.
    """
    if ":" in name:
        raise UserError(
            f"a data file cannot name code to import, as env_class {name!r:.80} does. "
            "Name it in the config, as the env_class of its source, "
            "or register it in a module of environment.imports"
        )
    if name in BUILT_INS and not skyrl_gym.registered_by_user(name):
        return plugins.load(BUILT_INS[name], name)
    env_id = name.removeprefix(_SKYRL_PREFIX)
    has_prefix = name != env_id
    registered = skyrl_gym.registry()
    if env_id in registered:
        return skyrl_gym.load_factory(env_id, in_config=in_config)
    if has_prefix and not registered:
        raise UserError(f"{name} needs skyrl_gym: pip install skyrl-gym")
    known = set(registered) if has_prefix else {*registered, *BUILT_INS}
    remedy = "If a module of yours registers it, add that to environment.imports"
    reject_unknown("environment", [env_id], known, remedy)


class _RewardFunctionEnvironment(Environment):
    """Grades one reply with the user's `environment.reward`, or gives 0 if that is "none"."""

    def __init__(self, reward: plugins.Plugin) -> None:
        self._reward: Any = _zero_reward
        if reward != "none":
            self._reward = plugins.load_function(reward, _REWARD_ID, "reply", "row")

    def columns(self, row: Row) -> tuple[str, ...] | None:
        return () if self._reward is _zero_reward else None

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        return SingleTurnEpisode(row.prompt, lambda reply: plugins.call(self._reward, reply, row))


async def _zero_reward(reply: str, row: Row) -> float:
    return 0.0
