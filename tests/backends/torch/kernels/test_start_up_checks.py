"""A fault planted in any fast part is caught at start-up in bf16, and that part is left out."""

import importlib

import numpy as np
import pytest
import torch

from tests import tiny
from tests.backends.torch import torch_helpers
from tinsmith.backends.torch.attention.interface import AttentionShape
from tinsmith.backends.torch.inference import cuda_graphs, kv_cache
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.self_check.kernels import KernelChecks, ModelShapes
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleRequest, SamplingParams

pytestmark = pytest.mark.gpu


def why_not(kernel):
    checks = KernelChecks("model")
    checks._shapes = ModelShapes(
        torch.device("cuda", 0), torch.bfloat16, 64, 700, [AttentionShape(2, 1, 64, 64, 9, True)]
    )
    return checks.why_not(kernel)


class Faulty:
    """Launches a kernel with one argument changed."""

    def __init__(self, kernel, name, change):
        self._kernel = kernel
        self._index = kernel.arg_names.index(name)
        self._change = change

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            args = list(args)
            args[self._index] = self._change(args[self._index])
            self._kernel[grid](*args, **kwargs)

        return launch


def last_key_dropped(tiles):
    return tiles - torch.tensor([0, 0, 0, 0, 1], device=tiles.device)


@pytest.mark.parametrize(
    ("module", "kernel", "argument", "change"),
    [
        ("elementwise", "_rms_norm", "offset", lambda offset: offset + 0.05),
        ("elementwise", "_rope", "direction", abs),
        ("elementwise", "_swiglu", "grad_ptr", lambda grad: None if grad is None else 1.05 * grad),
        (
            "grouped_matmul",
            "_matmul",
            "scales_ptr",
            lambda scales: None if scales is None else scales.roll(1),
        ),
        ("grouped_matmul", "_add_outer", "bounds_ptr", lambda bounds: (bounds - 1).clamp(min=0)),
        ("tree_attention", "_forward", "window", lambda window: window + 1),
        ("tree_attention", "_backward_q", "scale", lambda scale: 1.03 * scale),
        ("tree_attention", "_backward_kv", "subtree_end_ptr", lambda ends: ends - 1),
        ("paged_attention", "_attend", "tiles_ptr", last_key_dropped),
        ("paged_attention", "_attend", "window", lambda window: window - 1),
        ("paged_attention", "_merge", "sinks_ptr", lambda _: None),
        ("sampling", "_sample", "top_k_ptr", torch.zeros_like),
        ("sampling", "_sample", "temperature_ptr", lambda temperature: 1.5 * temperature),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_kernel_is_left_out_with_one_line_in_the_log(
    module, kernel, argument, change, monkeypatch, caplog, limit_splits
):
    limit_splits(2)
    kernels = importlib.import_module(f"tinsmith.backends.torch.kernels.{module}")
    monkeypatch.setattr(kernels, kernel, Faulty(getattr(kernels, kernel), argument, change))
    assert "differ" in why_not(module)
    (line,) = caplog.messages
    assert f"SLOWER plain implementation, because the {module} kernel failed" in line


@pytest.mark.parametrize(
    "kernel", ["elementwise", "grouped_matmul", "tree_attention", "paged_attention", "sampling"]
)
def test_a_sound_kernel_passes(kernel):
    assert why_not(kernel) is None


def bfloat16_model():
    model = tiny.model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    return wrap_model(model.to("cuda", torch.bfloat16), "llama")


def never_captured_again(monkeypatch):
    monkeypatch.setattr(
        kv_cache.PagedKVCache, "_on_move", property(lambda _: int, lambda *_: None), raising=False
    )


def inputs_never_renewed(monkeypatch):
    upload = cuda_graphs.ArrayBundle.upload
    monkeypatch.setattr(
        cuda_graphs.ArrayBundle, "upload", lambda self, device, into=None: upload(self, device)
    )


@pytest.mark.usefixtures("unchecked_kernels")
@pytest.mark.parametrize(
    ("plant", "insists"), [(never_captured_again, False), (inputs_never_renewed, True)]
)
def test_faulty_graphs_are_left_out_or_refused_if_they_are_insisted_on(
    plant, insists, monkeypatch, caplog
):
    plant(monkeypatch)
    monkeypatch.setattr("tinsmith.backends.torch.self_check.cuda_graphs._PROMPT_TOKENS", 5)
    if insists:
        message = "cuda_graphs does not apply to llama, because its graphs failed.*differ"
        with pytest.raises(UserError, match=message):
            torch_helpers.sampler(bfloat16_model(), cuda_graphs=True)
    else:
        assert torch_helpers.sampler(bfloat16_model()).paged.graphs is None
    assert "WITHOUT CUDA GRAPHS" in caplog.text
    assert "differ" in caplog.text


def test_with_no_triton_everything_runs_on_the_plain_implementations(monkeypatch, caplog):
    for module in (
        "elementwise",
        "grouped_matmul",
        "tree_attention",
        "paged_attention",
        "sampling",
    ):
        monkeypatch.setitem(
            importlib.sys.modules, f"tinsmith.backends.torch.kernels.{module}", None
        )
        monkeypatch.delattr(f"tinsmith.backends.torch.kernels.{module}", raising=False)
    rng = np.random.default_rng(0)
    results = []
    data = tiny.supervised(rng, tiny.forest(rng, 4))
    request = SampleRequest(np.arange(30), SamplingParams(4, seed=0), 2)
    for device in ("cuda", "cpu"):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        model = torch_helpers.base("gpt_oss", device)
        weights = torch_helpers.random_weights(model)
        (result,) = torch_helpers.sample_all(torch_helpers.sampler(model), (weights, request))
        results.append(
            torch_helpers.pass_and_gradient(model, weights, data)[1]
            | {"sampled": result.samples[0].logprobs}
        )
    torch_helpers.assert_same_tensors(*results, 1e-4)
    assert caplog.text.count("SLOWER") == 5
    with pytest.raises(
        UserError, match=r"flex_attention does not apply.*tree_attention kernel failed"
    ):
        torch_helpers.backend(torch_helpers.base("gpt_oss", "cuda"), flex_attention=True)
