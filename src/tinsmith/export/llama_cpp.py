"""Finds llama.cpp's converter and quantiser, and runs them."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError, reject_unknown, translate_os_errors
from tinsmith.system.processes import process_group

CONVERTED_TYPES = ("f32", "f16", "bf16", "q8_0")  # The converter writes these by itself.
# These come from `llama-quantize`. Its other types need an importance matrix.
QUANTIZED_TYPES = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0"),
    *("iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)

_EXACT_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_CONVERTER = "convert_hf_to_gguf.py"
_QUANTIZER = "llama-quantize"
_CONVERTER_PACKAGES = ("gguf", "sentencepiece")
# Later builds on conda-forge leave the converter out.
_INSTALL = (
    "Install it with `conda create -p ./llama -c conda-forge llama.cpp=8646` and give "
    "--llama-cpp ./llama, or give a clone of llama.cpp"
)
_ERROR_LINES = 3


class LlamaCpp:
    """The programs that write one type of GGUF file. Making one checks that they are there."""

    def __init__(self, gguf_type: str, folder: Path | None) -> None:
        """`folder` is a clone of llama.cpp, or the prefix that it is installed in."""
        self.gguf_type = gguf_type.lower()
        reject_unknown("GGUF type", [self.gguf_type], (*CONVERTED_TYPES, *QUANTIZED_TYPES))
        self._folder = folder.expanduser().absolute() if folder else None
        self._converter = self._find(_CONVERTER, os.R_OK)
        self._quantizer = None
        if self.gguf_type in QUANTIZED_TYPES:
            self._quantizer = self._find(_QUANTIZER, os.X_OK)
        if not all(map(importlib.util.find_spec, _CONVERTER_PACKAGES)):
            raise UserError("llama.cpp's converter needs `pip install 'tinsmith[gguf]'`")

    def convert_vocabulary(self, model: Path, file: Path) -> None:
        """Converts all but the weights, which fails unless llama.cpp knows the model's kind."""
        self._convert(model, file, "--vocab-only")

    def convert(self, model: Path, file: Path, name: str, dtype: str) -> None:
        """Writes a Hugging Face model of `dtype` as a GGUF file, in which it is called `name`."""
        if self._quantizer is None:
            self._convert(model, file, f"--model-name={name}", f"--outtype={self.gguf_type}")
            return
        unquantized = model / "unquantized.gguf"
        self._convert(
            model, unquantized, f"--model-name={name}", f"--outtype={_EXACT_TYPES[dtype]}"
        )
        _run(_QUANTIZER, [self._quantizer, str(unquantized), str(file), self.gguf_type])
        unquantized.unlink()

    def _convert(self, model: Path, file: Path, *flags: str) -> None:
        arguments = [str(model.absolute()), f"--outfile={file.absolute()}", *flags]
        _run(_CONVERTER, [sys.executable, self._converter, *arguments])

    def _find(self, program: str, mode: int) -> str:
        search_path = None
        if self._folder:
            places = (self._folder, self._folder / "bin", self._folder / "build" / "bin")
            search_path = os.pathsep.join(map(str, places))
        path = shutil.which(program, mode, search_path)
        if path is None:
            place = f"in {self._folder}" if self._folder else "on the PATH"
            raise UserError(
                f"--gguf {self.gguf_type} needs llama.cpp's {program}, which is not {place}. "
                f"{_INSTALL}"
            )
        return os.path.realpath(path)


def _run(name: str, command: Sequence[str]) -> None:
    """Runs a program with no access to the Hub, and raises `UserError` with its last words."""
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with (
        translate_os_errors(f"cannot run {name}"),
        process_group(command, env=environment, stdin=subprocess.DEVNULL, **options) as process,
    ):
        output, _ = process.communicate()
    if process.returncode:
        lines = output.decode(errors="replace").strip().splitlines()
        reason = " ".join(line.strip() for line in lines[-_ERROR_LINES:])
        raise UserError(f"llama.cpp's {name} failed with status {process.returncode}: {reason}")
