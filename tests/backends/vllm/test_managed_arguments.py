"""The settings, command line and environment of managed servers."""

import pytest

from tinsmith.backends.vllm.managed.engine_args import devices_per_replica, serve_arguments
from tinsmith.backends.vllm.managed.launch_config import LaunchConfig, SupervisionTimeouts
from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.errors import UserError


def command(gpu=False, colocate=False, dtype="auto", experts=False, **overrides):
    checked = ManagedSettings(replicas=1, engine_args=overrides).engine_args
    return serve_arguments(
        "m", checked, dtype=dtype, use_gpus=gpu, colocate=colocate, has_experts=experts
    )


def test_each_kind_of_value_is_written_as_vllm_reads_it():
    overrides = {
        "quantization": "fp8",
        "max-num-seqs": 8,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "cudagraph_capture_sizes": [1, 2],
        "kv_transfer_config": {
            "kv_connector": "NixlConnector",
            "kv_connector_extra_config": {"on": True},
        },
    }
    assert (
        "--quantization=fp8 --max-num-seqs=8 --enforce-eager --no-enable-prefix-caching "
        "--cudagraph-capture-sizes 1 2 "
        '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_connector_extra_config": '
        '{"on": true}} '
    ) in " ".join(command(**overrides))


def test_a_default_can_be_changed_or_left_to_vllm():
    assert {"--enable-lora", "--max-lora-rank=32", "--max-model-len=auto"} <= set(command())
    changed = command(max_lora_rank=64, max_model_len=None)
    assert [word for word in changed if word.startswith(("--max-lora-rank", "--max-model"))] == [
        "--max-lora-rank=64"
    ]


def test_the_context_is_cut_to_the_cache_only_if_that_has_a_fixed_size():
    assert "--max-model-len=auto" not in command(gpu=True)
    assert "--max-model-len=auto" in command(gpu=True, kv_cache_memory_bytes="10G")


def test_prompts_are_not_chunked_on_a_cpu_unless_a_steps_size_is_given():
    assert "--no-enable-chunked-prefill" in command()
    assert "--no-enable-chunked-prefill" not in command(gpu=True) + command(
        max_num_batched_tokens=256
    )


def test_memory_and_precision_suit_the_device():
    def chosen(**options):
        return {
            word
            for word in command(**options)
            if "memory" in word or "dtype" in word or "sleep" in word
        }

    assert chosen(colocate=True) == {"--dtype=float32", "--kv-cache-memory-bytes=1073741824"}
    assert chosen(dtype="bfloat16", gpu_memory_utilization=0.2) == {
        "--dtype=bfloat16",
        "--gpu-memory-utilization=0.2",
    }
    assert chosen(gpu=True) == {"--dtype=bfloat16"}
    assert chosen(gpu=True, colocate=True) == {
        "--dtype=bfloat16",
        "--gpu-memory-utilization=0.5",
        "--enable-sleep-mode",
    }


def test_a_model_with_experts_takes_adapters_only_on_a_gpu():
    assert set(command(gpu=True, experts=True)) ^ set(command(gpu=True)) == {
        "--enable-mixed-moe-lora-format"
    }
    assert set(command(experts=True)) ^ set(command()) == {"--enable-lora", "--no-enable-lora"}


def test_a_replica_needs_the_product_of_its_parallel_sizes():
    assert devices_per_replica({}) == 1
    assert (
        devices_per_replica(
            {"tensor_parallel_size": 4, "pipeline_parallel_size": 2, "max_loras": 3}
        )
        == 8
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"replicas": 0}, "replicas: should be .*, not"),
        ({"replicas": True}, "replicas: should be .*, not"),
        ({"colocate": "yes"}, "colocate: should be a valid boolean"),
        ({"executable": ["vllm"]}, "executable: should be a valid string"),
        ({"engine_args": "--enforce-eager"}, "must be a table"),
        ({"engine_args": {"--enforce-eager": True}}, "is not the name of an argument"),
        ({"engine_args": {"speculative_config.method": "ngram"}}, "nested values as tables"),
        ({"engine_args": {"max-loras": 1, "max_loras": 2}}, "max_loras twice"),
        (
            {"engine_args": {"tensor_parallel_size": "2"}},
            "tensor_parallel_size must be a positive integer",
        ),
        ({"engine_args": {"tensor_parallel": 2}}, "in full, as tensor_parallel_size"),
        ({"engine_args": {"host": "localhost"}}, "cannot set host"),
        ({"engine_args": {"port": 1}}, "cannot set port"),
        (
            {"engine_args": {"logprobs-mode": "processed_logprobs"}},
            "cannot set logprobs_mode: log-probabilities must",
        ),
        ({"engine_args": {"no_enable_scale_out": True}}, "cannot set no_enable_scale_out"),
        ({"engine_args": {"data_parallel_size": 2}}, "use `replicas`"),
        ({"engine_args": {"hf_token": "secret"}}, "Set HF_TOKEN"),
    ],
)
def test_bad_settings_are_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        ManagedSettings.parse({"replicas": 1, **overrides})


def test_only_a_joined_cluster_keeps_its_nodes_own_network_settings():
    node = {
        "NCCL_SOCKET_IFNAME": "ib0",
        "VLLM_HOST_IP": "node",
        "PYTHONPATH": "theirs",
        "VLLM_API_KEY": "old",
    }

    def environment(local):
        config = LaunchConfig(
            "vllm",
            [],
            "new",
            "",
            local,
            use_gpus=True,
            num_threads=1,
            python_path="ours",
            timeouts=SupervisionTimeouts(),
        )
        assert "new" not in repr(config)
        variables = config.environment(node, "/venv/bin/vllm", "127.0.0.1", 1)
        return [variables[name] for name in node]

    assert environment(local=False) == ["ib0", "node", "theirs", "new"]
    assert environment(local=True)[1:] == ["127.0.0.1", "ours", "new"]
    assert environment(local=True)[0].startswith("lo")


def test_a_nodes_environment_cannot_choose_the_frontend_that_runs_no_middleware():
    config = LaunchConfig(
        "vllm",
        [],
        "key",
        "",
        is_local=False,
        use_gpus=True,
        num_threads=1,
        python_path="",
        timeouts=SupervisionTimeouts(),
    )
    variables = config.environment(
        {"VLLM_USE_RUST_FRONTEND": "1"}, "/venv/bin/vllm", "127.0.0.1", 1
    )
    assert variables["VLLM_USE_RUST_FRONTEND"] == "0"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"replicas": 1, "urls": ["http://127.0.0.1:1"]}, "but not both"),
        (
            {"colocate": True, "urls": ["http://127.0.0.1:1"]},
            "colocate has no effect unless .* has replicas",
        ),
        ({"replicas": 1, "api_key_env": "KEY"}, "api_key_env has no effect with replicas"),
        ({"replica": 1}, "Did you mean 'replicas'"),
        ({"managed": {}}, "unknown inference setting 'managed'"),
    ],
)
def test_keys_for_managed_servers_and_for_running_ones_do_not_mix(config, message):
    with pytest.raises(UserError, match=message):
        InferenceSettings.from_mapping(config)
