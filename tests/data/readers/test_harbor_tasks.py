"""A folder of Harbor tasks as a source of rows."""

import pytest

from tests.agents.harbor.tasks import write_task
from tests.data.sample_rows import load_rows
from tests.data.test_show import show
from tinsmith.core.errors import UserError
from tinsmith.data.sources import DataSource


def test_each_task_is_a_row_with_its_instruction_and_its_path(tmp_path):
    folder = tmp_path.resolve() / "chores"
    one = write_task(folder / "b")
    two = write_task(folder / "a", steps=["z", "y"])
    (folder / "notes").mkdir()
    first, second = load_rows(DataSource(source=folder))
    assert first.prompt == [{"role": "user", "content": "Do step z."}]
    assert (first.extras, second.origin) == (
        {"data_source": "chores", "task_path": str(two)},
        str(one),
    )
    assert [row.extras["task_path"] for row in load_rows(DataSource(source=one))] == [str(one)]
    assert "Greet whoever" in show(str(folder))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("instruction.md", None, "instruction.md cannot be read: No such file"),
        ("instruction.md", b" \n", "instruction.md is empty"),
        ("instruction.md", b"\xff", "instruction.md cannot be read: .*decode"),
        ("task.toml", b"[agent", "task.toml cannot be read: .*table"),
    ],
)
def test_a_broken_task_is_refused_by_its_file(tmp_path, name, content, message):
    file = write_task(tmp_path / "a") / name
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_rows(DataSource(source=tmp_path))


def test_tasks_have_no_splits(tmp_path):
    with pytest.raises(UserError, match="no subset or split 'test'"):
        load_rows(DataSource(source=f"{write_task(tmp_path)}:test"))
