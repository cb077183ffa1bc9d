"""The start-up checks, which prove that our way of running a model gives the model's own results."""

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
from tinsmith.backends.torch.inference.hf_cache import cache_bytes, join
from tinsmith.backends.torch.lora.adapter import Routing
from tinsmith.backends.torch.model import TorchModel
from tinsmith.backends.torch.self_check.layers import LayerCheck
from tinsmith.backends.torch.vision import Vision
from tinsmith.core.errors import UserError
from tinsmith.core.images import Image
from tinsmith.core.training import Array
from tinsmith.packing.prefix_tree import plan_packs

# Errors are shares of the spread of what is compared.
_EXACT = 1e-3  # allowed in float32, and in any dtype when both sides do the same arithmetic
_NOISE_MARGIN = 3  # in bfloat16, the median token is allowed this many times the model's own noise
_NOISY_BOUNDS = 0.05, 0.5  # but no less and no more than these
_SHARED = 5  # tokens
_TWIGS = 41  # more than the other tokens, so that a fault which only packing shows is in most of the probe


class TextProbe:
    """Make it before the model is changed."""

    @torch.no_grad()
    def __init__(self, model: Any, vocabulary: int, context_length: int) -> None:
        # Two sequences share a prefix and one stands apart, so any layer that mixes tokens by itself is found out.
        rng = np.random.default_rng(0)
        self._tokens = rng.integers(vocabulary, size=(3, min(12, context_length)))
        self._tokens[1, :_SHARED] = self._tokens[0, :_SHARED]
        # A median needs a fault to show in most tokens. Packed, a twig's last token is away from its parent and place.
        # The stem is the twigs' own: in another batch it would be rounded differently, which `LayerCheck` would see.
        stem = np.tile(rng.integers(vocabulary, size=2), (_TWIGS, 1))
        self._twigs = np.c_[stem, rng.integers(vocabulary, size=_TWIGS)]

        def own_logits(tokens: Array) -> Tensor:
            logits: Tensor = model.eval()(
                torch.tensor(tokens, device=model.device), use_cache=False
            ).logits
            return logits

        self._layers = LayerCheck(model)
        with contextlib.nullcontext() if model.dtype == torch.float32 else self._layers.recording():
            self._expected = own_logits(self._tokens)
            self._at_twigs = own_logits(self._twigs)[:, -1]
        self._noisy_bound = _noisy_bound(model, lambda: own_logits(self._tokens), self._expected)

    @torch.no_grad()
    def check_fast_path(self, base: TorchModel) -> dict[nn.Module, AttentionOptions]:
        """Fills in what the fast path needs to know of `base`, and returns what each attention module asks for."""
        (pack,) = plan_packs([*self._tokens, *self._twigs], budget=1024)
        tree, shapes, asked = TreeAttention(pack, base.device), {}, {}

        def attention(
            layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
        ) -> Tensor:
            if layer in shapes:
                raise UserError("it runs an attention layer more than once")
            shapes[layer] = AttentionShape(
                q.shape[1],
                k.shape[1],
                k.shape[2],
                v.shape[2],
                options.window,
                options.sinks is not None,
            )
            asked[layer] = options
            return tree(layer, q, k, v, options)

        with _counting_rows(base) as rows:
            hidden = base.packed_hidden(pack.tokens, pack.positions[None], attention, ())
        if len(shapes) != base.config.num_hidden_layers:
            raise UserError("not all of its layers are plain attention")
        paths = [pack.paths[index] for index in np.argsort(pack.members)]
        self._compare(
            base,
            hidden[base.tensor(np.concatenate(paths[:-_TWIGS]))],
            self._expected,
            "on packed sequences",
        )
        self._compare(
            base,
            hidden[[path[-1] for path in paths[-_TWIGS:]]],
            self._at_twigs,
            "on packed sequences",
        )
        if base.dtype != torch.float32:
            nodes = np.concatenate(paths)
            with self._layers.replaying(base.tensor(np.unique(nodes, return_index=True)[1])):
                base.packed_hidden(pack.tokens, pack.positions[None], tree, ())
        base.attention_shapes = shapes
        base.mixes_adapters = all(rows.get(name) == len(pack.tokens) for name in base.linears)
        return asked

    @torch.no_grad()
    def check_general_path(self, base: TorchModel) -> None:
        """As a request goes: a prompt in parts, a copy of its cache for each sample, then a token at a time."""
        positions = np.arange(self._tokens.shape[1])[None, None]

        def run(rows: int, start: int, stop: int, cache: Any) -> tuple[Tensor, Any]:
            return base.cached_hidden(
                self._tokens[:rows, start:stop], positions[..., start:stop], (), cache
            )

        with _counting_rows(base) as in_training:
            hidden = base.batch_hidden(self._tokens, positions, ())
        self._compare(base, hidden, self._expected, "through our output head")
        try:
            cache = run(3, 0, 2, None)[1]
            hidden = run(3, 2, _SHARED, cache)[0]
            self._compare(base, hidden, self._expected[:3, 2:_SHARED], "on a prompt in two parts")
        except (UserError, RuntimeError):
            base.splits_prompts = False
        cache = run(1, 0, _SHARED, None)[1]
        short, long = cache_bytes(run(1, 0, 2, None)[1]), cache_bytes(cache)
        base.token_bytes = (long - short) // (_SHARED - 2)
        base.sequence_bytes = max(long - _SHARED * base.token_bytes, 0)
        cache.reorder_cache(base.tensor(np.zeros(2, np.int64)))
        steps = []
        with _counting_rows(base) as in_decoding:
            for position in range(_SHARED, self._tokens.shape[1]):
                hidden, cache = run(2, position, position + 1, cache)
                steps.append(hidden)
        self._compare(
            base,
            torch.stack(steps, 1).flatten(0, 1),
            self._expected[:2, _SHARED:],
            "through its cache",
        )
        # Where a model reads a layer's weight and does not call the layer, an adapter would be passed over.
        skipped = base.linears.keys() - (in_training.keys() & in_decoding.keys())
        base.targets = [
            each for each in base.targets if each.name not in skipped or ".experts." in each.name
        ]

    @torch.no_grad()
    def check_joining(self, base: TorchModel) -> None:
        """After `check_general_path`: a long and a short sequence decode together, and then the short one alone."""
        if "chunked_attention" in (getattr(base.config, "layer_types", None) or ()):
            raise UserError(
                "it has chunked attention"
            )  # whose use of the cache's length shows only in long sequences
        tokens, expected = self._tokens[[0, 2]], self._expected[[0, 2]]
        positions, starts, steps = (
            np.arange(tokens.shape[1])[None, None],
            np.array([tokens.shape[1] - 5, 1]),
            5,
        )

        def decode(rows: list[int], start: int, cache: Any) -> Any:
            found = []
            for step in range(start, start + steps):
                at = starts[rows] + step
                hidden, cache = base.cached_hidden(
                    tokens[rows, at][:, None], at[None, :, None], (), cache, at.tolist()
                )
                found.append(hidden)
            for row, hidden in zip(rows, torch.stack(found, 1), strict=True):
                self._compare(
                    base, hidden, expected[row, starts[row] + start :][:steps], "in a padded batch"
                )
            return cache

        caches = [
            base.cached_hidden(tokens[[row], :n], positions[..., :n], (), None)[1]
            for row, n in enumerate(starts)
        ]
        first, second = base.tensor(np.array([[0], [1]]))
        cache = decode([0, 1], 0, join(caches, [first, first], int(starts[0])))
        decode([1], steps, join([cache], [second], 1 + steps))
        base.joins_caches = True

    def _compare(self, base: TorchModel, hidden: Tensor, expected: Tensor, how: str) -> None:
        _check_close(
            base.head.logits(hidden, Routing()), expected.flatten(0, -2), how, self._noisy_bound
        )


@torch.no_grad()
def check_vision(model: Any, processor: ImageProcessor) -> None:
    """Checks an image between two pieces of text. Call it before the model is changed."""
    import PIL.Image

    pixels, file = (
        np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8),
        io.BytesIO(),
    )
    PIL.Image.fromarray(pixels).resize((128, 96), PIL.Image.Resampling.NEAREST).save(file, "PNG")
    vision, image = Vision(model, processor, tiles=False), Image(1, file.getvalue())
    tokens = np.concatenate([[1], vision.tokens(image.data), [2, 3]])[None]

    inputs = processor(image.data, tiles=False)
    inputs["input_ids"] = torch.tensor(vision.vocabulary_ids(tokens))
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    inputs.pop("attention_mask", None)
    for name in {"token_type_ids", "mm_token_type_ids"} & inspect.signature(
        model.base_model.forward
    ).parameters.keys():
        inputs[name] = (inputs["input_ids"] == processor.placeholder).int()
    expected = model.base_model(
        **{name: each.to(model.device) for name, each in inputs.items()}, use_cache=False
    )

    ours = vision.decoder_inputs(tokens, [image])
    if vision.on_grid:
        ours["position_ids"] = torch.tensor(
            vision.grid_positions([image], tokens.size)[:, None], device=model.device
        )
    actual = model.get_decoder()(**ours, use_cache=False)
    _check_close(actual.last_hidden_state, expected.last_hidden_state, "on an image")


def _noisy_bound(model: Any, run: Callable[[], Tensor], expected: Tensor) -> float | None:
    if model.dtype == torch.float32:
        return None
    with model.get_input_embeddings().register_forward_hook(
        lambda _, __, output: _jittered(output)
    ):
        errors = _token_errors(run(), expected)
    return float((_NOISE_MARGIN * errors.median()).clamp(*_NOISY_BOUNDS))


def _check_close(
    actual: Tensor, expected: Tensor, how: str, noisy_bound: float | None = None
) -> None:
    """Rounding can flip a router's choice, which moves a few tokens far, and leaves the median where it was."""
    if noisy_bound is None:
        close = (actual - expected.float()).norm() <= _EXACT * _spreads(expected).norm()
    else:
        close = _token_errors(actual, expected).median() <= noisy_bound
    if not close:
        raise UserError(f"its results {how} differ from its own")


def _token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    errors: Tensor = (actual.float() - expected).norm(dim=-1) / _spreads(expected)
    return errors


def _spreads(rows: Tensor) -> Tensor:
    spreads: Tensor = (rows.float() - rows.float().mean(-1, keepdim=True)).norm(dim=-1)
    return spreads


def _jittered(x: Tensor) -> Tensor:
    """Moves each number by about its last bit, so that everything after it is rounded differently."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    return (x * (1 + noise * torch.finfo(x.dtype).eps / 2)).to(x.dtype)


@contextlib.contextmanager
def _counting_rows(base: TorchModel) -> Iterator[dict[str, int]]:
    """How many rows each linear layer that is called gets."""
    rows: dict[str, int] = {}

    def count(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows[name] = inputs[0].shape[:-1].numel()

    with contextlib.ExitStack() as hooks:
        for name in base.linears:
            hooks.enter_context(
                base.modules[name].register_forward_pre_hook(functools.partial(count, name))
            )
        yield rows
