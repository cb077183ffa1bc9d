"""`tinsmith serve RUN_DIR`, and `--served-model-name`."""

import shutil
import sys
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import peft
import pytest
import tinker
import torch
from typer.testing import CliRunner

from tests import needs, reference, serving, tiny
from tests.hub_stand_in import serving_hub
from tests.server import sdk
from tinsmith import UserError, cli, train
from tinsmith.cli.app import app

TEMPLATE = (
    "{{ greeting }}{% for message in messages %}[{{ message.role }}]{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
QUESTION = [{"role": "user", "content": "Why?"}]


def train_run(model, folder, **keys):
    config = {
        "model": str(model),
        "method": "sft",
        "steps": 2,
        "batch_size": 1,
        "lora": {"rank": 4, "alpha": 12},
        "data": {"train": [{"messages": [*QUESTION, {"role": "assistant", "content": "So."}]}]},
        "optimizer": {"learning_rate": 1e-2},
        "checkpoints": {"interval": 1},
    }
    train(config | keys, run_dir=str(folder), progress=False)
    return folder


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    """A run with a template of its own, and an adapter that PEFT saved."""
    home = tmp_path_factory.mktemp("trained")
    template = home / "template.jinja"
    template.write_text(TEMPLATE)
    run = train_run(
        model_folder,
        home / "runs" / "grpo",
        chat_template=str(template),
        rollout={"chat_template_kwargs": {"greeting": "Hi. "}},
    )
    template.unlink()
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["v_proj"], init_lora_weights=False)
    adapter = home / "from-peft"
    peft.get_peft_model(reference.pretrained(model_folder), config).save_pretrained(adapter)
    first_step, last_step = sorted((run / "checkpoints").iterdir())
    return SimpleNamespace(run=run, first_step=first_step, last_step=last_step, adapter=adapter)


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    models = [trained.run, trained.first_step, trained.adapter]
    with serving.serve(None, tmp_path_factory.mktemp("data"), *models) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="tml-local")


def peft_logprobs(model_folder, adapter):
    model = peft.PeftModel.from_pretrained(reference.pretrained(model_folder), adapter)
    tokens = sdk.EXAMPLE_TOKENS
    with torch.no_grad():
        return reference.target_logprobs(model, tokens[:-1], tokens[1:]).numpy()


def prompt_of(server, model):
    reply = openai_client(server).chat.completions.create(
        model=model, messages=QUESTION, max_tokens=1, extra_body={"return_token_ids": True}
    )
    assert reply.model == model
    return tiny.tokenizer().decode(reply.choices[0].prompt_token_ids)


def test_each_is_listed_under_a_short_name_before_its_base(server, model_folder):
    models = openai_client(server).models.list().data
    base = str(model_folder)
    assert [model.id for model in models] == ["grpo", "grpo-step-1", "from-peft", base]
    assert [model.parent for model in models[:3]] == [base] * 3
    headers = {"X-API-Key": "tml-local"}
    described = httpx.get(f"{server.url}/dashboard/data/server", headers=headers).json()
    assert described["named"] == dict.fromkeys(["grpo", "grpo-step-1", "from-peft"], base)


def test_each_name_gives_what_peft_does_with_that_adapter(server, service, trained, model_folder):
    adapters = {
        "grpo": trained.last_step / "policy",
        "grpo-step-1": trained.first_step / "policy",
        "from-peft": trained.adapter,
    }
    for name, adapter in adapters.items():
        expected = peft_logprobs(model_folder, adapter)
        sampler = service.create_sampling_client(base_model=name).result()
        np.testing.assert_allclose(sdk.sampler_logprobs(sampler), expected, atol=1e-4)
        echo = openai_client(server).completions.create(
            model=name, prompt=sdk.EXAMPLE_TOKENS, max_tokens=0, echo=True, logprobs=0
        )
        np.testing.assert_allclose(echo.choices[0].logprobs.token_logprobs[1:], expected, atol=1e-4)


def test_a_run_is_prompted_as_it_was_trained(server, model_folder):
    assert prompt_of(server, "grpo") == "Hi. [user]Why?<|end|>[assistant]"
    assert prompt_of(server, "from-peft") == prompt_of(server, str(model_folder)) == "Why?<|end|>"


def test_a_named_model_is_not_mistaken_for_a_base_to_train(service):
    with pytest.raises(Exception, match="served for sampling only"):
        service.create_lora_training_client("grpo", rank=2).result()
    with pytest.raises(Exception, match="this server has 'grpo' and 'grpo-step-1'"):
        service.create_sampling_client(base_model="gpro").result()


def test_a_run_on_the_server_is_told_to_name_the_base_and_the_weights(
    server, trained, model_folder, tmp_path
):
    with pytest.raises(UserError, match=f"sampling only. Set model to .*{model_folder}"):
        train_run("grpo", tmp_path / "refused", server=server.url)
    train_run(model_folder, tmp_path / "run", server=server.url, checkpoint=str(trained.run))


def test_a_full_fine_tune_and_its_export_are_prompted_and_scored_as_the_run_was(
    model_folder, tmp_path
):
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE)
    run = train_run(
        model_folder,
        tmp_path / "full",
        lora={"rank": 0},
        chat_template=str(template),
        rollout={"chat_template_kwargs": {"greeting": "Hi. "}},
    )
    exported = tmp_path / "exported"
    CliRunner().invoke(app, ["export", str(run), str(exported)], catch_exceptions=False)
    tokens = sdk.EXAMPLE_TOKENS
    with torch.no_grad():
        plain = reference.pretrained(exported)
        expected = reference.target_logprobs(plain, tokens[:-1], tokens[1:]).numpy()
    with serving.serve(None, tmp_path / "data", run, exported) as server:
        for name in ("full", "exported"):
            assert openai_client(server).models.retrieve(name).id == name
            assert prompt_of(server, name) == "Hi. [user]Why?<|end|>[assistant]"
            echo = openai_client(server).completions.create(
                model=name, prompt=tokens, max_tokens=0, echo=True, logprobs=0
            )
            logprobs = echo.choices[0].logprobs.token_logprobs[1:]
            np.testing.assert_allclose(logprobs, expected, atol=1e-4)


def test_a_restart_keeps_a_sampler_only_if_its_name_has_the_same_weights(trained, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("Flag" + tiny.tokenizer().chat_template)

    def serve(*models):
        names = ["--served-model-name", "same", "--served-model-name", "changed"]
        return serving.serve(None, tmp_path / "data", *models, *names, "--chat-template", template)

    def call(server, route, **body):
        headers = {"X-API-Key": "tml-local"}
        return httpx.post(f"{server.url}/api/v1/{route}", json=body, headers=headers, timeout=60)

    def sample(server, sampler_id):
        body = {
            "prompt": {"chunks": [{"type": "encoded_text", "tokens": [5, 6]}]},
            "sampling_params": {"max_tokens": 4, "temperature": 0},
        }
        accepted = call(server, "asample", sampling_session_id=sampler_id, **body).json()
        return call(server, "retrieve_future", request_id=accepted["request_id"]).content

    with serve(trained.adapter, trained.first_step) as server:
        session_id = call(server, "create_session", tags=[], sdk_version="0").json()["session_id"]
        sampler_ids = []
        for number, name in enumerate(["same", "changed"]):
            body = {"session_id": session_id, "sampling_session_seq_id": number, "base_model": name}
            created = call(server, "create_sampling_session", **body)
            sampler_ids.append(created.json()["sampling_session_id"])
        assert prompt_of(server, "changed") == "FlagWhy?<|end|>"
        before = [sample(server, sampler_id) for sampler_id in sampler_ids]
    with serve(trained.adapter, trained.last_step) as server:
        after = [sample(server, sampler_id) for sampler_id in sampler_ids]
    assert b"error" not in b"".join(before)
    assert after[0] == before[0]
    assert b"no longer serves the weights" in after[1]


def test_a_folder_under_a_hub_name_is_known_by_it_and_its_checkpoints_outlast_it(
    model_folder, tmp_path
):
    name = "lab/Tiny-1B"
    with (
        serving.serve(model_folder, tmp_path, "--served-model-name", name) as server,
        server.connect() as service,
    ):
        trainer = service.create_lora_training_client(name, rank=2).result()
        sdk.train(trainer)
        expected = sdk.trainer_logprobs(trainer)
        path = trainer.save_state("kept").result().path
        rest = tinker.RestClient(base_url=server.url, api_key="tml-local")
        run = rest.get_training_run_by_tinker_path(path).result()
        capabilities = rest.get_server_capabilities().result()
        reported = [
            trainer.get_info().model_data.tokenizer_id,
            service.create_sampling_client(model_path=path).result().get_base_model(),
            rest.get_weights_info_by_tinker_path(path).result().base_model,
            run.base_model,
            *(model.model_name for model in capabilities.supported_models),
            *(model.id for model in openai_client(server).models.list()),
        ]
        assert reported == [name] * 6
        assert prompt_of(server, name) == "Why?<|end|>"
    with serving.serve(model_folder, tmp_path) as server, server.connect() as service:
        resumed = service.create_training_client_from_state(path).result()
        np.testing.assert_allclose(sdk.trainer_logprobs(resumed), expected, atol=1e-6)


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Returns a function that gives what the command would serve, or its error."""
    chosen = []
    monkeypatch.setattr("tinsmith.launch.server.serve", lambda served, *_: chosen.append(served))
    monkeypatch.chdir(tmp_path)

    def choose(*arguments):
        monkeypatch.setattr(sys, "argv", ["tinsmith", "serve", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code or chosen.pop()

    return choose


def test_a_whole_model_is_a_base_with_a_short_name(choose, model_folder):
    served = choose(model_folder)
    assert served.names == {str(model_folder): model_folder.name}
    assert not served.checkpoints


def test_a_hub_name_is_an_adapter_or_a_base_by_its_files(choose, trained, model_folder, tmp_path):
    with serving_hub(tmp_path / "home") as hub:
        hub.commit("lab/tuned", trained.adapter)
        hub.commit("lab/whole", model_folder)
        served = choose("lab/tuned", "lab/whole")
    assert [checkpoint.name for checkpoint in served.checkpoints] == ["tuned"]
    assert [base.base_model for base in served.bases] == ["lab/whole", str(model_folder)]
    assert not any("lab/whole" in path and "safetensors" in path for _, path in hub.requests)


def test_a_base_is_quantised_as_it_was_in_training(choose, trained, model_folder, tmp_path):
    needs.modules("bitsandbytes")
    run = train_run(model_folder, tmp_path / "run", quantization="nf4")
    assert choose(run).bases[0].quantization == "nf4"
    assert choose(trained.run).bases[0].quantization is None
    assert choose(run, "--quantization", "none").bases[0].quantization == "none"
    assert "only one of run and grpo was trained" in choose(run, trained.run)


def test_a_base_that_has_moved_is_asked_for_and_checked(choose, model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "base")
    run = train_run(tmp_path / "base", tmp_path / "run")
    (tmp_path / "base").rename(tmp_path / "moved")
    torch.manual_seed(1)
    other = tiny.model()
    torch.nn.init.normal_(other.get_input_embeddings().weight)
    other.save_pretrained(tmp_path / "other")

    assert "Say where it is with --base-model" in choose(run)
    assert "a base model with other weights" in choose(run, "--base-model", "other")
    served = choose(run, "--base-model", "other", "--base-model", "moved")
    assert served.checkpoints[0].base_model == str((tmp_path / "moved").resolve())


def test_what_cannot_be_served_is_refused_by_its_cause(choose, trained, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(trained.adapter, tmp_path / "grpo")
    assert "say what to serve" in choose()
    assert "not a run, a checkpoint, a PEFT adapter or a model" in choose("empty")
    assert "Did you mean grpo?" in choose("grp")
    assert "tinsmith export" in choose("tinker://run/weights/final")
    assert "two models would be served as 'grpo'" in choose(trained.run, "grpo")
    assert "one --served-model-name for each" in choose(
        trained.run, "grpo", "--served-model-name", "a"
    )
    assert "like my-model" in choose("grpo", "--served-model-name", "tinker://a/weights/b")
