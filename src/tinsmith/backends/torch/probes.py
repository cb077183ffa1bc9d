"""The start-up checks, which prove that our way of running a model gives the model's own results."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tinsmith.backends.torch.attention import Options
from tinsmith.backends.torch.frozen import Routing
from tinsmith.backends.torch.model import BaseModel
from tinsmith.backends.torch.tree_attention import TreeAttention
from tinsmith.backends.torch.vision import Vision
from tinsmith.core.errors import UserError
from tinsmith.planning.tree import plan_packs

# The error allowed, as a share of the spread of what is compared.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_SHARED = 5  # tokens
_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches")


class TextProbe:
    """Make it before the model is changed."""

    @torch.no_grad()
    def __init__(self, model: Any, vocabulary: int, context_length: int) -> None:
        # Two sequences share a prefix and one stands apart, so any layer that mixes tokens by itself is found out.
        self._tokens = np.random.default_rng(0).integers(vocabulary, size=(3, min(12, context_length)))
        self._tokens[1, :_SHARED] = self._tokens[0, :_SHARED]
        self._expected = model.eval()(torch.tensor(self._tokens, device=model.device), use_cache=False).logits

    @torch.no_grad()
    def check_fast_path(self, base: BaseModel) -> bool:
        """Fills in what the fast path needs to know of `base`, and says whether any layer asked for a window."""
        (pack,) = plan_packs(list(self._tokens), budget=1024)
        tree, shapes, windows = TreeAttention(pack, base.device), {}, set()

        def attention(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
            if layer in shapes:
                raise UserError("it runs an attention layer more than once")
            shapes[layer] = k.shape[1:], v.shape[1:]
            windows.add(options.window)
            return tree(layer, q, k, v, options)

        with _counting_rows(base) as rows:
            hidden = base.packed_hidden(pack.tokens, pack.positions, attention, ())
        if len(shapes) != base.config.num_hidden_layers:
            raise UserError("not all of its layers are plain attention")
        paths = np.stack(pack.paths)[np.argsort(pack.members)]
        self._compare(base, hidden[base.tensor(paths.ravel())], self._expected, "on packed sequences")
        base.kv_shapes = shapes
        base.mixes_tenants = all(rows.get(layer.name) == len(pack.tokens) for layer in base.linears)
        return any(windows)

    @torch.no_grad()
    def check_general_path(self, base: BaseModel) -> None:
        """As a request goes: a prompt in parts, a copy of its cache for each sample, then a token at a time."""
        with _counting_rows(base) as in_training:
            self._compare(base, base.batch_hidden(self._tokens, ()), self._expected, "through our output head")
        try:
            first, cache = base.cached_hidden(self._tokens[:1, :2], (), None, 0)
            second, cache = base.cached_hidden(self._tokens[:1, 2:_SHARED], (), cache, 2)
            self._compare(base, torch.cat([first, second]), self._expected[0, :_SHARED], "on a prompt in two parts")
        except (UserError, RuntimeError):
            base.splits_prompts = False
            cache = base.cached_hidden(self._tokens[:1, :_SHARED], (), None, 0)[1]
        cache.reorder_cache(base.tensor(np.zeros(2, np.int64)))
        steps = []
        with _counting_rows(base) as in_decoding:
            for position in range(_SHARED, self._tokens.shape[1]):
                hidden, cache = base.cached_hidden(self._tokens[:2, position, None], (), cache, position)
                steps.append(hidden)
        self._compare(base, torch.stack(steps, 1).flatten(0, 1), self._expected[:2, _SHARED:], "through its cache")
        # Where a model reads a layer's weight and does not call the layer, an adapter would be passed over.
        skipped = {layer.name for layer in base.linears} - (in_training.keys() & in_decoding.keys())
        base.targets = [each for each in base.targets if each.name not in skipped or ".experts." in each.name]

    def _compare(self, base: BaseModel, hidden: Tensor, expected: Tensor, how: str) -> None:
        _check_close(base.head.logits(hidden, Routing()), expected.flatten(0, -2), base.dtype, how)


@torch.no_grad()
def check_vision(model: Any, vision: Vision, processor: Any) -> None:
    """We give patches plain positions and causal attention, as if they were text. Call this on the unchanged model."""
    import PIL.Image

    pixels, file = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8), io.BytesIO()
    PIL.Image.fromarray(pixels).resize((112, 112), PIL.Image.Resampling.NEAREST).save(file, "PNG")
    one_tile = {name: False for name in _TILING_OPTIONS if hasattr(processor.image_processor, name)}
    inputs = {name: tensor.to(model.device) for name, tensor in vision.process(file.getvalue(), **one_tile).items()}
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    expected = model.base_model(**inputs, use_cache=False).last_hidden_state
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    embeddings[inputs["input_ids"] == vision.placeholder] = vision.encode(inputs).to(embeddings.dtype)
    actual = model.get_decoder()(inputs_embeds=embeddings, use_cache=False).last_hidden_state
    # Both sides run the same kernels, so the finest tolerance holds in any dtype.
    _check_close(actual, expected, torch.float32, "with patches read as a plain sequence")


def _check_close(actual: Tensor, expected: Tensor, dtype: torch.dtype, how: str) -> None:
    expected = expected.float()
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    if not (actual - expected).norm() <= _TOLERANCE[dtype] * spread:
        raise UserError(f"its results {how} differ from its own")


@contextlib.contextmanager
def _counting_rows(base: BaseModel) -> Iterator[dict[str, int]]:
    """How many rows each linear layer that is called gets."""
    rows: dict[str, int] = {}

    def count(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows[name] = inputs[0].shape[:-1].numel()

    with contextlib.ExitStack() as hooks:
        for layer in base.linears:
            hooks.enter_context(
                base.modules[layer.name].register_forward_pre_hook(functools.partial(count, layer.name))
            )
        yield rows
