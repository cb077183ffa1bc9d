"""Chat templates in the styles of real models, a scripted sampler and a scripted environment."""

import asyncio
import functools
import tempfile

import numpy as np

from tests.chat.vocabularies import byte_level, save_and_load, sentence_piece
from tinsmith.core.rows import Row
from tinsmith.core.sampling import Sample
from tinsmith.envs.base import Episode, StepResult
from tinsmith.rollout.episode import run_text_episode
from tinsmith.rollout.groups import RolloutRunner
from tinsmith.rollout.settings import RolloutSettings

_CALLS = (
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)
_TOOLS = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"


def _template(content, prefill=""):
    """Returns a ChatML-like template, given Jinja for a message's content and a reply's prefill."""
    turn = "<|turn|>{{ m.role + '\n' }}" + content + _CALLS + "<|over|>{{ '\n' }}"
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    generation_prompt = "<|turn|>{{ 'assistant\n' }}" + prefill
    return _TOOLS + turns + "{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"


CHATML = _template("{{ m.content }}")
TRIMS = _template("{{ m.content | trim }}")
OPENS_THINKING = _template("{{ m.content }}", "{{ '<think>\n' }}")
NEVER_SHOWS_THINKING = _template("{{ m.content.split('</think>')[-1] }}", "{{ '<think>\n' }}")
# Only the last message keeps its reasoning, and it gets an empty block if it has none.
DROPS_THINKING = _template(
    "{% if m.role == 'assistant' and loop.last %}<think>"
    "{{ m.reasoning_content or (m.content.split('</think>')[0].split('<think>')[-1] if '</think>' "
    "in m.content) }}"
    "</think>{% endif %}{{ m.content.split('</think>')[-1] }}",
    "{{ '<think></think>' if enable_thinking is false }}",
)
# The system prompt goes with the last message, if that is the user's.
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{{ messages[0].content + '|' if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% else %} {{ m.content | trim }}<|over|>{% endif %}{% endfor %}"
)
PLAIN = (
    "{% for m in messages %}{{ m.role + ':' + m.content + ';' }}{% endfor %}{{ 'assistant:' if "
    "add_generation_prompt }}"
)


@functools.cache
def tokenizer_with(template, *, pieces=False):
    tokenizer = sentence_piece() if pieces else byte_level()
    tokenizer.chat_template = template
    with tempfile.TemporaryDirectory() as folder:
        return save_and_load(tokenizer, folder)


def segment_texts(tokenizer, segments):
    """Returns each segment's text, with the trained parts in «»."""
    texts = []
    for segment in segments:
        assert len(segment.tokens) == len(segment.sampled)
        pieces = [tokenizer.token_bytes(token) for token in segment.tokens.tolist()]
        marked = [
            b"\1%s\2" % piece if on else piece
            for piece, on in zip(pieces, segment.sampled, strict=True)
        ]
        text = b"".join(marked).replace(b"\2\1", b"").decode(errors="replace")
        texts.append(text.replace("\1", "«").replace("\2", "»"))
    return texts


class ScriptedSampler:
    """A sampler that cycles through replies. A reply that is a list is encoded piece by piece."""

    def __init__(self, tokenizer, *replies):
        self.tokenizer = tokenizer
        self.replies = replies
        self.calls = []

    async def sample(self, prompt, params):
        reply = self.replies[len(self.calls) % len(self.replies)]
        self.calls.append((prompt, params))
        pieces = [reply] if isinstance(reply, str) else reply
        tokens = []
        for piece in pieces:
            tokens += [piece] if type(piece) is int else self.tokenizer.encode(piece)
        reason = "length" if len(tokens) > params.max_tokens else "stop"
        tokens = np.array(tokens[: params.max_tokens])
        return Sample(
            tokens, np.full(len(tokens), np.log(0.01)), reason, np.zeros(len(tokens), int)
        )


class ScriptedEpisode(Episode):
    """An episode that gives each observation with a reward of 0.25, and then ends with 1."""

    def __init__(self, prompt, observations=(), stop=()):
        super().__init__(prompt, max_turns=len(observations) + 1, stop=stop)
        self.observations = observations
        self.actions = []
        self.closed = asyncio.Event()

    async def act(self, action):
        self.actions.append(action)
        if self.turns > len(self.observations):
            return StepResult(reward=1.0)
        observation = self.observations[self.turns - 1]
        return StepResult(
            [user(observation) if isinstance(observation, str) else observation], 0.25, done=False
        )

    async def close(self):
        self.closed.set()
        return {"turns": float(self.turns)}


class ScriptedEnvironments:
    """A stand-in for `EnvironmentRegistry`, which keeps the episodes that `make` returns."""

    def __init__(self, make):
        self.make = make
        self.episodes = []

    async def open(self, row):
        self.episodes.append(self.make(row))
        return self.episodes[-1]


def chatml_sampler(*replies):
    """Returns a sampler whose replies, "a" by default, each end with `CHATML`'s end of turn."""
    ended = [f"{reply}<|over|>" for reply in replies or ["a"]]
    return ScriptedSampler(tokenizer_with(CHATML), *ended)


def advance_clock(seconds):
    """Moves the running loop's clock on, so that no test depends on the speed of the machine."""
    loop = asyncio.get_running_loop()
    now = loop.time
    loop.time = lambda: now() + seconds


def pass_time(seconds):
    """Advances the clock, and returns an awaitable that lets the timers which are due fire."""
    advance_clock(seconds)
    return asyncio.sleep(0.001)


def user(text):
    return {"role": "user", "content": text}


def row(text="hi", **extras):
    return Row([user(text)], extras, origin=f"the row {text}")


def make_runner(rollout, tokenizer=None, context=512, base=None, **settings):
    settings = RolloutSettings.parse({"n_samples_per_prompt": 1} | settings)
    return RolloutRunner(settings, rollout, tokenizer or tokenizer_with(CHATML), context, base)


def make_text_runner(environments, *arguments, **settings):
    return make_runner(functools.partial(run_text_episode, environments), *arguments, **settings)
