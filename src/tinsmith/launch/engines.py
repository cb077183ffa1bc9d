"""Describes a base model, estimates its memory and loads it. Only this module picks a backend."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType

from tinsmith.chat.template import get_chat_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.memory import MemoryEstimate, Workload
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.options import LoadedBackend, ModelOptions
from tinsmith.core.protocols import RemoteSampler, Sampler, Tokenizer
from tinsmith.core.weights import BaseModelInfo
from tinsmith.engine.engine import Engine
from tinsmith.engine.model_queue import OffloadPool


@contextlib.contextmanager
def open_engine(
    options: ModelOptions,
    offload_pool: OffloadPool | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    user_of: Callable[[str], str] | None = None,
) -> Iterator[tuple[Engine, Tokenizer | None]]:
    """Loads a base model, and yields its engine and its tokenizer, if it has one.

    Pass `tokenizer` if it has been loaded already. `offload_pool` and `user_of` go to the `Engine`.
    """
    with contextlib.ExitStack() as stack:
        loaded: LoadedBackend = stack.enter_context(_factory(options.backend).open_backend(options))
        backend = loaded.backend
        chat = ChatFormat(options.chat_template, response_template=options.response_template)
        tokenizer = tokenizer or load_tokenizer(backend.info.name, chat)
        if options.chat_template and tokenizer is None:
            raise UserError(f"--chat-template needs a tokenizer, and {backend.info.name} has none")
        sampler: Sampler | RemoteSampler
        colocated = None
        if options.inference_config:
            vllm = _factory("vllm").open_sampler(options, loaded, tokenizer)
            backend, sampler, colocated = stack.enter_context(vllm)
        else:
            sampler = loaded.create_sampler(tokenizer)
        chat = with_end_of_turn(chat, tokenizer)
        engine = Engine(
            backend,
            sampler,
            offload_pool,
            tokenizer,
            colocated,
            chat,
            user_of,
            is_quantization_chosen=options.quantization is not None,
        )
        stack.callback(engine.close)
        yield engine, tokenizer


def with_end_of_turn(chat: ChatFormat, tokenizer: Tokenizer | None) -> ChatFormat:
    """Fills in the ends of a turn in the format's template, which the tokenizer must have."""
    if not (chat.template and tokenizer) or chat.plain_text:
        return chat
    ends = get_chat_template(tokenizer).info.ends
    end_of_turn = None if ends.end_of_turn == tokenizer.eos_token else ends.end_of_turn
    return replace(chat, end_of_turn=end_of_turn, other_ends=ends.other_ends)


def load_tokenizer(name: str, chat: ChatFormat) -> Tokenizer | None:
    """Loads a tokenizer with these templates. Raises `UserError` if they do not fit each other."""
    from tinsmith.backends.common import tokenizer as loading

    tokenizer = loading.load_tokenizer(name, chat.template)
    if chat.response_template is None:
        return tokenizer
    if tokenizer is None:
        raise UserError(f"a response template needs a tokenizer, and {name} has none")
    tokenizer = tokenizer.with_response_template(chat.response_template)
    with error_prefix(name):
        get_chat_template(tokenizer)
    return tokenizer


def describe_model(options: ModelOptions) -> BaseModelInfo:
    """Predicts the engine's `info` from the options and the model's config, and checks both."""
    info: BaseModelInfo = _factory(options.backend).describe_model(options)
    if options.inference_config:
        from tinsmith.backends.vllm.settings import InferenceSettings

        InferenceSettings.from_mapping(options.inference_config).api_key(None)
    return info


def read_metadata(name: str) -> ModelMetadata:
    """Returns the shapes of a model's modules, from its config."""
    from tinsmith.backends.torch import loading

    return loading.read_metadata(name)


def estimate_memory(
    models: Sequence[ModelOptions], size: int | None, workload: Workload
) -> MemoryEstimate | str:
    """Returns the estimate for base models that share a device, or why there is none."""
    if models[0].backend == "jax":  # The estimate runs on PyTorch, which this backend does without.
        return "the JAX backend plans its own as it starts"
    from tinsmith.backends.estimate import estimator

    return estimator.estimate_memory(models, workload, size)


def _factory(backend: str) -> ModuleType:
    """Imports a backend's factory. That is slow, so it waits until the quick checks have passed."""
    return importlib.import_module(f"tinsmith.backends.{backend}.factory")
