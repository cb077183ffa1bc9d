"""A run's config: its top-level keys, and the tables that belong to no one component."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tinsmith.core import limits
from tinsmith.core.settings import Settings, reject_conflicts
from tinsmith.data.held_out import HeldOutSources
from tinsmith.data.sources import Sources
from tinsmith.envs.registry import EnvironmentSettings
from tinsmith.rollout.settings import RolloutSettings
from tinsmith.trainer.algorithms.settings import AlgorithmSettings
from tinsmith.trainer.config.lora import LoraSettings
from tinsmith.trainer.config.optimizer import OptimizerSettings
from tinsmith.trainer.tracking.trackers import TrackingSettings

# These estimators compare the samples of one prompt with each other.
_GROUP_ESTIMATORS = ("grpo", "rloo", "maxrl")
_IN_PROCESS_KEYS = (
    "device",
    "dtype",
    "quantization",
    "backend",
    "backend_config",
    "inference_config",
    "ray_address",
)
_RL_KEYS = (
    "max_staleness",
    "environment",
    "agent",
    "algorithm",
    "critic",
    "teacher",
    "inference_config",
)
_RL_EVAL_KEYS = ("n_samples_per_prompt", "temperature", "max_tokens", "pass_threshold")


class DataSettings(Settings):
    train: Sources = Field(default_factory=list)
    """What to train on."""
    shuffle: bool = True
    """Shuffles each epoch afresh, from `seed`."""
    max_length: int | None = Field(None, ge=1)
    """Drops longer prompts, or in SFT longer examples, and logs how many.

    Unset, as many tokens as fit.
    """
    train_on: Literal["all", "last"] = "all"
    """Which of a conversation's assistant turns SFT trains."""


class TeacherSettings(Settings):
    model: str | None = None
    """A Hugging Face name or a folder, with the student's tokenizer. Unset, the run's `model`."""
    checkpoint: str | None = None
    """The teacher's weights, in any form that the run's `checkpoint` takes."""
    quantization: Literal["nf4", "none"] | None = None
    """For a `model` other than the run's. Unset, the run's `quantization`."""


class EvalSettings(Settings):
    """The `[eval]` table, which says what to evaluate on, how, and when."""

    data: HeldOutSources = Field(default_factory=list)
    """What to evaluate on.

    A reasoning-gym task's `seed` is 1,000,000,000 here unless it is given.
    """
    interval: int = Field(0, ge=0)
    """Steps between evaluations. The last step always has one, and with 0 no other has."""
    before_train: bool = True
    """Evaluates before the first step too."""
    n_samples_per_prompt: int = Field(1, ge=1, le=limits.MAX_SAMPLES)
    """Attempts at each row."""
    temperature: float | None = Field(None, ge=0)
    """Unset, 0 for one attempt, and the rollout's for several."""
    max_tokens: int | None = Field(None, ge=1)
    """The most tokens in one turn. Unset, the rollout's."""
    pass_threshold: float | None = Field(None, allow_inf_nan=False)
    """The total reward at which an attempt passes. Unset, `pass@k` is given only for a built-in
    environment or a reward that is always 0 or 1.
    """

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.data:
            self.reject_ineffective(type(self).model_fields, "eval.data is set")
        if any(source.weight is not None for source in self.data):
            raise ValueError("a weight has no effect here, because every row is evaluated")
        return self

    def is_due(self, step: int, steps: int) -> bool:
        """Returns whether a run of `steps` steps evaluates after this one. Step 0 is the start."""
        if not self.data:
            return False
        if step == 0:
            return self.before_train
        return step == steps or (self.interval > 0 and step % self.interval == 0)

    def rollout_settings(self, training: RolloutSettings) -> RolloutSettings:
        """Returns the settings of an evaluation's rollouts, given those of training.

        Unless a temperature is set, a single attempt is greedy and several sample as in training.
        """
        temperature = self.temperature
        if temperature is None:
            temperature = 0.0 if self.n_samples_per_prompt == 1 else training.temperature
        overrides = {
            "n_samples_per_prompt": self.n_samples_per_prompt,
            "temperature": temperature,
            "max_tokens": self.max_tokens or training.max_tokens,
        }
        return training.model_copy(update=overrides)


class CheckpointSettings(Settings):
    interval: int = Field(10, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    keep: int = Field(3, ge=0)
    """How many of the newest are kept. 0 keeps all."""


class Config(Settings):
    """The whole config of a run. The string below each key is its entry in the manual."""

    model: str = Field(min_length=1)
    """A Hugging Face name or a folder. Unset, the base model that `checkpoint` names."""
    method: Literal["rl", "sft"] = "rl"
    """Reinforcement learning, or supervised fine-tuning."""
    steps: int | None = Field(None, ge=1)
    """The run's length, in batches. With neither this nor `epochs`, it is one epoch."""
    epochs: int | None = Field(None, ge=1)
    """The run's length, in passes over the data.

    The last batch of an epoch is filled from the next.
    """
    batch_size: int = Field(8, ge=1)
    """Prompts or examples in a step."""
    max_staleness: int = Field(0, ge=0)
    """How many steps sampling may run ahead of training."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Fixes the data's order, the adapter's initial values and the sampling."""
    run_dir: str | None = Field(None, min_length=1)
    """The run's folder. Unset, `runs/` and the config file's name."""
    accept_changes: bool = False
    """Resumes the run although its settings, rows or code have changed, or its logs have lost rows.
    """
    save_trajectories: bool = True
    """Keeps every rollout in the run's folder, where the dashboard reads it."""
    checkpoint: str | None = Field(None, min_length=1)
    """Weights to start from or to evaluate: a run's folder, one of its checkpoints, a PEFT
    adapter's folder or its name on the Hub, or with `server` a `tinker://` path. They are also the
    reference for KL.
    """
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja file that replaces the model's chat template, or `"chatml"` for ChatML with tools.

    Unset, the one that `checkpoint` was trained with.
    """
    response_template: str | None = Field(None, min_length=1)
    """A JSON file that describes the markup of reasoning and tool calls in replies.

    Unset, the one that `checkpoint` was trained with, unless `chat_template` is set. Without one,
    the model's own or a built-in one is used.
    """
    module_path: str | None = None
    """Where `module:name` is looked for, after installed packages and before the current folder.
    Unset, the config file's folder.
    """
    server: str | None = Field(None, min_length=1)
    """The URL of a Tinker server to train on. Unset, the model runs in this process."""
    device: str = "auto"
    """As the server's `--device`."""
    dtype: str = "auto"
    """As the server's `--dtype`."""
    quantization: Literal["nf4", "none"] | None = None
    """As the server's `--quantization`. Unset, it is what `checkpoint` was trained with."""
    backend: str = "torch"
    """As the server's `--backend`."""
    backend_config: dict[str, Any] = Field(default_factory=dict)
    """The backend's settings."""
    inference_config: dict[str, Any] = Field(default_factory=dict)
    """vLLM's settings. With none, the built-in sampler is used."""
    ray_address: str | None = Field(None, min_length=1)
    """As the server's `--ray-address`."""

    lora: LoraSettings = LoraSettings()
    """Which weights are trained."""
    data: DataSettings = DataSettings()
    """The training rows."""
    environment: EnvironmentSettings = EnvironmentSettings()
    """What grades a reply."""
    agent: dict[str, Any] = Field(default_factory=dict)
    """Replaces the plain exchange of a prompt and a reply. Its keys depend on its `name`."""
    rollout: RolloutSettings = RolloutSettings()
    """How replies are sampled."""
    algorithm: AlgorithmSettings = AlgorithmSettings()
    """How rewards become a loss."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """The policy's optimizer."""
    critic: OptimizerSettings = OptimizerSettings()
    """The critic's optimizer, for `gae`."""
    teacher: TeacherSettings = TeacherSettings()
    """A model to distil."""
    eval: EvalSettings = EvalSettings()
    """Held-out rows, and when to evaluate on them."""
    checkpoints: CheckpointSettings = CheckpointSettings()
    """When to save."""
    tracking: TrackingSettings = TrackingSettings()
    """Where else the metrics go."""

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher.model or self.teacher.checkpoint)

    @property
    def has_separate_teacher(self) -> bool:
        """Whether the teacher has another base model than the one that is trained."""
        return self.teacher.model not in (None, self.model)

    @property
    def needs_reward(self) -> bool:
        """Whether the environment's reward is the only thing that the run could learn from."""
        return not (self.has_teacher or self.algorithm.has_custom_estimator)

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        reject_conflicts(self._conflicts())
        return self

    def _conflicts(self) -> Iterator[str]:
        """Yields a message for each key that has no effect, or that contradicts another."""
        if self.steps and self.epochs:
            yield "give steps or epochs, not both"
        if self.server:
            condition = "the run is in process. Set it on the server"
            yield from self.ineffective_keys(_IN_PROCESS_KEYS, condition)
        if self.quantization == "nf4" and not self.lora.rank:
            yield (
                "full fine-tuning cannot train 4-bit weights, "
                "so give a lora.rank above 0, or leave out quantization"
            )
        if self.method == "sft":
            yield from self._sft_conflicts()
        else:
            yield from self._rl_conflicts()

    def _sft_conflicts(self) -> Iterator[str]:
        condition = 'method is "rl"'
        yield from self.ineffective_keys(_RL_KEYS, condition)
        sampling_keys = [
            key for key in RolloutSettings.model_fields if key != "chat_template_kwargs"
        ]
        for message in self.rollout.ineffective_keys(sampling_keys, condition):
            yield f"rollout.{message}"
        for message in self.eval.ineffective_keys(_RL_EVAL_KEYS, condition):
            yield f"eval.{message}"

    def _rl_conflicts(self) -> Iterator[str]:
        algorithm = self.algorithm
        for message in self.data.ineffective_keys(["train_on"], 'method is "sft"'):
            yield f"data.{message}"
        if self.server or not self.has_separate_teacher:
            condition = "teacher.model is another base model, and the run is in process"
            for message in self.teacher.ineffective_keys(["quantization"], condition):
                yield f"teacher.{message}"
        if not algorithm.needs_critic:
            yield from self.ineffective_keys(["critic"], 'algorithm.advantage_estimator is "gae"')
        if algorithm.needs_teacher and not self.has_teacher:
            yield (
                "the algorithm's settings ask for distillation, "
                "so give teacher.model or teacher.checkpoint"
            )
        agent_gives_reward = self.agent.get("name") == "harness" and "function" in self.agent
        if self.environment.reward == "none" and self.needs_reward and not agent_gives_reward:
            yield (
                'environment.reward is "none", so there is nothing to learn from without a teacher'
            )
        filters_groups = algorithm.dynamic_sampling.type is not None
        if filters_groups and not self.steps:
            yield "dynamic sampling uses up rows at its own pace, so give steps and not epochs"
        rollout = self.rollout
        is_greedy = rollout.temperature == 0 or rollout.top_k == 1
        samples_differ = rollout.n_samples_per_prompt > 1 and not is_greedy
        compares_samples = filters_groups or algorithm.advantage_estimator in _GROUP_ESTIMATORS
        if self.data.train and compares_samples and not samples_differ:
            subject = "dynamic sampling" if filters_groups else algorithm.advantage_estimator
            yield (
                f"{subject} compares the samples of a prompt, "
                "so rollout needs an n_samples_per_prompt of at least 2, and must not be greedy"
            )
