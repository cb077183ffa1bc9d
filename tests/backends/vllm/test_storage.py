"""The folders under `lora_base`."""

from tests import needs

needs.modules("ml_dtypes")

from tinsmith.backends.vllm.storage import WeightStorage


def test_a_storage_deletes_only_abandoned_folders(tmp_path):
    live = WeightStorage(str(tmp_path), "model")
    (folder,) = (each for each in tmp_path.iterdir() if each.is_dir())
    abandoned = folder.with_name(folder.name[:-16] + "0" * 16)
    abandoned.mkdir()
    elsewhere = tmp_path / f"tinsmith-00000000-{'0' * 16}"  # another machine's
    elsewhere.mkdir()
    new = WeightStorage(str(tmp_path), "model")
    assert (new.abandoned_prefixes, folder.exists()) == ((abandoned.name,), True)
    live.close()
    new.close()
    assert list(tmp_path.iterdir()) == [elsewhere]
