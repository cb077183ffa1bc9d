"""A fixture that writes data files."""

import json

import pytest


@pytest.fixture
def save(tmp_path):
    """Returns a function that writes a file and returns its path.

    The content is text, bytes, or a list of rows, which become Parquet or JSON Lines by the name.
    """

    def save(name, content):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and name.endswith(".parquet"):
            import pyarrow.parquet

            pyarrow.parquet.write_table(
                pyarrow.Table.from_struct_array(pyarrow.array(content)), file
            )
            return str(file)
        if isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(file)

    return save
