"""A checkpoint's folder keeps every kind of state, shows damage, and loads in PEFT."""

import json
import shutil
import tracemalloc

import numpy as np
import peft
import pytest

from tests import tiny
from tests.store import lora_reference
from tinsmith.core.weights import ModelSpec, ModelState, OptimizerState, Weights
from tinsmith.formats import checksums
from tinsmith.formats.checksums import DamagedError
from tinsmith.store.checkpoints import copying
from tinsmith.store.checkpoints.files import read_checkpoint, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")

LINEAR = {"layer.lora_A.weight": (2, 5), "layer.lora_B.weight": (7, 2)}
VALUE = {"value_head.weight": (1, 5), "value_head.bias": (1,)}
FULL = {"model.norm.weight": (5,), "model.experts.down_proj": (3, 5, 4), "model.scale": ()}


def stacks(*leaves):
    shapes = {"A": (3, 2, 5), "B": (3, 7, 2)}
    return {
        f"mlp.experts.{leaf}.lora_{side}.weight": shapes[side] for leaf in leaves for side in shapes
    }


def inside(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def random_state(spec, shapes):
    rng = np.random.default_rng(0)

    def random_tensors():
        # They are transposed, so that the writer has to make them contiguous.
        return {name: rng.random(shape[::-1], np.float32).T for name, shape in shapes.items()}

    weights = Weights(spec, random_tensors(), text_names=True)
    optimizer = OptimizerState(3, random_tensors(), random_tensors())
    return ModelState(weights, optimizer, gradient=random_tensors())


def parts(state):
    return (
        state.weights.tensors,
        state.optimizer.exp_avg,
        state.optimizer.exp_avg_sq,
        state.gradient,
    )


IN_VISION_MODEL = "model.language_model."


@pytest.mark.parametrize(
    ("spec", "shapes", "text_names"),
    [
        (ModelSpec(2), LINEAR, False),
        (ModelSpec(2, modules=("layer",)), LINEAR, False),
        (ModelSpec(2, value_head=True), LINEAR | VALUE, False),
        (ModelSpec(2), LINEAR | stacks("gate_up_proj", "down_proj"), False),
        (ModelSpec(2), stacks("up_proj", "down_proj"), False),
        (ModelSpec(2), stacks("gate_up_proj"), False),
        (ModelSpec(2), inside(IN_VISION_MODEL, LINEAR | stacks("gate_up_proj", "down_proj")), True),
        (ModelSpec(2, value_head=True), inside(IN_VISION_MODEL, LINEAR) | LINEAR | VALUE, True),
        (ModelSpec(2), inside(IN_VISION_MODEL, LINEAR) | inside("model.", LINEAR), False),
        (ModelSpec(0), inside(IN_VISION_MODEL, FULL), False),
        (ModelSpec(0), FULL, False),
        (ModelSpec(0, value_head=True), FULL | VALUE, False),
    ],
)
def test_every_kind_of_state_is_written_in_the_newest_format_and_comes_back(
    tmp_path, spec, shapes, text_names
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
    manifest = json.loads((tmp_path / "saved" / "tinsmith.json").read_text())
    assert (manifest["format_version"], manifest["text_names"]) == (4, text_names)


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
def test_peft_loads_the_folder_and_adapts_the_same_layers(tmp_path, family, part):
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


@pytest.mark.parametrize("rank", [0, 2])
def test_any_changed_byte_of_a_checkpoints_tensors_is_noticed(tmp_path, rank):
    write_checkpoint(
        tmp_path / "saved", "base", random_state(ModelSpec(rank, value_head=True), LINEAR | VALUE)
    )
    for file in (tmp_path / "saved").glob("*.safetensors"):
        original = file.read_bytes()
        for position in np.linspace(0, len(original) - 1, 40, dtype=int):
            # The embedded checksum does not cover its own digits, and the manifest's copy counts.
            before_digits = original[:position].rstrip(b"0123456789abcdef")
            if before_digits.endswith(f'{checksums.KEY}":"'.encode()):
                continue
            damaged = bytearray(original)
            damaged[position] ^= 1
            file.write_bytes(damaged)
            with pytest.raises(DamagedError, match=f"{file.name} (is damaged|cannot be read)"):
                read_checkpoint(tmp_path / "saved", optimizer=True)
        file.write_bytes(original)
    assert read_checkpoint(tmp_path / "saved", optimizer=True).optimizer.steps == 3


def test_an_intact_file_of_another_checkpoint_is_noticed_and_spoils_only_what_reads_it(tmp_path):
    write_checkpoint(tmp_path / "saved", "base", random_state(ModelSpec(2), LINEAR))
    write_checkpoint(tmp_path / "other", "base", random_state(ModelSpec(2), VALUE | LINEAR))
    shutil.copy(tmp_path / "other" / "optimizer.safetensors", tmp_path / "saved")
    with pytest.raises(DamagedError, match=r"optimizer\.safetensors is damaged"):
        read_checkpoint(tmp_path / "saved", optimizer=True)
    copying.duplicate(tmp_path / "saved", tmp_path / "weights", None, optimizer=False)
    for name in ("saved", "weights"):
        assert read_checkpoint(tmp_path / name, optimizer=False).weights.modules == {"layer"}
