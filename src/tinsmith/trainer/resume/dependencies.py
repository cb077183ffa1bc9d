"""Collects the statements that a global name depends on, through all of the user's own files."""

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
from tinsmith.trainer.resume.bytecode import DottedName, Import
from tinsmith.trainer.resume.source_file import (
    SourceFile,
    compile_statement,
    dump_ast,
    is_main_guard,
)

# A string such as "module:Class", as `skyrl_gym.register` takes one.
_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_][\w.]*)")
_TINSMITH_FOLDER = Path(tinsmith.__file__).parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


class DependencyCollector:
    """Follows names through the user's source files, and collects the statements that set them.

    The `add_` methods queue names, and `collect` follows them. Installed packages are left out,
    other than `package`, which is the one that the config names. For code that runs as a program,
    `program_folder` is searched for modules first, and `if __name__ == "__main__"` blocks count.
    """

    def __init__(self, package: str = "", program_folder: Path | None = None) -> None:
        self._package = package
        self._program_folder = program_folder
        self._texts: set[str] = set()
        self._files: dict[Path, SourceFile] = {}
        self._seen: set[tuple[Path, DottedName]] = set()
        self._pending: list[tuple[Path, DottedName]] = []

    def is_user_code(self, module: str, file: str | Path) -> bool:
        """Returns whether the file of a module is the user's code, and not a library's."""
        path = Path(file)
        if path.is_relative_to(_TINSMITH_FOLDER) or str(file).startswith("<frozen"):
            return False
        is_installed = path.is_relative_to(_STANDARD_LIBRARY) or _INSTALL_FOLDERS & set(path.parts)
        return not is_installed or module.partition(".")[0] == self._package

    def open(self, file: Path, package: str) -> SourceFile:
        """Returns the parsed file. `package` is where its relative imports start."""
        if file not in self._files:
            self._files[file] = SourceFile(file, package)
        return self._files[file]

    def add_name(self, file: Path, name: DottedName) -> None:
        """Adds a global name of a file that has been opened. An empty name adds the whole file."""
        if (file, name) not in self._seen:
            self._seen.add((file, name))
            self._pending.append((file, name))

    def add_module(self, module: str, name: DottedName = ()) -> bool:
        """Adds a name within a module, which may lead on through submodules.

        Returns False, and adds nothing, unless the module is the user's.
        """
        top_level, *submodules = module.split(".")
        path = self._locate(top_level) if top_level else None
        if path is None or not self.is_user_code(top_level, path):
            return False
        current_module = top_level
        remaining = [*submodules, *name]
        while True:
            is_package = path.is_dir()
            file = path / "__init__.py" if is_package else path
            self.open(file, current_module if is_package else current_module.rpartition(".")[0])
            self.add_name(file, tuple(remaining))
            path = _find_module(path, remaining[0]) if is_package and remaining else None
            if path is None:
                return True
            current_module = f"{current_module}.{remaining.pop(0)}"

    def add_imports(self, code: CodeType, package: str) -> None:
        """Adds all that the import statements within some code bring in."""
        for statement in bytecode.find_imports(code):
            module = _absolute_module(statement, package)
            for name in statement.names or ("*",):
                self.add_module(module, () if name == "*" else (name,))

    def collect(self) -> list[str]:
        """Follows all that has been added, and returns the sorted texts of what it depends on.

        The texts hold no path and no name of the user's modules, so that files may move.
        """
        while self._pending:
            file, name = self._pending.pop()
            if name:
                self._follow_name(file, name)
                continue
            body = self._files[file].body
            if not self._program_folder:
                body = [statement for statement in body if not is_main_guard(statement)]
            self._add_statements(file, body)
        return sorted(self._texts)

    def _follow_name(self, file: Path, name: DottedName) -> None:
        source = self._files[file]
        global_name, *attributes = name
        is_library_module = False
        for origin in source.imports.get(global_name, ()):
            module = _absolute_module(origin, source.package)
            if not self.add_module(module, (*origin.names, *attributes)):
                self._texts.add(f"{global_name} is {'.'.join([module, *origin.names])}")
                is_library_module |= not origin.names
        # Changes to a library are left out, or each `os.environ[...] = ...` would count for all
        # code that uses `os`.
        if not is_library_module:
            self._add_statements(file, source.statements.get(global_name, ()))
        for origin in source.imports.get("*", ()):
            self.add_module(_absolute_module(origin, source.package), name)

    def _add_statements(self, file: Path, statements: Sequence[ast.stmt]) -> None:
        """Records the statements' text, and queues the names and modules that they use."""
        if not statements:
            return
        without_imports = [
            statement
            for statement in statements
            if not isinstance(statement, ast.Import | ast.ImportFrom)
        ]
        self._texts.add(dump_ast(without_imports))
        for statement in statements:
            code = compile_statement(statement)
            self.add_imports(code, self._files[file].package)
            for name in bytecode.find_globals(code):
                self.add_name(file, name)
            self._add_entry_points(statement)

    def _add_entry_points(self, statement: ast.stmt) -> None:
        for node in ast.walk(statement):
            if isinstance(node, ast.Constant):
                entry_point = _ENTRY_POINT.fullmatch(str(node.value))
                if entry_point:
                    module, name = entry_point.groups()
                    self.add_module(module, tuple(name.split(".")))

    def _locate(self, top_level: str) -> Path | None:
        """Returns the file of a top-level module or the folder of a package. It imports nothing."""
        if self._program_folder:
            beside_program = _find_module(self._program_folder, top_level)
            if beside_program:
                return beside_program
        if top_level in sys.modules:
            namespace = vars(sys.modules[top_level])
            file = namespace.get("__file__")
            folders = namespace.get("__path__")
        else:
            spec = importlib.util.find_spec(top_level)
            file = spec.origin if spec and spec.has_location else None
            folders = spec.submodule_search_locations if spec else None
        path = next(iter(folders or ()), file)
        return Path(path) if path else None


def _find_module(folder: Path, name: str) -> Path | None:
    """Returns the folder's package, module or namespace package of this name, in that order."""
    if (folder / name / "__init__.py").is_file():
        return folder / name
    if (folder / f"{name}.py").is_file():
        return folder / f"{name}.py"
    return folder / name if any((folder / name).glob("*.py")) else None


def _absolute_module(statement: Import, package: str) -> str:
    """Returns the full name of the module that an import within `package` refers to."""
    if not statement.level:
        return statement.module
    parent = package.rsplit(".", statement.level - 1)[0]
    return f"{parent}.{statement.module}" if statement.module else parent
