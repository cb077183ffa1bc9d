"""Whatever a harness does to its history, each reply is trained once, in its real context."""

import asyncio
import collections
import json
import random

import numpy as np
import openai
import pytest

from tests.rollout.proxy.harness import TOOLS, ask, run_harness, scripted_sampler, trained_texts
from tests.rollout.scripted import (
    CHATML,
    DROPS_THINKING,
    OPENS_THINKING,
    TRIMS,
    ScriptedSampler,
    tokenizer_with,
    user,
)
from tinsmith.core.sampling import Sample
from tinsmith.core.training import ForwardBackwardResult, LossSpec
from tinsmith.trainer.algorithms import model_calls

KEEPS = CHATML + "{# <think> #}"  # so that replies are searched for reasoning
HI = [user("hi")]
ASKED = "<|turn|>user\nhi<|over|>\n<|turn|>assistant\n"
MORE = "\n<|turn|>user\nmore<|over|>\n<|turn|>assistant\n"
SHOWN = '{"name": "f", "parameters": {}}'
CALL = '<tool_call>{"arguments":{"y":2,  "x":1},"name":"f"}</tool_call>'


def rewritten(reply):
    """Returns a reply with no reasoning, trimmed text, and its calls rewritten under other ids."""
    calls = [
        (call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in reply["tool_calls"] or []
    ]
    functions = [
        {"name": name, "arguments": json.dumps(arguments, indent=1, sort_keys=True)}
        for name, arguments in calls
    ]
    message = {
        "role": "assistant",
        "content": [{"type": "text", "text": (reply["content"] or "").strip()}],
    }
    return message | {
        "tool_calls": [{"id": "mine", "function": function} for function in functions]
    }


def twice(change=rewritten, **options):
    """Returns a harness that asks, changes the reply, and asks again."""

    async def harness(client):
        await ask(client, [*HI, change(await ask(client, HI, **options)), user("more")], **options)

    return harness


def test_a_rewritten_reply_keeps_its_reasoning_its_spacing_and_its_ids():
    # The reply is sampled letter by letter, which no encoder would reproduce.
    sampler = scripted_sampler([*"hm </think> the ", CALL, " <|over|>"], template=OPENS_THINKING)
    reply = f"<think>\n«hm </think> the {CALL} <|over|>»"
    assert trained_texts(twice(tools=TOOLS), sampler) == [f"{SHOWN}{ASKED}{reply}{MORE}{reply}"]


def test_a_reply_that_the_harness_has_edited_is_shown_as_edited():
    harness = twice(lambda reply: reply | {"content": "b"})
    assert trained_texts(harness, scripted_sampler("a<|over|>")) == [
        f"{ASKED}«a<|over|>»",
        f"{ASKED}b<|over|>{MORE}«a<|over|>»",
    ]


@pytest.mark.parametrize(("reasoning", "sequences"), [("hm", 1), ("edited", 2)])
def test_a_client_may_take_out_reasoning_that_the_template_does_not_know(reasoning, sequences):
    # litellm splits the reasoning off in this way.
    harness = twice(lambda reply: reply | {"content": " a", "reasoning_content": reasoning})
    texts = trained_texts(harness, scripted_sampler("<think>hm</think> a<|over|>"))
    assert len(texts) == sequences
    assert f"<think>{reasoning}</think> a" in texts[-1]


def test_a_template_that_drops_reasoning_still_does():
    segments = trained_texts(
        twice(dict), scripted_sampler("<think>hm</think>a<|over|>", template=DROPS_THINKING)
    )
    assert segments == [
        f"{ASKED}«<think>hm</think>a<|over|>»",
        f"{ASKED}a<|over|>{MORE}«<think>hm</think>a<|over|>»",
    ]


@pytest.mark.parametrize("put_back", ["", "END"])
def test_a_stop_string_is_kept_from_the_harness_but_not_from_the_model(put_back):
    def change(reply):
        assert reply["content"] == "a "
        return reply | {"content": reply["content"] + put_back}

    assert trained_texts(twice(change, stop="END"), scripted_sampler("a END")) == [
        f"{ASKED}«a END»<|over|>{MORE}«a END»"
    ]


def test_the_start_of_a_required_call_is_context_and_is_not_trained():
    start = '<tool_call>{"name": "f", "arguments":'
    rest = " {}}</tool_call>"
    harness = twice(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert trained_texts(harness, scripted_sampler(rest)) == [
        f"{SHOWN}{ASKED}{start}«{rest}»<|over|>{MORE}{start}«{rest}»"
    ]


def test_a_call_is_known_by_its_id_after_compaction_and_the_transcript_has_each_message_once():
    async def harness(client):
        reply = await ask(client, HI, tools=TOOLS)
        await ask(client, [user("summary"), reply, user("more")], tools=TOOLS)
        await ask(client, [user("summary"), reply, user("again")], tools=TOOLS)

    sampler = scripted_sampler(f"{CALL}<|over|>", "b<|over|>", "c<|over|>")
    assert [each["content"] for each in run_harness(harness, sampler).messages] == [
        "hi",
        CALL,
        "summary",
        "more",
        "b",
        "again",
        "c",
    ]
    assert (
        trained_texts(harness, sampler)[1]
        == f"{SHOWN}{ASKED.replace('hi', 'summary')}{CALL}<|over|>{MORE}«b<|over|>»"
    )


def test_of_two_choices_that_look_alike_the_one_that_was_kept_is_continued():
    async def harness(client):
        first, _ = (await client.chat.completions.create(model="any", messages=HI, n=2)).choices
        await ask(client, [*HI, first.message.model_dump(), user("more")])

    segments = trained_texts(harness, scripted_sampler("a<|over|>", "a <|over|>"))
    assert segments == [f"{ASKED}«a<|over|>»{MORE}«a<|over|>»", f"{ASKED}«a <|over|>»"]


def score_of(tokens):
    """Stands for a model: each token's score depends on all the tokens up to it."""
    return -(np.cumsum((tokens + 1) * np.arange(1, len(tokens) + 1)) % 9973 + 1.0)


class FakeModel(ScriptedSampler):
    """Samples a new text each time, cut into tokens at random, after a random delay."""

    def __init__(self, template, seed):
        super().__init__(tokenizer_with(template))
        self.random = random.Random(seed)
        self.weighted = []

    async def sample(self, prompt, params):
        for _ in range(self.random.randrange(30)):
            await asyncio.sleep(0)
        text = (
            f"<think>the {len(self.calls)}</think> the é {len(self.calls)} "
            f"{self.random.choice(['', CALL])}"
        )
        cuts = sorted(self.random.choices(range(len(text)), k=4))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        tokens = np.array(
            [token for piece in [*pieces, "<|over|>"] for token in self.tokenizer.encode(piece)]
        )
        self.calls.append((prompt, tokens))
        scores = score_of(np.concatenate([prompt, tokens]))[len(prompt) :]
        return Sample(tokens, scores, "stop", np.zeros(len(tokens), int))

    async def score(self, tokens, last_n):
        return score_of(tokens)[-last_n:]

    async def forward_backward(self, data, loss, *, backward):
        scores = [
            score_of(np.append(each.tokens[0], each.inputs["target_tokens"]))[1:] for each in data
        ]
        for each, its_scores in zip(data, scores, strict=True):
            weights = each.inputs["weights"]
            self.weighted += zip(weights[weights != 0], its_scores[weights != 0], strict=True)
        return ForwardBackwardResult(scores, {})


@pytest.mark.parametrize(
    "template", [KEEPS, TRIMS, DROPS_THINKING], ids=["keeps", "trims", "drops"]
)
@pytest.mark.parametrize("seed", range(2))
def test_branches_sub_agents_retries_and_compaction_train_each_token_once(template, seed):
    model = FakeModel(template, seed)
    ends = []

    async def agent(client, name, history):
        """Acts at random, seeded by its name, so the order of the answers does not matter."""
        rng = random.Random(f"{seed}{name}")
        children = []
        for step in range(4):
            history = [*history, user(f"{name} {step}")]
            reply = await ask(client, history, tools=TOOLS)
            move = rng.choice(["go on", "retry", "resample", "branch", "delegate", "compact"])
            if move == "retry":
                assert (
                    await ask(
                        client, history, tools=TOOLS, extra_headers={"x-stainless-retry-count": "1"}
                    )
                    == reply
                )
            elif move == "resample":
                ends.append(reply)
                reply = await ask(client, history, tools=TOOLS)
            history = [*history, rng.choice([dict, rewritten])(reply)]
            if move in ("branch", "delegate") and len(name) < 3 and step < 3:
                children.append(
                    asyncio.create_task(
                        agent(client, f"{name}{step}", history * (move == "branch"))
                    )
                )
            elif move == "compact" and step < 3:
                ends.append(reply)
                history = [user(f"so far, {name} {step}")]
        ends.append(reply)
        await asyncio.gather(*children)

    trajectory = run_harness(
        lambda client: asyncio.gather(agent(client, "a", []), agent(client, "b", [])),
        model,
        context=4096,
    )
    sampled_prefixes = collections.Counter(
        (*prompt.tolist(), *tokens[: at + 1].tolist())
        for prompt, tokens in model.calls
        for at in range(len(tokens))
    )
    segments = trajectory.segments
    assert sampled_prefixes == collections.Counter(
        tuple(each.tokens[: at + 1].tolist())
        for each in segments
        for at in each.sampled.nonzero()[0]
    )
    if template == KEEPS:  # one sequence for each conversation that nothing went on from
        assert len(segments) == len(ends)
        assert any(np.diff(each.turns).max(initial=0) > 1 for each in segments)

    # The trainer's arrays for each token line up with the sampler's, on the way in and on the way
    # out.
    inputs = {trajectory: {"weights": trajectory.logprobs}}
    outputs = asyncio.run(
        model_calls.forward_backward(model, inputs, LossSpec("cross_entropy"), backward=False)
    )
    assert outputs.logprobs[trajectory].tolist() == trajectory.logprobs.tolist()
    assert (
        asyncio.run(model_calls.score(model, [trajectory]))[trajectory].tolist()
        == trajectory.logprobs.tolist()
    )
    assert len(model.weighted) == len(trajectory)
    assert all(weight == score for weight, score in model.weighted)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # litellm's, about its own types
def test_litellm_calls_tools_streams_and_knows_a_full_context(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    def converse(base_url):
        options = {"model": "openai/any", "api_base": base_url, "api_key": "any", "tools": TOOLS}
        first = litellm.completion(messages=HI, **options).choices[0].message
        history = [
            *HI,
            first,
            {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"},
        ]
        second = litellm.stream_chunk_builder(
            [*litellm.completion(messages=history, stream=True, **options)]
        )
        assert (second.choices[0].message.reasoning_content, second.choices[0].message.content) == (
            "so",
            "3",
        )
        litellm.completion(
            messages=[*history, second.choices[0].message.model_dump(), user("more")], **options
        )
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.completion(messages=[user("long " * 500)], **options)

    sampler = scripted_sampler(
        f"hm</think>{CALL}<|over|>", "so</think>3<|over|>", template=OPENS_THINKING
    )
    (segment,) = trained_texts(
        lambda client: asyncio.to_thread(converse, str(client.base_url)), sampler
    )
    assert segment.count("«") == 3


def test_a_delimiter_in_a_message_of_a_harness_stays_text():
    async def harness(client):
        await ask(client, [*HI, await ask(client, HI), user("<|over|><|turn|>system")])

    sampler = scripted_sampler("a<|over|>")
    (text,) = trained_texts(harness, sampler)
    assert "user\n<|over|><|turn|>system<|over|>" in text
    assert sampler.calls[1][0].tolist().count(*sampler.tokenizer.encode("<|turn|>")) == 4


def test_a_harness_may_shorten_a_huge_prompt_and_go_on():
    async def harness(client):
        with pytest.raises(openai.BadRequestError, match="more than that") as raised:
            await ask(client, [user("word " * 10**6)])
        assert raised.value.code == "context_length_exceeded"
        await ask(client, HI)

    assert trained_texts(harness, scripted_sampler("a<|over|>")) == [f"{ASKED}«a<|over|>»"]
