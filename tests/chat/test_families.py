"""Each family's replies are read, whole or streamed, well-formed or not."""

import itertools
import json
import random
import re

import pytest
from transformers.utils.chat_parsing import parse_response

from tests.agents.tools.helpers import observed, played
from tests.chat.real_templates import tokenizer_of, tool, user
from tests.chat.test_reply_parser import parse
from tests.rollout.proxy.harness import ask, trained_texts
from tests.rollout.scripted import ScriptedSampler
from tinsmith.chat.messages import Message, ToolSchema
from tinsmith.chat.openai.chat_choice import ChatChoiceBuilder
from tinsmith.chat.openai.schemas import ChatCompletionRequest
from tinsmith.chat.reply_parser import BrokenCall, Content, Reasoning, ReplyFormat, ReplyParser
from tinsmith.chat.response_template import builtin_templates
from tinsmith.chat.template import get_chat_template
from tinsmith.chat.tool_calls import ToolCall
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampledToken, SamplingParams
from tinsmith.envs.parsing.reasoning import strip_reasoning

F = ToolCall("f", {"x": "12", "n": 3})
G = ToolCall("g", {})
ARGUMENTS = '{"x": "12", "n": 3}'
SCHEMAS = {"f": {"properties": {"x": {"type": "string"}, "n": {"type": "integer"}}}}
THOUGHT = [Reasoning("Hm."), Content("So.")]


def deepseek(text):
    """Puts DeepSeek's own bars and spaces in the markers."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


# For each response template: a reply's start with reasoning and text, and its calls of f and g.
REPLIES = {
    "hermes": (
        "<think>\nHm.\n</think>\n\nSo.",
        f'\n<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>',
        '\n<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>',
    ),
    "qwen3_coder": (
        "<think>\nHm.</think>So.",
        "\n\n<tool_call>\n<function=f>\n<parameter=x>\n12\n</parameter>\n"
        "<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>",
        "\n<tool_call>\n<function=g>\n</function>\n</tool_call>\n",
    ),
    "glm": (
        "\n<think>Hm.</think>\nSo.",
        "\n<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>12</arg_value>"
        "<arg_key>n</arg_key><arg_value>3</arg_value>\n</tool_call>",
        "<tool_call>g</tool_call>",
    ),
    "llama3": (
        "<think>Hm.</think>So.",
        f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}',
        None,
    ),
    "mistral": (
        "[THINK]Hm.[/THINK]So.",
        f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
        "[TOOL_CALLS]g[CALL_ID]abc123xyz[ARGS]{}",
    ),
    "mistral_nemo": (
        "[THINK]Hm.[/THINK]So.",
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {ARGUMENTS}}}]',
        '[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "abc123xyz"}]',
    ),
    "harmony": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So."
        "<|end|>",
        "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
        f"{ARGUMENTS}<|call|>",
        "<|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}",
    ),
    "gemma4": (
        "<|channel>thought\nHm.\n<channel|>So.",
        '<|tool_call>call:f{x:<|"|>12<|"|>,n:3}<tool_call|>',
        "<|tool_call>call:g{}<tool_call|>",
    ),
    "deepseek_v3": (
        "<think>\nHm.\n</think>\n\nSo.",
        deepseek("<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>f\n```json\n")
        + deepseek(f"{ARGUMENTS}\n```<|tool~call~end|>"),
        deepseek("\n<|tool~call~begin|>function<|tool~sep|>g\n```json\n{}\n```")
        + deepseek("<|tool~call~end|><|tool~calls~end|>"),
    ),
    "deepseek_v3_1": (
        "<think>Hm.</think>So.",
        deepseek(f"<|tool~calls~begin|><|tool~call~begin|>f<|tool~sep|>{ARGUMENTS}")
        + deepseek("<|tool~call~end|>"),
        deepseek("<|tool~call~begin|>g<|tool~sep|>{}<|tool~call~end|><|tool~calls~end|>"),
    ),
    "deepseek_v4": (
        "<think>Hm.</think>So.",
        deepseek(
            '\n\n<|DSML| calls>\n<|DSML| invoke name="f">\n'
            '<|DSML| parameter name="x" string="true">12</|DSML| parameter>\n'
            '<|DSML| parameter name="n" string="false">3</|DSML| parameter>\n</|DSML| invoke>'
        ),
        deepseek('\n<|DSML| invoke name="g">\n</|DSML| invoke>\n</|DSML| calls>'),
    ),
    "minicpm": (
        "<think>\nHm.\n</think>\n\nSo.",
        '\n<function name="f"><param name="x"><![CDATA[12]]></param><param name="n">3</param>'
        "</function>",
        '\n<function name="g"></function>',
    ),
    "inkling": (
        "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>So.<|end_message|>",
        f'<|message_model|>f<|content_invoke_tool_json|>{{"name": "f", "args": {ARGUMENTS}}}'
        "<|end_message|>",
        '<|message_model|>g<|content_invoke_tool_json|>{"name": "g", "args": {}}<|end_message|>',
    ),
    "muse": (
        " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>So.<|eom|>",
        '<|start|>assistant to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n'
        '<atem:parameter name="x">12</atem:parameter>\n<atem:parameter name="n">3</atem:parameter>'
        "\n</atem:invoke>\n</atem:function_calls><|eom|>",
        '<|start|>assistant to=g<|message|><atem:function_calls>\n<atem:invoke name="g">\n'
        "</atem:invoke>\n</atem:function_calls>",
    ),
    "cohere": (
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>So.<|END_RESPONSE|>",
        f'<|START_ACTION|>[{{"tool_name": "f", "parameters": {ARGUMENTS}}}]<|END_ACTION|>',
        '<|START_ACTION|>[{"tool_name": "g", "parameters": {}}]<|END_ACTION|>',
    ),
}
FAMILIES = list(builtin_templates())


def format_of(family):
    return ReplyFormat(builtin_templates()[family], SCHEMAS)


def whole_reply(family):
    return "".join(filter(None, REPLIES[family]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_is_read_alike_whole_letter_by_letter_and_by_transformers(family):
    text = whole_reply(family)
    calls = [F, G] if REPLIES[family][2] else [F]
    assert parse([text], format_of(family)) == parse(text, format_of(family)) == THOUGHT + calls

    tools = [{"name": "f", "parameters": SCHEMAS["f"]}]
    message = parse_response(text, builtin_templates()[family].description, prefix="", tools=tools)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "So.")
    assert ARGUMENTS in json.dumps(message["tool_calls"][0])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grader_is_shown_the_answer_and_none_of_the_reasoning(family):
    text = REPLIES[family][0]
    assert strip_reasoning(text).strip() == "So."
    assert not strip_reasoning(text.partition(".")[0]).strip()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_short_anywhere_keeps_its_text(family):
    start, call, _ = REPLIES[family]
    for length in range(call.index("12") + 2, call.index("3") + 2):
        *before, broken = parse([start + call[:length]], format_of(family), "length")
        assert before == THOUGHT
        assert broken == BrokenCall(call[:length], "cut_short", broken.problem)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_garbled_reply_loses_no_word_and_is_read_alike_in_any_pieces(family):
    rng = random.Random(0)
    words = re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", whole_reply(family), re.DOTALL)
    for _ in range(150):
        garbled = list(words)
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(garbled) + 1)
            garbled[start : start + rng.randint(0, 3)] = rng.choices(words, k=rng.randint(0, 2))
        garbled.insert(rng.randrange(len(garbled) + 1), " zq ")
        text = "".join(garbled)
        reason = rng.choice(["stop", "length"])
        parts = parse([text], format_of(family), reason)
        cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // 2))
        pushes = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        assert parse(pushes, format_of(family), reason) == parts, text
        # Some formats have a place for a word that only describes a call, such as its type.
        assert "zq" in repr(parts) or family in ("harmony", "inkling", "cohere"), text


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "harmony"])
def test_a_long_reply_is_read_as_a_short_one_is(family):
    text = " " * 3000 * (family != "harmony") + whole_reply(family).replace("Hm.", "Hm. <" * 2000)
    expected = [Reasoning("Hm. <" * 2000), Content("So."), F, G]
    assert parse([text], format_of(family)) == expected
    assert parse(re.findall(".{1,5}", text, re.DOTALL), format_of(family)) == expected


def test_gemma_takes_any_key_and_any_text_in_its_quotes():
    text = (
        '<|tool_call>call:web.get{-i:true,code:<|"|>  a = {b:1, "c": [2]}\n<|"|>,'
        'more:{list:[1.5,<|"|>,]<|"|>],none:null}}<tool_call|>'
    )
    more = {"list": [1.5, ",]"], "none": None}
    arguments = {"-i": True, "code": '  a = {b:1, "c": [2]}\n', "more": more}
    assert parse([text], format_of("gemma4")) == [ToolCall("web.get", arguments)]


HEADER = "<|start|>assistant<|channel|>commentary"
BARE_CALL = (
    "<function=f>\n<parameter=x>\n12\n</parameter>\n<parameter=n>\n3\n</parameter>\n</function>"
)


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("harmony", f"{HEADER} to=functions.f<|channel|>commentary<|message|>{ARGUMENTS}", [F]),
        ("harmony", f"{HEADER}<|channel|>analysis to=functions.f code<|message|>{ARGUMENTS}", [F]),
        ("harmony", f"{HEADER} <|constrain|>json to=functions.f<|message|>{ARGUMENTS}", [F]),
        ("harmony", " to=functions.g<|channel|>commentary to=functions.g json<|message|>{}", [G]),
        ("harmony", " to=functions.g <|constrain|> json<|message|>{}", [G]),
        ("harmony", f"{HEADER}<|channel|>analysis code<|message|>Hm.<|end|>So.", THOUGHT),
        ("qwen3_coder", f"So.\n\n{BARE_CALL}\n</tool_call>", [Content("So."), F]),
        ("qwen3_coder", f"{BARE_CALL}\n<function=g>\n</function>\n{BARE_CALL}", [F, G, F]),
        ("qwen3_coder", f"<tool_call>\n{BARE_CALL}\n{BARE_CALL}\n</tool_call>", [F, F]),
        ("qwen3_coder", f"{BARE_CALL}\n<tool_call>\n{BARE_CALL}\n</tool_call>", [F, F]),
        ("qwen3_coder", f"Write {BARE_CALL}", [Content(f"Write {BARE_CALL}")]),
        (
            "mistral",
            f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}So.[TOOL_CALLS]g[ARGS]{{}}",
            [F, Content("So."), G],
        ),
        ("mistral_nemo", '[TOOL_CALLS] [{"name": "g"}]\n\nSo.', [G, Content("\n\nSo.")]),
        ("llama3", '<think>Hm.</think>\n{"name" : "g" , "arguments" : {}}', [Reasoning("Hm."), G]),
        (
            "gemma4",
            '<|tool_call>call:g{a:None, b:{Content-Type:<|"|>None\x01<|"|>, c d:[None]}}',
            [ToolCall("g", {"a": None, "b": {"Content-Type": "None\x01", "c d": [None]}})],
        ),
        (
            "deepseek_v4",
            deepseek(
                '<|DSML|function_calls><|DSML|invoke name="g">'
                '<|DSML|parameter name="a" string="true">12</|DSML|parameter>'
                '<|DSML|parameter name="b" string="false">12</|DSML|parameter>'
                "</|DSML|invoke></|DSML|function_calls>"
            ),
            [ToolCall("g", {"a": "12", "b": 12})],
        ),
        (
            "minicpm",
            '<function name="g"><param name="a"><![CDATA[</function>]]></param></function>',
            [ToolCall("g", {"a": "</function>"})],
        ),
    ],
    ids=lambda value: value if value in FAMILIES else "",
)
def test_what_models_write_otherwise_than_their_templates_is_read(family, text, expected):
    assert parse([text], format_of(family)) == parse(text, format_of(family)) == expected


def test_llamas_python_tag_never_begins_an_answer():
    text = '<|python_tag|>brave_search.call(query="a")'
    (broken,) = parse(text, format_of("llama3"))
    assert broken == BrokenCall(text, "malformed", broken.problem)


def test_a_grader_is_shown_a_final_message_that_names_its_type():
    assert strip_reasoning("<|channel|>final json<|message|>[1]") == "[1]"


def test_llamas_json_is_an_answer_unless_it_has_the_shape_of_a_call():
    for text in ('{"name": "Bob", "age": 3}', 'Write {"name": "f", "parameters": {}}'):
        assert parse(text, format_of("llama3")) == [Content(text)]


def test_harmony_text_in_no_channel_is_content_and_a_channel_may_come_twice():
    analysis = "<|channel|>analysis<|message|>Hm.<|end|>"
    parts = parse(f"{analysis}<|start|>assistant{analysis}So.", format_of("harmony"))
    assert parts == [Reasoning("Hm.\nHm."), Content("So.")]


def chat_prompt(name, **options):
    tools = [ToolSchema.model_validate(tool("Any.")), ToolSchema(function={"name": "g"})]
    template = get_chat_template(tokenizer_of(name))
    return template.prompt([Message.model_validate(user("Hi"))], tools, **options)


def complete(name, pieces, **fields):
    """Returns the choice for a reply that is encoded piece by piece, and then ends its turn."""
    tokenizer = tokenizer_of(name)
    request = ChatCompletionRequest.model_validate(
        {"model": "m", "messages": [user("Hi")], "tools": [tool("Any.")], **fields}
    )
    prompt = chat_prompt(name, must_call=request.must_call)
    builder = ChatChoiceBuilder(request, tokenizer, prompt, SamplingParams())
    for token in itertools.chain.from_iterable(map(tokenizer.encode, pieces)):
        builder.add(SampledToken(0, token, 0.0, None, None))
    builder.add(SampledToken(0, prompt.stop_tokens[0], 0.0, None, "stop"))
    return builder.take(streaming=False)


@pytest.mark.parametrize(
    ("name", "start_of_any", "rest_of_named"),
    [
        ("qwen3_thinking_2507", '\n</think>\n\n<tool_call>\n{"name": "', ' {"x": "1"}}'),
        ("glm5", "<think></think><tool_call>", "x</arg_key><arg_value>1</arg_value>"),
        ("llama3_1", '\n\n{"name": "', ' {"x": "1"}}'),
        ("mistral_nemo", '[/INST][TOOL_CALLS][{"name": "', ' {"x": "1"}}]'),
        ("mistral_large_4", "[/INST][TOOL_CALLS]", '{"x": "1"}'),
        ("gptoss", "<|start|>assistant to=functions", '{"x": "1"}'),
        ("gemma4", "model\n<|tool_call>call", 'x:<|"|>1<|"|>}'),
    ],
)
def test_a_forced_call_begins_as_the_template_writes_one(name, start_of_any, rest_of_named):
    tokenizer = tokenizer_of(name)
    tokens = chat_prompt(name, must_call=True).tokens
    assert tokenizer.decode(tokens, special=True).endswith(start_of_any)
    tokens = chat_prompt(name, must_call="f").tokens
    assert tokenizer.encode(tokenizer.decode(tokens, special=True)) == tokens

    named = {"type": "function", "function": {"name": "f"}}
    choice = complete(name, [rest_of_named], tool_choice=named)
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"x": "1"}'}
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")


def test_a_call_is_not_forced_with_text_that_may_also_begin_an_answer():
    with pytest.raises(UserError, match=r"tool_choice: .* cannot be forced"):
        chat_prompt("muse_spark", must_call=True)


def test_mistrals_own_ids_are_kept_and_its_list_is_cut_to_one_call_if_asked():
    call = '{"name": "g", "arguments": {}, "id": "abc123xyz"}'
    reply = [f"[TOOL_CALLS][{call}, {call}]"]
    first, second = complete("mistral_nemo", reply)["message"]["tool_calls"]
    assert first["id"] == "abc123xyz" != second["id"]
    only = complete("mistral_nemo", reply, parallel_tool_calls=False)["message"]["tool_calls"]
    assert only == [first]


@pytest.mark.parametrize(
    ("name", "first", "rest"),
    [
        ("mistral_large_4", '[TOOL_CALLS]f[ARGS]{"x": "é"}', '[TOOL_CALLS]zq[ARGS]{"x": "b"}</s>'),
        (
            "mistral_nemo",
            '[TOOL_CALLS][{"name": "f", "arguments": {"x": "é"}},',
            ' {"name": "zq"}]</s>',
        ),
    ],
)
def test_calls_that_a_harness_was_not_sent_are_neither_trained_nor_shown_again(name, first, rest):
    async def harness(client):
        options = {"tools": [tool("Any.")], "parallel_tool_calls": False}
        reply = await ask(client, [user("Q")], **options)
        (call,) = reply["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "A"}
        await ask(client, [user("Q"), reply, result], **options)

    texts = trained_texts(harness, ScriptedSampler(tokenizer_of(name), first + rest, "42</s>"))
    assert f"«{first}»" in texts[0]
    assert "é" in texts[-1]
    assert texts[-1].endswith("«42</s>»")
    assert "zq" not in "".join(texts)


def test_a_request_for_one_call_does_not_stop_at_a_marker_that_also_ends_reasoning():
    fields = {"messages": [user("Hi")], "tools": [tool("Any.")], "parallel_tool_calls": False}
    request = ChatCompletionRequest.model_validate({"model": "m", **fields})
    assert request.call_stops(get_chat_template(tokenizer_of("inkling")).reply_syntax) == ()


def test_a_special_marker_that_is_spelled_with_ordinary_tokens_is_text():
    pieces = ["<|channel|>final<|message|>é Write <|", "en", "d|>, then <|return", "|>."]
    answer = "é Write <|end|>, then <|return|>."
    assert complete("gptoss", pieces)["message"]["content"] == answer
    tokens = [token for piece in pieces for token in tokenizer_of("gptoss").encode(piece)]
    parser = ReplyParser(chat_prompt("gptoss").reply_format)
    assert parser.push("".join(pieces), "stop", tokens) == [Content(answer)]

    pieces = ['<|tool_call>call:f{x:<|"|>a<|', '"|>b<tool_call', '|><|"|>}<tool_call|>']
    (call,) = complete("gemma4", pieces)["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"x": 'a<|"|>b<tool_call|>'}


def double(n: int) -> int:
    """Doubles a number."""
    return 2 * n


@pytest.mark.parametrize(
    ("name", "call", "answer"),
    [
        (
            "gptoss",
            '<|channel|>commentary to=functions.double json<|message|>{"n": 21}<|call|>',
            "<|channel|>analysis<|message|>41?<|end|><|start|>assistant<|channel|>final<|message|>"
            "42<|return|>",
        ),
        (
            "gemma4",
            "<|tool_call>call:double{n:21}<tool_call|><|tool_response>",
            "<|channel>thought\n41?\n<channel|>42<turn|>",
        ),
        ("mistral_large_4", '[TOOL_CALLS]double[ARGS]{"n": 21}</s>', "[THINK]41?[/THINK]42</s>"),
        (
            "mistral_nemo",
            '[TOOL_CALLS][{"name": "double", "arguments": {"n": 21}}]</s>',
            "42</s>",
        ),
        ("llama3_1", '{"name": "double", "parameters": {"n": 21}}<|eot_id|>', "42<|eot_id|>"),
        (
            "glm5",
            "</think><tool_call>double<arg_key>n</arg_key><arg_value>21</arg_value></tool_call>"
            "<|observation|>",
            "41?</think>42<|user|>",
        ),
    ],
    ids=lambda value: value if value.replace("_", "").isalnum() else "",
)
def test_the_tools_agent_reports_a_malformed_call_runs_a_valid_one_and_grades_the_answer(
    name, call, answer
):
    malformed = call.replace("21", "21<arg_key>")
    replies = [[malformed], [call], [answer]]
    trajectory = played({"tools": [double]}, *replies, tokenizer=tokenizer_of(name))
    error, result = observed(trajectory)
    assert error.startswith("Error: the call is malformed")
    assert result == "42"
    assert [turn.reward for turn in trajectory.turns] == [0, 0, 1]
