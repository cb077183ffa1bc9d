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

# In a run's stored config, this follows the name of an object that the name alone would not
# rebuild, such as a `functools.partial`.
FROM_PYTHON = " <object from Python>"


def name_of(plugin: Any) -> str:
    """Returns `module:name` for a function or class, a partial's function or an object's class."""
    if isinstance(plugin, str):
        return plugin
    named = plugin if hasattr(plugin, "__qualname__") else getattr(plugin, "func", type(plugin))
    return f"{named.__module__}:{named.__qualname__}"


def stored_name(plugin: Any) -> str:
    """Returns the name for a run's config, with `FROM_PYTHON` if it would load something else."""
    name = name_of(plugin)
    if isinstance(plugin, str):
        return name
    module, _, qualified_name = name.partition(":")
    try:
        resolved = functools.reduce(getattr, qualified_name.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        return name
    return name if resolved == plugin else name + FROM_PYTHON


def _validate_plugin(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and value)):
        raise ValueError(f'should be a name, such as "module:name", not {value!r:.80}')
    return value


# The type of a setting that holds a built-in's name, `module:name` or, from Python, the object.
Plugin = Annotated[
    str | Callable[..., Any], PlainValidator(_validate_plugin), PlainSerializer(stored_name)
]


def load_function(plugin: Plugin, key: str, *parameter_names: str) -> Callable[..., Any]:
    """Loads a plug-in like `load`, and checks that it takes this many positional arguments."""
    function = load(plugin, key)
    try:
        inspect.signature(function).bind(*parameter_names)
    except TypeError as error:
        raise UserError(
            f"{key}: {name_of(plugin)} should take ({', '.join(parameter_names)}): {error}"
        ) from None
    return function


def load(plugin: Plugin, key: str) -> Callable[..., Any]:
    """Imports the function or class that `plugin` names, or raises `UserError`.

    `key` is the config key that names it, for error messages.
    """
    if callable(plugin):
        return plugin
    if ":" not in plugin:
        raise UserError(f'{key} should be "module:name", not {plugin!r}')
    if plugin.endswith(FROM_PYTHON):
        raise _python_object_error(key, plugin.removesuffix(FROM_PYTHON))
    try:
        loaded: Callable[..., Any] = pkgutil.resolve_name(plugin)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise _import_error(key, plugin, error) from error
    if not callable(loaded):
        raise UserError(f"{key}: {plugin!r} is neither a function nor a class")
    return loaded


def _import_error(key: str, plugin: str, error: Exception) -> UserError:
    """Returns the error that best explains why a plug-in could not be imported."""
    module, _, name = plugin.partition(":")
    if module == "__main__" or "<" in name:  # It was a script's function, a local or a lambda.
        return _python_object_error(key, plugin)
    stem = module.removesuffix(".py")
    is_file_name = module.endswith(".py") and getattr(error, "name", None) in (module, stem)
    if "/" in module or is_file_name:
        suggestion = f"{stem.rpartition('/')[2]}:{name}"
        return UserError(
            f"{key}: {plugin!r} names a file, not a module. Write {suggestion!r}, "
            "with the file beside the config, or its folder as module_path"
        )
    return UserError(f"{key}: cannot load {plugin!r}: {type(error).__name__}: {error}")


def _python_object_error(key: str, name: str) -> UserError:
    return UserError(
        f"{key} was given as a Python object, which the name {name!r} cannot load. "
        f"Give it again, in Python or as {key}=module:name"
    )


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a sync or an async function without blocking the event loop, and returns its result.

    A sync function gets a daemon thread of its own. A call that never returns therefore holds up
    neither a thread pool nor the process's exit.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except (SystemExit, StopIteration) as error:
            # The first would end the event loop, and asyncio's futures reject the second.
            future.set_exception(RuntimeError(f"{name_of(function)} raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result
