"""A script for the sandbox: it runs each line of its input, a JSON string of code, in one lasting namespace.

It stops itself after each, which tells the supervisor that all the output is there.
"""

import ast
import contextlib
import importlib
import json
import linecache
import os
import signal
import sys
import traceback
import types


def execute(code: str, name: str, namespace: dict[str, object]) -> None:
    """Shows the value of a last expression."""
    linecache.cache[name] = (
        len(code),
        None,
        code.splitlines(keepends=True),
        name,
    )  # for tracebacks
    importlib.invalidate_caches()  # another tool may have written a module
    try:
        body = compile(code, name, "exec", ast.PyCF_ONLY_AST).body  # type: ignore[attr-defined]
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), name, "exec"), namespace)
        exec(compile(ast.Interactive(last), name, "single"), namespace)
    except Exception as error:
        traceback.print_exception(
            type(error), error, error.__traceback__ and error.__traceback__.tb_next
        )


def main() -> None:
    requests, pid = os.fdopen(os.dup(0)), os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path.insert(0, os.getcwd())  # only now, so that a json.py there is not ours
    # As `__main__`, so that what the code defines can be pickled.
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    for number, line in enumerate(requests, 1):
        execute(json.loads(line), f"<call {number}>", vars(module))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the code may have closed or replaced it
                stream.flush()
        if os.getpid() != pid:  # it forked
            os._exit(0)
        os.kill(pid, signal.SIGSTOP)


if __name__ == "__main__":
    main()
