"""Writes the part of a model card that shows how to run the export."""

import json
import shlex

from tinsmith.export.contents import ExportContents
from tinsmith.export.gguf_files import MODELFILE, GgufFiles

_VLLM_MAX_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that its flag takes.
_QUESTION = "Name a metal."


def usage(contents: ExportContents, repository: str | None) -> list[str]:
    """Returns paragraphs and code blocks. They run in the export's folder, unless it is pushed."""
    blocks = _gguf_usage(contents.gguf) if contents.gguf else []
    if not contents.has_safetensors:
        return blocks
    model = repository or "."
    if contents.has_tokenizer:
        needs = " and `peft`" if contents.merge is None else ""
        blocks += [f"With `transformers`{needs}:", _code("python", _pipeline(contents, model))]
    if contents.merge:
        blocks += ["With vLLM:", _code("sh", [shlex.join(["vllm", "serve", model])])]
    elif not contents.manifest.base_quantization:
        blocks += ["With vLLM, as the model `adapter`:", _code("sh", _vllm_lora(contents, model))]
    return blocks


def pipeline_tag(contents: ExportContents) -> str:
    takes_images = contents.is_vision_model and contents.has_safetensors
    return "image-text-to-text" if takes_images else "text-generation"


def _pipeline(contents: ExportContents, model: str) -> list[str]:
    lines = ["import transformers", "", f"name = {json.dumps(model)}"]
    if model == ".":
        lines[-1] += "  # This folder, or its name on the Hub."
    arguments = [json.dumps(pipeline_tag(contents)), "model=name"]
    call_arguments = "max_new_tokens=64"
    if contents.merge is None:
        arguments.append("processor=name" if contents.is_vision_model else "tokenizer=name")
        lines.append("# For an adapter, `pipeline` would use the base's template and stop tokens.")
        lines.append("stops = transformers.GenerationConfig.from_pretrained(name).eos_token_id")
        call_arguments += ", eos_token_id=stops"
        if contents.manifest.base_quantization:
            options = 'load_in_4bit=True, bnb_4bit_quant_type="nf4"'
            lines.append(f"nf4 = transformers.BitsAndBytesConfig({options})")
            arguments.append('model_kwargs={"quantization_config": nf4}')
    lines.append(f"generate = transformers.pipeline({', '.join(arguments)})")
    prompt: object = "Tin is a metal that"
    if contents.is_chat_model:
        parts = [{"type": "text", "text": _QUESTION}]
        prompt = [{"role": "user", "content": parts if contents.is_vision_model else _QUESTION}]
    lines.append(f"prompt = {json.dumps(prompt)}")
    prompt_argument = "text=prompt" if contents.is_vision_model else "prompt"
    lines.append(f"replies = generate({prompt_argument}, {call_arguments}, return_full_text=False)")
    lines.append('print(replies[0]["generated_text"])')
    return lines


def _vllm_lora(contents: ExportContents, model: str) -> list[str]:
    rank = contents.manifest.spec.rank
    max_rank = next((limit for limit in _VLLM_MAX_RANKS if limit >= rank), rank)
    base = contents.base_name if contents.is_base_on_hub else f"PATH/TO/{contents.base_name}"
    words = ["vllm", "serve", base, "--enable-lora", f"--max-lora-rank={max_rank}"]
    if contents.manifest.expert_stacks:
        words.append("--enable-mixed-moe-lora-format")
    files = [f"--lora-modules=adapter={model}"]
    if contents.has_tokenizer:
        files += [f"--tokenizer={model}", f"--generation-config={model}"]
    return [f"{shlex.join(words)} \\", f"  {shlex.join(files)}"]


def _gguf_usage(gguf: GgufFiles) -> list[str]:
    blocks = [
        "With llama.cpp, in this folder:",
        _code("sh", [f"llama-server --model {gguf.file_name} --jinja"]),
    ]
    if gguf.has_modelfile:
        commands = [f"ollama create trained --file {MODELFILE}", "ollama run trained"]
        blocks += ["With Ollama:", _code("sh", commands)]
    return blocks


def _code(language: str, lines: list[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])
