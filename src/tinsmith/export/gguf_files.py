"""Turns an exported Hugging Face model into a GGUF file and an Ollama Modelfile."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tinsmith.chat.introspection.dummy_chats import QUESTION, DummyRenderer
from tinsmith.chat.template import get_chat_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError
from tinsmith.core.protocols import Tokenizer
from tinsmith.export.llama_cpp import LlamaCpp
from tinsmith.export.ollama_template import go_template
from tinsmith.export.tokenizer import read_tokenizer
from tinsmith.formats import model_files
from tinsmith.system.files import link_or_copy

if TYPE_CHECKING:
    from gguf import GGUFReader

MODELFILE = "Modelfile"

# Ollama 0.24 has code of its own for the prompts of these architectures.
_BUILT_INTO_OLLAMA = ("gemma4", "laguna", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni")
_HEAD = "output.weight"
_SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p")


@dataclass(frozen=True)
class GgufFiles:
    """What `write_gguf` wrote."""

    file_name: str
    gguf_type: str
    has_modelfile: bool
    ollama_limits: list[str]  # A sentence on each way in which Ollama departs from training.


def check_convertible(
    llama_cpp: LlamaCpp, model: Path, chat: ChatFormat, adapts_head: bool
) -> None:
    """Raises `UserError` unless llama.cpp takes the config and tokenizer in `model`.

    It needs no weights, so it can come before a merge.
    """
    import gguf

    with _converter_input(model, chat) as (folder, _):
        model_files.set_weights_format(folder, "float32", untied=False)
        llama_cpp.convert_vocabulary(folder, folder / "vocabulary.gguf")
        architecture = _architecture(gguf.GGUFReader(folder / "vocabulary.gguf"))
    always_tied = [
        gguf.MODEL_ARCH_NAMES[kind]
        for kind, tensors in gguf.MODEL_TENSORS.items()
        if gguf.MODEL_TENSOR.OUTPUT not in tensors
    ]
    if adapts_head and architecture in always_tied:
        raise _lost_head_error(architecture)


def write_gguf(
    llama_cpp: LlamaCpp,
    model: Path,
    dtype: str,
    chat: ChatFormat,
    adapts_head: bool,
    name: str,
    output: Path,
) -> GgufFiles:
    """Writes the model in the folder `model` to `output`, as a GGUF file with its Modelfile."""
    from gguf import GGUFReader

    file = output / f"model-{llama_cpp.gguf_type}.gguf"
    with _converter_input(model, chat) as (folder, tokenizer):
        for weights in model.glob("model*.safetensors*"):
            link_or_copy(weights, folder / weights.name)
        llama_cpp.convert(folder, file, name, dtype)
    reader = GGUFReader(file)
    if adapts_head and _HEAD not in {tensor.name for tensor in reader.tensors}:
        raise _lost_head_error(_architecture(reader))  # The converter drops it without a word.
    try:
        text, limits = _modelfile(reader, file.name, model, tokenizer)
    except UserError as error:
        return GgufFiles(file.name, llama_cpp.gguf_type, False, [f"It has no Modelfile: {error}."])
    (output / MODELFILE).write_text(text, encoding="utf-8")
    return GgufFiles(file.name, llama_cpp.gguf_type, True, limits)


@contextlib.contextmanager
def _converter_input(model: Path, chat: ChatFormat) -> Iterator[tuple[Path, Tokenizer]]:
    """Yields a copy of the model's config and tokenizer that is fit for llama.cpp."""
    tokenizer = read_tokenizer(model)
    if tokenizer is None:
        raise UserError("--gguf needs a tokenizer, and the base model has none")
    with tempfile.TemporaryDirectory(dir=model) as temporary:
        # The converter puts parts of the folder's name into the file.
        folder = Path(temporary, "model")
        folder.mkdir()
        model_files.copy_config_and_tokenizer(model, folder)
        model_files.drop_remote_code(folder)
        if tokenizer.chat_template and not chat.plain_text:
            _match_special_tokens_to_template(folder, tokenizer)
        yield folder, tokenizer


def _match_special_tokens_to_template(folder: Path, tokenizer: Tokenizer) -> None:
    """Makes llama.cpp add no BOS that the template lacks, and stop at the end of a turn."""
    added = tokenizer.encode("", add_special_tokens=True)[:1]
    prompt = DummyRenderer(tokenizer).render(QUESTION, add_generation_prompt=True)
    model_files.set_adds_bos(folder, bool(added) and tokenizer.encode(prompt)[:1] == added)
    stop_tokens = get_chat_template(tokenizer).stop_tokens
    if stop_tokens and "eos_token" not in tokenizer.chat_template:
        text = tokenizer.decode(stop_tokens[:1], special=True)
        model_files.replace_eos(folder, stop_tokens[0], text)


def _modelfile(
    reader: "GGUFReader", file_name: str, model: Path, tokenizer: Tokenizer
) -> tuple[str, list[str]]:
    """Returns a Modelfile and its limits. Raises `UserError` if Ollama cannot have the template."""
    architecture = _architecture(reader)
    template = go_template(tokenizer, tokenizer.decode(_automatic_bos(reader), special=True))
    limits = list(template.limits)
    if architecture in _BUILT_INTO_OLLAMA:
        limits = [f"It ignores the template, and uses its own format for {architecture}."]
    lines = [f"# A limit of Ollama: {limit}" for limit in limits]
    lines += [f"FROM ./{file_name}", f'TEMPLATE """{template.source}"""']
    for token in sorted(model_files.eos_tokens_in(model)):
        stop = tokenizer.decode([token], special=True)
        if stop and stop.isprintable() and '"' not in stop:  # A Modelfile has no escapes.
            lines.append(f'PARAMETER stop "{stop}"')
    # Ollama's default penalty changes even a greedy reply, and training sampled with none.
    lines.append("PARAMETER repeat_penalty 1")
    generation = model_files.generation_settings(model)
    for setting in _SAMPLING_SETTINGS:
        if type(generation.get(setting)) in (int, float):
            lines.append(f"PARAMETER {setting} {generation[setting]}")
    return "\n".join(lines) + "\n", limits


def _architecture(reader: "GGUFReader") -> str:
    return str(reader.fields["general.architecture"].contents())


def _automatic_bos(reader: "GGUFReader") -> list[int]:
    """Returns the BOS token, if any, that a GGUF file adds to prompts."""
    adds_bos = reader.fields.get("tokenizer.ggml.add_bos_token")
    bos = reader.fields.get("tokenizer.ggml.bos_token_id")
    return [bos.contents()] if bos and adds_bos and adds_bos.contents() else []


def _lost_head_error(architecture: str) -> UserError:
    return UserError(
        f"the checkpoint adapts the output head, and llama.cpp ties the head of {architecture} to "
        "its embeddings, which would undo that. Export it with --merge alone, or train it with "
        "train_unembed set to false"
    )
