"""The config keys that say where a run's log, weights and metrics go."""

from typing import Annotated, Literal

from msgspec import Meta

from stream_rl.config.section import Count, Positive, Section


class KafkaConfig(Section, frozen=True):
    """How to reach [your own Kafka cluster](deployment.md#your-own-cluster), and how new topics are made."""

    partitions: Count = 16
    """How many partitions `tasks.ready` and `steps` get when they are created, and so the most workers that can be
    busy. It is raised to `rollout.workers` if that is higher."""
    replication_factor: Count | None = None
    """How many replicas a new topic gets. By default it is the number of brokers, up to 3."""
    keep_updates: Count | None = None
    """The learner [deletes the records](failures.md#a-log-that-stays-small) of all but about this many updates.
    By default it keeps all."""
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    """Whether connections use TLS, a login, or both."""
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    """How the login is checked."""
    username: str | None = None
    """The name to log in with."""
    password: str | None = None
    """Its password, which is never saved with the config. By default it is read from `STREAM_RL_KAFKA_PASSWORD`."""
    token_provider: str | None = None
    """For `OAUTHBEARER`, a function that returns a valid token, as `module:name` or `path/to/file.py:name`."""
    ca_file: str | None = None
    """A PEM file of the certificates to trust, in place of the system's."""
    cert_file: str | None = None
    """A PEM file with this client's certificate, for a cluster that asks for one."""
    key_file: str | None = None
    """The private key of that certificate."""
    connect_timeout: Positive = 15.0
    """How many seconds to wait for the broker at start-up."""
    sasl_extensions: dict[str, str] = {}
    """For `OAUTHBEARER`, what goes along with the token, as in `{logicalCluster: lkc-1, identityPoolId: pool-2}`."""
    fixed_topic_settings: list[str] = []
    """The topic settings that the cluster lets no client choose, as in `[min.insync.replicas, segment.bytes]`.
    New topics are made without them."""


class WeightsConfig(Section, frozen=True):
    """How [weights](deployment.md#the-weight-store) get from the learner to the workers."""

    store: str = ""
    """A folder or an `s3://` URL that the learner and all workers can reach. By default it is `<run.dir>/weights`."""
    full_every: Count = 10
    """In bfloat16, versions are published as deltas, with a full snapshot at least this often. 1 turns deltas off."""
    cache: str = ""
    """A local folder for the workers' copies. By default it is `<run.dir>/weight-cache`."""


class TelemetryConfig(Section, frozen=True):
    """What the services [tell other programs](monitoring.md) about themselves."""

    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """The port on which a service answers `/metrics` and `/health`. Without it, none listens."""
    host: str = "127.0.0.1"
    """The address that it listens on."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """The [experiment trackers](monitoring.md#logs-and-trackers) that get each row of `metrics.jsonl`."""
