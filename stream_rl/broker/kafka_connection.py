"""How clients connect to Kafka and leave it, and why a connection was refused."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from aiokafka import errors

from stream_rl.broker.log import OutageError
from stream_rl.config.deployment import KafkaConfig
from stream_rl.config.loading import PASSWORD_VARIABLE
from stream_rl.config.schema import LOCAL_BROKERS, Config
from stream_rl.errors import InputError, describe

_BAD_CREDENTIALS = (errors.SaslAuthenticationFailed, errors.UnsupportedSaslMechanismError)
_STOP_DEADLINE = 5.0
logger = logging.getLogger(__name__)


def client_options(address: str, config: KafkaConfig) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": [server.strip() for server in address.split(",")],
        "client_id": "stream-rl",
        "security_protocol": config.security_protocol,
    }
    if config.security_protocol.endswith("SSL"):
        options["ssl_context"] = _tls_context(config)
    if config.security_protocol.startswith("SASL"):
        if not config.username or not config.password:
            raise InputError(f"SASL needs kafka.username, and kafka.password or {PASSWORD_VARIABLE}.")
        options["sasl_mechanism"] = config.sasl_mechanism
        options["sasl_plain_username"] = config.username
        options["sasl_plain_password"] = config.password
    return options


def connection_options(config: Config, address: str) -> dict[str, Any]:
    """The embedded broker has no TLS or login, whatever the config says."""
    return client_options(address, KafkaConfig() if config.broker in LOCAL_BROKERS else config.kafka)


@contextlib.asynccontextmanager
async def started(client: Any) -> AsyncIterator[Any]:
    try:
        await client.start()
        yield client
    finally:
        await stop(client, _STOP_DEADLINE)


async def stop(client: Any, deadline: float) -> None:
    stopping = asyncio.ensure_future(client.stop() if hasattr(client, "stop") else client.close())
    await asyncio.wait([stopping], timeout=deadline)  # it hangs when the broker is gone
    if not stopping.done():
        stopping.cancel()
    elif not stopping.cancelled() and (error := stopping.exception()):
        logger.info("A Kafka client did not close cleanly: %s", describe(error))


async def explain_refusal(address: str, config: KafkaConfig, connect: Callable[[], Awaitable[object]]) -> None:
    """Try `connect` until it works or `kafka.connect_timeout` is over; a broker may still be starting."""
    with _logged_causes() as causes:
        try:
            async with asyncio.timeout(config.connect_timeout):
                while True:
                    try:
                        await connect()
                    except (errors.KafkaError, OSError) as error:
                        causes.insert(0, error)
                    else:
                        return
                    if refusal := next((c for c in causes if isinstance(c, _BAD_CREDENTIALS)), None):
                        raise InputError(f"Kafka at {address} refused the login of '{config.username}': {refusal}")
                    if untrusted := next((c for c in causes if isinstance(c, ssl.SSLCertVerificationError)), None):
                        raise InputError(f"Cannot trust Kafka at {address}: {untrusted}. Check kafka.ca_file.")
                    await asyncio.sleep(0.5)
        except TimeoutError:
            cause = describe(causes[-1]) if causes else "no answer"
            raise OutageError(
                f"Cannot reach Kafka at {address} over {config.security_protocol} ({cause}). "
                "Check `broker` and `kafka.security_protocol`."
            ) from None


def _tls_context(config: KafkaConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
        if config.cert_file:
            context.load_cert_chain(config.cert_file, config.key_file)
    except OSError as error:
        files = ", ".join(file for file in (config.ca_file, config.cert_file, config.key_file) if file)
        raise InputError(f"Cannot load the TLS files for Kafka ({files}): {error.strerror}.") from None
    return context


@contextlib.contextmanager
def _logged_causes() -> Iterator[list[BaseException]]:
    """aiokafka raises "Unable to bootstrap" whatever went wrong, and only logs the cause."""
    causes: list[BaseException] = []

    def collect(record: logging.LogRecord) -> bool:
        causes.extend(arg for arg in record.args or () if isinstance(arg, BaseException))
        return False

    theirs = logging.getLogger("aiokafka")
    theirs.addFilter(collect)
    try:
        yield causes
    finally:
        theirs.removeFilter(collect)
