"""Turns a footprint into the lines of an estimate, each with a remark on what it counts."""

from collections.abc import Iterator

from tinsmith.backends.estimate.footprint import Footprint
from tinsmith.core.memory import MemoryPart, gigabytes

_MIN_RESERVE = 0.005  # A smaller fraction of the total is only rounding.


def memory_parts(footprint: Footprint) -> Iterator[MemoryPart]:
    """Yields what the work needs on the smallest device that runs it, and its peak on this one."""
    tokens = footprint.workload.longest
    size = footprint.smallest_device(tokens)
    smallest = footprint.on(size)
    needs = smallest.least(tokens)
    fits = footprint.fits(tokens)
    shown = footprint if fits else smallest
    peak = shown.peak()
    yield MemoryPart("weights", needs.weights, peak.weights, _on_weights(footprint))
    if needs.optimizer:
        yield MemoryPart("optimizer", needs.optimizer, peak.optimizer, _on_optimizer(footprint))
    if footprint.samplers:
        yield MemoryPart("cache", needs.cache, peak.cache, _on_cache(footprint, fits=fits))
    if footprint.counts_activations:
        yield MemoryPart("activations", needs.activations, peak.activations, _on_pass(shown))
    reserve = size - needs.total
    rule = footprint.on(int(needs.total)).rule_against(tokens)
    if rule and reserve > _MIN_RESERVE * size:
        yield MemoryPart("kept free", reserve, 0, rule)
    lends = footprint.samplers and footprint.counts_activations
    yield MemoryPart("total", size, peak.total, "the cache lends to training" if lends else "")


def _on_weights(footprint: Footprint) -> str:
    counts = []
    for share in footprint.shares:
        precision = " in 4 bits" if share.model.info.is_four_bit else ""
        counts.append(f"{_count(share.model.num_parameters)} parameters{precision}")
    return ", and ".join(counts)


def _on_optimizer(footprint: Footprint) -> str:
    spec, *others = footprint.workload.trained or footprint.workload.sampled
    kind = f"LoRA of rank {spec.rank}" if spec.is_lora else "full fine-tuning"
    critic = ", and a critic" if any(other.value_head for other in others) else ""
    return f"{kind}: {_count(footprint.model.layout(spec).size)} parameters{critic}"


def _on_cache(footprint: Footprint, *, fits: bool) -> str:
    if not footprint.workload.samples:
        return "set up at the start, and not used"
    return f"room for up to {min(footprint.capacities()):,} tokens" if fits else ""


def _on_pass(footprint: Footprint) -> str:
    tokens, checkpointing = footprint.largest_pass()
    if checkpointing.offload:
        return (
            f"every layer is recomputed, from {gigabytes(footprint.offloaded(tokens))} on the host"
        )
    if checkpointing.fraction in (0, 1):
        return f"{'every' if checkpointing.fraction else 'no'} layer is recomputed"
    return f"{checkpointing.fraction:.0%} of the layers are recomputed"


def _count(number: int) -> str:
    """Returns a number of parameters in words, such as "8.2 billion"."""
    if number >= 10**9:
        return f"{number / 1e9:,.1f} billion"
    return f"{number / 1e6:.1f} million" if number >= 10**6 else f"{number:,}"
