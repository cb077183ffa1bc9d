"""Writes an export's model card: a README.md with the metadata that the Hugging Face Hub reads.

Every name in it is of letters, digits and a few marks, and is set as code, so it is never markup.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import huggingface_hub

from tinsmith import __version__
from tinsmith.core.weights import LAYER_GROUPS
from tinsmith.export.base_model import CARD
from tinsmith.export.contents import ExportContents
from tinsmith.export.run_summary import RunSummary
from tinsmith.export.usage import pipeline_tag, usage
from tinsmith.trainer.evaluation import OVERALL

_CHECKSUM_START = "<!-- A push by Tinsmith replaces this card only while its checksum is "


def write_card(
    folder: Path,
    contents: ExportContents,
    run: RunSummary | None,
    licence: Mapping[str, str],
    repository: str | None,
) -> None:
    """Writes the card. `run` is None for a checkpoint that is not in a run's folder."""
    base = f"`{contents.base_name}`"
    blocks = [
        f"---\n{_metadata(contents, run, licence)}\n---",
        f"# {contents.kind} from {base}",
        _introduction(contents, run, base),
        " ".join(contents.remarks()),
        "## Use",
        *usage(contents, repository),
        "## Training",
        f"It was trained on {_describe_sources(run.train_sources)}." if run else "",
        _table(["Setting", "Value"], _settings(contents, run)),
        "## Evaluation",
        *_evaluation(contents, run),
    ]
    text = "\n\n".join(filter(None, blocks)) + "\n\n"
    (folder / CARD).write_bytes(_with_checksum(text.encode()))


def is_unedited_card(file: Path) -> bool:
    """Returns whether a file is as `write_card` left it, so that nobody's own writing is in it."""
    content = file.read_bytes()
    return content == _with_checksum(content.rpartition(_CHECKSUM_START.encode())[0])


def _with_checksum(text: bytes) -> bytes:
    checksum = hashlib.sha256(text).hexdigest()[:16]
    return text + f"{_CHECKSUM_START}{checksum} -->\n".encode()


def _metadata(contents: ExportContents, run: RunSummary | None, licence: Mapping[str, str]) -> str:
    is_adapter = contents.merge is None
    library = "peft" if is_adapter else "transformers"
    tags = ["tinsmith"]
    if contents.manifest.spec.is_lora:
        tags.append("lora")
    if run:
        tags.append("reinforcement-learning" if run.is_rl else "sft")
    if contents.gguf:
        tags.append("gguf")
    data = huggingface_hub.ModelCardData(
        library_name=library if contents.has_safetensors else "gguf",
        pipeline_tag=pipeline_tag(contents),
        datasets=(run.hub_datasets or None) if run else None,
        tags=tags,
    )
    for key, value in licence.items():
        data[key] = value
    if contents.is_base_on_hub:  # The Hub rejects any other name here.
        data["base_model"] = contents.base_name
        # To the Hub, a "merge" is of several models, and "quantized" is the base itself.
        data["base_model_relation"] = "adapter" if is_adapter else "finetune"
    return data.to_yaml()


def _introduction(contents: ExportContents, run: RunSummary | None, base: str) -> str:
    spec = contents.manifest.spec
    weights = "LoRA" if spec.is_lora else "all of its weights"
    method = "through the Tinker API"
    if run:
        method = "by reinforcement learning" if run.is_rl else "by supervised fine-tuning"
        method += ", with a teacher" if run.has_teacher else ""
    origin = "" if contents.is_base_on_hub else ", a model from a local folder"
    text = f"This is {base}{origin}, trained with {weights} {method}."
    if run and run.began_from_checkpoint:
        text += " The run began from an earlier checkpoint."
    if spec.value_head:
        text += " It is a critic, whose value head is in `value_head.safetensors`."
    return f"{text} It was exported by Tinsmith {__version__}."


def _settings(contents: ExportContents, run: RunSummary | None) -> list[list[str]]:
    manifest = contents.manifest
    spec = manifest.spec
    settings: dict[str, object] = {}
    if run:
        settings["steps"] = run.step if run.steps in (None, run.step) else f"{run.step}/{run.steps}"
    elif manifest.optimizer_steps is not None:
        settings["steps"] = manifest.optimizer_steps
    settings["lora.rank"] = spec.rank
    if spec.is_lora:
        settings |= {"lora.alpha": spec.alpha, "lora.use_rslora": spec.use_rslora}
        settings |= {f"lora.{group}": getattr(spec, group) for group in LAYER_GROUPS}
    if spec.modules:
        # The user's own pattern could be any text, so this names the layers that it matched.
        names = {module.rpartition(".")[2] for module in spec.modules}
        settings["lora.target_modules"] = ", ".join(sorted(filter(str.isidentifier, names)))
    if manifest.base_quantization:
        settings["quantization"] = manifest.base_quantization
    if run:
        settings |= run.settings
    return [[f"`{key}`", f"`{_spell(value)}`"] for key, value in settings.items()]


def _evaluation(contents: ExportContents, run: RunSummary | None) -> list[str]:
    if run is None:
        return ["The checkpoint has no record of an evaluation."]
    if not run.metrics:
        return [f"The run did not evaluate these weights, of step {run.step}."]
    rows = []
    for (source, name), value in run.metrics.items():
        at_start = run.metrics_at_start.get((source, name))
        label = "All" if source == OVERALL else f"`{source}`"
        before = "not measured" if at_start is None else f"{at_start:.4g}"
        rows.append([label, f"`{name}`", before, f"{value:.4g}"])
    text = f"The run evaluated on {_describe_sources(run.eval_sources)}"
    text += ", before any merge or rounding." if contents.merge else "."
    return [text, _table(["Data", "Metric", "At the start", f"At step {run.step}"], rows)]


def _describe_sources(sources: Sequence[str | None]) -> str:
    names = [f"`{name}`" if name else "local data" for name in sources]
    return " and ".join(dict.fromkeys(names))


def _spell(value: object) -> str:
    """Spells a setting as a config does."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
