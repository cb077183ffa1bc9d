"""One server for every recipe, on a tiny model, and a way to run a recipe as its own process."""

import importlib.util
import os
import socket

import pytest
import torch

from tests import needs, serving, tiny
from tests.cookbook.recipes import Recipe


def chat_model(folder):
    """It speaks ChatML, and by chance it often ends its turn or makes a guess, which the recipes
    reward.
    """
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens(
        {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    )
    tokenizer.add_tokens(["Guess: 7"])
    model = tiny.model(
        "phi",
        vocab_size=len(tokenizer),
        max_position_embeddings=4096,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.no_grad():
        model.lm_head.weight /= 4
        model.lm_head.bias[tokenizer.convert_tokens_to_ids(["<|im_end|>", "Guess: 7"])] = (
            torch.tensor([3.5, 4.5])
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder.resolve()


@pytest.fixture(scope="package")
def cookbook():
    if importlib.util.find_spec("tinker_cookbook") is None:
        needs.lacking("needs tinker-cookbook: run `make test`")


@pytest.fixture(scope="package")
def server(cookbook, tmp_path_factory):
    with serving.serve(
        chat_model(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("data")
    ) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="package")
def recipe(server, tmp_path_factory):
    """Makes a `Recipe` that can reach nothing but the server."""
    # The cookbook has no switch for its download of a price list, so HTTPS goes to a port that does
    # not listen.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = (
            os.environ | server.environment | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
        )
        environment |= {
            "https_proxy": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "no_proxy": "127.0.0.1",
        }
        yield lambda module, **settings: Recipe(
            module,
            {"model_name": server.model} | settings,
            tmp_path_factory.mktemp("recipe"),
            environment,
        )
