"""The JSON bodies of the Tinker API's requests, most of which are named after their route.

An unknown field is rejected, so that no option is silently ignored. Training requests are
journalled by these field names, so the names must stay.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    Tag,
)

# The SDK sends a NaN or an infinity among Adam's settings as null. That goes on as NaN, to be
# rejected by name like any other bad value.
FloatOrNull = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class StrictBody(BaseModel):
    """A body that rejects unknown fields."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class TypedBody(StrictBody):
    """A body in which the SDK also sends the name of the request's type."""

    type: str | None = None


class CreateSession(TypedBody):
    tags: list[str] = []
    user_metadata: dict[str, Any] | None = None
    sdk_version: str | None = None
    project_id: str | None = None
    display_name: str | None = None


class SessionBody(TypedBody):
    """A request about one session."""

    session_id: str


class FinishReason(StrictBody):
    type: Literal["success", "errored", "interrupted"]


class FinishSession(StrictBody):
    reason: FinishReason | None = None
    detail: str | None = None


class LoraConfig(StrictBody):
    rank: int
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class NewModelBody(SessionBody):
    """A request that creates a model, whose id is made from the session's and `model_seq_id`."""

    model_seq_id: int
    user_metadata: dict[str, Any] | None = None
    optimizer_config: dict[str, Any] | None = None
    model_role: Literal["policy", "critic"] = "policy"  # SkyRL's way to ask for a value head.

    @property
    def is_critic(self) -> bool:
        metadata_role = (self.user_metadata or {}).get("role")
        return "critic" in (self.model_role, metadata_role)


class CreateModel(NewModelBody):
    base_model: str
    lora_config: LoraConfig | None = None


class WeightsInfo(StrictBody):
    tinker_path: str


class SetTtl(StrictBody):
    ttl_seconds: int | None


class ModelBody(TypedBody):
    """A request to one model. `seq_id` numbers that model's requests."""

    model_id: str
    seq_id: int | None = None


class Load(TypedBody):
    """The fields that the two forms of `load_weights` share."""

    path: str
    optimizer: bool
    weights_access_token: str | None = None


class LoadNew(Load, NewModelBody):
    """Creates a model from a checkpoint."""

    base_model: str | None = None


class LoadInto(Load, ModelBody):
    """Loads a checkpoint into a live model."""


# The form is chosen before it is validated, so that an error is about the one that was meant.
LoadWeights = Annotated[
    Annotated[LoadNew, Tag("new")] | Annotated[LoadInto, Tag("live")],
    Discriminator(lambda body: "live" if isinstance(body, dict) and "model_id" in body else "new"),
]


class CopyWeights(StrictBody):
    source_path: str
    destination_project_id: str | None = None
    ttl_seconds: int | None = None


class StartUpload(StrictBody):
    base_model: str
    lora_config: LoraConfig
    destination_project_id: str | None = None
    supports_urls_v2: Literal[True] = True


class FinishUpload(StrictBody):
    upload_id: str


class OptimStep(ModelBody):
    params: dict[str, FloatOrNull | str] = Field(
        validation_alias=AliasChoices("adam_params", "optimizer_params")
    )


class Save(ModelBody):
    """The fields that the saves share. `path` is only the checkpoint's name."""

    path: str | None = None
    ttl_seconds: int | None = None
    user_metadata: dict[str, str] | None = None


class SaveWeights(Save):
    overwrite: bool = False


class SaveWeightsExternal(Save):
    age_encryption_recipients: tuple[str, ...] | None = None


class SaveWeightsForSampler(Save):
    """Saves a named checkpoint, or without a `path`, publishes weights in memory."""

    sampling_session_seq_id: int | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class CreateSamplingSession(SessionBody):
    sampling_session_seq_id: int
    base_model: str | None = None
    model_path: str | None = None


class JoinSamplingSession(TypedBody):
    sampling_session_id: str


class PromptChunk(BaseModel):
    """A piece of a prompt. It ignores other fields, so an unknown type is rejected by its name."""

    type: str = "encoded_text"
    tokens: list[Int64] = []
    data: str | None = None  # An image, in base64.
    format: str | None = None
    expected_tokens: int | None = None


class ModelInput(StrictBody):
    chunks: list[PromptChunk]


class AsampleParams(StrictBody):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | list[StrictInt] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class IdTensor(StrictBody):
    """A tensor of token ids, either dense or in compressed sparse rows."""

    data: list[Int64]
    dtype: Literal["int64"]
    shape: list[Int64] | None = None
    sparse_crow_indices: list[Int64] | None = None
    sparse_col_indices: list[Int64] | None = None


class Asample(TypedBody):
    """Samples from a sampler, or else from `base_model` or `model_path` without a session."""

    prompt: ModelInput
    sampling_params: AsampleParams
    num_samples: int = 1
    sampling_session_id: str | None = None
    seq_id: int | None = None
    base_model: str | None = None
    model_path: str | None = None
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: int | None = None
    topk_prompt_logprobs: int = 0
    topk_sample_logprobs: int = 0
    target_prompt_logprobs: IdTensor | None = None
    prompt_alt_tokens_k: int = 0
    # This changes nothing: our stable_reinforce needs only the log-probabilities of every sample.
    record_stability_info: bool | None = None


class FutureBody(TypedBody):
    """A request about the reply to an earlier one."""

    request_id: str
    allow_metadata_only: bool = False  # This only permits a short reply, which we never send.
