"""The embedded broker, and secured listeners."""

import functools
import http.server
import threading

import psutil
import pytest
from aiokafka import errors
from aiokafka.protocol.admin import CreateAclsRequest

from stream_rl.broker.archived import ArchivedLog
from stream_rl.broker.embedded import jars
from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.kafka_connection import Connection
from stream_rl.broker.log import Message, OutageError, TopicSpec, read_all
from stream_rl.broker.opening import own_log
from stream_rl.config.deployment import KafkaConfig
from stream_rl.config.run_folder import RunFolder
from stream_rl.launcher import erasing
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.runtime.processes import free_port
from stream_rl.stream.erasures import Erase
from stream_rl.stream.topic_checks import warn_of_weak_topics
from stream_rl.stream.topics import Topics, ensure_topics
from tests.support.cluster import Cluster, until
from tests.support.commands import alive
from tests.support.stack import write_certificates

pytestmark = pytest.mark.slow


async def round_trip(log, value):
    await log.create_topics([TopicSpec("t", 1, {})])
    async with log.writer() as writer:
        await writer.write([Message("t", value)])
    return [record.value async for records in read_all(log, "t") for record in records]


async def test_it_listens_on_loopback_and_keeps_its_data_and_address(tmp_path):
    run_dir = tmp_path / "rün dir"
    others = set(psutil.Process().children())
    async with EmbeddedBroker(run_dir).serve() as address:
        await round_trip(KafkaLog(address, KafkaConfig()), b"1")
        (report,) = await KafkaLog(address, KafkaConfig()).describe_topics(["t"])
        assert report.settings["flush.messages"] == "1"  # so a power cut takes nothing that was acknowledged
        started = set(psutil.Process().children()) - others
        listening = [c.laddr.ip for process in started for c in process.net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"] * 2
        async with EmbeddedBroker(run_dir).serve(share=True) as shared:
            assert shared == await EmbeddedBroker(run_dir).find() == address
    assert not any(map(alive, started))
    assert await EmbeddedBroker(run_dir).find() is None
    async with EmbeddedBroker(run_dir).serve() as again:
        assert again == address == (run_dir / "broker.txt").read_text().strip()
        assert await round_trip(KafkaLog(again, KafkaConfig()), b"2") == [b"1", b"2"]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """An empty Maven repository on loopback, and an empty cache."""
    (folder := tmp_path / "mirror").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("STREAM_RL_MAVEN_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("STREAM_RL_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("STREAM_RL_KAFKA_HOME", raising=False)
        yield folder
        server.shutdown()


def test_an_altered_jar_is_refused_and_not_kept(mirror, tmp_path):
    for line in jars.PINS.read_text().splitlines():
        (file := mirror / line.split()[1]).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"altered")
    with pytest.raises(StreamRLError, match="pinned SHA-256"):
        jars.classpath()
    assert not list(tmp_path.glob("cache/**/*.jar"))


@pytest.mark.parametrize("broker", ["auto", "embedded"])
async def test_a_run_that_cannot_have_kafka_stops_and_names_the_ways_out(mirror, make_config, broker):
    config = make_config(f"broker={broker}")
    with pytest.raises(StreamRLError, match="STREAM_RL_MAVEN_MIRROR.*STREAM_RL_KAFKA_HOME.*host:port.*broker=memory"):
        async with own_log(config, EmbeddedBroker(RunFolder(config).path)):
            pass


async def test_a_run_that_began_in_memory_goes_on_there(mirror, make_config):
    (folder := RunFolder(make_config())).claim(in_memory=True)
    async with own_log(make_config(), EmbeddedBroker(folder.path)) as log:
        assert log.address == "memory"


async def test_tls_and_sasl(tmp_path):
    port, key_store = free_port(), write_certificates(tmp_path / "ca.pem", tmp_path)
    login = 'org.apache.kafka.common.security.plain.PlainLoginModule required user_ada="hunter2";'
    settings = {
        "listeners": f"SASL_SSL://127.0.0.1:{port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(key_store),
    }
    good = {
        "security_protocol": "SASL_SSL",
        "username": "ada",
        "password": "hunter2",
        "ca_file": str(tmp_path / "ca.pem"),
    }

    def log(**changes):
        return KafkaLog(f"127.0.0.1:{port}", KafkaConfig(**good | changes))

    async with EmbeddedBroker(tmp_path).serve(settings=settings):
        await log(connect_timeout=90).check()  # on a busy machine, a new JVM is slow to make its first handshake
        assert await round_trip(log(), b"secret") == [b"secret"]
        with pytest.raises(InputError, match="refused the login of 'ada'"):
            await log(password="wrong").check()
        with pytest.raises(InputError, match="Cannot trust Kafka"):
            await log(ca_file=None).check()
        with pytest.raises(StreamRLError, match="Cannot reach Kafka .* over PLAINTEXT"):
            await log(security_protocol="PLAINTEXT", connect_timeout=2).check()


TOKENS = """
import base64, json, time

def token(subject="ada"):
    parts = {"alg": "none"}, {"sub": subject, "iat": time.time() - 5, "exp": time.time() + 600}
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)

async def later():
    return token()

def broken():
    raise RuntimeError("the identity provider is down")
"""


async def test_oauthbearer(tmp_path):
    """Kafka's own validator for unsigned tokens stands in for an identity provider."""
    port, login = free_port(), "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required"
    settings = {
        "listeners": f"SASL_PLAINTEXT://127.0.0.1:{port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": f'{login} unsecuredLoginStringClaim_sub="kafka";',
    }
    (tmp_path / "tokens.py").write_text(TOKENS)

    def log(name, **more):
        config = {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "OAUTHBEARER", "connect_timeout": 3} | more
        return KafkaLog(
            f"127.0.0.1:{port}", KafkaConfig(**config, token_provider=name and f"{tmp_path}/tokens.py:{name}")
        )

    async with EmbeddedBroker(tmp_path).serve(settings=settings):
        assert await round_trip(log("token"), b"1") == [b"1"] and await round_trip(log("later"), b"2") == [b"1", b"2"]
        await log("token", sasl_extensions={"logicalCluster": "lkc-1", "identityPoolId": "pool-1"}).check()
        with pytest.raises(StreamRLError, match="refused the login"):  # which shows that they are sent
            await log("token", sasl_extensions={"auth2": "a name that Kafka does not allow"}).check()
        with pytest.raises(StreamRLError, match="token_provider .* raised RuntimeError: the identity provider is down"):
            await log("broken").check()
    with pytest.raises(InputError, match="needs kafka.token_provider"):
        log(None)


@pytest.mark.slow
async def test_a_user_with_only_the_documented_rights(tmp_path, make_config, warnings, monkeypatch):
    """Read, Write and Describe are enough to train on topics that someone else has made. The rest is said by name."""
    port, login = free_port(), "org.apache.kafka.common.security.plain.PlainLoginModule required"
    settings = {
        "listeners": f"SASL_PLAINTEXT://127.0.0.1:{port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config": f'{login} user_ada="hunter2";',
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    kafka = "kafka={security_protocol: SASL_PLAINTEXT, username: ada, password: hunter2, partitions: 2}"
    config = make_config(f"broker=127.0.0.1:{port}", kafka)
    async with EmbeddedBroker(tmp_path).serve(settings=settings) as address:
        await ensure_topics(owner := KafkaLog(address, KafkaConfig()), config)
        # Topics, groups and transactional ids; by prefix; read, write and describe; allowed.
        rights = [(kind, config.run.name, 4, "User:ada", "*", right, 3) for kind in (2, 3, 5) for right in (3, 4, 8)]
        async with owner._admin() as admin:
            for right in rights:
                await admin._send_request(CreateAclsRequest(*right))
        log = KafkaLog(config.broker, config.kafka)
        await until(log.partition_counts)
        await warn_of_weak_topics(log, config)
        assert "cannot be checked" in warnings() and "DescribeConfigs" in warnings()
        report = await Cluster(config, log).run()
        assert (report.version, report.breaches) == (3, [])
        with pytest.raises(StreamRLError, match="refused a request: TopicAuthorizationFailed"):
            await log.delete_before(Topics(config.run.name).weights, {0: 1})

        # With Create and Delete too, it can erase from anywhere, but cannot close the files.
        async with owner._admin() as admin:
            for right in (5, 6):
                await admin._send_request(CreateAclsRequest(2, config.run.name, 4, "User:ada", "*", right, 3))
        rewards = Topics(config.run.name).rewards
        async with log.writer() as writer:
            await writer.write([Message(rewards, b'{"target": "%d", "reward": 1}' % n) for n in (1, 2)])
        monkeypatch.setattr(erasing, "UNATTENDED_AFTER", 0)
        elsewhere = make_config(f"broker=127.0.0.1:{port}", kafka, f"run.dir={tmp_path / 'elsewhere'}")
        result = await erasing.erase(elsewhere, Erase.of_episode("1"), wait=True)
        assert (result.erasure.feedback, result.erasure.done.unrolled) == ({0}, [rewards])
        assert result.has_skipped_the_folder and not (tmp_path / "elsewhere").exists()
        assert [one.offset async for some in read_all(ArchivedLog(log), rewards) for one in some] == [1]


@pytest.mark.parametrize("code", [35, 43, 44, 76, 87])
def test_a_refusal_that_will_not_pass_is_no_outage(code):
    connection = Connection("127.0.0.1:9", KafkaConfig())
    with pytest.raises(StreamRLError, match="refused a request") as refusal, connection.explained():
        raise errors.for_code(code)
    assert not isinstance(refusal.value, OutageError) and "Unknown" not in str(refusal.value)
