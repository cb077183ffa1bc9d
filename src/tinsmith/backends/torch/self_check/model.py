"""Checks that our way of running a model gives the results of the unchanged model."""

import contextlib
import functools
import inspect
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention.interface import AttentionOptions, AttentionShape
from tinsmith.backends.torch.attention.tree import TreeAttention
from tinsmith.backends.torch.image_processing import ImageProcessor
from tinsmith.backends.torch.inference.hf_cache import cache_bytes, join_caches
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.layers import LayerCheck
from tinsmith.backends.torch.vision import Vision
from tinsmith.core.errors import UserError
from tinsmith.core.images import Image
from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import plan_packs

# An error is measured as a fraction of the *spread* of a row: its norm after subtracting its mean.
_EXACT_TOLERANCE = 1e-3  # For float32, and for any dtype if both sides do the same arithmetic.
# In bfloat16, the median token may be off by this many times the model's own rounding noise,
_NOISE_MARGIN = 3
_NOISY_TOLERANCE_RANGE = (0.05, 0.5)  # clamped to this range.
_SHARED_PREFIX = 5  # In tokens.
# There are more siblings than other tokens, so a fault in packing shows in most of the tokens.
_NUM_SIBLINGS = 41


class ModelCheck:
    """Records a `transformers` model's own logits on a few sequences, to check our paths against.

    It must be made before `TorchModel` changes the model. Each check raises `UserError` with the
    reason if it fails, and otherwise fills in what it learned about the model.
    """

    @torch.no_grad()
    def __init__(self, hf_model: Any, vocab_size: int, context_length: int) -> None:
        # Two sequences share a prefix and a third does not. That exposes any layer which mixes
        # tokens other than through our attention.
        rng = np.random.default_rng(0)
        self._tokens = rng.integers(vocab_size, size=(3, min(12, context_length)))
        self._tokens[1, :_SHARED_PREFIX] = self._tokens[0, :_SHARED_PREFIX]
        # The siblings differ only in their last token. When packed, that token lies far from its
        # parent, at an index that is not its position. They have a prefix of their own, because one
        # from the other batch would be rounded differently, which `LayerCheck` would notice.
        prefixes = np.tile(rng.integers(vocab_size, size=2), (_NUM_SIBLINGS, 1))
        self._siblings = np.c_[prefixes, rng.integers(vocab_size, size=_NUM_SIBLINGS)]

        def run(tokens: Array) -> Tensor:
            input_ids = torch.tensor(tokens, device=hf_model.device)
            logits: Tensor = hf_model.eval()(input_ids, use_cache=False).logits
            return logits

        self._layer_check = LayerCheck(hf_model)
        is_fp32 = hf_model.dtype == torch.float32
        with contextlib.nullcontext() if is_fp32 else self._layer_check.recording():
            self._logits = run(self._tokens)
            self._sibling_logits = run(self._siblings)[:, -1]
        self._noisy_tolerance = None
        if not is_fp32:
            self._noisy_tolerance = _noisy_tolerance(
                hf_model, lambda: run(self._tokens), self._logits
            )

    @torch.no_grad()
    def check_fast_path(self, model: TorchModel) -> dict[nn.Module, AttentionOptions]:
        """Checks a packed pass with our attention, and returns each attention module's options."""
        [pack] = plan_packs([*self._tokens, *self._siblings], budget=1024)
        tree_attention = TreeAttention(pack, model.device)
        shapes = {}
        layer_options = {}

        def recording_attention(
            layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
        ) -> Tensor:
            if layer in shapes:
                raise UserError("it runs an attention layer more than once")
            shapes[layer] = AttentionShape(
                heads=q.shape[1],
                kv_heads=k.shape[1],
                key_dim=k.shape[2],
                value_dim=v.shape[2],
                window=options.window,
                has_sinks=options.sinks is not None,
            )
            layer_options[layer] = options
            return tree_attention(layer, q, k, v, options)

        positions = pack.positions[None]
        with _counting_rows(model) as rows_by_linear:
            hidden = model.forward_packed(pack.tokens, positions, recording_attention, ())
        if len(shapes) != model.config.num_hidden_layers:
            raise UserError("not all of its layers are plain attention")

        paths = [pack.paths[index] for index in np.argsort(pack.members)]
        sequence_nodes = model.tensor(np.concatenate(paths[:-_NUM_SIBLINGS]))
        sibling_nodes = [path[-1] for path in paths[-_NUM_SIBLINGS:]]
        self._compare(model, hidden[sequence_nodes], self._logits, "on packed sequences")
        self._compare(model, hidden[sibling_nodes], self._sibling_logits, "on packed sequences")
        if model.dtype != torch.float32:
            _, token_of_node = np.unique(np.concatenate(paths), return_index=True)
            with self._layer_check.replaying(model.tensor(token_of_node)):
                model.forward_packed(pack.tokens, positions, tree_attention, ())

        model.attention_shapes = shapes
        # Rows can have different adapters only if every linear layer sees all rows, in order.
        model.mixes_adapters = all(
            rows_by_linear.get(name) == len(pack.tokens) for name in model.linears
        )
        return layer_options

    @torch.no_grad()
    def check_fallback_path(self, model: TorchModel) -> None:
        """Checks a padded batch, and the steps of sampling through the model's own cache.

        Those are a prompt in chunks, a copy of its cache for each sample, and decoding.
        """
        length = self._tokens.shape[1]
        positions = np.arange(length)[None, None]

        def run(rows: int, start: int, stop: int, cache: Any = None) -> tuple[Tensor, Any]:
            tokens = self._tokens[:rows, start:stop]
            return model.forward_cached(tokens, positions[..., start:stop], (), cache)

        with _counting_rows(model) as called_in_training:
            hidden = model.forward_padded(self._tokens, positions, ())
        self._compare(model, hidden, self._logits, "through our output head")

        try:
            _, cache = run(3, 0, 2)
            hidden, _ = run(3, 2, _SHARED_PREFIX, cache)
            expected = self._logits[:3, 2:_SHARED_PREFIX]
            self._compare(model, hidden, expected, "on a prompt in two parts")
        except (UserError, RuntimeError):
            model.splits_prompts = False

        _, cache = run(1, 0, _SHARED_PREFIX)
        _, short_cache = run(1, 0, 2)
        total_bytes = cache_bytes(cache)
        token_bytes = (total_bytes - cache_bytes(short_cache)) // (_SHARED_PREFIX - 2)
        model.cache_bytes_per_token = token_bytes
        model.cache_bytes_per_sequence = max(total_bytes - _SHARED_PREFIX * token_bytes, 0)

        cache.reorder_cache(model.tensor(np.zeros(2, np.int64)))
        steps = []
        with _counting_rows(model) as called_in_decoding:
            for position in range(_SHARED_PREFIX, length):
                hidden, cache = run(2, position, position + 1, cache)
                steps.append(hidden)
        hidden = torch.stack(steps, 1).flatten(0, 1)
        self._compare(model, hidden, self._logits[:2, _SHARED_PREFIX:], "through its cache")

        # Where a model reads a layer's weight without calling the layer, LoRA would be ignored.
        bypassed = model.linears.keys() - (called_in_training.keys() & called_in_decoding.keys())
        model.targets = [
            target
            for target in model.targets
            if target.name not in bypassed or ".experts." in target.name
        ]

    @torch.no_grad()
    def check_joined_caches(self, model: TorchModel) -> None:
        """Checks that a long and a short sequence decode together, and then the short one alone.

        Call it after `check_fallback_path`.
        """
        # Chunked attention depends on the cache's length, but only long sequences would show it.
        if "chunked_attention" in (getattr(model.config, "layer_types", None) or ()):
            raise UserError("it has chunked attention")
        tokens = self._tokens[[0, 2]]
        logits = self._logits[[0, 2]]
        num_steps = 5
        prompt_lengths = np.array([tokens.shape[1] - num_steps, 1])

        def decode(rows: list[int], first_step: int, cache: Any) -> Any:
            steps = []
            for step in range(first_step, first_step + num_steps):
                positions = prompt_lengths[rows] + step
                step_tokens = tokens[rows, positions][:, None]
                hidden, cache = model.forward_cached(
                    step_tokens, positions[None, :, None], (), cache, positions.tolist()
                )
                steps.append(hidden)
            for row, hidden in zip(rows, torch.stack(steps, 1), strict=True):
                expected = logits[row, prompt_lengths[row] + first_step :][:num_steps]
                self._compare(model, hidden, expected, "in a padded batch")
            return cache

        all_positions = np.arange(tokens.shape[1])[None, None]
        caches = []
        for row, length in enumerate(prompt_lengths):
            prompt = tokens[[row], :length]
            _, cache = model.forward_cached(prompt, all_positions[..., :length], (), None)
            caches.append(cache)
        first_row, second_row = model.tensor(np.array([[0], [1]]))
        cache = join_caches(caches, [first_row, first_row], int(prompt_lengths[0]))
        cache = decode([0, 1], 0, cache)
        decode([1], num_steps, join_caches([cache], [second_row], 1 + num_steps))
        model.joins_caches = True

    def _compare(self, model: TorchModel, hidden: Tensor, expected: Tensor, case: str) -> None:
        logits = model.head.logits(hidden, Routing())
        _check_close(logits, expected.flatten(0, -2), case, self._noisy_tolerance)


@torch.no_grad()
def check_vision(hf_model: Any, processor: ImageProcessor) -> None:
    """Checks an image between two pieces of text. Call it before `TorchModel` changes the model."""
    vision = Vision(hf_model, processor, tiles=False)
    image = Image(1, _random_png())
    tokens = np.concatenate([[1], vision.tokens(image.data), [2, 3]])[None]

    hf_inputs = processor(image.data, tiles=False)
    hf_inputs["input_ids"] = torch.tensor(vision.vocabulary_ids(tokens))
    hf_inputs["pixel_values"] = hf_inputs["pixel_values"].to(hf_model.dtype)
    hf_inputs.pop("attention_mask", None)
    arguments = inspect.signature(hf_model.base_model.forward).parameters
    for name in {"token_type_ids", "mm_token_type_ids"} & arguments.keys():
        hf_inputs[name] = (hf_inputs["input_ids"] == processor.image_token_id).int()
    hf_inputs = {name: tensor.to(hf_model.device) for name, tensor in hf_inputs.items()}
    expected = hf_model.base_model(**hf_inputs, use_cache=False)

    our_inputs = vision.decoder_inputs(tokens, [image])
    if vision.on_grid:
        positions = vision.grid_positions([image], tokens.size)[:, None]
        our_inputs["position_ids"] = torch.tensor(positions, device=hf_model.device)
    actual = hf_model.get_decoder()(**our_inputs, use_cache=False)
    _check_close(actual.last_hidden_state, expected.last_hidden_state, "on an image")


def _random_png() -> bytes:
    import PIL.Image

    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).resize((128, 96), PIL.Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()


def _noisy_tolerance(hf_model: Any, run: Callable[[], Tensor], expected: Tensor) -> float:
    """Measures how far rounding alone moves the logits, and returns a tolerance above that."""
    embeddings = hf_model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, __, output: _jitter(output)):
        errors = _token_errors(run(), expected)
    return float((_NOISE_MARGIN * errors.median()).clamp(*_NOISY_TOLERANCE_RANGE))


def _check_close(
    actual: Tensor, expected: Tensor, case: str, noisy_tolerance: float | None = None
) -> None:
    """Raises `UserError` if the tensors differ. With a `noisy_tolerance`, the median token decides.

    Rounding can flip a router's choice. That moves a few tokens far, but not the median.
    """
    if noisy_tolerance is None:
        error = (actual - expected.float()).norm()
        is_close = error <= _EXACT_TOLERANCE * _spreads(expected).norm()
    else:
        is_close = _token_errors(actual, expected).median() <= noisy_tolerance
    if not is_close:
        raise UserError(f"its results {case} differ from its own")


def _token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    errors: Tensor = (actual.float() - expected).norm(dim=-1) / _spreads(expected)
    return errors


def _spreads(rows: Tensor) -> Tensor:
    spreads: Tensor = (rows.float() - rows.float().mean(-1, keepdim=True)).norm(dim=-1)
    return spreads


def _jitter(x: Tensor) -> Tensor:
    """Changes each number in about its last bit, so that all that follows rounds differently."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    return (x * (1 + noise * torch.finfo(x.dtype).eps / 2)).to(x.dtype)


@contextlib.contextmanager
def _counting_rows(model: TorchModel) -> Iterator[dict[str, int]]:
    """Yields a dict that gets the number of input rows of each linear layer that is called."""
    rows: dict[str, int] = {}

    def count(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows[name] = inputs[0].shape[:-1].numel()

    with contextlib.ExitStack() as hooks:
        for name in model.linears:
            hook = functools.partial(count, name)
            hooks.enter_context(model.modules[name].register_forward_pre_hook(hook))
        yield rows
