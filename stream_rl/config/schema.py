"""Every config key with its type and default. docs/configuration.md says what each one does."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

Count = Annotated[int, Meta(ge=1)]
CountOrZero = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]

LOCAL_BROKERS = ("auto", "embedded", "memory")
"""The values of `broker` that are no address: `train` runs these itself."""


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class RunConfig(Section, frozen=True):
    name: str = "default"
    dir: str = ""
    seed: CountOrZero = 0
    code: str | None = None


class KafkaConfig(Section, frozen=True):
    partitions: Count = 16
    replication_factor: Count | None = None
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    username: str | None = None
    password: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    connect_timeout: Positive = 15.0


class LoraConfig(Section, frozen=True):
    rank: CountOrZero = 0
    alpha: Positive = 32.0
    targets: list[str] = []


class ModelConfig(Section, frozen=True):
    name: str = ""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    lora: LoraConfig = LoraConfig()


class AgentConfig(Section, frozen=True):
    cls: str = field(name="class", default="stream_rl:ToolAgent")
    args: dict[str, Any] = {}


class EnvConfig(Section, frozen=True):
    cls: str = field(name="class", default="stream_rl:ToolEnvironment")
    args: dict[str, Any] = {}


class DataConfig(Section, frozen=True):
    train: str | None = None
    val: str | None = None
    holdout: CountOrZero = 0
    fields: dict[str, str] = {}


class RolloutConfig(Section, frozen=True):
    engine: Literal["auto", "transformers", "vllm", "openai"] = "auto"
    base_url: str | None = None
    workers: CountOrZero = 1
    group_size: Count = 8
    max_staleness: CountOrZero = 1
    temperature: Positive = 1.0
    disable_thinking: bool = False
    max_prompt_length: Count = 2048
    max_response_length: Count = 2048
    max_steps: Count | None = None
    concurrency: Count = 256
    cache_tokens: Count | None = None
    env_timeout: Positive = 120.0
    group_timeout: Positive = 3600.0
    gpus: Count | None = None
    tensor_parallel: Count = 1
    gpu_memory: Annotated[float, Meta(gt=0, le=1)] | None = None
    vllm_args: list[str] = []


class ValidationConfig(Section, frozen=True):
    max_tasks: Count | None = None
    samples: Count = 1
    temperature: NonNegative | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: CountOrZero = 0


class AlgorithmConfig(Section, frozen=True):
    name: Literal["grpo", "ppo", "rloo"] = "grpo"
    advantage: str | None = None
    loss: str = "ppo"
    normalize_std: bool = True
    clip: Positive = 0.2
    clip_high: Positive | None = None
    max_importance_weight: Annotated[float, Meta(ge=1)] = 2.0
    kl_coef: NonNegative = 0.0
    entropy_coef: NonNegative = 0.0
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 1.0
    value_coef: Positive = 0.5
    value_clip: Positive = 0.2


class TrainConfig(Section, frozen=True):
    updates: Count = 100
    groups_per_update: Count = 32
    batch_timeout: Positive = 60.0
    lr: NonNegative = 1e-6
    value_lr: NonNegative = 1e-4
    warmup_updates: CountOrZero = 0
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    epochs: Count = 1
    minibatches: Count = 1
    checkpoint_every: Count = 10
    val_every: CountOrZero = 10
    patience: Count = 50


class LearnerConfig(Section, frozen=True):
    max_tokens_per_row: Count = 4096
    activation_checkpointing: bool | None = None
    gpus: Count | None = None
    fsdp: bool = False
    accelerate_config: str | None = None


class WeightsConfig(Section, frozen=True):
    store: str = ""
    full_every: Count = 10
    cache: str = ""


class TelemetryConfig(Section, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    host: str = "127.0.0.1"
    trackers: list[Literal["tensorboard", "wandb"]] = []


class Config(Section, frozen=True):
    run: RunConfig = RunConfig()
    broker: str = "auto"
    kafka: KafkaConfig = KafkaConfig()
    model: ModelConfig = ModelConfig()
    agent: AgentConfig = AgentConfig()
    env: EnvConfig = EnvConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    validation: ValidationConfig = ValidationConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    learner: LearnerConfig = LearnerConfig()
    weights: WeightsConfig = WeightsConfig()
    telemetry: TelemetryConfig = TelemetryConfig()
