"""What `tinsmith export` writes gives the same log-probabilities as a real server does."""

import contextlib
import http.server
import json
import logging
import os
import re
import shutil
import socket
import sys
import threading
import tracemalloc

import numpy as np
import peft
import pyrage
import pytest
import tinker
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests import reference, serving, tiny
from tests.server import sdk
from tinsmith import cli, train
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.remote.download import RemoteCheckpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(tie_word_embeddings|embedding layers|fan_in_fan_out|experimental)"
)

FAMILIES = [
    "llama",
    "gpt2",
    "qwen3_moe",
    "deepseek_v3",
    "gpt_oss",
    "gemma3",
    "qwen3_5",
    "vision",
    "qwen3_5_vision",
]
ANY_PATH = "tinker://run/weights/name"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family).resolve() for family in FAMILIES}
    for family, folder in folders.items():
        if family == "vision":
            tiny.save_vision_model(folder)
        elif family == "qwen3_5_vision":  # It is deep enough for PEFT to shorten the targets.
            tiny.save_grid_vision_model("qwen3_5", folder, num_hidden_layers=4, layer_types=None)
        else:
            tiny.model(family).save_pretrained(folder)
            tiny.tokenizer().save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def server(bases, tmp_path_factory):
    first, *others = bases.values()
    flags = [word for folder in others for word in ("--base-model", folder)]
    with serving.serve(first, tmp_path_factory.mktemp("data"), *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def trained(server, bases):
    """Yields a function that trains a model, and returns its checkpoint and log-probabilities."""

    def trained(family="llama", learning_rate=1e-3, **options):
        trainer = service.create_lora_training_client(
            str(bases[family]), **{"rank": 4, "seed": 0} | options
        ).result()
        before = sdk.trainer_logprobs(trainer)
        sdk.train(trainer, 3, learning_rate=learning_rate)
        after = sdk.trainer_logprobs(trainer)
        assert np.abs(after - before).max() > 100 * learning_rate
        return trainer.save_state("best one #1").result().path, after

    with server.connect() as service:
        yield trained


@pytest.fixture(scope="module")
def checkpoint(trained):
    return trained()[0]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "exports" / "out"


@pytest.fixture
def export(server, monkeypatch, out):
    """Returns a function that runs the command, and returns its exit status or error message."""

    def export(path, *flags, folder=out):
        monkeypatch.setattr(
            sys, "argv", ["tinsmith", "export", path, str(folder), *map(str, flags)]
        )
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code

    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    return export


def load(folder, family="llama"):
    auto = (
        transformers.AutoModelForImageTextToText
        if "vision" in family
        else transformers.AutoModelForCausalLM
    )
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_logprobs(model, expected):
    actual = reference.continuation_logprobs(model, sdk.EXAMPLE_TOKENS[:1], sdk.EXAMPLE_TOKENS[1:])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def assert_refused(outcome, message, out):
    assert re.fullmatch(f"error: .*{message}.*", str(outcome)), outcome
    assert not out.parent.exists() or not list(out.parent.iterdir())


@contextlib.contextmanager
def fake_server(reply):
    """Yields the URL of an HTTP server that sends the chunks of bytes in `reply(route)`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.writelines(reply(self.path))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{other.server_port}"
        finally:
            other.shutdown()


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_and_its_merged_model_give_the_servers_logprobs(
    family, trained, export, bases, out, capsys
):
    path, expected = trained(family)
    assert export(path) == 0
    beside_weights = set(os.listdir(bases[family])) - {"config.json", "model.safetensors"}
    adapters_own = {"adapter_config.json", "adapter_model.safetensors", "README.md"}
    assert set(os.listdir(out)) == beside_weights | adapters_own
    assert_logprobs(peft.PeftModel.from_pretrained(load(bases[family], family), out), expected)

    assert export(path, "--merge", folder=out.with_name("merged")) == 0
    (largest,) = re.findall(r"(\S+) at most", capsys.readouterr().out)
    assert float(largest) < 1e-4
    merged = load(out.with_name("merged"), family)
    base = load(bases[family], family)
    assert_logprobs(merged, expected)
    assert torch.equal(merged.get_input_embeddings().weight, base.get_input_embeddings().weight)
    assert set(os.listdir(out.with_name("merged"))) == {*os.listdir(bases[family]), "README.md"}


def test_a_vision_models_adapter_is_never_half_applied_to_its_text_model(
    trained, export, bases, out
):
    assert export(trained("qwen3_5_vision")[0]) == 0
    with pytest.raises(ValueError, match="Target module ModuleList"):
        peft.AutoPeftModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize("family", FAMILIES)
def test_full_fine_tuning_gives_a_full_model_unasked(family, trained, export, bases, out):
    path, expected = trained(family, rank=0)
    assert export(path) == 0
    assert_logprobs(load(out, family), expected)
    assert load(out, family).num_parameters() == load(bases[family], family).num_parameters()


def test_a_merged_model_stays_tied_if_its_head_was_not_adapted(trained, export, out):
    path, expected = trained(train_unembed=False)
    assert export(path, "--merge") == 0
    merged = load(out)
    assert_logprobs(merged, expected)
    assert merged.lm_head.weight is merged.model.embed_tokens.weight


def test_a_merged_vision_model_has_its_tower_and_its_processor(trained, export, bases, out):
    assert export(trained("vision")[0], "--merge") == 0
    towers = (
        load(folder, "vision").model.vision_model.state_dict() for folder in (out, bases["vision"])
    )
    torch.testing.assert_close(*towers, rtol=0, atol=0)
    processor = transformers.AutoProcessor.from_pretrained(out)
    assert (processor.image_seq_len, processor.tokenizer.tokenize("a...")) == (4, ["a", "..."])


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_a_critic_keeps_its_value_head(trained, export, out, flags):
    assert export(trained(user_metadata={"role": "critic"})[0], *flags) == 0
    head = load_file(out / "value_head.safetensors")
    assert {name: array.shape for name, array in head.items()} == {
        "value_head.weight": (1, 64),
        "value_head.bias": (1,),
    }


def test_a_smaller_dtype_says_how_much_of_the_update_it_lost(
    trained, export, out, bases, tmp_path, caplog, capsys
):
    base = load(bases["llama"]).bfloat16()
    base.save_pretrained(tmp_path / "base")
    path, _ = trained(learning_rate=1e-4, train_unembed=False)
    assert (
        export(path, "--merge", "--base-model", tmp_path / "base", folder=tmp_path / "exact") == 0
    )
    with caplog.at_level(logging.WARNING):
        assert (
            export(path, "--merge", "--base-model", tmp_path / "base", "--dtype", "bfloat16") == 0
        )
    start, exact, rounded = (
        torch.nn.utils.parameters_to_vector(each.parameters()).detach()
        for each in (base, load(tmp_path / "exact"), load(out))
    )
    assert (exact.dtype, rounded.dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(rounded, exact.bfloat16())
    (reported,) = re.findall(r"an error of (\d+)%", capsys.readouterr().out)
    assert int(reported) == round(100 * float((exact - rounded).norm() / (exact - start).norm()))
    assert "has no tokenizer" in caplog.text


def test_generation_settings_are_kept_as_they_were(checkpoint, export, out, bases, tmp_path):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    # `transformers` loads these settings, but refuses to save them.
    settings = {"temperature": 0.5, "do_sample": False}
    (base / "generation_config.json").write_text(json.dumps(settings))
    assert export(checkpoint, "--merge", "--base-model", base) == 0
    assert json.loads((out / "generation_config.json").read_text()) == settings


@pytest.fixture
def run(bases, tmp_path):
    """Returns a function that runs and saves two steps of SFT, and returns the run's folder."""

    def run(**keys):
        row = {
            "input_ids": sdk.EXAMPLE_TOKENS,
            "loss_mask": [0] + [1] * (len(sdk.EXAMPLE_TOKENS) - 1),
        }
        config = {
            "model": str(bases["llama"]),
            "method": "sft",
            "steps": 2,
            "batch_size": 1,
            "lora": {"rank": 4},
            "data": {"train": [row]},
            "optimizer": {"learning_rate": 1e-2},
            "checkpoints": {"interval": 1},
        }
        train(config | keys, run_dir=str(tmp_path / "run"), progress=False)
        return tmp_path / "run"

    return run


def test_a_run_is_exported_with_no_server(run, export, bases, out, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("TINKER_BASE_URL")
    folder = run()
    first, last = steps = sorted(folder.glob("checkpoints/*"))
    adapted = (
        peft.PeftModel.from_pretrained(load(bases["llama"]), each / "policy") for each in steps
    )
    early, late = (
        reference.continuation_logprobs(each, sdk.EXAMPLE_TOKENS[:1], sdk.EXAMPLE_TOKENS[1:])
        for each in adapted
    )
    assert np.abs(np.subtract(early, late)).max() > 0.01
    assert_refused(
        export(str(folder / "checkpoints")), "has no tinsmith.json. Give a run's folder", out
    )
    assert_refused(export(f"{folder}s"), "there is no folder .*runs'.*Give a run's folder", out)
    assert export(str(folder), "--merge") == 0
    assert "newest checkpoint, step-000002" in caplog.text
    assert_logprobs(load(out), late)
    assert export(str(first), folder=tmp_path / "first") == 0
    assert_logprobs(peft.PeftModel.from_pretrained(load(bases["llama"]), tmp_path / "first"), early)
    assert not (tmp_path / "first" / "optimizer.safetensors").exists()
    assert (last / "policy" / "adapter_model.safetensors").exists()


def test_a_run_on_a_server_is_fetched_from_the_one_that_the_user_names(
    run, server, export, out, monkeypatch
):
    folder = run(server=server.url)
    path = json.loads(max(folder.glob("checkpoints/*/policy/tinker.json")).read_text())["path"]
    with server.connect() as service:
        expected = sdk.trainer_logprobs(service.create_training_client_from_state(path).result())
    with monkeypatch.context() as patch:
        patch.delenv("TINKER_BASE_URL")
        assert_refused(export(str(folder)), "is on a server, and TINKER_BASE_URL is not set", out)
    assert export(str(folder), "--merge") == 0
    assert_logprobs(load(out), expected)


@pytest.mark.real_model
def test_a_model_from_the_hub_is_merged_with_its_tokenizer(export, out, tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference.pretrained(name)  # This skips the test if the model is not available.
    with serving.serve(name, tmp_path / "data") as server, server.connect() as service:
        trainer = service.create_lora_training_client(name, seed=0).result()
        sdk.train(trainer, 2, learning_rate=1e-4)
        expected = sdk.trainer_logprobs(trainer)
        monkeypatch.setenv("TINKER_BASE_URL", server.url)
        assert export(trainer.save_weights_for_sampler("moved").result().path, "--merge") == 0
    actual = reference.continuation_logprobs(
        load(out), sdk.EXAMPLE_TOKENS[:1], sdk.EXAMPLE_TOKENS[1:]
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-4)
    chat = [{"role": "user", "content": "Name a metal."}]
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(each).apply_chat_template(chat)
        for each in (out, name)
    )
    assert ours["input_ids"] == theirs["input_ids"]


def test_the_command_leaves_the_server_as_it_was_and_says_what_vllm_can_load(
    checkpoint, server, export, out, capsys
):
    def records():
        rest = tinker.RestClient(base_url=server.url)
        lists = rest.list_training_runs().result(), rest.list_user_checkpoints().result()
        return [each.cursor.total_count for each in lists], rest.list_sessions().result().sessions

    before = records()
    assert export(checkpoint) == 0
    where, remark = capsys.readouterr().out.splitlines()
    assert where == f"The PEFT adapter is in {out}"
    assert re.match("It adapts the output head, which vLLM .* export it with `--merge`", remark)
    card = (out / "README.md").read_text()
    assert remark in card
    assert "| `steps` | `3` |" in card
    assert not re.search("127.0.0.1|tinker://|tml-", card)
    assert records() == before


def test_bad_arguments_get_one_line_and_leave_nothing(
    checkpoint, trained, export, out, bases, tmp_path
):
    tiny.model(intermediate_size=32).save_pretrained(tmp_path / "narrow")
    for arguments, message in [
        (["best"], "is not tinker://"),
        ([checkpoint + "?"], "does not exist"),
        ([checkpoint, "--dtype", "bfloat16"], "--dtype needs --merge"),
        ([checkpoint, "--base-model", bases["gpt2"]], "a base model with other weights"),
        ([checkpoint, "--merge-into", "original"], "--merge-into needs --merge"),
        ([checkpoint, "--merge", "--merge-into", "original"], "whose base was quantised"),
        ([checkpoint, "--public"], "--public needs --push"),
        ([checkpoint, "--merge", "--base-model", tmp_path / "gone"], "not a folder.*--base-model"),
        ([checkpoint, "--merge", "--base-model", bases["gpt2"]], "not made for.*no layer"),
        ([checkpoint, "--merge", "--base-model", tmp_path / "narrow"], "not made for.*has shape"),
        ([trained(rank=0)[0], "--base-model", bases["gemma3"]], "not made for.*only one of them"),
    ]:
        assert_refused(export(*arguments), message, out)


def test_an_encrypted_checkpoint_is_refused(checkpoint, server, export, out):
    with server.connect() as service:
        trainer = service.create_training_client_from_state(checkpoint).result()
        keys = [str(pyrage.x25519.Identity.generate().to_public())]
        path = trainer.save_weights_external("sealed", age_encryption_recipients=keys).result().path
    assert_refused(export(path), "is encrypted", out)


def test_the_folder_is_checked_before_the_server_is_asked(export, tmp_path, monkeypatch):
    (tmp_path / "mine").write_text("kept")
    assert "already exists" in export(ANY_PATH, folder=tmp_path)
    assert "cannot write" in export(ANY_PATH, folder=tmp_path / "mine" / "inside")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "Name a new folder inside it" in export(ANY_PATH, folder=".")


def test_a_missing_or_wrong_server_is_an_error(checkpoint, export, out, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "wrong")
    assert_refused(export(checkpoint), "tml-", out)
    with (
        socket.socket() as closed,
        fake_server(lambda _: [b"HTTP/1.0 200 OK\r\n\r\n<html>"]) as other,
    ):
        closed.bind(("127.0.0.1", 0))
        for url, message in [
            ("", "TINKER_BASE_URL is not set"),
            (other.removeprefix("http://"), "http://"),
            (f"http://127.0.0.1:{closed.getsockname()[1]}", "Connection refused"),
            (other, "does not answer as a Tinker server"),
        ]:
            monkeypatch.setenv("TINKER_BASE_URL", url)
            assert_refused(export(checkpoint), message, out)


def one_file(url, name, length, chunks):
    """Returns the `reply` of a server whose every checkpoint has just this file."""

    def reply(route):
        if route == "/file":
            return [b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % length, *chunks]
        return [b"HTTP/1.0 200 OK\r\n\r\n", json.dumps({"urls": {name: f"{url()}/file"}}).encode()]

    return reply


def test_a_download_that_is_cut_short_leaves_nothing(export, out, monkeypatch):
    with fake_server(one_file(lambda: url, "tinsmith.json", 100, [b"{"])) as url:
        monkeypatch.setenv("TINKER_BASE_URL", url)
        assert_refused(export(ANY_PATH), "cannot download.*received 1 bytes, expected 100", out)


def test_a_download_is_never_whole_in_memory(tmp_path):
    with fake_server(one_file(lambda: url, "large", 2**26, [bytes(2**20)] * 64)) as url:
        remote = RemoteCheckpoint(url, "tml-test", CheckpointPath.parse(ANY_PATH))
        tracemalloc.start()
        try:
            remote.fetch("large", tmp_path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (tmp_path / "large").stat().st_size == 2**26 > 16 * peak


def in_the_form_of_transformers_4(base, **changes):
    """Rewrites a model's config as most models on the Hub have it, and returns it."""
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    scaling = {"rope_type": "linear", "factor": 2.0}
    config |= {
        "rope_theta": 500000.0,
        "rope_scaling": scaling,
        "torch_dtype": "bfloat16",
        "own_key": [1],
    } | changes
    (base / "config.json").write_text(json.dumps(config))
    return config


@pytest.mark.parametrize(
    ("lora", "changed"),
    [
        ({"rank": 4}, {}),
        ({"rank": 0}, {}),
        ({"rank": 4, "train_unembed": True}, {"tie_word_embeddings": False}),
    ],
)
def test_a_full_model_has_its_bases_own_files_but_for_what_training_changed(
    run, export, bases, out, tmp_path, lora, changed
):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    config = in_the_form_of_transformers_4(base)
    assert export(str(run(model=str(base), lora=lora)), "--merge") == 0
    assert (
        json.loads((out / "config.json").read_text())
        == config | {"torch_dtype": "float32"} | changed
    )
    for name in set(os.listdir(base)) - {"config.json", "model.safetensors"}:
        assert (out / name).read_bytes() == (base / name).read_bytes()


def test_a_full_model_keeps_the_tensors_that_transformers_does_not_load(
    checkpoint, export, bases, out, tmp_path
):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    extra = {"mtp.fc.weight": np.arange(6, dtype=np.float32)}
    save_file(
        load_file(base / "model.safetensors") | extra, base / "model.safetensors", {"format": "pt"}
    )
    assert export(checkpoint, "--merge", "--base-model", base) == 0
    shard = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"][
        "mtp.fc.weight"
    ]
    np.testing.assert_array_equal(load_file(out / shard)["mtp.fc.weight"], extra["mtp.fc.weight"])
    _, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"]
