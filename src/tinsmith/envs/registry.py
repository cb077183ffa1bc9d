"""Finds each row's environment by name, and holds one of each for the length of a run."""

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
    "aime": "tinsmith.envs.builtin.math.environment:Aime",
    "answer": "tinsmith.envs.builtin.answer:Answer",
    "code": "tinsmith.envs.builtin.code.environment:Code",
    "gsm8k": "tinsmith.envs.builtin.gsm8k:Gsm8k",
    "gsm8k_multi_turn": "tinsmith.envs.builtin.gsm8k:Gsm8kMultiTurn",
    "lcb": "tinsmith.envs.builtin.code.environment:Code",
    "llm_judge": "tinsmith.envs.builtin.judge:Judge",
    "math": "tinsmith.envs.builtin.math.environment:Math",
    "reasoning_gym": "tinsmith.envs.integrations.reasoning_gym:ReasoningGym",
    "search": "tinsmith.envs.builtin.search.environment:Search",
    "text2sql": "tinsmith.envs.builtin.text2sql.environment:Text2Sql",
}
_STOCK = "skyrl_gym/"  # before an id, asks for skyrl_gym's environment in the place of our built-in
_REWARD = "environment.reward"


class EnvironmentSettings(Settings):
    env_class: plugins.Plugin | None = None
    """For rows with no `env_class` of their own: a built-in, an id that is registered with `skyrl_gym`, or
    `module:Class`. Unset, the built-in for a `data_source` that verl grades, or else `answer`."""
    reward: plugins.Plugin | None = None
    """In the place of `env_class`: a function as `module:name`, or `"none"` to grade nothing."""
    max_turns: PositiveInt | None = None
    """The most replies in an episode. Unset, the row's `max_turns` or `extra_info.max_turns`, or else the
    environment's."""
    imports: list[str] = Field(default_factory=list)
    """Modules to import first, which call `skyrl_gym.register`."""
    config: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """A table for each environment, under its id. `module:Class` goes by `Class`. SkyRL's name for this key,
    `skyrl_gym`, also works."""

    @model_validator(mode="before")
    @classmethod
    def _accept_skyrls_spelling(cls, given: Any) -> Any:
        if isinstance(given, dict) and "skyrl_gym" in given:
            if given.get("config"):
                raise ValueError("skyrl_gym is another name for config, so give only one of them")
            given = dict(given)
            given["config"] = given.pop("skyrl_gym")
        return given

    @model_validator(mode="after")
    def _one_default(self) -> Self:
        if self.env_class is not None and self.reward is not None:
            raise ValueError(
                "set env_class or reward, not both: "
                "each says how to grade the rows with no env_class"
            )
        return self

    def is_user_defined(self, env_class: str | None) -> bool:
        """Says whether an environment of the user's plays a row that has this `env_class`."""
        name = env_class or (self.env_class and plugins.name_of(self.env_class))
        return bool(name) and name not in BUILT_INS


class EnvironmentRegistry:
    def __init__(self, settings: EnvironmentSettings, *, needs_reward: bool = True) -> None:
        self._settings = settings
        self._needs_reward = needs_reward
        self._made: dict[str, Environment] = {}
        self._named = plugins.name_of(settings.env_class or "answer")
        self._default = _REWARD if settings.reward else _bare(self._named)
        for module in settings.imports:
            try:
                importlib.import_module(module)
            except Exception as error:  # importing runs the user's code
                cause = f"{type(error).__name__}: {error}"
                raise UserError(
                    f"environment.imports: cannot import {module!r}: {cause}"
                ) from error

    async def check(self, rows: Sequence[Row], *, whole: bool = True) -> None:
        """Call it once, with all of the run's rows. If they are not the `whole`, settings that none uses are let be."""
        by_name: dict[str, list[Row]] = {}
        for row in rows:
            by_name.setdefault(self._name(row), []).append(row)
        problems = ErrorCollector()
        problems.map(
            by_name.values(),
            lambda each: self._environment(max(each, key=lambda row: row.env_from_config)),
        )
        if whole and rows and not problems:
            with problems.collect():
                self._refuse_idle(list(by_name))
        for name, its_rows in by_name.items():
            environment = self._made.get(name)
            if environment is None:
                continue
            if environment.multi_turn:
                problems.map(its_rows, self._max_turns)
            with problems.collect():
                await environment.check(its_rows)
        problems.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...] | None:
        """Names the columns read beside the prompt and the answer. None means that the user's code has them all."""
        environment = self._environment(row)
        own = environment.columns(row)
        if own is None or not environment.multi_turn or self._settings.max_turns:
            return own
        return (*own, "max_turns", *(["extra_info"] if _nested_max_turns(row) is not None else []))

    async def open(self, row: Row) -> Episode:
        environment = self._environment(row)
        episode = await environment.open(
            copy.deepcopy(row), self._max_turns(row) if environment.multi_turn else None
        )
        if plugins.name_of(type(environment)) in BUILT_INS.values():
            episode.wrong_reward = environment.wrong
        episode.can_pass = not (self._settings.reward == "none" and self._name(row) == _REWARD)
        return episode

    async def prompt(self, row: Row) -> Messages:
        """What the row's episodes will begin with, as far as that is known without running the user's code."""
        environment = self._environment(row)
        return await environment.prompt(
            row, self._max_turns(row) if environment.multi_turn else None
        )

    def is_multi_turn(self, row: Row) -> bool:
        return self._environment(row).multi_turn and self._max_turns(row) != 1

    def lacks_reward(self, row: Row) -> bool:
        """Whether nothing grades the row's replies, in a run that has nothing else to learn from."""
        return self._needs_reward and self._settings.reward == "none" and self._name(row) == _REWARD

    def close(self) -> None:
        while self._made:
            self._made.popitem()[1].close()

    def _name(self, row: Row) -> str:
        if not (row.env_class or self._settings.env_class or self._settings.reward):
            return built_in_for(row, self._settings.config)
        if not row.env_class or (self._settings.env_class and row.env_class == self._named):
            return self._default
        return row.env_class

    def _max_turns(self, row: Row) -> int | None:
        for given in (
            self._settings.max_turns,
            row.extras.get("max_turns"),
            _nested_max_turns(row),
        ):
            if given not in (None, ""):
                text = str(given).removesuffix(".0")
                if not text.isdecimal() or int(text) < 1:
                    raise row_error(
                        row, f"max_turns should be a whole number above 0, not {given!r:.80}"
                    )
                return int(text)
        return None

    def _environment(self, row: Row) -> Environment:
        name = self._name(row)
        if name not in self._made:
            self._made[name] = self._make(name, row)
        return self._made[name]

    def _make(self, name: str, row: Row) -> Environment:
        settings, is_default = self._settings, name == self._default
        if is_default and settings.reward:
            return _Rewarded(settings.reward)
        key = next((key for key in self._keys(name) if key in settings.config), _bare(name))
        config, table = settings.config.get(key, {}), f"environment.config.{key}"
        if is_default and settings.env_class and ":" in self._named:
            creator = plugins.load(settings.env_class, "environment.env_class")
        elif row.env_from_config and ":" in name:
            creator = plugins.load(name, "a source's env_class")
        else:
            try:
                creator = _find(
                    self._named if is_default else name, in_config=is_default or row.env_from_config
                )
            except UserError as error:
                where = "environment.env_class" if is_default else row.origin or "a row"
                raise UserError(f"{where}: {error}") from error.__cause__
        if isinstance(creator, type) and issubclass(creator, Environment):
            return creator(config, table)
        return skyrl_gym.Gym(creator, config, name, self._max_turns)

    def _keys(self, name: str) -> list[str]:
        """The names under which `config` may have an environment's table."""
        if name == _REWARD:
            return []
        return [_bare(name), self._named if name == self._default else name]

    def _refuse_idle(self, names: list[str]) -> None:
        settings, used = self._settings, ", ".join(names)
        if (settings.env_class or settings.reward) and self._default not in names:
            raise UserError(
                f"environment.{'reward' if settings.reward else 'env_class'} has no effect, "
                "since every row names "
                f"its own env_class ({used}). Remove the key or, "
                "to use it for the rows of a source, give that "
                'as {source = "...", env_class = "default"}'
            )
        for key in settings.config:
            if not any(key in self._keys(name) for name in names):
                raise UserError(
                    f"environment.config.{key} has no effect, since no row uses it. They use: "
                    f"{used}"
                )
        if (settings.max_turns or 1) > 1 and not any(self._made[name].multi_turn for name in names):
            raise UserError(
                f"environment.max_turns has no effect, since these take only one turn: {used}"
            )


def _nested_max_turns(row: Row) -> Any:
    info = row.extras.get("extra_info")
    return info.get("max_turns") if isinstance(info, dict) else None


def _bare(name: str) -> str:
    """A class goes by its own name."""
    return name.replace(":", ".").rpartition(".")[2] if ":" in name else name.removeprefix(_STOCK)


def _find(name: str, *, in_config: bool) -> Any:
    """A user's own `register` comes first, then our built-ins, then what skyrl_gym itself registers."""
    if ":" in name:
        raise UserError(
            f"a data file cannot name code to import, as env_class {name!r:.80} does. "
            "Name it in the config, as the env_class of its source, "
            "or register it in a module of environment.imports"
        )
    if name in BUILT_INS and not skyrl_gym.registered_by_user(name):
        return plugins.load(BUILT_INS[name], name)
    bare, registered = name.removeprefix(_STOCK), skyrl_gym.registry()
    if bare in registered:
        return skyrl_gym.creator(bare, in_config=in_config)
    if not registered and name != bare:
        raise UserError(f"{name} needs skyrl_gym: pip install skyrl-gym")
    known = {*registered, *(BUILT_INS if name == bare else ())}
    reject_unknown(
        "environment",
        [bare],
        known,
        "If a module of yours registers it, add that to environment.imports",
    )


class _Rewarded(Environment):
    def __init__(self, reward: plugins.Plugin) -> None:
        self._reward = (
            _nothing if reward == "none" else plugins.load_function(reward, _REWARD, "reply", "row")
        )

    def columns(self, row: Row) -> tuple[str, ...] | None:
        return () if self._reward is _nothing else None

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        return SingleTurnEpisode(row.prompt, lambda reply: plugins.call(self._reward, reply, row))


async def _nothing(reply: str, row: Row) -> float:
    return 0.0
