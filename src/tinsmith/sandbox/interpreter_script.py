"""The script behind a sandbox's interpreter, which runs pieces of code in one lasting namespace.

Each line of its input is a JSON string of code. After each, the script stops itself with SIGSTOP,
which tells the supervisor that all the output has been written.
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


def execute(code: str, filename: str, namespace: dict[str, object]) -> None:
    """Runs the code, and prints the value of a last expression or else the traceback."""
    # Tracebacks take their source lines from this cache.
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    importlib.invalidate_caches()  # Another tool may have written a module.
    try:
        body = compile(code, filename, "exec", ast.PyCF_ONLY_AST).body  # type: ignore[attr-defined]
        last_expression = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), filename, "exec"), namespace)
        exec(compile(ast.Interactive(last_expression), filename, "single"), namespace)
    except Exception as error:
        frames_below_this = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, frames_below_this)


def main() -> None:
    """Runs each piece of code that arrives, until the input ends."""
    requests = os.fdopen(os.dup(0))
    pid = os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # The folder joins the path only now, so that a json.py in it cannot replace our imports.
    sys.path.insert(0, os.getcwd())
    # The code runs as `__main__`, so that what it defines can be pickled.
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    for number, line in enumerate(requests, 1):
        execute(json.loads(line), f"<call {number}>", vars(module))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # The code may have closed or replaced it.
                stream.flush()
        if os.getpid() != pid:  # The code forked, and this is the child.
            os._exit(0)
        os.kill(pid, signal.SIGSTOP)


if __name__ == "__main__":
    main()
