"""What a policy in RL writes in each family's format, tidy or not."""

from dataclasses import dataclass

_JSON_CALL = '<tool_call>\n{"name":"f","arguments":{"x":"a"}}\n</tool_call>'
_XML_CALL = "<tool_call>\n<function=f>\n<parameter=x>\na\n</parameter>\n</function>\n</tool_call>"
_HARMONY_NEXT = "<|end|><|start|>assistant"


@dataclass(frozen=True)
class Family:
    """The pieces of a family's replies. Each `%s` stands for a text."""

    call: str
    end: str = "<|im_end|>"
    call_end: str = "<|im_end|>"
    reasoning: str = "<think>\n%s\n</think>\n\n"
    preamble: str = "%s"
    answer: str = "%s"
    between_calls: str = "\n"


def _deepseek(call):
    def wide(text):
        return text.replace("|", "\uff5c").replace("_", "▁")

    end = wide("<|end_of_sentence|>")
    call = f"<|tool_calls_begin|><|tool_call_begin|>{call}<|tool_call_end|><|tool_calls_end|>"
    return Family(wide(call), end, end)


def _mistral(call):
    return Family(f"[TOOL_CALLS]{call}", "</s>", "</s>", "[THINK]%s[/THINK]", between_calls="")


_GEMMA = Family(
    '<|tool_call>call:f{x:<|"|>a<|"|>}<tool_call|>',
    "<turn|>",
    "<|tool_response>",
    "<|channel>thought\n%s\n<channel|>",
)
_DEEPSEEK_V3 = _deepseek('function<|tool_sep|>f\n```json\n{"x":"a"}\n```')
_NEMO = _mistral('[{"name":"f","arguments":{"x":"a"}}]')
FAMILIES = {
    "deepseekv3": _DEEPSEEK_V3,
    "deepseekv3_v2": _DEEPSEEK_V3,
    "deepseekv3_v4": _DEEPSEEK_V3,
    "deepseekv3_v5": _deepseek('f<|tool_sep|>{"x":"a"}'),
    "gemma4": _GEMMA,
    "gemma4_v10": _GEMMA,
    "glm4moe": Family(
        "<tool_call>f\n<arg_key>x</arg_key><arg_value>a</arg_value></tool_call>",
        "<|user|>",
        "<|observation|>",
    ),
    "gptoss": Family(
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":"a"}',
        "<|return|>",
        "<|call|>",
        reasoning=f"<|channel|>analysis<|message|>%s{_HARMONY_NEXT}",
        preamble=f"<|channel|>commentary<|message|>%s{_HARMONY_NEXT}",
        answer="<|channel|>final<|message|>%s",
        between_calls=_HARMONY_NEXT,
    ),
    "llama3_1": Family(
        '<|python_tag|>{"name":"f","parameters":{"x":"a"}}', "<|eot_id|>", "<|eom_id|>"
    ),
    "mistral_7b_v0_3": _NEMO,
    "mistral_nemo": _NEMO,
    "mistral_medium_3_5": _mistral('f[ARGS]{"x":"a"}'),
    "nemotron_3_nano": Family(_XML_CALL),
    "qwen3": Family(_JSON_CALL),
    "qwen3_coder": Family(_XML_CALL),
    "smollm3": Family(_JSON_CALL),
}


def odd_replies(family):
    """Returns replies with their ends of turn, by what is odd about them."""
    call = family.call
    thought = family.reasoning % "Hm."
    preamble = family.preamble % "Let me see."
    calls = {
        "a call": call,
        "reasoning and a call": thought + call,
        "text and a call": preamble + call,
        "reasoning, text and a call": thought + preamble + call,
        "white space and a call": f"\n{call}",
        "text after a call": thought + call + family.between_calls + family.answer % "Wait.",
        "two calls": thought + call + family.between_calls + call,
        "half a call": thought + call[: call.rindex("x") + 1],
        "a call and half a call": thought + call + family.between_calls + call[: call.rindex("x")],
        "a call in unfinished reasoning": family.reasoning.partition("%s")[0] + call,
        "an unknown argument": thought + call.replace("x", "y"),
    }
    answers = {
        "nothing": "",
        "white space": " \n",
        "only reasoning": thought,
        "unfinished reasoning": family.reasoning.partition("%s")[0] + "Hm.",
        "reasoning twice": thought + thought + family.answer % "7",
        "no markup": "7",
        "a call that ends as an answer does": thought + call,
    }
    replies = {kind: text + family.call_end for kind, text in calls.items()}
    replies["an answer that ends as a call does"] = thought + family.answer % "7" + family.call_end
    return replies | {kind: text + family.end for kind, text in answers.items()}
