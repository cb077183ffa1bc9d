"""Turns an image into the tokens that stand for it, and those into what the language model reads."""

import hashlib
import inspect
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.backends.torch.image_processing import ImageProcessor
from tinsmith.core.images import FIRST_PATCH_ID, Image
from tinsmith.core.training import Array

_KEPT_LAYOUTS = 4096
_KEPT_FEATURE_BYTES = 2**29  # an RL step samples from an image and then trains on it


class _Layout(NamedTuple):
    ids: Array
    grid: Array | None  # [3, ids]: each patch's positions, counted from the image's start


class Vision:
    """The vision tower is frozen, so an image's features are the same for every tenant."""

    def __init__(self, model: Any, processor: ImageProcessor, *, tiles: bool = True) -> None:
        self.on_grid = processor.on_grid
        self._model = model
        self._processor = processor
        self._tiles = tiles
        self._lock = threading.Lock()  # for the layouts
        self._layouts: OrderedDict[bytes, _Layout] = OrderedDict()
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def tokens(self, image: bytes) -> Array:
        """Any thread may call this."""
        return self._layout(image).ids

    def vocabulary_ids(self, tokens: Array) -> Array:
        """With the model's image token in the place of each patch."""
        return np.where(tokens < FIRST_PATCH_ID, tokens, self._processor.placeholder)

    def grid_positions(self, images: Sequence[Image], length: int) -> Array:
        """[3, length] for a sequence with these images. Text carries on from an image's highest position."""
        positions = np.tile(np.arange(length), (3, 1))
        inserted = 0
        for image in images:
            grid, start = self._layout(image.data).grid, image.offset + inserted
            assert grid is not None
            count = grid.shape[1]
            positions[:, start : start + count] = positions[0, start] + grid
            positions[:, start + count :] -= count - 1 - grid.max()
            inserted += count
        return positions

    def decoder_inputs(self, tokens: Array, images: Sequence[Image]) -> dict[str, Any]:
        """The language model's arguments for [sequences, length] tokens, some of them patches of these images."""
        device, flat = self._model.device, tokens.ravel()
        embeddings = self._model.get_input_embeddings()(
            torch.tensor(self.vocabulary_ids(flat), device=device)
        )
        patches = flat[flat >= FIRST_PATCH_ID].tolist()
        wanted, row_of, tables = set(patches), dict[int, int](), list[Tensor]()
        for image in {image.data for image in images}:
            ids = self.tokens(image)
            if not wanted.isdisjoint(own := ids[ids >= FIRST_PATCH_ID].tolist()):
                row_of.update((patch, row) for row, patch in enumerate(own, len(row_of)))
                tables.append(self._kept_features(image))
        first, *deeper = (
            torch.cat(tables)[[row_of[patch] for patch in patches]].to(embeddings.dtype).unbind(1)
        )
        mask = torch.tensor(tokens >= FIRST_PATCH_ID, device=device)
        inputs = {"inputs_embeds": embeddings.view(*tokens.shape, -1).index_put((mask,), first)}
        return inputs | (
            {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper} if deeper else {}
        )

    def _layout(self, image: bytes) -> _Layout:
        digest = hashlib.sha256(image).digest()
        with self._lock:
            layout = self._layouts.get(digest)
        if layout is None:
            inputs, grid = self._processor(image, tiles=self._tiles), None
            ids = inputs["input_ids"]
            if self.on_grid:
                shape = {
                    "mm_token_type_ids": torch.ones_like(ids),
                    "image_grid_thw": inputs["image_grid_thw"],
                }
                grid = self._model.base_model.get_rope_index(ids, **shape)[0][:, 0].numpy()
            layout = _Layout(ids[0].numpy(), grid)
            patches = layout.ids == self._processor.placeholder
            noise = np.frombuffer(hashlib.shake_128(digest).digest(8 * int(patches.sum())), "<i8")
            layout.ids[patches] = FIRST_PATCH_ID + noise % FIRST_PATCH_ID
        with self._lock:
            self._layouts[digest] = layout
            self._layouts.move_to_end(digest)
            if len(self._layouts) > _KEPT_LAYOUTS:
                self._layouts.popitem(last=False)
        return layout

    def _kept_features(self, image: bytes) -> Tensor:
        digest = hashlib.sha256(image).digest()
        if digest not in self._features:
            self._features[digest] = self._encode(image)
        self._features.move_to_end(digest)
        while (
            len(self._features) > 1
            and sum(each.nbytes for each in self._features.values()) > _KEPT_FEATURE_BYTES
        ):
            self._features.popitem(last=False)
        return self._features[digest]

    def _encode(self, image: bytes) -> Tensor:
        """[patches, depths, width]: what replaces each patch's embedding, and what some models add in later layers."""
        tower, processed = (
            self._model.base_model.get_image_features,
            self._processor(image, tiles=self._tiles),
        )
        wanted = inspect.signature(tower).parameters
        inputs = {
            name: tensor.to(self._model.device)
            for name, tensor in processed.items()
            if name in wanted
        }
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
        ):  # so that training can use what sampling has made
            output = tower(**inputs, return_dict=True)
            depths = [output.pooler_output, *output.get("deepstack_features", ())]
            return torch.stack(
                [torch.cat([part.reshape(-1, part.shape[-1]) for part in each]) for each in depths],
                1,
            )
