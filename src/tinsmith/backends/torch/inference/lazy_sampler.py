"""The built-in sampler, for a backend whose workers hold the model in other processes."""

from collections.abc import Mapping

from tinsmith.backends.torch.device import is_out_of_memory
from tinsmith.backends.torch.inference.sampler import TorchSampler
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import SampleRequest, SampleResult, SamplerStats, TokenCallback
from tinsmith.core.weights import BaseModelInfo, Policy


class LazySampler:
    """A `Sampler` that loads its own copy of the model at the first request.

    A model that is trained and never sampled therefore need not fit in one process.
    """

    def __init__(
        self,
        options: ModelOptions,
        settings: TorchSettings,
        info: BaseModelInfo,
        tokenizer: Tokenizer | None,
        *,
        shares_device: bool = False,
    ) -> None:
        """`shares_device` says that a worker trains on the same device.

        Another process cannot borrow from the KV cache, so the cache then keeps to a fixed size.
        """
        self._shares_device = shares_device
        self._options = options
        self._settings = settings
        self._info = info
        self._tokenizer = tokenizer
        self._loaded: TorchSampler | None = None

    @property
    def capacity(self) -> int:
        if self._loaded:
            return self._loaded.capacity
        return self._settings.kv_cache_tokens or self._info.context_length

    @property
    def stats(self) -> SamplerStats:
        return self._loaded.stats if self._loaded else SamplerStats()

    def add(
        self,
        request_id: int,
        policy: Policy,
        request: SampleRequest,
        on_token: TokenCallback | None = None,
    ) -> None:
        self._loaded = self._loaded or self._load()
        length = len(request.prompt) + (request.params.max_tokens or 0)
        if length > self.capacity:
            raise UserError(
                f"the prompt and max_tokens come to {length} tokens, "
                f"but the cache holds {self.capacity}"
            )
        self._loaded.add(request_id, policy, request, on_token)

    def cancel(self, request_id: int) -> None:
        if self._loaded:
            self._loaded.cancel(request_id)

    def step(self) -> Mapping[int, SampleResult | Exception]:
        return self._loaded.step() if self._loaded else {}

    def wait_for_device(self) -> None:
        """Does nothing, since training's work is queued in other processes."""

    def _load(self) -> TorchSampler:
        options = self._options
        try:
            model = load_model(
                options.base_model,
                options.device,
                options.dtype,
                language_model_only=options.language_model_only,
            )
            return TorchSampler(
                model, self._settings, self._tokenizer, elastic=not self._shares_device
            )
        except Exception as error:
            if not (isinstance(error, UserError) or is_out_of_memory(error)):
                raise
            reason = error if isinstance(error, UserError) else "it ran out of memory"
            raise UserError(
                "the built-in sampler needs the whole model in the server's process, "
                f"but {reason}. "
                "Sample with vLLM instead: see docs/scaling.md"
            ) from None
