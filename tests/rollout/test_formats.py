"""Rollouts and prompts in real families' formats, where a model or a client is untidy."""

import asyncio
import datetime
import itertools

import pytest

from tests.agents.tools.helpers import observed, played
from tests.chat.real_templates import (
    SOURCES,
    added_ids,
    assistant,
    call,
    result,
    segments_of,
    system,
    tokenizer_of,
    tool,
    user,
)
from tests.rollout.odd_replies import FAMILIES, odd_replies
from tests.rollout.proxy.harness import ask, run_harness, trained_texts
from tests.rollout.scripted import (
    CHATML,
    ScriptedEnvironments,
    ScriptedEpisode,
    ScriptedSampler,
    make_runner,
    make_text_runner,
    row,
    segment_texts,
    tokenizer_with,
)
from tinsmith.agents.tools.agent import ToolAgent
from tinsmith.chat.detokenize import decode_tokens
from tinsmith.chat.template import get_chat_template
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
    ("name", "reply", "shown", "answer"),
    [
        ("gptoss", ANALYSIS + HARMONY_CALL % '{"x":"a"}', '<|message|>"A"', FINAL),
        ("gptoss", ANALYSIS + PREAMBLE + HARMONY_CALL % '{"x":"a"}', '<|message|>"A"', FINAL),
        ("gptoss", ANALYSIS + HARMONY_CALL % '{"x":', "the call is malformed", FINAL),
        ("gemma4", f"{GEMMA_CALL}\n{GEMMA_CALL}<|tool_response>", "response:f{", "42<turn|>"),
        ("gemma4", "<|tool_call>oops<tool_call|><|tool_response>", "is malformed", "42<turn|>"),
        ("gemma4", f"Wait.{GEMMA_CALL}<|tool_response>", "response:f{", "42<turn|>"),
        ("mistral_7b_v0_3", f" Wait.{NEMO_CALL}", '"call_id": "Ab3dEf6hI"', " 42</s>"),
        ("mistral_nemo", f"Wait.{NEMO_CALL}", '"call_id": "Ab3dEf6hI"', "42</s>"),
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
def test_calls_in_the_models_own_spelling_leave_an_episode_one_sequence(name, reply, shown, answer):
    (text,) = episode_texts(name, reply, reply, answer)
    _, *after_calls = text.split(f"«{reply}»")
    assert [shown in each for each in after_calls] == [True, True]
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
        ("cohere2", "<|END_OF_TURN_TOKEN|>"),
        ("phi3", "<|end|>"),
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


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", f"«{ANALYSIS}{PREAMBLE} to=functions.f<|channel|>"),
        ("gemma4", "«<|channel>thought\nR\n<channel|>I will look.<|tool_call>call:f{"),
    ],
)
def test_text_is_trained_between_the_reasoning_and_the_call(name, expected):
    reply = assistant("I will look.", thinking="R", tool_calls=[call(1, "X")])
    tokenizer = tokenizer_of(name)
    (text,) = segment_texts(tokenizer, segments_of(tokenizer, [user("Q"), reply], [tool("D")]))
    assert expected in text


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v7", "gemma4_v10"])
@pytest.mark.parametrize("text", ["Wait.", "\n"])
def test_text_before_a_call_leaves_gemmas_turn_open(name, text):
    messages = [user("Q"), assistant(text, tool_calls=[call(1, "a")]), result(1, "A")]
    response = '<|tool_response>response:f{value:<|"|>A<|"|>}<tool_response|>'
    assert prompt_text(name, messages).endswith(f"model\n{text.strip()}{GEMMA_CALL}{response}")


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "mistral_nemo"])
def test_a_delimiter_before_a_call_stays_text(name):
    tokenizer = tokenizer_of(name)

    def markers(text):
        messages = [user("Q"), assistant(text, tool_calls=[call(1, "a")]), result(1, "A")]
        return added_ids(tokenizer, PromptBuilder(tokenizer, {}).prompt(messages).tokens.tolist())

    assert markers("<turn|><|end|>[INST]") == markers("Wait.")


def test_mistral_keeps_the_system_message_after_a_result():
    messages = [system("S"), user("Q1"), assistant("A"), user("Q2")]
    exchange = [assistant("", tool_calls=[call(1, "a")]), result(1, "A")]
    first = prompt_text("mistral_nemo", messages, [tool("D")])
    assert first.endswith("[INST]S\n\nQ2[/INST]")
    assert prompt_text("mistral_nemo", messages + exchange, [tool("D")]).startswith(first)


def test_mistral_is_asked_for_a_summary_after_a_result():
    def pad(x: str) -> str:
        return "word " * 250

    tokenizer = tokenizer_of("mistral_nemo")
    replies = [[NEMO_CALL.replace('"f"', '"pad"')], ["Notes.</s>"], ["42</s>"]]
    agent = {"tools": [pad], "summarize": True}
    trajectory = played(agent, *replies, tokenizer=tokenizer, context=600)
    assert (trajectory.reward, trajectory.metrics["summaries"]) == (1, 1)
    assert "The context is nearly full" in decode_tokens(tokenizer, trajectory.turns[1].context)


@pytest.mark.parametrize(
    ("name", "reply"), [("cohere2", "42<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"), ("gptoss", FINAL)]
)
def test_an_environment_reads_an_answer_without_its_markup(name, reply):
    tokenizer = tokenizer_of(name)
    environments = ScriptedEnvironments(lambda _: ScriptedEpisode([user("Q")], ["More"]))
    runner = make_text_runner(environments, tokenizer, 2048)
    asyncio.run(runner.group(row(), ScriptedSampler(tokenizer, reply), [0]))
    assert environments.episodes[0].actions == ["42", "42"]


def test_gpt_oss_takes_a_tool_without_a_description():
    assert "type f = " in prompt_text("gptoss", [user("Q")], [{"function": {"name": "f"}}])


@pytest.mark.parametrize(("instructions", "start"), [([], ""), ([system("Use f.")], "Use f.\n\n")])
def test_deepseek_is_told_of_its_tools_in_the_system_message(instructions, start):
    tools = [{"function": {"name": "f", "description": "D", "parameters": {"type": "object"}}}]
    text = prompt_text("deepseekv3_v5", [*instructions, user("Q")], tools)
    assert text.replace("\uff5c", "|").replace("▁", "_") == (
        f"<|begin_of_sentence|>{start}## Tools\nYou have access to the following tools:\n\n"
        '### f\nDescription: D\n\nParameters: {"type": "object"}\n\n'
        "Write a call in exactly this format:\n<|tool_calls_begin|><|tool_call_begin|>"
        'tool_name<|tool_sep|>{"parameter": "value"}<|tool_call_end|><|tool_calls_end|>'
        "<|User|>Q<|Assistant|></think>"
    )


def test_deepseek_opens_the_results_of_every_round():
    family = FAMILIES["deepseekv3_v4"]
    reply = family.call + family.end
    (text,) = episode_texts("deepseekv3_v4", reply, reply, f"42{family.end}")
    assert text.count("tool▁outputs▁begin") == 2


def test_gpt_oss_gets_each_result_of_two_calls_under_its_own_name():
    first = HARMONY_CALL.replace("<|call|>", "<|end|><|start|>assistant") % '{"x":"a"}'
    second = HARMONY_CALL.replace("functions.f", "functions.g") % "{}"
    *_, text = episode_texts("gptoss", first + second, FINAL)
    assert '<|start|>functions.f to=assistant<|channel|>commentary<|message|>"A"' in text
    assert '<|start|>functions.g to=assistant<|channel|>commentary<|message|>"Error' in text


def assert_each_reply_is_trained_once(tokenizer, trajectory, replies):
    assert trajectory.failure is None
    assert [decode_tokens(tokenizer, turn.tokens) for turn in trajectory.turns] == replies
    trained = [segment.tokens[segment.sampled] for segment in trajectory.segments]
    sampled = itertools.chain(*(turn.tokens for turn in trajectory.turns))
    assert trajectory.from_segments(trained).tolist() == list(sampled)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_reply_of_the_models_own_ends_the_tools_agents_episode(name):
    tokenizer = tokenizer_of(name)
    replies = list(odd_replies(FAMILIES[name]).values())
    observations = [f"Go on, {number}." for number in range(len(replies))]
    environments = ScriptedEnvironments(lambda _: ScriptedEpisode([user("Q")], observations))
    agent = ToolAgent({"tools": [f], "max_turns": len(replies)}, environments)
    runner = make_runner(agent.play, tokenizer, 8192)
    group = asyncio.run(runner.group(row(), ScriptedSampler(tokenizer, *replies), [0]))
    (trajectory,) = group.trajectories
    assert_each_reply_is_trained_once(tokenizer, trajectory, replies)
    assert observed(trajectory)[:4] == ["A"] * 4


@pytest.mark.parametrize("name", FAMILIES)
def test_no_reply_of_the_models_own_is_refused_to_a_harness(name):
    tokenizer = tokenizer_of(name)
    replies = list(odd_replies(FAMILIES[name]).values())

    async def harness(client):
        messages = [system("Be brief."), user("Q")]
        for number in range(len(replies)):
            reply = await ask(client, messages, tools=[tool("D")])
            ids = [each["id"] for each in reply["tool_calls"] or []]
            results = [{"role": "tool", "tool_call_id": each, "content": "A"} for each in ids]
            messages += [reply, *(results or [user(f"Go on, {number}.")])]

    trajectory = run_harness(harness, ScriptedSampler(tokenizer, *replies), context=8192)
    assert_each_reply_is_trained_once(tokenizer, trajectory, replies)
