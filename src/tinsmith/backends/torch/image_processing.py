"""Decodes an image, and has the model's own processor turn it into pixels and tokens."""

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
    """Any thread may call it."""

    def __init__(self, name: str, model: Any) -> None:
        self.placeholder: int = model.config.image_token_id
        self.on_grid = hasattr(
            model.base_model, "get_rope_index"
        )  # patches have a time, a row and a column
        # The whole processor of such a model needs torchvision for video, and only repeats the image token.
        auto: Any = transformers.AutoImageProcessor if self.on_grid else transformers.AutoProcessor
        options = (
            {} if self.on_grid else {"mistral_format": False}
        )  # for its tokenizer, as in `load_tokenizer`
        self._processor = auto.from_pretrained(name, trust_remote_code=False, **options)
        self._lock = threading.Lock()  # for its tokenizer

    def __call__(self, image: bytes, *, tiles: bool = True) -> dict[str, Tensor]:
        """`input_ids` is what takes the place of the model's image token. The rest is for the vision tower."""
        picture, processor = _open(image), self._processor
        try:
            if self.on_grid:
                inputs = dict(processor(images=[picture], return_tensors="pt"))
                count = int(inputs["image_grid_thw"].prod()) // processor.merge_size**2
                return inputs | {"input_ids": torch.full((1, count), self.placeholder)}
            options = {
                name: False
                for name in _TILING_OPTIONS
                if not tiles and hasattr(processor.image_processor, name)
            }
            with self._lock:
                text = [processor.image_token]
                return dict(
                    processor(
                        [picture], text, add_special_tokens=False, return_tensors="pt", **options
                    )
                )
        except ValueError as error:
            raise UserError(f"the model's processor refused it: {error}") from error


def _open(image: bytes) -> Any:
    import PIL.Image  # a text model runs without it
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
