"""Checks a request whole before any of it runs. Every message names the field, and the datum if there is one."""

import dataclasses
import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from tinsmith.core import limits
from tinsmith.core.errors import UserError, error_prefix, reject_unknown
from tinsmith.core.images import Image
from tinsmith.core.protocols import Backend
from tinsmith.core.sampling import PromptScoring, SampleRequest, SamplingParams
from tinsmith.core.training import AdamParams, Array, Datum
from tinsmith.core.weights import LAYER_GROUPS, BaseModelInfo, ModelSpec
from tinsmith.losses.registry import Loss

_MIN_EPS = (
    1e-20  # any smaller, and a gradient whose square underflows in fp32 would take an enormous step
)


def check_spec(spec: ModelSpec) -> None:
    _check_range("rank", spec.rank, 0, limits.MAX_RANK)
    groups = [getattr(spec, group) for group in LAYER_GROUPS]
    if not spec.is_lora and not all(groups):
        raise UserError(
            "rank 0 trains every weight, so train_attn, "
            "train_mlp and train_unembed must all be true"
        )
    if not any(groups):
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
    """A copy with ids in int64, all else in float32, and each image's tokens in their place."""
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
            raise UserError(
                f"loss_fn_inputs lacks {name}; this loss needs {', '.join(loss.required)}"
            )
    reject_unknown("loss_fn_inputs key", datum.inputs, loss.required + loss.optional)
    targets = datum.inputs["target_tokens"]
    if targets.ndim != 1 and not (loss.many_targets and targets.ndim == 2 and targets.shape[1]):
        allowed = "[tokens] or [tokens, K]" if loss.many_targets else "[tokens]"
        raise UserError(f"target_tokens must have the shape {allowed}, not {list(targets.shape)}")
    if len(targets) != len(tokens):
        raise UserError(
            f"target_tokens has {len(targets)} entries but model_input has {len(tokens)} tokens"
        )
    inputs = {"target_tokens": _checked_ids("target_tokens", targets, backend.info)}
    for name, array in datum.inputs.items():
        if array.shape != targets.shape:
            raise UserError(
                f"{name} has {_describe(array)} but target_tokens has {_describe(targets)}"
            )
        if name not in inputs:
            _refuse_first(
                name, array, ~(np.abs(array) <= limits.FLOAT32_MAX), "is not a finite float32"
            )
            inputs[name] = array.astype(np.float32)
    return Datum(tokens, inputs, datum.images)


def checked_sample(request: SampleRequest, backend: Backend, capacity: int) -> SampleRequest:
    """A copy with `max_tokens` and the seed fixed. `capacity` is the most tokens that the sampler can hold."""
    prompt = _checked_sequence("prompt", request.prompt, request.images, backend)
    params, info = request.params, backend.info
    most_top = min(limits.MAX_TOP_LOGPROBS, info.vocab_size)
    _check_range("num_samples", request.num_samples, 1, limits.MAX_SAMPLES)
    _check_range("topk_sample_logprobs", request.top_logprobs, 0, most_top)
    _check_params(params, info)
    _check_scoring(request.scoring, len(prompt), most_top, info)

    limit = min(info.context_length, capacity)
    bound = (
        f"the context of {limit}"
        if limit == info.context_length
        else f"the server's kv_cache_tokens of {limit}"
    )
    room = max(limit - len(prompt), 1)  # a prompt that fills the context can still be scored
    max_tokens = room if params.max_tokens is None else params.max_tokens
    if max_tokens < 1:
        raise UserError(f"max_tokens must be at least 1, not {max_tokens}")
    if max_tokens > room or len(prompt) > limit:
        raise UserError(
            f"prompt ({len(prompt)} tokens) plus max_tokens ({max_tokens}) exceeds {bound}"
        )
    entries = request.num_samples * max_tokens * request.top_logprobs
    if entries > limits.MAX_REPLY_TOP_LOGPROBS:
        raise UserError(
            "num_samples * max_tokens * topk_sample_logprobs exceeds "
            f"{limits.MAX_REPLY_TOP_LOGPROBS}"
        )
    seed = secrets.randbits(63) if params.seed is None else params.seed
    params = dataclasses.replace(params, max_tokens=max_tokens, seed=seed)
    return dataclasses.replace(request, prompt=prompt, params=params)


def _check_params(params: SamplingParams, info: BaseModelInfo) -> None:
    if not 0 <= params.temperature <= limits.FLOAT32_MAX:
        raise UserError(f"temperature must be finite and not negative, not {params.temperature}")
    if params.top_k != -1 and params.top_k < 1:
        raise UserError(f"top_k must be positive, or -1 to keep every token, not {params.top_k}")
    if not 0 < params.top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {params.top_p}")
    _check_range(
        "the number of stops",
        len(params.stop_strings) + len(params.stop_tokens),
        0,
        limits.MAX_STOPS,
    )
    for token in params.stop_tokens:
        _check_range("a stop token", token, 0, info.vocab_size - 1)
    for string in params.stop_strings:
        _check_range(
            "the length of a stop string",
            len(string.encode(errors="replace")),
            1,
            limits.MAX_STOP_BYTES,
        )


def _check_scoring(scoring: PromptScoring, length: int, most_top: int, info: BaseModelInfo) -> None:
    _check_range("topk_prompt_logprobs", scoring.top_k, 0, most_top)
    _check_range("prompt_alt_tokens_k", scoring.num_alternatives, 0, limits.MAX_TOP_LOGPROBS)
    if scoring.last_n is not None:
        if not scoring.logprobs:
            raise UserError("prompt_logprobs_last_n needs prompt_logprobs")
        _check_range("prompt_logprobs_last_n", scoring.last_n, 1, length - 1)
    if (targets := scoring.targets) is not None:
        if targets.ndim != 2 or len(targets) != length - 1:
            raise UserError(
                f"target_prompt_logprobs must have the shape [{length - 1}, K], "
                f"not {list(targets.shape)}"
            )
        _checked_ids("target_prompt_logprobs", targets, info, lowest=-1)


def _checked_sequence(name: str, text: Array, images: Sequence[Image], backend: Backend) -> Array:
    if not len(text) and not images:
        raise UserError(f"{name} is empty")
    info = backend.info
    first, *others = np.split(_checked_ids(name, text, info), [image.offset for image in images])
    parts = [first]
    for index, (image, after) in enumerate(zip(images, others, strict=True)):
        with error_prefix(f"{name}: image {index}"):
            ids = backend.image_tokens(image.data)
            if image.expected_tokens not in (None, len(ids)):
                raise UserError(
                    f"it takes {len(ids)} tokens, "
                    f"but its expected_tokens is {image.expected_tokens}"
                )
        parts += [ids, after]
        if sum(map(len, parts)) > info.context_length:
            raise UserError(
                f"{name} exceeds the context of {info.context_length} tokens at image {index}"
            )
    tokens = np.concatenate(parts)
    if len(tokens) > info.context_length:
        raise UserError(
            f"{name} has {len(tokens)} tokens, which exceeds the context of {info.context_length}"
        )
    return tokens


def _checked_ids(name: str, ids: Array, info: BaseModelInfo, lowest: int = 0) -> Array:
    if ids.dtype.kind not in "iu":
        raise UserError(f"{name} must hold integer token ids, not {ids.dtype}")
    outside = (ids < lowest) | (ids >= info.vocab_size)
    _refuse_first(name, ids, outside, f"is outside the vocabulary of {info.vocab_size} tokens")
    return ids.astype(np.int64)


def _refuse_first(name: str, array: Array, wrong: Array, complaint: str) -> None:
    if wrong.any():
        index = np.unravel_index(wrong.argmax(), wrong.shape)
        raise UserError(f"{name}[{', '.join(map(str, index))}] = {array[index]} {complaint}")


def _check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise UserError(f"{name} must be between {low} and {high}, not {value}")


def _describe(array: Array) -> str:
    return f"{len(array)} entries" if array.ndim == 1 else f"the shape {list(array.shape)}"
