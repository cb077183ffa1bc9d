"""A small repository with a failing test, for mini-swe-agent to work on."""

from tests.rollout.scripted import row

FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "tests/test_calc.py": (
        "from calc import add\n"
        "def test_adds():\n    assert add(2, 3) == 5\n"
        "def test_zero():\n    assert add(7, 0) == 7\n"
    ),
    # This makes pytest start faster. A pytest.ini would take its place.
    "tox.ini": "[pytest]\naddopts = --disable-plugin-autoload",
}
FIX = "sed -i 's/a - b/a + b/' calc.py"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def task(folder, files=FILES, **columns):
    return row("Fix add.", repo=str(write(folder, files)), **columns)


def contents(folder):
    """Returns each file's text, owner and mode. A sandbox under root would change the last two."""
    return {
        str(path.relative_to(folder)): (
            path.is_file() and path.read_text(),
            path.lstat().st_uid,
            path.lstat().st_mode,
        )
        for path in folder.rglob("*")
    }
