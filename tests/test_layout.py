"""The source stays easy to find one's way in, and the docs name only what is in it."""

import ast
import collections
import re

from tests.paths import ROOT

PACKAGE = ROOT / "src" / "tinsmith"
MODULES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def public_classes():
    return [
        node.name
        for tree in MODULES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]


def test_no_folder_has_more_than_twenty_modules():
    paths = [*MODULES, *(ROOT / "tests").rglob("*.py")]
    counts = collections.Counter(path.parent for path in paths if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_every_module_says_what_it_is_for():
    assert [path for path, tree in MODULES.items() if not ast.get_docstring(tree)] == []


def test_no_two_classes_share_a_name():
    counts = collections.Counter(public_classes())
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_architecture_page_names_only_what_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    paths = set(re.findall(r"`(?!src/)(\w+/[\w/.]+|\w+\.py)`", page))
    names = set(re.findall(r"`([A-Z]\w+)`", page))
    assert paths
    assert names
    assert {path for path in paths if not (PACKAGE / path).exists()} == set()
    assert names - set(public_classes()) == {"Rollout"}  # which is a type alias
