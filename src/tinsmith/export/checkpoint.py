"""Exports a run's or a server's checkpoint as a PEFT adapter, a Hugging Face model or GGUF."""

import dataclasses
import logging
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tinsmith.chat.template_file import read_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError, error_prefix, translate_os_errors
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.weights import canonical_name
from tinsmith.export import merging
from tinsmith.export.base_model import copy_licence, hub_name, public_name
from tinsmith.export.contents import ExportContents
from tinsmith.export.gguf_files import check_convertible, write_gguf
from tinsmith.export.hub import HubRepository, check_base_is_published
from tinsmith.export.llama_cpp import LlamaCpp
from tinsmith.export.model_card import write_card
from tinsmith.export.run_summary import summarise_run
from tinsmith.export.source import ExportSource
from tinsmith.export.tokenizer import write_config_and_tokenizer
from tinsmith.formats import model_files, peft_layout
from tinsmith.formats.fingerprint import fingerprint_of
from tinsmith.store.checkpoints import files
from tinsmith.store.checkpoints.base_model_check import check_fingerprint
from tinsmith.store.checkpoints.chat_files import write_chat_format
from tinsmith.system.files import atomic_folder, check_destination

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `tinsmith export`."""

    merge: bool = False  # Whether to write a whole Hugging Face model.
    dtype: str | None = None  # The dtype of a whole model's weights.
    base_model: str | None = None  # Where the base is, if not where it was trained.
    chat_template: Path | None = None  # A template that replaces the checkpoint's.
    merge_into: str | None = None  # "trained" or "original", for a base that was quantised.
    gguf: str | None = None  # The type of a GGUF file's weights.
    llama_cpp: Path | None = None  # Where llama.cpp is, if not on the PATH.
    push: str | None = None  # A repository on the Hub.
    public: bool = False


@dataclass(frozen=True)
class ExportResult:
    contents: ExportContents
    repository: HubRepository | None  # It exists and is writable, and has not been uploaded to.


def export_checkpoint(
    checkpoint: str, server: str, key: str, folder: Path, options: ExportOptions
) -> ExportResult:
    """Exports a checkpoint to `folder`, which appears complete or not at all.

    `checkpoint` is a run's folder, one of its checkpoints, or a `tinker://` path on `server`, whose
    API key is `key`. Whatever can be checked is, before any weights are merged.
    """
    if options.public and not options.push:
        raise UserError("--public needs --push")
    if options.llama_cpp and not options.gguf:
        raise UserError("--llama-cpp needs --gguf")
    check_destination(folder)
    template = None
    if options.chat_template:
        template = read_template(options.chat_template, "--chat-template")
    llama_cpp = LlamaCpp(options.gguf, options.llama_cpp) if options.gguf else None
    repository = HubRepository(options.push, public=options.public) if options.push else None
    source = ExportSource(checkpoint, server, key)
    with (
        translate_os_errors(f"cannot write to {folder}"),
        atomic_folder(folder) as output,
        tempfile.TemporaryDirectory(dir=output) as scratch,
    ):
        writer = _ExportWriter(source, template, options, repository, Path(scratch), output)
        contents = writer.write(llama_cpp)
    return ExportResult(contents, repository)


class _ExportWriter:
    """Fills an export's folder."""

    def __init__(
        self,
        source: ExportSource,
        template: str | None,
        options: ExportOptions,
        repository: HubRepository | None,
        scratch: Path,
        output: Path,
    ) -> None:
        self._source = source
        self._options = options
        self._repository = repository
        self._scratch = scratch
        self._output = output
        self._config_folder = scratch / "config"  # For the base's config and tokenizer.
        self._config_folder.mkdir()
        source.fetch(files.MANIFEST, scratch)
        self._manifest = files.read_manifest(scratch)
        self._chat: ChatFormat = source.chat_format(template)
        recorded = self._manifest.base_model
        known_as = source.served_base_model() or recorded
        self._trained_on = canonical_name(recorded if os.path.isdir(recorded) else known_as)
        # Where the base's files are read from, and what the export calls it.
        self._base = canonical_name(options.base_model or self._trained_on)
        self._base_name = known_as
        if options.base_model and (hub_name(self._base) or not hub_name(known_as)):
            self._base_name = self._base

    def write(self, llama_cpp: LlamaCpp | None) -> ExportContents:
        spec = self._manifest.spec
        if spec.value_head:  # A run that is still going may delete it during a long merge.
            self._source.fetch(files.VALUE, self._output)
            files.verify_file(self._output, self._manifest, files.VALUE)
        if self._options.merge or llama_cpp or not spec.is_lora:
            contents = self._write_model(llama_cpp)
        else:
            contents = self._write_adapter()
        licence = copy_licence(self._base, self._output)
        if "license" not in licence:
            logger.info("The base's licence was not found, so the card names none.")
        run = summarise_run(self._source.folder) if self._source.folder else None
        write_card(self._output, contents, run, licence, self._options.push)
        return contents

    def _write_adapter(self) -> ExportContents:
        """Writes the adapter under the trained model's own names.

        A vision model's adapter may be stored under the text-only model's names; see `Weights`.
        """
        manifest = self._manifest
        if self._options.dtype or self._options.merge_into:
            flag = "--dtype" if self._options.dtype else "--merge-into"
            raise UserError(f"{flag} needs --merge for a LoRA checkpoint")
        base_name = hub_name(self._base_name) or self._base_name
        if self._repository:
            check_base_is_published(base_name)
        tokenizer = self._write_adapters_tokenizer()
        contents = self._describe(tokenizer)
        if self._repository:
            self._repository.create()
        self._source.fetch(peft_layout.ADAPTER, self._scratch)
        with files.open_weights(self._scratch, manifest) as tensors:
            peft_layout.write_adapter(
                self._output,
                base_name,
                manifest.spec,
                tensors,
                fingerprint=manifest.base_fingerprint,
                quantization=manifest.base_quantization,
            )
        write_chat_format(self._output, self._chat)
        # With a config.json, the adapter's folder would be taken for a whole model.
        (self._config_folder / model_files.CONFIG).unlink(missing_ok=True)
        for entry in self._config_folder.iterdir():
            entry.replace(self._output / entry.name)
        if not contents.is_base_on_hub:
            logger.warning(
                "%s has the path of the base's folder. To publish the adapter, "
                "export it with --base-model OWNER/NAME.",
                peft_layout.CONFIG,
            )
        return contents

    def _write_adapters_tokenizer(self) -> Tokenizer | None:
        """Writes the base's tokenizer, which only a base that the user named has to provide."""
        recorded = self._manifest.base_fingerprint
        try:
            # This machine may have another model at the path where a server has the base.
            with error_prefix("the checkpoint"):
                actual = fingerprint_of(self._base)
                check_fingerprint(self._trained_on, recorded, self._base, actual)
            with translate_os_errors(f"cannot copy the tokenizer of {self._base}"):
                return write_config_and_tokenizer(self._base, self._chat, self._config_folder)
        except UserError as error:
            if self._options.base_model:
                raise
            shutil.rmtree(self._config_folder)  # Half of a tokenizer is worse than none.
            self._config_folder.mkdir()
            logger.warning("%s. Say where the base is with --base-model.", error)
            return None

    def _write_model(self, llama_cpp: LlamaCpp | None) -> ExportContents:
        """Writes the base model with the checkpoint's weights merged in, and any GGUF file."""
        manifest = self._manifest
        options = self._options
        if llama_cpp and manifest.spec.value_head:
            raise UserError("the checkpoint is a critic's, and GGUF has no place for a value head")
        into_original = options.merge_into == "original"
        bases = merging.choose_bases(
            manifest, self._trained_on, self._base, into_original=into_original
        )
        if bases[0].location != self._base:  # It is another model than the one that was served.
            self._base_name = self._base
        tokenizer = write_config_and_tokenizer(self._base, self._chat, self._config_folder)
        contents = self._describe(tokenizer)
        adapts_head = manifest.spec.is_lora and manifest.spec.train_unembed
        if llama_cpp:
            check_convertible(llama_cpp, self._config_folder, self._chat, adapts_head)
        if self._repository:
            self._repository.create()

        has_safetensors = options.merge or not llama_cpp
        model = self._output if has_safetensors else self._scratch / "model"
        dtype = options.dtype or "float32"
        tokens = merging.sample_tokens(tokenizer)
        self._source.fetch(files.weights_file(manifest.spec), self._scratch)
        with files.open_weights(self._scratch, manifest) as tensors:
            loaders = {name: tensor.load for name, tensor in tensors.items()}
            report = merging.write_model(
                manifest, loaders, bases, dtype, tokens, self._config_folder, model
            )
        gguf = None
        if llama_cpp:
            logger.info("Converting to GGUF with llama.cpp")
            name = options.push or contents.base_name
            gguf = write_gguf(llama_cpp, model, dtype, self._chat, adapts_head, name, self._output)
        return dataclasses.replace(
            contents, merge=report, gguf=gguf, has_safetensors=has_safetensors
        )

    def _describe(self, tokenizer: Tokenizer | None) -> ExportContents:
        if tokenizer is None:
            logger.warning("The export has no tokenizer, as none was found in %s.", self._base)
        chat = self._chat
        is_plain = chat.plain_text and chat.end_of_turn is None
        return ExportContents(
            self._manifest,
            public_name(self._base_name),
            is_base_on_hub=hub_name(self._base_name) is not None,
            has_tokenizer=tokenizer is not None,
            is_chat_model=bool(tokenizer and tokenizer.chat_template and not is_plain),
            is_vision_model=model_files.is_vision_model(self._config_folder),
            has_own_format=bool(chat.template or chat.variables or chat.end_of_turn is not None),
        )
