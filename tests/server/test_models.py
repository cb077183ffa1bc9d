"""Full fine-tuning, critics and images, through the SDK."""

import io

import numpy as np
import PIL.Image
import pytest
import tinker
import torch
import transformers

from tests import reference, serving, tiny
from tests.server import sdk
from tinsmith.backends.torch.backend import TorchBackend
from tinsmith.backends.torch.loading import load_model
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError
from tinsmith.store.checkpoints.files import read_checkpoint

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_a_full_fine_tune_trains_samples_and_resumes_beside_a_lora_model(
    service, new_trainer, base
):
    full = new_trainer(rank=0)
    lora = new_trainer()
    untrained = sdk.sampler_logprobs(base)
    sdk.assert_same(sdk.trainer_logprobs(full), untrained)
    sdk.train(full, 2)
    assert sdk.trainer_logprobs(full).sum() > untrained.sum() + 5
    sdk.assert_same(sdk.trainer_logprobs(lora), untrained)
    sdk.assert_same(
        sdk.sampler_logprobs(full.save_weights_and_get_sampling_client().result()),
        sdk.trainer_logprobs(full),
    )

    resumed = service.create_training_client_from_state_with_optimizer(
        full.save_state("full").result().path
    ).result()
    for each in (full, resumed):
        sdk.train(each)
    sdk.assert_same(sdk.trainer_logprobs(resumed), sdk.trainer_logprobs(full))
    with pytest.raises(tinker.RequestFailedError, match="rank 0 trains every weight"):
        new_trainer(rank=0, train_mlp=False)


def test_a_critic_learns_its_returns_and_keeps_them_in_a_checkpoint(service, new_trainer):
    returns = np.linspace(-1, 1, len(sdk.EXAMPLE_TOKENS) - 1)
    data = [
        sdk.datum(returns=returns.astype(np.float32), values=np.zeros(len(returns), np.float32))
    ]
    critic = new_trainer(user_metadata={"role": "critic"})
    for _ in range(40):
        critic.forward_backward(data, "ppo_critic", {"value_clip": 10.0})
        critic.optim_step(tinker.AdamParams(learning_rate=3e-3))
    restored = service.create_training_client_from_state(
        critic.save_state("critic").result().path
    ).result()

    outputs = [
        each.forward([sdk.datum()], "cross_entropy").result().loss_fn_outputs[0]
        for each in (critic, restored)
    ]
    np.testing.assert_allclose(outputs[0]["values"].to_numpy(), returns, atol=0.2)
    sdk.assert_same(outputs[1]["values"].to_numpy(), outputs[0]["values"].to_numpy())
    with pytest.raises(tinker.RequestFailedError, match="needs a value head"):
        new_trainer().forward_backward(data, "ppo_critic").result()


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    return tiny.save_vision_model(tmp_path_factory.mktemp("vision").resolve())


@pytest.fixture(scope="module")
def vision_server(vision_folder, tmp_path_factory):
    config = '{"prefill_tokens": 7}'  # so that an image is split between steps
    with serving.serve(
        vision_folder, tmp_path_factory.mktemp("data"), "--backend-config", config
    ) as running:
        yield running


class Prompt:
    """Text and images, as the SDK sends them and as the model's processor lays them out."""

    def __init__(self, processor, *parts):
        def process(*some):
            text = "".join(part if isinstance(part, str) else "<image>" for part in some)
            images = [PIL.Image.open(io.BytesIO(part)) for part in some if isinstance(part, bytes)]
            return processor(
                text=[text], images=images or None, add_special_tokens=False, return_tensors="pt"
            )

        def chunk(part):
            ids = process(part).input_ids[0].tolist()
            if isinstance(part, str):
                return tinker.types.EncodedTextChunk(tokens=ids)
            return tinker.types.ImageChunk(data=part, format="png", expected_tokens=len(ids))

        self.sent = tinker.ModelInput(chunks=list(map(chunk, parts)))
        self.inputs = process(*parts)
        self.tokens = self.inputs.pop("input_ids")[0].tolist()
        del self.inputs["attention_mask"]
        self.targets = [*self.tokens[1:], 1]
        self.datum = tinker.Datum(
            self.sent, {"target_tokens": self.targets, "weights": [1.0] * len(self.tokens)}
        )

    def logprobs(self, model, following):
        ids = torch.tensor([*self.tokens, *following])
        return (
            model(input_ids=ids[None, :-1], **self.inputs)
            .logits[0]
            .log_softmax(1)
            .gather(1, ids[1:, None])[:, 0]
        )


def saved_state(server, path):
    (manifest,) = (
        file for file in server.data.glob("checkpoints/*/tinsmith.json") if path in file.read_text()
    )
    return read_checkpoint(manifest.parent, optimizer=True)


def test_images_give_the_models_own_logprobs_and_gradients_and_are_never_mixed_up(vision_server):
    processor = transformers.AutoProcessor.from_pretrained(vision_server.model)
    one = tiny.picture(0)
    other = tiny.picture(1)
    square = tiny.picture(2, (40, 40), "JPEG")
    layouts = [
        ("See ", one, " it"),
        ("See ", other, " it"),
        ("See ", one, " and ", square),
        (square, "?"),
        ("See it",),
    ]
    prompts = [Prompt(processor, *parts) for parts in layouts]
    data = [prompt.datum for prompt in prompts]
    with vision_server.connect() as service:
        trainer = service.create_lora_training_client(vision_server.model, rank=4, seed=0).result()
        for params in (
            tinker.AdamParams(learning_rate=1e-2),
            tinker.AdamParams(learning_rate=0, beta1=0),
        ):
            outputs = trainer.forward_backward(data, "cross_entropy").result().loss_fn_outputs
            trainer.optim_step(params)
        state = saved_state(vision_server, trainer.save_state("images").result().path)
        sampler = trainer.save_weights_and_get_sampling_client().result()
        # `transformers` fails on input with an image token that has no image.
        params = tinker.SamplingParams(
            max_tokens=3, top_k=20, seed=0, stop=[processor.image_token_id]
        )
        pending = [
            sampler.sample(prompt.sent, 1, params, include_prompt_logprobs=True)
            for prompt in prompts
        ]
        replies = [each.result() for each in pending]

    assert not any("vision" in name for name in state.weights.modules)
    plain = transformers.AutoModelForImageTextToText.from_pretrained(vision_server.model)
    plain = reference.with_adapter(plain, state.weights)
    for prompt, output, reply in zip(prompts, outputs, replies, strict=True):
        expected = prompt.logprobs(plain, [1])
        np.testing.assert_allclose(
            output["logprobs"].to_numpy(), expected.detach(), rtol=0, atol=1e-4
        )
        (-expected.sum()).backward()
        (sample,) = reply.sequences
        expected = prompt.logprobs(plain, sample.tokens).detach()
        np.testing.assert_allclose(
            [*reply.prompt_logprobs[1:], *sample.logprobs], expected, rtol=0, atol=1e-4
        )
    for name, parameter in reference.lora_parameters(plain).items():
        scale = parameter.grad.abs().max().item()
        np.testing.assert_allclose(
            state.optimizer.exp_avg[name], parameter.grad, rtol=0, atol=1e-4 * scale
        )
    assert (
        np.abs(outputs[0]["logprobs"].to_numpy() - outputs[1]["logprobs"].to_numpy()).max() > 1e-2
    )


@pytest.mark.parametrize(
    ("data", "expected_tokens", "message"),
    [
        (tiny.picture(0), 3, r"image 0: it takes \d+ tokens, but its expected_tokens is 3"),
        (tiny.picture(0, kind="BMP"), None, "neither a PNG nor a JPEG"),
        (tiny.picture(0)[:200], None, "cannot be decoded"),
    ],
    ids=["count", "format", "cut"],
)
def test_a_bad_image_is_refused(vision_server, data, expected_tokens, message):
    chunk = tinker.types.ImageChunk(data=data, format="png", expected_tokens=expected_tokens)
    with vision_server.connect() as service:
        sampler = service.create_sampling_client(base_model=vision_server.model).result()
        with pytest.raises(tinker.RequestFailedError, match=message):
            sampler.sample(
                tinker.ModelInput(chunks=[chunk]), 1, tinker.SamplingParams(max_tokens=1)
            ).result()


def test_the_language_model_alone_has_the_same_layers_and_refuses_images(vision_folder):
    whole, alone = (
        load_model(str(vision_folder), "cpu", language_model_only=only) for only in (False, True)
    )
    assert alone.targets == whole.targets
    with pytest.raises(
        UserError,
        match="takes no images, because the server was started with --language-model-only",
    ):
        TorchBackend(alone, TorchSettings()).image_tokens(tiny.picture(0))


@pytest.mark.real_model
def test_smolvlm_sees_an_image_in_sampling_and_training(tmp_path):
    folder = tmp_path / "model"
    file = io.BytesIO()
    plain = reference.pretrained(SMOLVLM, transformers.AutoModelForImageTextToText)
    processor = transformers.AutoProcessor.from_pretrained(
        SMOLVLM, do_image_splitting=False
    )  # 1 tile and not 17
    for part in (plain, processor):
        part.save_pretrained(folder)
    PIL.Image.new("RGB", (64, 64), "red").save(file, "PNG")
    question = "What colour is this?<end_of_utterance>\nAssistant:"
    prompt = Prompt(processor, "<|im_start|>User:", file.getvalue(), question)

    with serving.serve(folder, tmp_path / "data") as server, server.connect() as service:
        trainer = service.create_lora_training_client(server.model, rank=4).result()
        sampler = service.create_sampling_client(base_model=server.model).result()
        (sample,) = (
            sampler.sample(prompt.sent, 1, tinker.SamplingParams(max_tokens=8, temperature=0))
            .result()
            .sequences
        )
        (before,) = (
            trainer.forward_backward([prompt.datum], "cross_entropy").result().loss_fn_outputs
        )
        trainer.optim_step(tinker.AdamParams(learning_rate=1e-4))
        (after,) = trainer.forward([prompt.datum], "cross_entropy").result().loss_fn_outputs

    assert "red" in processor.decode(sample.tokens).lower()
    with torch.no_grad():
        expected = prompt.logprobs(plain, sample.tokens)
    ours = [*before["logprobs"].to_numpy()[:-1], *sample.logprobs]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=5e-4)
    assert after["logprobs"].to_numpy().sum() > before["logprobs"].to_numpy().sum()
