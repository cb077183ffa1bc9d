"""Prints what the GPU path does at real sizes and default settings, on a simulated device."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks.simulated import IS_CPU_BUILD, counts
from benchmarks.simulated.compile import ARCHITECTURES, MODELS, compile_kernels
from benchmarks.simulated.engine import CARD_24_GB, CARD_80_GB, SimulatedEngine, simulated_engine
from benchmarks.workloads import AGENT_EPISODE, GRPO_8B, Example, with_random_tokens

_VOCABULARY = 150_000
_HUGE_CARD = 500e9  # 256 sequences of 8,000 tokens need 300 GB.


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


def kernels(architectures: Sequence[int] = tuple(ARCHITECTURES)) -> None:
    """Compiles every kernel, and exits with an error if one spills or does not fit."""
    builds = []
    for name, config in MODELS.items():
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
    result, device_counts = engine.train(examples)
    distinct = counts.distinct_tokens(examples)
    forward_launches = device_counts.launches["tree_attention.forward"]
    recomputed = forward_launches / device_counts.launches["tree_attention.backward_q"] - 1
    print(
        f"{label}: {result.computed_tokens:,} tokens computed for {distinct:,} distinct "
        f"({result.computed_tokens / distinct:.3f}x), "
        f"with {recomputed:.0%} of the layers recomputed. {_peak(engine)}",
        flush=True,
    )


def _peak(engine: SimulatedEngine) -> str:
    return (
        f"Peak memory {engine.device.peak_bytes / 1e9:.1f} of "
        f"{engine.device.total_bytes / 1e9:.1f} GB."
    )


def main() -> None:
    parts = {
        part.__name__.replace("_", "-"): part
        for part in (decoding, training, small_card, kernels, grpo)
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
