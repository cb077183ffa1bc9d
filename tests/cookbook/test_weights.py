"""What the cookbook's tools for weights make of a download, and what an upload makes of theirs."""

import numpy as np
import peft
import pytest
import tinker
import transformers

from tests import reference, serving, tiny
from tests.server import sdk

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*is experimental")

SEEING = transformers.AutoModelForImageTextToText
READING = transformers.AutoModelForCausalLM
LOADERS = {
    **dict.fromkeys(["llama", "qwen3", "qwen3_moe"], READING),
    **dict.fromkeys(["smolvlm", *tiny.GRID_FAMILIES], SEEING),
}


@pytest.fixture(scope="module")
def weights(cookbook):
    from tinker_cookbook import weights

    return weights


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family).resolve() for family in LOADERS}
    for family, folder in folders.items():
        tiny.tokenizer().save_pretrained(folder)
        if family == "smolvlm":
            tiny.save_vision_model(folder)
        elif family in tiny.GRID_FAMILIES:
            tiny.save_grid_vision_model(family, folder)
        else:
            tiny.model(family).save_pretrained(folder)
    return {family: str(folder) for family, folder in folders.items()}


@pytest.fixture(scope="module")
def service(weights, bases, tmp_path_factory):
    first, *others = bases.values()
    flags = [word for folder in others for word in ("--base-model", folder)]
    with (
        serving.serve(first, tmp_path_factory.mktemp("data"), *flags) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in server.environment.items():
            patch.setenv(name, value)
        with server.connect() as service:
            yield service
        assert "Traceback" not in server.log.read_text()


@pytest.fixture
def download(weights, service, bases, tmp_path):
    """Gives the tools' arguments for a trained adapter, and its log-probabilities on the server."""

    def download(family, **options):
        trainer = service.create_lora_training_client(
            bases[family], rank=4, seed=0, **options
        ).result()
        before = sdk.trainer_logprobs(trainer)
        sdk.train(trainer, 3, learning_rate=1e-3)
        assert np.abs(sdk.trainer_logprobs(trainer) - before).max() > 0.1
        path = trainer.save_weights_for_sampler("final").result().path
        folder = weights.download(tinker_path=path, output_dir=str(tmp_path / "download"))
        return {"base_model": bases[family], "adapter_path": folder}, sdk.trainer_logprobs(trainer)

    return download


def assert_gives(model, expected):
    actual = reference.continuation_logprobs(model, sdk.EXAMPLE_TOKENS[:1], sdk.EXAMPLE_TOKENS[1:])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in ("qwen3", "smolvlm", "qwen3_vl", "qwen3_5")],
        ("llama", {"train_unembed": False}),
        ("qwen3_moe", {"train_mlp": False}),
        ("llama", {"user_metadata": {"use_rslora": "true", "target_modules": "v_proj,up_proj"}}),
    ],
)
def test_both_tools_give_the_servers_logprobs(weights, download, tmp_path, family, options):
    arguments, expected = download(family, **options)
    weights.build_hf_model(**arguments, output_path=str(tmp_path / "model"))
    assert_gives(LOADERS[family].from_pretrained(tmp_path / "model"), expected)
    weights.build_lora_adapter(**arguments, output_path=str(tmp_path / "adapter"))
    base = LOADERS[family].from_pretrained(arguments["base_model"])
    assert_gives(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), expected)


@pytest.mark.parametrize(
    "family", ["llama", "qwen2_5_vl"], ids=["a tied head", "layers that are renamed on loading"]
)
def test_a_tensor_that_the_base_models_files_lack_makes_an_adapter_but_no_model(
    weights, download, tmp_path, family
):
    arguments, expected = download(family)
    with pytest.raises(Exception, match="which does not exist in the model"):
        weights.build_hf_model(**arguments, output_path=str(tmp_path / "model"))
    weights.build_lora_adapter(**arguments, output_path=str(tmp_path / "adapter"))
    for folder in (tmp_path / "adapter", arguments["adapter_path"]):
        base = LOADERS[family].from_pretrained(arguments["base_model"])
        assert_gives(peft.PeftModel.from_pretrained(base, folder), expected)


def test_both_tools_refuse_experts(weights, download, tmp_path):
    arguments, _ = download("qwen3_moe")
    for tool in (weights.build_hf_model, weights.build_lora_adapter):
        with pytest.raises(Exception, match="Expert LoRA weights must be 3D"):
            tool(**arguments, output_path=str(tmp_path / tool.__name__))


def test_a_download_for_qwen3_5_fits_its_text_model_and_is_never_half_applied_to_the_whole(
    download, bases
):
    arguments, expected = download("qwen3_5")
    assert_gives(peft.AutoPeftModelForCausalLM.from_pretrained(arguments["adapter_path"]), expected)
    with pytest.raises(ValueError, match="Target module Qwen3_5TextModel"):
        peft.PeftModel.from_pretrained(
            SEEING.from_pretrained(bases["qwen3_5"]), arguments["adapter_path"]
        )


def test_a_download_for_a_vision_model_can_be_uploaded_and_downloaded_again(
    weights, download, service, bases, tmp_path
):
    arguments, expected = download("qwen3_vl")
    rest = tinker.RestClient()
    started = rest.external_weights_upload_start(
        bases["qwen3_vl"], tinker.LoraConfig(rank=4)
    ).result()
    for name, url in started.urls.items():
        url.upload(f"{arguments['adapter_path']}/{name}")
    path = rest.external_weights_upload_finish(started.upload_id).result().tinker_path
    sdk.assert_same(
        sdk.trainer_logprobs(service.create_training_client_from_state(path).result()), expected
    )
    again = weights.download(tinker_path=path, output_dir=str(tmp_path / "again"))
    weights.build_hf_model(
        base_model=bases["qwen3_vl"], adapter_path=again, output_path=str(tmp_path / "model")
    )
    assert_gives(SEEING.from_pretrained(tmp_path / "model"), expected)
