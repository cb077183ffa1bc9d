"""Finds and calls the code that a user names in a config as `module:name`."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from tinsmith.core.errors import UserError

FROM_PYTHON = (
    " <object from Python>"  # follows a stored name that stands for only a part of what was given
)


def name_of(plugin: Any) -> str:
    if isinstance(plugin, str):
        return plugin
    named = plugin if hasattr(plugin, "__qualname__") else getattr(plugin, "func", type(plugin))
    return f"{named.__module__}:{named.__qualname__}"


def stored_name(plugin: Any) -> str:
    """Returns the name for a run's config, marked if it would load something else, as a partial's would."""
    name = name_of(plugin)
    if isinstance(plugin, str):
        return name
    module, _, path = name.partition(":")
    try:
        found = functools.reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        return name
    return name if found == plugin else name + FROM_PYTHON


def _name_or_callable(given: Any) -> Any:
    if not (callable(given) or (isinstance(given, str) and given)):
        raise ValueError(f'should be a name, such as "module:name", not {given!r:.80}')
    return given


# A setting that holds a built-in's name, `module:name` or, from Python, the object itself.
Plugin = Annotated[
    str | Callable[..., Any], PlainValidator(_name_or_callable), PlainSerializer(stored_name)
]


def load_function(plugin: Plugin, key: str, *arguments: str) -> Callable[..., Any]:
    """One that can be called with these arguments."""
    function = load(plugin, key)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise UserError(
            f"{key}: {name_of(plugin)} should take ({', '.join(arguments)}): {error}"
        ) from None
    return function


def load(plugin: Plugin, key: str) -> Callable[..., Any]:
    """`key` is where the config names it."""
    if callable(plugin):
        return plugin
    if ":" not in plugin:
        raise UserError(f'{key} should be "module:name", not {plugin!r}')
    if plugin.endswith(FROM_PYTHON):
        raise _only_in_python(key, plugin.removesuffix(FROM_PYTHON))
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(plugin)
    except Exception as error:  # importing runs the user's code
        module, _, name = plugin.partition(":")
        if module == "__main__" or "<" in name:
            raise _only_in_python(key, plugin) from error
        if "/" in module or (
            module.endswith(".py") and getattr(error, "name", None) in (module, module[:-3])
        ):
            meant = f"{module.removesuffix('.py').rpartition('/')[2]}:{name}"
            raise UserError(
                f"{key}: {plugin!r} names a file, not a module. Write {meant!r}, "
                "with the file beside the config, or "
                "its folder as module_path"
            ) from error
        raise UserError(
            f"{key}: cannot load {plugin!r}: {type(error).__name__}: {error}"
        ) from error
    if not callable(found):
        raise UserError(f"{key}: {plugin!r} is neither a function nor a class")
    return found


def _only_in_python(key: str, name: str) -> UserError:
    return UserError(
        f"{key} was given as a Python object, which the name {name!r} cannot load. Give it again, "
        "in Python or as "
        f"{key}=module:name"
    )


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs sync or async code without blocking the loop.

    Sync code gets a thread of its own, so that a call which never returns holds up neither a pool nor the exit.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except (
            SystemExit,
            StopIteration,
        ) as error:  # the first would end the loop, and a future refuses the second
            outcome.set_exception(RuntimeError(f"{name_of(function)} raised {error!r}"))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result
