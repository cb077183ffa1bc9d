"""The JSON bodies of requests. A field that we do not know is refused, so that no option is silently ignored."""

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

# The SDK sends Adam's NaN and infinity as null. They go on as NaN, to be refused like any other bad value.
Real = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class Tagged(Strict):
    type: str | None = None


class CreateSession(Tagged):
    tags: list[str] = []
    user_metadata: dict[str, Any] | None = None
    sdk_version: str | None = None
    project_id: str | None = None
    display_name: str | None = None


class InSession(Tagged):
    session_id: str


class FinishReason(Strict):
    type: Literal["success", "errored", "interrupted"]


class FinishSession(Strict):
    reason: FinishReason | None = None
    detail: str | None = None


class LoraConfig(Strict):
    rank: int
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class NewModel(InSession):
    model_seq_id: int
    user_metadata: dict[str, Any] | None = None
    optimizer_config: dict[str, Any] | None = None
    model_role: Literal["policy", "critic"] = "policy"  # SkyRL's way to ask for a value head

    @property
    def critic(self) -> bool:
        return "critic" in (self.model_role, (self.user_metadata or {}).get("role"))


class CreateModel(NewModel):
    base_model: str
    lora_config: LoraConfig | None = None


class WeightsInfo(Strict):
    tinker_path: str


class Ttl(Strict):
    ttl_seconds: int | None


class OnModel(Tagged):
    model_id: str
    seq_id: int | None = None


class Load(Tagged):
    path: str
    optimizer: bool
    weights_access_token: str | None = None


class LoadNew(Load, NewModel):
    base_model: str | None = None


class LoadInto(Load, OnModel):
    pass


# Choosing first makes a complaint be about the form that was meant.
LoadWeights = Annotated[
    Annotated[LoadNew, Tag("new")] | Annotated[LoadInto, Tag("live")],
    Discriminator(lambda body: "live" if isinstance(body, dict) and "model_id" in body else "new"),
]


class CopyWeights(Strict):
    source_path: str
    destination_project_id: str | None = None
    ttl_seconds: int | None = None


class StartUpload(Strict):
    base_model: str
    lora_config: LoraConfig
    destination_project_id: str | None = None
    supports_urls_v2: Literal[True] = True


class FinishUpload(Strict):
    upload_id: str


class OptimStep(OnModel):
    params: dict[str, Real | str] = Field(
        validation_alias=AliasChoices("adam_params", "optimizer_params")
    )


class Save(OnModel):
    path: str | None = None
    ttl_seconds: int | None = None
    user_metadata: dict[str, str] | None = None


class SaveWeights(Save):
    overwrite: bool = False


class SaveWeightsExternal(Save):
    age_encryption_recipients: tuple[str, ...] | None = None


class SaveWeightsForSampler(Save):
    sampling_session_seq_id: int | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class CreateSamplingSession(InSession):
    sampling_session_seq_id: int
    base_model: str | None = None
    model_path: str | None = None


class JoinSamplingSession(Tagged):
    sampling_session_id: str


class Chunk(BaseModel):
    """Other fields are let through, so that a kind which is not offered is refused by its name."""

    type: str = "encoded_text"
    tokens: list[Int64] = []
    data: str | None = None  # an image, in base64
    format: str | None = None
    expected_tokens: int | None = None


class ModelInput(Strict):
    chunks: list[Chunk]


class SamplingParams(Strict):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | list[StrictInt] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class IdTensor(Strict):
    data: list[Int64]
    dtype: Literal["int64"]
    shape: list[Int64] | None = None
    sparse_crow_indices: list[Int64] | None = None
    sparse_col_indices: list[Int64] | None = None


class Sample(Tagged):
    prompt: ModelInput
    sampling_params: SamplingParams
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
    # Our stable_reinforce needs only the log-probabilities, which every sample carries.
    record_stability_info: bool | None = None


class OnFuture(Tagged):
    request_id: str
    allow_metadata_only: bool = False  # a permission, which we never use
