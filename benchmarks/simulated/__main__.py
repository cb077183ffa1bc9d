"""Prints what the GPU path does at real sizes and default settings, on a simulated device."""

import argparse
import sys
from collections.abc import Sequence

import torch

from benchmarks.simulated import IS_CPU_BUILD, counts, estimate, memory
from benchmarks.simulated.compile import ARCHITECTURES, MODELS, compile_kernels
from benchmarks.simulated.engine import (
    CARD_16_GB,
    CARD_24_GB,
    CARD_48_GB,
    CARD_80_GB,
    SimulatedEngine,
    simulated_engine,
)
from benchmarks.workloads import AGENT_EPISODE, GROUP_OF_8K, GRPO_8B, Example, with_random_tokens

_VOCABULARY = 150_000
_HUGE_CARD = 500e9  # 256 sequences of 8,000 tokens need 300 GB.
_LONG_SEQUENCE = 2**17
_LONGEST_TRIED = 2**19


def decoding() -> None:
    """Counts a decoding step at several batch sizes, lengths and numbers of adapters."""
    print(
        "| Sequences | Length | Adapters | Launches | Replays | Waits | Cache copied | Host time |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    with simulated_engine("random-qwen3-8b", _HUGE_CARD) as engine:
        for shape in [(256, 200, 1), (256, 8000, 1), (256, 200, 16), (8, 200, 1)]:
            *figures, seconds = counts.decoding_step(engine, *shape)
            print(
                "|",
                " | ".join(f"{figure:,}" for figure in (*shape, *figures)),
                f"| {1000 * seconds:.1f} ms |",
            )


def grpo() -> None:
    """Counts the sampling and the training of one GRPO step."""
    work = with_random_tokens(GRPO_8B, _VOCABULARY)
    with simulated_engine("random-qwen3-8b", CARD_80_GB) as engine:
        stats = counts.rollout(engine, work, engine.weights())
        print(
            f"Sampling: {stats.generated_tokens:,} tokens in {stats.steps:,} steps, "
            "with a cache of "
            f"{stats.cache_tokens:,} tokens. After {stats.preemptions} preemptions, "
            f"{stats.recomputed_tokens:,} tokens "
            f"were computed again ({stats.recomputed_tokens / stats.generated_tokens:.2%}). "
            f"{_peak(engine)}",
            flush=True,
        )
        _train("Training on them", engine, work.examples())


def training() -> None:
    """Counts training on one sequence, and on a long agent episode."""
    with simulated_engine("random-qwen3-8b", CARD_80_GB) as engine:
        _, device_counts = engine.train([Example(list(range(2500)), 500)])
        print(
            f"2,500 tokens: {counts.other_traffic(device_counts) / 1e9:.0f} GB of traffic outside "
            "products and attention."
        )
        _train(
            "A 40-turn episode of 32,000 tokens",
            engine,
            with_random_tokens(AGENT_EPISODE, _VOCABULARY).examples,
        )


def small_card() -> None:
    """Counts sampling and training on a long episode, with a 4B model on a 24 GB card."""
    episode = with_random_tokens(AGENT_EPISODE, _VOCABULARY)
    with simulated_engine("random-qwen3-4b", CARD_24_GB) as engine:
        weights = engine.weights()
        device_counts = engine.device.reset()
        engine.add(0, weights, episode.examples[-1].tokens, 1, 8)
        while not (outcomes := engine.sampler.step()):
            pass
        sampled = len(outcomes[0].samples[0].tokens)
        prompt = len(episode.examples[-1].tokens)
        print(f"A 4B model on 24 GB samples {sampled} tokens after {prompt:,}.", _peak(engine))
        print(f"With its adapter, that uploads {device_counts.uploaded_bytes / 1e6:.0f} MB.")
        _train("It trains on the episode", engine, episode.examples)


def four_bit() -> None:
    """Counts two steps of GRPO on small cards, and of training on 128k tokens, in nf4."""
    work = with_random_tokens(GROUP_OF_8K, _VOCABULARY)
    for name, card_bytes in [("random-qwen3-8b", CARD_16_GB), ("random-qwen3-32b", CARD_48_GB)]:
        with simulated_engine(name, card_bytes, quantization="nf4", runs_checks=True) as engine:
            print(f"{name} loads within {engine.loading_peak / 1e9:.1f} GB.", _peak(engine))
            for _ in range(2):
                step = memory.grpo_step(engine, work)
                stats = step.sampling
                print(
                    f"GRPO peaks at {step.peak / 1e9:.1f} GB. Sampling takes {stats.steps:,} steps "
                    f"with a cache of {stats.cache_tokens:,} tokens, and after {stats.preemptions} "
                    f"preemptions computes {stats.recomputed_tokens:,} again.",
                    _describe(step.training),
                    flush=True,
                )
    with simulated_engine(
        "random-8b",
        CARD_80_GB,
        quantization="nf4",
        runs_checks=True,
        max_position_embeddings=_LONG_SEQUENCE,
    ) as engine:
        for _ in range(2):
            training = memory.training_pass(engine, [Example([0] * (_LONG_SEQUENCE + 1))])
            print(f"random-8b on {_LONG_SEQUENCE:,} tokens:", _describe(training), flush=True)


def longest() -> None:
    """Finds the longest sequence on which an 8B model trains, for each card."""
    print("| Card | Quantization | Longest sequence | On the host | KV cache |")
    print("|--:|---|--:|--:|--:|")
    for card_bytes in (CARD_16_GB, CARD_24_GB, CARD_48_GB, CARD_80_GB):
        for quantization in ("nf4", None):
            try:
                with simulated_engine(
                    "random-8b",
                    card_bytes,
                    quantization=quantization,
                    max_position_embeddings=_LONGEST_TRIED,
                ) as engine:
                    found = memory.longest_sequence(engine)
                    figures = (
                        f"{found.computed_tokens:,} | {found.offloaded / 1e9:.0f} GB | "
                        f"{engine.sampler.capacity:,}"
                    )
            except torch.OutOfMemoryError:
                figures = "The weights do not fit | |"
            print(f"| {card_bytes / 1e9:.1f} GB | {quantization} | {figures} |", flush=True)


def will_it_fit() -> None:
    """Compares the estimate of `tinsmith check` with the counts. A peak is estimated / counted."""
    print("| Run | Card | Peak | Longest | Trains at it | Fails at | Needs | Is within 15% |")
    print("|---|--:|--:|--:|---|--:|--:|---|")
    for case in estimate.CASES:
        print(estimate.compare(case), flush=True)


def kernels(architectures: Sequence[int] = tuple(ARCHITECTURES)) -> None:
    """Compiles every kernel, and exits with an error if one spills or does not fit."""
    builds = []
    for name, config in MODELS:
        builds += compile_kernels(name, config, list(architectures))
    print("| Kernel | Builds | Most registers | Most spilled | Most shared memory |")
    print("|---|--:|--:|--:|--:|")
    for name in sorted({build.name for build in builds}):
        variants = [build for build in builds if build.name == name]
        registers = max(build.registers for build in variants)
        spilled = max(build.spilled_bytes for build in variants)
        shared = max(build.shared_bytes for build in variants)
        print(f"| `{name}` | {len(variants)} | {registers:,} | {spilled:,} | {shared:,} |")
    failures = [str(build) for build in builds if not build.fits]
    if failures:
        sys.exit("\n".join(["These spill, or do not fit:", *failures]))


def _train(label: str, engine: SimulatedEngine, examples: list[Example]) -> None:
    training = memory.training_pass(engine, examples)
    distinct = counts.distinct_tokens(examples)
    print(
        f"{label}: {training.computed_tokens:,} tokens computed for {distinct:,} distinct "
        f"({training.computed_tokens / distinct:.3f}x). {_describe(training)}",
        flush=True,
    )


def _describe(training: memory.TrainingPass) -> str:
    return (
        f"Training peaks at {training.peak / 1e9:.1f} GB, with {training.recomputed_layers:.0%} of "
        f"the layers recomputed and {training.offloaded / 1e9:.1f} GB copied to the host."
    )


def _peak(engine: SimulatedEngine) -> str:
    return (
        f"Peak memory {engine.device.peak_bytes / 1e9:.1f} of "
        f"{engine.device.total_bytes / 1e9:.1f} GB."
    )


def main() -> None:
    parts = {
        part.__name__.replace("_", "-"): part
        for part in (decoding, training, small_card, four_bit, longest, will_it_fit, kernels, grpo)
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulated", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or list(parts)
    unknown = set(chosen) - set(parts)
    if unknown:
        parser.error(f"unknown part {min(unknown)}")
    if not IS_CPU_BUILD:
        parser.error("the simulated device needs a CPU build of PyTorch")
    for name in chosen:
        parts[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
