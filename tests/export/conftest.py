"""A Hub on loopback that has a base model, and a run that was trained from it."""

import pytest

from tests import tiny
from tests.export.helpers import train_on_chats
from tests.export.hub_uploads import Uploads
from tests.hub_stand_in import serving_hub

BASE = "maker/tiny-base"
BASE_CARD = "---\nlicense: other\nlicense_name: 'tin: #1'\ntags: [base]\n---\n# The base\n"


@pytest.fixture(scope="module")
def chat_base(tmp_path_factory):
    """A tiny model that has ChatML's tokens, and another template and EOS."""
    folder = tmp_path_factory.mktemp("chat-base").resolve()
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained(folder)
    model = tiny.model()
    model.generation_config.update(do_sample=True, top_k=1)
    model.save_pretrained(folder)
    (folder / "README.md").write_text(BASE_CARD)
    (folder / "LICENSE").write_text("The base's licence.")
    return folder


@pytest.fixture(scope="module")
def hub(chat_base, tmp_path_factory):
    with serving_hub(tmp_path_factory.mktemp("hub-home")) as hub:
        hub.commit(BASE, chat_base)
        hub.uploads = Uploads(hub)
        yield hub


@pytest.fixture(scope="module")
def hub_run(hub, tmp_path_factory):
    return train_on_chats(BASE, tmp_path_factory.mktemp("hub-run")).run_dir
