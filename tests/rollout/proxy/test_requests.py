"""What a harness can ask of the proxy, and how an episode behind it ends."""

import asyncio
import contextlib
import json
import signal

import openai
import pytest

from tests.rollout.proxy.harness import (
    TOOLS,
    ask,
    client_of,
    open_proxy,
    run_harness,
    scripted_sampler,
    trained_texts,
)
from tests.rollout.scripted import (
    DROPS_THINKING,
    OPENS_THINKING,
    advance_clock,
    make_runner,
    row,
    user,
)
from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.rollout.trajectory import Trajectory

HI = [user("hi")]
CALL = '<tool_call>{"name":"f","arguments":{"x":1}}</tool_call>'


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_n_choices_has_its_reasoning_text_and_calls_and_is_a_turn(stream):
    sampler = scripted_sampler(
        f"hm</think>See.{CALL}<|over|>", "so</think>No.<|over|>", template=OPENS_THINKING
    )

    async def harness(client):
        request = {"model": "gpt-4o", "messages": HI, "tools": TOOLS, "n": 2, "logprobs": True}
        if stream:
            request["tools"] = [
                {"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}
            ]
            async with client.chat.completions.stream(
                **request, stream_options={"include_usage": True}
            ) as events:
                answer = await events.get_final_completion()
        else:
            answer = await client.chat.completions.create(**request)
        parsed = [
            (each.message.reasoning_content, each.message.content, each.finish_reason)
            for each in answer.choices
        ]
        assert parsed == [("hm", "See.", "tool_calls"), ("so", "No.", "stop")]
        (call,) = answer.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"x": 1})
        counts = [len(sampler.tokenizer.encode(reply)) for reply in sampler.replies]
        assert [len(each.logprobs.content) for each in answer.choices] == counts
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
            len(sampler.calls[0][0]),
            sum(counts),
        )

    assert [each.partition("«")[2] for each in trained_texts(harness, sampler)] == [
        f"{reply}»" for reply in sampler.replies
    ]
    assert sampler.calls[0][1].seed != sampler.calls[1][1].seed


def test_the_runs_settings_govern_and_the_log_says_so_once(caplog):
    sampler = scripted_sampler("abcdefgh<|over|>")

    async def harness(client):
        for max_tokens, content in [(2, "ab"), (1000, "abcd")]:
            options = {
                "temperature": 0,
                "top_p": 1,
                "presence_penalty": 0,
                "response_format": {"type": "text"},
            }
            reply = await ask(client, HI, max_tokens=max_tokens, stop="!", **options)
            assert reply["content"] == content

    assert run_harness(harness, sampler, temperature=0.7, max_tokens=4, stop=["?"]).truncated
    assert {(params.temperature, params.stop_strings) for _, params in sampler.calls} == {
        (0.7, ("?", "!"))
    }
    (warning,) = [each for each in caplog.messages if "no effect" in each]
    assert "temperature" in warning


def test_models_lists_one_and_knows_any():
    async def harness(client):
        assert [(each.id, each.max_model_len) async for each in client.models.list()] == [
            ("policy", 512)
        ]
        assert (await client.models.retrieve("org/name")).id == "org/name"
        with pytest.raises(openai.NotFoundError, match="only /v1/chat/completions"):
            await client.responses.create(model="any", input="hi")
        await ask(client, HI)

    assert len(trained_texts(harness, scripted_sampler("a<|over|>"))) == 1


def test_what_cannot_be_honoured_is_refused_by_name():
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    refused = {
        "frequency_penalty": {"frequency_penalty": 0.5},
        "response_format": {"response_format": {"type": "json_object"}},
        "top_logprobs": {"logprobs": True, "top_logprobs": 2},
        "only text": {"messages": [user(picture)]},
        "rollout.chat_template_kwargs": {"chat_template_kwargs": {"enable_thinking": True}},
        "no tools": {"tool_choice": "required"},
        "with rollout.stop": {"stop": "é" * limits.MAX_STOP_BYTES},
        "guided_regex": {"guided_regex": "a+"},
    }

    async def harness(client):
        for cause, options in refused.items():
            with pytest.raises(openai.BadRequestError, match=cause):
                await ask(client, HI, extra_body=options)
        await ask(client, HI, reasoning_effort="none")

    sampler = scripted_sampler("a<|over|>", template=DROPS_THINKING)
    assert (
        len(trained_texts(harness, sampler, chat_template_kwargs={"enable_thinking": False}))
        == len(sampler.calls)
        == 1
    )


@pytest.mark.parametrize("then", ["returns", "raises", "hangs"])
def test_a_rejection_that_the_harness_hides_is_the_cause_of_an_episode_with_no_turn(then):
    async def harness(client):
        with contextlib.suppress(openai.BadRequestError):
            await ask(client, HI, presence_penalty=1)
        if then == "raises":
            raise KeyError("choices")
        if then == "hangs":
            advance_clock(60)
            await asyncio.Event().wait()

    cause = run_harness(harness, scripted_sampler("a"), timeout=60).cause
    assert "presence_penalty is not offered" in cause
    assert ("KeyError: 'choices'" in cause) == (then == "raises")


def test_a_harness_that_never_calls_is_a_failure():
    assert (
        "Does it use the base URL"
        in run_harness(lambda client: asyncio.sleep(0), scripted_sampler("a")).cause
    )


@pytest.mark.parametrize("recovers", [False, True])
def test_a_full_context_marks_the_trajectory_only_if_it_ends_there(recovers):
    async def harness(client):
        await ask(client, HI)
        with pytest.raises(openai.BadRequestError) as raised:
            await ask(client, [user("long " * 100)])
        assert raised.value.code == "context_length_exceeded"
        if recovers:
            await ask(client, [user("short")])

    assert (
        run_harness(harness, scripted_sampler("a<|over|>"), max_context=64).out_of_context
        != recovers
    )


@pytest.mark.parametrize("fault", [RuntimeError("out of memory"), UserError("out of memory")])
def test_a_fault_of_the_sampler_ends_the_episode_of_a_harness_that_hides_it(fault):
    sampler = scripted_sampler("a<|over|>")
    raised = []

    async def fail(prompt, params):
        raise fault

    async def rollout(row, policy):
        async with open_proxy() as proxy:
            with pytest.raises(type(fault)) as caught:  # noqa: PT012
                async with (
                    proxy.episode(policy) as endpoint,
                    client_of(endpoint.base_url) as client,
                ):
                    await ask(client, HI)
                    sampler.sample = fail
                    with contextlib.suppress(openai.APIError):
                        await ask(client, HI)
                    await asyncio.Event().wait()
        raised.append(caught.value)
        raise caught.value

    with pytest.raises(type(fault), match="out of memory"):
        asyncio.run(make_runner(rollout, timeout=30).group(row(), sampler, [0]))
    assert raised == [fault]


def test_a_url_reaches_its_own_episode_alone_and_dies_with_it():
    sampler = scripted_sampler("a<|over|>")
    started = asyncio.Event()
    cancelled = asyncio.Event()
    quick_sample = sampler.sample
    handler = signal.getsignal(signal.SIGINT)

    async def slow(prompt, params):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def rollout(row, policy):
        other = policy.for_base_model(policy.params)
        async with open_proxy() as proxy, proxy.episode(other) as lasting:
            async with proxy.episode(policy) as endpoint:
                client = client_of(endpoint.base_url)
                await ask(client, HI)
                async with client_of(f"{endpoint.base_url[:-4]}!/v1") as mistyped:
                    with pytest.raises(openai.NotFoundError):
                        await ask(mistyped, HI)
                sampler.sample = slow
                late = asyncio.create_task(ask(client, HI))
                await started.wait()
                assert signal.getsignal(signal.SIGINT) == handler
            for request in (late, ask(client, HI)):
                with pytest.raises(openai.NotFoundError, match="ended"):
                    await request
            await cancelled.wait()
            sampler.sample = quick_sample
            await ask(client.with_options(base_url=lasting.base_url), [user("other")])
            await client.close()
        assert (len(other.turns), lasting.messages[0]) == (1, user("other"))
        return Trajectory(policy.turns, endpoint.messages)

    # `asyncio.run` would install a signal handler of its own.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        group = loop.run_until_complete(
            make_runner(rollout, base=sampler).group(row(), sampler, [0])
        )
    assert not group.failures
    assert group.trajectories[0].messages == [*HI, {"role": "assistant", "content": "a"}]
    assert len(group.trajectories[0].turns) == 1


class GatedSampler:
    """A sampler that waits for its `gate` to be set."""

    def __init__(self):
        self.scripted = scripted_sampler("a<|over|>", "b<|over|>")
        self.gate = asyncio.Event()
        self.requests = asyncio.Semaphore(0)
        self.tokenizer = self.scripted.tokenizer

    async def sample(self, prompt, params):
        self.requests.release()
        await self.gate.wait()
        return await self.scripted.sample(prompt, params)

    async def abandon(self, client):
        """Hangs up on a request while it is being sampled."""
        request = asyncio.create_task(ask(client, HI))
        await self.requests.acquire()
        request.cancel()
        await asyncio.wait([request])
        await client.models.list()  # by its answer, the proxy has seen the other connection close


@pytest.mark.parametrize("still_running", [False, True])
def test_a_request_that_was_given_up_and_is_sent_again_is_one_turn(still_running):
    sampler = GatedSampler()

    async def harness(client):
        await sampler.abandon(client)
        if not still_running:
            sampler.gate.set()
            await client.models.list()
        again = asyncio.create_task(ask(client, HI))
        await client.models.list()
        sampler.gate.set()
        assert (await again)["content"] == "a"

    assert len(trained_texts(harness, sampler)) == len(sampler.scripted.calls) == 1


def test_the_clients_own_retry_after_its_time_out_is_one_turn():
    sampler = GatedSampler()

    async def harness(client):
        request = asyncio.create_task(ask(client.with_options(timeout=0.2, max_retries=8), HI))
        await sampler.requests.acquire()
        await asyncio.sleep(0.3)
        sampler.gate.set()
        assert (await request)["content"] == "a"

    assert len(trained_texts(harness, sampler)) == len(sampler.scripted.calls) == 1


def test_a_reply_that_was_never_handed_over_is_not_trained():
    sampler = GatedSampler()

    async def harness(client):
        await sampler.abandon(client)
        sampler.gate.set()
        await ask(client, [user("other")])

    assert [each.partition("«")[2] for each in trained_texts(harness, sampler)] == ["b<|over|>»"]


@pytest.mark.parametrize(
    ("first", "second", "turns"),
    [
        ({}, {}, 2),
        ({}, {"x-stainless-retry-count": "1"}, 1),
        ({"Idempotency-Key": "k"}, {"Idempotency-Key": "k"}, 1),
        ({"Idempotency-Key": "k"}, {"Idempotency-Key": "other"}, 2),
    ],
)
def test_an_answered_request_is_sampled_again_unless_it_says_that_it_is_a_retry(
    first, second, turns
):
    async def harness(client):
        replies = [
            await ask(client, HI, tools=TOOLS, extra_headers=headers) for headers in (first, second)
        ]
        assert len({reply["tool_calls"][0]["id"] for reply in replies}) == turns

    assert len(trained_texts(harness, scripted_sampler(f"{CALL}<|over|>"))) == turns


def test_equal_requests_at_once_are_each_sampled():
    sampler = GatedSampler()

    async def harness(client):
        both = asyncio.gather(ask(client, HI), ask(client, HI))
        await sampler.requests.acquire()
        await sampler.requests.acquire()
        sampler.gate.set()
        assert {reply["content"] for reply in await both} == {"a", "b"}

    assert len(trained_texts(harness, sampler)) == 2
