"""Makes the modules that a config names importable, also after another config had modules of the same names."""

import os
import sys
from pathlib import Path

_added: list[str] = []


def use_module_path(folder: str | None) -> None:
    """Then in the current folder. Both come after the installed packages, so that they hide none."""
    earlier = [each for each in _added if each in sys.path]
    for each in earlier:
        sys.path.remove(each)
    _added[:] = [
        each
        for each in dict.fromkeys([folder, os.getcwd(), *earlier])
        if each and each not in sys.path
    ]
    sys.path += _added
    others = tuple(each for each in earlier if each != folder)
    for name, module in list(sys.modules.items()) if folder else ():
        top = name.partition(".")[0]
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        is_anothers = (
            file and file.startswith(others) and any(_is_in(file, each, top) for each in others)
        )
        if is_anothers and any(
            Path(str(folder), each).exists() for each in (f"{top}.py", f"{top}/__init__.py")
        ):
            del sys.modules[name]


def _is_in(file: str, folder: str, top: str) -> bool:
    return file.startswith((os.path.join(folder, f"{top}.py"), os.path.join(folder, top, "")))
