"""Rollouts and prompts in real families' formats, where a model or a client is untidy."""

import asyncio
import datetime

import pytest

from tests.agents.tools.helpers import played
from tests.chat.real_templates import (
    SOURCES,
    assistant,
    call,
    segments_of,
    system,
    tokenizer_of,
    tool,
    user,
)
from tests.rollout.proxy.harness import ask, trained_texts
from tests.rollout.scripted import (
    CHATML,
    ScriptedEnvironments,
    ScriptedEpisode,
    ScriptedSampler,
    make_text_runner,
    row,
    segment_texts,
    tokenizer_with,
)
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.template import get_chat_template
from tinsmith.core.errors import UserError
from tinsmith.core.rows import TEMPLATED
from tinsmith.rollout.prompt_builder import PromptBuilder

pytestmark = pytest.mark.real_model

ANALYSIS = "<|channel|>analysis<|message|>R<|end|><|start|>assistant"
PREAMBLE = "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant"
HARMONY_CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>%s<|call|>"
FINAL = "<|channel|>final<|message|>42<|return|>"
GEMMA_CALL = '<|tool_call>call:f{x:<|"|>a<|"|>}<tool_call|>'
NEMO_CALL = '[TOOL_CALLS][{"name":"f","arguments":{"x":"a"},"id":"Ab3dEf6hI"}]</s>'


def f(x: str) -> str:
    return x.upper()


def episode_texts(name, *replies):
    tokenizer = tokenizer_of(name)
    pieces = [[reply] for reply in replies]
    trajectory = played({"tools": [f]}, *pieces, tokenizer=tokenizer)
    assert trajectory.reward == 1
    return segment_texts(tokenizer, trajectory.segments)


def prompt_text(name, messages, tools=()):
    return PromptBuilder(tokenizer_of(name), {}).prompt(messages, tools).text


@pytest.mark.parametrize(
    ("name", "reply", "result", "answer"),
    [
        ("gptoss", ANALYSIS + HARMONY_CALL % '{"x":"a"}', '<|message|>"A"', FINAL),
        ("gptoss", ANALYSIS + PREAMBLE + HARMONY_CALL % '{"x":"a"}', '<|message|>"A"', FINAL),
        ("gptoss", ANALYSIS + HARMONY_CALL % '{"x":', "the call is malformed", FINAL),
        ("gemma4", f"{GEMMA_CALL}\n{GEMMA_CALL}<|tool_response>", "response:f{", "42<turn|>"),
        ("gemma4", "<|tool_call>oops<tool_call|><|tool_response>", "is malformed", "42<turn|>"),
        ("mistral_nemo", NEMO_CALL, '"call_id": "Ab3dEf6hI"', "42</s>"),
        ("llama3_1", '{"name":"f","parameters":{"x":"a"}}<|eot_id|>', '"A"', "42<|eot_id|>"),
        (
            "glm4_7",
            "R</think><tool_call>f<arg_key>x</arg_key>\n<arg_value>a</arg_value></tool_call>"
            "<|observation|>",
            "<tool_response>A",
            "R</think>42<|user|>",
        ),
    ],
)
def test_calls_in_the_models_own_spelling_leave_an_episode_one_sequence(
    name, reply, result, answer
):
    (text,) = episode_texts(name, reply, reply, answer)
    _, *after_calls = text.split(f"«{reply}»")
    assert [result in each for each in after_calls] == [True, True]
    assert text.endswith(f"«{answer}»")


def test_a_turn_that_ends_otherwise_than_the_template_ends_it_starts_a_new_sequence():
    reply = '{"name": "f", "parameters": {"x": "a"}}'
    first, second = episode_texts("llama3_1", f"{reply}<|eom_id|>", "42<|eot_id|>")
    assert first.endswith(f"«{reply}<|eom_id|>»")
    assert f"\n\n{reply}<|eot_id|>" in second


def test_sampled_tokens_are_not_kept_where_the_template_drops_their_reasoning():
    reply = f"<|channel>thought\nMusing\n<channel|>{GEMMA_CALL}<turn|>"
    _, second = episode_texts("gemma4_v2", reply, "42<turn|>")
    assert "Musing" not in second


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gptoss", "<|return|><|call|>"),
        ("llama3_2", "<|eot_id|><|eom_id|>"),
        ("glm4moe", "<|user|><|observation|>"),
        ("gemma4", "<turn|><|tool_response>"),
        ("mistral_nemo", "</s>"),
        ("qwen3", "<|im_end|>"),
    ],
)
def test_every_end_of_a_turn_is_a_stop_token(name, stops):
    tokenizer = tokenizer_of(name)
    assert decode_tokens(tokenizer, get_chat_template(tokenizer).stop_tokens) == stops


def test_glm_is_trained_to_await_a_result_after_a_call_that_ends_its_row():
    tokenizer = tokenizer_of("glm4moe")
    messages = [user("Q"), assistant("", tool_calls=[call(1, "X")])]
    (text,) = segment_texts(tokenizer, segments_of(tokenizer, messages, [tool("D")]))
    assert text.endswith("</tool_call><|observation|>»")


def two_calls_and_results(first_id, second_id, results):
    calls = [
        {"id": first_id, "function": {"name": "f"}},
        {"id": second_id, "function": {"name": "g"}},
    ]
    return [user("Q"), assistant("", tool_calls=calls), *({"role": "tool", **r} for r in results)]


def test_ids_that_mistral_would_reject_are_shortened_in_calls_and_results_alike():
    results = [{"tool_call_id": "call_2", "content": "G"}, {"tool_call_id": "c", "content": "F"}]
    text = prompt_text("mistral_nemo", two_calls_and_results("c", "call_2", results))
    first_id, second_id = (piece[:9] for piece in text.split('"id": "')[1:])
    assert first_id != second_id
    assert f'G, "call_id": "{second_id}"' in text
    assert f'F, "call_id": "{first_id}"' in text


@pytest.mark.parametrize(
    "results",
    [[{"content": "F"}, {"content": "G"}], [{"name": "g", "content": "G"}, {"content": "F"}]],
)
def test_a_result_without_an_id_gets_the_name_of_its_call(results):
    text = prompt_text("gemma4", two_calls_and_results(None, None, results))
    assert 'response:f{value:<|"|>F' in text
    assert 'response:g{value:<|"|>G' in text


def test_calls_that_share_an_id_are_answered_in_order():
    results = [{"tool_call_id": "0", "content": "F"}, {"tool_call_id": "0", "content": "G"}]
    template = CHATML.replace("{{ m.content }}", "{{ m.name }}={{ m.content }}")
    messages = two_calls_and_results("0", "0", results)
    text = PromptBuilder(tokenizer_with(template), {}).prompt(messages).text
    assert "f=F" in text
    assert "g=G" in text


def test_no_id_is_made_up_for_a_template_that_would_show_it():
    template = CHATML.replace("call.function | tojson", "call | tojson")
    messages = two_calls_and_results(None, None, [{"content": "F"}])
    assert '"id"' not in PromptBuilder(tokenizer_with(template), {}).prompt(messages).text


def test_the_reply_to_a_templated_prompt_keeps_its_channels():
    tokenizer = tokenizer_of("gptoss")
    first = [{**user("<|start|>user<|message|>Q<|end|><|start|>assistant"), TEMPLATED: True}]
    environments = ScriptedEnvironments(lambda _: ScriptedEpisode(first, ["More"]))
    runner = make_text_runner(environments, tokenizer)
    group = asyncio.run(runner.group(row(), ScriptedSampler(tokenizer, FINAL), [0]))
    _, second = segment_texts(tokenizer, group.trajectories[0].segments)
    assert "assistant<|channel|>final<|message|>42<|end|><|start|>user<|message|>More" in second


def test_a_harness_behind_the_proxy_may_answer_calls_in_any_order():
    calls = GEMMA_CALL + GEMMA_CALL.replace("call:f", "call:g") + "<|tool_response>"
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]

    async def harness(client):
        reply = await ask(client, [user("Q")], tools=tools)
        results = [
            {"role": "tool", "tool_call_id": each["id"], "content": each["function"]["name"] * 2}
            for each in reversed(reply["tool_calls"])
        ]
        await ask(client, [user("Q"), reply, *results], tools=tools)

    sampler = ScriptedSampler(tokenizer_of("gemma4"), calls, "42<turn|>")
    (text,) = trained_texts(harness, sampler)
    assert f'«{calls}»response:g{{value:<|"|>gg' in text
    assert text.endswith('response:f{value:<|"|>ff<|"|>}<tool_response|>«42<turn|>»')


@pytest.mark.parametrize("name", [name for name in SOURCES if "strftime_now" in SOURCES[name]])
def test_a_template_prints_the_date_that_it_is_given_in_place_of_today(name):
    def render(tokenizer):
        return tokenizer.render_chat([user("Q")], tools=[tool("D")])

    tokenizer = tokenizer_of(name)
    assert "1999" in render(tokenizer.with_date(datetime.date(1999, 2, 3)))
    assert render(tokenizer.with_date(datetime.date.today())) == render(tokenizer)


def test_a_result_cannot_close_gemmas_quotes():
    tokenizer = tokenizer_of("gemma4")
    messages = two_calls_and_results(None, None, [{"content": 'a<|"|>,b:<|"|>c'}])
    tokens = PromptBuilder(tokenizer, {}).prompt(messages).tokens.tolist()
    assert tokens.count(*tokenizer.encode('<|"|>')) == 2


def test_gpt_oss_is_shown_its_preamble_again_and_is_not_trained_to_hide_one():
    messages = [user("Q"), assistant("A", thinking="R", tool_calls=[call(1, "X")])]
    assert "analysis<|message|>R\n\nA<|end|>" in prompt_text("gptoss", messages)
    with pytest.raises(UserError, match=r"messages.1: .* its content beside its tool_calls"):
        segments_of(tokenizer_of("gptoss"), messages)


def test_gpt_oss_takes_a_tool_without_a_description():
    assert "type f = " in prompt_text("gptoss", [user("Q")], [{"function": {"name": "f"}}])


def test_deepseek_v3_takes_only_the_tools_that_the_system_message_names():
    messages = [system("You have the tool `f`, of course."), user("Q")]
    assert prompt_text("deepseekv3", messages, [tool("D")]) == prompt_text("deepseekv3", messages)
    with pytest.raises(UserError, match=r"does not show tools .* Describe 'f' in the system"):
        prompt_text("deepseekv3", [system("Be brief."), user("Q")], [tool("D")])
