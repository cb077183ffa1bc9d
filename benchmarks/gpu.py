"""Times the engine at the size that users run on a GPU, and prints a table and a profile. It needs
no network.

It runs on random weights, from a checkout that lacks the server's libraries (see docs/gpu.md).
"""

import argparse
import dataclasses
import functools
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure.limit import Shape, phases
from benchmarks.measure.machine import Machine, measure_machine, timed
from benchmarks.measure.runner import call_in_subprocess
from benchmarks.models import RANDOM_SHAPES, Setup, vocabulary_of
from benchmarks.workloads import (
    GRPO_8B,
    LEARNING_RATE,
    RANK,
    Example,
    LongGrpo,
    Train,
    with_random_tokens,
)

_DECODED_SEQUENCES = 64
_DECODED_STEPS = 100
_TRIAL_TOKENS = 64  # of each reply, in which the peer's faster way of generating is found
_PROFILE_ROWS = 15


class Measurements(NamedTuple):
    decoding_seconds: float  # for one step
    decoding_bytes: int  # that such a step must read
    training_seconds: float  # for the first prompt's replies
    sampling_seconds: float
    step_seconds: float
    profiles: dict[str, str]


class _Engine:
    """The backend and the sampler with default settings, driven directly."""

    def __init__(self, setup: Setup) -> None:
        from benchmarks.sides.direct import load_base
        from tinsmith.backends.torch.backend import TorchBackend
        from tinsmith.backends.torch.inference.sampler import TorchSampler
        from tinsmith.backends.torch.settings import TorchSettings
        from tinsmith.core.weights import ModelSpec

        settings = TorchSettings.from_mapping(setup.settings)
        self.model = load_base(setup)
        self.backend = TorchBackend(self.model, settings)
        self.sampler = TorchSampler(self.model, settings, None)
        self.backend.create("", ModelSpec(RANK, train_unembed=False))

    def add(self, replies: list[tuple[list[int], int]]) -> None:
        """Publishes the weights, and asks for a reply of each length to its prompt."""
        from tinsmith.core.sampling import SampleRequest, SamplingParams

        weights = self.backend.export("", optimizer=False).weights
        for request_id, (prompt, length) in enumerate(replies):
            params = SamplingParams(length, stop_at_eos=False)
            self.sampler.add(request_id, weights, SampleRequest(np.array(prompt), params))

    def sample(self, replies: list[tuple[list[int], int]]) -> list[Example]:
        self.add(replies)
        outcomes: dict[int, Any] = {}
        while len(outcomes) < len(replies):
            outcomes |= self.sampler.step()
        sampled = [outcomes[index].samples[0].tokens.tolist() for index in range(len(replies))]
        return [
            Example(prompt + reply, len(prompt))
            for (prompt, _), reply in zip(replies, sampled, strict=True)
        ]

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.sampler.step()

    def train(self, examples: list[Example]) -> None:
        from benchmarks.sides.direct import datum
        from tinsmith.core.training import AdamParams, LossSpec

        for _ in self.backend.forward_backward(
            "", list(map(datum, examples)), LossSpec("cross_entropy"), backward=True
        ):
            pass
        self.backend.step("", AdamParams(LEARNING_RATE))


def _measure_tinsmith(setup: Setup, work: LongGrpo) -> Measurements:
    engine = _Engine(setup)
    rng = np.random.default_rng(0)
    length = work.max_tokens // 2
    prompts = rng.integers(engine.model.info.vocab_size, size=(_DECODED_SEQUENCES, length)).tolist()
    engine.add([(prompt, 4 * _DECODED_STEPS) for prompt in prompts])
    while engine.sampler.stats.prompt_tokens < length * len(prompts):
        engine.sampler.step()
    engine.steps(5)
    before = engine.sampler.stats.generated_tokens
    decoding = timed(functools.partial(engine.steps, _DECODED_STEPS))[0] / _DECODED_STEPS
    if engine.sampler.stats.generated_tokens - before != len(prompts) * _DECODED_STEPS:
        raise RuntimeError(
            f"the KV cache does not hold {len(prompts)} sequences of {length} tokens at once"
        )
    cached = len(prompts) * length + before + len(prompts) * _DECODED_STEPS // 2
    layers = [*engine.model.linears.values(), engine.model.head]
    weight_bytes = sum(layer.weight.nbytes for layer in layers)
    profiles = {"Ten decoding steps": _profile(functools.partial(engine.steps, 10))}
    for request_id in range(len(prompts)):
        engine.sampler.cancel(request_id)

    train = functools.partial(engine.train, _first_group(work))
    train()
    training = timed(train)[0]
    profiles["Training on one group"] = _profile(train)
    engine.sample([(prompt, min(length, _TRIAL_TOKENS)) for prompt, length in work.replies()])
    sampling, examples = timed(functools.partial(engine.sample, work.replies()))
    whole = sampling + timed(functools.partial(engine.train, examples))[0]
    cache_bytes = cached * engine.sampler.paged.token_bytes
    return Measurements(decoding, weight_bytes + cache_bytes, training, sampling, whole, profiles)


def _measure_peer(setup: Setup, work: LongGrpo) -> tuple[str, float, float]:
    """Returns its way of generating, that way's seconds, and those of the whole step."""
    from benchmarks.sides.long_replies import LongReplies

    peer = LongReplies(setup)
    trial = [(prompt, min(length, _TRIAL_TOKENS)) for prompt, length in work.replies()]
    trials = {}
    for way in peer.WAYS:
        try:
            peer.sample_by(way, trial)
            trials[way] = timed(functools.partial(peer.sample_by, way, trial))[0]
        except Exception as error:  # continuous batching needs libraries that may be missing
            print(f"The peer's {way} failed: {error!r}", file=sys.stderr)
    way = min(trials, key=trials.get)
    sampling, examples = timed(functools.partial(peer.sample_by, way, work.replies()))
    return way, sampling, sampling + timed(functools.partial(peer.train_alone, examples))[0]


def _profile(work: Callable[[], object]) -> str:
    import torch

    with torch.profiler.profile() as profile:
        timed(work)
    order = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
    return profile.key_averages().table(
        sort_by=order, row_limit=_PROFILE_ROWS, max_name_column_width=60
    )


def _first_group(work: LongGrpo) -> list[Example]:
    return work.examples()[: len(work.lengths[0])]


def _print_measurements(ours: Measurements, setup: Setup, work: LongGrpo, machine: Machine) -> None:
    for title, profile in ours.profiles.items():
        print(f"{title}:\n{profile}")
    flops = phases(Train(_first_group(work)), Shape.of(setup.config()), machine.weight_bytes)[
        0
    ].flops
    bandwidth_share = ours.decoding_bytes / ours.decoding_seconds / machine.bandwidth
    flops_share = flops / ours.training_seconds / machine.flops
    print(f"{machine}.\n\n| Work | Time | Result | Goal |\n|---|--:|--:|--:|")
    print(
        f"| A decoding step | {1000 * ours.decoding_seconds:.1f} ms | {bandwidth_share:.0%} of "
        "the bandwidth | 60% |"
    )
    print(
        f"| Training on one group | {ours.training_seconds:.1f} s | {flops_share:.0%} of the rate "
        "| 45% |"
    )
    print(
        f"| Our whole step | {ours.step_seconds:.1f} s | {ours.sampling_seconds:.1f} s "
        "sampling | |",
        flush=True,
    )


def _save_model(setup: Setup, folder: str) -> None:
    setup.load(on_host=True).save_pretrained(folder)


def _compare(setup: Setup, work: LongGrpo, *, with_peer: bool) -> None:
    machine = call_in_subprocess(measure_machine, setup)
    ours = call_in_subprocess(_measure_tinsmith, setup, work)
    _print_measurements(ours, setup, work, machine)
    if with_peer:
        way, sampling, whole = call_in_subprocess(_measure_peer, setup, work)
        print(
            f"| The step of transformers and PEFT | {whole:.1f} s | {sampling:.1f} s in `{way}` | |"
        )
        print(f"| Speed-up | | {whole / ours.step_seconds:.1f}x | 5x |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", default="random-qwen3-8b", help="a dense Llama or Qwen")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quantization", choices=["nf4"], help="for both sides")
    parser.add_argument("--backend-config", default="{}", metavar="JSON")
    parser.add_argument("--prompts", type=int, default=2, help="of the whole step; grpo-8b has 64")
    parser.add_argument(
        "--longest", type=int, default=8000, help="reply. The shortest has a quarter of that."
    )
    parser.add_argument(
        "--no-peer", action="store_true", help="leave out the peer, which takes most of the time"
    )
    args = parser.parse_args()
    setup = Setup(
        args.model, args.device, backend_config=args.backend_config, quantization=args.quantization
    )
    sizes = {
        "prompts": args.prompts,
        "length": args.longest // 16,
        "low": args.longest // 4,
        "high": args.longest,
    }
    work = with_random_tokens(functools.partial(GRPO_8B, **sizes), vocabulary_of(setup))
    with tempfile.TemporaryDirectory(prefix="tinsmith-gpu-") as folder:
        if setup.quantization and setup.model in RANDOM_SHAPES:
            # Both sides quantise while they read files, so the card need not hold 16 bits.
            call_in_subprocess(_save_model, setup, folder)
            setup = dataclasses.replace(setup, model=folder)
        _compare(setup, work, with_peer=not args.no_peer)


if __name__ == "__main__":
    main()
