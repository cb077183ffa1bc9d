"""A GGUF export prompts and replies in the real llama.cpp and Ollama as it does on the server."""

import datetime
import json
import re
import shutil

import httpx
import pytest
import transformers

from tests import needs, serving, tiny
from tests.chat import real_templates
from tests.export import local_runtimes
from tests.export.helpers import (
    CHATML,
    METAL,
    card_command,
    command,
    export,
    train_on_chats,
    train_on_tokens,
)
from tinsmith.backends.common.tokenizer import HuggingFaceTokenizer
from tinsmith.backends.torch import merge
from tinsmith.chat.introspection.dummy_chats import DummyRenderer
from tinsmith.core.errors import UserError
from tinsmith.export import checkpoint
from tinsmith.export.llama_cpp import LlamaCpp
from tinsmith.export.ollama_template import go_template

needs.modules("gguf", "sentencepiece")

pytestmark = pytest.mark.real_model  # The converter takes only tokenizers that it knows.


def chat(*contents, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    for index, content in enumerate(contents):
        messages.append({"role": "assistant" if index % 2 else "user", "content": content})
    return messages


CHATS = [
    METAL,
    chat("Name a metal.", "Lead, of course.", system="Be smug."),
    chat("Name a metal.", "Tin.", "Another?", "Then zinc."),
]
# It begins with what a Modelfile and a Go template would read, and its end of turn is no model's.
TEMPLATE = '"""{{ "{{" }}\t' + CHATML.replace("<|im_end|>", "<issue_closed>")
TEMPLATE_NAMES = [
    *("deepseekv3", "gemma", "gemma3", "glm4moe", "gptoss", "llama3_1", "mistral_nemo"),
    *("phi3", "qwen2_5", "qwen3", "smollm3"),
]


@pytest.fixture(scope="module")
def llama_cpp():
    return local_runtimes.llama_cpp_folder()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny Llama with SmolLM2's tokenizer, whose config asks for a BOS that training lacks."""
    folder = tmp_path_factory.mktemp("base").resolve()
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": True}))
    # The converter treats any model with exactly SmolLM2's number of tokens as one without BOS.
    model = tiny.model(vocab_size=len(tokenizer) + 64, eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    return train_on_chats(base, tmp_path_factory.mktemp("run"), CHATS, TEMPLATE, steps=40).run_dir


@pytest.fixture(scope="module")
def exported(run, llama_cpp, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "out"
    return export(run, out, "--gguf", "q8_0", "--llama-cpp", llama_cpp)


@pytest.fixture(scope="module")
def served(base, run, tmp_path_factory):
    """Returns the server's greedy reply to each chat, with the length of its prompt."""
    replies = []
    with serving.serve(base, tmp_path_factory.mktemp("data"), run) as server:
        for messages in CHATS:
            body = {"model": "run", "messages": messages[:-1], "temperature": 0, "max_tokens": 40}
            headers = {"Authorization": "Bearer tml-test"}
            reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers)
            replies.append(text_and_prompt_length(reply.json()))
    assert [text for text, _ in replies] == [messages[-1]["content"] for messages in CHATS]
    return replies


@pytest.fixture(scope="module")
def ollama(exported, tmp_path_factory):
    with local_runtimes.ollama(tmp_path_factory.mktemp("ollama")) as running:
        running.run(card_command(exported, "ollama"), exported)
        yield running


def text_and_prompt_length(completion):
    (choice,) = completion["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"], completion["usage"]["prompt_tokens"]


def test_llama_cpp_replies_as_the_server_does(exported, served, tmp_path):
    words = card_command(exported, "llama-server")
    with local_runtimes.llama_server(words, exported, tmp_path / "log") as client:
        bodies = [{"messages": each[:-1], "temperature": 0, "max_tokens": 40} for each in CHATS]
        completions = [client.post("/v1/chat/completions", json=body).json() for body in bodies]
    assert [text_and_prompt_length(completion) for completion in completions] == served


def test_ollama_replies_as_the_server_does(ollama, served):
    replies = [ollama.chat("trained", messages[:-1]) for messages in CHATS]
    assert [(each["message"]["content"], each["prompt_eval_count"]) for each in replies] == served
    assert {each["done_reason"] for each in replies} == {"stop"}


def test_the_folder_has_what_it_needs_and_nothing_of_this_machine(exported, tmp_path_factory):
    assert {file.name for file in exported.iterdir()} == {
        "model-q8_0.gguf",
        "Modelfile",
        "README.md",
    }
    for file in exported.iterdir():
        assert tmp_path_factory.getbasetemp().name.encode() not in file.read_bytes()
    assert "rounded again, to q8_0" in (exported / "README.md").read_text()
    parameters = re.findall("^PARAMETER (.*)", (exported / "Modelfile").read_text(), re.MULTILINE)
    assert parameters == ['stop "<|im_end|>"', 'stop "<issue_closed>"', "repeat_penalty 1"]


def test_a_smaller_type_goes_through_the_quantiser(base, llama_cpp, tmp_path):
    import gguf

    model = shutil.copytree(base, tmp_path / "model")
    LlamaCpp("Q4_K_M", llama_cpp).convert(model, tmp_path / "small.gguf", "tiny", "float32")
    file_type = gguf.GGUFReader(tmp_path / "small.gguf").fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType.MOSTLY_Q4_K_M


def test_what_would_stop_the_conversion_is_found_before_the_merge(
    run, base, llama_cpp, tmp_path, monkeypatch
):
    unknown = shutil.copytree(base, tmp_path / "unknown")
    config = json.loads((unknown / "config.json").read_text())
    (unknown / "config.json").write_text(json.dumps(config | {"architectures": ["Novel"]}))
    (tmp_path / "convert_hf_to_gguf.py").touch()
    monkeypatch.delattr(merge, "Merger")
    monkeypatch.setenv("PATH", str(unknown))
    for flags, message in [
        (["--gguf", "q8_0"], "convert_hf_to_gguf.py, which is not on the PATH.*conda create"),
        (["--gguf", "q4_k_m", "--llama-cpp", tmp_path], "llama-quantize, which is not in /"),
        (["--gguf", "q8"], "Did you mean 'q8_0'"),
        (["--llama-cpp", llama_cpp], "--llama-cpp needs --gguf"),
        (
            ["--gguf", "f16", "--llama-cpp", llama_cpp, "--base-model", unknown],
            "Model Novel is not supported",
        ),
    ]:
        assert re.search(message, command("export", run, tmp_path / "out", *flags))
        assert not (tmp_path / "out").exists()


def test_an_adapted_head_that_llama_cpp_would_drop_is_refused(llama_cpp, tmp_path, monkeypatch):
    import sentencepiece

    base = tmp_path / "base"
    tiny.model("gemma2").save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    with (base / "tokenizer.model").open("wb") as file:  # The converter reads only this one.
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["Tin."]), model_writer=file, model_type="char", minloglevel=2
        )
    run = train_on_tokens(base, tmp_path, lora={"train_unembed": True})
    words = ["export", run, tmp_path / "out", "--gguf", "f16", "--llama-cpp", llama_cpp]
    with monkeypatch.context() as patch:
        patch.delattr(merge, "Merger")
        assert "llama.cpp ties the head of gemma2" in command(*words)
    # The `gguf` package, by which that was foreseen, may be newer than the converter.
    monkeypatch.setattr(checkpoint, "check_convertible", lambda *_: None)
    assert "llama.cpp ties the head of gemma2" in command(*words)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["base", "run"]


def with_template(source):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.chat_template = source
    return HuggingFaceTokenizer(tokenizer)


def install(ollama, template):
    created = ollama.post("/api/create", **{"from": "trained"}, model="other", template=template)
    assert created == {"status": "success"}


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_ollama_builds_the_prompts_of_real_templates(ollama, name):
    tokenizer = with_template(real_templates.SOURCES[name])
    template = go_template(tokenizer)
    install(ollama, template.source)
    chats = [chat("Hi"), chat("1", "2", "3", "4", "Fünf {{ . }}", system="Be brief.")]
    # These take the spaces off only one end of a message.
    trims_one_end = name.startswith(("laguna", "minicpm5", "nemotron_3", "smollm3"))
    assert any("keeps spaces" in limit for limit in template.limits) == trims_one_end
    if not trims_one_end:
        chats.append(chat("One\t", "\nTwo ", " Three\n", system=" Be brief.\n"))
    renderer = DummyRenderer(tokenizer)
    for messages in chats:  # Both give None for a chat that they refuse.
        expected = renderer.try_render(*messages, add_generation_prompt=True)
        assert ollama.prompt("other", messages) == expected


def test_ollama_separates_reasoning_and_can_turn_it_off(ollama):
    tokenizer = with_template(real_templates.SOURCES["qwen3"])
    install(ollama, go_template(tokenizer).source)
    assert "thinking" in ollama.post("/api/show", model="other")["capabilities"]
    messages = chat("One", "Two", "Three")
    thinking, plain = (
        tokenizer.render_chat(messages, variables={"enable_thinking": on}) for on in (True, False)
    )
    assert thinking != plain
    messages[1]["thinking"] = "Hm."
    assert ollama.prompt("other", messages) == thinking
    assert ollama.prompt("other", messages, think=False) == plain


def test_what_ollama_cannot_express_is_said_and_refused(ollama):
    template = go_template(with_template(real_templates.SOURCES["qwen3"]))
    install(ollama, template.source)
    assert any("refuses tools" in limit for limit in template.limits)
    tool = {"type": "function", "function": {"name": "add"}}
    assert ollama.prompt("other", chat("One"), tools=[tool]) is None
    assert ollama.prompt("other", [*chat("One", "Two"), {"role": "tool", "content": "3"}]) is None
    for source in ("{{ loop.index }}. {{ message.content }}", "{{ message.content | tojson }}"):
        with pytest.raises(UserError, match="does more than put fixed text"):
            go_template(with_template("{% for message in messages %}" + source + "{% endfor %}"))


def test_ollama_leaves_out_a_bos_that_it_adds_and_keeps_the_date_current(ollama):
    turns = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    tokenizer = with_template("{{ bos_token }}{{ strftime_now('%Y-%m-%d') }}" + turns)
    template = go_template(tokenizer, automatic_prefix="<|end|>")
    today = datetime.date.today().isoformat()
    assert today not in template.source
    install(ollama, template.source)
    assert ollama.prompt("other", chat("Hi")) == f"{today}[Hi]"
