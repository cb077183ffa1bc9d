"""Opens the sampler that an inference config describes."""

import contextlib
from collections.abc import Iterator

from tinsmith.backends.vllm.sampler import VllmSampler
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions, Opened
from tinsmith.core.protocols import Backend, RemoteSampler, Tokenizer


@contextlib.contextmanager
def open_sampler(
    options: ModelOptions, opened: Opened, tokenizer: Tokenizer | None
) -> Iterator[tuple[Backend, RemoteSampler]]:
    settings, backend = InferenceSettings.from_mapping(options.inference_config), opened.backend
    if not settings.urls:
        raise UserError("the inference config needs urls, the addresses of running vLLM servers")
    key = settings.api_key(options.inference_api_key)
    with contextlib.closing(VllmSampler(settings, backend.info, backend.anatomy, tokenizer, key)) as sampler:
        yield backend, sampler
