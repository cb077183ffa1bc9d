"""Turns an image into the tokens that stand for it, and those into what the language model reads."""

import hashlib
import inspect
import io
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinsmith.core import limits
from tinsmith.core.errors import UserError
from tinsmith.core.images import FIRST_PATCH_ID, Image
from tinsmith.core.training import Array

_KEPT_LAYOUTS = 4096
_KEPT_FEATURE_BYTES = 2**29  # an RL step samples from an image and then trains on it


class Vision:
    """The vision tower is frozen, so an image's features are the same for every tenant."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.placeholder: int = model.config.image_token_id
        self._model = model
        self._processor = processor
        self._lock = threading.Lock()  # for the processor's tokenizer, and the layouts
        self._layouts: OrderedDict[bytes, Array] = OrderedDict()
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def tokens(self, image: bytes) -> Array:
        """What the model's processor puts in the place of its image token. Any thread may call this."""
        digest = hashlib.sha256(image).digest()
        with self._lock:
            ids = self._layouts.get(digest)
        if ids is None:
            ids = self.process(image)["input_ids"][0].numpy()
            patches = ids == self.placeholder
            noise = np.frombuffer(hashlib.shake_128(digest).digest(8 * int(patches.sum())), "<i8")
            ids[patches] = FIRST_PATCH_ID + noise % FIRST_PATCH_ID
        with self._lock:
            self._layouts[digest] = ids
            self._layouts.move_to_end(digest)
            if len(self._layouts) > _KEPT_LAYOUTS:
                self._layouts.popitem(last=False)
        return ids

    def patches(self, tokens: Array, images: Sequence[Image]) -> Iterator[tuple[Array, Tensor]]:
        """For each image that has patches among the flat `tokens`, where those are and their features."""
        rows = np.flatnonzero(tokens >= FIRST_PATCH_ID)
        for image in {image.data for image in images} if len(rows) else ():
            ids = self.tokens(image)
            found = dict(zip(ids[ids >= FIRST_PATCH_ID].tolist(), range(len(ids)), strict=False))
            indices = np.array([found.get(token, -1) for token in tokens[rows].tolist()])
            if (ours := indices >= 0).any():
                yield rows[ours], self._kept_features(image)[indices[ours].tolist()]

    def process(self, image: bytes, **options: Any) -> dict[str, Tensor]:
        picture, processor = _open(image), self._processor
        try:
            with self._lock:
                return dict(
                    processor(
                        images=[picture],
                        text=[processor.image_token],
                        add_special_tokens=False,
                        return_tensors="pt",
                        **options,
                    )
                )
        except ValueError as error:
            raise UserError(f"the model's processor refused it: {error}") from error

    def encode(self, processed: dict[str, Tensor]) -> Tensor:
        """[patches, width]. They are made outside inference mode, so that training can use them too."""
        wanted = inspect.signature(self._model.base_model.get_image_features).parameters
        inputs = {name: tensor.to(self._model.device) for name, tensor in processed.items() if name in wanted}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        with torch.inference_mode(False), torch.no_grad():
            parts = self._model.base_model.get_image_features(**inputs, return_dict=True).pooler_output
            return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])

    def _kept_features(self, image: bytes) -> Tensor:
        digest = hashlib.sha256(image).digest()
        if digest not in self._features:
            self._features[digest] = self.encode(self.process(image))
        self._features.move_to_end(digest)
        while len(self._features) > 1 and sum(each.nbytes for each in self._features.values()) > _KEPT_FEATURE_BYTES:
            self._features.popitem(last=False)
        return self._features[digest]


def _open(image: bytes) -> Any:
    import PIL.Image  # a text model runs without it
    from transformers.image_utils import load_image

    try:
        picture = PIL.Image.open(io.BytesIO(image), formats=["PNG", "JPEG"])
        if picture.width * picture.height > limits.MAX_IMAGE_PIXELS:
            raise UserError(f"it has {picture.width} x {picture.height} pixels; the most is {limits.MAX_IMAGE_PIXELS}")
        return load_image(picture)
    except PIL.UnidentifiedImageError:
        raise UserError("it is neither a PNG nor a JPEG") from None
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise UserError(f"it cannot be decoded: {error}") from error
