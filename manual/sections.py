"""The sections of the settings reference, and which class holds the settings of each agent,
environment and backend.
"""

from typing import NamedTuple

from manual.fields import listed
from tinsmith.agents.advisor.agent import AdvisorSettings
from tinsmith.agents.advisor.solver import SolverSettings
from tinsmith.agents.harbor.settings import HarborSettings
from tinsmith.agents.harness import HarnessSettings
from tinsmith.agents.miniswe.agent import MiniSweSettings
from tinsmith.agents.tools.agent import ToolSettings
from tinsmith.backends.common.settings import BackendSettings as BackendSettings
from tinsmith.backends.fsdp.settings import FsdpSettings
from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.backends.vllm.managed.settings import ManagedSettings
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.limits import Limits
from tinsmith.data.sources import DataSource
from tinsmith.envs.base import InstructionSettings
from tinsmith.envs.builtin.code.environment import CodeSettings
from tinsmith.envs.builtin.judge import JudgeSettings
from tinsmith.envs.builtin.math.environment import MathSettings
from tinsmith.envs.builtin.search.environment import SearchSettings
from tinsmith.envs.builtin.search.retriever import RetrieverSettings
from tinsmith.envs.builtin.text2sql.environment import Text2SqlSettings
from tinsmith.envs.endpoint import EndpointSettings
from tinsmith.envs.registry import EnvironmentSettings
from tinsmith.rollout.settings import RolloutSettings
from tinsmith.sandbox.factory import SandboxSettings
from tinsmith.trainer.algorithms.corrections import CorrectionSettings
from tinsmith.trainer.algorithms.settings import AlgorithmSettings
from tinsmith.trainer.config import schema
from tinsmith.trainer.config.lora import LoraSettings
from tinsmith.trainer.config.optimizer import OptimizerSettings
from tinsmith.trainer.tracking.trackers import TrackingSettings


class Section(NamedTuple):
    heading: str
    settings: type | None
    intro: str = ""


AGENTS = {
    "tools": ToolSettings,
    "harness": HarnessSettings,
    "miniswe": MiniSweSettings,
    "harbor": HarborSettings,
    "advisor": AdvisorSettings,
}
ENVIRONMENTS = {
    **dict.fromkeys(["answer", "gsm8k", "gsm8k_multi_turn", "reasoning_gym"], InstructionSettings),
    **dict.fromkeys(["math", "aime"], MathSettings),
    **dict.fromkeys(["code", "lcb"], CodeSettings),
    "search": SearchSettings,
    "llm_judge": JudgeSettings,
    "text2sql": Text2SqlSettings,
}
BACKENDS = {
    "torch": TorchSettings,
    "fsdp": FsdpSettings,
    "megatron": MegatronSettings,
    "jax": JaxSettings,
}
# Of the config.
FREE_TABLES = {
    "agent": "#agents",
    "backend_config": "#backends",
    "inference_config": "#vllm",
}


def _environment(settings: type, page: str) -> Section:
    names = " and ".join(f"`{name}`" for name, each in ENVIRONMENTS.items() if each is settings)
    return Section(f"### {names}", settings, f"See [what it grades]({page}).")


def _agent(name: str, page: str) -> Section:
    return Section(f"### `{name}`", AGENTS[name], f"See [how it runs]({page}).")


def _backend(name: str, page: str) -> Section:
    return Section(f"### `{name}`", BACKENDS[name], f"See [the backend]({page}).")


_PLAIN = listed(
    (f"`{name}`" for name, each in ENVIRONMENTS.items() if each is InstructionSettings), "and"
)

OF_A_RUN = [
    Section(
        "## The config", schema.Config, "The top of a run's TOML file. See [Training](training.md)."
    ),
    Section("### `[lora]`", LoraSettings, "See [what LoRA reaches](models.md#what-lora-reaches)."),
    Section("### `[data]`", schema.DataSettings),
    Section(
        "### A source",
        DataSource,
        "A name alone stands for `{ source = NAME }`. See [Data](data.md#sources).",
    ),
    Section("### `[environment]`", EnvironmentSettings, "See [Environments](environments.md)."),
    Section("### `[rollout]`", RolloutSettings, "See [Rollouts](rollouts.md)."),
    Section("### `[algorithm]`", AlgorithmSettings, "See [Algorithms](algorithms.md)."),
    Section(
        "### `[algorithm.off_policy_correction]`",
        CorrectionSettings,
        "A ratio is a token's probability under the trainer over that under the sampler. "
        "See [the correction](algorithms.md#off-policy-correction).",
    ),
    Section(
        "### `[optimizer]` and `[critic]`",
        OptimizerSettings,
        "Both are AdamW. The schedule moves once a step, however many updates it has.",
    ),
    Section(
        "### `[teacher]`",
        schema.TeacherSettings,
        "Either key turns on [distillation](algorithms.md#distillation).",
    ),
    Section("### `[eval]`", schema.EvalSettings, "See [Evaluation](training.md#evaluation)."),
    Section(
        "### `[checkpoints]`",
        schema.CheckpointSettings,
        "See [Resuming](training.md#stopping-and-resuming).",
    ),
    Section("### `[tracking]`", TrackingSettings),
    Section(
        "## Environments", None, "The keys of `[environment.config.ID]`, for each built-in id."
    ),
    Section("### Instructions", InstructionSettings, f"This is the only key of {_PLAIN}."),
    _environment(MathSettings, "environments.md#math-and-aime"),
    _environment(SearchSettings, "environments.md#search"),
    _environment(JudgeSettings, "environments.md#llm_judge"),
    _environment(CodeSettings, "sandbox.md#code-and-lcb"),
    _environment(Text2SqlSettings, "sandbox.md#text2sql"),
    Section("### A retriever", RetrieverSettings, "Give `corpus_path` or `search_url`."),
    Section("### An endpoint", EndpointSettings, "For a server that a run calls."),
    Section(
        "### The sandbox",
        SandboxSettings,
        "See [what a command can reach](sandbox.md#the-sandbox).",
    ),
    Section("## Agents", None, "The keys of `[agent]`, for each `name`. That key is required."),
    _agent("tools", "agents.md#the-tool-using-agent"),
    _agent("harness", "harnesses.md"),
    _agent("miniswe", "miniswe.md"),
    _agent("harbor", "harbor.md"),
    _agent("advisor", "advisor.md"),
    Section(
        "### `[agent.solver]`", SolverSettings, "See [the advisor's solver](advisor.md#the-solver)."
    ),
]

OF_A_SERVER = [
    Section(
        "## Limits",
        Limits,
        "For `tinsmith serve --limit NAME=N`. See [Operations](operations.md#limits).",
    ),
    Section(
        "## Backends",
        BackendSettings,
        "The keys of `--backend-config`, and of a run's `[backend_config]`. "
        "Every backend has these.",
    ),
    _backend("torch", "server.md#backend-settings"),
    _backend("fsdp", "fsdp.md"),
    _backend("megatron", "megatron.md"),
    _backend("jax", "jax.md"),
    Section(
        "## vLLM",
        InferenceSettings,
        "The keys of `--inference-config`, and of a run's `[inference_config]`. Give `urls` or "
        "[`replicas`](#servers-that-tinsmith-starts). See [Sampling with vLLM](vllm.md).",
    ),
    Section(
        "### Servers that Tinsmith starts",
        ManagedSettings,
        "These keys lie beside the others. "
        "See [how they run](vllm.md#servers-that-tinsmith-starts).",
    ),
]
