"""A format that is not built in is read through a user's description of it, or the model's own."""

import asyncio
import copy
import json
import re

import httpx
import pytest
import tinker
import transformers

from tests import serving, tiny
from tests.chat.vocabularies import HERMES, XML, byte_level, save_and_load
from tests.paths import ROOT
from tests.rollout.scripted import (
    ScriptedEnvironments,
    ScriptedEpisode,
    ScriptedSampler,
    make_text_runner,
    row,
    user,
)
from tinsmith import evaluate, train
from tinsmith.chat.messages import Message, ToolSchema
from tinsmith.chat.reply_parser import Content, Reasoning, ReplyFormat, ReplyParser
from tinsmith.chat.response_template import (
    ResponseTemplate,
    builtin_templates,
    read_response_template,
)
from tinsmith.chat.template import ChatTemplate
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import UserError
from tinsmith.export.checkpoint import ExportOptions, export_checkpoint
from tinsmith.store.checkpoints.pointer import server_path
from tinsmith.store.keys import KeyStore

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
    "{% if m.reasoning_content %}<plan>{{ m.reasoning_content }}</plan>{% endif %}{{ m.content }}"
    '{% for call in m.tool_calls %}<use tool="{{ call.function.name }}">'
    "{{ call.function.arguments | tojson }}</use>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
)
# The manual's example.
_PAGE = (ROOT / "docs/openai.md").read_text()
DESCRIPTION = json.loads(re.search(r"another format.*?```json(.*?)```", _PAGE, re.DOTALL)[1])
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def hugging_face_tokenizer(own=None):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.response_template = own
    return tokenizer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base").resolve()
    hugging_face_tokenizer().save_pretrained(folder)
    tiny.model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_and_load(hugging_face_tokenizer(), tmp_path_factory.mktemp("tokenizer"))


def changed(**fields):
    """Returns the description with some keys of its fields changed, or removed if they are None."""
    description = copy.deepcopy(DESCRIPTION)
    for name, changes in fields.items():
        merged = description["fields"].get(name, {}) | changes
        description["fields"][name] = {key: value for key, value in merged.items() if value}
    return description


def test_tools_are_refused_by_name_without_a_description(tokenizer):
    with pytest.raises(UserError, match=r"tools: .* no format that is known.*--response-template"):
        ChatTemplate(tokenizer).reply_format([ToolSchema.model_validate(TOOLS[0])])


def test_the_users_description_comes_first_and_then_the_models_own_if_it_fits(tmp_path):
    with_own = save_and_load(hugging_face_tokenizer(own=DESCRIPTION), tmp_path)
    names = [
        ChatTemplate(each).reply_syntax.name
        for each in (with_own, with_own.with_response_template(DESCRIPTION))
    ]
    assert names == ["the model's own", "the user's"]
    assert ChatTemplate(with_own.with_template(HERMES)).reply_syntax.name == "hermes"


def test_a_models_own_description_yields_to_one_that_keeps_a_string_as_it_is(tmp_path):
    own = copy.deepcopy(builtin_templates()["qwen3_coder"].description)
    own["start_anchor"] = "<|turn|>assistant "
    tokenizer = byte_level(XML)
    tokenizer.response_template = own
    assert ChatTemplate(save_and_load(tokenizer, tmp_path)).reply_syntax.name == "the model's own"
    as_json = {"name": "json", "args": {"allow_non_json": True}}
    own["fields"]["tool_calls"]["content_args"]["value_parser"] = as_json
    assert ChatTemplate(save_and_load(tokenizer, tmp_path)).reply_syntax.name == "qwen3_coder"


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("reasoning_content", {"open_pattern": "<think>"}),
        (
            "tool_calls",
            {"open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>(?:\s*</function>)?"},
        ),
        ("tool_calls", {"content_args": {"tag_pattern": r"=(?P<key>\w+)>\n(?P<value>.*?)\n</"}}),
    ],
    ids=["think tags anywhere", "only words as names", "skips a malformed argument"],
)
def test_a_models_own_description_yields_to_one_that_misreads_less(tmp_path, field, change):
    own = copy.deepcopy(builtin_templates()["qwen3_coder"].description)
    own["start_anchor"] = "<|turn|>assistant "
    own["fields"][field] |= change
    tokenizer = byte_level(XML)
    tokenizer.response_template = own
    loaded = save_and_load(tokenizer, tmp_path)
    assert ChatTemplate(loaded.with_response_template(own)).reply_syntax.reads_calls
    assert ChatTemplate(loaded).reply_syntax.name == "qwen3_coder"


def test_reasoning_that_is_cut_short_is_no_answer_under_a_models_own_description(tmp_path):
    reasoning = {"open_pattern": "(?=.*?</think>)", "close": "</think>"}
    tokenizer = hugging_face_tokenizer(
        {"start_anchor": "<think>", "fields": {"thinking": reasoning}}
    )
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content.split('</think>')[-1] }}"
        "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}<think>{% endif %}"
    )
    template = ChatTemplate(save_and_load(tokenizer, tmp_path))
    prompt = template.prompt([Message.model_validate(user("Hi"))])
    assert ReplyParser(prompt.reply_format).push("Maybe 5", "length") == [Reasoning("Maybe 5")]


@pytest.mark.parametrize(
    ("description", "problem"),
    [
        (DESCRIPTION | {"start_anchor": "Assistant:"}, "its start_anchor is not in"),
        (changed(reasoning_content={"open": "<idea>"}), "does not read reasoning.*<plan>zq"),
        (changed(tool_calls={"close": "</call>"}), "does not read a tool call.*invalid JSON"),
        (changed(content={"open": "zq"}), "does not read an answer"),
    ],
)
def test_a_description_that_misreads_the_templates_replies_is_refused(
    tokenizer, description, problem
):
    with pytest.raises(UserError, match=f"the response template: .*{problem}"):
        ChatTemplate(tokenizer.with_response_template(description))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("{", "invalid JSON"),
        ([], 'not a JSON object with "fields"'),
        ({"chat_template": "..."}, 'not a JSON object with "fields"'),
        (changed(tool_calls={"open_pattern": "("}), "invalid open_pattern"),
        (changed(tool_calls={"open_pattern": 5}), ""),
        (changed(tool_calls={"content": "yaml"}), "unknown content parser"),
        (changed(tool_calls={"content": "xml-inline"}), "needs a tag_pattern"),
        (changed(tool_calls={"content_args": {"string_delims": ["'", "'"]}}), "list of pairs"),
        (changed(sources={"open": "<cite>"}), "its field 'sources' is not one of"),
        (changed(thinking={"open": "a", "close": "b"}), "only one of"),
        (changed(reasoning_content={"close": None}), "needs a close"),
        (changed(content={"content": "json"}), "is streamed"),
    ],
)
def test_a_file_that_is_no_description_is_refused_with_its_name(tmp_path, content, problem):
    file = tmp_path / "format.json"
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UserError, match=f"--response-template .*format.json: .*{problem}"):
        read_response_template(file, "--response-template")


def test_a_description_is_found_in_a_tokenizers_config(tmp_path):
    hugging_face_tokenizer(own=DESCRIPTION).save_pretrained(tmp_path)
    assert read_response_template(tmp_path / "tokenizer_config.json", "") == DESCRIPTION


@pytest.mark.parametrize(("ending", "is_read"), [("", True), (r"\s*(?:</function>)?", False)])
def test_stray_text_in_a_call_is_skipped_only_if_the_description_relies_on_that(
    tmp_path, ending, is_read
):
    calls = copy.deepcopy(builtin_templates()["qwen3_coder"].description["fields"]["tool_calls"])
    tags = r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"
    calls["content_args"]["tag_pattern"] = tags + ending
    description = {"start_anchor": "<|turn|>assistant ", "fields": {"tool_calls": calls}}
    template = XML.replace("'<think>\n'", "''")
    tokenizer = save_and_load(byte_level(template), tmp_path).with_response_template(description)
    reply_format = ReplyFormat(ChatTemplate(tokenizer).reply_syntax.with_tools)
    text = "<tool_call><function=f>Oops<parameter=x>\na\n</parameter></function></tool_call>"
    (call,) = ReplyParser(reply_format).push(text, "stop")
    assert (call == ToolCall("f", {"x": "a"})) == is_read


def test_markers_that_match_no_text_cannot_stall_the_parser():
    fields = {"reasoning": {"open_pattern": "(?=b)", "close_pattern": "(?=b)"}}
    template = ResponseTemplate({"start_anchor": ":", "fields": fields})
    assert ReplyParser(ReplyFormat(template)).push("abc", "stop") == [Content("a"), Content("bc")]


def test_an_optional_ending_of_a_marker_is_waited_for():
    calls = {"open_pattern": "CALL(?: NOW)?", "content": "json"}
    template = ResponseTemplate({"start_anchor": ":", "fields": {"tool_calls": calls}})
    parser = ReplyParser(ReplyFormat(template))
    parts = [part for letter in 'CALL NOW{"name": "f"}' for part in parser.push(letter)]
    assert parts + parser.push("", "stop") == [ToolCall("f", {})]


@pytest.mark.parametrize(
    ("wrong_reward", "action"),
    [(0.0, "<think>Not 5.</think>4"), (None, "<plan>Not 5.</plan>4")],
    ids=["built-in", "a user's"],
)
def test_a_built_in_grader_is_not_misled_by_described_reasoning(tokenizer, wrong_reward, action):
    def make_episode(_):
        episode = ScriptedEpisode([user("2+2?")])
        episode.wrong_reward = wrong_reward
        return episode

    described = tokenizer.with_response_template(DESCRIPTION)
    environments = ScriptedEnvironments(make_episode)
    sampler = ScriptedSampler(described, "<plan>Not 5.</plan>4<|im_end|>")
    asyncio.run(make_text_runner(environments, described).group(row(), sampler, [0]))
    assert environments.episodes[0].actions == [action]


CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
REPLY = {"role": "assistant", "reasoning_content": "a", "content": "b", "tool_calls": [CALL]}
ROW = {"messages": [user("Hi"), REPLY], "tools": TOOLS}


def sft_config(base, folder, **keys):
    file = folder / "format.json"
    file.write_text(json.dumps(DESCRIPTION))
    return {
        "model": str(base),
        "method": "sft",
        "steps": 1,
        "batch_size": 1,
        "data": {"train": [ROW]},
        "eval": {"data": [ROW], "before_train": False},
        "response_template": str(file),
        "run_dir": str(folder / "run"),
        **keys,
    }


def test_a_run_keeps_its_description_for_later_runs_and_for_its_export(base, tmp_path):
    config = sft_config(base, tmp_path)
    finished = train(config, progress=False)
    file = tmp_path / "format.json"
    file.write_text(json.dumps(changed(tool_calls={"close": ["</use>", "</u>"]})))
    with pytest.raises(UserError, match="the contents of response_template are not the same"):
        train(config | {"steps": 2}, progress=False)
    file.write_text(json.dumps(changed(tool_calls={"close": "</u>"})))
    with pytest.raises(UserError, match="does not read a tool call"):
        train(config | {"run_dir": str(tmp_path / "misread")}, progress=False)
    file.unlink()
    assert "eval/all/loss" in evaluate(finished.run_dir, progress=False)

    del config["response_template"]
    keys = {"checkpoint": str(finished.run_dir), "run_dir": str(tmp_path / "later")}
    later = train(config | keys, progress=False)
    export_checkpoint(str(later.run_dir), "", "", tmp_path / "out", ExportOptions())
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    text = '<plan>a</plan>b<use tool="f">{}</use><|im_end|>'
    assert exported.parse_response(text, prefix="") == REPLY


def test_a_server_runs_its_operators_description_and_only_local_runs_a_clients(base, tmp_path):
    own = tmp_path / "own.json"
    own.write_text(json.dumps(changed(content={"close": ["<|im_end|>", "<|end|>"]})))
    with serving.serve(str(base), tmp_path / "data", "--response-template", str(own)) as server:

        def chat(model, key="tml-test"):
            body = {"model": model, "messages": [user("Hi")], "tools": TOOLS, "max_tokens": 1}
            return httpx.post(
                f"{server.url}/v1/chat/completions",
                json=body | {"tool_choice": "required"},
                headers={"Authorization": f"Bearer {key}"},
                trust_env=False,
            ).json()

        assert chat(str(base))["choices"][0]["message"]["content"].startswith('<use tool="f">')
        finished = train(sft_config(base, tmp_path, server=server.url), progress=False)
        path = server_path(str(finished.checkpoint))
        assert chat(path)["choices"][0]["message"]["content"].startswith('<use tool="f">')

        rest = tinker.RestClient(base_url=server.url, api_key="tml-test")
        rest.publish_checkpoint_from_tinker_path(path).result()
        _, key = KeyStore(tmp_path / "data").create("ada")
        assert "a client's response template" in chat(path, key)["error"]["message"]
        assert "choices" in chat(str(base), key)
