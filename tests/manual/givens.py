"""What a page takes its reader to have already.

Each function is named for its page, and runs in that page's folder.
"""

import io
import json
from pathlib import Path

import peft
import PIL.Image
import tinker as sdk
import transformers

import tinsmith
from tests import needs, tiny


def rows(model, source):
    """Makes run.toml, which a fragment of a config is laid over."""
    Path("run.toml").write_text(f'model = "{model}"\ndata.train = "{source}"\n')


def advisor(request, model):
    request.getfixturevalue("bwrap")
    rows(model, "examples/data/advisor_searches.csv")


def agents(request, model):
    request.getfixturevalue("bwrap")


def dashboard(request, model):
    Path("runs").mkdir()


def environments(request, model):
    Path("passages.jsonl").write_text(json.dumps({"contents": "Tin is a metal."}))


def jax(request, model):
    needs.modules("jax", "flax", "optax")


def miniswe(request, model):
    needs.modules("minisweagent")
    request.getfixturevalue("bwrap")
    rows(model, "examples/miniswe/tasks.csv")


def server(request, model):
    data = {"train": [{"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}]}
    config = {"model": model, "method": "sft", "steps": 1, "batch_size": 1, "data": data}
    tinsmith.train(config, run_dir="runs/grpo", progress=False)


def models(request, model):
    service = sdk.ServiceClient()
    request.addfinalizer(lambda: service.close("success").result())
    processor = transformers.AutoProcessor.from_pretrained(tiny.save_vision_model("vision"))
    return {
        "service": service,
        "model": model,
        "processor": processor,
        "image": PIL.Image.open(io.BytesIO(tiny.picture(0))),
    }


def sandbox(request, model):
    request.getfixturevalue("bwrap")
    Path("questions.csv").write_text('question,answer\nWrite add.,"assert add(1, 2) == 3"\n')


def _save_peft_adapter(model, rank):
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules="all-linear")).save_pretrained(
        "my-adapter"
    )


def tinker(request, model):
    _save_peft_adapter(model, rank=8)
    return {"tinker": sdk, "model": model}


def training(request, model):
    _save_peft_adapter(model, rank=2)  # The reader gives every run this rank.


GIVENS = {
    each.__name__: each
    for each in (
        *(advisor, agents, dashboard, environments, jax, miniswe, models),
        *(sandbox, server, tinker, training),
    )
}
