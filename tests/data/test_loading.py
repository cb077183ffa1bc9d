"""A source gives its good rows, all of its problems, and the columns that nothing read."""

import pytest

from tinsmith.core.errors import SeveralErrors
from tinsmith.core.problems import Problems
from tinsmith.data.loading import read_source
from tinsmith.data.sources import DataSource


@pytest.mark.parametrize("sft", [False, True])
def test_every_bad_row_is_reported_and_the_good_ones_are_kept(save, sft):
    problems = Problems()
    loaded = read_source(
        DataSource(source=save("a.csv", "prompt,answer\n,1\na,2\nb,\nc,4\n")), sft=sft, problems=problems
    )
    assert [row.origin[-6:] for row in loaded.rows] == ["line 3", "line 5"]
    with pytest.raises(SeveralErrors, match=r"(?s)line 2: 'prompt' is empty.*line 4: 'answer' is empty"):
        problems.raise_any()


@pytest.mark.parametrize("sft", [False, True])
def test_unread_columns_have_the_users_own_names(sft):
    row = {"Question": "hi", "Answer": "yo", "system": "Be brief.", "Topic": "greetings", "note": ""}
    assert read_source(DataSource(source=[row]), sft=sft, problems=Problems()).unread_columns == ("Topic",)
