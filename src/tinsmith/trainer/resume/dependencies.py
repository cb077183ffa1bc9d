"""Gathers the statements that a name depends on, through all of the user's own files."""

import ast
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import CodeType

import tinsmith
from tinsmith.trainer.resume import bytecode
from tinsmith.trainer.resume.bytecode import Dotted, Import
from tinsmith.trainer.resume.source_file import SourceFile, compiled, dump, is_main_guard

_ENTRY_POINT = re.compile(
    r"([A-Za-z_][\w.]*):([A-Za-z_][\w.]*)"
)  # as `skyrl_gym.register` takes one
_OUR_FOLDER = Path(tinsmith.__file__).parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Sources:
    """Collects `pieces` of text, which hold no path and no name of the user's modules, so that files may move.

    Installed packages are left out, other than `package`, which is the one that the config names. For code that
    runs as a program, `folder` is searched for modules first, and `if __name__ == "__main__"` blocks count.
    """

    def __init__(self, package: str = "", folder: Path | None = None) -> None:
        self.pieces: set[str] = set()
        self._package = package
        self._folder = folder
        self._files: dict[Path, SourceFile] = {}
        self._followed: set[tuple[Path, Dotted]] = set()
        self._waiting: list[tuple[Path, Dotted]] = []

    def is_own(self, module: str, file: str | Path) -> bool:
        """Says whether the file of a module is the user's code."""
        path = Path(file)
        if path.is_relative_to(_OUR_FOLDER) or str(file).startswith("<frozen"):
            return False
        is_installed = path.is_relative_to(_STANDARD_LIBRARY) or {
            "site-packages",
            "dist-packages",
        } & set(path.parts)
        return not is_installed or module.partition(".")[0] == self._package

    def open(self, file: Path, package: str) -> SourceFile:
        if file not in self._files:
            self._files[file] = SourceFile(file, package)
        return self._files[file]

    def add_name(self, file: Path, name: Dotted) -> None:
        """Adds what a global name of a file that has been opened depends on. No name stands for the whole file."""
        if (file, name) not in self._followed:
            self._followed.add((file, name))
            self._waiting.append((file, name))

    def add_module(self, module: str, name: Dotted = ()) -> bool:
        """Adds a name within a module, which may lead through submodules. Returns False unless it is the user's."""
        top, *rest = module.split(".")
        place = self._locate(top) if top else None
        if place is None or not self.is_own(top, place):
            return False
        module = top
        parts = [*rest, *name]
        while True:
            is_package = place.is_dir()
            file = place / "__init__.py" if is_package else place
            self.open(file, module if is_package else module.rpartition(".")[0])
            self.add_name(file, tuple(parts))
            place = _module_in(place, parts[0]) if is_package and parts else None
            if place is None:
                return True
            module = f"{module}.{parts.pop(0)}"

    def add_imports(self, code: CodeType, package: str) -> None:
        """Adds all that the import statements within some code bring in."""
        for made in bytecode.imports_made(code):
            for name in made.names or ("*",):
                self.add_module(_absolute(made, package), () if name == "*" else (name,))

    def finish(self) -> None:
        while self._waiting:
            file, name = self._waiting.pop()
            if name:
                self._follow(file, name)
            else:
                body = self._files[file].body
                self._add_statements(
                    file, [each for each in body if self._folder or not is_main_guard(each)]
                )

    def _follow(self, file: Path, name: Dotted) -> None:
        source = self._files[file]
        first, *attributes = name
        is_library = False
        for made in source.imports.get(first, ()):
            module = _absolute(made, source.package)
            if not self.add_module(module, (*made.names, *attributes)):
                self.pieces.add(f"{first} is {'.'.join([module, *made.names])}")
                is_library |= not made.names
        if (
            not is_library
        ):  # or each `os.environ[...] = ...` would count for all code that uses `os`
            self._add_statements(file, source.statements.get(first, ()))
        for made in source.imports.get("*", ()):
            self.add_module(_absolute(made, source.package), name)

    def _add_statements(self, file: Path, statements: Sequence[ast.stmt]) -> None:
        if not statements:
            return
        self.pieces.add(
            dump([each for each in statements if not isinstance(each, ast.Import | ast.ImportFrom)])
        )
        for statement in statements:
            code = compiled(statement)
            self.add_imports(code, self._files[file].package)
            for used in bytecode.globals_used(code):
                self.add_name(file, used)
            for node in ast.walk(statement):
                entry_point = isinstance(node, ast.Constant) and _ENTRY_POINT.fullmatch(
                    str(node.value)
                )
                if entry_point:
                    self.add_module(entry_point[1], tuple(entry_point[2].split(".")))

    def _locate(self, top: str) -> Path | None:
        """Returns the file of a top-level module or the folder of a package, and imports nothing."""
        beside = _module_in(self._folder, top) if self._folder else None
        if beside:
            return beside
        if top in sys.modules:
            file = vars(sys.modules[top]).get("__file__")
            folders = vars(sys.modules[top]).get("__path__")
        else:
            spec = importlib.util.find_spec(top)
            file = spec.origin if spec and spec.has_location else None
            folders = spec.submodule_search_locations if spec else None
        place = next(iter(folders or ()), file)
        return Path(place) if place else None


def _module_in(folder: Path, name: str) -> Path | None:
    if (folder / name / "__init__.py").is_file():
        return folder / name
    if (folder / f"{name}.py").is_file():
        return folder / f"{name}.py"
    return folder / name if any((folder / name).glob("*.py")) else None


def _absolute(made: Import, package: str) -> str:
    if not made.level:
        return made.module
    parent = package.rsplit(".", made.level - 1)[0]
    return f"{parent}.{made.module}" if made.module else parent
