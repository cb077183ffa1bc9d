"""`--push` and `tinsmith push`, with the real `huggingface_hub` against a stand-in on loopback."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.export.conftest import BASE
from tests.export.helpers import command, export, run_card, train_on_chats
from tests.export.hub_uploads import READ_ONLY_TOKEN
from tinsmith.backends.torch import merge

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()} | {".gitattributes": b""}


def test_a_push_is_private_and_its_card_runs_from_the_hub(hub, hub_run, tmp_path, capsys):
    out = export(hub_run, tmp_path / "out", "--push", "me/first")
    assert f"It is pushed to {hub.environment['HF_ENDPOINT']}/me/first\n" in capsys.readouterr().out
    assert "me/first" in hub.uploads.private
    assert hub.files("me/first")[1] == files_in(out)
    assert (out / "adapter_model.safetensors").read_bytes() in hub.uploads.large_files.values()
    assert run_card(out)[0] == "Tin.\n"
    assert ("GET", "/api/models/me/first") in hub.requests
    assert "adapter_model.safetensors" in hub.downloaded()


def test_a_repository_is_public_only_if_each_push_says_so(hub, hub_run, tmp_path):
    out = export(hub_run, tmp_path / "out", "--push", "me/open", "--public")
    assert "me/open" not in hub.uploads.private
    for words in (["export", hub_run, tmp_path / "again", "--push"], ["push", out]):
        assert "me/open is public. Add --public" in command(*words, "me/open")
    assert len(hub.commits["me/open"]) == 2

    assert command("push", out, "me/closed") == 0
    assert "me/closed is private" in command("push", out, "me/closed", "--public")
    assert "me/closed" in hub.uploads.private


def test_a_push_replaces_the_earlier_model_in_one_commit_and_keeps_other_files(
    hub, hub_run, tmp_path
):
    others = dict.fromkeys(["tokenizer_notes.md", "older/model.safetensors", "old.gguf"], b"mine")
    earlier = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    hub.commit("me/reused", others | dict.fromkeys(earlier, b"old") | {".gitattributes": b""})
    hub.uploads.private.add("me/reused")
    for number, flags in enumerate([[], ["--merge"], []], 2):
        out = export(hub_run, tmp_path / str(number), "--push", "me/reused", *flags)
        assert hub.files("me/reused")[1] == files_in(out) | others
        assert len(hub.commits["me/reused"]) == number


def test_a_gguf_file_is_pushed_beside_other_types_and_the_whole_model(
    hub, hub_run, tmp_path, caplog
):
    out = export(hub_run, tmp_path / "out", "--merge", "--push", "me/formats")
    expected = files_in(out)
    for name, has_modelfile in [("model-q8_0.gguf", True), ("model-q4_k_m.gguf", False)]:
        folder = tmp_path / name
        folder.mkdir()
        shutil.copy(out / "README.md", folder)
        (folder / name).write_text(name)
        if has_modelfile:
            (folder / "Modelfile").write_text(f"FROM ./{name}")
        assert command("push", folder, "me/formats") == 0
        expected[name] = name.encode()
        assert hub.files("me/formats")[1] == expected | files_in(folder)
    assert "another checkpoint: model.safetensors, model-q8_0.gguf" in caplog.text


@pytest.mark.parametrize("written", ["from nothing", "into the card", "after the card"])
def test_only_a_persons_readme_replaces_a_persons(hub, hub_run, tmp_path, caplog, written):
    repository = f"me/{written.replace(' ', '-')}"
    out = export(hub_run, tmp_path / "out", "--push", repository)
    card = (out / "README.md").read_bytes()
    readme = {
        "from nothing": b"# Mine",
        "into the card": card.replace(b"## Use", b"Mine.\n## Use"),
        "after the card": card + b"Mine.",
    }[written]
    hub.commit(repository, files_in(out) | {"README.md": readme})
    assert command("push", out, repository) == 0
    assert hub.files(repository)[1] == files_in(out) | {"README.md": readme, "TINSMITH.md": card}
    assert "has been edited, so it stays" in caplog.text

    (out / "README.md").write_bytes(card + b"My second thoughts.")
    assert command("push", out, repository) == 0
    assert hub.files(repository)[1] == files_in(out)


@pytest.mark.parametrize(
    ("repository", "token", "message"),
    [
        ("name", None, "is named OWNER/NAME"),
        ("me/a b", None, "is named OWNER/NAME"),
        ("me/new", "", "needs a token. Run `hf auth login`"),
        ("me/new", "hf_wrong", "Invalid user token"),
        ("me/new", READ_ONLY_TOKEN, "403"),
        ("other/new", None, "403"),
        ("other/private", None, "403"),
    ],
)
def test_what_would_stop_a_push_is_found_before_the_merge(
    hub, hub_run, tmp_path, monkeypatch, repository, token, message
):
    hub.commit("other/private", {})
    hub.uploads.private.add("other/private")
    monkeypatch.delattr(merge, "Merger")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "none"))
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    error = command("export", hub_run, tmp_path / "out", "--merge", "--push", repository)
    assert re.fullmatch(f"error: .*{message}.*", error)
    assert not list(tmp_path.iterdir())
    assert "me/new" not in hub.commits


def test_a_failed_upload_keeps_the_export_and_says_how_to_go_on(
    hub, hub_run, tmp_path, monkeypatch
):
    out = tmp_path / "my export"
    with monkeypatch.context() as patch:
        patch.setattr(hub.uploads, "is_full", True)
        error = command("export", hub_run, out, "--merge", "--push", "me/retried")
    assert hub.files("me/retried")[1] == {".gitattributes": b""}
    expected = files_in(out)
    (out / ".env").write_text("not to be published")
    retry = shlex.split(error.partition("Try again with: ")[2])
    subprocess.run([sys.executable, "-m", *retry], check=True)
    assert hub.files("me/retried")[1] == expected


def test_nothing_that_names_this_machine_is_pushed(hub, chat_base, tmp_path):
    run = train_on_chats(chat_base, tmp_path, steps=1).run_dir
    local = export(run, tmp_path / "local")
    for words in (["export", run, tmp_path / "out", "--push"], ["push", local]):
        assert "--base-model OWNER/NAME, or with --merge" in command(*words, "me/local")
    assert "is not a folder that `tinsmith export` wrote" in command("push", run, "me/local")
    assert "me/local" not in hub.commits

    export(run, tmp_path / "named", "--base-model", BASE, "--push", "me/local")
    published = b"".join(hub.files("me/local")[1].values())
    assert str(chat_base).encode() not in published
    assert f'"base_model_name_or_path": "{BASE}"'.encode() in published
