"""Helpers for comparing runs, damaging their files, and asking where they would resume."""

from tinsmith import api
from tinsmith.launch import runs
from tinsmith.trainer.preflight import preflight

# These measure the machine, or see the sampler's rounding, which varies with its batches.
_UNREPEATABLE_METRICS = ("time/", "sampler/", "memory/", "gap/", "entropy")


def outcome(run):
    """Returns what two equal runs share bit for bit: most metrics, and the last tensors."""
    metrics = list(map(_repeatable, run.metrics))
    files = sorted(run.checkpoint.parent.glob("*/*.safetensors"))
    return metrics, [(file.name, file.read_bytes()) for file in files]


def _repeatable(row):
    return {key: value for key, value in row.items() if not key.startswith(_UNREPEATABLE_METRICS)}


def check(source, **overrides):
    """Makes the checks that need no weights, and returns the step that a run would resume from."""

    async def run_checks():
        config = api.resolve_config(source, overrides)
        async with preflight(config, runs.models(config), "check") as checked:
            return checked.run.folder.resume_point.step

    return api.run_blocking(run_checks())


def zero_the_end(file):
    contents = file.read_bytes()
    file.write_bytes(contents[:-400].ljust(len(contents), b"\0"))
