"""Sample messages and rows, and loaders that return plain dicts for comparison."""

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.data.rl_rows import row_fields, to_rows
from tinsmith.data.sft_examples import example_fields, to_examples
from tinsmith.data.sources import DataSource

HI = {"role": "user", "content": "hi"}
YO = {"role": "assistant", "content": "yo"}
BRIEF = {"role": "system", "content": "Be brief."}
SKYRL = {
    "prompt": [BRIEF, HI],
    "env_class": "text2sql",
    "data_source": "shop",
    "reward_spec": {"method": "rule", "ground_truth": {"target": ["a", "b"]}},
    "extra_info": {"index": 3, "hint": None},
    "db_Id": "orders",
    "answer": 0.5,
}


def load_rows(source):
    """Returns a source's rows, or raises all of its errors together."""
    errors = ErrorCollector()
    rows = to_rows(source.records(errors), source, errors)
    errors.raise_if_any()
    return rows


def load_examples(source):
    """Returns a source's examples, or raises all of its errors together."""
    errors = ErrorCollector()
    examples = to_examples(source.records(errors), source, errors)
    errors.raise_if_any()
    return examples


def rows(source, **keys):
    """Loads a source for RL, and returns each row as a dict."""
    return [row_fields(row) for row in load_rows(DataSource.parse({"source": source, **keys}))]


def examples(source, **keys):
    """Loads a source for SFT, and returns each example as a dict."""
    return [
        example_fields(each) for each in load_examples(DataSource.parse({"source": source, **keys}))
    ]


def tool_chat(name, argument, **schema):
    """Returns a chat that calls a tool with one argument, whose schema has these extra keys."""
    parameters = {"type": "object", "properties": {argument: {"type": "string", **schema}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: "x"}}}
    return {
        "messages": [HI, {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
    }
