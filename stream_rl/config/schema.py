"""A run's whole config, and the keys that say what is played: the model, the agent, the tasks and the sampling."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from stream_rl.config.deployment import KafkaConfig, TelemetryConfig, WeightsConfig
from stream_rl.config.learning import AlgorithmConfig, LearnerConfig, TrainConfig
from stream_rl.config.section import Count, CountOrZero, NonNegative, Positive, Section, Share
from stream_rl.config.serving import ServeConfig

LOCAL_BROKERS = ("auto", "embedded", "memory")
"""The values of `broker` that are no address: `train` runs these itself."""


class RunConfig(Section, frozen=True):
    """Which run this is."""

    name: str = "default"
    """The run's name, which goes in front of the names of its topics."""
    dir: str = ""
    """The [run folder](commands.md#the-run-folder). By default it is `runs/<run.name>`."""
    seed: CountOrZero = 0
    """It seeds the order of the tasks and the sampling. Above a staleness of 0, timing also decides which version
    samples a step, so two runs with one seed differ."""
    code: str | None = None
    """`AgentTrainer` sets this to a file in the run folder, which takes the place of `agent` and `env`."""


class LoraConfig(Section, frozen=True):
    rank: CountOrZero = 0
    """Above 0, only [LoRA adapters](gpus.md#lora) of this rank are trained."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by this number over the rank."""
    targets: list[str] = []
    """The layers that get adapters, as in `[q_proj, v_proj]`. By default every linear layer but the head does."""


class ModelConfig(Section, frozen=True):
    """The model that is trained."""

    name: str = ""
    """A chat model with safetensors weights, on the Hugging Face hub or in a folder. It must be given. A peft adapter
    is [merged into its base model](algorithms.md#starting-from-an-adapter) first."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the learner's arithmetic and of the published weights. `auto` is bfloat16 on CUDA, and
    otherwise float32, with [a faster backward pass](design.md#on-a-cpu) on some CPUs. The learner's own weights are
    always float32."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where the model runs. `auto` prefers CUDA, then MPS, then the CPU."""
    lora: LoraConfig = LoraConfig()


class AgentConfig(Section, frozen=True):
    """The [agent](agents.md), which turns observations into messages and replies into actions. It is a class, or else
    [any program](programs.md) that calls the OpenAI or the Anthropic API, in which case `env` is not used."""

    cls: str = field(name="class", default="stream_rl:ToolAgent")
    """Its class, as `module:Name` or `path/to/file.py:Name`."""
    args: dict[str, Any] = {}
    """The arguments of its constructor, or further ones for `agent.run`. Values under `tool_map` are references,
    written like the class."""
    run: str | None = None
    """In place of a class, a function of a task and an endpoint, as `module:name` or `path/to/file.py:name`."""
    command: list[str] | str | None = None
    """In place of a class, a command that reads a task from standard input, as in `[node, agent.js]`."""
    reward_fn: str | dict[str, Any] | None = None
    """What grades the answer of `agent.run` or `agent.command`. A program that gives its own reward needs none."""
    group_reward_fn: str | dict[str, Any] | None = None
    """A function of a task and its episodes that [rewards them after seeing them all](rewards.md#a-reward-for-a-group),
    for a class or a program. Held-out tasks keep the episodes' own rewards."""

    @property
    def is_program(self) -> bool:
        return bool(self.run or self.command)


class EnvConfig(Section, frozen=True):
    """The [environment](agents.md), which answers actions and gives rewards."""

    cls: str = field(name="class", default="stream_rl:ToolEnvironment")
    """Its class, as `module:Name` or `path/to/file.py:Name`."""
    args: dict[str, Any] = {}
    """What its `from_dict` gets beside the task's fields. `reward_fn` and values under `tool_map` are references,
    and `mcp` names [MCP servers](tools.md#mcp-servers)."""


class DataConfig(Section, frozen=True):
    """Where the [tasks](tasks.md) come from."""

    train: str | None = None
    """A task file, a data set (its `train` split), `name:split` or [`reasoning-gym/<name>`](tasks.md#reasoning-gym).
    Without it, the run trains on what producers publish to the `tasks` topic."""
    val: str | None = None
    """The validation tasks: a file, a data set (its `test` split) or `name:split`. Their questions are
    [left out of training](tasks.md#held-out-tasks)."""
    holdout: CountOrZero = 0
    """In place of `data.val`, take this many questions out of `data.train`. They are the same for every seed."""
    fields: dict[str, str | None] = {}
    """Task fields that are made from a file's columns, as in `{question: "{Body} {Question}"}`. A path such as
    `{reward_model.ground_truth}` reaches into a column, and `null` leaves a column out."""
    encoding: str | None = None
    """The encoding of task and demonstration files that are not Unicode, such as `cp1251`. Without it, such a file is
    refused."""
    curriculum: bool = False
    """Whether to draw the tasks of `data.train` [by their pass rate](tasks.md#a-curriculum), so that few groups are
    all right or all wrong."""
    demonstrations: str | None = None
    """A file of [conversations](algorithms.md#demonstrations) to imitate, before any task that is not admitted yet."""

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(
                f"data.encoding must name a text encoding, such as cp1251, not '{self.encoding}'"
            ) from None


class SourceConfig(Section, frozen=True):
    """One of a run's sources. Its sections hold only the keys that it gives, and sources.py fills in the rest."""

    weight: NonNegative = 1.0
    data: dict[str, Any] = {}
    agent: dict[str, Any] = {}
    env: dict[str, Any] = {}


class RolloutConfig(Section, frozen=True):
    """How workers play episodes."""

    engine: Literal["auto", "transformers", "vllm", "openai"] = "auto"
    """What samples the replies. `openai` serves `eval` alone. `auto` is [vLLM](gpus.md#vllm) on a GPU where that is
    installed, or when `rollout.base_url` is set."""
    base_url: str | None = None
    """A vLLM server to use in place of starting one. For `openai` it defaults to `OPENAI_BASE_URL` and then to
    OpenAI's own address, and the key is read from `OPENAI_API_KEY`."""
    workers: CountOrZero = 1
    """How many workers `train` starts. With 0, you start your own."""
    group_size: Count = 8
    """How many episodes each task gets. `grpo` and `rloo` compare them, and so need at least 2."""
    max_staleness: CountOrZero = 1
    """How many versions old a trained token may be at most. 0 is synchronous training. A bound above 1 is
    [used only when episodes are slow](design.md#staleness)."""
    temperature: Positive = 1.0
    """The sampling temperature. Training has no top-p or top-k, since they would bias the importance weights."""
    disable_thinking: bool = False
    """Whether to pass `enable_thinking=False` to the chat template."""
    max_prompt_length: Count = 2048
    """The most tokens in an episode's first prompt. A longer prompt fails its task."""
    max_response_length: Count = 2048
    """The most tokens in an episode after its first prompt, observations included."""
    max_step_tokens: Count | None = None
    """The most tokens in one reply. A reply that is cut off there goes to the environment, and the episode goes on."""
    stop: list[Annotated[str, Meta(min_length=1)]] = []
    """A reply ends with the first of these strings that it writes, as in `["</answer>"]`."""
    setup: str | None = None
    """A generator function that each worker runs up to its `yield` when it starts, and on from there when it stops.
    [Its episodes share](agents.md#what-a-workers-episodes-share) what it yields."""
    max_steps: Count | None = None
    """The most steps in an episode. By default only the environment limits them."""
    concurrency: Count = 256
    """A worker starts no further group while it runs this many episodes."""
    cache_tokens: Count | None = None
    """How many tokens the KV cache of `transformers` holds, which also caps an episode's length. By default the cache
    takes 1 GiB, or on CUDA a quarter of the free memory."""
    env_timeout: Positive = 120.0
    """How many seconds one call into the environment may take, its tools and its grader included. Time in the queue
    for a sandbox does not count. A program has this long before each call of the model, and after its last."""
    group_timeout: Positive = 3600.0
    """How many seconds one attempt at a group may take. After that the group is trained with the episodes that it
    has. Waits for the broker, or for a judge or tool that is away, do not count."""
    gpus: Count | None = None
    """How many [GPUs](gpus.md) the workers of `train` get together. By default each gets `rollout.tensor_parallel`."""
    tensor_parallel: Count = 1
    """How many GPUs each vLLM server gets that a worker starts."""
    gpu_memory: Share | None = None
    """The share of a GPU's memory that this server takes. By default it is 0.9, or 0.3 beside the learner. A gateway's
    two servers take half of it each."""
    vllm_args: list[str] = []
    """Further arguments for this server, as in `[--max-num-seqs=512]`."""
    precision: Literal["auto", "full", "bfloat16", "fp8"] = "auto"
    """What workers and gateways [multiply in](design.md#weights). `full` is `model.dtype`, and `fp8` needs vLLM on a
    GPU. `auto` is bfloat16 on a CPU that is faster in it, unless `rollout.max_staleness` is 0, and otherwise `full`."""


class ValidationConfig(Section, frozen=True):
    """How held-out tasks are played, during training and by `stream-rl eval`."""

    max_tasks: Count | None = None
    """Use only the first so many tasks. By default all are used."""
    samples: Count = 1
    """How many episodes each task gets. Pass@1 is the mean over all of them."""
    temperature: NonNegative | None = None
    """The sampling temperature, where 0 takes the likeliest token. By default it equals `rollout.temperature`."""
    top_p: Share = 1.0
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    top_k: CountOrZero = 0
    """Sample only from so many of the likeliest tokens. 0 keeps all."""


class Config(Section, frozen=True):
    run: RunConfig = RunConfig()
    broker: str = "auto"
    """[Where the log lives](deployment.md#the-broker): a Kafka cluster as `host:port[,…]`, or `embedded`, `memory` or
    `auto`."""
    kafka: KafkaConfig = KafkaConfig()
    model: ModelConfig = ModelConfig()
    agent: AgentConfig = AgentConfig()
    env: EnvConfig = EnvConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    validation: ValidationConfig = ValidationConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    serve: ServeConfig = ServeConfig()
    learner: LearnerConfig = LearnerConfig()
    weights: WeightsConfig = WeightsConfig()
    telemetry: TelemetryConfig = TelemetryConfig()
    sources: dict[str, SourceConfig] = {}
    """[Several kinds of task](tasks.md#several-sources) by name. Each has a `weight`, and may have its own
    `data`, `agent` and `env`."""
