"""The built-in `Sampler`, which runs the scheduler's steps on the model that also trains."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.device import (
    device_guard,
    download,
    empty_cache,
    is_out_of_memory,
    synchronize,
    upload,
    upload_all,
)
from tinsmith.backends.torch.inference.adapter_routing import AdapterRouter, StepAdapters
from tinsmith.backends.torch.inference.cache_sizing import MIN_CACHE_FRACTION
from tinsmith.backends.torch.inference.device_adapters import DeviceAdapters
from tinsmith.backends.torch.inference.hf_cache_runner import HFCacheRunner
from tinsmith.backends.torch.inference.paged_runner import PagedRunner
from tinsmith.backends.torch.inference.sampling import sample, sample_many, sample_with_kernel
from tinsmith.backends.torch.lora.adapter import Adapter
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.cuda_graphs import check_graphs, why_no_graphs
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.sampling import (
    SampleRequest,
    SampleResult,
    SamplerStats,
    ScoredTokens,
    TokenCallback,
)
from tinsmith.core.weights import Policy, Weights
from tinsmith.inference.prompt_logprobs import LogprobQuery, LogprobResult
from tinsmith.inference.sampler import BuiltInSampler, Chunks, SamplerOutput
from tinsmith.inference.sampling_batch import SamplingBatch

_RESIZE_TOLERANCE = 0.03  # The cache is not resized by less than this fraction.
# At most this fraction of the pool is freed at once for the weights of queued requests.
_MAX_ADAPTER_FRACTION = 0.25


class TorchSampler(BuiltInSampler[Adapter]):
    """Samples from a `TorchModel`.

    On the fast path it is also the memory pool's `ElasticCache`, which other threads may call.
    """

    def __init__(
        self,
        model: TorchModel,
        settings: TorchSettings,
        tokenizer: Tokenizer | None,
        *,
        elastic: bool = True,
    ) -> None:
        """With `elastic` the KV cache may fill a GPU, and without it keeps to a fixed fraction."""
        name = model.info.name
        self._model = model
        self._pool = model.memory_pool
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        fused = settings.uses("fused_decoding", name, model.why_not_fused)
        self._router = AdapterRouter(model, fused=fused)
        self._use_sampling_kernel = not model.kernels.why_not("sampling")
        wants_graphs = settings.uses("cuda_graphs", name, why_no_graphs(model))
        self.paged = PagedRunner(model, settings, elastic=elastic) if model.is_packed else None
        self._runner = self.paged or HFCacheRunner(model, settings)
        self._device_adapters = DeviceAdapters(model)
        super().__init__(
            self._runner.scheduler,
            self._device_adapters,
            tokenizer,
            eos_tokens=model.eos_tokens,
            capacity=self._runner.capacity,
            context_length=model.info.context_length,
            splits_prompts=model.splits_prompts,
            run_ahead=model.is_packed and settings.runs_ahead_on(model.device),
        )
        if self.paged:
            self._pool.add_cache(self)
        if wants_graphs:
            # This raises if the check fails and the settings insist on graphs.
            settings.uses("cuda_graphs", name, check_graphs(self, model))
            self.scheduler.stats = SamplerStats()

    def add(
        self,
        request_id: int,
        policy: Policy,
        request: SampleRequest,
        on_token: TokenCallback | None = None,
    ) -> None:
        with self._exclusive():
            super().add(request_id, policy, request, on_token)

    def cancel(self, request_id: int) -> None:
        with self._exclusive():
            super().cancel(request_id)

    def step(self) -> Mapping[int, SampleResult | Exception]:
        with self._exclusive():
            outcomes = super().step()
            self.stats.cache_tokens = (
                self.paged.cache.slots.capacity if self.paged else self.capacity
            )
            return outcomes

    def wait_for_device(self) -> None:
        synchronize(self._model.device)

    @property
    def cache_bytes(self) -> int:
        assert self.paged is not None
        return self.paged.cache.slots.capacity * self.paged.token_bytes

    @property
    def min_bytes(self) -> int:
        assert self.paged is not None
        min_slots = int(MIN_CACHE_FRACTION * self.capacity)
        return self.paged.working_bytes + min_slots * self.paged.token_bytes

    def demanded_bytes(self) -> int:
        assert self.paged is not None
        with self._exclusive():
            slots = min(self.paged.scheduler.demand(), self.capacity)
        return max(self.paged.working_bytes + slots * self.paged.token_bytes, self.min_bytes)

    def limit_bytes(self, max_bytes: float) -> None:
        with self._exclusive():
            self._limit_slots(self._slots_within(max_bytes))

    def limit_slots(self, limit: int) -> None:
        """Limits the paged KV cache to this many slots, shrinking it now if need be."""
        with self._exclusive():
            self._limit_slots(limit)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Locks the sampler and enters inference mode. It is not reentrant."""
        # A thread holds the turnstile while it waits for the lock. So one that steps all the time
        # cannot take the lock again ahead of it.
        with self._turnstile:
            self._lock.acquire()
        try:
            with torch.inference_mode(), device_guard(self._model.device):
                yield
        finally:
            self._lock.release()

    def _slots_within(self, max_bytes: float) -> int:
        """Returns the cache's limit in slots, for `max_bytes` of cache and working memory.

        A resize copies the cache and destroys its graphs, so the slack in the working memory
        absorbs small changes.
        """
        assert self.paged is not None
        token_bytes = self.paged.token_bytes
        working_bytes = self.paged.working_bytes
        current = self.paged.cache.slots.capacity
        fitting = int(max_bytes - working_bytes) // token_bytes
        limit = min(max(fitting, 0), self.capacity)
        tolerance = min(working_bytes // 4 // token_bytes, int(_RESIZE_TOLERANCE * limit))
        if abs(limit - current) <= tolerance and limit < self.capacity:
            return current
        if limit < current:
            return limit - tolerance // 2  # The extra margin makes another shrink less likely.
        return limit

    def _limit_slots(self, limit: int) -> None:
        assert self.paged is not None
        if limit < self.paged.cache.slots.capacity:
            self._drain()
            self._drop_dead_versions()
        self.paged.cache.set_limit(limit, self.paged.scheduler)

    def _reserve_adapter_memory(self, wanted: set[Weights]) -> None:
        if not self.paged:
            return
        max_bytes = _MAX_ADAPTER_FRACTION * self._pool.total()
        copy_sizes = [
            self._device_adapters.device_bytes(weights)
            for weights in wanted
            if not self._device_adapters.is_loaded(weights)
        ]
        # The largest copy always gets its memory, even beyond `max_bytes`.
        copy_bytes = min(sum(copy_sizes), max([max_bytes, *copy_sizes]))
        lora_slot_bytes = self._router.slot_bytes_needed([weights.spec for weights in wanted])
        self._pool.claim(self, copy_bytes + min(lora_slot_bytes, max_bytes))
        self._limit_slots(self._slots_within(self._pool.bytes_per_cache()))

    def _cache_will_grow(self) -> bool:
        return self._pool.is_lending

    def _can_share_batch(self, adapter: Adapter | None) -> bool:
        return self._model.mixes_adapters and not (adapter and adapter.parameters)

    def _drop_version(self, version: int) -> None:
        if self.paged:
            self.paged.cache.slots.drop_version(version)

    def _is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def _recover_from_out_of_memory(self, chunks: Chunks[Adapter]) -> None:
        super()._recover_from_out_of_memory(chunks)
        empty_cache(self._model.device)  # cuBLAS and Triton cannot use PyTorch's cached blocks.

    def _launch(self, chunks: Chunks[Adapter]) -> Callable[[], SamplerOutput]:
        """Queues a step on the device, and returns a function that waits for its output."""
        adapters = self._router.prepare(chunks)
        sampling_batch = SamplingBatch.from_chunks(chunks, self._model.info.vocab_size)
        sequences = [sequence for chunk in chunks for sequence in chunk.sampling]
        versions = [sequence.version for sequence in sequences]
        logits = None
        try:
            replayed = self.paged.replay(chunks, adapters, sampling_batch) if self.paged else None
            if replayed:
                hidden, tokens, logprobs = replayed
            else:
                hidden = self._forward(chunks, adapters)
                if not sequences:
                    return SamplerOutput  # Called with no arguments, it makes an empty output.
                logits = self._model.head.logits(hidden, adapters.routing(versions))
                tokens, logprobs = self._sample(logits, sampling_batch)
        except Exception:
            if self.paged:
                self.paged.cache.invalidate_table()
            raise
        results = [tokens, logprobs]
        num_top = max(sequence.output.state.request.top_logprobs for sequence in sequences)
        if num_top:
            if logits is None:
                logits = self._model.head.logits(hidden, adapters.routing(versions))
            top_logprobs, top_tokens = logits.log_softmax(1).topk(num_top)
            results += [top_logprobs, top_tokens]
        read_output = functools.partial(_read_output, download(results))
        if self.paged:
            self.paged.last_tokens = tokens
        return read_output

    def _forward(self, chunks: Chunks[Adapter], adapters: StepAdapters) -> Tensor:
        """Runs the model, scores prompts, and returns a hidden state for each token to sample."""
        versions = [chunk.sequence.version for chunk in chunks for _ in chunk.tokens]
        hidden = self._runner.forward(chunks, adapters.routing(versions))
        sampling_rows = []
        stop = 0
        for chunk in chunks:
            start = stop
            stop += len(chunk.tokens)
            if chunk.sequence.score_from is not None:
                score = functools.partial(
                    self._prompt_logprobs, hidden[start:], adapters, versions[start]
                )
                self._score_prompt(chunk, score)
            # All samples of a prompt take their first token from its last row.
            sampling_rows += [stop - 1] * len(chunk.sampling)
        if sampling_rows == list(range(stop)):
            return hidden
        return hidden.index_select(0, upload(np.array(sampling_rows, np.int64), hidden.device))

    def _sample(self, logits: Tensor, sampling_batch: SamplingBatch) -> tuple[Tensor, Tensor]:
        if self._use_sampling_kernel:
            return sample_with_kernel(logits, upload_all(sampling_batch, logits.device))
        return sample(logits, sampling_batch)

    def _prompt_logprobs(
        self, hidden: Tensor, adapters: StepAdapters, version: int, rows: slice, query: LogprobQuery
    ) -> LogprobResult:
        """Answers a query about some `rows` of a prompt chunk's hidden states."""
        model = self._model
        hidden = hidden[rows]
        routing = adapters.routing([version] * len(hidden))
        logprobs = model.head.logits(hidden, routing).log_softmax(1)
        token_ids = model.vision.vocabulary_ids(query.tokens) if model.vision else query.tokens
        if query.quantiles.size:
            samples = sample_many(logprobs, query.quantiles, query.temperature)
        else:  # No samples are wanted, so this is [rows, 0].
            samples = torch.as_tensor(token_ids[:, :0], dtype=torch.int64, device=model.device)
        at_tokens = logprobs.gather(1, upload(token_ids.astype(np.int64), model.device))
        at_samples = logprobs.gather(1, samples)
        read = download([at_tokens, samples, at_samples, *logprobs.topk(query.top_k)])
        token_logprobs, sampled_tokens, sampled_logprobs, top_logprobs, top_tokens = read()
        top = ScoredTokens(top_tokens, top_logprobs) if query.top_k else None
        sampled = ScoredTokens(sampled_tokens, sampled_logprobs) if query.quantiles.size else None
        return LogprobResult(token_logprobs, top, sampled)


def _read_output(read: Callable[[], list[np.ndarray]]) -> SamplerOutput:
    """Waits for the download that `_launch` started, and unpacks it."""
    tokens, logprobs, *top_arrays = read()
    top = None
    if top_arrays:
        top_logprobs, top_tokens = top_arrays
        top = ScoredTokens(top_tokens, top_logprobs)
    return SamplerOutput(tokens.tolist(), logprobs.tolist(), top)
