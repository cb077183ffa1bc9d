"""`ExportContents`: what an export's folder holds, as its card and the terminal describe it."""

from dataclasses import dataclass

from tinsmith.export.gguf_files import GgufFiles
from tinsmith.export.merging import MergeReport
from tinsmith.store.checkpoints.files import CheckpointManifest


@dataclass(frozen=True)
class ExportContents:
    """The facts about an export. Only `base_name` may stand for its base in what is published."""

    manifest: CheckpointManifest
    base_name: str
    is_base_on_hub: bool
    has_tokenizer: bool
    is_chat_model: bool
    is_vision_model: bool
    has_own_format: bool  # Whether the checkpoint records a chat template or stop tokens.
    merge: MergeReport | None = None  # None for an adapter.
    gguf: GgufFiles | None = None
    has_safetensors: bool = True

    @property
    def kind(self) -> str:
        if self.merge is None:
            return "PEFT adapter"
        return "GGUF model" if self.gguf else "Hugging Face model"

    def remarks(self) -> list[str]:
        """Returns sentences on how exact the export is, and on what can run it."""
        if self.merge is None:
            return self._adapter_remarks()
        remarks = self.merge.sentences(f"`{self.base_name}`")
        if self.gguf and self.gguf.gguf_type != "f32":
            remarks.append(
                f"The GGUF file is rounded again, to {self.gguf.gguf_type}, which moves it further "
                "from the trained model. These figures do not include that."
            )
        if self.gguf:
            remarks += [f"A limit of Ollama: {limit}" for limit in self.gguf.ollama_limits]
        if self.gguf and self.is_vision_model:
            remarks.append("The GGUF file has the language model alone, and takes no images.")
        return remarks

    def _adapter_remarks(self) -> list[str]:
        remarks = []
        if self.has_own_format:
            remarks.append(
                "It records a chat format of its own, and `transformers.pipeline` and vLLM use the "
                "base's unless they are told. Run it as its card shows, or export it with "
                "`--merge`."
            )
        if self.manifest.base_quantization:
            remarks.append(
                f"It was trained on the base in {self.manifest.base_quantization}, and is another "
                "model on the 16-bit base. For vLLM, or if it has experts, export it with "
                "`--merge`."
            )
        elif self.manifest.spec.train_unembed:
            remarks.append(
                "It adapts the output head, which vLLM can do for Llama and Qwen3, but refuses for "
                "Qwen2, Mistral, Gemma and others. For those, export it with `--merge`."
            )
        return remarks
