"""Real models' chat templates, and short ways to write conversations for them."""

from tests import needs
from tinsmith.core.rows import Conversation
from tinsmith.trainer.data.loss_masks import tokenise

needs.modules("trl")

from manual.trl_templates import ALL_SOURCES, SOURCES, tokenizer_of  # noqa: E402, F401


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def system(text):
    return {"role": "system", "content": text}


def call(number, argument):
    return {
        "id": f"call0000{number}",
        "type": "function",
        "function": {"name": "f", "arguments": {"x": argument}},
    }


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": "f", "content": text}


def tool(description):
    schema = {
        "type": "object",
        "properties": {"x": {"type": "string", "description": description}},
        "required": ["x"],
    }
    return {
        "type": "function",
        "function": {"name": "f", "description": description, "parameters": schema},
    }


def added_ids(tokenizer, tokens):
    return [token for token in tokens if tokenizer.is_added_token(token)]


def segments_of(tokenizer, messages, tools=(), **variables):
    return tokenise(
        Conversation(messages, tools, "a.jsonl, line 2"),
        tokenizer,
        train_on="all",
        variables=variables,
    )
