"""Makes the `MemoryEstimate` of a workload, given the options of its base models."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

from tinsmith.backends.estimate.devices import find_device
from tinsmith.backends.estimate.footprint import Footprint
from tinsmith.backends.estimate.planned_model import PlannedModel
from tinsmith.backends.estimate.remedies import find_remedies
from tinsmith.backends.estimate.shares import SETTINGS_CLASSES, ModelShare, share_of
from tinsmith.backends.estimate.table import memory_parts
from tinsmith.backends.ray import connection
from tinsmith.backends.torch.device import choose_dtype
from tinsmith.core.errors import UserError
from tinsmith.core.memory import MemoryEstimate, Workload, gigabytes
from tinsmith.core.options import ModelOptions

logger = logging.getLogger(__name__)


def estimate_memory(
    models: Sequence[ModelOptions], workload: Workload, size: int | None = None
) -> MemoryEstimate | str:
    """Returns the estimate for base models on one device, or else the reason why there is none.

    The first model is the one that is trained. `size` is the bytes of a device to assume.
    """
    has_workers = models[0].backend != "torch"
    if size is None and has_workers and (models[0].ray_address or connection.is_connected()):
        return "the workers are on a Ray cluster. Give the size of their GPUs with --memory"
    try:
        return _Estimator(size).estimate(models, workload)
    except UserError as error:  # The model refuses the settings, which loading it would report.
        return str(error)
    except Exception as error:  # A model with an unexpected structure can fail in any way.
        logger.debug("The memory could not be estimated.", exc_info=True)
        cause = str(error).strip().partition("\n")[0]
        return f"the model's sizes cannot be read from its config ({cause})"


class _Estimator:
    """Measures variants of one set-up, and builds each model and reads each device only once."""

    def __init__(self, size: int | None) -> None:
        self._find_device = functools.cache(functools.partial(find_device, size=size))
        self._plan_model = functools.cache(PlannedModel)

    def estimate(self, models: Sequence[ModelOptions], workload: Workload) -> MemoryEstimate:
        footprint = self._measure(models, workload)
        parts = list(memory_parts(footprint))
        problem = _problem(footprint, parts[-1].needs)
        knows_longest = footprint.counts_activations or models[0].backend == "torch"
        longest = footprint.longest() if knows_longest else 0
        return MemoryEstimate(
            subject=_subject(footprint),
            parts=parts,
            problem=problem,
            is_hopeless=bool(problem) and footprint.is_hopeless(),
            longest=longest if knows_longest else None,
            host_bytes=footprint.host_bytes(longest),
            context_length=footprint.context_length,
            remedies=find_remedies(models, footprint, self._measure) if problem else [],
            notes=list(_notes(models, footprint)),
        )

    def _measure(self, models: Sequence[ModelOptions], workload: Workload) -> Footprint:
        first = models[0]
        settings = SETTINGS_CLASSES[first.backend].from_mapping(first.without_gpu().backend_config)
        workers = getattr(settings, "world_size", None)
        device = self._find_device(first.device, workers=workers)
        dtype = device.default_dtype
        if first.dtype != "auto":
            dtype = choose_dtype(first.dtype, device.torch_device)

        def plan(options: ModelOptions) -> PlannedModel:
            with_vision = not (options.language_model_only or workers)
            return self._plan_model(
                options.base_model, device.torch_device, dtype, options.quantization, with_vision
            )

        model = plan(first)
        if model.info.is_four_bit and not all(spec.is_lora for spec in workload.trained):
            raise UserError("full fine-tuning cannot train 4-bit weights")
        if workers and model.info.is_four_bit:
            raise UserError("workers hold no 4-bit weights")
        if workers is None:
            shares = [share_of(plan(options), settings) for options in models]
            samplers = [
                share
                for share, options in zip(shares, models, strict=True)
                if not options.inference_config
            ]
            return Footprint(shares, samplers, workload, device)
        # Any other base model has workers of its own, and the built-in sampler another process.
        sampler = None
        if workload.samples and not (workload.is_server or first.inference_config):
            whole = [ModelShare(model, settings)]
            sampling = dataclasses.replace(workload, trained=())
            sampler = Footprint(whole, whole, sampling, self._find_device(first.device, workers=1))
        return Footprint([share_of(model, settings)], [], workload, device, sampler)


def _problem(footprint: Footprint, needs: float) -> str | None:
    """Returns why the work does not fit, or None if it does."""
    tokens = footprint.workload.longest
    if footprint.fits(tokens):
        return None
    if footprint.on(footprint.device.free).fits(tokens):
        return "the built-in sampler needs more than one device has, so sample with vLLM"
    # What a sampling step works in grows with the device, so a smaller one can just fit.
    excess = max(needs, footprint.least(tokens).total) - footprint.device.free
    return f"it needs {gigabytes(max(excess, 0))} more"


def _subject(footprint: Footprint) -> str:
    dtype = str(footprint.model.dtype).removeprefix("torch.")
    subject = f"on {footprint.device.name}, in {dtype}"
    workers = getattr(footprint.share.settings, "world_size", None)
    if workers:
        subject = f"of each of {workers} worker(s) {subject}"
    if footprint.workload.is_server:
        return subject
    return f"{subject}, for sequences of up to {footprint.workload.longest:,} tokens"


def _notes(models: Sequence[ModelOptions], footprint: Footprint) -> Iterator[str]:
    """Yields a sentence on each thing that the estimate leaves out, or knows only roughly."""
    first = models[0]
    workload = footprint.workload
    model = footprint.model
    if footprint.counts_activations and not model.is_packed:
        yield "This model takes the fallback path, where the activations are only a rough guess."
    if workload.trained and not footprint.counts_activations:
        yield "Megatron's activations are not estimated."
    if first.inference_config:
        yield "The memory of vLLM is not estimated."
    if first.backend == "torch":
        return
    if workload.samples and not first.inference_config:
        yield (
            f"The built-in sampler also loads the whole model, {gigabytes(model.weight_bytes)}, "
            "on a device that no worker has, or else beside a worker."
        )
    for options in models[1:]:
        yield f"{options.base_model} has workers of its own, which are not counted."
