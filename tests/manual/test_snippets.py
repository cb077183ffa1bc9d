"""Runs the commands, scripts and configs of the README and of each page of docs/."""

import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest

from tests import serving, tiny
from tests.envs.helpers import chat_response, json_server
from tests.manual import givens
from tests.manual.pages import PAGES, ROOT, RUNNABLE, blocks
from tests.manual.reader import Reader
from tests.sandbox.helpers import bwrap  # noqa: F401

_HUB_MODEL = re.compile(r"\b(HuggingFaceTB|Qwen)/[\w.-]*\w")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat").resolve()
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = (ROOT / "examples" / "chatml_tools.jinja").read_text()
    tokenizer.save_pretrained(folder)
    tiny.model(max_position_embeddings=8192).save_pretrained(folder)
    with serving.serve(folder, tmp_path_factory.mktemp("data")) as running:
        yield running


@pytest.fixture(scope="module")
def localise(server):
    with server.connect() as client:
        trainer = client.create_lora_training_client(
            server.model, rank=2, train_unembed=False
        ).result()
        paths = [
            trainer.save_state("final").result().path,
            trainer.save_weights_for_sampler("final").result().path,
        ]
    with json_server(lambda body: chat_response("```python\npass\n```\nScore: 1")) as (judge, _):
        ours = {
            "http://127.0.0.1:8000": server.url,
            "http://127.0.0.1:8001/v1": f"{judge}/v1",
            "tinker://RUN/weights/final": paths[0],
            "tinker://RUN/sampler_weights/final": paths[1],
        }
        theirs = re.compile("|".join(map(re.escape, ours)))
        yield lambda text: _HUB_MODEL.sub(
            server.model, theirs.sub(lambda found: ours[found[0]], text)
        )


@pytest.fixture
def reader(server, localise, tmp_path, monkeypatch, capfd):
    """In a folder that has the examples and a table of questions, with a home of its own and no
    Hub.
    """
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for example in (*Path("examples").glob("*.toml"), *Path("examples").glob("*.py")):
        example.write_text(localise(example.read_text()))
    Path("questions.csv").write_text("question,answer\nWhat is 2 + 2?,4\nWhat is 3 + 4?,7\n")
    givens.rows(server.model, "questions.csv")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    own = {"HOME": str(tmp_path / "home"), "XDG_DATA_HOME": "", "HF_HUB_OFFLINE": "1", "PATH": path}
    with mock.patch.dict(os.environ, server.environment | own):
        yield Reader(localise, capfd)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    "page", [name for name in PAGES if any(b.language in RUNNABLE for b in blocks(PAGES[name]))]
)
def test_a_page_can_be_followed(page, reader, server, request):
    given = givens.GIVENS.get(page)
    if given:
        reader.names |= given(request, server.model) or {}
    reader.follow(blocks(PAGES[page]))


_SKIP = "<!-- not run: needs a GPU -->\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\ntinsmith train missing.toml\n```", "cannot read the config"),
        ("```sh\ntest -e missing\n```", "exit status 1"),
        ("```sh\npip install '.[jacks]'\n```", "jacks"),
        (
            "```console\n$ tinsmith data show questions.csv\n...\n3 rows for RL\n```",
            "2 rows for RL",
        ),
        ("```python\nimport tinsmith\ntinsmith.fit\n```", "fit"),
        ("```toml\nrollout.max_token = 4\n```", "max_tokens"),
        ("```shell\nls\n```", "unknown language"),
        ("<!-- skip -->\n```sh\nls\n```", "is no marker"),
        (_SKIP + "```python\nif True\n```", "expected"),
        (_SKIP + "```sh\nmake tests\n```", "tests"),
        (_SKIP + "```sh\ntinsmith worker --process 1\n```", "--process"),
        (
            _SKIP + "```sh\ntinsmith serve --base-model a --backend-config '{\"workers\": 2}'\n```",
            "workers",
        ),
        (_SKIP + "```sh\ntinsmith train run.toml inference_config.replica=2\n```", "replicas"),
        (_SKIP + '```toml\nagent = { name = "harbor", reward = "a" }\n```', "reward_key"),
    ],
)
def test_a_wrong_block_is_caught(reader, text, complaint):
    Path("page.md").write_text(text)
    with pytest.raises(Exception) as raised:  # noqa: PT011
        reader.follow(blocks(Path("page.md")))
    assert complaint in str(raised.value)
