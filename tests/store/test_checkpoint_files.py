"""Checkpoint folders: what they keep, and what PEFT makes of them."""

import json
import tracemalloc

import numpy as np
import peft
import pytest

from tests import tiny
from tests.store import lora_reference
from tinsmith.core.weights import ModelSpec, ModelState, OptimizerState, Weights
from tinsmith.store.checkpoints.files import read_checkpoint, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")

LINEAR = {"layer.lora_A.weight": (2, 5), "layer.lora_B.weight": (7, 2)}
VALUE = {"value_head.weight": (1, 5), "value_head.bias": (1,)}
WHOLE = {"model.norm.weight": (5,), "model.experts.down_proj": (3, 5, 4), "model.scale": ()}


def stacks(*leaves):
    shapes = {"A": (3, 2, 5), "B": (3, 7, 2)}
    return {
        f"mlp.experts.{leaf}.lora_{side}.weight": shapes[side] for leaf in leaves for side in shapes
    }


def inside(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def random_state(spec, shapes):
    rng = np.random.default_rng(0)
    parts = [
        {name: rng.random(shape[::-1], np.float32).T for name, shape in shapes.items()}
        for _ in range(4)
    ]
    return ModelState(
        Weights(spec, parts[0], text_names=True), OptimizerState(3, parts[1], parts[2]), parts[3]
    )


def parts(state):
    return (
        state.weights.tensors,
        state.optimizer.exp_avg,
        state.optimizer.exp_avg_sq,
        state.gradient,
    )


@pytest.mark.parametrize(
    ("spec", "shapes", "version"),
    [
        (ModelSpec(2), LINEAR, 1),
        (ModelSpec(2, modules=("layer",)), LINEAR, 2),
        (ModelSpec(2, value_head=True), LINEAR | VALUE, 2),
        (ModelSpec(2), LINEAR | stacks("gate_up_proj", "down_proj"), 2),
        (ModelSpec(2), stacks("up_proj", "down_proj"), 2),
        (ModelSpec(2), stacks("gate_up_proj"), 2),
        (
            ModelSpec(2),
            inside("model.language_model.", LINEAR | stacks("gate_up_proj", "down_proj")),
            3,
        ),
        (
            ModelSpec(2, value_head=True),
            inside("model.language_model.", LINEAR) | LINEAR | VALUE,
            3,
        ),
        (ModelSpec(2), inside("model.language_model.", LINEAR) | inside("model.", LINEAR), 1),
        (ModelSpec(0), inside("model.language_model.", WHOLE), 2),
        (ModelSpec(0), WHOLE, 2),
        (ModelSpec(0, value_head=True), WHOLE | VALUE, 2),
    ],
)
def test_every_kind_of_state_comes_back_under_the_oldest_version_that_describes_it(
    tmp_path, spec, shapes, version
):
    state = random_state(spec, shapes)
    write_checkpoint(tmp_path / "saved", "base", state)
    loaded = read_checkpoint(tmp_path / "saved", optimizer=True)
    np.testing.assert_equal(parts(loaded), parts(state))
    assert {name: array.shape for name, array in loaded.weights.tensors.items()} == shapes
    assert all(
        array.flags.c_contiguous and array.flags.writeable
        for array in loaded.weights.tensors.values()
    )
    assert (loaded.weights.spec, loaded.optimizer.steps) == (spec, 3)
    assert (
        json.loads((tmp_path / "saved" / "tinsmith.json").read_text())["format_version"] == version
    )


@pytest.mark.filterwarnings("error:.*(missing adapter keys|no parameter was matched)")
@pytest.mark.parametrize(
    ("family", "part"),
    [
        *[(family, "") for family in ("llama", "qwen3_moe", "deepseek_v3", "gpt_oss")],
        ("llama", "layers.1.mlp.up_proj"),
        ("deepseek_v3", "shared_experts"),
        ("deepseek_v3", ".experts."),
        ("qwen3_moe", "layers.0.mlp.experts.gate_up_proj"),
        ("qwen3_moe", "down_proj"),
    ],
)
def test_peft_loads_the_folder_and_adapts_just_what_we_do(tmp_path, family, part):
    tensors = lora_reference.random_factors(tiny.model(family), 3, lambda name: part in name)
    value = {name: np.ones(shape, np.float32) for name, shape in VALUE.items()}
    weights = Weights(ModelSpec(3, value_head=True), tensors | value)
    write_checkpoint(tmp_path / "saved", "base", ModelState(weights))
    adapted = peft.PeftModel.from_pretrained(tiny.model(family), tmp_path / "saved")
    expected = lora_reference.logprobs(lora_reference.merged(tiny.model(family), weights))
    np.testing.assert_allclose(lora_reference.logprobs(adapted), expected, rtol=0, atol=1e-4)
    assert sum("lora_" in name for name, _ in adapted.named_parameters()) == len(tensors)


def test_a_state_is_not_copied_to_be_written_or_read(tmp_path):
    shapes = {
        name.replace("mlp", str(layer)): (8, 64, 64)
        for layer in range(16)
        for name in stacks("down_proj")
    }
    state = random_state(ModelSpec(64), shapes)
    size = sum(array.nbytes for part in parts(state) for array in part.values())
    tracemalloc.start()
    try:
        write_checkpoint(tmp_path / "saved", "base", state)
        writing = tracemalloc.get_traced_memory()[1]
        read_checkpoint(tmp_path / "saved", optimizer=True)
        reading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert writing < 0.1 * size
    assert size < reading < 1.1 * size
