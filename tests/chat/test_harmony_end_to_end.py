"""A tiny gpt-oss that knows one tool conversation by heart holds it, through a real server."""

import json
import re

import openai
import pytest
import tinker
import torch

from tests import serving, tiny
from tests.chat.real_templates import SOURCES
from tinsmith import train
from tinsmith.agents.tools.tool import Tool

MARKERS = ["<|start|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>", "<|return|>"]
QUESTION = {"role": "user", "content": "How warm is Oslo?"}
# This is how gpt-oss spells a call. Its template has another order, and spaces in the JSON.
CALL = (
    "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.degrees <|constrain|>json<|message|>{"city":"Oslo"}<|call|>'
)
RESULT = (
    '<|start|>functions.degrees to=assistant<|channel|>commentary<|message|>"7"<|end|>'
    "<|start|>assistant"
)
ANSWER = (
    "<|channel|>analysis<|message|>Got it.<|end|><|start|>assistant"
    "<|channel|>final<|message|>7<|return|>"
)


def degrees(city: str) -> str:
    """Gives a city's temperature."""
    return {"Oslo": "7"}[city]


TOOLS = [Tool(degrees).schema]


def prompt_of(tokenizer, *messages):
    return tokenizer.apply_chat_template(
        [QUESTION, *messages], tools=TOOLS, add_generation_prompt=True, tokenize=False
    )


def second_prompt(tokenizer):
    call = {"function": {"name": "degrees", "arguments": {"city": "Oslo"}}}
    reply = {"role": "assistant", "thinking": "Ask.", "tool_calls": [call]}
    return prompt_of(tokenizer, reply, {"role": "tool", "content": "7"})


@pytest.fixture(scope="module")
def tokenizer():
    """Has merges for the template's own text, which keeps the sequences short."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = SOURCES["gptoss"]
    texts = re.split(r"<\|\w+\|>|\d", second_prompt(tokenizer))
    tokenizer = tokenizer.train_new_from_iterator(
        texts, 520, new_special_tokens=MARKERS, show_progress=False
    )
    tokenizer.eos_token = "<|return|>"
    tokenizer.chat_template = SOURCES["gptoss"]
    return tokenizer


@pytest.fixture(scope="module")
def server(tokenizer, tmp_path_factory):
    """Serves a model whose configs name `<|return|>` as its only stop token."""
    model = tiny.model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    first = prompt_of(tokenizer)
    examples = []
    for pieces in ([first, CALL, RESULT, ANSWER], [second_prompt(tokenizer), ANSWER]):
        tokens = []
        labels = []
        for piece in pieces:
            ids = tokenizer.encode(piece)
            tokens += ids
            labels += ids if piece in (CALL, ANSWER) else [-100] * len(ids)
        examples.append({"input_ids": torch.tensor([tokens]), "labels": torch.tensor([labels])})
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(80):
        sum(model(**example).loss for example in examples).backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("harmony").resolve()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    flags = ("--chat-template", folder / "chat_template.jinja")
    with serving.serve(folder, tmp_path_factory.mktemp("data"), *flags) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
def test_an_openai_client_gets_a_call_and_then_an_answer(server, tokenizer, stream):
    client = openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=server.environment["TINKER_API_KEY"]
    )

    def complete(*messages):
        options = {"model": server.model, "messages": messages, "tools": TOOLS, "temperature": 0}
        if not stream:
            return client.chat.completions.create(**options)
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as s:
            s.until_done()
            return s.current_completion_snapshot

    first = complete(QUESTION)
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert first.usage.completion_tokens == len(tokenizer.encode(CALL))
    assert (message.reasoning_content, message.content or "") == ("Ask.", "")
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "degrees",
        {"city": "Oslo"},
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
    second = complete(QUESTION, message.model_dump(exclude_none=True), result)
    message = second.choices[0].message
    assert second.usage.prompt_tokens == len(tokenizer.encode(second_prompt(tokenizer)))
    assert second.choices[0].finish_reason == "stop"
    assert (message.reasoning_content, message.content) == ("Got it.", "7")


def test_weights_that_record_the_template_stop_at_a_call_in_the_sampler(server, tokenizer):
    with server.connect() as service:
        trainer = service.create_lora_training_client(server.model, rank=4).result()
        path = trainer.save_weights_for_sampler("untrained").result().path
        sampler = service.create_sampling_client(path).result()
        prompt = tinker.ModelInput.from_ints(tokenizer.encode(prompt_of(tokenizer)))
        params = tinker.SamplingParams(max_tokens=200, temperature=0)
        (sequence,) = sampler.sample(prompt, 1, params).result().sequences
    assert tokenizer.decode(sequence.tokens) == CALL


def test_a_run_trains_the_conversation_as_one_sequence(server, tokenizer, tmp_path, monkeypatch):
    trained = []
    forward_backward = tinker.TrainingClient.forward_backward

    def spy(self, data, *arguments, **options):
        trained.extend(tokenizer.decode(datum.model_input.to_ints()) for datum in data)
        return forward_backward(self, data, *arguments, **options)

    rewards = iter([0.0, 1.0])
    answers = []

    def reward(reply, row):
        answers.append(reply)
        return next(rewards)

    monkeypatch.setattr(tinker.TrainingClient, "forward_backward", spy)
    monkeypatch.setenv("TINKER_API_KEY", server.environment["TINKER_API_KEY"])
    config = {
        "model": server.model,
        "server": server.url,
        "run_dir": tmp_path,
        "steps": 1,
        "batch_size": 1,
        "data": {"train": [{"prompt": QUESTION["content"]}]},
        "environment": {"reward": reward},
        "agent": {"name": "tools", "tools": [degrees]},
        "rollout": {"n_samples_per_prompt": 2, "max_tokens": 100, "temperature": 0.1},
    }
    (metrics,) = train(config, progress=False).metrics
    assert (metrics["env/tool_calls"], metrics["env/tool_errors"]) == (1, 0)
    assert len(answers) == 2
    sequence = prompt_of(tokenizer) + CALL + RESULT + ANSWER
    assert trained == [sequence.removesuffix("<|return|>")] * 2
