"""Decodes an image, and has the model's own processor turn it into pixel values and tokens."""

import io
import threading
from typing import Any

import torch
import transformers
from torch import Tensor

from tinsmith.core import limits
from tinsmith.core.errors import UserError

_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches")


class ImageProcessor:
    """A thread-safe wrapper around a model's `transformers` processor."""

    def __init__(self, name: str, model: Any) -> None:
        self.image_token_id: int = model.config.image_token_id
        # Whether a patch's position has three axes: a time, a row and a column.
        self.on_grid = hasattr(model.base_model, "get_rope_index")
        self._processor: Any
        if self.on_grid:
            # Such a model's whole processor needs torchvision for video, and all that it adds for
            # an image is to repeat the image token.
            self._processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
        else:
            # `mistral_format` is for the processor's tokenizer, as in `load_tokenizer`.
            self._processor = transformers.AutoProcessor.from_pretrained(
                name, trust_remote_code=False, mistral_format=False
            )
        self._tokenizer_lock = threading.Lock()

    def __call__(self, image: bytes, *, tiles: bool = True) -> dict[str, Tensor]:
        """Returns the vision tower's inputs, and as `input_ids` the tokens for the image.

        With `tiles` false, a processor that would cut a large image into tiles leaves it whole.
        """
        picture = _decode(image)
        try:
            return self._process_on_grid(picture) if self.on_grid else self._process(picture, tiles)
        except ValueError as error:
            raise UserError(f"the model's processor refused it: {error}") from error

    def _process_on_grid(self, picture: Any) -> dict[str, Tensor]:
        inputs = dict(self._processor(images=[picture], return_tensors="pt"))
        num_tokens = int(inputs["image_grid_thw"].prod()) // self._processor.merge_size**2
        return inputs | {"input_ids": torch.full((1, num_tokens), self.image_token_id)}

    def _process(self, picture: Any, tiles: bool) -> dict[str, Tensor]:
        processor = self._processor
        options = {
            name: False
            for name in _TILING_OPTIONS
            if not tiles and hasattr(processor.image_processor, name)
        }
        with self._tokenizer_lock:
            text = [processor.image_token]
            inputs = processor(
                [picture], text, add_special_tokens=False, return_tensors="pt", **options
            )
        return dict(inputs)


def _decode(image: bytes) -> Any:
    """Returns a PNG or JPEG file as an RGB `PIL.Image`, or raises `UserError`."""
    import PIL.Image  # A text model runs without Pillow.
    from transformers.image_utils import load_image

    try:
        picture = PIL.Image.open(io.BytesIO(image), formats=["PNG", "JPEG"])
        if picture.width * picture.height > limits.MAX_IMAGE_PIXELS:
            raise UserError(
                f"it has {picture.width} x {picture.height} pixels; "
                f"the most is {limits.MAX_IMAGE_PIXELS}"
            )
        return load_image(picture)
    except PIL.UnidentifiedImageError:
        raise UserError("it is neither a PNG nor a JPEG") from None
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise UserError(f"it cannot be decoded: {error}") from error
