"""Turns an image into the tokens that stand for it, and those into the decoder's inputs.

Each patch of an image gets a *patch id*, a token id at or above `FIRST_PATCH_ID` that is derived
from the image's content. So the prefix tree and the KV cache can treat images as ordinary tokens.
"""

import hashlib
import inspect
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from tinsmith.backends.torch.image_processing import ImageProcessor
from tinsmith.core.images import FIRST_PATCH_ID, Image
from tinsmith.core.training import Array

_MAX_CACHED_IMAGES = 4096
_MAX_CACHED_FEATURE_BYTES = 2**29  # An RL step samples from an image, and then trains on it.


class _ImageTokens(NamedTuple):
    ids: Array  # Patch ids, and any ordinary tokens that the processor puts among them.
    grid: Array | None  # [3, ids]: the position of each, counted from the image's start.


class Vision:
    """A model's vision tower. It is frozen, so all trained models share an image's features."""

    def __init__(self, model: Any, processor: ImageProcessor, *, tiles: bool = True) -> None:
        """Wraps a model's tower. With `tiles` false, no large image is cut into smaller ones."""
        self.on_grid = processor.on_grid
        self._model = model
        self._processor = processor
        self._tiles = tiles
        # Both caches are keyed by an image's SHA-256. Only the device's thread uses the features.
        self._tokens_lock = threading.Lock()
        self._tokens: LRUCache[bytes, _ImageTokens] = LRUCache(_MAX_CACHED_IMAGES)
        # Features that exceed the whole budget count as just filling it, so they are kept alone.
        self._features: LRUCache[bytes, Tensor] = LRUCache(
            _MAX_CACHED_FEATURE_BYTES,
            getsizeof=lambda features: min(features.nbytes, _MAX_CACHED_FEATURE_BYTES),
        )

    def tokens(self, image: bytes) -> Array:
        """Returns the token ids that stand for an image. Any thread may call this."""
        return self._image_tokens(image).ids

    def vocabulary_ids(self, tokens: Array) -> Array:
        """Returns the tokens with each patch id replaced by the model's image token."""
        return np.where(tokens < FIRST_PATCH_ID, tokens, self._processor.image_token_id)

    def grid_positions(self, images: Sequence[Image], length: int) -> Array:
        """Returns [3, length] position ids for a sequence with these images.

        The text after an image continues from the image's highest position.
        """
        positions = np.tile(np.arange(length), (3, 1))
        earlier_image_tokens = 0
        for image in images:
            grid = self._image_tokens(image.data).grid
            assert grid is not None
            start = image.offset + earlier_image_tokens
            count = grid.shape[1]
            positions[:, start : start + count] = positions[0, start] + grid
            positions[:, start + count :] -= count - 1 - grid.max()
            earlier_image_tokens += count
        return positions

    def decoder_inputs(self, tokens: Array, images: Sequence[Image]) -> dict[str, Any]:
        """Returns the decoder's arguments for [batch, length] tokens that include patch ids."""
        device = self._model.device
        flat_tokens = tokens.ravel()
        input_ids = torch.tensor(self.vocabulary_ids(flat_tokens), device=device)
        embeddings = self._model.get_input_embeddings()(input_ids).view(*tokens.shape, -1)
        patch_ids = flat_tokens[flat_tokens >= FIRST_PATCH_ID].tolist()
        features = self._patch_features(patch_ids, images).to(embeddings.dtype)
        patch_embeddings, *deepstack_features = features.unbind(1)
        is_patch = torch.tensor(tokens >= FIRST_PATCH_ID, device=device)
        inputs = {"inputs_embeds": embeddings.index_put((is_patch,), patch_embeddings)}
        if deepstack_features:
            inputs |= {"visual_pos_masks": is_patch, "deepstack_visual_embeds": deepstack_features}
        return inputs

    def _patch_features(self, patch_ids: list[int], images: Sequence[Image]) -> Tensor:
        """Returns these patches' features, as [patches, levels, hidden_size].

        An image is encoded only if one of the patches is its own.
        """
        wanted = set(patch_ids)
        row_of: dict[int, int] = {}
        image_features = []
        for image in {image.data for image in images}:
            ids = self.tokens(image)
            image_patch_ids = ids[ids >= FIRST_PATCH_ID].tolist()
            if not wanted.isdisjoint(image_patch_ids):
                for row, patch_id in enumerate(image_patch_ids, len(row_of)):
                    row_of[patch_id] = row
                image_features.append(self._cached_features(image))
        return torch.cat(image_features)[[row_of[patch_id] for patch_id in patch_ids]]

    def _image_tokens(self, image: bytes) -> _ImageTokens:
        digest = hashlib.sha256(image).digest()
        with self._tokens_lock:
            tokens = self._tokens.get(digest)
        if tokens is None:
            tokens = self._tokenize(image, digest)
            with self._tokens_lock:
                self._tokens[digest] = tokens
        return tokens

    def _tokenize(self, image: bytes, digest: bytes) -> _ImageTokens:
        """Runs the processor, and replaces each image token with a patch id made from `digest`."""
        inputs = self._processor(image, tiles=self._tiles)
        input_ids = inputs["input_ids"]
        grid = None
        if self.on_grid:
            position_ids = self._model.base_model.get_rope_index(
                input_ids,
                mm_token_type_ids=torch.ones_like(input_ids),
                image_grid_thw=inputs["image_grid_thw"],
            )[0]
            grid = position_ids[:, 0].numpy()
        ids = input_ids[0].numpy()
        is_patch = ids == self._processor.image_token_id
        num_patches = int(is_patch.sum())
        hashes = np.frombuffer(hashlib.shake_128(digest).digest(8 * num_patches), "<i8")
        ids[is_patch] = FIRST_PATCH_ID + hashes % FIRST_PATCH_ID
        return _ImageTokens(ids, grid)

    def _cached_features(self, image: bytes) -> Tensor:
        digest = hashlib.sha256(image).digest()
        if digest not in self._features:
            self._features[digest] = self._encode(image)
        return self._features[digest]

    def _encode(self, image: bytes) -> Tensor:
        """Runs the vision tower, and returns [patches, levels, hidden_size].

        The first level replaces a patch's embedding. Models with DeepStack add the other levels to
        the hidden states of later layers.
        """
        tower = self._model.base_model.get_image_features
        tower_arguments = inspect.signature(tower).parameters
        inputs = {
            name: tensor.to(self._model.device)
            for name, tensor in self._processor(image, tiles=self._tiles).items()
            if name in tower_arguments
        }
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        # Training cannot use tensors from inference mode, in which the sampler may call this.
        with torch.inference_mode(False), torch.no_grad():
            output = tower(**inputs, return_dict=True)
            levels = []
            for parts in [output.pooler_output, *output.get("deepstack_features", ())]:
                levels.append(torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]))
            return torch.stack(levels, 1)
