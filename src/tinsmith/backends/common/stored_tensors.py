"""Lists the tensors in a model's safetensors files and reads slices of them, for any framework.

A sharded or quantised model is loaded through this module, so that it is never read whole. Every
error is a `ValueError` or an `OSError` whose message follows "cannot load base model X: ".
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from tinsmith.backends.common.pretrained import weight_files


@dataclass(frozen=True)
class TensorFile:
    """A safetensors file."""

    path: str

    @functools.cached_property
    def torch_reader(self) -> Any:
        """Reads whole tensors, and maps nothing.

        It stays open, because opening parses the header, which may list thousands of experts.
        """
        return safe_open(self.path, "pt", backend="pread")


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor is stored, and what its file's header says of it."""

    file: TensorFile
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it, such as "BF16"

    def read(
        self, framework: Literal["numpy", "pt"], index: tuple[slice, ...] | None = None
    ) -> Any:
        """Returns a copy of the tensor, or of the slice `index`, as an array of that framework."""
        is_whole = index is None or index == tuple(slice(0, size) for size in self.shape)
        if is_whole and framework == "pt":
            return self.file.torch_reader.get_tensor(self.key)
        # Pages that have been read count as this process's memory for as long as the file stays
        # mapped. So it is opened for each read, and PyTorch's view of the mapping is copied.
        with safe_open(self.file.path, framework) as file:
            tensor = file.get_slice(self.key)[... if index is None else index]
        return tensor.clone() if framework == "pt" else tensor


def list_tensors(model_name: str) -> dict[str, StoredTensor]:
    """Returns a model's tensors by key. Of two files with one key, the later counts.

    A model on the Hub is downloaded first. Raises unless every file is there and whole.
    """
    tensors = {}
    for path in weight_files(model_name):
        tensor_file = TensorFile(path)
        try:
            with safe_open(path, "numpy") as file:
                for key in file.offset_keys():
                    header = file.get_slice(key)
                    shape = tuple(header.get_shape())
                    tensors[key] = StoredTensor(tensor_file, key, shape, header.get_dtype())
        except SafetensorError as error:
            raise ValueError(
                f"its file {Path(path).name} is damaged ({error}). Copy or download it again"
            ) from None
    return tensors


def check_shape(name: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Raises unless a tensor is stored with the shape that the model's config gives it."""
    if stored != expected:
        raise ValueError(
            f"its files give {name!r} the shape {stored}, but its config makes that {expected}"
        )


def missing_tensor_error(name: str) -> ValueError:
    """Returns the error for a tensor that the model needs and its files do not have."""
    return ValueError(f"its files lack the tensor {name!r}")
