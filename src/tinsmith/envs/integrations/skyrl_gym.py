"""Runs an environment that was written for `skyrl_gym`, or any class with the same methods, sync or async."""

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
from tinsmith.envs.base import Environment, Episode, Step, row_error
from tinsmith.system import plugins

_log = logging.getLogger(__name__)

_UNSANDBOXED = ("lcb", "searchcode")
_OPEN_ENDED = 100  # turns, for an environment that states no limit
_TRIAL_SECONDS = 10
_DISCARD_SECONDS = 2


def registry() -> Mapping[str, Any]:
    if importlib.util.find_spec("skyrl_gym") is None:
        return {}
    specs: Mapping[str, Any] = importlib.import_module("skyrl_gym").registry
    return specs


def registered_by_user(name: str) -> bool:
    """Nobody has registered anything unless the package is imported already, and importing it is slow."""
    spec = registry().get(name) if sys.modules.get("skyrl_gym") else None
    return spec is not None and bool(
        spec.kwargs or not str(spec.entry_point).startswith("skyrl_gym.envs.")
    )


def creator(name: str, *, in_config: bool) -> Callable[..., Any]:
    if name in _UNSANDBOXED and not in_config and not registered_by_user(name):
        raise UserError(
            f"skyrl_gym's {name} runs the model's code with no sandbox. "
            f'To allow that, set environment.env_class = "skyrl_gym/{name}"'
        )
    spec = registry()[name]
    return functools.partial(
        plugins.load(spec.entry_point, f"the entry point of {name}"), **spec.kwargs
    )


class Gym(Environment):
    multi_turn = True

    def __init__(
        self,
        create: Callable[..., Any],
        config: Mapping[str, Any],
        name: str,
        max_turns: Callable[[Row], int | None],
    ) -> None:
        self._name = name
        self._max_turns = max_turns
        self._create = create.func if isinstance(create, functools.partial) else create
        self._args = create.args if isinstance(create, functools.partial) else ()
        self._kwargs = create.keywords if isinstance(create, functools.partial) else {}
        self._config = {**_defaults(self._create), **self._kwargs.get("env_config", {}), **config}
        self._warn = functools.cache(
            lambda message: _log.warning("environment %s: %s", name, message)
        )
        try:
            inspect.signature(create).bind(env_config=None, extras=None)
        except TypeError as error:
            raise UserError(
                f"environment {name} should take (env_config, extras): {error}. "
                "A function that grades a reply belongs in environment.reward"
            ) from None

    async def check(self, rows: Sequence[Row]) -> None:
        """Only the constructor knows what it needs, so it is tried on one row for each set of filled columns."""
        problems = ErrorCollector()
        for row in {_columns(row.extras): row for row in reversed(rows)}.values():
            try:
                async with asyncio.timeout(_TRIAL_SECONDS):
                    await self._discard(
                        await plugins.call(
                            self._construct, copy.deepcopy(row), self._max_turns(row)
                        )
                    )
            except (AssertionError, AttributeError, KeyError, TypeError) as error:
                cause = f"{type(error).__name__}: {error}"
                remedy = ". Set environment.max_turns" if "max_turns" in cause else ""
                problem = row_error(
                    row, f"environment {self._name} cannot be made for this row: {cause}{remedy}"
                )
                problem.__cause__ = error
                problems.add(problem)
            except (
                Exception
            ) as error:  # this may pass, and the rollouts will count it if it does not
                self._warn(f"a trial of its constructor gave {error!r}")
        problems.raise_if_any()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        env = await plugins.call(self._construct, row, max_turns)
        try:
            prompt = [dict(message) for message in row.prompt]
            started = await _call(env, "init", prompt, otherwise=(prompt, {}))
            if not (
                isinstance(started, tuple | list)
                and len(started) == 2
                and isinstance(started[0], list | tuple)
            ):
                raise BadResultError(
                    f"init should return (messages, metadata), not {started!r:.120}"
                )
            if _aggregates(env):
                self._warn(
                    "its aggregate_metrics is not called. Each number from get_metrics is averaged"
                )
            # The base class says 1 for every subclass that counts turns in its own way.
            own = getattr(env, "max_turns", 1)
            limit = max_turns or (own if isinstance(own, int) and own > 1 else _OPEN_ENDED)
            return _Episode(env, started[0], limit, self._warn)
        except (Exception, asyncio.CancelledError):  # the caller has no episode to close
            await self._discard(env)
            raise

    async def prompt(self, row: Row, max_turns: int | None) -> Messages:
        """Only `init` knows what it adds, and it is the user's code."""
        return row.prompt

    async def _discard(self, env: Any) -> None:
        """Its `close` may count on an `init` that never ran or ended. A sync one goes on after the wait."""
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_DISCARD_SECONDS):
                await _call(env, "close")

    def _construct(self, row: Row, max_turns: int | None) -> Any:
        extras = {**row.extras, **({"max_turns": max_turns} if max_turns else {})}
        config: Any = copy.deepcopy(self._config)
        package = sys.modules.get("skyrl_gym")
        if package and (
            not isinstance(self._create, type) or issubclass(self._create, package.Env)
        ):
            config = importlib.import_module("omegaconf").OmegaConf.create(
                config, flags={"allow_objects": True}
            )
        return self._create(
            *self._args, **{**copy.deepcopy(self._kwargs), "env_config": config, "extras": extras}
        )


class _Episode(Episode):
    def __init__(self, env: Any, prompt: Any, max_turns: int, warn: Callable[[str], None]) -> None:
        super().__init__(prompt, max_turns=max_turns)
        self._env = env
        self._warn = warn

    async def act(self, action: str) -> Step:
        result = await plugins.call(self._env.step, action)
        if (
            not isinstance(result, Mapping)
            or not {"observations", "reward", "done"} <= result.keys()
        ):
            raise BadResultError(
                f"step should return a dict with observations, reward and done, not {result!r:.120}"
            )
        if result.get("postprocessed_action") not in (None, action):
            self._warn(
                "its postprocessed_action is not used. "
                "The model sees and trains on the tokens that it sampled"
            )
        observations = result["observations"]
        return Step(() if observations is None else observations, result["reward"], result["done"])

    async def close(self) -> dict[str, float]:
        try:
            metrics = await _call(self._env, "get_metrics", otherwise={})
        finally:
            await _call(self._env, "close")
        if not isinstance(metrics, Mapping):
            raise BadResultError(f"get_metrics should return a dict, not {metrics!r:.120}")
        self.metrics.update(metrics)
        return await super().close()


async def _call(env: Any, method: str, *args: Any, otherwise: Any = None) -> Any:
    return await plugins.call(getattr(env, method), *args) if hasattr(env, method) else otherwise


def _aggregates(env: Any) -> bool:
    return any(
        "aggregate_metrics" in vars(kind)
        for kind in type(env).__mro__
        if kind.__name__ != "BaseTextEnv"
    )


def _columns(extras: Mapping[str, Any]) -> frozenset[Any]:
    filled = {name: value for name, value in extras.items() if value is not None}
    spec = filled.get("reward_spec")
    return frozenset([*filled, *([_columns(spec)] if isinstance(spec, Mapping) else [])])


def _defaults(create: Callable[..., Any]) -> dict[str, Any]:
    """SkyRL's trainer fills in the defaults of the dataclass with which `env_config` is annotated."""
    parameter = inspect.signature(create).parameters.get("env_config")
    kinds = (parameter.annotation, *typing.get_args(parameter.annotation)) if parameter else ()
    fields = [
        field
        for kind in kinds
        if dataclasses.is_dataclass(kind)
        for field in dataclasses.fields(kind)
    ]
    return {
        field.name: field.default for field in fields if field.default is not dataclasses.MISSING
    }
