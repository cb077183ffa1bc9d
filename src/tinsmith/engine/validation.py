"""Validates a request whole, before any of it runs.

A `check_` function only raises `UserError`. A `checked_` function also returns a normalized copy.
Every message names the field as the Tinker API does, and the datum if there is one.
"""

import dataclasses
import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from tinsmith.core import limits
from tinsmith.core.errors import UserError, error_prefix, reject_unknown
from tinsmith.core.images import Image
from tinsmith.core.lora_options import changed_options
from tinsmith.core.protocols import Backend
from tinsmith.core.sampling import PromptScoring, SampleRequest, SamplingParams
from tinsmith.core.training import AdamParams, Array, Datum
from tinsmith.core.weights import LAYER_GROUPS, BaseModelInfo, ModelSpec
from tinsmith.losses.registry import Loss

# With a smaller eps, a gradient whose square underflows in fp32 would take an enormous step.
_MIN_EPS = 1e-20


def check_spec(spec: ModelSpec) -> None:
    """Checks a new model's rank, and that it trains something."""
    _check_range("rank", spec.rank, 0, limits.MAX_RANK)
    trains_group = [getattr(spec, group) for group in LAYER_GROUPS]
    if not spec.is_lora and not all(trains_group):
        raise UserError(
            "rank 0 trains every weight, so train_attn, train_mlp and train_unembed "
            "must all be true"
        )
    if not spec.is_lora:
        for name in changed_options(spec):
            raise UserError(f"rank 0 trains every weight, so LoRA's {name} would have no effect")
    if not any(trains_group):
        raise UserError("at least one of train_attn, train_mlp and train_unembed must be true")


def check_adam(params: AdamParams) -> None:
    for name, value in dataclasses.asdict(params).items():
        if not 0 <= value <= limits.FLOAT32_MAX:
            raise UserError(f"{name} must be finite and not negative, not {value}")
        if name.startswith("beta") and value >= 1:
            raise UserError(f"{name} must be less than 1, not {value}")
    if params.eps < _MIN_EPS:
        raise UserError(f"eps must be at least {_MIN_EPS}, not {params.eps}")


def checked_data(
    data: Iterable[Datum], loss: Loss, spec: ModelSpec, backend: Backend
) -> list[Datum]:
    """Returns the data with ids in int64, all else in float32, and images' tokens spliced in."""
    if loss.reads == "values" and not spec.value_head:
        raise UserError(
            'this loss needs a value head: create the model with user_metadata={"role": "critic"}'
        )
    checked = []
    for index, datum in enumerate(data):
        with error_prefix(f"datum {index}"):
            checked.append(_checked_datum(datum, loss, backend))
    if not checked:
        raise UserError("data is empty")
    return checked


def _checked_datum(datum: Datum, loss: Loss, backend: Backend) -> Datum:
    tokens = _checked_sequence("model_input", datum.tokens, datum.images, backend)
    for name in loss.required:
        if name not in datum.inputs:
            required = ", ".join(loss.required)
            raise UserError(f"loss_fn_inputs lacks {name}; this loss needs {required}")
    reject_unknown("loss_fn_inputs key", datum.inputs, loss.required + loss.optional)

    targets = datum.inputs["target_tokens"]
    _check_target_shape(targets, len(tokens), loss)
    inputs = {"target_tokens": _checked_ids("target_tokens", targets, backend.info)}
    for name, array in datum.inputs.items():
        if name == "target_tokens":
            continue
        if array.shape != targets.shape:
            raise UserError(
                f"{name} has {_describe_shape(array)} "
                f"but target_tokens has {_describe_shape(targets)}"
            )
        fits_float32 = np.abs(array) <= limits.FLOAT32_MAX  # This is false for NaN too.
        _refuse_first_invalid(name, array, ~fits_float32, "is not a finite float32")
        inputs[name] = array.astype(np.float32)
    return Datum(tokens, inputs, datum.images)


def _check_target_shape(targets: Array, num_tokens: int, loss: Loss) -> None:
    is_matrix = targets.ndim == 2 and targets.shape[1] > 0
    if targets.ndim != 1 and not (loss.many_targets and is_matrix):
        allowed = "[tokens] or [tokens, K]" if loss.many_targets else "[tokens]"
        raise UserError(f"target_tokens must have the shape {allowed}, not {list(targets.shape)}")
    if len(targets) != num_tokens:
        raise UserError(
            f"target_tokens has {len(targets)} entries but model_input has {num_tokens} tokens"
        )


def checked_sample(request: SampleRequest, backend: Backend, capacity: int) -> SampleRequest:
    """Returns the request with `max_tokens` and the seed filled in, and images' tokens spliced in.

    `capacity` is the most tokens that the sampler can hold for one sequence.
    """
    info = backend.info
    params = request.params
    prompt = _checked_sequence("prompt", request.prompt, request.images, backend)
    max_top_k = min(limits.MAX_TOP_LOGPROBS, info.vocab_size)
    _check_range("num_samples", request.num_samples, 1, limits.MAX_SAMPLES)
    _check_range("topk_sample_logprobs", request.top_logprobs, 0, max_top_k)
    _check_sampling_params(params, info)
    _check_scoring(request.scoring, len(prompt), max_top_k, info)

    max_tokens = _checked_max_tokens(params.max_tokens, len(prompt), info.context_length, capacity)
    if request.num_samples * max_tokens * request.top_logprobs > limits.MAX_REPLY_TOP_LOGPROBS:
        raise UserError(
            "num_samples * max_tokens * topk_sample_logprobs exceeds "
            f"{limits.MAX_REPLY_TOP_LOGPROBS}"
        )
    seed = secrets.randbits(63) if params.seed is None else params.seed
    params = dataclasses.replace(params, max_tokens=max_tokens, seed=seed)
    return dataclasses.replace(request, prompt=prompt, params=params)


def _checked_max_tokens(
    requested: int | None, prompt_length: int, context_length: int, capacity: int
) -> int:
    """Returns `requested`, or if that is None, all the tokens that fit after the prompt."""
    max_length = min(context_length, capacity)
    # A prompt that fills the context can still be scored, so one token is always allowed.
    available = max(max_length - prompt_length, 1)
    max_tokens = available if requested is None else requested
    if max_tokens < 1:
        raise UserError(f"max_tokens must be at least 1, not {max_tokens}")
    if max_tokens > available or prompt_length > max_length:
        limit = "the context" if max_length == context_length else "the server's kv_cache_tokens"
        raise UserError(
            f"prompt ({prompt_length} tokens) plus max_tokens ({max_tokens}) "
            f"exceeds {limit} of {max_length}"
        )
    return max_tokens


def _check_sampling_params(params: SamplingParams, info: BaseModelInfo) -> None:
    if not 0 <= params.temperature <= limits.FLOAT32_MAX:
        raise UserError(f"temperature must be finite and not negative, not {params.temperature}")
    if params.top_k != -1 and params.top_k < 1:
        raise UserError(f"top_k must be positive, or -1 to keep every token, not {params.top_k}")
    if not 0 < params.top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {params.top_p}")
    num_stops = len(params.stop_strings) + len(params.stop_tokens)
    _check_range("the number of stops", num_stops, 0, limits.MAX_STOPS)
    for token in params.stop_tokens:
        _check_range("a stop token", token, 0, info.vocab_size - 1)
    for string in params.stop_strings:
        num_bytes = len(string.encode(errors="replace"))
        _check_range("the length of a stop string", num_bytes, 1, limits.MAX_STOP_BYTES)


def _check_scoring(
    scoring: PromptScoring, prompt_length: int, max_top_k: int, info: BaseModelInfo
) -> None:
    _check_range("topk_prompt_logprobs", scoring.top_k, 0, max_top_k)
    _check_range("prompt_alt_tokens_k", scoring.num_alternatives, 0, limits.MAX_TOP_LOGPROBS)
    if scoring.last_n is not None:
        if not scoring.logprobs:
            raise UserError("prompt_logprobs_last_n needs prompt_logprobs")
        _check_range("prompt_logprobs_last_n", scoring.last_n, 1, prompt_length - 1)
    targets = scoring.targets
    if targets is not None:
        if targets.ndim != 2 or len(targets) != prompt_length - 1:
            raise UserError(
                f"target_prompt_logprobs must have the shape [{prompt_length - 1}, K], "
                f"not {list(targets.shape)}"
            )
        _checked_ids("target_prompt_logprobs", targets, info, lowest=-1)


def _checked_sequence(
    name: str, text_tokens: Array, images: Sequence[Image], backend: Backend
) -> Array:
    """Returns the text's token ids, with each image's ids inserted at its offset."""
    if not len(text_tokens) and not images:
        raise UserError(f"{name} is empty")
    context_length = backend.info.context_length
    text_tokens = _checked_ids(name, text_tokens, backend.info)
    first_text, *later_texts = np.split(text_tokens, [image.offset for image in images])
    parts = [first_text]
    for index, (image, text_after) in enumerate(zip(images, later_texts, strict=True)):
        with error_prefix(f"{name}: image {index}"):
            parts += [_checked_image_tokens(image, backend), text_after]
        if sum(map(len, parts)) > context_length:  # Stop before decoding any more images.
            raise UserError(
                f"{name} exceeds the context of {context_length} tokens at image {index}"
            )
    tokens = np.concatenate(parts)
    if len(tokens) > context_length:
        raise UserError(
            f"{name} has {len(tokens)} tokens, which exceeds the context of {context_length}"
        )
    return tokens


def _checked_image_tokens(image: Image, backend: Backend) -> Array:
    ids = backend.image_tokens(image.data)
    if image.expected_tokens not in (None, len(ids)):
        raise UserError(
            f"it takes {len(ids)} tokens, but its expected_tokens is {image.expected_tokens}"
        )
    return ids


def _checked_ids(name: str, ids: Array, info: BaseModelInfo, lowest: int = 0) -> Array:
    if ids.dtype.kind not in "iu":
        raise UserError(f"{name} must hold integer token ids, not {ids.dtype}")
    is_outside = (ids < lowest) | (ids >= info.vocab_size)
    complaint = f"is outside the vocabulary of {info.vocab_size} tokens"
    _refuse_first_invalid(name, ids, is_outside, complaint)
    return ids.astype(np.int64)


def _refuse_first_invalid(name: str, array: Array, is_invalid: Array, complaint: str) -> None:
    """Raises an error such as "weights[3] = nan is not ..." if any entry is invalid."""
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        subscript = ", ".join(map(str, index))
        raise UserError(f"{name}[{subscript}] = {array[index]} {complaint}")


def _check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise UserError(f"{name} must be between {low} and {high}, not {value}")


def _describe_shape(array: Array) -> str:
    return f"{len(array)} entries" if array.ndim == 1 else f"the shape {list(array.shape)}"
