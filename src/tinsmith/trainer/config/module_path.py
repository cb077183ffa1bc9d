"""Makes the modules that a config names importable.

One process may run several configs, each with its own module of the same name.
"""

import os
import sys
from pathlib import Path

_added_folders: list[str] = []  # The entries of `sys.path` that this module has put there.


def use_module_path(folder: str | None) -> None:
    """Makes imports search `folder`, then the current folder, then those of earlier configs.

    All of them come after the installed packages, so that they hide none.
    """
    earlier_folders = [entry for entry in _added_folders if entry in sys.path]
    for entry in earlier_folders:
        sys.path.remove(entry)
    candidates = dict.fromkeys([folder, os.getcwd(), *earlier_folders])
    _added_folders[:] = [entry for entry in candidates if entry and entry not in sys.path]
    sys.path += _added_folders
    if folder:
        other_folders = tuple(entry for entry in earlier_folders if entry != folder)
        _unload_shadowed_modules(folder, other_folders)


def _unload_shadowed_modules(folder: str, other_folders: tuple[str, ...]) -> None:
    """Forgets each module from one of the other folders of which `folder` has a namesake."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if not (file and file.startswith(other_folders)):  # This passes over libraries quickly.
            continue
        top_level = name.partition(".")[0]
        is_from_other = any(_is_module_file(file, other, top_level) for other in other_folders)
        if is_from_other and _has_module(folder, top_level):
            del sys.modules[name]


def _is_module_file(file: str, folder: str, top_level: str) -> bool:
    """Returns whether the file belongs to the top-level module or package in this folder."""
    module_file = os.path.join(folder, f"{top_level}.py")
    package_folder = os.path.join(folder, top_level, "")
    return file.startswith((module_file, package_folder))


def _has_module(folder: str, name: str) -> bool:
    return Path(folder, f"{name}.py").exists() or Path(folder, name, "__init__.py").exists()
